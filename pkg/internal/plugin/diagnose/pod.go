package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func (w *walk) pod(pod *corev1.Pod) {
	state := string(pod.Status.Phase)
	if pod.Spec.NodeName != "" {
		state += ", node " + pod.Spec.NodeName
	}
	w.step("pod", pod.Namespace+"/"+pod.Name, "%s", state)
	for _, ref := range ClaimsOf(pod) {
		w.claimOfPod(ref, []*corev1.Pod{pod})
	}
	// The scheduler's complaint about an unbound claim is only a symptom.
	if w.verdict() != OK || pod.Status.Phase != corev1.PodPending || w.unschedulable(pod) {
		return
	}
	w.find(Waiting, "PodPending", "The pod has not started, and nothing was found wrong with its volumes.",
		describePod.with(pod.Name, pod.Namespace))
}

func (w *walk) claimOfPod(ref Ref, pods []*corev1.Pod) {
	if outer := w.subject; outer.Name != "" {
		w.subject = Ref{Kind: Claims, Name: ref.Name}
		defer func() { w.subject = outer }()
	}
	if c, gone := lookUp(w.view, w.claims, ref, ref); gone {
		w.find(Stuck, "ClaimMissing", fmt.Sprintf("The pod's claim %s does not exist.", ref.Name), findClaim.with(ref.Name, ref.Namespace))
	} else if c != nil {
		w.claim(c, pods)
	}
}

func (w *walk) unschedulable(pod *corev1.Pod) bool {
	for _, c := range pod.Status.Conditions {
		if c.Type == corev1.PodScheduled && c.Status == corev1.ConditionFalse {
			w.find(Stuck, "Unschedulable", fmt.Sprintf("The pod %s cannot be scheduled: %s", pod.Name, sentence(c.Message)), fitNode.with())
			return true
		}
	}
	return false
}

func awaitsVolumes(pod *corev1.Pod) bool {
	// The kubelet makes a pod's sandbox only after it has mounted every volume.
	mounted := slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReadyToStartContainers && c.Status == corev1.ConditionTrue
	})
	return pod.Status.Phase == corev1.PodPending && pod.Spec.NodeName != "" && pod.DeletionTimestamp == nil && !mounted
}

// mounting diagnoses the way from a bound PV into a pod that has yet to start.
func (w *walk) mounting(pod *corev1.Pod, pv *corev1.PersistentVolume) {
	node, driver := pod.Spec.NodeName, volumeDriver(pv)
	if !awaitsVolumes(pod) {
		return
	}
	attachments := w.attachments[pv.Name]
	i := slices.IndexFunc(attachments, func(va *storagev1.VolumeAttachment) bool { return va.Spec.NodeName == node })
	shared := slices.Contains(pv.Spec.AccessModes, corev1.ReadWriteMany) || slices.Contains(pv.Spec.AccessModes, corev1.ReadOnlyMany)
	switch {
	case i >= 0 && attachmentState(attachments[i]) != "Attached":
		// The attachment has said why.
	case i < 0 && len(attachments) > 0 && !shared:
		w.attachedElsewhere(pod, pv, attachments[0])
	case driver != "" && w.unusableNode(node, driver):
	case pv.Spec.CSI != nil && (w.missingSecret(pv.Spec.CSI.NodeStageSecretRef, "mount the volume") ||
		w.missingSecret(pv.Spec.CSI.NodePublishSecretRef, "mount the volume")):
	default:
		if e := w.latest(pod, "FailedMount", "FailedMapVolume"); e != nil && strings.Contains(e.Message, pv.Name) {
			w.find(Stuck, "MountFailed", sentence(e.Message), readNodePlugin.with(node))
		}
	}
}

func (w *walk) attachedElsewhere(pod *corev1.Pod, pv *corev1.PersistentVolume, va *storagev1.VolumeAttachment) {
	other := va.Spec.NodeName
	why := fmt.Sprintf("The pod %s is on node %s, but the volume allows one node at a time and is attached to %s.", pod.Name,
		pod.Spec.NodeName, other)
	users := podNames(slices.DeleteFunc(w.activeUsers(boundClaim(pv)), func(p *corev1.Pod) bool { return p.Spec.NodeName != other }))
	verdict, fix := Stuck, stopOtherUser.with(other)
	switch node := w.node(other); {
	case va.DeletionTimestamp != nil:
		verdict, fix = Waiting, advice{}
	case node != nil && !cluster.IsReady(node):
		fix = reviveNode.with(other).or(fenceNode, other)
	case users != "":
		fix = stopOtherPod.with(users)
	}
	w.find(verdict, "AttachedElsewhere", why, fix)
}

