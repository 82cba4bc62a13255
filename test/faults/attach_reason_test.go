package faults_test

import (
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestADetachTellsTheDriverWhatIsKnownOfTheMounts(t *testing.T) {
	unmounted := func(s *harness.Scenario, v attachedVolume) { reportVolume(s, v, false, false) }
	onlyWanted := func(s *harness.Scenario, v attachedVolume) {
		s.UpdateStatus(v.node, func() { v.node.Status.VolumesAttached = nil })
	}
	silent := func(s *harness.Scenario, v attachedVolume) {
		s.UpdateStatus(v.node, func() { v.node.Status.Conditions[0].Status = corev1.ConditionUnknown })
	}
	for name, tc := range map[string]struct {
		before func(*harness.Scenario, attachedVolume)
		reason string
	}{
		"unmounted":                        {unmounted, "NODE_CLEANUP_SUCCEEDED"},
		"in use on a node that is silent":  {silent, "NODE_CLEANUP_TIMEOUT"},
		"unmounted before it fell silent":  {func(s *harness.Scenario, v attachedVolume) { unmounted(s, v); silent(s, v) }, "UNKNOWN"},
		"wanted by the node, not attached": {onlyWanted, "UNKNOWN"},
		"the node is deleted":              {func(s *harness.Scenario, v attachedVolume) { s.Delete(v.node) }, "UNKNOWN"},
		"a new machine has not registered the driver": {
			func(s *harness.Scenario, v attachedVolume) {
				remove(s, s.NewCSINode(v.node))
				unmounted(s, v)
			}, "UNKNOWN",
		},
		"forced": {
			func(s *harness.Scenario, v attachedVolume) { s.Annotate(v.va, wellknown.AnnForceDetach, "true") }, "NODE_CLEANUP_TIMEOUT",
		},
		"the node is out of service": {
			func(s *harness.Scenario, v attachedVolume) {
				shutDown := corev1.Taint{Key: corev1.TaintNodeOutOfService, Effect: corev1.TaintEffectNoExecute}
				s.Update(v.node, func() { v.node.Spec.Taints = []corev1.Taint{shutDown} })
			}, "NODE_OUT_OF_SERVICE",
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, publishing())
			sidecar := s.StartSidecar(quick()...)
			v := attachForPod(s)
			tc.before(s, v)
			sidecar.Restart() // so that its caches have it all
			remove(s, v.va)
			requests := testdriver.Requests[*csi.ControllerUnpublishVolumeRequest](s.Driver)
			if len(requests) != 1 || requests[0].Reason.String() != tc.reason {
				t.Errorf("got %v, want one detach with the reason %s", requests, tc.reason)
			}
		})
	}
}
