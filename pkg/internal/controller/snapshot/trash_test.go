package snapshot

import (
	"context"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func TestASnapshotInTheTrashOrKeptFromItGoesWithNoOtherContentOrGroup(t *testing.T) {
	for name, deadline := range map[string]string{"trashed": "2020-01-01T00:00:00Z", "kept": ""} {
		copied := &content{
			ObjectMeta: metav1.ObjectMeta{UID: "copy", Annotations: map[string]string{
				wellknown.AnnMarkedFor: "copy/snapshot", wellknown.AnnSnapshotBeingDeleted: "yes",
			}},
			names: singleNames(), snapshot: corev1.ObjectReference{UID: "snapshot"}, stored: snapshot{handle: "member"},
		}
		if deadline != "" {
			copied.Annotations[wellknown.AnnDeleteAt] = deadline
		}
		if got := judge(copied, ownerAbsent); got != deletesLater {
			t.Errorf("%s: another content gets the verdict %d", name, got)
		}
		if got := judgeMember(&content{names: groupNames()}, copied, ownerAbsent); got != retains {
			t.Errorf("%s: a group gets the verdict %d", name, got)
		}
	}
}

// editedMeanwhile changes its content while a deletion waits for the cache.
type editedMeanwhile struct {
	*oneContent
	edit func(*content)
}

func (s editedMeanwhile) WaitCurrent(context.Context, time.Time) error {
	s.edit(s.content)
	return nil
}

func TestAPeriodThatComesWhileADeletionWaitsKeepsTheSnapshot(t *testing.T) {
	for _, period := range []string{"7d", "mistyped"} {
		tell(t, func(s *story) {
			s.try(nil)
			s.edit(unwanted, terminating)
			s.leader.kind.stores[0] = editedMeanwhile{s.api, func(c *content) { c.Annotations[wellknown.AnnDeleteAfter] = period }}
			s.try(nil)
			if !s.driver.exists || s.isGone() {
				s.t.Errorf("%s: the snapshot exists: %t, the content is gone: %t", period, s.driver.exists, s.isGone())
			}
		})
	}
}

// withCopy also has the content's copy.
type withCopy struct {
	*oneContent
	copied *oneContent
}

func (s withCopy) of(name string) *oneContent {
	if name == s.copied.content.Name {
		return s.copied
	}
	return s.oneContent
}

func (s withCopy) Live(ctx context.Context, name string) (*content, error) {
	return s.of(name).Live(ctx, name)
}

func (s withCopy) PatchMetadata(ctx context.Context, c *content, patch metadataPatch) error {
	return s.of(c.Name).PatchMetadata(ctx, c, patch)
}

func (s withCopy) PatchStatus(ctx context.Context, c *content, known *snapshot, failure *statusError) error {
	return s.of(c.Name).PatchStatus(ctx, c, known, failure)
}

func TestAnUnfinishedCopyIsKeptWhenItsOriginalIsSetToRetain(t *testing.T) {
	tell(t, func(s *story) {
		copied := newContent(edits{imported, retained, unwanted})
		copied.Name, copied.UID = mark.TrashName("uid"), "copy"
		copied.Annotations[wellknown.AnnMarkedFor] = copied.Name
		s.leader.kind.stores[0] = withCopy{s.api, &oneContent{content: copied}}
		s.edit(ready, unwanted, terminating, retained, func(c *content) {
			c.Annotations[wellknown.AnnMarkedFor], c.Annotations[wellknown.AnnDeleteAt] = "uid/snapshot", "2020-01-01T00:00:00Z"
		})
		s.try(nil)
		if !s.isGone() || copied.trash().Stage != mark.Kept || !copied.stored.ready {
			s.t.Errorf("the original is gone: %t, and the copy has %v and %+v", s.isGone(), copied.Annotations, copied.stored)
		}
	})
}
