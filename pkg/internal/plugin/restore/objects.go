package restore

import (
	"context"
	"encoding/json"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/trash"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// fieldManager is the name under which the API server notes what a restore writes on a claim.
const fieldManager = "kubectl-outrigger"

// stage is where a PV is, as far as a restore is concerned.
type stage int

const (
	// stageOther is in use, or has no claim to restore.
	stageOther stage = iota
	// stageEndangered still has its claim, but one of the two has been deleted.
	stageEndangered
	// stageArriving has lost its claim, and enters the trash once the sidecar sees that.
	stageArriving
	stageTrashed
	// stageDue has lost its claim, and its volume may be deleted at any moment.
	stageDue
	// stageKept has lost its claim, and is Retain with no deadline.
	stageKept
	// stageUnfinished is in a restore that was interrupted.
	stageUnfinished
)

// stageOf is pure. It takes the claim that has the name in the PV's claimRef, and the PV's class. Either may be nil.
func stageOf(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) stage {
	if pv.Spec.ClaimRef == nil {
		return stageOther
	}
	hasClaim := claim != nil && belongsTo(pv, claim)
	_, delayed := translate.DelayOf(pv, class)
	switch {
	case cluster.IsTrashed(pv):
		return stageTrashed
	case isReserved(pv), isStandIn(pv):
		return stageUnfinished
	case hasClaim:
		return stageWithClaim(pv, claim)
	case pv.Status.Phase == corev1.VolumeFailed || pv.Spec.ClaimRef.UID == "":
		return stageOther
	case pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain:
		return stageKept
	case delayed && !mark.Of(pv).HasDeadline:
		return stageArriving
	}
	return stageDue
}

func stageWithClaim(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) stage {
	switch {
	case pv.DeletionTimestamp != nil || claim.DeletionTimestamp != nil:
		return stageEndangered
	case claim.Annotations[wellknown.AnnRestoring] != "":
		return stageUnfinished
	}
	return stageOther
}

func belongsTo(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) bool {
	return pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == claim.UID
}

// isReserved reports whether a restore holds a PV for whichever claim has, or next has, the name in its claimRef.
// The annotation can outlast that, if someone has ended the restore by hand.
func isReserved(pv *corev1.PersistentVolume) bool {
	retains := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
	return pv.Annotations[wellknown.AnnRestoring] != "" && pv.Spec.ClaimRef != nil && retains && !mark.IsLeaving(pv)
}

// refusal says why a PV in stageOther cannot be given to a claim.
func refusal(pv *corev1.PersistentVolume) error {
	switch ref := pv.Spec.ClaimRef; {
	case ref == nil:
		return fmt.Errorf("pv/%s is not in the trash: it has no claim to restore, and any claim can bind to it", pv.Name)
	case pv.Status.Phase == corev1.VolumeBound:
		return fmt.Errorf("pv/%s is not in the trash: it is bound to claim %s/%s", pv.Name, ref.Namespace, ref.Name)
	}
	return trash.NotInTrash(pv)
}

func (c *Cluster) class(ctx context.Context, pv *corev1.PersistentVolume) (*storagev1.StorageClass, error) {
	return trash.ClassOf(ctx, c.Client, pv)
}

// patch is a JSON merge patch of a PV or a claim.
type patch struct {
	Metadata struct {
		ResourceVersion string                      `json:"resourceVersion,omitempty"`
		Labels          map[string]string           `json:"labels,omitempty"`
		Annotations     map[string]*string          `json:"annotations,omitempty"`
		Finalizers      []string                    `json:"finalizers,omitzero"`
		ManagedFields   []metav1.ManagedFieldsEntry `json:"managedFields,omitempty"`
	} `json:"metadata"`
	Spec volumeSpec `json:"spec,omitzero"`
}

type volumeSpec struct {
	Policy   corev1.PersistentVolumeReclaimPolicy `json:"persistentVolumeReclaimPolicy,omitempty"`
	ClaimRef claimRef                             `json:"claimRef,omitzero"`
}

// claimRef omits no empty field, so that nothing of the old reference stays.
type claimRef struct {
	Namespace       string    `json:"namespace"`
	Name            string    `json:"name"`
	UID             types.UID `json:"uid"`
	ResourceVersion string    `json:"resourceVersion"`
}

// patchVolume changes a PV only if nobody else has since it was read.
func (c *Cluster) patchVolume(
	ctx context.Context, pv *corev1.PersistentVolume, annotations map[string]*string, spec volumeSpec, dryRun ...string,
) (*corev1.PersistentVolume, error) {
	change := patch{Spec: spec}
	change.Metadata.Annotations = annotations
	return c.sendPatch(ctx, pv, change, metav1.PatchOptions{DryRun: dryRun})
}

func (c *Cluster) sendPatch(
	ctx context.Context, pv *corev1.PersistentVolume, change patch, options metav1.PatchOptions,
) (*corev1.PersistentVolume, error) {
	change.Metadata.ResourceVersion = pv.ResourceVersion
	data, err := json.Marshal(change)
	if err != nil {
		return pv, err
	}
	patched, err := c.Client.CoreV1().PersistentVolumes().Patch(ctx, pv.Name, types.MergePatchType, data, options)
	if err != nil {
		return pv, fmt.Errorf("updating pv/%s: %w", pv.Name, err)
	}
	return patched, nil
}

// deletedClaim is the UID of the claim that a PV had before the restore.
func deletedClaim(pv *corev1.PersistentVolume) types.UID {
	if isReserved(pv) {
		return types.UID(pv.Annotations[wellknown.AnnRestoring])
	}
	return pv.Spec.ClaimRef.UID
}
