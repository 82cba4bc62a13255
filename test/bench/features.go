package main

import (
	"context"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// The scenario full-footprint is all-footprint with what upstream's four sidecars lack: the audit and volume health, which
// make a pass every few seconds, a mutable key that each volume has, and place-with-source.

const (
	featureCapabilities = testdriver.CapModify | testdriver.CapList | testdriver.CapGetVolume | testdriver.CapListSnapshots |
		testdriver.CapVolumeCondition
	auditFlag = "--audit-interval=5s"
	// team is the label of every seeded claim.
	team = "databases"
	// relabels is how many edits of a label are timed.
	relabels = 10
)

func (s scenario) usesFeatures() bool {
	return s.capabilities&featureCapabilities == featureCapabilities
}

func (b *bench) largeClusterWithFeatures() {
	b.s.Update(b.class, func() {
		harness.WithSource(b.class)
		b.class.Annotations[wellknown.ClassMutablePrefix+"team"] = "${pvc.labels['team']:-nobody}"
	})
	b.largeClusterInUse()
	for i := range b.seeded {
		node := b.s.NewNode(fmt.Sprint("node-", i%b.nodes), "")
		published := map[string]testdriver.Publication{harness.NodeID(node): {}}
		b.s.Driver.AddVolume(testdriver.Volume{ID: handle(i), Bytes: 1 << 30, Published: published})
		b.s.Driver.AddSnapshot(testdriver.Snapshot{ID: "of-" + handle(i), SourceVolume: handle(i), Bytes: 1 << 30})
	}
}

// timeRelabels measures from an edit of a claim's label until the driver has the value. It ends with the label as it was.
func (t *trial) timeRelabels() {
	claims := t.s.Client.CoreV1().PersistentVolumeClaims(t.s.Namespace)
	relabel := func(ctx context.Context, value string) float64 {
		start := time.Now()
		patch := fmt.Appendf(nil, `{"metadata":{"labels":{"team":%q}}}`, value)
		_, err := claims.Patch(ctx, "seeded-"+serial(0), types.MergePatchType, patch, metav1.PatchOptions{})
		t.s.Must(err)
		for volume, _ := t.s.Driver.Volume(handle(0)); volume.MutableParameters["team"] != value; volume, _ = t.s.Driver.Volume(handle(0)) {
			t.wait(time.Millisecond)
		}
		return time.Since(start).Seconds() * 1000
	}
	var samples []float64
	for i := range relabels {
		samples = append(samples, relabel(t.ctx, []string{"other", team}[i%2]))
	}
	t.record("from a label to the driver, slowest of ten (ms)", quantile(samples, 1))
}
