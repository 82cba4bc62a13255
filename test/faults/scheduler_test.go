package faults_test

import (
	"regexp"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// expectFullNodeBackoff waits for the event that gives what is left of two minutes since the last call.
func expectFullNodeBackoff(s *harness.Scenario, claim *corev1.PersistentVolumeClaim) {
	s.T.Helper()
	event := s.WaitEvent(claim, wellknown.ReasonProvisioning, "again chosen a node that had no room")
	if !regexp.MustCompile(`Next try in (2m|1m\d+s)`).MatchString(event.Message) {
		s.T.Errorf("the wait is not about two minutes: %s", event.Message)
	}
}

func TestTheSchedulerChoosingAFullNodeAgainDoesNotEndTheBackoff(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapTopology})
	s.Node("full", "a", harness.Schedulable)
	s.Driver.SetFull("a")
	s.StartSidecar(noRetry("--strict-topology")...)
	claim := s.Claim("data", s.Class("late", harness.LateBinding))
	s.PendingPod("app", claim)
	s.StartScheduler()

	expectFullNodeBackoff(s, claim)
	holdCalls(s, testdriver.Create, 2)
}
