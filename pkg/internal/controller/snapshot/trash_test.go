package snapshot

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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
