package faults_test

import (
	"net/http"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// comeBackWith restarts the driver with other capabilities.
func comeBackWith(s *harness.Scenario, capabilities testdriver.Capability) {
	s.T.Helper()
	s.Socket.Stop()
	s.Driver.SetCapabilities(capabilities)
	s.Must(s.Socket.Start())
}

// waitReadyTimes waits until the sidecar has started its roles n times.
func waitReadyTimes(s *harness.Scenario, sidecar *harness.Sidecar, n int) {
	s.T.Helper()
	s.Until("the roles to start again", func() bool { return len(sidecar.LogLines(`"Ready"`)) == n })
}

func waitUnreadyBecause(s *harness.Scenario, sidecar *harness.Sidecar, words string) {
	s.T.Helper()
	s.Until("/readyz to name "+words, func() bool {
		status, body := sidecar.Get("/readyz")
		return status == http.StatusInternalServerError && strings.Contains(body, words)
	})
}

func TestADriverThatComesBackWithoutPublishHasItsAttachmentsMarkedAndReleased(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{
		"alone":   noRetry(),
		"elected": noRetry("--leader-election"),
		// The process must take back its own Leases, which nobody else can have for an hour.
		"keeping its Leases": noRetry("--leader-election", "--leader-election-lease-duration=1h",
			"--feature-gates=ReleaseLeaderElectionOnExit=false"),
	} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, publishing())
			sidecar := s.StartSidecar(flags...)
			old, class := attachVolume(s), s.Class("fast")
			refusal := failCalls(s, testdriver.Publish, codes.Internal)
			failing := s.Attachment(s.WaitBound(s.Claim("failing", class)), old.node)
			s.WaitFor(failing, "to be refused", func() bool { return failing.Status.AttachError != nil })

			comeBackWith(s, 0)
			s.WaitAttached(failing)
			refusal.Remove()
			s.WaitAttached(s.Attachment(s.WaitBound(s.Claim("new", class)), old.node))
			sidecar.WaitStatus("/readyz", http.StatusOK)
			expectCalls(s, testdriver.Publish, 2)

			// Both have the finalizer, and so have their PVs.
			remove(s, old.va, failing)
			expectCalls(s, testdriver.Unpublish, 0)
			setPolicy(s, old.pv, corev1.PersistentVolumeReclaimRetain)
			remove(s, old.claim, old.pv)
		})
	}
}

func TestADriverThatComesBackWithPublishIsCalledAndMeasured(t *testing.T) {
	const attacherMetric = "outrigger_attacher_journal_usable"
	s := cluster.Scenario(t, harness.Setup{})
	sidecar := s.StartSidecar(noRetry()...)
	class, node := s.Class("fast"), s.Node("n1", "")
	pv := s.WaitBound(s.Claim("data", class))

	comeBackWith(s, testdriver.CapPublish)
	sidecar.WaitMetric(attacherMetric, 1)
	s.WaitAttached(s.Attachment(pv, node))
	expectCalls(s, testdriver.Publish, 1)
	sidecar.WaitMetric("csi_sidecar_operations_seconds_count", 1, "CreateVolume")
	deleteEverything(s)
	expectCalls(s, testdriver.Unpublish, 1)

	comeBackWith(s, 0)
	waitReadyTimes(s, sidecar, 3)
	sidecar.WaitStatus("/metrics", http.StatusOK)
	if _, found := sidecar.Metric(attacherMetric); found {
		t.Errorf("%s outlived the capability", attacherMetric)
	}
	if code := sidecar.Terminate(); code != 0 {
		t.Errorf("exit code %d", code)
	}
}

func TestADriverThatComesBackTheSameRestartsNoRole(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	sidecar := s.StartSidecar(quick()...)
	comeBackWith(s, testdriver.CapPublish)
	sidecar.WaitLog("The driver is back")
	s.Lifecycle(s.Class("fast"), s.Node("n1", ""))
	if stopped := sidecar.LogLines("Role stopped"); len(stopped) > 0 {
		t.Errorf("a role was stopped: %s", stopped)
	}
}

func TestAVolumeInDoubtOutlivesAChangeOfCapabilities(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{})
	sidecar := s.StartSidecar(harness.FastElection(quick("--timeout=1s")...)...)
	claim := s.NewClaim("data", s.Class("fast"))
	lost := claimInDoubt(s, claim)
	s.Socket.Stop()
	remove(s, claim)
	lost.Remove()
	comeBackWith(s, testdriver.CapClone)
	waitReadyTimes(s, sidecar, 2)
	expectSettled(s)
}

func TestAClaimThatLackedACapabilityIsServedOnceTheDriverHasIt(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{})
	s.StartSidecar(noRetry()...)
	class := s.Class("fast")
	source := s.Claim("source", class)
	s.WaitBound(source)
	clone := s.Claim("clone", class, harness.CloneOf(source))
	s.WaitEvent(clone, wellknown.ReasonProvisioningFailed, "CLONE_VOLUME")
	comeBackWith(s, testdriver.CapClone)
	s.WaitBound(clone)
}

func TestARoleThatLacksPermissionsForANewCapabilityWaitsForThemAlone(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{})
	account := s.Account(harness.OutriggerRBAC().Without("csinodes"))
	sidecar := s.NewSidecar(harness.SidecarOptions{Account: account, Args: noRetry()}).Start()

	comeBackWith(s, testdriver.CapPublish)
	s.Until("/readyz to pass, and to name the rule", func() bool {
		status, body := sidecar.Get("/readyz")
		return status == http.StatusOK && strings.Contains(body, "csinodes")
	})
	va := s.Attachment(s.WaitBound(s.Claim("data", s.Class("fast"))), s.Node("n1", ""))

	s.Grant(account, harness.RBAC{}.With(harness.Rule(storagev1.GroupName, "csinodes", "list watch")))
	s.WaitAttached(va)
	expectCalls(s, testdriver.Publish, 1)
	sidecar.WaitStatus("/readyz", http.StatusOK)
}

func TestADriverThatComesBackWithoutCapacityStillProvisions(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapCapacity})
	sidecar := s.StartSidecar(noRetry("--enable-capacity", "--capacity-ownerref-level=-1")...)
	comeBackWith(s, 0)
	waitUnreadyBecause(s, sidecar, "GET_CAPACITY")
	s.WaitBound(s.Claim("data", s.Class("fast")))
	comeBackWith(s, testdriver.CapCapacity)
	waitReadyTimes(s, sidecar, 3)
	sidecar.WaitStatus("/readyz", http.StatusOK)
}
