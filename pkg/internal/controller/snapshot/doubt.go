package snapshot

import (
	"context"
	"fmt"
	"maps"
	"time"

	"google.golang.org/grpc/codes"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file is for a create that has failed, and may have made a snapshot all the same.

// replay repeats the request of a content that is in doubt.
func (cr *creator) replay(ctx context.Context, c *content) error {
	if cr.progress.notes.Get(c.UID).provedAbsent {
		return cr.progress.unmarkAndGoOn(ctx, c) // an earlier try could not
	}
	if c.isUnwanted() && c.hasOwn(wellknown.AnnDismiss) {
		return cr.giveUp(ctx, c, "An administrator has dismissed it.")
	}
	err := cr.sendAgain(ctx, c)
	if !cameToAnEnd(err) || !c.isInDoubt() {
		return cr.explainReplay(c, err)
	}
	// Each returns the error that it was given, unless it has found a correction or has failed itself.
	if err = cr.followSecret(ctx, c, err); driver.Answered(err) {
		err = cr.followClass(ctx, c, err)
	}
	if c.isUnwanted() && cameToAnEnd(err) {
		return cr.giveUpInTime(ctx, c, err)
	}
	return err
}

// explainReplay is for a call that got no answer. That is replayed without limit.
func (cr *creator) explainReplay(c *content, err error) error {
	if !c.isUnwanted() || !call.MayLandLate(err) {
		return err
	}
	return queue.Retry(err).WithHint(fmt.Sprintf("Snapshot %s may exist, so its request is repeated until the driver answers; "+
		"the deletion waits for that. %s", cr.nameOf(c), call.DismissHint(c.Name)))
}

func (cr *creator) nameOf(c *content) string {
	if frozen := c.frozen(); frozen != nil {
		return frozen.Name
	}
	return cr.kind.naming.nameOf(c)
}

func (cr *creator) sendAgain(ctx context.Context, c *content) error {
	r, prepared, release, err := cr.calls.prepareRepeat(ctx, c)
	if err != nil {
		return err
	}
	defer release()
	// This mends the marks. It also proves that the content is current, so that no snapshot is made again after its deletion.
	if err := cr.progress.mark(ctx, c, r); err != nil {
		return err
	}
	err = cr.callCreate(ctx, c, r, prepared)
	if driver.CodeOf(err) == codes.AlreadyExists && r.Earlier != nil {
		return cr.sendEarlier(ctx, c, r.Earlier, prepared, err)
	}
	return err
}

// sendEarlier finds the snapshot that a failed call made before its class was corrected, and that now has the name.
func (cr *creator) sendEarlier(ctx context.Context, c *content, earlier *request, prepared *call.Call, taken error) error {
	made, err := cr.send(ctx, c, earlier, prepared)
	if err != nil {
		return taken
	}
	// The polls must repeat this one.
	if err := cr.progress.mark(ctx, c, earlier); err != nil {
		return err
	}
	return cr.storeFirst(ctx, c, made)
}

// followClass switches to a corrected class, as upstream would. A snapshot's name cannot change, so the old request is given up aloud.
func (cr *creator) followClass(ctx context.Context, c *content, cause error) error {
	old := c.frozen()
	r, classChanged, err := cr.calls.plan(ctx, c)
	if err != nil || old == nil || maps.Equal(r.Parameters, old.Parameters) {
		return wakeOnClass(cause, classChanged)
	}
	if err := cr.warnOfEarlierCall(ctx, c, "parameters"); err != nil {
		return err
	}
	old.Earlier = nil
	r.Name, r.Earlier, r.UnwantedSince = old.Name, old, old.UnwantedSince
	if err := cr.progress.mark(ctx, c, r); err != nil {
		return err
	}
	return changed()
}

// followSecret gives a content the Secret of its corrected class. snapshot-controller notes that only once, when it makes the content.
// A Secret that exists may be one that someone has put there by hand, so that is replaced only when the class changes.
func (cr *creator) followSecret(ctx context.Context, c *content, cause error) error {
	if c.class == "" {
		return cause
	}
	class, classChanged, err := cr.calls.readClass(ctx, c)
	if err != nil {
		return wakeOnClass(cause, classChanged)
	}
	named, _ := translate.SnapshotSecret(class.Parameters, c.names.createSecret, c.names.word, c.Name, c.snapshot) // a mistake names none
	before := cr.progress.noteClassSecret(c, named)
	hasOne := c.secret() != nil && !apierrors.IsNotFound(cause)
	if named == nil || ptr.Equal(named, c.secret()) || hasOne && *named == before {
		return wakeOnClass(cause, classChanged)
	}
	secrets := cr.calls.env.Cluster.Secrets
	if _, err := secrets.Get(ctx, named); err != nil {
		return queue.Retry(cause).Poll(classChanged).Poll(secrets.Changed(named, nil)...)
	}
	if c.isInDoubt() {
		if err := cr.warnOfEarlierCall(ctx, c, "Secret"); err != nil {
			return err
		}
	}
	patch := metadataPatch{Annotations: map[string]*string{c.names.secretName: &named.Name, c.names.secretNamespace: &named.Namespace}}
	if err := cr.kind.store().PatchMetadata(ctx, c, patch); err != nil {
		return err
	}
	cr.progress.notes.Update(c.UID, func(n *notes) { n.classSecret = *named })
	return changed()
}

func (cr *creator) warnOfEarlierCall(ctx context.Context, c *content, changed string) error {
	message := fmt.Sprintf("The class has changed, so snapshot %s is now asked for with its new %s. "+
		"An earlier call failed, and may have left a snapshot of that name elsewhere in the backend.", cr.nameOf(c), changed)
	return warnGivenUp(ctx, cr.events, c, report.GivenUp{Name: cr.nameOf(c)}, message)
}

// giveUpInTime handles a replay that has ended in an error, for a snapshot that nobody wants any more. That goes on for
// --journal-give-up-after, counted across restarts, if a call may still be at work. Otherwise it holds up nothing for long.
func (cr *creator) giveUpInTime(ctx context.Context, c *content, cause error) error {
	since, err := cr.unwantedSince(ctx, c)
	if err != nil {
		return err
	}
	patience := call.Patience{Since: since, Limit: cr.giveUpAfter}
	allFailed := !cr.progress.wasUnanswered(c) && driver.CodeOf(cause) != codes.Aborted
	if allFailed {
		patience = patience.AfterAnswers()
	}
	// The last leader may have been stopped in the middle of a call.
	if left := max(time.Until(patience.Deadline()), cr.progress.lateLeft(c)); left > 0 {
		return queue.Retry(cause).
			WithHint(fmt.Sprintf("Snapshot %s may exist, so its request is repeated until %s; the deletion waits for that. %s",
				cr.nameOf(c), time.Now().Add(left).UTC().Format(time.RFC3339), call.DismissHint(c.Name))).
			AtMost(left)
	}
	why := "The last error: " + report.Sentence(cause)
	if !allFailed {
		return cr.giveUp(ctx, c, why)
	}
	// Not sooner, since a backend's list can lag behind its work.
	switch unnamed, listed := cr.calls.unnamedSnapshots(ctx, c); {
	case !listed:
		return cr.giveUp(ctx, c, why)
	case len(unnamed) > 0:
		return cr.giveUp(ctx, c, "Its volume has these snapshots that no content names: "+report.Clean(report.List(unnamed, 3), 256)+". "+why)
	default:
		return cr.endDoubt(ctx, c)
	}
}

// endDoubt has two witnesses that no snapshot was made: every call has failed, and the driver lists none.
func (cr *creator) endDoubt(ctx context.Context, c *content) error {
	for _, object := range c.objects() {
		cr.events.Normal(object, c.names.reasonPrefix+wellknown.ReasonSnapshotDeleting,
			"Every call for snapshot "+cr.nameOf(c)+" has failed, and the driver lists none that could be it, so there is nothing to delete.")
	}
	return cr.progress.unmarkAndGoOn(ctx, c)
}

// giveUp stores its Warning before the marks go.
func (cr *creator) giveUp(ctx context.Context, c *content, why string) error {
	message := fmt.Sprintf("Gave up on snapshot %s, which may exist in the backend: look for it there, and delete it. %s", cr.nameOf(c), why)
	if err := warnGivenUp(ctx, cr.events, c, report.GivenUp{Name: cr.nameOf(c)}, message); err != nil {
		return err
	}
	return cr.progress.unmarkAndGoOn(ctx, c)
}

// unwantedSince stores the time if the content does not show it: under the policy Retain it is not deleted.
func (cr *creator) unwantedSince(ctx context.Context, c *content) (time.Time, error) {
	if c.DeletionTimestamp != nil {
		return c.DeletionTimestamp.Time, nil
	}
	r := c.frozen()
	if r == nil {
		return cr.started, nil
	}
	if !r.UnwantedSince.IsZero() {
		return r.UnwantedSince, nil
	}
	r.UnwantedSince = time.Now()
	return r.UnwantedSince, cr.progress.mark(ctx, c, r)
}
