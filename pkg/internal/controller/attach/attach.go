package attach

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// publisher takes the steps that attach.
type publisher struct {
	parts
	requests translate.Settings
	inUse    *inuse.Checker
	// unpublish undoes a publication that a new one replaces, and forget ends an attachment that is gone.
	unpublish func(context.Context, detachment) error
	forget    func(*storagev1.VolumeAttachment)
}

// attach resolves the volume, annotates all that a detach needs, publishes, and marks the attachment attached.
func (s *publisher) attach(ctx context.Context, va *storagev1.VolumeAttachment) error {
	v, err := resolve(ctx, s.cluster, va)
	if err != nil {
		return err
	}
	copied, err := isCopy(ctx, s.cluster, va)
	if err == nil && copied {
		err = checkNodeOfCopy(s.cluster, va)
	}
	if err != nil {
		return err
	}
	request, err := s.publishRequest(ctx, va, v)
	if err != nil {
		return err
	}
	p := v.publication(request.NodeId)
	prepared, err := s.calls.Prepare(ctx, planOf(s.cluster, driver.OpPublish, va, p))
	if err != nil {
		return err
	}
	if err := s.awaitTurn(va, p); err != nil {
		return err
	}
	leaveNode, err := s.room.enter(va.Spec.NodeName)
	if err != nil {
		return err
	}
	defer leaveNode()
	releaseSlot, err := prepared.AwaitSlot(ctx)
	if err != nil {
		return err
	}
	defer releaseSlot()

	va, err = s.annotate(ctx, va, v, p, copied)
	if err != nil || !s.progress.needs(attaching, va) {
		return err
	}
	// Again, because a new leader may only now have read the journal.
	if err := s.awaitEarlierDetach(va, p); err != nil {
		return err
	}
	request.Secrets = prepared.Secrets
	s.room.beginPublish(va)
	var publishContext map[string]string
	err = prepared.Send(func() (err error) {
		publishContext, err = s.driver.Publish(ctx, request, v.migrated)
		return err
	})
	s.room.afterPublish(va, err)
	if err != nil {
		s.late.publishes.Note(pairOf(s.cluster, va), err)
		return s.explain(va, p.handle, prepared.Failure(err))
	}
	return s.markAttached(ctx, va, publishContext)
}

func (s *publisher) publishRequest(
	ctx context.Context, va *storagev1.VolumeAttachment, v volume,
) (*csi.ControllerPublishVolumeRequest, error) {
	if v.pv != nil && v.pv.DeletionTimestamp != nil && !va.Status.Attached {
		return nil, queue.Retryf("PV %s is marked for deletion", v.pv.Name).
			WithHint("Such a PV cannot be attached. To keep its data and its claim, run `kubectl outrigger restore pv/" + v.pv.Name + "`")
	}
	nodeID, err := presentNodeID(ctx, s.cluster, va.Spec.NodeName)
	if err != nil {
		return nil, err
	}
	request, err := translate.PublishRequest(s.requests, v.spec, nodeID)
	if err != nil {
		return nil, queue.Retry(err).WithHint("Correct the PV's access modes").WakeOn(topicVolume(volumeName(va)))
	}
	return request, nil
}

// awaitTurn holds a publish for all that must come before it.
func (s *publisher) awaitTurn(va *storagev1.VolumeAttachment, p publication) error {
	if err := s.awaitEarlierDetach(va, p); err != nil {
		return err
	}
	if err := s.driver.Ready(); err != nil {
		return err
	}
	if first := s.inUse.BeforePublish.Known(p.handle); first != nil {
		return first.Wait(p.handle, queue.Waitf("not attached yet, because %s", first.Because).
			WithHint("It is attached as soon as "+first.Until))
	}
	return nil
}

// awaitEarlierDetach holds a publish that a detach could undo, or has to come before.
func (s *publisher) awaitEarlierDetach(va *storagev1.VolumeAttachment, p publication) error {
	const why = "an earlier detach went unanswered and could still take effect, so attaching waits for --late-call-wait"
	if err := s.late.unpublishes.Await(pairOf(s.cluster, va), why); err != nil {
		return err
	}
	return s.tracker.AwaitDetached(va.Spec.NodeName, p.nodeID, p.handle)
}

// explain adds to a failed publish what would let it succeed.
func (s *publisher) explain(va *storagev1.VolumeAttachment, handle string, failure *queue.Requeue) error {
	failure = failure.WakeOn(topicNode(va.Spec.NodeName), topicVolume(volumeName(va)))
	var nodes []string
	for _, other := range s.cluster.AttachmentsOf(handle) {
		begunElsewhere := other.Spec.NodeName != va.Spec.NodeName && s.setting.hasFinalizer(other)
		if begunElsewhere || other.Status.Attached && other.UID != va.UID {
			nodes = append(nodes, other.Spec.NodeName)
		}
	}
	if len(nodes) == 0 {
		return failure
	}
	// The likeliest reason, which the driver cannot know by name.
	slices.Sort(nodes)
	const hint = "The volume also has an attachment on node %s; if it cannot be shared, stop the pod that uses it there"
	return failure.WakeOn(inuse.Topic(handle)).WithHint(fmt.Sprintf(hint, strings.Join(nodes[:min(len(nodes), 3)], ", ")))
}

func (s *publisher) markAttached(ctx context.Context, va *storagev1.VolumeAttachment, publishContext map[string]string) error {
	status := storagev1.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: publishContext}
	if err := s.cluster.SetAttachmentStatus(ctx, va, status); err != nil {
		return cluster.IgnoreNotFound(unlessChanged(ctx, s.cluster, va, err))
	}
	repaired := s.progress.of(va).repair == announcedRepair
	s.progress.update(va.UID, func(known *state) { *known = state{begunHere: known.begunHere, absence: known.absence} })
	s.room.forget(va)
	s.events.succeeded(ctx, attaching, attaching.subject(va.Name), va, repaired || va.Status.AttachError != nil)
	return nil
}

