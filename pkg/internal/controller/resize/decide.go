package resize

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file is pure. Its states are upstream's, because the kubelet and a rollback read the same states.

func requestOf(claim *corev1.PersistentVolumeClaim) resource.Quantity {
	return claim.Spec.Resources.Requests[corev1.ResourceStorage]
}

func stateOf(claim *corev1.PersistentVolumeClaim) corev1.ClaimResourceStatus {
	return claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
}

// allocatedOf is the size that the last expansion aimed at, or else the request.
func allocatedOf(claim *corev1.PersistentVolumeClaim) (size resource.Quantity, set bool) {
	if size, set = claim.Status.AllocatedResources[corev1.ResourceStorage]; set {
		return size, true
	}
	return requestOf(claim), false
}

func isBound(claim *corev1.PersistentVolumeClaim) bool {
	return claim != nil && claim.Status.Phase == corev1.ClaimBound && claim.Spec.VolumeName != ""
}

func isSmaller(a, b resource.Quantity) bool { return a.Cmp(b) < 0 }

func mustGrow(claim *corev1.PersistentVolumeClaim) bool {
	return isBound(claim) && isSmaller(*claim.Status.Capacity.Storage(), requestOf(claim))
}

func hasWork(claim *corev1.PersistentVolumeClaim) bool {
	return mustGrow(claim) || hasOutlivedError(claim) || mustChange(claim)
}

// hasOutlivedError says that a claim shows a failed expansion, and has all that it asks for now.
func hasOutlivedError(claim *corev1.PersistentVolumeClaim) bool {
	return isBound(claim) && !mustGrow(claim) && hasCondition(claim, corev1.PersistentVolumeClaimControllerResizeError)
}

// servedSize is the largest request that a PV has been expanded for. That is its capacity, unless the driver rounded down.
func servedSize(pv *corev1.PersistentVolume) resource.Quantity {
	asked, err := resource.ParseQuantity(pv.Annotations[wellknown.AnnExpandedFor])
	return either(err == nil && isSmaller(*pv.Spec.Capacity.Storage(), asked), asked, *pv.Spec.Capacity.Storage())
}

// isRoundedDown says that a claim which asks for more has got all that its driver gives for that.
func isRoundedDown(claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) bool {
	hasAllOfPV := !isSmaller(*claim.Status.Capacity.Storage(), *pv.Spec.Capacity.Storage())
	return hasAllOfPV && !isSmaller(servedSize(pv), requestOf(claim))
}

// ending is what is known of the last call to expand.
type ending int

const (
	// endUnseen: this term has seen none fail.
	endUnseen ending = iota
	// endRefused: the driver has turned it down, so nothing is under way.
	endRefused
	// endInDoubt: the volume may have grown, or may yet.
	endInDoubt
)

// wasRefused goes by the claim's condition for the calls of an earlier term.
func wasRefused(claim *corev1.PersistentVolumeClaim, last ending) bool {
	return last == endRefused || last == endUnseen && hasCondition(claim, corev1.PersistentVolumeClaimControllerResizeError)
}

// growth is what decideSize needs to know beyond the claim.
type growth struct {
	pvSize resource.Quantity
	// recovery is the gate RecoverVolumeExpansionFailure, and onNodeOnly says that the controller cannot expand.
	recovery, onNodeOnly bool
	// failed says that the driver turned the last call down.
	failed bool
	// attached says that a node has the volume, and so is about to do its step.
	attached bool
}

// decideSize returns the size to expand to, or false while the node has the turn. A call that is
// in doubt finishes at its old size, and a node that has the volume finishes one size before the next starts.
func decideSize(claim *corev1.PersistentVolumeClaim, g growth) (target resource.Quantity, expand bool) {
	request := requestOf(claim)
	allocated, wasAllocated := allocatedOf(claim)
	pvTooSmall := isSmaller(g.pvSize, request)
	awaitsNode := !pvTooSmall && hasCondition(claim, corev1.PersistentVolumeClaimFileSystemResizePending)
	if !g.recovery {
		return request, !awaitsNode
	}
	// A size that was refused makes way for the request, or for what the PV has from an earlier one.
	lacksAllocated := isSmaller(g.pvSize, allocated)
	instead := either(pvTooSmall, request, either(lacksAllocated, g.pvSize, allocated))
	switch stateOf(claim) {
	case corev1.PersistentVolumeClaimControllerResizeInProgress:
		return either(g.failed, instead, allocated), true
	case corev1.PersistentVolumeClaimControllerResizeInfeasible:
		return instead, true
	case corev1.PersistentVolumeClaimNodeResizePending:
		if pvTooSmall && !lacksAllocated && !g.attached {
			return request, true
		}
		return allocated, pvTooSmall && lacksAllocated
	case corev1.PersistentVolumeClaimNodeResizeInProgress:
		return allocated, pvTooSmall && lacksAllocated
	case corev1.PersistentVolumeClaimNodeResizeInfeasible:
		return either(!pvTooSmall && g.onNodeOnly, request, allocated), true
	default:
		// An allocated size is left from an earlier expansion, and means nothing now.
		return request, wasAllocated || !awaitsNode
	}
}

func either(condition bool, then, otherwise resource.Quantity) resource.Quantity {
	if condition {
		return then
	}
	return otherwise
}

// change is what a claim's attributes class needs next.
type change int

const (
	changeNone change = iota
	// changeCancel removes the marks of a change that the claim no longer asks for.
	changeCancel
	// changeRepeat calls again for the stored target, which may be under way.
	changeRepeat
	// changeStart calls for the class in the spec. A rollback to the current class is such a change too.
	changeStart
)

func wantedClass(claim *corev1.PersistentVolumeClaim) string {
	return ptr.Deref(claim.Spec.VolumeAttributesClassName, "")
}

func mustChange(claim *corev1.PersistentVolumeClaim) bool {
	return decideClass(claim, false) != changeNone
}

// decideClass takes whether the last call ended with a final error.
func decideClass(claim *corev1.PersistentVolumeClaim, failed bool) change {
	if !isBound(claim) {
		return changeNone
	}
	wanted, status := wantedClass(claim), claim.Status.ModifyVolumeStatus
	inProgress := status != nil && status.Status == corev1.PersistentVolumeClaimModifyVolumeInProgress
	switch {
	case inProgress && (wanted == "" || !failed):
		return changeRepeat
	case wanted == "" && (status != nil || hasCondition(claim, corev1.PersistentVolumeClaimVolumeModifyingVolume)):
		return changeCancel
	case wanted == "", status == nil && wanted == ptr.Deref(claim.Status.CurrentVolumeAttributesClassName, ""):
		return changeNone
	default:
		return changeStart
	}
}

// showsCall says that a claim is marked for a call to the driver which has no result yet. The error of an
// earlier call stays while the next one runs, so only a size or a class that was found infeasible is a result.
func showsCall(claim *corev1.PersistentVolumeClaim) bool {
	if change := claim.Status.ModifyVolumeStatus; change != nil && change.Status == corev1.PersistentVolumeClaimModifyVolumeInProgress {
		return true
	}
	switch stateOf(claim) {
	case corev1.PersistentVolumeClaimControllerResizeInProgress:
		return true
	case corev1.PersistentVolumeClaimControllerResizeInfeasible:
		return !hasCondition(claim, corev1.PersistentVolumeClaimControllerResizeError) // a call in doubt withdraws the error
	case "":
		return hasCondition(claim, corev1.PersistentVolumeClaimResizing) // without recovery there are no states
	default:
		return false
	}
}
