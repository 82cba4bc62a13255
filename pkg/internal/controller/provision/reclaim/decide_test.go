package reclaim

import (
	"maps"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

type edit func(*corev1.PersistentVolume, *storagev1.StorageClass)

func annotated(annotations map[string]string) edit {
	return func(pv *corev1.PersistentVolume, _ *storagev1.StorageClass) { maps.Copy(pv.Annotations, annotations) }
}

func finalizer(pv *corev1.PersistentVolume, _ *storagev1.StorageClass) {
	pv.Finalizers = []string{wellknown.FinalizerProvisioner}
}

func terminating(pv *corev1.PersistentVolume, _ *storagev1.StorageClass) {
	pv.DeletionTimestamp = &metav1.Time{}
}

func claimed(pv *corev1.PersistentVolume, _ *storagev1.StorageClass) {
	pv.Spec.ClaimRef = &corev1.ObjectReference{Name: "data", UID: "claim"}
}

func byClaim(_ *corev1.PersistentVolume, class *storagev1.StorageClass) {
	class.Parameters = map[string]string{"subDir": "${pvc.metadata.name}"}
}

func TestWhatAPVNeedsNext(t *testing.T) {
	type set = map[string]string
	delay, deadline := annotated(set{wellknown.AnnDeleteAfter: "7d"}), annotated(set{wellknown.AnnDeleteAt: "2030-01-01T00:00:00Z"})
	passed, waited := annotated(set{wellknown.AnnDeleteAt: "2001-01-01T00:00:00Z"}), annotated(set{wellknown.AnnWaited: "0"})
	superseded := annotated(set{wellknown.AnnRetained: wellknown.RetainedSuperseded, wellknown.AnnSupersededBy: "other"})
	own, copied := annotated(set{wellknown.AnnMarkedFor: "pv/claim"}), annotated(set{wellknown.AnnMarkedFor: "original/claim"})
	earlier, written := annotated(set{wellknown.AnnMarkedFor: "pv/earlier"}), annotated(set{wellknown.AnnPlace: "dir:/data"})
	now := time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)
	for i, tc := range []struct {
		phase    corev1.PersistentVolumePhase
		policy   corev1.PersistentVolumeReclaimPolicy
		has      []edit
		want     step
		standing sharing.Standing
	}{
		{"Bound", "Delete", []edit{claimed, finalizer}, stepNone, sharing.Kept},
		{"Bound", "Delete", []edit{claimed}, stepFixFinalizer, sharing.Kept},
		{"Bound", "Retain", []edit{claimed, finalizer}, stepFixFinalizer, sharing.Kept},
		{"Bound", "Delete", []edit{claimed, finalizer, terminating}, stepWarnClaim, sharing.Kept},
		{"Bound", "Retain", []edit{claimed, terminating}, stepWarnClaim, sharing.Kept},
		{"Bound", "Delete", []edit{claimed, finalizer, delay}, stepNone, sharing.Kept},
		{"Bound", "Retain", []edit{claimed, finalizer, deadline}, stepClearMarks, sharing.Kept},
		{"Bound", "Delete", []edit{claimed, finalizer, byClaim}, stepWritePath, sharing.Kept},
		{"Bound", "Delete", []edit{claimed, finalizer, byClaim, written}, stepNone, sharing.Kept},
		{"Released", "Delete", []edit{claimed, finalizer}, stepDelete, sharing.Due},
		{"Released", "Delete", []edit{claimed}, stepDelete, sharing.Due},
		{"Released", "Delete", []edit{finalizer}, stepDelete, sharing.Kept},
		{"Released", "Delete", []edit{claimed, terminating}, stepNone, sharing.Due},
		{"Released", "Retain", []edit{claimed}, stepNone, sharing.Kept},
		{"Released", "Retain", []edit{claimed, delay}, stepNone, sharing.Kept},
		{"Released", "Delete", []edit{claimed, finalizer, delay}, stepEnterTrash, sharing.Trashed},
		{"Released", "Retain", []edit{claimed, finalizer, delay, deadline}, stepWaitInTrash, sharing.Trashed},
		{"Released", "Retain", []edit{claimed, finalizer, passed, own}, stepWaitInTrash, sharing.Expired},
		{"Released", "Delete", []edit{claimed, finalizer, delay, deadline}, stepWaitInTrash, sharing.Expired},
		{"Released", "Retain", []edit{claimed, finalizer, passed, copied}, stepClearMarks, sharing.Kept},
		{"Released", "Retain", []edit{claimed, finalizer, passed, earlier}, stepClearMarks, sharing.Kept},
		{"Pending", "Retain", []edit{claimed, finalizer, passed}, stepClearMarks, sharing.Kept},
		{"Released", "Retain", []edit{claimed, superseded, waited, own}, stepWaitSuperseded, sharing.Superseded},
		{"Released", "Retain", []edit{claimed, superseded, deadline, own}, stepWaitInTrash, sharing.Trashed},
		{"Released", "Retain", []edit{claimed, superseded, own}, stepNone, sharing.Kept},
		{"Released", "Retain", []edit{claimed, superseded, waited, copied}, stepClearMarks, sharing.Kept},
		{"Released", "Delete", []edit{claimed, superseded, waited, own}, stepDelete, sharing.Due},
		{"Available", "Delete", []edit{finalizer, terminating}, stepExplainStuck, sharing.Kept},
		{"Available", "Delete", []edit{claimed, finalizer, terminating}, stepNone, sharing.Kept},
		{"Failed", "Delete", []edit{claimed, finalizer, terminating}, stepExplainStuck, sharing.Kept},
	} {
		pv, class := &corev1.PersistentVolume{}, &storagev1.StorageClass{}
		pv.UID, pv.Annotations = "pv", set{wellknown.AnnProvisionedBy: "driver"}
		pv.Status.Phase, pv.Spec.PersistentVolumeReclaimPolicy = tc.phase, tc.policy
		for _, edit := range tc.has {
			edit(pv, class)
		}
		got, standing := decide(pv, class, translate.Settings{ExtraMetadata: true}), translate.StandingOf(pv, class, now)
		if got != tc.want || standing != tc.standing {
			t.Errorf("case %d: %s, %s, %v: step %d and standing %d, want %d and %d",
				i, tc.phase, tc.policy, pv.Annotations, got, standing, tc.want, tc.standing)
		}
	}
}
