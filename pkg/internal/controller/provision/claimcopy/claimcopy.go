// Package claimcopy keeps on each PV with a delete-after period what a restore needs of its claim.
// It watches bound claims, which the provisioner otherwise has no use for, only once there is such a PV.
package claimcopy

import (
	"cmp"
	"context"
	"fmt"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// workers are few, because one edit of a class can make work for all of its PVs, and none of it is urgent.
const workers = 4

// Keeper works for one term.
type Keeper struct {
	Queue    *queue.Queue[string]
	cluster  *cluster.Cluster
	reporter *report.Reporter
	settings translate.Settings

	// claims holds the driver's bound claims, each with its copy as its only annotation.
	claims *cache.Cache[corev1.PersistentVolumeClaim, *corev1.PersistentVolumeClaim]
	// departed holds, by PV, a deleted claim as it last was, until that is written.
	departed syncx.Map[string, *corev1.PersistentVolumeClaim]
	needed   chan struct{}
	need     func()
}

// NewKeeper returns a Keeper whose queue has not started.
func NewKeeper(env *role.Env, reporter *report.Reporter, settings translate.Settings) *Keeper {
	k := &Keeper{cluster: env.Cluster, reporter: reporter, settings: settings, needed: make(chan struct{})}
	k.need = sync.OnceFunc(func() { close(k.needed) })
	k.claims = cache.New[corev1.PersistentVolumeClaim](cache.Source[corev1.PersistentVolumeClaim]{
		Client: env.Cluster.Client.CoreV1().RESTClient(), Resource: "persistentvolumeclaims", Transform: k.transform,
	})
	k.Queue = role.NewQueue(env, queue.Config[string]{
		Name: "outrigger-claim-copies", Workers: workers, Reconcile: k.reconcile, OnError: k.report,
		Group: func(name string) string { return cluster.NamespaceOf(k.cluster.Volumes.Get(name)) },
	})
	return k
}

func (k *Keeper) transform(claim *corev1.PersistentVolumeClaim) bool {
	volume := claim.Spec.VolumeName
	if volume == "" || !k.cluster.Scope.Requested(claim) && k.cluster.Volumes.Get(volume) == nil {
		return false
	}
	*claim = corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID, ResourceVersion: claim.ResourceVersion,
			Annotations: map[string]string{wellknown.AnnClaim: translate.EncodeClaim(claim)},
		},
		Spec: corev1.PersistentVolumeClaimSpec{VolumeName: volume},
	}
	return true
}

// WatchClaims does so from when a PV needs it, until ctx ends.
func (k *Keeper) WatchClaims(ctx context.Context) {
	select {
	case <-k.needed:
		k.claims.Run(ctx)
	case <-ctx.Done():
	}
}

// Handlers turns changes into work.
func (k *Keeper) Handlers() (cancels []func()) {
	return []func(){
		k.claims.OnChange(k.claimChanged),
		k.cluster.Classes.OnChange(k.classChanged),
		k.cluster.Volumes.OnChange(func(_, now *corev1.PersistentVolume) { k.Enqueue(now) }),
	}
}

// Enqueue looks at a PV, which may be nil.
func (k *Keeper) Enqueue(pv *corev1.PersistentVolume) {
	if pv == nil || !k.cluster.Scope.Owns(pv) {
		return
	}
	class := k.cluster.ClassOf(pv)
	if isRestorable(pv, class) {
		k.need()
	}
	if len(changes(pv, class, k.settings, k.copyFor(pv))) > 0 {
		k.Queue.Add(pv.Name)
	}
}

func (k *Keeper) claimChanged(old, now *corev1.PersistentVolumeClaim) {
	volume := cmp.Or(now, old).Spec.VolumeName
	if now != nil {
		k.Enqueue(k.cluster.Volumes.Get(volume))
		return
	}
	k.departed.Set(volume, old)
	k.Queue.Add(volume)
}

func (k *Keeper) classChanged(old, now *storagev1.StorageClass) {
	isSame := old != nil && translate.ClassDelay(old) == translate.ClassDelay(now)
	if now == nil || isSame || !k.cluster.Scope.Names(now.Provisioner) {
		return
	}
	for pv := range k.cluster.Volumes.All() {
		if translate.ClassOfVolume(pv) == now.Name {
			k.Enqueue(pv)
		}
	}
}

