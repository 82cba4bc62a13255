package testdriver

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/csi-outrigger/outrigger/test/internal/flock"
)

// Volume is a volume in the backend.
type Volume struct {
	ID, Name          string
	Bytes             int64
	Parameters        map[string]string
	MutableParameters map[string]string
	Topology          map[string]string
	// Capabilities describes the volume capabilities that it was created with.
	Capabilities                 []string
	SourceVolume, SourceSnapshot string
	// Published holds its publications by node ID.
	Published map[string]Publication
}

// Publication is a volume's attachment to one node.
type Publication struct {
	Capability string
	ReadOnly   bool
	MultiNode  bool
}

// Nodes returns the sorted IDs of the nodes that the volume is published to.
func (v Volume) Nodes() []string { return slices.Sorted(maps.Keys(v.Published)) }

// Snapshot is a snapshot in the backend.
type Snapshot struct {
	ID, Name, SourceVolume string
	Bytes, CreatedUnix     int64
}

type state struct {
	LastID    int
	Volumes   map[string]*Volume
	IDByName  map[string]string
	Snapshots map[string]Snapshot
}

func newState() *state {
	return &state{Volumes: map[string]*Volume{}, IDByName: map[string]string{}, Snapshots: map[string]Snapshot{}}
}

// newID never repeats, so a volume that was deleted and made again can be told from the first.
func (s *state) newID(prefix string) string {
	s.LastID++
	return fmt.Sprintf("%s-%06d", prefix, s.LastID)
}

func (s *state) add(v *Volume) {
	if v.Published == nil {
		v.Published = map[string]Publication{}
	}
	s.Volumes[v.ID] = v
	s.IDByName[v.Name] = v.ID
}

func (s *state) remove(id string) {
	if v := s.Volumes[id]; v != nil {
		delete(s.IDByName, v.Name)
		delete(s.Volumes, id)
	}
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
func (d *Driver) Path(id string) string { return filepath.Join(d.cfg.Dir, "data", id) }

// makeData creates the directory of id, as a copy of source's if there is one.
func (d *Driver) makeData(id, source string) error {
	if err := os.MkdirAll(d.Path(id), 0o777); err != nil {
		return err
	}
	if _, err := os.Stat(d.Path(source)); source == "" || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return os.CopyFS(d.Path(id), os.DirFS(d.Path(source)))
}
