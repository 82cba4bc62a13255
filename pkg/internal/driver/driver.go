// Package driver is the connection to a CSI driver: its identity and
// capabilities, limits on calls, and what each kind of error means.
package driver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-lib-utils/rpc"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/experimental"
	"google.golang.org/grpc/mem"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// maxReply bounds one reply. A driver that does not page ListVolumes needs more than gRPC's 4 MiB.
const maxReply = 64 << 20

// Config describes a connection.
type Config struct {
	// Socket is a path, as SocketPath returns it.
	Socket string
	// Timeout bounds each identity and capability call.
	Timeout time.Duration
	// HangGrace is how long a driver may answer no call before it counts as down.
	HangGrace time.Duration
	Limits    Limits
	// MaxLogLength, if positive, cuts each logged request and reply.
	MaxLogLength int
	// Migratable reports whether a driver of that name replaces an in-tree plugin.
	Migratable func(name string) bool
	Registry   prometheus.Registerer
}

// Connection survives the driver's restarts.
type Connection struct {
	cfg      Config
	conn     *grpc.ClientConn
	limits   map[Op]*opLimits
	onChange syncx.Map[*func(), bool]
	// operations is nil until the driver is known, which is before any concurrent call.
	operations *prometheus.HistogramVec
	migratable bool
	// dials counts connections; verified is the one whose driver has been identified.
	dials, verified atomic.Int64
	// dialErr is why the last dial failed, without the layers that gRPC wraps around it.
	dialErr atomic.Pointer[error]
	// latest is nil until the driver has described itself.
	latest atomic.Pointer[Driver]
	// silentSince is when the first probe since the driver's last answer was sent, or nil.
	silentSince atomic.Pointer[time.Time]
	// running has the start of each role's call that is under way.
	running syncx.Map[*time.Time, bool]

	mu        sync.Mutex
	downSince time.Time
	downCause error
}

// SocketPath returns the path in a --csi-address.
func SocketPath(address string) (string, error) {
	path, isURL := strings.CutPrefix(address, "unix://")
	if !isURL {
		path = strings.TrimPrefix(address, "unix:")
	}
	if path == "" || strings.Contains(path, "://") {
		return "", errors.New("want the path of a Unix socket, or a unix:// URL")
	}
	if strings.Contains(path, "$(") {
		return "", errors.New("it holds a variable that was not expanded; define that variable in the container's env")
	}
	return path, nil
}

// New returns a Connection that is down until Connect.
func New(cfg Config) (*Connection, error) {
	d := &Connection{cfg: cfg, limits: cfg.Limits.perOp(), downSince: time.Now(), downCause: errors.New("it has not answered yet")}
	d.registerUp()
	registerLimits(cfg.Registry, d.limits)
	var err error
	d.conn, err = grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(d.dial),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 50 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: 500 * time.Millisecond},
			MinConnectTimeout: 20 * time.Second,
		}),
		grpc.WithIdleTimeout(0),
		grpc.WithDisableRetry(),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxReply)),
		grpc.WithUnaryInterceptor(d.intercept))
	return d, err
}

// Close ends the connection.
func (d *Connection) Close() error { return d.conn.Close() }

func (d *Connection) dial(ctx context.Context, _ string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", d.cfg.Socket)
	if err == nil {
		d.dials.Add(1)
	} else if info, statErr := os.Stat(d.cfg.Socket); statErr == nil && errors.Is(err, fs.ErrPermission) {
		err = explainPermission(err, info)
	}
	d.dialErr.Store(&err)
	return conn, err
}

// Connect waits until the driver is ready, and learns its name and capabilities.
func (d *Connection) Connect(ctx context.Context) error {
	logger := klog.FromContext(ctx).WithValues("socket", d.cfg.Socket)
	start, logged := time.Now(), time.Time{}
	for pause := 20 * time.Millisecond; ; pause = min(2*pause, time.Second) {
		err := d.identify(ctx)
		if err == nil {
			d.setDown(nil)
			return nil
		}
		d.setDown(err)
		// The driver's container often starts a moment after this one.
		if ctx.Err() == nil && time.Since(start) > time.Second && time.Since(logged) > 30*time.Second {
			logger.Info("Waiting for the driver", "reason", err.Error())
			logged = time.Now()
		}
		if !syncx.Sleep(ctx, pause) {
			return ctx.Err()
		}
	}
}

