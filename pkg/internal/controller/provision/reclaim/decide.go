package reclaim

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// step is what a PV of this driver needs next.
type step int

const (
	stepNone step = iota
	// stepFixFinalizer makes the finalizer match the policy.
	stepFixFinalizer
	// stepDelete deletes the volume, and then the PV.
	stepDelete
	// stepEnterTrash starts the delete-after period. The PV is Retain meanwhile, so that upstream would keep it after a rollback.
	stepEnterTrash
	// stepWaitInTrash gives it the policy Delete again at its deadline.
	stepWaitInTrash
	// stepWaitSuperseded is for a PV that is retained because another needs its storage.
	stepWaitSuperseded
	// stepClearMarks removes the marks that were written for another claim, or on another PV object.
	stepClearMarks
	// stepWritePath writes the volume's path on the PV, since the class and the names that tell it can change.
	stepWritePath
	// stepExplainStuck is for a PV that was deleted, and whose volume will never be released.
	stepExplainStuck
	// stepWarnClaim is for a PV that was deleted while it has a claim.
	stepWarnClaim
)

// leadsToDeletion reports whether a leaving PV's volume is deleted at this step, or may be at the next.
func (s step) leadsToDeletion() bool { return s == stepDelete || s == stepWritePath }

// decide is pure. The class is nil if it is gone.
func decide(pv *corev1.PersistentVolume, class *storagev1.StorageClass, settings translate.Settings) step {
	hasFinalizer := slices.Contains(pv.Finalizers, wellknown.FinalizerProvisioner)
	deletes := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
	phase := pv.Status.Phase

	switch leaving := decideLeaving(pv, class); {
	case isGoing(pv) && phase == corev1.VolumeBound:
		return decideDeleted(pv)
	case isGoing(pv):
		return stepNone
	case mark.AreStale(pv):
		return stepClearMarks
	case mark.LacksPath(pv, translate.PathOf(pv, class, settings)):
		return stepWritePath
	case leaving != stepNone:
		return leaving
	case !deletes && hasFinalizer, deletes && !hasFinalizer && phase == corev1.VolumeBound:
		return stepFixFinalizer
	case pv.DeletionTimestamp != nil:
		return decideDeleted(pv)
	}
	return stepNone
}

// decideDeleted is for a PV that was deleted, and has no other work.
func decideDeleted(pv *corev1.PersistentVolume) step {
	switch phase := pv.Status.Phase; {
	case phase == corev1.VolumeBound && hasClaim(pv):
		return stepWarnClaim
	case phase == corev1.VolumeFailed, phase == corev1.VolumeAvailable && !hasClaim(pv):
		return stepExplainStuck
	}
	return stepNone
}

func decideLeaving(pv *corev1.PersistentVolume, class *storagev1.StorageClass) step {
	if pv.Status.Phase != corev1.VolumeReleased || !mark.IsLeaving(pv) {
		return stepNone
	}
	_, hasDelay := translate.DelayOf(pv, class)
	switch {
	case mark.Of(pv).HasDeadline:
		return stepWaitInTrash
	case mark.IsSuperseded(pv):
		return stepWaitSuperseded
	case hasDelay && hasClaim(pv):
		return stepEnterTrash
	}
	return stepDelete
}

// isGoing reports whether a PV has been deleted with nothing of the provisioner's to hold it. Upstream leaves its volume alone too.
func isGoing(pv *corev1.PersistentVolume) bool {
	return pv.DeletionTimestamp != nil && !slices.Contains(pv.Finalizers, wellknown.FinalizerProvisioner)
}

func hasClaim(pv *corev1.PersistentVolume) bool {
	return pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID != ""
}

// sameInputs compares what decides whether and how a PV's volume is deleted.
func sameInputs(a, b *corev1.PersistentVolume) bool {
	annotations := []string{
		wellknown.AnnDeleteAfter, wellknown.AnnDeleteAt, wellknown.AnnPlace, wellknown.AnnWaited, wellknown.AnnRetained,
		wellknown.AnnSupersededBy, wellknown.AnnDeletionSecretName, wellknown.AnnDeletionSecretNamespace,
	}
	return a.Status.Phase == b.Status.Phase &&
		a.Spec.PersistentVolumeReclaimPolicy == b.Spec.PersistentVolumeReclaimPolicy &&
		ptr.Deref(a.Spec.ClaimRef, corev1.ObjectReference{}) == ptr.Deref(b.Spec.ClaimRef, corev1.ObjectReference{}) &&
		!slices.ContainsFunc(annotations, func(key string) bool { return a.Annotations[key] != b.Annotations[key] })
}
