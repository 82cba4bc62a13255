package translate

import (
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func TestASnapshotsPeriodIsItsOwnOrItsClassesOrTheNotedOne(t *testing.T) {
	type keys = map[string]string
	period := func(value string) keys { return keys{wellknown.ClassDeleteAfter: value} }
	noted := func(value string) keys { return keys{wellknown.LabelClassDeleteAfter: value} }
	for name, c := range map[string]struct {
		own, labels, annotations, parameters keys
		want                                 time.Duration
		mistyped                             bool
	}{
		"none":                   {},
		"a parameter":            {parameters: period("2h"), want: 2 * time.Hour},
		"an annotation beats it": {annotations: period("1h"), parameters: period("2h"), want: time.Hour},
		"its own beats a typo":   {own: period("1h"), annotations: period("soon"), want: time.Hour},
		"the key is gone":        {labels: noted("1h0m0s"), want: time.Hour},
		"turned off":             {labels: noted("1h0m0s"), annotations: period("0")},
		"a mistyped value":       {annotations: period("7 days"), mistyped: true},
		"a mistyped key":         {annotations: keys{wellknown.Prefix + "delete-afer": "7d"}, mistyped: true},
		"mistyped, and now gone": {labels: noted("mistyped"), mistyped: true},
		"a StorageClass's key":   {annotations: keys{wellknown.ClassTrashLimit: "1Gi"}},
	} {
		class := &snapshotv1.VolumeSnapshotClass{ObjectMeta: metav1.ObjectMeta{Annotations: c.annotations}, Parameters: c.parameters}
		got, err := SnapshotPeriod(&metav1.ObjectMeta{Annotations: c.own, Labels: c.labels}, class)
		if got != c.want || (err != nil) != c.mistyped {
			t.Errorf("%s: got %v and the error %v", name, got, err)
		}
	}
}
