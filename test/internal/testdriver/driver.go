// Package testdriver is a CSI driver for tests. Its volumes are directories, it
// is strict about the CSI spec, and it keeps a ledger of every call and of the [Data]
// in each directory. It can play each [Habit] of real drivers, and any call can be
// made to misbehave with a [Fault].
package testdriver

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

// Capability is a set of optional features. Creating and deleting volumes is always on,
// unless CapNoCreate is given.
type Capability uint

// The optional features.
const (
	CapPublish Capability = 1 << iota
	CapReadOnly
	CapList // ListVolumes, with published nodes if CapPublish is set too
	CapTopology
	CapSnapshot
	CapClone
	CapModify
	CapCapacity
	CapSingleNodeMultiWriter
	CapNoCreate
	CapExpand
	CapNodeExpand  // with CapExpand, every expansion needs a node step
	CapOfflineOnly // an expansion of a published volume is refused
	CapListSnapshots
	CapGroupSnapshot
	CapDependentSnapshots // a volume that has snapshots cannot be deleted
	CapGetVolume
	CapVolumeCondition // health as CSI 1.12 has it, in the replies of CapList and CapGetVolume
	CapGetHealth
	CapListHealth // the spec allows it only with CapGetHealth

	// CapAll is every feature that provisioning and attaching use.
	CapAll = CapNoCreate - 1
)

// Config describes a driver.
type Config struct {
	// Name is what GetPluginInfo answers.
	Name string
	// Dir holds the volumes.
	Dir string
	// Capabilities are the optional features that it offers.
	Capabilities Capability
	// Habits are its departures from the spec, for every class.
	Habits Habit
	// Persist keeps the backend's state in Dir, where it survives a restart and
	// can be shared by several processes.
	Persist bool
	// PageSize caps a page of ListVolumes. Zero leaves it to the caller.
	PageSize int
	// KnownNode, if set, says which node IDs exist. Publishing to another is NotFound.
	KnownNode func(id string) bool
	// OnCall, if set, is told of each finished call.
	OnCall func(Call)
}

// Driver is one storage backend. [Driver.Listen] serves it on any number of sockets.
type Driver struct {
	capabilities, habits atomic.Uint64
	forgetsRequests      atomic.Bool
	cloneTime            atomic.Int64
	busySources          sync.Map

	mu         sync.Mutex
	cfg        Config
	state      *state
	calls      []*Call
	active     map[*Call]struct{}
	peak       map[Method]int
	violations []string
	faults     []*Injected
	capacity   func(*csi.GetCapacityRequest) *csi.GetCapacityResponse
}

// New returns a driver that is not yet listening.
func New(cfg Config) (*Driver, error) {
	if cfg.Name == "" || cfg.Dir == "" {
		return nil, errors.New("a test driver needs a name and a directory")
	}
	if err := os.MkdirAll(cfg.Dir, 0o755); err != nil {
		return nil, fmt.Errorf("create the driver's directory: %w", err)
	}
	d := &Driver{cfg: cfg, state: newState(), active: map[*Call]struct{}{}, peak: map[Method]int{}}
	d.SetCapabilities(cfg.Capabilities)
	d.SetHabits(cfg.Habits)
	d.SetCloneTime(defaultCloneTime)
	if err := d.transact(func(*state) error { return nil }); err != nil {
		return nil, err
	}
	return d, nil
}

// Name is the driver's name.
func (d *Driver) Name() string { return d.cfg.Name }

// SetCapacity replaces the answer to GetCapacity, which by default is 1 TiB.
func (d *Driver) SetCapacity(answer func(*csi.GetCapacityRequest) *csi.GetCapacityResponse) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.capacity = answer
}

// SetCapabilities replaces the optional features. Stop and start the socket around it to play an upgrade.
func (d *Driver) SetCapabilities(c Capability) { d.capabilities.Store(uint64(c)) }

// ForgetRequests keeps the requests of finished calls out of the ledger, for a run with many large ones.
func (d *Driver) ForgetRequests() { d.forgetsRequests.Store(true) }

func (d *Driver) has(c Capability) bool { return Capability(d.capabilities.Load())&c == c }
