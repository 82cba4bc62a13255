package snapshot

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
)

// creator takes snapshots. It repeats the request until it is known whether one was taken, and follows that until it is ready.
type creator struct {
	*parts
	started time.Time
}

// create makes the first call for a content.
func (cr *creator) create(ctx context.Context, c *content) error {
	if err := cr.kind.unable; err != nil {
		return queue.Retry(mistake{err}).WithHint("Delete the " + c.names.kind + ", which holds no data").KeepBackoff()
	}
	if err := cr.awaitFinalizer(c); err != nil {
		return err
	}
	err := cr.sendFirst(ctx, c)
	if cameToAnEnd(err) && c.stored.handle == "" {
		return cr.followSecret(ctx, c, err)
	}
	return err
}

func (cr *creator) sendFirst(ctx context.Context, c *content) error {
	r, classChanged, err := cr.calls.plan(ctx, c)
	if err != nil {
		return err
	}
	if err := cr.progress.awaitSourcePV(ctx, c); err != nil {
		return err
	}
	prepared, release, err := cr.calls.prepare(ctx, c, driver.OpSnapshot, c.secret())
	if err != nil {
		return err
	}
	defer release()
	if err := cr.progress.mark(ctx, c, r); err != nil {
		return err
	}
	cr.progress.notes.Update(c.UID, func(n *notes) { n.provedAbsent = true })
	return wakeOnClass(cr.callCreate(ctx, c, r, prepared), classChanged)
}

// finalizerWait is how long snapshot-controller gets to add its finalizer to a new content.
const finalizerWait = time.Second

// topicFinalizer is signalled when a content gets its finalizer.
func topicFinalizer(name string) string { return "finalizer/" + name }

// awaitFinalizer waits once for snapshot-controller's patch, which is under way and would make the mark conflict.
func (cr *creator) awaitFinalizer(c *content) error {
	if c.hasFinalizer() || cr.progress.notes.Get(c.UID).awaitedFinalizer {
		return nil
	}
	cr.progress.notes.Update(c.UID, func(n *notes) { n.awaitedFinalizer = true })
	return queue.Retryf("the content has no finalizer yet").
		ShowAs(queue.Deferred).
		WakeOn(topicFinalizer(c.Name)).
		After(finalizerWait)
}

// callCreate sends the request of a content that is marked, and stores what comes of it.
func (cr *creator) callCreate(ctx context.Context, c *content, r *request, prepared *call.Call) error {
	wasAbsent := cr.progress.notes.Get(c.UID).provedAbsent
	cr.progress.notes.Update(c.UID, func(n *notes) { n.provedAbsent = false })
	made, err := cr.send(ctx, c, r, prepared)
	if err == nil {
		return cr.storeFirst(ctx, c, made)
	}
	outcome := call.OutcomeOf(err)
	changedNothing := outcome == call.NotSent || outcome == call.Refused || driver.CodeOf(err) == codes.Unimplemented
	if !wasAbsent || !changedNothing {
		return prepared.Failure(err)
	}
	cr.progress.notes.Update(c.UID, func(n *notes) { n.provedAbsent = true })
	if unmarkErr := cr.progress.unmark(ctx, c); errors.Is(unmarkErr, errGone) {
		return unmarkErr
	}
	return prepared.Failure(err)
}

func (cr *creator) send(ctx context.Context, c *content, r *request, prepared *call.Call) (made snapshot, err error) {
	err = prepared.Send(func() (err error) {
		made, err = cr.calls.backend.Create(ctx, c, r, prepared.Secrets)
		return err
	})
	cr.progress.noteCall(c, err)
	return made, err
}

// storeFirst puts the handle in the status, which ends the doubt. Only then do the marks go.
func (cr *creator) storeFirst(ctx context.Context, c *content, made snapshot) error {
	cr.progress.notePlace(c, made.place.String())
	err := cr.progress.storeSnapshot(ctx, c, made)
	if errors.Is(err, errGone) {
		// Nothing is left to try again for, and the log has it too.
		message := fmt.Sprintf("The backend holds snapshot %s, whose content was removed by force.", made.handle)
		_ = warnGivenUp(ctx, cr.events, c, report.GivenUp{Handle: made.handle}, message)
	}
	if err != nil {
		return err
	}
	if c.isDue() {
		return changed() // the marks go with the content
	}
	return cr.progress.unmarkAndAwaitReady(ctx, c)
}

// poll repeats the request, because a list cannot report an upload that has failed.
func (cr *creator) poll(ctx context.Context, c *content) error {
	if !c.has(c.names.beingDeleted) {
		err := cr.repeat(ctx, c)
		// Many drivers look for the source first, and that may have been deleted since the snapshot was cut.
		if driver.CodeOf(err) == codes.NotFound && cr.kind.canLookUp {
			return cr.lookUp(ctx, c)
		}
		return err
	}
	// Nothing holds the source of a retained snapshot any more, or the snapshot itself: the request could fail, or take a new one.
	if cr.kind.canLookUp {
		return cr.lookUp(ctx, c)
	}
	unlock, err := cr.handles.Lock(ctx, c.stored.handle)
	if err != nil {
		return err
	}
	defer unlock()
	if cr.progress.nextStep(cr.kind.store().Get(c.Name)) != stepPoll {
		return changed()
	}
	return cr.repeat(ctx, c)
}

func (cr *creator) repeat(ctx context.Context, c *content) error {
	r, prepared, release, err := cr.calls.prepareRepeat(ctx, c)
	if err != nil {
		return err
	}
	defer release()
	found, err := cr.send(ctx, c, r, prepared)
	if err != nil {
		return prepared.Failure(err)
	}
	return cr.storeProgress(ctx, c, found)
}

// lookUpAfterDeletions does not call a snapshot ready that another content is just deleting.
func (cr *creator) lookUpAfterDeletions(ctx context.Context, c *content) error {
	unlock, err := cr.handles.Lock(ctx, c.target().handle)
	if err != nil {
		return err
	}
	unlock()
	return cr.lookUp(ctx, c)
}

func (cr *creator) lookUp(ctx context.Context, c *content) error {
	if err := cr.kind.unable; err != nil {
		return queue.Retry(mistake{err}).KeepBackoff()
	}
	if !cr.kind.canLookUp {
		return cr.storeProgress(ctx, c, snapshot{handle: c.target().handle, ready: true, created: time.Now()})
	}
	found, err := cr.calls.find(ctx, c)
	if err != nil {
		return err
	}
	return cr.storeProgress(ctx, c, found)
}

func (cr *creator) storeProgress(ctx context.Context, c *content, found snapshot) error {
	if handle := c.target().handle; !c.isSnapshot(found.handle) {
		return queue.Retry(mistake{fmt.Errorf("the driver answered with snapshot %s, and this one is %s", found.handle, handle)}).
			WithHint("The backend may have lost one and made the other. Take a new " + c.names.kind + ", and look for both in the backend. " +
				"What they hold is destroyed if you delete this " + c.names.kind + ", or the other snapshot in the backend")
	}
	if err := cr.progress.learnPlace(ctx, c, found); err != nil {
		return err
	}
	if err := cr.progress.storeSnapshot(ctx, c, found); err != nil {
		return err
	}
	if cr.progress.nextStep(c) == stepUnmark {
		return cr.progress.unmarkAndAwaitReady(ctx, c)
	}
	return cr.progress.awaitReady(c)
}