// copyFor returns the copy of a PV's claim, or "" if that claim has not been seen.
// An edit is missed if the claim is deleted before any leader has seen it.
func (k *Keeper) copyFor(pv *corev1.PersistentVolume) string {
	ref := pv.Spec.ClaimRef
	if ref == nil {
		return ""
	}
	for _, claim := range []*corev1.PersistentVolumeClaim{k.claims.Get(cache.Key(ref.Namespace, ref.Name)), k.departed.Get(pv.Name)} {
		if claim != nil && claim.UID == ref.UID {
			return claim.Annotations[wellknown.AnnClaim]
		}
	}
	return ""
}

func (k *Keeper) reconcile(ctx context.Context, name string) error {
	departed := k.departed.Get(name)
	if err := k.write(ctx, k.cluster.Volumes.Get(name)); cluster.IgnoreNotFound(err) != nil {
		return fmt.Errorf("cannot save on the PV what a restore needs of its claim: %w", err)
	}
	if departed != nil {
		k.departed.Delete(name)
	}
	k.reporter.Resolve(subject(name))
	return nil
}

func (k *Keeper) write(ctx context.Context, pv *corev1.PersistentVolume) error {
	if pv == nil || !k.cluster.Scope.Owns(pv) {
		return nil
	}
	annotations := changes(pv, k.cluster.ClassOf(pv), k.settings, k.copyFor(pv))
	if len(annotations) == 0 {
		return nil
	}
	return k.cluster.PatchVolumeMetadata(ctx, pv, cluster.Metadata{Annotations: annotations})
}

func subject(name string) string { return "copy/" + name }

func (k *Keeper) report(ctx context.Context, name string, err error, retry time.Duration) {
	if pv := k.cluster.Volumes.Get(name); pv != nil {
		about := report.Subject{Key: subject(name), Objects: []corev1.ObjectReference{report.Volume(pv)}, Failed: wellknown.ReasonClaimCopyFailed}
		k.reporter.Report(ctx, about, err, retry)
	}
}

// maxAnnotations leaves room for a deadline within the 256 KiB that Kubernetes allows.
const maxAnnotations = 252 << 10

// isRestorable reports whether a PV is in the trash, or will be once its claim is deleted.
func isRestorable(pv *corev1.PersistentVolume, class *storagev1.StorageClass) bool {
	_, delayed := translate.DelayOf(pv, class)
	return cluster.IsTrashed(pv) || delayed && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
}

// changes returns the annotations to set on a PV, with nil for those to remove. It is pure.
// The class is nil if it is gone, and the claim's copy "" if it is unknown.
func changes(
	pv *corev1.PersistentVolume, class *storagev1.StorageClass, settings translate.Settings, claimCopy string,
) map[string]*string {
	changed := map[string]*string{}
	want := func(key, value string) {
		switch {
		case pv.Annotations[key] == value:
		case value == "":
			changed[key] = nil
		default:
			changed[key] = &value
		}
	}
	deletes := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
	restorable := isRestorable(pv, class)

	if deletes && pv.Status.Phase == corev1.VolumeBound {
		// A class is often deleted together with its claims.
		inherited := ""
		if delay, delayed := translate.DelayOf(pv, class); delayed && delay.FromClass {
			inherited = delay.Value
		}
		want(wellknown.AnnClassDeleteAfter, inherited)
		if !restorable {
			want(wellknown.AnnClaim, "")
		}
	}
	if restorable && class != nil && pv.Annotations[wellknown.AnnSharing] == "" {
		want(wellknown.AnnSharing, string(translate.SharingOf(pv, class, settings)))
	}
	if restorable && claimCopy != "" && sizeOfOthers(pv)+len(claimCopy) <= maxAnnotations {
		want(wellknown.AnnClaim, claimCopy)
	}
	return changed
}

func sizeOfOthers(pv *corev1.PersistentVolume) (size int) {
	for key, value := range pv.Annotations {
		if key != wellknown.AnnClaim {
			size += len(key) + len(value)
		}
	}
	return size
}
