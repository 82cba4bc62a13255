package driver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/kubernetes-csi/csi-lib-utils/rpc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// A driver can hang with its socket open. It is probed regularly, and counts as down once it has answered no call of any
// kind for Config.HangGrace. Probe decides nothing alone: many drivers ask their backend for it, or wait for their other work.

const (
	// minHangGrace keeps a grace of zero from making every slow probe an outage.
	minHangGrace = 3 * time.Second
	// firstProbeTimeout is how long a new connection waits for Probe's answer.
	firstProbeTimeout = 3 * time.Second
)

func (d *Connection) hangGrace() time.Duration { return max(d.cfg.HangGrace, minHangGrace) }

// saysNotReady is for a driver that is still starting, and so might take what it has not loaded yet for gone.
func (d *Connection) saysNotReady(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, firstProbeTimeout)
	defer cancel()
	ready, err := rpc.Probe(ctx, d.conn)
	return err == nil && !ready
}

// ProbeRegularly returns when ctx ends.
func (d *Connection) ProbeRegularly(ctx context.Context) {
	period := min(d.hangGrace()/3, 10*time.Second)
	for wasAway := false; syncx.Sleep(ctx, period); {
		d.askForAnyAnswer(ctx, period)
		if d.hungFor() > 0 && ctx.Err() == nil {
			klog.FromContext(ctx).Error(d.Ready(), "The driver hangs", "socket", d.cfg.Socket)
		}
		isAway := d.DownFor() >= d.hangGrace()
		if isAway && !wasAway {
			d.notify()
		}
		wasAway = isAway
	}
}

func (d *Connection) askForAnyAnswer(ctx context.Context, probeTimeout time.Duration) {
	if !d.current() {
		d.silentSince.Store(nil) // Watch knows that it is down
		return
	}
	d.silentSince.CompareAndSwap(nil, new(time.Now()))
	ctx, cancel := context.WithTimeout(ctx, d.hangGrace())
	defer cancel()
	probeCtx, cancelProbe := context.WithTimeout(ctx, probeTimeout)
	defer cancelProbe()
	// Any answer ends the silence, so the results do not matter.
	_, _ = rpc.Probe(probeCtx, d.conn)
	if d.silentSince.Load() != nil {
		_, _ = rpc.GetDriverName(ctx, d.conn)
	}
}

// mayBeBusy reports whether a call that began before the silence is still within its timeout. Some drivers serve one call at a time.
func (d *Connection) mayBeBusy() bool {
	silent := d.silentSince.Load()
	for began := range d.running.Snapshot() {
		if silent == nil || began.Before(*silent) {
			return true
		}
	}
	return false
}

func (d *Connection) noteAnswer() {
	wasHung := d.hungFor() > 0
	d.silentSince.Store(nil)
	if wasHung {
		d.notify()
	}
}

// hungFor returns how long the driver has been silent, or zero within the grace.
func (d *Connection) hungFor() time.Duration {
	since := d.silentSince.Load()
	if since == nil || time.Since(*since) < d.hangGrace() {
		return 0
	}
	return time.Since(*since)
}

// CheckLive probes a driver on a new connection, so that it also finds one that accepts no more.
// It shares nothing with a Connection, and so takes no slot.
func CheckLive(ctx context.Context, socket string) error {
	dial := func(ctx context.Context, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	conn, err := grpc.NewClient("passthrough:///localhost",
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithContextDialer(dial))
	if err != nil {
		return err
	}
	defer conn.Close()
	ready, err := rpc.Probe(ctx, conn)
	if err != nil {
		return fmt.Errorf("the driver's Probe failed: %w", err)
	}
	if !ready {
		return errors.New("the driver's Probe says that it is not ready")
	}
	return nil
}
