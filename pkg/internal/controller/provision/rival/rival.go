// Package rival notices another process that provisions or deletes this driver's volumes during a term, such as
// an upstream sidecar that a migration left behind. Only work that came up during the term counts: any older
// piece may be the last leader's, finished late.
package rival

import (
	"context"
	"fmt"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Watcher works for one term.
type Watcher struct {
	cluster  *cluster.Cluster
	identity string
	events   *report.Events
	count    prometheus.Counter
	said     sync.Once
	// ours has the claims that began to wait, and the PVs that were released for deletion, until that work is seen to be done.
	ours syncx.Map[types.UID, bool]
}

// NewWatcher takes the identity that this process writes into its PVs.
func NewWatcher(c *cluster.Cluster, identity string, events *report.Events, count prometheus.Counter) *Watcher {
	return &Watcher{cluster: c, identity: identity, events: events, count: count}
}

// Run must start after the caches have caught up.
func (w *Watcher) Run(ctx context.Context) {
	if w.cluster.Scope.Node != "" {
		return // the other nodes' instances are no rivals
	}
	defer w.cluster.Claims.OnChange(w.claimChanged)()
	defer w.cluster.Volumes.OnChange(w.volumeChanged)()
	<-ctx.Done()
}

// NoteOwnDeletion says that this process has asked the driver to delete a PV's volume.
func (w *Watcher) NoteOwnDeletion(pv *corev1.PersistentVolume) { w.ours.Delete(pv.UID) }

func (w *Watcher) claimChanged(old, now *corev1.PersistentVolumeClaim) {
	switch waited, waits := w.cluster.NeedsVolume(old), w.cluster.NeedsVolume(now); {
	case waits && !waited:
		w.ours.Set(now.UID, true)
	case waited && !waits:
		w.ours.Delete(old.UID)
	}
}

func (w *Watcher) volumeChanged(old, now *corev1.PersistentVolume) {
	switch {
	case old == nil:
		if isForeign(now, w.identity) && w.ours.Get(now.Spec.ClaimRef.UID) {
			w.report(now, "provisioned volume "+now.Name)
		}
	case now == nil:
		if w.ours.Get(old.UID) {
			w.report(old, "deleted volume "+old.Name+", unless someone removed its PV by hand")
		}
		w.ours.Delete(old.UID)
	case !awaitsDeletion(now):
		w.ours.Delete(now.UID)
	case old.Status.Phase == corev1.VolumeBound && w.cluster.Scope.Owns(now):
		w.ours.Set(now.UID, true)
	}
}

// isForeign reports whether another provisioner has made a PV for a claim.
func isForeign(pv *corev1.PersistentVolume, identity string) bool {
	if pv.Spec.CSI == nil || pv.Spec.ClaimRef == nil {
		return false
	}
	maker := pv.Spec.CSI.VolumeAttributes[translate.AttributeIdentity]
	return maker != "" && maker != identity
}

func awaitsDeletion(pv *corev1.PersistentVolume) bool {
	_, inTrash := pv.Annotations[wellknown.AnnDeleteAt]
	deletes := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
	return pv.Status.Phase == corev1.VolumeReleased && (deletes || inTrash)
}

func (w *Watcher) report(pv *corev1.PersistentVolume, deed string) {
	w.count.Inc()
	w.said.Do(func() {
		driver := w.cluster.Scope.Driver
		message := fmt.Sprintf("While Outrigger served %s, another process %s. Two sidecars can undo each other's work, and upstream's "+
			"ignores delete-after. Find the other one with `kubectl outrigger doctor %[1]s`.", driver, deed)
		klog.Warning("WARNING: " + message)
		w.events.Warning(report.Volume(pv), wellknown.ReasonRivalDetected, message)
	})
}
