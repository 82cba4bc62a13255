package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// topicHandle is signalled when a content of a snapshot changes.
func topicHandle(handle string) string { return "handle/" + handle }

// deleter lets contents go, with or without their snapshots.
type deleter struct {
	*parts
	checks *checker
	// due is when a content's present try became due.
	due func(name string) time.Time
}

// delete deletes the snapshot of a content that is due, once it is proved that nothing else needs it.
func (d *deleter) delete(ctx context.Context, c *content) error {
	if d.progress.notes.Get(c.UID).deleted {
		return d.releaseDeleted(ctx, c)
	}
	if err := d.kind.unable; err != nil {
		return queue.Retry(err).
			WithHint("Set the content's deletionPolicy to Retain. The snapshot is destroyed only if you then delete it in the backend").
			KeepBackoff()
	}
	if err := d.progress.awaitLateCreate(c); err != nil {
		return err
	}
	target := c.target()
	unlock, err := d.handles.Lock(ctx, target.handle)
	if err != nil {
		return err
	}
	defer unlock()
	prepared, release, err := d.calls.prepare(ctx, c, driver.OpDeleteSnapshot, c.secret())
	if err != nil {
		return err
	}
	defer release()

	found, err := d.confirm(ctx, c)
	if err != nil {
		return err
	}
	if found.heir != nil {
		return d.leaveTo(ctx, c, found.heir)
	}
	if err := d.endPolls(ctx, found.leftBehind); err != nil {
		return err
	}
	if err := prepared.Send(func() error { return d.calls.backend.Delete(ctx, target, prepared.Secrets) }); err != nil {
		failure := prepared.Failure(err)
		return failure.WithHint(report.AddHint(failure, "To keep the snapshot and let the content go, set its deletionPolicy to Retain"))
	}
	d.warnLeftBehind(ctx, c, found.leftBehind)
	d.progress.notes.Update(c.UID, func(n *notes) { n.deleted = true })
	klog.FromContext(ctx).Info("Deleted the snapshot", "snapshot", c.describe(), "handle", target.handle)
	return d.releaseDeleted(ctx, c)
}

// confirm repeats every check on data that is known to be current.
func (d *deleter) confirm(ctx context.Context, c *content) (found others, err error) {
	since := inuse.CheckedSince(d.due(c.Name))
	var caches errgroup.Group
	caches.Go(func() error { return d.checks.waitCurrent(ctx, c, since) })
	caches.Go(func() error { return inuse.ExplainStale("snapshot", d.kind.classes.WaitCurrent(ctx, since)) })
	if err := caches.Wait(); err != nil {
		return found, err
	}
	judged := d.checks.standings(c)
	if err := d.checks.checkOwnerGone(ctx, c); err != nil {
		return found, err
	}
	if found, err = d.checks.checkOthers(ctx, c); err != nil {
		return found, err
	}
	if err := d.checks.awaitRestoresElsewhere(ctx, c); err != nil {
		return found, err
	}
	if found.heir == nil {
		if err := d.checks.awaitRestores(ctx, c.target(), since); err != nil {
			return found, err
		}
	}
	live, err := d.kind.store().Live(ctx, c.Name)
	if err != nil {
		return found, fmt.Errorf("cannot read the content: %w", err)
	}
	if d.progress.nextStep(live) != stepDelete || live.UID != c.UID || live.target().handle != c.target().handle {
		return found, changed()
	}
	// Last of all, since the requests and waits above can take seconds.
	if !maps.Equal(judged, d.checks.standings(c)) || d.checks.isOwedTime(live) {
		return found, changed()
	}
	*c = *live
	return found, nil
}

func (d *deleter) leaveTo(ctx context.Context, c, heir *content) error {
	if !heir.canDelete() && !heir.isSetAside() {
		return d.keepAloud(ctx, c, "it is in the group of "+heir.names.kind+"Content "+heir.Name+", which would not delete it")
	}
	message := fmt.Sprintf("Snapshot %s is kept, because %sContent %s names it too. The policy of that one applies.",
		c.target().handle, heir.names.kind, heir.Name)
	if err := d.release(ctx, c); err != nil {
		return err
	}
	klog.FromContext(ctx).Info("Kept the snapshot", "message", message)
	for _, object := range c.objects() {
		d.events.Normal(object, c.names.reasonPrefix+wellknown.ReasonSnapshotKept, message)
	}
	return nil
}

// release fails with a Conflict if the content has changed, since its policy may be Delete by now.
func (d *deleter) release(ctx context.Context, c *content) error {
	rest := slices.DeleteFunc(append([]string{}, c.Finalizers...), func(finalizer string) bool { return finalizer == c.names.finalizer })
	return d.kind.store().PatchMetadata(ctx, c, metadataPatch{Finalizers: &rest})
}

// releaseDeleted also clears the status of a content that another finalizer holds, so that nothing restores from it.
func (d *deleter) releaseDeleted(ctx context.Context, c *content) error {
	err := d.kind.storeResult(ctx, c, func() error { return d.release(ctx, c) })
	if err != nil || len(c.Finalizers) == 0 || c.hasMarks() {
		return err
	}
	return d.kind.storeResult(ctx, c, func() error { return d.kind.store().PatchStatus(ctx, c, nil, nil) })
}

// endPolls comes before the deletion. A request that is repeated after it would take the snapshot again.
func (d *deleter) endPolls(ctx context.Context, left []*content) error {
	for _, other := range left {
		if d.kind.canLookUp || other.names != d.kind.names || decideReadiness(other) != stepPoll {
			continue
		}
		patch := metadataPatch{Annotations: map[string]*string{wellknown.AnnSnapshotExpired: new(string(other.UID))}}
		if err := d.kind.store().PatchMetadata(ctx, other, patch); err != nil && !errors.Is(err, errGone) {
			return err
		}
	}
	return nil
}

