package attach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// detacher takes the steps that detach.
type detacher struct {
	parts
	// nodeReads is how many detaches may read their own node.
	nodeReads flowcontrol.PassiveRateLimiter
}

// detach unpublishes a deleted attachment, attached or not, and only then lets it go.
func (s *detacher) detach(ctx context.Context, va *storagev1.VolumeAttachment, due time.Time) error {
	onSameNode := func(other *storagev1.VolumeAttachment) bool { return other.Spec.NodeName == va.Spec.NodeName }
	if slices.ContainsFunc(s.othersOn(va, s.cluster.AttachmentHandle(va), nodeIDOf(s.cluster, va)), onSameNode) {
		return s.release(ctx, va) // another attachment needs the same volume on the same node
	}
	if !s.progress.of(va).begunHere {
		// Another process began it, and may have ended it too and attached a new one of that name.
		live, err := s.cluster.Client.StorageV1().VolumeAttachments().Get(ctx, va.Name, metav1.GetOptions{})
		if err != nil || live.UID != va.UID || !s.progress.needs(detaching, live) {
			return cluster.IgnoreNotFound(err)
		}
		s.late.inheritPublish(live)
	}
	if err := s.unpublish(ctx, detachment{va: va, due: due}); err != nil {
		return err
	}
	return s.release(ctx, va)
}

// release removes the finalizer first: an attachment that still had it and said "not attached"
// would look like a publish in doubt, and be unpublished again.
func (s *detacher) release(ctx context.Context, va *storagev1.VolumeAttachment) error {
	s.tracker.Close(va.UID)
	s.endUnmountWait(va)
	patched, err := s.cluster.PatchAttachment(ctx, va, cluster.Metadata{RemoveFinalizers: []string{s.setting.finalizer}})
	if err == nil && len(patched.Finalizers) > 0 {
		err = s.cluster.SetAttachmentStatus(ctx, va, storagev1.VolumeAttachmentStatus{})
	}
	if cluster.IgnoreNotFound(err) != nil {
		return unlessChanged(ctx, s.cluster, va, err)
	}
	s.events.succeeded(ctx, detaching, detaching.subject(va.Name), va, va.Status.DetachError != nil)
	return nil
}

// othersOn returns the attachments but va that need a volume on the machine with that ID.
func (s *detacher) othersOn(va *storagev1.VolumeAttachment, handle, nodeID string) []*storagev1.VolumeAttachment {
	return slices.DeleteFunc(s.cluster.AttachmentsOf(handle), func(other *storagev1.VolumeAttachment) bool {
		live := other.UID != va.UID && other.DeletionTimestamp == nil && s.setting.hasFinalizer(other)
		return !live || nodeIDOf(s.cluster, other) != nodeID || s.cluster.AttachmentHandle(other) != handle
	})
}

// nodeIDOf returns the ID in an attachment's own annotations, or else its node's present one.
func nodeIDOf(c *cluster.Cluster, va *storagev1.VolumeAttachment) string {
	return cmp.Or(ownPublication(c, va).nodeID, cachedNodeID(c, va.Spec.NodeName))
}

// oldIDPatience is how long a failing detach from a node's old ID holds up the pod on its new one.
const oldIDPatience = 30 * time.Second

// detachment is one publication to undo.
type detachment struct {
	va *storagev1.VolumeAttachment
	// due is when that became necessary. What is known of the node has to be no older.
	due time.Time
	// standIn says that the attachment no longer exists, so that nobody can edit it.
	standIn bool
	// unpublish fills in the publication.
	publication
	// reason is what the driver is told of the volume's mounts.
	reason csi.ControllerUnpublishVolumeRequest_Reason
}

// unpublish returns nil once the volume is off the annotated node and no earlier publish can still land.
func (s *detacher) unpublish(ctx context.Context, d detachment) (err error) {
	va := d.va
	d.publication, err = publicationOf(ctx, s.cluster, va)
	if errors.Is(err, errNothingPublished) {
		s.events.letGoOfCopy(ctx, va, err)
		return nil
	}
	if err != nil {
		return err
	}

	// With a publish in doubt: once now, to free the volume, and once more after the wait.
	inDoubt := s.late.publishes.Left(pairOf(s.cluster, va))
	waitEnds := time.Now().Add(inDoubt)
	if inDoubt == 0 || !s.progress.of(va).unpublishedOnce {
		if err := s.unpublishOnce(ctx, d); err != nil {
			// A PV that is made again may name another Secret.
			return queue.Retry(err).WakeOn(topicVolume(volumeName(va)), topicNode(va.Spec.NodeName))
		}
	}
	if inDoubt > 0 {
		s.progress.update(va.UID, func(known *state) { known.unpublishedOnce = true })
		cause := errors.New("an attach went unanswered and could still take effect, so the volume is detached once more after --late-call-wait")
		return queue.Wait(cause).WithHint(call.LateHint).After(time.Until(waitEnds))
	}
	s.progress.update(va.UID, func(known *state) { known.unpublishedOnce, known.oldIDFailingSince = false, time.Time{} })
	// Before the attachment goes, after which nothing else could tell the next leader.
	if left := s.late.unpublishes.Left(pairOf(s.cluster, va)); left > 0 && va.DeletionTimestamp != nil {
		s.tracker.RecordDetached(ctx, va, d.nodeID, d.handle, time.Now().Add(left))
	}
	return nil
}

