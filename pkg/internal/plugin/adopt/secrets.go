package adopt

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// WithSecretsOf returns a PV that was adopted for no claim with the Secrets that its class names for one, and whether those are others.
// Any other PV keeps the Secrets that its volume was made with. The class may be nil.
func WithSecretsOf(
	pv *corev1.PersistentVolume, class *storagev1.StorageClass, claim *corev1.PersistentVolumeClaim,
) (_ *corev1.PersistentVolume, differ bool, _ error) {
	if pv.Spec.ClaimRef.UID != placeholder || pv.Spec.CSI == nil || class == nil {
		return pv, false, nil
	}
	fresh, err := newPV(pv.Name, findings.Finding{Handle: pv.Spec.CSI.VolumeHandle}, class, claim)
	if err != nil {
		return nil, false, fmt.Errorf("working out the Secrets of claim %s/%s: %w", claim.Namespace, claim.Name, err)
	}
	change := mark.Change{}
	for _, key := range []string{
		wellknown.AnnDeletionSecretName, wellknown.AnnDeletionSecretNamespace, wellknown.AnnModifySecretName, wellknown.AnnModifySecretNamespace,
	} {
		if value, found := fresh.Annotations[key]; found {
			change[key] = &value
		}
	}
	next := change.AppliedTo(pv)
	to, from := next.Spec.CSI, fresh.Spec.CSI
	to.ControllerPublishSecretRef, to.ControllerExpandSecretRef = from.ControllerPublishSecretRef, from.ControllerExpandSecretRef
	to.NodeStageSecretRef, to.NodePublishSecretRef = from.NodeStageSecretRef, from.NodePublishSecretRef
	to.NodeExpandSecretRef = from.NodeExpandSecretRef
	return next, !equality.Semantic.DeepEqual(next, pv), nil
}
