package diagnose

import (
	"cmp"
	"fmt"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func snapshotRef(s *snapshotv1.VolumeSnapshot) Ref { return Ref{Snapshots, s.Namespace, s.Name} }

func snapshotState(s *snapshotv1.VolumeSnapshot) string {
	switch {
	case s.DeletionTimestamp != nil:
		return "Terminating"
	case s.Status != nil && ptr.Deref(s.Status.ReadyToUse, false):
		return "Ready"
	default:
		return "Pending"
	}
}

// contentOf returns nil if a snapshot has no content, or that could not be read.
func (v *view) contentOf(s *snapshotv1.VolumeSnapshot) *snapshotv1.VolumeSnapshotContent {
	bound := ptr.Deref(s.Status, snapshotv1.VolumeSnapshotStatus{}).BoundVolumeSnapshotContentName
	return v.contents[ptr.Deref(cmp.Or(bound, s.Spec.Source.VolumeSnapshotContentName), "snapcontent-"+string(s.UID))]
}

func statementOfSnapshotError(failure *snapshotv1.VolumeSnapshotError) statement {
	if failure == nil || failure.Message == nil {
		return statement{}
	}
	return failedAt(ptr.Deref(failure.Time, metav1.Time{}).Time, *failure.Message)
}

// snapshot diagnoses a VolumeSnapshot. Only Outrigger sends it events, so upstream's word is taken from the status or from the content.
func (w *walk) snapshot(s *snapshotv1.VolumeSnapshot) {
	state, content := snapshotState(s), w.contentOf(s)
	w.step("snapshot", s.Namespace+"/"+s.Name, "%s", state)
	if content != nil {
		w.step("content", content.Name, "driver %s, policy %s", content.Spec.Driver, content.Spec.DeletionPolicy)
	}
	switch state {
	case "Terminating":
		w.snapshotDeletion(s, content)
	case "Pending":
		w.snapshotCreation(s, content)
	}
	if content != nil && state != "Terminating" {
		w.missingInBackend(findings.MissingSnapshot, content.Spec.Driver, content.Name, snapshotHandleOf(content))
		w.warnings(content)
	}
	w.warnings(s)
}

func driverOfContent(content *snapshotv1.VolumeSnapshotContent) string {
	if content == nil {
		return "Its driver"
	}
	return content.Spec.Driver
}

func (w *walk) snapshotCreation(s *snapshotv1.VolumeSnapshot, content *snapshotv1.VolumeSnapshotContent) {
	e := w.latest(s, wellknown.ReasonSnapshotCreating, wellknown.ReasonSnapshotCreationFailed, wellknown.ReasonSnapshotCheckFailed)
	status, driver := ptr.Deref(s.Status, snapshotv1.VolumeSnapshotStatus{}), driverOfContent(content)
	said := cmp.Or(statementOf(e), statementOfSnapshotError(status.Error))
	switch {
	case w.controller(wellknown.RoleSnapshotter, driver, said):
	case w.quote("SnapshotFailed", "Taking the snapshot failed", said):
	case status.CreationTime != nil:
		w.find(Waiting, "InProgress", driver+" has taken the snapshot, and is still making it ready.", advice{})
	case content == nil && status.BoundVolumeSnapshotContentName == nil && w.Now.Sub(s.CreationTimestamp.Time) > patience:
		w.find(Stuck, "NoSnapshotController", "The snapshot has no content, and nothing has said why.", runSnapshotController.with())
	default:
		w.silence(s.CreationTimestamp.Time, "take the snapshot", driver)
	}
}

func (w *walk) snapshotDeletion(s *snapshotv1.VolumeSnapshot, content *snapshotv1.VolumeSnapshotContent) {
	e, driver := w.latest(s, wellknown.ReasonSnapshotDeleting, wellknown.ReasonSnapshotDeleteError), driverOfContent(content)
	if e == nil && content != nil {
		e = w.latest(content, wellknown.ReasonSnapshotDeleteError)
	}
	if content != nil && content.Spec.DeletionPolicy == snapshotv1.VolumeSnapshotContentDelete {
		defer w.protect(keepSnapshot.with(content.Name))()
	}
	restoring := w.restoresOf(s)
	switch {
	case len(restoring) > 0:
		w.find(Waiting, "WaitingForRestore", fmt.Sprintf("The snapshot is kept while claims are restored from it: %s.", names(restoring)),
			finishRestores.with(restoring[0], s.Namespace))
	case w.controller(wellknown.RoleSnapshotter, driver, statementOf(e)):
	case w.quote("SnapshotDeleteFailed", "Deleting the snapshot failed", statementOf(e)):
	default:
		w.silence(s.DeletionTimestamp.Time, "delete the snapshot", driver)
	}
}

func (v *view) restoresOf(s *snapshotv1.VolumeSnapshot) (claims []string) {
	for _, c := range v.Claims {
		source := ptr.Deref(c.Spec.DataSource, corev1.TypedLocalObjectReference{})
		if c.Status.Phase == corev1.ClaimPending && c.Namespace == s.Namespace && source.Kind == "VolumeSnapshot" && source.Name == s.Name {
			claims = append(claims, c.Name)
		}
	}
	return claims
}

func (t *tally) countSnapshots() {
	for i := range t.Snapshots {
		s := &t.Snapshots[i]
		content := t.contentOf(s)
		if content == nil || !t.inScope(s.Namespace) {
			continue
		}
		d := t.driver(content.Spec.Driver)
		d.Snapshots[snapshotState(s)]++
		t.check(d, snapshotRef(s).String(), func(w *walk) { w.snapshot(s) })
	}
}

// checkSnapshots looks for the doubts that upstream would drop at the driver's next error, and for the periods that it would ignore.
func (v *view) checkSnapshots(r *Rollback, driver string) {
	var inDoubt, held, trashed, delayed []string
	for _, c := range v.Contents {
		stage := mark.OfSnapshot(&c.ObjectMeta, c.Spec.VolumeSnapshotRef.UID).Stage
		deletes := c.Spec.DeletionPolicy == snapshotv1.VolumeSnapshotContentDelete
		period, mistyped := translate.SnapshotPeriod(&c.ObjectMeta, nil)
		isOwedTime := stage == mark.Trashed || stage != mark.Expired && (period > 0 || mistyped != nil)
		switch {
		case c.Spec.Driver != driver:
		case c.Labels[wellknown.LabelInDoubt] != "":
			inDoubt = append(inDoubt, c.Name)
		case isOwedTime && deletes && c.DeletionTimestamp != nil:
			held = append(held, c.Name)
		case stage == mark.Trashed:
			trashed = append(trashed, c.Name)
		case isOwedTime && deletes:
			delayed = append(delayed, c.Name)
		}
	}
	r.block("Contents in the trash that have the policy Delete, whose snapshots upstream would erase at once", held)
	r.note("Contents that would stay in the trash for good", trashed)
	r.note("Contents that would lose their delete-after period", delayed)
	r.block("Contents whose snapshots may be unfinished, and could leak", append(inDoubt, v.GroupsInDoubt[driver]...))
	if leader := v.leader(wellknown.RoleSnapshotter, driver); leader != nil && leader.Sidecar == Outrigger {
		v.checkRead(r, Contents, Groups)
	}
}
