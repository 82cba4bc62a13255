package snapshot

import (
	"time"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file is pure.

// step is what a content needs next.
type step int

const (
	stepNone step = iota
	// stepCreate marks the content, and makes its first call.
	stepCreate
	// stepReplay repeats a request that may have made a snapshot, to learn its handle.
	stepReplay
	// stepUnmark removes the marks that have done their job.
	stepUnmark
	// stepAwaitLateCall keeps the label of a snapshot that is ready, until no unanswered call can land.
	stepAwaitLateCall
	// stepPoll repeats the request until the snapshot is ready, and stepLookUp asks for a snapshot by its handle.
	stepPoll
	stepLookUp
	// stepDelete deletes the snapshot, and then lets the content go. stepRelease does only the last.
	stepDelete
	stepRelease
	// stepCheckImport takes a copied being-deleted off an import, or notes that it has none, so that a later one can be trusted.
	stepCheckImport
	// stepVerifyImport looks up an import that was deleted before it was bound, and has no status.
	stepVerifyImport
	// stepKeepImport lets a bound import go whose lookup never succeeded, and stepKeepMember one that the driver places in a group.
	stepKeepImport
	stepKeepMember
	// stepExplainHeld is for a content that was deleted while its VolumeSnapshot was not.
	stepExplainHeld
	// stepHideGroup takes a group out of an import's status, because this cluster does not have it.
	stepHideGroup
	// stepClearError takes the error off a retained content for which no snapshot is wanted any more.
	stepClearError
	// stepAwaitDeadline is for a copy in the trash.
	stepAwaitDeadline
)

// decide takes a content that is nil if it is gone. The node is empty except under --node-deployment.
// Late says that a create which got no answer may still land.
func decide(c *content, node string, late bool) step {
	switch {
	case c == nil, !isOnNode(c, node):
		return stepNone
	case c.isInDoubt():
		return stepReplay
	case c.isDue():
		return decideDeletion(c)
	case c.DeletionTimestamp == nil && c.trash().Stage != mark.Unmarked && !c.isDynamic():
		return decideTrash(c)
	default:
		return decideLive(c, late)
	}
}

// decideTrash asks the driver nothing. A snapshot that was not ready is looked up when it is restored.
func decideTrash(c *content) step {
	if stage := c.trash().Stage; stage == mark.Trashed || stage == mark.Expired && c.deletes {
		return stepAwaitDeadline
	}
	return stepNone
}

func decideLive(c *content, late bool) step {
	switch {
	case needsCheck(c):
		return stepCheckImport
	case hasSpentMarks(c, late):
		return stepUnmark
	case c.hasMarks() && c.stored.ready:
		return stepAwaitLateCall
	case c.isUnwanted() && c.failure != "":
		return stepClearError
	case c.isUnwanted():
		return stepNone
	case c.DeletionTimestamp != nil && (c.stored.ready || c.target().handle == ""):
		return heldOrNone(c)
	default:
		return decideReadiness(c)
	}
}

func isOnNode(c *content, node string) bool {
	return node == "" || c.Labels[wellknown.LabelSnapshotNode] == node
}

// needsCheck leaves being-deleted on a retained import that another program has served. It may be true, and would never come back.
func needsCheck(c *content) bool {
	mayBeAbandoned := c.has(c.names.beingDeleted) && c.isBound() && !c.deletes && c.stored.handle != ""
	isChecked := c.hasOwn(wellknown.AnnImportChecked) || c.Annotations[wellknown.AnnImportChecked] == c.copyMark()
	return !c.isDynamic() && c.DeletionTimestamp == nil && !isChecked && !mayBeAbandoned
}

func hasSpentMarks(c *content, late bool) bool {
	needsLabel := late && c.isMarked() && c.stored.handle != ""
	return c.has(c.names.beingCreated) || c.hasMarks() && !needsLabel || c.stored.ready && c.has(wellknown.AnnSnapshotRequest)
}

// decideDeletion trusts only a handle that is in the status. One that the driver never confirmed may be a slip of its writer's.
func decideDeletion(c *content) step {
	switch {
	case !c.hasFinalizer():
		return stepNone
	case !c.deletes, c.target().handle == "", c.isDynamic() && c.stored.group != "":
		return stepRelease
	case c.stored.handle == "" && c.isBound():
		return stepKeepImport
	case c.stored.handle == "":
		return stepVerifyImport
	case c.stored.group != "":
		return stepKeepMember
	default:
		return stepDelete
	}
}

func heldOrNone(c *content) step {
	if c.hasFinalizer() {
		return stepExplainHeld
	}
	return stepNone
}

func decideReadiness(c *content) step {
	switch {
	case c.stored.ready, c.hasOwn(wellknown.AnnSnapshotExpired):
		return stepNone
	case !c.isDynamic(), c.stored.handle != "" && c.stored.group != "":
		return stepLookUp
	case c.isMember():
		return stepNone // snapshot-controller writes its first status
	case c.stored.handle != "":
		return stepPoll
	default:
		return stepCreate
	}
}

// showsGroup is for a ready import. While its status names a group, snapshot-controller waits for that group's content.
func showsGroup(c *content) bool {
	return c != nil && !c.isDynamic() && c.DeletionTimestamp == nil && c.stored.group != "" && c.statusHasGroup
}

// maxPollGap is the longest time between two polls for readiness.
const maxPollGap = 30 * time.Second

// pollGap grows with the time that a snapshot has taken so far.
func pollGap(age, first time.Duration) time.Duration { return min(max(age/2, first), maxPollGap) }

// The rest says what another content with the same handle means for a deletion.

// owner is the state of a content's VolumeSnapshot.
type owner int

const (
	// ownerUnknown: it was not read, or may not be.
	ownerUnknown owner = iota
	ownerLive
	// ownerRestoring: it is terminating, and a claim is still being restored from it.
	ownerRestoring
	ownerTerminating
	ownerAbsent
)

// verdict is what another content means for a deletion.
type verdict int

const (
	// noObstacle: it goes too.
	noObstacle verdict = iota
	// leftBehind: nothing uses it, and it stays. Backup tools leave such contents, and expect the deletion. It gets a Warning.
	leftBehind
	// deletesLater: it deletes the snapshot in its turn.
	deletesLater
	// retains: it has the policy Retain, so the snapshot must stay for as long as it is in use.
	retains
	// needs: it is in use or about to be, and could not delete the snapshot in its turn.
	needs
)

// canDelete says that its own deletion would delete its snapshot.
func (c *content) canDelete() bool {
	return c.deletes && c.hasFinalizer() && c.stored.handle != "" && c.stored.group == ""
}

// isAbandoned says that its VolumeSnapshot has been deleted. An import may have being-deleted from the content that it is a copy of.
func (c *content) isAbandoned(its owner) bool {
	switch {
	case !c.isDue() && !c.has(c.names.beingDeleted):
		return false
	case c.isDynamic():
		return true
	case !c.isBound():
		return c.isDue()
	case its == ownerUnknown:
		return c.isDue() || c.hasOwn(wellknown.AnnImportChecked)
	default:
		return its != ownerLive
	}
}

func (c *content) isUnused(its owner) bool { return c.isAbandoned(its) && its != ownerRestoring }

// judge counts an unbound import as used: its VolumeSnapshot may be the next object that is made.
func judge(other *content, its owner) verdict {
	switch unused := other.isUnused(its); {
	case other.isSetAside():
		return deletesLater
	case unused && other.isDue():
		return noObstacle
	case other.canDelete():
		return deletesLater
	case unused:
		return leftBehind
	case !other.deletes:
		return retains
	default:
		return needs
	}
}

// judgeMember is judge for a content that names a member of a group. It inherits nothing, since a group is deleted whole.
func judgeMember(group, other *content, its owner) verdict {
	switch alone := judge(other, its); {
	case other.isSetAside():
		return retains
	case alone == noObstacle, alone == retains:
		return alone
	case keepsGroup(group, other, its):
		return retains
	case other.deletes && goesWith(group, other, its):
		return noObstacle
	case other.isUnused(its):
		return leftBehind
	default:
		return needs
	}
}

// goesWith says that snapshot-controller deletes a member's VolumeSnapshot with the group's, and holds its content until
// the group is gone. To wait for that would never end. It also adopts the imports in the group's namespace, but only while
// the VolumeGroupSnapshot exists. So an import that is younger than its group must show it, by the next resync's being-deleted.
func goesWith(group, other *content, its owner) bool {
	switch {
	case its == ownerRestoring:
		return false
	case other.isDynamic(), its == ownerTerminating:
		return true
	}
	isBeside := group.isBound() && other.isBound() && other.snapshot.Namespace == group.snapshot.Namespace
	mayBeAdopted := its == ownerUnknown && isBeside && other.stored.group == group.target().handle && other.hiddenGroup() == ""
	return mayBeAdopted && (!group.isDynamic() || other.isAbandoned(its))
}

// keepsGroup says that someone chose Retain for a member of a group that was taken here. The group's deletion does not undo that.
func keepsGroup(group, other *content, its owner) bool {
	return group.isDynamic() && !other.deletes && its != ownerAbsent && goesWith(group, other, its)
}

// standing is what the deletion of another content with the same handle goes by.
type standing struct {
	exists, deletes, canDelete, held, bound, terminating, beingDeleted, checked, setAside bool
}

func standingOf(c *content) standing {
	if c == nil {
		return standing{}
	}
	return standing{
		exists: true, deletes: c.deletes, canDelete: c.canDelete(), held: c.hasFinalizer(), bound: c.isBound(),
		terminating: c.DeletionTimestamp != nil, beingDeleted: c.has(c.names.beingDeleted), checked: c.hasOwn(wellknown.AnnImportChecked),
		setAside: c.isSetAside(),
	}
}
