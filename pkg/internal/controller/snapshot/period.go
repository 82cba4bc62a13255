package snapshot

import (
	"cmp"
	"context"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file finds a content's delete-after period. Groups have none, since CSI deletes a group only whole.

// periodOf is 0 for a snapshot that is deleted at once. A mistyped period is an error, which keeps it.
func (k *kind) periodOf(ctx context.Context, c *content) (time.Duration, error) {
	var its *class
	if len(validation.IsDNS1123Subdomain(c.class)) == 0 {
		found, err := k.getClass(ctx, c.class)
		if err == nil {
			its = found
		} else if !apierrors.IsNotFound(err) && !apierrors.IsForbidden(err) {
			return 0, fmt.Errorf("cannot read VolumeSnapshotClass %s: %w", c.class, err)
		}
	}
	return periodWith(c, its)
}

// periodWith takes a class that is nil if it is gone.
func periodWith(c *content, its *class) (time.Duration, error) {
	period, err := translate.SnapshotPeriod(&c.ObjectMeta, its)
	if err != nil {
		return 0, queue.Retryf("snapshot %s is kept, because its period is not clear: %w", c.target().handle, err).
			WithHint("Correct that, or give this snapshot a period of its own with `kubectl annotate --overwrite volumesnapshotcontent " +
				c.Name + " " + wellknown.AnnDeleteAfter + "=7d`")
	}
	return period, nil
}

// skipsTrash says that no period counts for a content.
func (ch *checker) skipsTrash(c *content) bool {
	return c.names.isGroup || c.trash().Stage == mark.Expired || ch.groupOf(c) != nil
}

// isOwedTime makes no request, so the cache of classes must be current.
func (ch *checker) isOwedTime(c *content) bool {
	if ch.skipsTrash(c) {
		return false
	}
	period, err := periodWith(c, ch.kind.classes.Get(c.class))
	return c.trash().Stage == mark.Trashed || period > 0 || err != nil
}

// isBoundForTrash says that a content is due, and has its time in the trash before it.
func (k *kind) isBoundForTrash(ctx context.Context, c *content) bool {
	if c.names.isGroup || !c.isDue() || !c.canDelete() || c.trash().Stage == mark.Expired {
		return false
	}
	period, err := k.periodOf(ctx, c)
	return period > 0 || err != nil
}

// periodToNote returns the label that a content lacks, or "". It waits for the finalizer, whose patch would make its own conflict.
func (t *trash) periodToNote(c *content) string {
	if c == nil || c.names.isGroup || !c.deletes || !c.hasFinalizer() || !isOnNode(c, t.progress.node) {
		return ""
	}
	if label := translate.SnapshotPeriodLabel(t.kind.classes.Get(c.class)); label != c.Labels[wellknown.LabelClassDeleteAfter] {
		return label
	}
	return ""
}

// notePeriod writes the class's period on the content, since the class may be deleted first.
func (t *trash) notePeriod(ctx context.Context, c *content) error {
	label := t.periodToNote(c)
	if label == "" {
		return nil
	}
	if _, _, err := translate.ClassSnapshotPeriod(t.kind.classes.Get(c.class)); err != nil {
		message := report.Sentence(err) + " Correct the class. Until then this snapshot cannot be deleted."
		t.events.Warning(c.objects()[0], wellknown.ReasonSnapshotTrashFailed, message)
	}
	return t.kind.store().PatchMetadata(ctx, c, metadataPatch{Labels: map[string]*string{wellknown.LabelClassDeleteAfter: &label}})
}

// classChanged wakes the contents of a class whose period has changed.
func (s *snapshotter) classChanged(old, now *class) {
	if translate.SnapshotPeriodLabel(old) == translate.SnapshotPeriodLabel(now) {
		return
	}
	for c := range s.kind.store().All() {
		if c.class == cmp.Or(now, old).Name && s.inputsOf(c).hasWork {
			s.work.Wake(c.Name)
		}
	}
}
