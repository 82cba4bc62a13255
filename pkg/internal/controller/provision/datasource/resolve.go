// Package datasource checks the snapshot or claim that a claim is filled from, and protects it from deletion meanwhile.
package datasource

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Of returns the snapshot or claim that a claim names as its data source, or nil.
func Of(claim *corev1.PersistentVolumeClaim) *translate.Source {
	ref := claim.Spec.DataSourceRef
	if local := claim.Spec.DataSource; local != nil {
		ref = &corev1.TypedObjectReference{APIGroup: local.APIGroup, Kind: local.Kind, Name: local.Name}
	}
	if ref == nil {
		return nil
	}
	if group, known := sourceGroup(ref.Kind); !known || group != ptr.Deref(ref.APIGroup, "") {
		return nil
	}
	return &translate.Source{Kind: ref.Kind, Name: ref.Name, Namespace: cmp.Or(ptr.Deref(ref.Namespace, ""), claim.Namespace)}
}

func sourceGroup(kind string) (group string, known bool) {
	if kind == translate.KindSnapshot {
		return cluster.SnapshotGroup, true
	}
	return "", kind == translate.KindClaim
}

// Resolver finds the driver's handle of a data source.
type Resolver struct {
	Cluster *cluster.Cluster
	Driver  *driver.Driver
	// CrossNamespace is the gate, and PreventModeConversion the flag.
	CrossNamespace, PreventModeConversion bool

	// listed is the latest list of contents, until expiry. They are set under listing.
	listed  atomic.Pointer[contentList]
	expiry  *time.Timer
	listing syncx.Locks
}

// Resolve checks that a claim may be filled from its source, and returns it with the driver's handle.
func (r *Resolver) Resolve(ctx context.Context, claim *corev1.PersistentVolumeClaim, source translate.Source) (Resolved, error) {
	able, capability, resolve := r.Driver.Capabilities.Clone, "CLONE_VOLUME", r.cloneHandle
	if source.Kind == translate.KindSnapshot {
		able, capability, resolve = r.Driver.Capabilities.Snapshot, "CREATE_DELETE_SNAPSHOT", r.snapshotHandle
	}
	if !able {
		return Resolved{}, refuse("Recreate the claim without a data source",
			"driver %s cannot fill a volume from a %s: it lacks the capability %s", r.Driver.Name, source.Kind, capability)
	}
	if source.Namespace != claim.Namespace && !r.CrossNamespace {
		return Resolved{}, refuse("That needs --feature-gates=CrossNamespaceVolumeDataSource=true",
			"the data source is in another namespace")
	}
	// Claims that wait for the same thing share one poll.
	topic := fmt.Sprint(source, claim.Namespace, claim.Spec.Resources.Requests.Storage(), volumeMode(claim.Spec.VolumeMode))
	return queue.CheckOrPoll(ctx, topic, func(ctx context.Context) (Resolved, error) {
		// The grant comes first, so that no message tells of another namespace's objects.
		if source.Namespace != claim.Namespace {
			if err := r.checkGrant(ctx, claim.Namespace, source); err != nil {
				return Resolved{}, err
			}
		}
		return resolve(ctx, claim, source)
	})
}

func volumeMode(mode *corev1.PersistentVolumeMode) corev1.PersistentVolumeMode {
	return ptr.Deref(mode, corev1.PersistentVolumeFilesystem)
}

func describe(source translate.Source) string {
	return "the source " + source.Kind + " " + cache.Key(source.Namespace, source.Name)
}

func unreadableSource(source translate.Source, err error) error {
	if !apierrors.IsNotFound(err) {
		return fmt.Errorf("cannot read %s: %w", describe(source), err)
	}
	hint := "Create it"
	if source.Kind == translate.KindSnapshot {
		hint += ", and check that the snapshot CRDs are installed"
	}
	return refuse(hint, "%s does not exist", describe(source))
}

func (r *Resolver) checkGrant(ctx context.Context, from string, source translate.Source) error {
	grants, err := r.Cluster.ReferenceGrants(ctx, source.Namespace)
	if cluster.IgnoreNotFound(err) != nil {
		return fmt.Errorf("cannot list the ReferenceGrants of namespace %s: %w", source.Namespace, err)
	}
	group, _ := sourceGroup(source.Kind)
	if !slices.ContainsFunc(grants, func(grant cluster.ReferenceGrant) bool { return grant.Permits(from, group, source.Kind, source.Name) }) {
		return queue.Retryf("no ReferenceGrant lets claims in namespace %s use %s", from, describe(source)).
			WithHint(fmt.Sprintf("Ask the owner of namespace %s for one", source.Namespace))
	}
	return nil
}

func refuse(hint, format string, args ...any) error {
	return queue.Retryf(format, args...).WithHint(hint)
}

func refuseDeleted(source translate.Source) error {
	return refuse("Recreate the claim with another source", "%s is being deleted", describe(source))
}

func refuseTooSmall(source translate.Source, size *resource.Quantity) error {
	return refuse("Recreate it with a size of at least "+size.String(), "the claim is smaller than %s", describe(source))
}

