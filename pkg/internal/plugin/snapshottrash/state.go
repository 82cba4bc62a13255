package snapshottrash

import (
	"fmt"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// State is why a content is listed in the trash. It is empty for one that is not.
type State string

// The states.
const (
	// Due is deleted, and waits for the sidecar to give it its deadline.
	Due     State = "due"
	Trashed State = "trashed"
	// Deleting is past its deadline, and the driver has not deleted it yet.
	Deleting State = "deleting"
	// Restoring is the new content of a restore that is not finished.
	Restoring State = "restoring"
)

func stateOf(c *Content) State {
	switch {
	case isTrashed(c):
		return Trashed
	case isUnfinished(c):
		return Restoring
	case marksOf(c).Stage == mark.Expired && deletes(c):
		return Deleting
	case mayBeDeleted(c) && hasPeriod(c) && statusOf(c).SnapshotHandle != nil:
		return Due
	}
	return ""
}

// isTrashed is false for a retained content that is itself being deleted, since its deadline will never come.
func isTrashed(c *Content) bool {
	return marksOf(c).Stage == mark.Trashed && (c.DeletionTimestamp == nil || deletes(c))
}

// mayBeDeleted says that the driver may have been asked to delete its snapshot. A period or a deadline
// does not rule that out: upstream's sidecar heeds neither, and the content does not show which one runs.
func mayBeDeleted(c *Content) bool { return c.DeletionTimestamp != nil && deletes(c) }

// hasPeriod counts a mistyped one. A group's member has none.
func hasPeriod(c *Content) bool {
	period, err := translate.SnapshotPeriod(&c.ObjectMeta, nil)
	isMember := statusOf(c).VolumeGroupSnapshotHandle != nil || c.Annotations[wellknown.AnnSnapshotGroupHandle] != ""
	return !isMember && (period > 0 || err != nil)
}

// isOnItsWayOut says that a content is to be replaced. A plain retained one stays, since a backup tool may go by it.
func isOnItsWayOut(c *Content) bool {
	return marksOf(c).Stage != mark.Unmarked || c.DeletionTimestamp != nil || deletes(c)
}

// checkHasDeadline fails for a listed content that has no deadline to change.
func checkHasDeadline(c *Content) error {
	because, lacks := map[State]string{
		Due: "the sidecar has not put it in the trash yet", Deleting: "its deletion has begun", Restoring: "its restore is not finished",
	}[stateOf(c)]
	if !lacks {
		return nil
	}
	return fmt.Errorf("volumesnapshotcontent/%s has no deadline to change, because %s; "+
		"to get the snapshot back: kubectl outrigger restore volumesnapshotcontent/%[1]s", c.Name, because)
}
