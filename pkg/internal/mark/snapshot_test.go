package mark

import (
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func TestASnapshotsMarksBelongToOneContentAndOneVolumeSnapshot(t *testing.T) {
	for name, c := range map[string]struct {
		uid, boundTo types.UID
		want         Stage
	}{
		"its own":         {"content", "snapshot", Trashed},
		"a backup's copy": {"another", "snapshot", Unmarked},
		"reserved again":  {"content", "", Unmarked},
		"bound again":     {"content", "another", Unmarked},
	} {
		annotations := map[string]string{wellknown.AnnMarkedFor: "content/snapshot", wellknown.AnnDeleteAt: "2020-01-01T00:00:00Z"}
		if got := OfSnapshot(&metav1.ObjectMeta{Name: "trash-1", UID: c.uid, Annotations: annotations}, c.boundTo); got.Stage != c.want {
			t.Errorf("%s: got stage %d, want %d", name, got.Stage, c.want)
		}
	}
}
