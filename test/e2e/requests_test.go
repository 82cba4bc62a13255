package e2e_test

import (
	"slices"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// This test has the control plane to itself, since a busy one costs the cache's freshness check more requests.
func TestAHealthyLifecycleMakesExactlyTheseAPIRequests(t *testing.T) {
	s := cluster.Cluster(t).Scenario(t, offering(testdriver.CapPublish|testdriver.CapTopology))
	class, node, api := s.Class("fast"), s.Node("n1", "a"), s.NewProxy()
	s.NewSidecar(harness.SidecarOptions{Proxy: api, Args: []string{"--leader-election", "--leader-election-retry-period=500ms"}}).Start()
	// After a first lifecycle, every request of the start is over.
	s.Lifecycle(class, node)
	s.Until("its event", func() bool { return len(api.Requests("create", "events")) > 0 })
	s.Until("the close of each journal's record", func() bool { return len(api.Requests("update", "configmaps")) == 4 })
	counted := func() []proxy.Request {
		return slices.DeleteFunc(api.Requests("", ""), func(r proxy.Request) bool { return r.Resource == "leases" || r.Verb == "watch" })
	}
	seen := len(counted())
	expectRequests := func(step string, want ...string) {
		t.Helper()
		s.Until("the requests to "+step, func() bool { return len(counted()) >= seen+len(want) })
		var got []string
		for _, r := range counted()[seen:] {
			got, seen = append(got, r.Verb+" "+r.Resource), seen+1
		}
		expectSame(s, "the requests to "+step, slices.Sorted(slices.Values(want)), slices.Sorted(slices.Values(got)))
	}

	claim := s.Claim("data", class)
	pv := s.WaitBound(claim)
	expectRequests("provision", "update configmaps", "create persistentvolumes", "create events", "update configmaps")
	va := attachNow(s, pv, node)
	expectRequests("attach", "update configmaps", "patch volumeattachments", "patch volumeattachments/status")
	s.Delete(va)
	s.WaitGone(va)
	expectRequests("detach", "get nodes", "patch volumeattachments", "update configmaps")
	s.Delete(claim)
	s.WaitGone(pv)
	expectRequests("delete", "list persistentvolumes", "list volumeattachments", "get persistentvolumes", "delete persistentvolumes",
		"patch persistentvolumes")

	// Writes that are put off, such as the close of a record, wait for less than four renewals of both Leases.
	s.WaitIdle()
	renewals := len(api.Requests("update", "leases"))
	s.Until("the Leases to be renewed", func() bool { return len(api.Requests("update", "leases")) >= renewals+2*4 })
	expectRequests("stay idle")
}

func TestProvisioningIsAnnouncedOnlyForASlowCall(t *testing.T) {
	s := cluster.Scenario(t, offering(0))
	s.StartSidecar("--timeout=5m")
	class := s.Class("fast")
	quick := s.Claim("quick", class)
	waitNormal(s, quick, wellknown.ReasonProvisioningSucceeded)

	hang := hangCalls(s, testdriver.Create)
	slow := s.Claim("slow", class)
	waitNormal(s, slow, wellknown.ReasonProvisioning, s.DriverName)
	hang.Remove()
	waitNormal(s, slow, wellknown.ReasonProvisioningSucceeded)
	// By now a timer that was left running for the quick claim would have fired.
	if slices.ContainsFunc(ownEvents(s, quick), func(e corev1.Event) bool { return e.Reason == wellknown.ReasonProvisioning }) {
		t.Errorf("a quick call was announced:\n%s", harness.Lines(ownEvents(s, quick), eventLine))
	}
}