// annotate puts the finalizers and all that a detach needs in place, and returns the attachment as
// the API server has it now, or nil if it is gone. From here on the volume counts as possibly attached.
func (s *publisher) annotate(
	ctx context.Context, va *storagev1.VolumeAttachment, v volume, p publication, copied bool,
) (*storagev1.VolumeAttachment, error) {
	isNew := copied || !s.setting.hasFinalizer(va)
	annotations := annotationsOf(s.cluster, va, p)
	old := annotatedPublication(va)
	moved := !isNew && p.replaces(old)
	if moved {
		// Once the old annotations are overwritten, nothing could undo their publish.
		if err := s.unpublish(ctx, detachment{va: va, due: time.Now()}); err != nil {
			return nil, fmt.Errorf("%s must be detached first: %w", describeOld(old, p), err)
		}
	}
	if moved || copied {
		annotations[wellknown.AnnForceDetach] = nil // it was meant for the old publication
	}
	if !isNew && !s.progress.of(va).begunHere {
		s.late.inheritPublish(va)
	}
	annotations[wellknown.AnnPublishInDoubtUntil] = s.late.publishInDoubtUntil(va)
	if err := s.protectVolume(ctx, v.pv); err != nil {
		return nil, err
	}

	var patched *storagev1.VolumeAttachment
	var patchErr error
	needsRecord := !va.Status.Attached && !s.progress.of(va).recorded
	journalErr := s.tracker.Record(ctx, va, annotations, needsRecord, isNew, func() {
		// Sent on retries too, when it changes nothing: it proves that the attachment is still wanted.
		patched, patchErr = s.cluster.PatchAttachment(ctx, va, cluster.Metadata{
			AddFinalizers: []string{s.setting.finalizer}, Annotations: annotations,
		})
		if isNew && patchErr == nil {
			s.progress.update(va.UID, func(known *state) { known.begunHere = true })
		}
	})
	s.progress.update(va.UID, func(known *state) { known.recorded = journalErr == nil })

	// In this order: an attachment that vanishes either is seen to be gone here, or is seen to be recorded.
	if !s.cluster.HasAttachment(va.Name, va.UID) {
		s.progress.update(va.UID, func(known *state) { known.recorded = false })
		if isNew && !s.tracker.Has(va.UID) {
			s.forget(va) // nothing was published
		}
		return nil, nil
	}
	if patchErr != nil {
		return nil, cluster.IgnoreNotFound(unlessChanged(ctx, s.cluster, va, patchErr))
	}
	return patched, journalErr
}

// protectVolume gives a PV upstream's finalizer, which it keeps while an attachment names it. The PV is nil for an inline volume.
func (s *publisher) protectVolume(ctx context.Context, pv *corev1.PersistentVolume) error {
	if pv == nil || pv.DeletionTimestamp != nil || s.setting.hasFinalizer(pv) {
		return nil
	}
	if err := s.cluster.PatchVolumeMetadata(ctx, pv, cluster.Metadata{AddFinalizers: []string{s.setting.finalizer}}); err != nil {
		return fmt.Errorf("cannot add the finalizer to the PV: %w", err)
	}
	return nil
}

// lateCalls holds the calls in doubt, by pairOf. CSI cannot fence a call that got no answer, so its opposite waits for
// --late-call-wait. That wait outlasts a change of leader: for a publish on the attachment, and for an unpublish in the journal.
type lateCalls struct {
	cluster                *cluster.Cluster
	publishes, unpublishes *call.Late
	// longest is how long after its start a call may land.
	longest time.Duration
}

func newLateCalls(env *role.Env) *lateCalls {
	wait := env.LateCallWait
	return &lateCalls{cluster: env.Cluster, publishes: call.NewLate(wait), unpublishes: call.NewLate(wait), longest: env.Tuning.Timeout + wait}
}

// pairOf names an attachment's node and volume.
func pairOf(c *cluster.Cluster, va *storagev1.VolumeAttachment) string {
	return pair(va.Spec.NodeName, c.AttachmentHandle(va))
}

func pair(node, handle string) string { return node + "/" + handle }

// inheritPublish is for an attachment that another process began.
func (l *lateCalls) inheritPublish(va *storagev1.VolumeAttachment) {
	if !va.Status.Attached {
		l.publishes.Inherit(pairOf(l.cluster, va))
		return
	}
	// Without the annotation, that is the zero time.
	noted, _ := time.Parse(time.RFC3339, va.Annotations[wellknown.AnnPublishInDoubtUntil])
	l.publishes.InheritUntil(pairOf(l.cluster, va), noted)
}

// publishInDoubtUntil is the value of that annotation for the publish that is about to be made. It is for the
// calls that a status of "attached" would hide: an earlier one that got no answer, and a repair.
func (l *lateCalls) publishInDoubtUntil(va *storagev1.VolumeAttachment) *string {
	left := l.publishes.Left(pairOf(l.cluster, va))
	if va.Status.Attached {
		left = l.longest
	}
	if left == 0 {
		return nil
	}
	return new(time.Now().Add(left + time.Second).UTC().Format(time.RFC3339))
}

// inheritUnpublishes is for the detaches that the last leader may have been in. It must come before the first detach ends.
func (a *attacher) inheritUnpublishes() {
	for va := range a.cluster.Attachments.All() {
		if a.progress.nextStep(va) == stepUnpublish {
			a.late.unpublishes.Inherit(pairOf(a.cluster, va))
		}
	}
}