// Watch reconnects whenever the socket drops, until ctx ends.
func (d *Connection) Watch(ctx context.Context) {
	for {
		if d.current() && !d.conn.WaitForStateChange(ctx, connectivity.Ready) {
			return
		}
		d.setDown(errors.New("its socket closed"))
		klog.FromContext(ctx).Error(nil, "Lost the connection to the driver", "socket", d.cfg.Socket)
		if d.Connect(ctx) != nil {
			return
		}
		klog.FromContext(ctx).Info("The driver is back")
	}
}

func (d *Connection) current() bool {
	return d.conn.GetState() == connectivity.Ready && d.dials.Load() == d.verified.Load()
}

func (d *Connection) identify(ctx context.Context) error {
	if d.saysNotReady(ctx) {
		return errors.New("its Probe says that it is not ready")
	}
	ctx, cancel := context.WithTimeout(ctx, d.cfg.Timeout)
	defer cancel()
	dial := d.dials.Load()
	name, err := rpc.GetDriverName(ctx, d.conn)
	if err != nil {
		if cause := d.dialErr.Load(); cause != nil && *cause != nil {
			return *cause
		}
		return err
	}
	if known := d.latest.Load(); known != nil && name != known.Name {
		return fmt.Errorf("its socket now belongs to driver %q; restart Outrigger if that is intended", name)
	}
	able, err := capabilities(ctx, d.conn)
	if err != nil {
		return err
	}
	// Before the connection counts as verified, so that no call goes by the old capabilities.
	d.describe(name, able)
	d.verified.Store(dial)
	return nil
}

func (d *Connection) setDown(cause error) {
	d.mu.Lock()
	if d.downCause == nil {
		d.downSince = time.Now()
	}
	d.downCause = cause
	d.mu.Unlock()
	if cause == nil {
		d.notify()
	}
}

func (d *Connection) notify() {
	for f := range d.onChange.Snapshot() {
		(*f)()
	}
}

// Ready returns a *DownError unless calls can be made.
func (d *Connection) Ready() error {
	d.mu.Lock()
	cause := d.downCause
	d.mu.Unlock()
	switch {
	case cause != nil:
		return d.down(cause)
	case !d.current():
		return d.down(errors.New("its socket closed"))
	case d.hungFor() > 0:
		return d.down(fmt.Errorf("it has answered no call for over %s", d.hangGrace()))
	}
	return nil
}

func (d *Connection) down(cause error) error {
	if known := d.latest.Load(); known != nil {
		return &DownError{driver: known.Name, cause: cause}
	}
	return &DownError{cause: cause}
}

// DownFor returns how long the driver has been away, or zero. One that is silent is not away while it may be at work on a call.
func (d *Connection) DownFor() time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.downCause != nil {
		return max(time.Since(d.downSince), 1)
	}
	if hung := d.hungFor(); hung > 0 && !d.mayBeBusy() {
		return hung
	}
	return 0
}

// OnChange calls f each time the driver comes back, or has been away for Config.HangGrace, until cancel is called.
func (d *Connection) OnChange(f func()) (cancel func()) {
	d.onChange.Set(&f, true)
	return func() { d.onChange.Delete(&f) }
}

// gRPC's own pool gives every message over 32 KiB a buffer of 1 MiB. With a segment for each of 1,000
// nodes, a hundred requests would hold ten times their size. The pool can be set only at this time.
func init() { experimental.SetDefaultBufferPool(mem.NewTieredBufferPool(256, 4<<10, 16<<10, 32<<10)) }

// Capabilities is what a driver can do.
type Capabilities struct {
	CreateDelete, Publish, PublishReadOnly, ListPublished bool
	Topology, Capacity, Snapshot, Clone, Modify           bool
	SingleNodeMultiWriter, Expand, ListSnapshots          bool
	List, GetVolume                                       bool
	// ExpandOffline says that a volume grows only while it is not published.
	ExpandOffline bool
	// These are the two generations of volume health. ListsHealth and GetsHealth say what they allow.
	ListHealth, GetHealth, VolumeCondition bool
}

