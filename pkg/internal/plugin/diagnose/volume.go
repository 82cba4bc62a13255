package diagnose

import (
	"cmp"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/duration"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// DeleteAt returns the end of a PV's time in the trash. It is zero if it cannot be read.
func DeleteAt(pv *corev1.PersistentVolume) time.Time {
	deadline, _ := time.Parse(time.RFC3339, mark.Of(pv).Deadline)
	return deadline
}

func boundClaim(pv *corev1.PersistentVolume) Ref {
	if pv.Spec.ClaimRef == nil {
		return Ref{}
	}
	return Ref{Claims, pv.Spec.ClaimRef.Namespace, pv.Spec.ClaimRef.Name}
}

func released(pv *corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed
}

func (w *walk) volumeAndClaim(pv *corev1.PersistentVolume) {
	ref := boundClaim(pv)
	if pv.Status.Phase == corev1.VolumeBound {
		if c, _ := lookUp(w.view, w.claims, ref, ref); c != nil && c.Spec.VolumeName == pv.Name && c.Status.Phase == corev1.ClaimBound {
			w.claim(c, w.activeUsers(ref))
			return
		}
	}
	w.volume(pv, nil)
}

func (w *walk) volumeStep(pv *corev1.PersistentVolume) {
	state := fmt.Sprintf("%s, policy %s", pv.Status.Phase, pv.Spec.PersistentVolumeReclaimPolicy)
	if pv.DeletionTimestamp != nil {
		state += ", Terminating for " + w.age(pv.DeletionTimestamp.Time)
	}
	w.step("volume", pv.Name, "%s", state)
}

// volume diagnoses a PV and its attachments for the given pods that use it.
func (w *walk) volume(pv *corev1.PersistentVolume, pods []*corev1.Pod) {
	w.volumeStep(pv)
	isMissing := w.missingInBackend(findings.MissingVolume, volumeDriver(pv), pv.Name, handleOf(pv))
	isHeldByClaim := pv.DeletionTimestamp != nil && pv.Status.Phase == corev1.VolumeBound
	if isHeldByClaim && !isMissing {
		w.deletedInUse(pv)
	}
	callOff := w.protect(w.keepsVolumesData(pv))
	for _, va := range w.attachments[pv.Name] {
		w.attachment(va, pv)
	}
	for _, pod := range pods {
		w.mounting(pod, pv)
	}
	if released(pv) || pv.Annotations[wellknown.AnnWiping] != "" && report.StatusLine(pv, wellknown.RoleRecycler) != "" {
		w.reclaim(pv)
	}
	if pv.DeletionTimestamp != nil && !isHeldByClaim {
		w.volumeFinalizers(pv)
	}
	callOff()
	w.warnings(pv)
}

func (w *walk) reclaim(pv *corev1.PersistentVolume) {
	switch policy := pv.Spec.PersistentVolumeReclaimPolicy; {
	case cluster.IsTrashed(pv):
		w.trash(pv)
	case mark.IsSuperseded(pv):
		w.superseded(pv)
	case policy == corev1.PersistentVolumeReclaimRetain:
		w.retained(pv)
	case policy == corev1.PersistentVolumeReclaimRecycle:
		w.recycling(pv)
	case volumeDriver(pv) == "" && pv.Status.Phase == corev1.VolumeFailed:
		w.findLastResort("DeleteFailed", sentence(pv.Status.Message), eraseByHand, pv.Name)
	case len(w.attachments[pv.Name]) > 0:
		w.find(Waiting, "WaitingForDetach", fmt.Sprintf("The volume is deleted once it is detached from %s.", w.attachedNodes(pv)), advice{})
	default:
		w.deletion(pv)
	}
}

// isOverdue reports whether a volume is in the trash, and should be gone by now.
func (v *view) isOverdue(pv *corev1.PersistentVolume) bool {
	return cluster.IsTrashed(pv) && !DeleteAt(pv).IsZero() && v.Now.Sub(DeleteAt(pv)) > patience
}

func (w *walk) trash(pv *corev1.PersistentVolume) {
	restore := restoreVolume.with(pv.Name)
	switch deadline := DeleteAt(pv); {
	case deadline.IsZero():
		w.find(Stuck, "BadDeadline", fmt.Sprintf("The volume is in the trash, but its annotation %s is no RFC 3339 time.", wellknown.AnnDeleteAt),
			keepTrashed.with(pv.Name).and(restore))
	case w.isOverdue(pv):
		if !w.controller(wellknown.RoleProvisioner, volumeDriver(pv), statement{}) {
			why := fmt.Sprintf("The volume was due for deletion %s ago. Only Outrigger empties the trash.", w.age(deadline))
			w.findLastResort("TrashOverdue", why, emptyTrash)
		}
	default:
		then := "and then deleted."
		if sharers := w.sharers(pv); len(sharers) > 0 {
			then = fmt.Sprintf("and then deleted unless another PV needs its storage. It shares that with %s, so the trash cannot keep "+
				"its old data apart: a restore gets what is there now.", ListVolumes(sharers))
		}
		w.find(Waiting, "InTrash", fmt.Sprintf("The volume is kept until %s (%s from now), %s",
			deadline.UTC().Format(time.RFC3339), duration.HumanDuration(max(0, deadline.Sub(w.Now))), then), restore)
	}
}

func (w *walk) recycling(pv *corev1.PersistentVolume) {
	e := w.latest(pv, wellknown.ReasonRecycling, wellknown.ReasonRecycleFailed)
	switch {
	case report.StatusLine(pv, wellknown.RoleRecycler) != "":
		w.quote("RecycleFailed", "Recycling failed", statementOnVolume(pv, wellknown.RoleRecycler, e))
	case volumeDriver(pv) == "":
		w.find(Waiting, "InProgress", "kube-controller-manager recycles the volume. "+pv.Status.Message, advice{})
	case !w.controller(wellknown.RoleRecycler, volumeDriver(pv), statement{}):
		w.findLastResort("NoRecycler", "The policy is Recycle, which Kubernetes cannot do for a CSI volume.", runRecycler)
	}
}

func (w *walk) deletion(pv *corev1.PersistentVolume) {
	driver := cmp.Or(volumeDriver(pv), pv.Annotations[wellknown.AnnProvisionedBy], "Its provisioner")
	said := statementOnVolume(pv, wellknown.RoleProvisioner, w.latest(pv, wellknown.ReasonVolumeDelete, wellknown.ReasonVolumeFailedDelete))
	secret := &corev1.SecretReference{
		Name: pv.Annotations[wellknown.AnnDeletionSecretName], Namespace: pv.Annotations[wellknown.AnnDeletionSecretNamespace],
	}
	switch {
	case w.controller(wellknown.RoleProvisioner, driver, said):
	case w.missingSecret(secret, "delete the volume"):
	case w.quote("DeleteFailed", "Deleting the volume failed", said):
	default:
		w.silence(cmp.Or(pv.Status.LastPhaseTransitionTime, &pv.CreationTimestamp).Time, "delete the volume", driver)
	}
}

// Retained is a volume that Outrigger kept instead of deleting it.
type Retained struct {
	Volume string `json:"volume"`
	Claim  string `json:"claim"`
	Size   string `json:"size"`
	// Reason is the value of wellknown.AnnRetained.
	Reason string `json:"reason"`
}

// retainedReason says why Outrigger kept a released PV's volume. It is "" for any other PV.
func retainedReason(pv *corev1.PersistentVolume) string {
	retains := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
	if !released(pv) || !retains || cluster.IsTrashed(pv) {
		return ""
	}
	reason := pv.Annotations[wellknown.AnnRetained]
	if reason == wellknown.RetainedSuperseded && !mark.IsSuperseded(pv) {
		return "" // its marks are stale, or someone has taken one away to keep the volume
	}
	return reason
}

// retained explains a released PV with policy Retain. It never advises deleting one that may share its storage.
func (w *walk) retained(pv *corev1.PersistentVolume) {
	why, reuse, shared := "", restoreVolume.with(pv.Name), leaveShared.with()
	if pv.Status.Phase == corev1.VolumeFailed {
		reuse = reserveAgain.with(pv.Name) // restore takes only a Released PV
	}
	fix := reuse.or(eraseRetained, pv.Name)
	switch reason := retainedReason(pv); reason {
	case "":
		why = "The claim is gone, and the policy Retain keeps the volume. No new claim can bind to it."
		if pv.Annotations[wellknown.AnnProvisionedBy] == "" {
			fix = reuse // no provisioner would delete it
		}
	case wellknown.RetainedByClass:
		why = "Outrigger kept this volume, which its claim no longer needs, because its class has or had the policy Retain."
	case wellknown.RetainedByAdministrator:
		why = "An administrator has kept, adopted or replaced this volume with kubectl outrigger."
	case wellknown.RetainedMaybeUsed:
		why = "Outrigger kept this volume, which its claim no longer needs, because another provisioner may have finished it " +
			"and it may hold data."
	case wellknown.RetainedMaybeShared:
		why = "Outrigger kept this volume because it may share its storage with another. Deleting it could destroy the other's data."
		fix = shared
	default:
		why = fmt.Sprintf("Outrigger kept this volume for the reason %q, which this release of the plugin does not know.", reason)
		fix = shared
	}
	if w.claimWasMadeAgain(pv) {
		why += fmt.Sprintf(" There is another %s now: if the driver names storage after the claim, the two share it.", boundClaim(pv))
		fix = shared
	}
	switch sharers := w.sharers(pv); {
	case len(sharers) > 0:
		why += fmt.Sprintf(" It shares its storage with %s.", ListVolumes(sharers))
		fix = shared
	case pv.Annotations[wellknown.AnnRetained] == wellknown.RetainedSuperseded:
		fix = shared // a copy of a superseded PV has the same storage
	case !w.read(Volumes) && fix != shared:
		fix = reuse
	}
	w.find(OK, "Retained", why, fix)
}

// claimWasMadeAgain reports whether a claim has the name of a released PV's claim, and another volume.
func (w *walk) claimWasMadeAgain(pv *corev1.PersistentVolume) bool {
	if pv.Spec.ClaimRef == nil || w.onlyStuck {
		return false
	}
	claim, _ := lookUp(w.view, w.claims, boundClaim(pv), boundClaim(pv))
	return claim != nil && claim.Spec.VolumeName != pv.Name
}
