package provision

import (
	"cmp"
	"context"
	"fmt"

	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/volume"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

// This file ends a pass that has not got its claim a volume.

const blameDriver = "; report this to the driver's maintainers"

// setAside does to the record what has been decided.
func (p *pass) setAside(ctx context.Context, next step, s situation) error {
	r := p.record
	switch next {
	case stepDrop:
		return p.creator.CloseWithoutPV(ctx, r)
	case stepAbandon:
		if err := p.records.Attempts.Retire(ctx, r); err != nil {
			return err
		}
		r.BlocksClaim.Store(false)
		// All of them, because the oldest may now be one too many.
		p.orphans.WakeRecordsOf(r.Claim.UID)
	case stepGiveUp:
		if err := p.creator.CloseWithoutPV(ctx, r); err != nil {
			return err
		}
		p.orphans.Warner.GiveUpEarlierRequest(r)
	case stepDiscard:
		return explainDiscard(p.orphans.Discarder.Discard(ctx, p.inspection, s.canRename), s.Unfit())
	case stepAskAgain:
		r.Volume = nil
	default:
	}
	return nil
}

// follow returns what the claim waits for next.
func (p *pass) follow(ctx context.Context, then sequel, s situation) error {
	switch then {
	case thenStartAnew:
		return queue.Racef("the claim needs a new record")
	case thenAwaitNode:
		return queue.Racef("waiting for the scheduler").After(schedulerPatience - p.nodes.waited(p.claim))
	case thenLeaveFullNode:
		return p.nodes.leaveFullNode(ctx, p.claim, p.refusal())
	case thenLeaveGoneNode:
		return p.nodes.reschedule(ctx, p.claim, p.plan.Err)
	case thenReconsiderNode:
		return p.nodes.reconsider(ctx, p.claim, p.plan)
	case thenSayDeleted:
		return queue.Retry(s.Unfit()).WithHint("It was deleted" + blameDriver)
	case thenSayKept:
		return explainKept(s)
	default:
		if s.last == volume.NoRoom {
			return p.nodes.release(ctx, p.claim, p.plan.Origin, p.explainPlace())
		}
		return p.explainPlace()
	}
}

// explainDiscard adds to the error of a deletion why the claim cannot have that volume. Either can be nil.
func explainDiscard(err, unfit error) error {
	switch {
	case err == nil || unfit == nil:
		return err
	case queue.IsFailure(err):
		return fmt.Errorf("%w, and it cannot be deleted yet: %w", unfit, err)
	default:
		return queue.Retry(unfit).WithHint("It is not bound, and will be deleted" + blameDriver)
	}
}

// explainKept tells why a volume that the claim cannot have is not deleted either.
func explainKept(s situation) error {
	cause := cmp.Or(s.Unfit(), fmt.Errorf("volume %s was being deleted", s.Intent.Name))
	because := cmp.Or(s.Use, s.ReasonToKeep().Text)
	return queue.Retry(cause).WithHint("It is not bound, and is kept because " + because + blameDriver)
}
