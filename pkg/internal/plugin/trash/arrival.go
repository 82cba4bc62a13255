package trash

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// ClassOf returns nil for a class that is gone or cannot be read.
func ClassOf(ctx context.Context, client kubernetes.Interface, pv *corev1.PersistentVolume) (*storagev1.StorageClass, error) {
	name := translate.ClassOfVolume(pv)
	if name == "" {
		return nil, nil
	}
	class, err := survey.Find(ctx, client.StorageV1().StorageClasses().Get, name)
	if err != nil && !apierrors.IsForbidden(err) {
		return nil, fmt.Errorf("reading StorageClass %s: %w", name, err)
	}
	return class, nil
}

// awaitsSidecar reports whether a PV has lost its claim, and the sidecar has yet to delete its volume or start its period.
func awaitsSidecar(pv *corev1.PersistentVolume) bool {
	deletes := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
	hadClaim := pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID != ""
	return deletes && hadClaim && pv.Status.Phase == corev1.VolumeReleased && !mark.Of(pv).HasDeadline
}

// Arrival returns the marks that the sidecar would now write to put a PV into the trash, if any. The class may be nil.
func Arrival(pv *corev1.PersistentVolume, class *storagev1.StorageClass) mark.Change {
	delay, delayed := translate.DelayOf(pv, class)
	if !delayed || !awaitsSidecar(pv) {
		return mark.Change{}
	}
	period, err := translate.ParseDuration(delay.Value)
	if err != nil {
		return mark.InTrash(pv, "unknown")
	}
	return mark.InTrash(pv, time.Now().Add(period).UTC().Format(time.RFC3339))
}

// unsettled is an annotation that only settle's copy of a PV has.
const unsettled = "unsettled"

// settle returns a PV as it will be once the sidecar, which may be down, has seen it, and the marks that this adds.
func settle(ctx context.Context, client kubernetes.Interface, pv *corev1.PersistentVolume) (*corev1.PersistentVolume, mark.Change, error) {
	if !awaitsSidecar(pv) {
		return pv, mark.Change{}, nil
	}
	class, err := ClassOf(ctx, client, pv)
	marks := Arrival(pv, class)
	if err != nil || len(marks) == 0 {
		return pv, marks, err
	}
	settled := marks.AppliedTo(pv)
	settled.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	settled.Annotations[unsettled] = "true"
	return settled, marks, nil
}
