package recycle

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

type stage int

const (
	stageNone stage = iota
	stageReleased
	stageWiping
	stageWiped
)

// stageOf reads how far a PV, which may be nil, has come. The annotations count
// only for the claim that they name, so one left from an earlier round can
// neither start a wipe nor pass a used volume off as empty.
func stageOf(pv *corev1.PersistentVolume, namespace string) stage {
	b := basisOf(pv)
	switch {
	case !b.recycle || b.claim == "":
		return stageNone
	case namesScratchClaim(pv, namespace) && b.wiped == b.claim:
		return stageWiped
	case namesScratchClaim(pv, namespace) && b.wiping == b.claim:
		return stageWiping
	case released(pv):
		return stageReleased
	}
	return stageNone
}

// basis is what a decision about a PV rests on, besides its phase and what cannot be edited.
type basis struct {
	uid, claim, wiping, wiped types.UID
	recycle, dynamic          bool
}

func basisOf(pv *corev1.PersistentVolume) basis {
	if pv == nil {
		return basis{}
	}
	b := basis{
		uid: pv.UID, wiping: types.UID(pv.Annotations[wellknown.AnnWiping]), wiped: types.UID(pv.Annotations[wellknown.AnnWiped]),
		recycle: pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRecycle && pv.DeletionTimestamp == nil,
	}
	_, b.dynamic = pv.Annotations[wellknown.AnnProvisionedBy]
	if pv.Spec.ClaimRef != nil {
		b.claim = pv.Spec.ClaimRef.UID
	}
	return b
}

func released(pv *corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed
}

// namesScratchClaim reports whether a PV's claimRef names its scratch claim.
func namesScratchClaim(pv *corev1.PersistentVolume, namespace string) bool {
	ref := pv.Spec.ClaimRef
	return ref != nil && ref.Namespace == namespace && ref.Name == scratchName(pv.Name)
}

func marked(pv *corev1.PersistentVolume) bool {
	return pv.Annotations[wellknown.AnnWiping] != "" || pv.Annotations[wellknown.AnnWiped] != ""
}

// scratchName names a PV's scratch claim and its pod. It is a DNS label, as a pod's host name must be.
func scratchName(volume string) string {
	sum := sha256.Sum256([]byte(volume))
	return fmt.Sprintf("recycle-%s-%x", strings.ReplaceAll(volume[:min(len(volume), 42)], ".", "-"), sum[:6])
}

// keepData comes first in every hint whose other step lets the wipe go on.
const keepData = "To keep the data, set this PV's reclaim policy to Retain"

// refusal says why a PV must not be wiped, or is nil. An attachment is only a reason to wait.
func refusal(pv *corev1.PersistentVolume, uses inuse.Uses) error {
	refuse := func(why string) error {
		return queue.Retryf("not recycled, and the data is kept: %s", why).
			WithHint(keepData + ". The policy Delete would let its provisioner destroy the data")
	}
	writable := slices.ContainsFunc(pv.Spec.AccessModes, func(m corev1.PersistentVolumeAccessMode) bool { return m != corev1.ReadOnlyMany })
	twin := slices.IndexFunc(uses, func(use inuse.Use) bool { return use.ByPV })
	switch {
	case pv.Spec.CSI == nil:
		return refuse("it is an in-tree volume")
	case basisOf(pv).dynamic:
		return refuse("it was provisioned dynamically, and only static volumes are recycled")
	case pv.Spec.VolumeMode != nil && *pv.Spec.VolumeMode != corev1.PersistentVolumeFilesystem:
		return refuse("it is a block volume, and only file systems are wiped")
	case pv.Spec.CSI.ReadOnly || !writable:
		return refuse("it is read-only")
	case twin >= 0:
		return uses[twin].Wait(pv.Spec.CSI.VolumeHandle, queue.Retryf("not recycled, and the data is kept: %s", uses[twin].Because).
			WithHint(keepData+". The data is wiped if you remove the other PV instead, which must have the policy Retain for that"))
	}
	return nil
}
