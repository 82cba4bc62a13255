package diagnose

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// longestRetry is how long a failure that is retried can go without being told again.
const longestRetry = 10 * time.Minute

// warnings adds each present Warning of Outrigger's that no finding has told yet. It is for objects that seem to need nothing.
func (w *walk) warnings(objects ...metav1.Object) {
	if w.verdict() == Stuck {
		return
	}
	for _, o := range objects {
		for _, e := range w.events[o.GetUID()] {
			if e.Type != corev1.EventTypeWarning || !fromOutrigger(e) || e != w.latest(o, e.Reason) || w.isOver(o, e) {
				continue
			}
			verdict := Stuck
			if e.Reason == wellknown.ReasonVolumeRetained {
				verdict = OK // a volume that is kept is no failure
			}
			w.find(verdict, "Warning", fmt.Sprintf("Outrigger warns of %s: %s", e.Reason, sentence(e.Message)), advice{})
		}
	}
}

// OnlyWarns reports whether Warnings are all that is wrong.
func (r Report) OnlyWarns() bool {
	isWarning := func(f Finding) bool { return f.Code == "Warning" || f.Code == "VolumeUnhealthy" }
	isWorse := func(f Finding) bool { return f.Verdict != OK && !isWarning(f) }
	return slices.ContainsFunc(r.Findings, isWarning) && !slices.ContainsFunc(r.Findings, isWorse)
}

// isOver reports whether something shows that a Warning no longer holds. Otherwise it counts until its event expires.
func (v *view) isOver(o metav1.Object, e *corev1.Event) bool {
	pv := v.volumeOf(o)
	if e.Reason == wellknown.ReasonParametersFailed && pv != nil {
		// It is retried rarely, and stays in the PV's message for as long as it holds.
		return !strings.Contains(pv.Status.Message, wellknown.ClassMutablePrefix)
	}
	isRetried := e.Annotations[wellknown.AnnCause] != ""
	retriesHaveStopped := isRetried && v.Now.Sub(when(e)) > longestRetry
	return retriesHaveStopped || v.showsEndOf(e, o, pv)
}

// showsEndOf goes by a Warning's reason. The PV is that of the object, and may be nil.
func (v *view) showsEndOf(e *corev1.Event, o metav1.Object, pv *corev1.PersistentVolume) bool {
	isFollowedBy := func(reason string) bool { return !when(v.latest(o, reason)).Before(when(e)) }
	switch e.Reason {
	case wellknown.ReasonVolumeFailedDelete, wellknown.ReasonRecycleFailed, wellknown.ReasonRecyclerPod,
		wellknown.ReasonResizing, wellknown.ReasonVolumeResizeFailed, wellknown.ReasonVolumeModifyFailed,
		wellknown.ReasonSnapshotCreationFailed, wellknown.ReasonSnapshotCheckFailed, wellknown.ReasonSnapshotDeleteError:
		return true // while one of these holds, the object's own state gives a finding
	case wellknown.ReasonVolumeAbnormal:
		return true // it has a finding of its own
	case wellknown.ReasonAttachFailed, wellknown.ReasonAttachmentLost:
		return v.read(Volumes, Attachments) || isFollowedBy(wellknown.ReasonAttachSucceeded)
	case wellknown.ReasonDetachFailed:
		return isFollowedBy(wellknown.ReasonDetachSucceeded) || !v.mayStayAttached(pv)
	case wellknown.ReasonProvisioningFailed:
		// A claim that is served can still be warned of a volume under its earlier name.
		return !v.hasRecordBeside(pv, o)
	case wellknown.ReasonVolumeMissing:
		return pv != nil && v.isAuditedSince(pv, when(e))
	case wellknown.ReasonVolumeRetained:
		return pv != nil && pv.UID == o.GetUID() && !released(pv)
	case wellknown.ReasonPVDeleted:
		return pv != nil && pv.DeletionTimestamp == nil
	case wellknown.ReasonVolumeGivenUp:
		return false
	}
	// What a claim was told before it got its present PV was about another.
	return pv != nil && pv.UID != o.GetUID() && !pv.CreationTimestamp.Time.Before(when(e))
}

// volumeOf returns a PV itself or a claim's, and nil for anything else.
func (v *view) volumeOf(o metav1.Object) *corev1.PersistentVolume {
	if c, isClaim := o.(*corev1.PersistentVolumeClaim); isClaim {
		return v.volumes[c.Spec.VolumeName]
	}
	pv, _ := o.(*corev1.PersistentVolume)
	return pv
}

// hasRecordBeside leaves out the record of the claim's own PV, which may be nil. That is closed a moment after the PV is saved.
func (v *view) hasRecordBeside(pv *corev1.PersistentVolume, claim metav1.Object) bool {
	isIts := func(r Record) bool { return r.ClaimUID == claim.GetUID() && (pv == nil || r.Volume != pv.Name) }
	return slices.ContainsFunc(v.Journals, func(j Journal) bool { return slices.ContainsFunc(j.Records, isIts) })
}

// mayStayAttached reports whether a volume can be published to a node for which it has no attachment.
func (v *view) mayStayAttached(pv *corev1.PersistentVolume) bool {
	if pv == nil || !v.read(Journals, Attachments) {
		return true
	}
	for _, j := range v.AttacherJournals {
		others := func(r AttacherRecord) bool { return r.Handle != handleOf(pv) }
		if j.Driver == volumeDriver(pv) && len(v.withoutAttachment(slices.DeleteFunc(slices.Clone(j.AttacherRecords), others), false)) > 0 {
			return true
		}
	}
	return false
}

func handleOf(pv *corev1.PersistentVolume) string {
	return cmp.Or(pv.Spec.CSI, &corev1.CSIPersistentVolumeSource{}).VolumeHandle
}