// Driver is a driver as it described itself, and never changes. When the driver comes back
// with other capabilities, this one makes no more calls, and Latest returns its successor.
type Driver struct {
	*Connection
	Name         string
	Capabilities Capabilities

	outdated chan struct{}
}

// Latest returns the driver as it last described itself. Connect must have succeeded.
func (d *Connection) Latest() *Driver { return d.latest.Load() }

// Outdated is closed when the driver has come back with other capabilities.
func (d *Driver) Outdated() <-chan struct{} { return d.outdated }

// Ready returns a *DownError unless calls can be made.
func (d *Driver) Ready() error {
	if err := d.Connection.Ready(); err != nil {
		return err
	}
	select {
	case <-d.outdated:
		return d.down(errors.New("it came back with other capabilities, and Outrigger is restarting its roles"))
	default:
		return nil
	}
}

// describe notes what the driver has said of itself.
func (d *Connection) describe(name string, able Capabilities) {
	known := d.latest.Load()
	if known != nil && known.Capabilities == able {
		return
	}
	if known == nil {
		d.registerOperations(name)
	}
	d.latest.Store(&Driver{Connection: d, Name: name, Capabilities: able, outdated: make(chan struct{})})
	if known != nil {
		close(known.outdated)
	}
}

func capabilities(ctx context.Context, conn *grpc.ClientConn) (Capabilities, error) {
	reply, err := csi.NewIdentityClient(conn).GetPluginCapabilities(ctx, &csi.GetPluginCapabilitiesRequest{})
	plugin, expands := map[csi.PluginCapability_Service_Type]bool{}, map[csi.PluginCapability_VolumeExpansion_Type]bool{}
	for _, capability := range reply.GetCapabilities() {
		plugin[capability.GetService().GetType()], expands[capability.GetVolumeExpansion().GetType()] = true, true
	}
	if err != nil || !plugin[csi.PluginCapability_Service_CONTROLLER_SERVICE] {
		return Capabilities{}, err
	}
	has, err := rpc.GetControllerCapabilities(ctx, conn)
	return Capabilities{
		CreateDelete:    has[csi.ControllerServiceCapability_RPC_CREATE_DELETE_VOLUME],
		Publish:         has[csi.ControllerServiceCapability_RPC_PUBLISH_UNPUBLISH_VOLUME],
		PublishReadOnly: has[csi.ControllerServiceCapability_RPC_PUBLISH_READONLY],
		ListPublished: has[csi.ControllerServiceCapability_RPC_LIST_VOLUMES] &&
			has[csi.ControllerServiceCapability_RPC_LIST_VOLUMES_PUBLISHED_NODES],
		List:                  has[csi.ControllerServiceCapability_RPC_LIST_VOLUMES],
		GetVolume:             has[csi.ControllerServiceCapability_RPC_GET_VOLUME],
		Topology:              plugin[csi.PluginCapability_Service_VOLUME_ACCESSIBILITY_CONSTRAINTS],
		Capacity:              has[csi.ControllerServiceCapability_RPC_GET_CAPACITY],
		Snapshot:              has[csi.ControllerServiceCapability_RPC_CREATE_DELETE_SNAPSHOT],
		Expand:                has[csi.ControllerServiceCapability_RPC_EXPAND_VOLUME],
		ExpandOffline:         expands[csi.PluginCapability_VolumeExpansion_OFFLINE] && !expands[csi.PluginCapability_VolumeExpansion_ONLINE],
		ListSnapshots:         has[csi.ControllerServiceCapability_RPC_LIST_SNAPSHOTS],
		Clone:                 has[csi.ControllerServiceCapability_RPC_CLONE_VOLUME],
		Modify:                has[csi.ControllerServiceCapability_RPC_MODIFY_VOLUME],
		SingleNodeMultiWriter: has[csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER],
		ListHealth:            has[csi.ControllerServiceCapability_RPC_LIST_VOLUME_HEALTH],
		GetHealth: has[csi.ControllerServiceCapability_RPC_GET_VOLUME_HEALTH] ||
			has[csi.ControllerServiceCapability_RPC_LIST_VOLUME_HEALTH],
		VolumeCondition: has[capabilityVolumeCondition],
	}, err
}