func podNames(pods []*corev1.Pod) string { return namesOf(pods, (*corev1.Pod).GetName) }

func attachmentState(va *storagev1.VolumeAttachment) string {
	switch {
	case va.DeletionTimestamp != nil:
		return "Detaching"
	case va.Status.Attached:
		return "Attached"
	}
	return "Attaching"
}

func (v *view) attachedNodes(pv *corev1.PersistentVolume) string {
	return namesOf(v.attachments[pv.Name], func(va *storagev1.VolumeAttachment) string { return va.Spec.NodeName })
}

// attachment diagnoses a VolumeAttachment. Its PV is nil if that is gone or inline.
func (w *walk) attachment(va *storagev1.VolumeAttachment, pv *corev1.PersistentVolume) {
	w.step("attachment", va.Name, "%s, node %s", attachmentState(va), va.Spec.NodeName)
	var source corev1.CSIPersistentVolumeSource
	if pv != nil && pv.Spec.CSI != nil {
		source = *pv.Spec.CSI
	}
	switch {
	case va.DeletionTimestamp != nil:
		w.detaching(va, detachSecret(va, source))
	case !va.Status.Attached, va.Status.AttachError != nil, w.awaitsMove(va):
		w.attaching(va, source.ControllerPublishSecretRef)
	}
}

// detachSecret is the PV's Secret while the PV has the handle in the attachment's annotations, and otherwise the one named there.
func detachSecret(va *storagev1.VolumeAttachment, source corev1.CSIPersistentVolumeSource) *corev1.SecretReference {
	annotated := va.Annotations[wellknown.AnnVolumeHandle]
	if annotated == "" || annotated == source.VolumeHandle || cluster.AnnotationsAreCopied(va, source.VolumeHandle) {
		return source.ControllerPublishSecretRef
	}
	namespace, name, _ := strings.Cut(va.Annotations[wellknown.AnnPublishSecret], "/")
	return &corev1.SecretReference{Namespace: namespace, Name: name}
}

// awaitsMove reports whether an attached volume waits for an unmount before it is attached to its node's new ID.
func (w *walk) awaitsMove(va *storagev1.VolumeAttachment) bool {
	wait := w.latest(va, wellknown.ReasonAttaching)
	if statementOf(wait).cause != wellknown.CauseUnmount {
		return false
	}
	success := w.latest(va, wellknown.ReasonAttachSucceeded)
	return success == nil || when(success).Before(when(wait))
}

func (w *walk) attaching(va *storagev1.VolumeAttachment, secret *corev1.SecretReference) {
	event := statementOf(w.latest(va, wellknown.ReasonAttaching, wellknown.ReasonAttachFailed))
	failure := statementOfError(va.Status.AttachError)
	switch {
	case w.controller(wellknown.RoleAttacher, va.Spec.Attacher, cmp.Or(event, failure)):
	case w.unusableNode(va.Spec.NodeName, va.Spec.Attacher):
	case w.missingSecret(secret, "attach the volume"):
	case w.quote("AttachFailed", "Attaching to "+va.Spec.NodeName+" failed", mostTelling(event, failure)):
	default:
		w.silence(va.CreationTimestamp.Time, "attach the volume to "+va.Spec.NodeName, va.Spec.Attacher)
	}
}

func (w *walk) detaching(va *storagev1.VolumeAttachment, secret *corev1.SecretReference) {
	w.node(va.Spec.NodeName)
	own := wellknown.AttacherFinalizer(va.Spec.Attacher)
	for _, finalizer := range va.Finalizers {
		if finalizer != own {
			w.foreignFinalizer(va, "attachment", finalizer)
		}
	}
	event := statementOf(w.latest(va, wellknown.ReasonDetaching, wellknown.ReasonDetachFailed))
	failure := statementOfError(va.Status.DetachError)
	switch {
	case !slices.Contains(va.Finalizers, own):
	case w.controller(wellknown.RoleAttacher, va.Spec.Attacher, cmp.Or(event, failure)):
	case w.missingSecret(secret, "detach the volume"):
	case w.quote("DetachFailed", "Detaching from "+va.Spec.NodeName+" failed", mostTelling(event, failure)):
	default:
		w.silence(va.DeletionTimestamp.Time, "detach the volume from "+va.Spec.NodeName, va.Spec.Attacher)
	}
}

// mostTelling prefers a recent Warning, which has advice, to the error in the status. Only Outrigger sends events.
func mostTelling(event, failure statement) statement {
	if event.failed && !failure.at.After(event.at.Add(patience)) {
		return event
	}
	return cmp.Or(failure, event)
}
