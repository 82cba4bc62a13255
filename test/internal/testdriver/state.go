package testdriver

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/csi-outrigger/outrigger/test/internal/flock"
)

// Volume is a volume in the backend.
type Volume struct {
	ID, Name string
	// Names has Name and, for a volume that is keyed on its claim, the later names that found it.
	Names []string
	// Key is what a create finds it by: its name, unless a habit says otherwise.
	Key               string
	Bytes             int64
	Parameters        map[string]string
	MutableParameters map[string]string
	Topology          map[string]string
	// Capabilities describes the volume capabilities that it was created with.
	Capabilities                 []string
	SourceVolume, SourceSnapshot string
	// Made is when a create made it.
	Made time.Time
	// Published holds its publications by node ID.
	Published map[string]Publication
	// Problems is empty for a healthy volume.
	Problems []Problem `json:",omitempty"`
}

// Publication is a volume's attachment to one node.
type Publication struct {
	Capability string
	ReadOnly   bool
	MultiNode  bool
}

// Nodes returns the sorted IDs of the nodes that the volume is published to.
func (v Volume) Nodes() []string { return slices.Sorted(maps.Keys(v.Published)) }

func (v Volume) source() string { return v.SourceVolume + v.SourceSnapshot }

// Snapshot is a snapshot in the backend.
type Snapshot struct {
	ID, Name, SourceVolume string
	// Group is the ID of the group that it is a member of.
	Group              string
	Bytes, CreatedUnix int64
}

type state struct {
	LastID    int
	Volumes   map[string]*Volume
	IDByName  map[string]string
	IDByKey   map[string]string
	Snapshots map[string]Snapshot
	// Directories has the directory of each handle that is not named after it, and Data what lies in each directory.
	Directories map[string]string
	Data        map[string][]Data
	Destroyed   []Destruction
	// KeptOnDelete has the handles whose deletion leaves their directory.
	KeptOnDelete map[string]bool
	// Counts is the memory of the habits that depend on earlier calls.
	Counts       map[string]int
	Quota        int
	Full         []string
	MissingPools []string
	Uploading    bool
	// sorted has the volumes' IDs once a list has needed them, so that a page costs no more than its entries.
	sorted []string
}

func newState() *state {
	return &state{
		Volumes: map[string]*Volume{}, IDByName: map[string]string{}, IDByKey: map[string]string{}, Snapshots: map[string]Snapshot{},
		Directories: map[string]string{}, Data: map[string][]Data{}, KeptOnDelete: map[string]bool{}, Counts: map[string]int{},
	}
}

// count returns how often something has happened, this time included.
func (s *state) count(what string) int {
	s.Counts[what]++
	return s.Counts[what]
}

func (s *state) quotaUsedUp() bool { return s.Quota > 0 && len(s.Volumes) >= s.Quota }

// newID never repeats, so a volume that was deleted and made again can be told from the first.
func (s *state) newID(prefix string) string {
	s.LastID++
	return fmt.Sprintf("%s-%06d", prefix, s.LastID)
}

func (s *state) add(v *Volume) {
	if v.Published == nil {
		v.Published = map[string]Publication{}
	}
	v.Key = cmp.Or(v.Key, v.Name)
	v.Names = []string{v.Name}
	s.Volumes[v.ID] = v
	if i, found := slices.BinarySearch(s.sorted, v.ID); !found && s.sorted != nil {
		s.sorted = slices.Insert(s.sorted, i, v.ID)
	}
	s.IDByKey[v.Key] = v.ID
	s.IDByName[v.Name] = v.ID
}

func (s *state) remove(id string) {
	if v := s.Volumes[id]; v != nil {
		for _, name := range v.Names {
			if s.IDByName[name] == id {
				delete(s.IDByName, name)
			}
		}
		delete(s.IDByKey, v.Key)
		delete(s.Volumes, id)
	}
	if i, found := slices.BinarySearch(s.sorted, id); found {
		s.sorted = slices.Delete(s.sorted, i, i+1)
	}
}

func (s *state) sortedIDs() []string {
	if s.sorted == nil {
		s.sorted = slices.Sorted(maps.Keys(s.Volumes))
	}
	return s.sorted
}

// transact runs change alone on the backend's current state.
func (d *Driver) transact(change func(*state) error) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.cfg.Persist {
		return change(d.state)
	}

	unlock, err := flock.Dir(d.cfg.Dir)
	if err != nil {
		return err
	}
	defer unlock()
	path := filepath.Join(d.cfg.Dir, "state.json")
	current := newState()
	data, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(data, current)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("read %s: %w", path, err)
	}
	if err := change(current); err != nil {
		return err
	}
	if data, err = json.Marshal(current); err != nil {
		return fmt.Errorf("encode the state: %w", err)
	}
	if err := os.WriteFile(path+".new", data, 0o644); err != nil {
		return fmt.Errorf("save the state: %w", err)
	}
	return os.Rename(path+".new", path)
}

// mustTransact serves the ledger's accessors. Only a persistent state that can no longer
// be read or written fails, and then no answer would be true.
func (d *Driver) mustTransact(change func(*state)) {
	if err := d.transact(func(s *state) error { change(s); return nil }); err != nil {
		panic(err)
	}
}

// Path is the directory that holds a volume's or a snapshot's data.
func (d *Driver) Path(id string) (path string) {
	d.mustTransact(func(s *state) { path = d.path(s.directory(id)) })
	return path
}

// path lays all directories side by side, whatever their names hold. Only the ledger nests them.
func (d *Driver) path(directory string) string {
	return filepath.Join(d.cfg.Dir, "data", url.PathEscape(directory))
}

// makeData creates or adopts a directory. If there is a source, a copy of that replaces it.
func (d *Driver) makeData(directory, source string) error {
	_, err := os.Stat(d.path(source))
	if source == "" || source == directory || errors.Is(err, fs.ErrNotExist) {
		return os.MkdirAll(d.path(directory), 0o777)
	}
	if err := os.RemoveAll(d.path(directory)); err != nil {
		return err
	}
	return os.CopyFS(d.path(directory), os.DirFS(d.path(source)))
}
