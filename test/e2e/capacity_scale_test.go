package e2e_test

import (
	"fmt"
	"slices"
	"testing"

	"golang.org/x/sync/errgroup"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

// capacityNodes creates nodes that are each a segment.
func capacityNodes(s *harness.Scenario, prefix string, n int) {
	s.T.Helper()
	var group errgroup.Group
	group.SetLimit(16)
	for i := range n {
		name := fmt.Sprint(prefix, i)
		node := s.NewNode(name, name)
		group.Go(func() error {
			if _, err := s.Client.CoreV1().Nodes().Create(s.Ctx, node, metav1.CreateOptions{}); err != nil {
				return err
			}
			_, err := s.Client.StorageV1().CSINodes().Create(s.Ctx, s.NewCSINode(node), metav1.CreateOptions{})
			return err
		})
	}
	s.Must(group.Wait())
}

func TestCapacityOfANewNodeOvertakes2000Segments(t *testing.T) {
	t.Parallel()
	// So many nodes would slow every other scenario's sidecar.
	own, err := harness.Start(t.Context(), harness.Options{NoControllers: true})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(own.Stop)
	setup := capacitySetup()
	setup.NoSweep = true
	s := own.Scenario(t, setup)
	s.Class("fast", harness.LateBinding)

	// Half are there for the first pass and half join in a burst, while polls keep coming.
	const segments = 2000
	capacityNodes(s, "early", segments/2)
	sidecar := capacityStart(s, "--kube-api-capacity-qps=1", "--capacity-poll-interval=250ms")
	capacityNodes(s, "burst", segments/2)
	sidecar.WaitMetric("csistoragecapacities_desired_goal", segments)

	// Writes are the clock here: there is one a second, and the queue holds half an hour of them.
	s.Node("new", "new")
	sidecar.WaitMetric("csistoragecapacities_desired_goal", segments+1)
	before := len(capacityObjects(s))
	var objects []storagev1.CSIStorageCapacity
	s.Until("the new node's capacity", func() bool {
		objects = capacityObjects(s)
		return slices.ContainsFunc(objects, func(o storagev1.CSIStorageCapacity) bool { return o.NodeTopology.MatchLabels[s.ZoneKey] == "new" })
	})
	if writes := len(objects) - before; writes > 8 {
		t.Errorf("the new node waited for %d writes", writes)
	}
	// A segment that joined is queued as new and for the poll, any other once, and one key serves the newest.
	if depth, _ := sidecar.Metric("workqueue_depth", `name="csistoragecapacity"`); depth < segments/2 || depth > segments*3/2+3 {
		t.Errorf("the queue holds %v keys", depth)
	}
}
