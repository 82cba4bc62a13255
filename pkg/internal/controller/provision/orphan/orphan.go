// Package orphan ends the records that no claim waits for. It replays the request, and gives the volume a PV.
// Kubernetes releases that PV, and package reclaim does the rest. decide.go says which step a record needs.
//
// A waiting claim comes here only for a volume that it cannot use: see Inspection and Discarder.
package orphan

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/volume"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Config describes a Controller.
type Config struct {
	Env       *role.Env
	Records   *records.Book
	Creator   *volume.Creator
	Reporter  *report.Reporter
	Inspector *Inspector
	Discarder *Discarder
	Recoverer *Recoverer
	Warner    *Warner
	// Claims is the queue of the claims that wait.
	Claims *queue.Queue[string]
}

// Controller works for one term.
type Controller struct {
	Config
	// Queue holds the names of records, and each claim's records.AttemptKey.
	Queue *queue.Queue[string]
}

// New returns a Controller whose queue has not started.
func New(cfg Config) *Controller {
	c, env := &Controller{Config: cfg}, cfg.Env
	c.Queue = role.NewQueue(env, queue.Config[string]{
		Name: "outrigger-settle", Reconcile: c.reconcile, OnError: c.report, RetryOn: env.Driver.OnChange, Class: c.classOf,
	})
	return c
}

func (c *Controller) classOf(name string) string {
	if r := c.Records.Named(name); r != nil {
		return r.Intent.Class
	}
	return ""
}

// WatchDismissals returns when ctx ends.
func (c *Controller) WatchDismissals(ctx context.Context) {
	c.Records.Journal.WatchDismissals(ctx, c.Queue.Empty, func(stored journal.Record) {
		if r := c.Records.Named(stored.Name); r != nil && !c.Records.IsWanted(r) && !r.Dismissed.Swap(true) {
			c.Queue.Wake(r.Name)
		}
	})
}

// WakeRecordsOf is for a claim that has stopped waiting, or has moved on to another name.
func (c *Controller) WakeRecordsOf(claim types.UID) {
	for _, r := range c.Records.OfClaim(claim) {
		c.Queue.Wake(r.Name)
	}
	if c.Records.Attempts.HasRetired(claim) {
		c.Queue.Wake(records.AttemptKey(claim))
	}
}

// RecordClosed tidies up after any record.
func (c *Controller) RecordClosed(r *records.Record) {
	if r.HasEarlierRequest() {
		c.Warner.GiveUpEarlierRequest(r)
	}
	if c.Reporter.Reported(subject(r.Name)) {
		c.Queue.Wake(r.Name)
	}
	if c.Records.Attempts.HasRetired(r.Claim.UID) {
		c.Queue.Add(records.AttemptKey(r.Claim.UID))
	}
}