func (s *detacher) unpublishOnce(ctx context.Context, d detachment) error {
	prepared, release, err := s.calls.PrepareInSlot(ctx, planOf(s.cluster, driver.OpUnpublish, d.va, d.publication))
	if err != nil {
		return err
	}
	defer release()
	if proceed, err := s.checkUnmounted(ctx, &d); !proceed {
		return err
	}

	err = s.callUnpublish(ctx, d, d.nodeID, prepared)
	if err != nil && s.goesOnDespite(ctx, d, err) {
		err = nil
	}
	if presentID := s.furtherID(d); err == nil && presentID != "" {
		err = s.callUnpublish(ctx, d, presentID, prepared)
	}
	if driver.CodeOf(err) == codes.NotFound {
		// CSI has a driver answer OK when it knows that the volume is off the node.
		const hint = "The driver cannot confirm the detach. If the machine is destroyed, remove the finalizer from VolumeAttachment %s by hand"
		return prepared.Failure(err).WithHint(fmt.Sprintf(hint, d.va.Name))
	}
	if err != nil {
		return prepared.Failure(err)
	}
	if hadAPlace := d.va.Status.Attached || d.standIn; hadAPlace {
		s.room.offer(d.va.Spec.NodeName)
	}
	return nil
}

func (s *detacher) callUnpublish(ctx context.Context, d detachment, nodeID string, prepared *call.Call) error {
	request := &csi.ControllerUnpublishVolumeRequest{VolumeId: d.handle, NodeId: nodeID, Secrets: prepared.Secrets, Reason: d.reason}
	err := prepared.Send(func() error { return s.driver.Unpublish(ctx, request, d.migrated) })
	s.late.unpublishes.Note(pairOf(s.cluster, d.va), err)
	return err
}

// furtherID returns the node's present ID if a detach must name that too, or "". It may be a new
// name for the same machine, where the volume would otherwise stay and keep its next pod waiting.
func (s *detacher) furtherID(d detachment) string {
	presentID := cachedNodeID(s.cluster, d.va.Spec.NodeName)
	deleted := d.va.DeletionTimestamp != nil && !d.standIn
	if !deleted || presentID == d.nodeID || len(s.othersOn(d.va, d.handle, presentID)) > 0 {
		return ""
	}
	return presentID
}

// goesOnDespite reports whether a failed unpublish counts as done.
func (s *detacher) goesOnDespite(ctx context.Context, d detachment, err error) bool {
	notFound := driver.CodeOf(err) == codes.NotFound
	if notFound && d.standIn {
		return true // it has no finalizer that an administrator could remove instead
	}
	answered := call.OutcomeOf(err) != call.NotSent && ctx.Err() == nil && s.driver.Ready() == nil
	if !answered || !nodeHasOtherID(s.cluster, d.va, d.publication) {
		return false
	}
	// Some drivers cannot detach from a machine that is gone, and upstream never asks them to.
	if notFound {
		return true
	}
	s.progress.update(d.va.UID, func(known *state) { known.oldIDFailingSince = cmp.Or(known.oldIDFailingSince, time.Now()) })
	patience := call.Patience{Since: s.progress.of(d.va).oldIDFailingSince, Limit: oldIDPatience, HoldsUpOthers: true}
	if !patience.GivesUp(time.Now(), false) {
		return false
	}
	klog.FromContext(ctx).Error(err, "Gave up detaching from a node's old ID; check the backend", "handle", d.handle, "nodeID", d.nodeID)
	s.events.warn(d.va, wellknown.ReasonDetachFailed, fmt.Sprintf(
		"Gave up detaching volume %s from %s, the old ID of node %s. %s Detach it in the backend if it is still there.",
		report.Clean(d.handle, 128), report.Clean(d.nodeID, 128), d.va.Spec.NodeName, report.Sentence(err)))
	return true
}

// releaseVolume removes a PV's finalizer once no attachment names it.
func (s *detacher) releaseVolume(ctx context.Context, name string) error {
	pv := s.cluster.Volumes.Get(name)
	if !s.isReleasable(pv) || len(s.cluster.Attachments.ByIndex(cluster.OfVolume(name))) > 0 {
		return nil
	}
	change := cluster.Metadata{RemoveFinalizers: []string{s.setting.finalizer}}
	return cluster.IgnoreNotFound(s.cluster.PatchVolumeMetadata(ctx, pv, change))
}

// isReleasable reports whether the finalizer is all that the attacher has left to do with a PV, which may be nil.
func (s *detacher) isReleasable(pv *corev1.PersistentVolume) bool {
	if pv == nil || !s.setting.hasFinalizer(pv) {
		return false
	}
	if pv.DeletionTimestamp == nil {
		migrationUndone := pv.Spec.CSI == nil && pv.Annotations[wellknown.AnnMigratedTo] != s.cluster.Scope.Driver
		return migrationUndone && pv.Status.Phase == corev1.VolumeBound
	}
	// While its volume is being deleted the PV stays anyway, and Outrigger's provisioner removes both finalizers at once.
	beingReclaimed := slices.Contains(pv.Finalizers, wellknown.FinalizerProvisioner) && pv.Status.Phase == corev1.VolumeReleased
	return !beingReclaimed
}
