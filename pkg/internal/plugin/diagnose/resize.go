package diagnose

import (
	"cmp"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// conditionOf returns a true condition as a statement, or none.
func conditionOf(c *corev1.PersistentVolumeClaim, kind corev1.PersistentVolumeClaimConditionType) statement {
	for _, condition := range c.Status.Conditions {
		if condition.Type == kind && condition.Status == corev1.ConditionTrue {
			return failedAt(condition.LastTransitionTime.Time, cmp.Or(condition.Message, string(kind)))
		}
	}
	return statement{}
}

// resizerEvent is the resizer's latest word on one kind of work. A try that upstream announces does not undo the last failure.
func (v *view) resizerEvent(c *corev1.PersistentVolumeClaim, trying, failed, succeeded string) *corev1.Event {
	latest, failure := v.latest(c, trying, failed, succeeded), v.latest(c, failed)
	switch success := v.latest(c, succeeded); {
	case latest == nil || latest == success:
		return nil
	case failure != nil && !fromOutrigger(latest) && when(failure).After(when(success)):
		return failure
	}
	return latest
}

// resizerOf is the driver that resizes a claim's volume, as far as the claim and a PV that may be nil tell.
func (v *view) resizerOf(c *corev1.PersistentVolumeClaim) string {
	if pv := v.volumes[c.Spec.VolumeName]; pv != nil {
		return volumeDriver(pv)
	}
	return cmp.Or(c.Annotations[wellknown.AnnStorageResizer], requestedDriver(c))
}

// growth diagnoses a bound claim whose request is above its capacity.
func (w *walk) growth(c *corev1.PersistentVolumeClaim) {
	request, capacity := c.Spec.Resources.Requests.Storage(), c.Status.Capacity.Storage()
	if request.Cmp(*capacity) <= 0 || capacity.IsZero() {
		return
	}
	state := c.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
	w.step("expansion", capacity.String()+" to "+request.String(), "%s", cmp.Or(state, "requested"))
	awaitsNode := conditionOf(c, corev1.PersistentVolumeClaimFileSystemResizePending).text != ""
	switch onNode := conditionOf(c, corev1.PersistentVolumeClaimNodeResizeError); {
	case onNode.text != "" || state == corev1.PersistentVolumeClaimNodeResizeInfeasible:
		w.find(Stuck, "NodeResizeFailed", sentence("The node cannot grow the file system: "+cmp.Or(onNode.text, "it is infeasible")),
			readNodePlugin.with("the pod's node"))
	case awaitsNode || state == corev1.PersistentVolumeClaimNodeResizeInProgress:
		w.find(Waiting, "WaitingForNodeResize", "The volume has grown, and a node has yet to grow its file system.", startPod.with())
	default:
		e := w.resizerEvent(c, wellknown.ReasonResizing, wellknown.ReasonVolumeResizeFailed, wellknown.ReasonVolumeResizeSuccessful)
		said := cmp.Or(statementOf(e), conditionOf(c, corev1.PersistentVolumeClaimControllerResizeError))
		started := conditionOf(c, corev1.PersistentVolumeClaimResizing).at
		w.resizerWork(c, said, started, "ResizeFailed", "Expanding the volume failed", "expand the volume")
	}
}

// classChange diagnoses a bound claim that asks for another attributes class.
func (w *walk) classChange(c *corev1.PersistentVolumeClaim) {
	wanted, status := ptr.Deref(c.Spec.VolumeAttributesClassName, ""), c.Status.ModifyVolumeStatus
	if wanted == "" || status == nil && wanted == ptr.Deref(c.Status.CurrentVolumeAttributesClassName, "") {
		return
	}
	state := ptr.Deref(status, corev1.ModifyVolumeStatus{}).Status
	w.step("change", "to class "+wanted, "%s", cmp.Or(state, "requested"))
	if state == corev1.PersistentVolumeClaimModifyVolumePending {
		w.find(Stuck, "AttributesClassMissing", fmt.Sprintf("The VolumeAttributesClass %s does not exist.", wanted),
			createAttributesClass.with())
		return
	}
	e := w.resizerEvent(c, wellknown.ReasonVolumeModify, wellknown.ReasonVolumeModifyFailed, wellknown.ReasonVolumeModifySuccessful)
	said := cmp.Or(statementOf(e), conditionOf(c, corev1.PersistentVolumeClaimVolumeModifyVolumeError))
	started := conditionOf(c, corev1.PersistentVolumeClaimVolumeModifyingVolume).at
	w.resizerWork(c, said, started, "ModifyFailed", "Changing the volume failed", "change the volume")
}

// resizerWork takes the time at which the resizer marked the claim, if it has.
func (w *walk) resizerWork(c *corev1.PersistentVolumeClaim, said statement, started time.Time, code, whatFailed, task string) {
	driver := cmp.Or(w.resizerOf(c), "Its driver")
	switch {
	case w.controller(wellknown.RoleResizer, driver, said):
	case w.quote(code, whatFailed, said):
	case !started.IsZero():
		w.silence(started, task, driver)
	default:
		// A claim does not show when it was edited.
		w.find(Waiting, "InProgress", fmt.Sprintf("%s has yet to %s.", driver, task), runResizer.with())
	}
}
