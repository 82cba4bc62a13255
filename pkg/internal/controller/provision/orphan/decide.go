package orphan

import (
	"cmp"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/volume"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// situation is all that a decision goes by.
type situation struct {
	Facts
	last volume.ReplyKind
	// stillWorking: that reply was Aborted.
	stillWorking bool
	// holdsSource: the record keeps its data source from being deleted. dismissed: an administrator has asked to give it up.
	holdsSource, dismissed bool
	// claimWaitsForLater: the claim has moved on, and waits for a later name.
	claimWaitsForLater bool
	// newerAbandoned counts the claim's later names that it has left behind too.
	newerAbandoned int

	// yieldingSince is the record's.
	yieldingSince time.Time

	now                       time.Time
	giveUpAfter, lateCallWait time.Duration
}

type step int

const (
	// stepVerify proves the facts.
	stepVerify step = iota
	// stepReplay sends the frozen request, to learn the volume's handle. Nothing else can tell it.
	stepReplay
	// stepRetry keeps the record, and starts the clock that ends in giving up.
	stepRetry
	// stepFreeSource lets the data source be deleted. The replays go on without it.
	stepFreeSource
	// stepAwaitClaim puts off a replay until the claim has stopped waiting.
	stepAwaitClaim
	// stepYield leaves a volume alone while another node's sidecar has its turn.
	stepYield
	// stepDrop closes the record without a word: there is no volume, or it has a PV.
	stepDrop
	// stepRecover gives the volume a Released PV, with the policy Retain if there is a reason to keep it.
	stepRecover
	// stepDiscard deletes a volume that can have no PV.
	stepDiscard
	// stepGiveUp closes the record with a Warning that names the volume.
	stepGiveUp
)

// decision is the next step. Keep is why the volume is not deleted, after stepRecover and stepGiveUp.
type decision struct {
	step step
	keep KeepReason
}

// decide is pure. It decides all that happens to a record that its claim no longer waits for.
func decide(s situation) decision {
	switch {
	case !s.MayExist:
		return decision{step: stepDrop}
	case !s.Verified:
		return decision{step: stepVerify}
	case s.Volume != nil && s.NamedByPV:
		return decision{step: stepDrop}
	case s.dismissed:
		return decision{stepGiveUp, s.ReasonToKeep()}
	case s.Volume == nil:
		return s.findVolume()
	default:
		return s.dispose()
	}
}

func (s situation) findVolume() decision {
	keep := s.ReasonToKeep()
	switch {
	case s.Intent.Source != nil && keep.Code == wellknown.RetainedMaybeShared:
		// The replay could fill a namesake's directory from the source.
		return decision{stepGiveUp, keep}
	case s.isCrowdedOut():
		return decision{stepGiveUp, keep}
	case s.last == volume.NoError && s.claimWaitsForLater && keep.Code != "":
		// The replay could make a volume that cannot be deleted, with the quota that the claim needs.
		return decision{step: stepAwaitClaim}
	case s.last == volume.NoError:
		return decision{step: stepReplay}
	case s.isOutOfPatience():
		return decision{stepGiveUp, keep}
	default:
		return s.retry()
	}
}

func (s situation) dispose() decision {
	pvIsRefused := s.last == volume.PVRefused
	needsNoPV := s.Unfit() != nil || s.Discarding || pvIsRefused
	switch {
	case s.ClaimIsElsewhere && s.yieldLeft() > 0:
		return decision{step: stepYield}
	case needsNoPV && s.MayDiscard():
		return decision{step: stepDiscard}
	case pvIsRefused && (s.isOutOfPatience() || s.isCrowdedOut()):
		return decision{stepGiveUp, s.ReasonToKeep()}
	case pvIsRefused:
		return s.retry()
	default:
		return decision{stepRecover, s.ReasonToKeep()}
	}
}

// yieldLeft gives the other node's call the time to be answered, or else to land late. The wait has
// to end, since this volume's name or its room may be what keeps that node from serving the claim.
func (s situation) yieldLeft() time.Duration {
	return cmp.Or(s.yieldingSince, s.now).Add(2 * s.lateCallWait).Sub(s.now)
}

func (s situation) retry() decision {
	if s.mayFreeSource() && s.patience().AfterAnswers().GivesUp(s.now, true) {
		return decision{step: stepFreeSource}
	}
	return decision{step: stepRetry}
}

// mayFreeSource holds if no call can be at work on a copy: each was answered, and the last not with Aborted.
func (s situation) mayFreeSource() bool { return s.holdsSource && !s.Unanswered && !s.stillWorking }

// nextDeadline is when a failure next leads to another decision.
func (s situation) nextDeadline() time.Time {
	if s.mayFreeSource() {
		return s.patience().AfterAnswers().Deadline()
	}
	return s.patience().Deadline()
}

func (s situation) isCrowdedOut() bool { return s.newerAbandoned >= records.MaxAbandoned }

func (s situation) isOutOfPatience() bool {
	return s.patience().GivesUp(s.now, s.last != volume.Unanswered)
}

func (s situation) patience() call.Patience {
	return call.Patience{Since: cmp.Or(s.UnwantedSince, s.now), Limit: s.giveUpAfter}
}

// Facts is what decides whether a volume without a PV may be deleted.
type Facts struct {
	// Intent is the record's, with the safeguards that its class has now.
	Intent translate.VolumeIntent
	records.History

	// Verified says that the caches have been proved current. Only then is the rest set.
	Verified bool
	// BoundHere: the claim is bound to a PV of this name, which is gone.
	BoundHere bool
	// ClaimIsElsewhere: the claim waits, and not for this node. Another node's sidecar may send the same name and be given the same volume.
	ClaimIsElsewhere bool
	// NamedAfterClaim: the driver makes a claim's name its volume's handle.
	NamedAfterClaim bool
	// Taken: another claim was given the same volume.
	Taken bool
	// NamedByPV: a PV has its handle.
	NamedByPV bool
	// Use says in words what uses the volume or its path, if anything does.
	Use string
}

// KeepReason is a value of wellknown.AnnRetained, and the same in words. The zero value is none.
type KeepReason struct{ Code, Text string }

// Unfit returns what is wrong with the volume that the driver has returned, or nil.
func (f Facts) Unfit() error { return f.Intent.Check(f.Volume) }

// ReasonToKeep holds the three conditions for deleting a volume that no claim asked to be
// deleted. It returns the zero value only if all are met. The gravest reason comes first.
func (f Facts) ReasonToKeep() KeepReason {
	shared := f.sharing()
	switch {
	case shared.Code != "":
		return shared
	case f.MaybeUsed || f.BoundHere:
		return KeepReason{wellknown.RetainedMaybeUsed, "another provisioner may have finished it, so it may hold data"}
	case f.Intent.Policy != corev1.PersistentVolumeReclaimDelete:
		return KeepReason{wellknown.RetainedByClass, "its class has, or had, the policy Retain"}
	}
	return KeepReason{}
}

func (f Facts) sharing() KeepReason {
	const mayShare = "it may share its storage with another volume, since "
	if sign := f.Intent.Sign(); sign != "" {
		return KeepReason{wellknown.RetainedMaybeShared, mayShare + sign}
	}
	if f.Taken {
		return KeepReason{wellknown.RetainedMaybeShared, mayShare + "the driver has given it to another claim too"}
	}
	if f.NamedAfterClaim && f.Intent.Recover != translate.RecoverDelete {
		return KeepReason{wellknown.RetainedMaybeShared, mayShare + "the driver names volumes after their claims"}
	}
	return KeepReason{}
}

// MayDiscard reports whether a volume can be deleted at once. Like upstream, it does
// not keep a first reply that is too small or lacks its source for a Retain class.
func (f Facts) MayDiscard() bool {
	if !f.Verified || f.NamedByPV || f.ClaimIsElsewhere || f.Use != "" {
		return false
	}
	keep := f.ReasonToKeep().Code
	return keep == "" || keep == wellknown.RetainedByClass && f.FirstReply && f.Unfit() != nil
}