func (c *Controller) reconcile(ctx context.Context, name string) error {
	if claim, isAttemptKey := records.ClaimOfAttemptKey(name); isAttemptKey {
		return c.Records.Attempts.Forget(ctx, claim)
	}
	unlock, err := c.Records.LockVolume(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	if r := c.Records.Named(name); r != nil {
		if err := c.run(ctx, r); err != nil {
			return err
		}
	}
	c.Reporter.Resolve(subject(name))
	return nil
}

// run takes a record as far as it can go now.
func (c *Controller) run(ctx context.Context, r *records.Record) (err error) {
	defer c.Creator.Turns.Release(r.Name)
	inspection := c.Inspector.Inspect(r, false, c.Queue.Due(r.Name))
	var last volume.Reply
	for err == nil && !r.IsClosed() {
		if intact := c.Creator.Hold(r); !intact {
			last = volume.Reply{}
		}
		if c.Records.IsWanted(r) {
			c.Claims.Add(r.ClaimKey())
			return nil
		}
		last, err = c.take(ctx, inspection, last)
	}
	return err
}

// take carries out one decision. Each step closes the record, returns an error or changes the situation.
func (c *Controller) take(ctx context.Context, inspection *Inspection, last volume.Reply) (volume.Reply, error) {
	r := inspection.record
	s := c.observe(inspection, last)
	switch d := decide(s); d.step {
	case stepVerify:
		return last, inspection.Verify(ctx)
	case stepReplay:
		defer inspection.NoteCall()
		return c.Creator.Create(ctx, r, false)
	case stepAwaitClaim:
		return last, queue.Waitf("waiting for the claim to get its volume").ShowAs(queue.Deferred)
	case stepYield:
		r.YieldingSince = cmp.Or(r.YieldingSince, s.now)
		return last, queue.Retryf("another node may be given the volume").ShowAs(queue.Deferred).After(s.yieldLeft())
	case stepDrop:
		return last, c.Creator.CloseWithoutPV(ctx, r)
	case stepRecover:
		err := c.Recoverer.recover(ctx, inspection, s.Intent, d.keep)
		if errors.Is(err, volume.ErrPVRefused) {
			return volume.Reply{Kind: volume.PVRefused, Err: err}, nil
		}
		return last, err
	case stepDiscard:
		return last, c.discard(ctx, inspection)
	case stepGiveUp:
		if err := c.Warner.giveUp(ctx, r, s, d.keep, last.Err); err != nil {
			return last, err
		}
		return last, c.Creator.CloseWithoutPV(ctx, r)
	case stepFreeSource:
		c.Records.NoteUnwanted(ctx, r, s.now)
		c.Records.FreeSource(ctx, r)
		return last, nil
	default:
		c.Records.NoteUnwanted(ctx, r, s.now)
		return last, explainRetry(r, last, s)
	}
}

// observe describes the situation from the caches. It makes no request.
func (c *Controller) observe(inspection *Inspection, last volume.Reply) situation {
	r := inspection.record
	s := situation{Facts: inspection.Facts(), last: last.Kind, now: time.Now(), giveUpAfter: c.Env.GiveUpAfter}
	s.yieldingSince, s.lateCallWait = r.YieldingSince, c.Env.LateCallWait
	s.stillWorking = driver.CodeOf(last.Err) == codes.Aborted
	s.holdsSource, s.dismissed = r.HoldsSource(), r.Dismissed.Load()
	s.claimWaitsForLater = c.Env.Cluster.NeedsVolume(c.Env.Cluster.CachedClaim(r.ClaimRef()))
	for _, other := range c.Records.Attempts.Abandoned(r.Claim.UID) {
		if other.Attempt > r.Attempt {
			s.newerAbandoned++
		}
	}
	return s
}

func (c *Controller) discard(ctx context.Context, inspection *Inspection) error {
	if err := c.Discarder.Discard(ctx, inspection, c.Records.Attempts.CanRename()); err != nil {
		return err
	}
	if c.Env.Cluster.NeedsVolume(inspection.claim) {
		c.Claims.Wake(inspection.record.ClaimKey()) // the room that it took may be what the claim lacks
	}
	return nil
}

func explainRetry(r *records.Record, last volume.Reply, s situation) error {
	until := s.patience().Deadline().UTC().Format(time.RFC3339)
	var retry *queue.Requeue
	switch last.Kind {
	case volume.Unanswered:
		retry = queue.Retryf("volume %s may exist, so its request is repeated until the driver answers: %w", r.Name, last.Err)
	case volume.PVRefused:
		retry = queue.Retryf("until %s, when it is given up: %w", until, last.Err).AtMost(s.nextDeadline().Sub(s.now))
	default:
		retry = queue.Retryf("volume %s may exist, so its request is repeated until %s: %w", r.Name, until, last.Err).
			AtMost(s.nextDeadline().Sub(s.now))
	}
	return retry.WithHint(report.AddHint(last.Err, call.DismissHint(r.Name)))
}

func subject(name string) string { return "record/" + name }

func (c *Controller) report(ctx context.Context, name string, err error, retry time.Duration) {
	r := c.Records.Named(name)
	if r == nil {
		return
	}
	if c.Records.Attempts.IsAbandoned(r) {
		err = fmt.Errorf("cleaning up after an earlier try, which does not hold up the claim: %w", err)
	}
	c.Reporter.Report(ctx, report.Subject{
		Key: subject(name), Objects: []corev1.ObjectReference{r.ClaimRef()},
		Failed: wellknown.ReasonProvisioningFailed, Waiting: wellknown.ReasonProvisioning,
	}, err, retry)
}
