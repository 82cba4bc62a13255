package provision

import (
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/orphan"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/volume"
)

// This file decides all that happens to a record while its claim waits for it. It is pure.

// situation is all that a decision goes by.
type situation struct {
	orphan.Facts
	last volume.ReplyKind

	// requestChanged: the claim would get another request now.
	requestChanged bool
	// onlyTagsChanged: it would differ only in the values of mutable keys, which the resizer corrects once the claim is bound.
	onlyTagsChanged bool
	// stillWorking: the last reply was Aborted, and that is still taken at its word.
	stillWorking bool
	// nodeGone: its selected node no longer exists. nodeUnfit: that node could not have a new volume.
	nodeGone, nodeUnfit bool
	// onRequestedNode: the request is the one for its selected node.
	onRequestedNode bool
	// awaitsNode: the scheduler is about to select one.
	awaitsNode bool
	// reachesVolume: a pod on its node could use the volume.
	reachesVolume bool
	// leftBehind counts the volumes of its earlier names that are still kept.
	leftBehind int
	// nameIsSpoilt: an earlier call has left something under its name that the driver neither returns nor replaces.
	nameIsSpoilt bool
	// canRename is false without a journal, which alone can remember that a name is used up.
	canRename bool
}

// step is what is done with the record.
type step int

const (
	// stepCall sends the frozen request, and stepVerify proves the facts. Another decision follows each.
	stepCall step = iota + 1
	stepVerify
	// stepBind makes the claim's PV.
	stepBind
	// stepKeep leaves the record as it is.
	stepKeep
	// stepDrop closes the record, since there is no volume.
	stepDrop
	// stepAbandon moves the claim on to a new name, and leaves the record to package orphan.
	stepAbandon
	// stepGiveUp closes the record with a Warning, so that its name can be sent with another request.
	stepGiveUp
	// stepDiscard deletes the volume, and closes the record.
	stepDiscard
	// stepAskAgain forgets a useless volume that cannot be deleted. A driver that has been mended may answer otherwise.
	stepAskAgain
)

// sequel is what becomes of the claim after a step that has not got it a volume.
type sequel int

const (
	// thenRetry shows the last error.
	thenRetry sequel = iota + 1
	// thenStartAnew opens another record at once.
	thenStartAnew
	// thenAwaitNode waits until the scheduler has chosen.
	thenAwaitNode
	// thenLeaveFullNode and thenLeaveGoneNode hand the claim back to the scheduler. thenReconsiderNode may first wait for the node.
	thenLeaveFullNode
	thenLeaveGoneNode
	thenReconsiderNode
	// thenSayDeleted and thenSayKept tell what is wrong with the volume. The same request again is worth a backoff.
	thenSayDeleted
	thenSayKept
)

type decision struct {
	step step
	then sequel
}

func decide(s situation) decision {
	switch {
	case !s.MayExist && (s.last.IsRefusal() || s.requestChanged || s.nodeGone):
		return s.drop()
	case s.Volume == nil:
		return s.findVolume()
	default:
		return s.useVolume()
	}
}

// drop is for a name under which nothing was made.
func (s situation) drop() decision {
	switch {
	case s.nodeHasNoRoom():
		return decision{stepDrop, thenLeaveFullNode}
	case s.last == volume.NoError || s.requestChanged:
		return decision{stepDrop, thenStartAnew}
	default:
		return decision{stepDrop, thenRetry}
	}
}

// findVolume is for a volume that the driver has not returned yet.
func (s situation) findVolume() decision {
	switch {
	case s.nodeGone:
		return decision{stepKeep, thenLeaveGoneNode}
	case s.last == volume.NoError:
		return decision{step: stepCall}
	case s.isWorthAnotherRequest(), s.nameIsSpoilt && s.canRename:
		return s.moveOn()
	case s.nodeHasNoRoom():
		return decision{stepKeep, thenLeaveFullNode}
	default:
		return s.retry()
	}
}

// useVolume is for a volume that exists.
func (s situation) useVolume() decision {
	switch {
	case s.last == volume.PVRefused && s.requestChanged:
		return s.moveOn()
	case s.last == volume.PVRefused:
		return s.retry()
	case s.isSound() && s.reachesVolume:
		return decision{step: stepBind}
	case s.isSound() && s.nodeGone:
		return decision{stepKeep, thenLeaveGoneNode}
	case s.isSound() && s.awaitsNode:
		return decision{stepKeep, thenAwaitNode}
	case s.canRename && (s.isSound() || s.requestChanged):
		return s.moveOn()
	default:
		return s.makeWay()
	}
}

// makeWay is for a useless volume that stands in its claim's way: the same request would
// fail again in the same way, or the claim cannot have another name.
func (s situation) makeWay() decision {
	isUnfit := s.Unfit() != nil
	hasNamesLeft := s.canRename && s.leftBehind < records.MaxAbandoned
	switch {
	case !s.Verified:
		return decision{step: stepVerify}
	case s.MayDiscard() && isUnfit:
		return decision{stepDiscard, thenSayDeleted}
	case s.MayDiscard():
		return decision{stepDiscard, thenStartAnew}
	case hasNamesLeft && isUnfit:
		return decision{stepAbandon, thenSayKept}
	case s.isSound():
		// As with upstream, the pod then follows its volume.
		return decision{step: stepBind}
	case hasNamesLeft || s.requestChanged:
		return s.moveOn()
	default:
		return decision{stepAskAgain, thenSayKept}
	}
}

// moveOn makes way for another request. Without a journal it is sent under the same name, as upstream does.
func (s situation) moveOn() decision {
	if s.canRename {
		return decision{stepAbandon, thenStartAnew}
	}
	return decision{stepGiveUp, thenStartAnew}
}

func (s situation) retry() decision {
	if s.nodeUnfit {
		return decision{stepKeep, thenReconsiderNode}
	}
	return decision{stepKeep, thenRetry}
}

// isWorthAnotherRequest lets a tag end a request only after an error, which that tag may have caused.
func (s situation) isWorthAnotherRequest() bool {
	wasTurnedDown := s.last.IsRefusal() || s.last == volume.Failed && !s.stillWorking
	return s.requestChanged && (wasTurnedDown || !s.onlyTagsChanged)
}

func (s situation) isSound() bool { return s.Unfit() == nil && !s.Discarding }

func (s situation) nodeHasNoRoom() bool { return s.last == volume.NoRoom && s.onRequestedNode }