func waitUntil(source translate.Source, state string) error {
	return queue.Waitf("waiting for %s to be %s", describe(source), state).
		WithHint("Describe that object to see what it waits for, or recreate the claim with another source")
}

func (r *Resolver) cloneHandle(ctx context.Context, claim *corev1.PersistentVolumeClaim, source translate.Source) (Resolved, error) {
	origin, err := r.Cluster.Client.CoreV1().PersistentVolumeClaims(source.Namespace).Get(ctx, source.Name, metav1.GetOptions{})
	if err != nil {
		return Resolved{}, unreadableSource(source, err)
	}
	switch size := origin.Spec.Resources.Requests.Storage(); {
	case origin.DeletionTimestamp != nil:
		return Resolved{}, refuseDeleted(source)
	case origin.Status.Phase != corev1.ClaimBound:
		return Resolved{}, waitUntil(source, "Bound")
	case translate.ClassOf(origin) == "":
		return Resolved{}, refuse("Only a claim with a class can be cloned", "%s has no StorageClass", describe(source))
	case claim.Spec.Resources.Requests.Storage().Cmp(*size) < 0:
		return Resolved{}, refuseTooSmall(source, size)
	}

	pv, err := r.Cluster.Client.CoreV1().PersistentVolumes().Get(ctx, origin.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return Resolved{}, fmt.Errorf("cannot read the PV of %s: %w", describe(source), err)
	}
	isOurs := pv.Spec.CSI != nil && pv.Spec.CSI.Driver == r.Driver.Name
	isBound := pv.Status.Phase == corev1.VolumeBound && pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == origin.UID
	has, wanted := volumeMode(pv.Spec.VolumeMode), volumeMode(claim.Spec.VolumeMode)
	switch {
	case !isOurs:
		return Resolved{}, refuse("Use a class of the source's driver",
			"%s is not a CSI volume of driver %s", describe(source), r.Driver.Name)
	case !isBound:
		return Resolved{}, refuse("Repair that binding", "PV %s is not bound to %s", pv.Name, describe(source))
	case has != wanted:
		return Resolved{}, refuse("Recreate the claim with the source's volumeMode",
			"%s has volume mode %s and the claim %s", describe(source), has, wanted)
	}
	source.Handle = pv.Spec.CSI.VolumeHandle
	return Resolved{Source: source, ofPV: translate.PlaceOfVolumes(r.Driver.Name, pv)}, nil
}

func (r *Resolver) snapshotHandle(ctx context.Context, claim *corev1.PersistentVolumeClaim, source translate.Source) (Resolved, error) {
	snapshot, err := r.Cluster.Snapshot(ctx, source.Namespace, source.Name)
	switch {
	case err != nil:
		return Resolved{}, unreadableSource(source, err)
	case snapshot.DeletionTimestamp != nil && !slices.Contains(snapshot.Finalizers, wellknown.FinalizerSnapshotSource):
		return Resolved{}, refuseDeleted(source)
	case snapshot.Status.Content == "" || !snapshot.Status.ReadyToUse:
		return Resolved{}, waitUntil(source, "ready")
	}

	content, err := cluster.GetCustom[snapshotv1.VolumeSnapshotContent](ctx, r.Cluster, contents(), snapshot.Status.Content)
	if err != nil {
		return Resolved{}, fmt.Errorf("cannot read the content of %s: %w", describe(source), err)
	}
	ref := content.Spec.VolumeSnapshotRef
	isBound := ref.UID == snapshot.UID && ref.Namespace == snapshot.Namespace && ref.Name == snapshot.Name
	switch size := snapshot.Status.RestoreSize; {
	case !isBound:
		return Resolved{}, refuse("Repair that binding", "VolumeSnapshotContent %s is not bound to %s", content.Name, describe(source))
	case content.Spec.Driver != r.Driver.Name:
		return Resolved{}, refuse("Use a class of the snapshot's driver",
			"%s belongs to driver %s, not %s", describe(source), content.Spec.Driver, r.Driver.Name)
	case handleOf(content) == "":
		return Resolved{}, waitUntil(source, "ready")
	case size != nil && claim.Spec.Resources.Requests.Storage().Cmp(*size) < 0:
		return Resolved{}, refuseTooSmall(source, size)
	}
	return resolvedFrom(source, content), r.checkMode(claim, source, content)
}

func (r *Resolver) checkMode(
	claim *corev1.PersistentVolumeClaim, source translate.Source, content *snapshotv1.VolumeSnapshotContent,
) error {
	has, wanted := content.Spec.SourceVolumeMode, volumeMode(claim.Spec.VolumeMode)
	mayConvert, _ := strconv.ParseBool(content.Annotations[wellknown.AnnAllowVolumeModeChange])
	if !r.PreventModeConversion || mayConvert || has == nil || *has == wanted {
		return nil
	}
	hint := fmt.Sprintf("Use the same volumeMode, or have an administrator set %s=true on VolumeSnapshotContent %s",
		wellknown.AnnAllowVolumeModeChange, content.Name)
	return refuse(hint, "%s has volume mode %s and the claim %s", describe(source), *has, wanted)
}