// warnLeftBehind comes before the finalizer goes, so that a crash repeats it. A Warning that fails holds nothing up.
func (d *deleter) warnLeftBehind(ctx context.Context, deleted *content, left []*content) {
	for _, other := range left {
		message := fmt.Sprintf("Snapshot %s was deleted with %sContent %s, since no %s used content %s. Nothing can be restored from that one.",
			other.target().handle, deleted.names.kind, deleted.Name, other.names.kind, other.Name)
		if err := warnNow(ctx, d.events, other, wellknown.ReasonSnapshotGone, message); err != nil {
			klog.FromContext(ctx).Error(err, "Cannot store a Warning", "message", message)
		}
	}
}

// checkImport may take off a being-deleted that is true. snapshot-controller then adds it again, for as long as the VolumeSnapshot exists.
func (d *deleter) checkImport(ctx context.Context, c *content) error {
	patch := metadataPatch{Annotations: map[string]*string{wellknown.AnnImportChecked: new(string(c.UID))}}
	if c.has(c.names.beingDeleted) {
		its, err := d.checks.ownerOf(ctx, c)
		if err != nil {
			return err
		}
		if !c.isAbandoned(its) {
			patch.Annotations[c.names.beingDeleted], patch.Annotations[wellknown.AnnImportChecked] = nil, new(c.copyMark())
		}
	}
	d.progress.addPlace(c, patch)
	return d.kind.store().PatchMetadata(ctx, c, patch)
}

// endHold lets the policy of a held content apply once its VolumeSnapshot is proved not to exist, since snapshot-controller
// will then never say that this was deleted. Until then it returns the content's own wait.
func (d *deleter) endHold(ctx context.Context, c *content, wait error) error {
	isOwnerless, err := d.checks.isOwnerless(ctx, c)
	switch {
	case err != nil:
		return err
	case !isOwnerless:
		return queue.Retry(wait).Poll(d.checks.ownerGoes(c)...)
	case c.deletes && c.target().handle != "" && c.mayBeCopy():
		return d.keepAloud(ctx, c, "this content looks like a copy from another cluster or a backup, and the original may still need it")
	}
	patch := metadataPatch{Annotations: map[string]*string{c.names.beingDeleted: new("yes")}}
	return cmp.Or(d.kind.store().PatchMetadata(ctx, c, patch), changed())
}

// verifyImport gives a status to an import that was made only to be deleted, which is how backup tools expire a snapshot.
func (d *deleter) verifyImport(ctx context.Context, c *content) error {
	if d.kind.unable != nil || !d.kind.canLookUp {
		return d.keepAloud(ctx, c, "the content was deleted before it had a status, and the driver cannot look a snapshot up")
	}
	found, err := d.calls.find(ctx, c)
	patience := call.Patience{Since: c.DeletionTimestamp.Time, Limit: d.giveUpAfter}
	left := time.Until(patience.Deadline())
	switch {
	case err == nil && !c.isSnapshot(found.handle):
		return d.keepAloud(ctx, c, "the driver answered its lookup with snapshot "+report.Clean(found.handle, 128))
	case err == nil:
		if err := d.progress.storeSnapshot(ctx, c, found); err != nil {
			return err
		}
		return changed()
	case !cameToAnEnd(err):
		return err
	case mayPass(err) && left > 0:
		return queue.Retry(err).WithHint("To keep the snapshot and let this content go, set its deletionPolicy to Retain").AtMost(left)
	default:
		return d.keepAloud(ctx, c, "its lookup failed ("+report.Clean(err.Error(), 512)+")")
	}
}

// mayPass includes Internal and Unknown, with which drivers pass on their backend's throttling.
func mayPass(err error) bool {
	code := driver.CodeOf(err)
	return call.OutcomeOf(err) == call.InDoubt || code == codes.Internal || code == codes.Unknown || code == codes.ResourceExhausted
}

// cameToAnEnd says that an error is the driver's answer, or a mistake that keeps it from being asked.
func cameToAnEnd(err error) bool { return driver.Answered(err) || errors.As(err, new(mistake)) }

// keepMember makes no DeleteSnapshot, which CSI forbids for a member of a group. Without the group's
// content nothing else will delete it, unless it went with that group already.
func (d *deleter) keepMember(ctx context.Context, c *content) error {
	if err := d.checks.waitCurrent(ctx, c, inuse.CheckedSince(d.due(c.Name))); err != nil {
		return err
	}
	if err := d.checks.awaitRestoresElsewhere(ctx, c); err != nil {
		return err
	}
	if group := d.checks.groupOf(c); group != nil {
		return d.leaveTo(ctx, c, group)
	}
	if d.kind.canLookUp {
		if _, err := d.calls.find(ctx, c); driver.CodeOf(err) == codes.NotFound {
			return d.release(ctx, c)
		}
	}
	return d.keepAloud(ctx, c, "it is a member of group "+c.stored.group+", of which this cluster has no content")
}

// keepAloud lets a content with the policy Delete go without a call. The Warning is all that is left of it, so that is stored first.
func (d *deleter) keepAloud(ctx context.Context, c *content, because string) error {
	message := fmt.Sprintf("Snapshot %s is not deleted, because %s. If the backend has it and nothing else needs it, delete it there.",
		c.target().handle, because)
	if err := warnGivenUp(ctx, d.events, c, report.GivenUp{Handle: c.target().handle, MayBeShared: true}, message); err != nil {
		return err
	}
	return d.release(ctx, c)
}
