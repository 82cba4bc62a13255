package provision

import (
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const (
	// slowCall is how long a call takes before a person would look for an event.
	slowCall = 2 * time.Second
	// answeredReplays is how often a request that the driver has always answered is
	// replayed once nobody wants its volume: about four minutes with the default backoff.
	answeredReplays = 8
)

// open commits a record, in place of replaces if that is set. No call may precede it.
func (c *controller) open(ctx context.Context, claim journal.Claim, order payload, replaces *record) (*record, error) {
	wanted, err := encodeRecord(claim, order)
	if err != nil {
		return nil, err
	}
	replacedID := ""
	if replaces != nil {
		replacedID, wanted.Gap = replaces.ID, replaces.Gap
	}
	held, err := c.journal.Open(ctx, wanted, replacedID)
	if err != nil {
		return nil, journalProblem(err)
	}
	if held.Claim != claim {
		return nil, nameTaken(order.Name)
	}
	// If the record is another writer's, the journal has had it adopted already.
	if order, err = decodeRecord(held); err != nil {
		return nil, err
	}
	r := c.records.put(&record{Record: held, order: order})
	// The claim may have left while the commit was under way, too early to find the record.
	if cached := c.cachedClaim(claim); !c.waiting(cached) {
		c.settling.Add(r.Name)
	}
	return r, nil
}

func journalProblem(err error) error {
	switch {
	case errors.Is(err, journal.ErrFull):
		return report.Fail(err).Hint("Nothing is lost: this volume is created when others have finished").On(topicJournal)
	case errors.Is(err, journal.ErrUnreadable):
		return report.Failf("provisioning is stopped: %w", err).On(topicJournal).
			Hint("Run the release that wrote the journal or restore it; deleting it starts a new one, and may leak the volumes that it named")
	case errors.Is(err, journal.ErrDeposed):
		return report.Quietf("%w", err)
	default:
		// Without the wrapping: a conflict that outlasts the journal's own retries is worth a Warning.
		return report.Failf("cannot write the journal: %s", err.Error()).Hint("Check the API server, and Outrigger's permissions and quota for ConfigMaps").On(topicJournal)
	}
}

// answered reports whether a replay is over for certain: the driver said no, or its Secret is gone.
func answered(err error) bool {
	outcome := driver.OutcomeOf(err)
	return outcome == driver.Refused || outcome == driver.Unproven || apierrors.IsNotFound(err)
}

// create asks for the record's volume with the frozen request, until r.volume is set.
// It closes the record if the driver's refusal proves that nothing exists.
func (c *controller) create(ctx context.Context, r *record) error {
	if r.volume != nil {
		return nil
	}
	secrets, err := report.Secret(ctx, c.Cluster.Secrets, r.order.Secret)
	if err != nil {
		return err
	}
	request, err := r.order.CSI(secrets)
	if err != nil {
		return err
	}
	release, err := c.Driver.Slot(ctx, driver.OpCreate, r.Claim.Namespace)
	if err != nil {
		return err
	}
	defer release()
	// Without election, another writer may have closed or replaced the record.
	held, err := c.journal.Ensure(ctx, r.Record)
	if err != nil {
		return journalProblem(err)
	}
	if held.ID != r.ID || r.closed.Load() {
		c.close(r)
		return report.Quietf("the record of %s has just changed", r.Name)
	}

	slow := time.AfterFunc(slowCall, func() {
		c.reporter.Normal(r.claimRef(), wellknown.ReasonProvisioning, fmt.Sprintf("Waiting for driver %s to create volume %s", c.Driver.Name, r.Name))
	})
	r.volume, err = c.Driver.CreateVolume(ctx, request, r.order.Migrated)
	slow.Stop()
	outcome := driver.OutcomeOf(err)
	r.called = r.called || err == nil || outcome != driver.NotSent
	switch {
	case err == nil:
		return nil
	case outcome == driver.InDoubt:
		r.doubt = true
		c.lateCreate.Extend(r.Name, time.Now().Add(c.LateCallWait))
	case driver.CodeOf(err) == codes.AlreadyExists && r.order.Earlier != nil:
		return c.revert(ctx, r)
	case outcome == driver.Refused && !r.doubt:
		c.close(r)
	}
	if driver.CodeOf(err) == codes.ResourceExhausted && c.OnExhausted != nil {
		c.OnExhausted(r.Class)
	}
	return report.Call(err).Poll(c.Cluster.Secrets.Changed(r.order.Secret, secrets)...)
}

// revert goes back to the order that r replaced, which did leave a volume after all.
func (c *controller) revert(ctx context.Context, r *record) error {
	earlier, err := c.open(ctx, r.Claim, payload{Order: *r.order.Earlier}, r)
	if err != nil {
		return err
	}
	earlier.doubt, earlier.called = true, true
	c.settling.Add(earlier.Name)
	return report.Quietf("an earlier request made volume %s", r.Name)
}

// giveUpInTime counts a failed replay for a volume that nobody wants any more. It
// returns nil once it has given up, and until then the problem to report.
func (c *controller) giveUpInTime(ctx context.Context, r *record, err error) error {
	if r.unwanted.IsZero() {
		r.unwanted = time.Now()
	}
	if !answered(err) {
		return err // a call in doubt is replayed until it is answered
	}
	r.replays++
	deadline := r.unwanted.Add(c.GiveUpAfter)
	if r.doubt && time.Now().Before(deadline) {
		return report.Fail(fmt.Errorf("an unanswered call may have created volume %s, so its request is replayed until %s: %w",
			r.Name, deadline.UTC().Format(time.RFC3339), err))
	}
	if !r.doubt && r.replays < answeredReplays {
		return report.Fail(fmt.Errorf("a failed call may have left volume %s behind, so its request is replayed: %w", r.Name, err))
	}
	c.close(r)
	c.Metrics.givenUp.Inc()
	message := fmt.Sprintf("Gave up on volume %s, which the backend may hold without a PV. Look for that name there, and delete it if it exists. The last answer: %s", r.Name, err)
	c.reporter.Warning(r.claimRef(), wellknown.ReasonVolumeGivenUp, message)
	klog.FromContext(ctx).Error(nil, "Gave up on a volume", "volume", r.Name, "claim", klog.KRef(r.Claim.Namespace, r.Claim.Name), "message", report.Clean(message, 1024))
	return nil
}

// discardIfUnfit deletes a volume that is not what was asked for, and returns why.
func (c *controller) discardIfUnfit(ctx context.Context, r *record) error {
	unfit := r.order.Check(r.volume)
	if unfit == nil {
		return nil
	}
	const blame = "; report this to the driver's maintainers"
	err := c.discard(ctx, r)
	switch owners := c.Cluster.Volumes.Find(cluster.OfHandle(r.volume.GetVolumeId())); {
	case report.IsFailure(err):
		return fmt.Errorf("%w, and it cannot be deleted yet: %w", unfit, err)
	case len(owners) > 0:
		return report.Fail(unfit).Hint("It is not bound, and is kept because PV %s names it"+blame, owners[0].Name)
	case err != nil:
		return report.Fail(unfit).Hint("It is not bound, and will be deleted" + blame)
	case !r.doomed:
		return report.Fail(unfit).Hint("It is not bound, and is kept because it is attached" + blame)
	}
	return report.Fail(unfit).Hint("It was deleted" + blame)
}

// discard deletes a record's volume and closes the record. If a PV or an
// attachment names the volume, it is theirs and is kept.
func (c *controller) discard(ctx context.Context, r *record) error {
	if left := c.lateCreate.Left(r.Name); left > 0 {
		return lateCreateWait(r.Name, left)
	}
	secrets, err := report.Secret(ctx, c.Cluster.Secrets, r.order.Secret)
	if err != nil {
		return err
	}
	release, err := c.Driver.Slot(ctx, driver.OpDelete, r.Claim.Namespace)
	if err != nil {
		return err
	}
	defer release()
	if err := c.fresh(ctx, time.Now()); err != nil {
		return err
	}
	handle := r.volume.GetVolumeId()
	if !r.closed.Load() && !c.referenced(handle) {
		r.doomed = true
		err := c.Driver.DeleteVolume(ctx, handle, secrets, r.order.Migrated)
		if driver.OutcomeOf(err) == driver.InDoubt {
			c.lateDelete.Extend(r.Name, time.Now().Add(c.LateCallWait))
		}
		if err != nil {
			return report.Call(err)
		}
		klog.FromContext(ctx).Info("Deleted a volume that its claim cannot use", "volume", r.Name, "claim", klog.KRef(r.Claim.Namespace, r.Claim.Name))
	}
	c.close(r)
	return nil
}

func lateCreateWait(name string, left time.Duration) error {
	return report.Waitf("a CreateVolume for %s went unanswered and could still land after a delete, so deleting waits for --late-call-wait", name).After(left)
}
