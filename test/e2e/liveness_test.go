package e2e_test

import (
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"
	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// withLiveness makes the sidecar's address that of its liveness probe.
func withLiveness(s *harness.Scenario, o harness.SidecarOptions) *harness.Sidecar {
	o.NoHTTP = true
	sidecar := s.NewSidecar(o)
	sidecar.Args = append(sidecar.Args, "--liveness-endpoint="+sidecar.Address, "--probe-timeout=1s")
	return sidecar
}

func TestTheLivenessProbeAloneNeedsNoAPIServerAndFollowsTheDriver(t *testing.T) {
	s := cluster.Scenario(t, offering(0))
	sidecar := withLiveness(s, harness.SidecarOptions{Args: []string{"--controllers=none"}})
	s.Must(os.Remove(sidecar.Kubeconfig))
	sidecar.Start()
	sidecar.WaitStatus("/healthz", http.StatusOK)

	unready := func(reply proto.Message) { reply.(*csi.ProbeResponse).Ready = wrapperspb.Bool(false) }
	for words, fault := range map[string]testdriver.Fault{"not ready": {Rewrite: unready}, "DeadlineExceeded": {Hang: true}} {
		fault.Method = testdriver.Probe
		injected := s.Driver.Inject(fault)
		if code, body := sidecar.Get("/healthz"); code != http.StatusInternalServerError || !strings.Contains(body, words) {
			t.Errorf("got %d %q, want 500 with %q", code, body, words)
		}
		injected.Remove()
	}
	s.Socket.Stop()
	sidecar.WaitStatus("/healthz", http.StatusInternalServerError)
	s.Must(s.Socket.Start())
	sidecar.WaitStatus("/healthz", http.StatusOK)
}

func TestTheLivenessProbeAnswersWithoutTheAPIServerAndWithEverySlotTaken(t *testing.T) {
	s := cluster.Scenario(t, offering(0))
	api := s.NewProxy()
	sidecar := withLiveness(s, harness.SidecarOptions{Proxy: api, Args: []string{"--max-in-flight=1", "--timeout=5m"}}).Start()
	hang := hangCalls(s, testdriver.Create)
	s.Claim("data", s.Class("fast"))
	s.WaitHit(hang)
	defer api.Outage()()
	sidecar.WaitStatus("/healthz", http.StatusOK)
}

func TestADriverThatHangsGivesUpItsLeasesAndOneThatOnlyMissesProbesDoesNot(t *testing.T) {
	s := cluster.Scenario(t, offering(0))
	class, flags := s.Class("fast"), harness.FastElection("--controllers=provisioner", "--driver-down-grace=6s")
	leader := s.StartSidecar(flags...)
	s.WaitBound(s.Claim("first", class))
	lease := &coordinationv1.Lease{ObjectMeta: s.Meta(wellknown.LeaseName(wellknown.RoleProvisioner, s.DriverName))}
	s.WaitExists(lease)
	holder := *lease.Spec.HolderIdentity
	standby := withLiveness(s, harness.SidecarOptions{Args: flags, Socket: s.NewSocket(testdriver.Endpoint{})}).Start()
	standby.WaitStatus("/healthz", http.StatusOK)

	onLeader := func(c testdriver.Call) bool { return c.Socket == s.Socket.Path }
	s.WaitHit(s.Driver.Inject(testdriver.Fault{Method: testdriver.Probe, Match: onLeader, Hang: true}))
	s.WaitBound(s.Claim("second", class))
	if s.Get(lease); *lease.Spec.HolderIdentity != holder {
		t.Fatal("a missed probe alone cost the Lease")
	}

	names := s.Driver.Inject(testdriver.Fault{Method: testdriver.PluginInfo, Match: onLeader, Hang: true})
	s.WaitFor(lease, "to go to the standby", func() bool { return *lease.Spec.HolderIdentity != holder && *lease.Spec.HolderIdentity != "" })
	leader.WaitMetric("outrigger_driver_up", 0)
	s.WaitBound(s.Claim("third", class))
	names.Remove()
	leader.WaitMetric("outrigger_driver_up", 1)
}
