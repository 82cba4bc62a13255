package leader

import (
	"context"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// Upstream's csi-sidecars elects all its controllers on one Lease, and ignores the roles' own after its first start.
// So only Outrigger can keep the two apart.

// combinedState is what a candidate knows of that Lease when it takes a role's own.
type combinedState struct {
	version string
	wasHeld bool
}

// readCombined returns that Lease, or nil, and how long it is still taken. Own is the role's Lease, or nil.
func (s *Set) readCombined(ctx context.Context, role Role, own *coordinationv1.Lease) (*coordinationv1.Lease, time.Duration, error) {
	if role.Combined == "" {
		return nil, 0, nil
	}
	combined, taken, err := s.read(ctx, role.Combined)
	if apierrors.IsForbidden(err) {
		// A rule that names the Leases must not keep a role from running.
		klog.FromContext(ctx).Info("Cannot tell whether upstream's csi-sidecars leads; allow get on its Lease", "itsLease", role.Combined)
		return nil, 0, nil
	}
	if hasRunOut := own != nil && combined != nil && noteOf(own).Combined == versionOf(combined); hasRunOut {
		return combined, 0, nil
	}
	return combined, taken, err
}

// yieldToCombined ends a term once csi-sidecars holds its Lease in another version than the one that was free.
func (s *Set) yieldToCombined(ctx context.Context, role Role, free string, h *Holder) {
	isTaken := func(lease *coordinationv1.Lease) bool {
		return lease != nil && holder(lease) != "" && versionOf(lease) != free
	}
	for role.Combined != "" && ctx.Err() == nil {
		if !s.watchFor(ctx, role.Combined, isTaken) {
			// No watch to be had, or it has ended.
			syncx.Sleep(ctx, s.cfg.RetryPeriod)
			lease, _, err := s.read(ctx, role.Combined)
			if apierrors.IsForbidden(err) {
				return
			}
			if !isTaken(lease) {
				continue
			}
		}
		klog.FromContext(ctx).Info("Giving up the Lease, since upstream's csi-sidecars leads this driver", "itsLease", role.Combined)
		h.noteCombined()
		h.Resign()
		return
	}
}

// noteCombined makes the Lease show that csi-sidecars has led, even if its own Lease is deleted later.
func (h *Holder) noteCombined() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.note.Combined = "seen held"
}

// watchFor reports whether a Lease met a condition before its watch ended.
func (s *Set) watchFor(ctx context.Context, name string, condition func(*coordinationv1.Lease) bool) bool {
	w, err := s.cfg.Leases.Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + name, ResourceVersion: "0"})
	if err != nil {
		return false
	}
	defer w.Stop()
	for event := range w.ResultChan() {
		if lease, ok := event.Object.(*coordinationv1.Lease); ok && event.Type != watch.Deleted && condition(lease) {
			return true
		}
	}
	return false
}
