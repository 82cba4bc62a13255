package faults_test

import (
	"testing"

	"google.golang.org/grpc/codes"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// This file tests what a create can leave behind after its record has closed.

func TestTheNextLeaderWaitsOutALateCreateBeforeItDeletes(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{})
	sidecar := s.StartSidecar(quick("--timeout=1s", "--late-call-wait=1h")...)
	s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Times: 1, Hang: true})
	claim := s.Claim("data", s.Class("fast"))
	pv := s.WaitBound(claim)
	waitRecords(s, 0)
	sidecar.Kill()
	remove(s, claim)
	sidecar.Start()

	s.WaitMessage(pv, "could still take effect")
	expectCalls(s, testdriver.Delete, 0)
	sidecar.Kill()
	s.StartSidecar(quick()...)
	s.ExpectClean()
}

func TestACloneThatIsRefusedWithNotFoundIsNamedInItsWarning(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapClone})
	s.StartSidecar(noRetry()...)
	class := s.Class("fast")
	source := s.Claim("source", class)
	s.WaitBound(source)
	failCalls(s, testdriver.Create, codes.NotFound)
	clone := s.Claim("clone", class, harness.CloneOf(source))
	s.WaitEvent(clone, wellknown.ReasonProvisioningFailed, driverWords, volumeName(clone))
}
