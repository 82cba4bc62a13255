package plugin_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const (
	monitorProgram = "csi-external-health-monitor-controller"
	unhealthyGauge = "outrigger_unhealthy_volumes"
	listsHealth    = testdriver.CapListHealth | testdriver.CapGetHealth
)

var replicaDown = testdriver.Degraded("ReplicaDown", "1 of 3 replicas is down")

// monitorRules are those in the manifest of upstream's health monitor.
func monitorRules() harness.RBAC {
	return harness.RBAC{
		Cluster: []rbacv1.PolicyRule{
			harness.Rule("", "persistentvolumes persistentvolumeclaims nodes pods", "get list watch"),
			harness.Rule("", "events", "get list watch create patch"),
		},
		Namespace: []rbacv1.PolicyRule{harness.Rule(coordinationv1.GroupName, "leases", "get watch list delete update create")},
	}
}

func often(more ...string) []string {
	return append([]string{"--list-volumes-interval=100ms", "--monitor-interval=100ms"}, more...)
}

// boundClaim needs no provisioner.
func (s scenario) boundClaim(name string) (_ *corev1.PersistentVolumeClaim, handle string) {
	pv := s.PV(name)
	claim := s.Claim(name, nil, func(c *corev1.PersistentVolumeClaim) { c.Spec.VolumeName = pv.Name })
	return claim, s.WaitBound(claim).Spec.CSI.VolumeHandle
}

// awaitChecks returns once some whole checks of two volumes are over.
func (s scenario) awaitChecks(method testdriver.Method) {
	s.WaitCalls(method, s.Driver.Count(method)+6)
}

// expectTold wants a claim's events of health to have these types, and none to be a repeat.
func (s scenario) expectTold(claim *corev1.PersistentVolumeClaim, want ...string) {
	s.T.Helper()
	var got []string
	for _, e := range s.Events(claim) {
		if strings.HasPrefix(e.Reason, "VolumeCondition") {
			got = append(got, slices.Repeat([]string{e.Type}, int(e.Count))...)
		}
	}
	if !slices.Equal(got, want) {
		s.T.Fatalf("claim %s was told %q, want %q", claim.Name, got, want)
	}
}

func TestTheMonitorsStandInTellsOfADegradedDiskOnceAndOfItsRecovery(t *testing.T) {
	for method, able := range map[testdriver.Method]testdriver.Capability{
		testdriver.ListHealth: listsHealth,
		testdriver.GetHealth:  testdriver.CapGetHealth,
		testdriver.List:       testdriver.CapVolumeCondition | testdriver.CapList,
		testdriver.GetVolume:  testdriver.CapVolumeCondition | testdriver.CapGetVolume,
	} {
		t.Run(string(method), func(t *testing.T) {
			s := scenario{cluster.Scenario(t, harness.Setup{Capabilities: able})}
			sick, handle := s.boundClaim("sick")
			sound, _ := s.boundClaim("sound")
			args := harness.FastElection(often("--enable-node-watcher=false", "--volume-list-add-interval=1m", "--worker-threads=3")...)
			sidecar := s.standIn(monitorProgram, harness.SidecarOptions{Account: s.Account(monitorRules()), Args: args}).Start()
			s.WaitExists(&coordinationv1.Lease{ObjectMeta: s.Meta("external-health-monitor-leader-" + strings.ReplaceAll(s.DriverName, ".", "-"))})

			s.Driver.SetHealth(handle, replicaDown)
			s.WaitEvent(sick, wellknown.ReasonVolumeAbnormal, replicaDown.Message, "Keep the claim")
			described := s.Kubectl("describe", "pvc", "sick")
			if t.Log(described); !strings.Contains(described, replicaDown.Message) {
				t.Error("describe does not show the problem")
			}
			s.says("explain pvc/sick", stuck, replicaDown.Message, "Back up its data")
			s.says("status -n "+s.Namespace, stuck, "pvc/sick", replicaDown.Message, "healthmonitor")

			failing := s.Driver.Inject(testdriver.Fault{Method: method, Err: status.Error(codes.Internal, "the array is away")})
			sidecar.Terminate()
			sidecar.Start().WaitMetric("outrigger_health_check_failing", 1)
			sidecar.WaitMetric(unhealthyGauge, 1)
			failing.Remove()
			s.awaitChecks(method)
			sidecar.WaitMetric("outrigger_health_check_failing", 0)
			s.expectTold(sick, corev1.EventTypeWarning)

			sidecar.Terminate()
			s.Driver.SetHealth(handle)
			sidecar.Start()
			s.WaitEvent(sick, wellknown.ReasonVolumeNormal, "healthy again")
			s.awaitChecks(method)
			s.expectTold(sick, corev1.EventTypeWarning, corev1.EventTypeNormal)
			s.expectTold(sound)
			sidecar.WaitMetric(unhealthyGauge, 0)
			s.says("explain pvc/sick", fine)
			t.Log(s.Kubectl("describe", "pvc", "sick"))
		})
	}
}

// Only a cluster with the feature gate serves the claim's field.
func TestHealthIsWrittenOnceWhetherOrNotAClaimKeepsIt(t *testing.T) {
	s := scenario{withWorkloads.Scenario(t, harness.Setup{Capabilities: listsHealth})}
	claim, handle := s.boundClaim("data")
	pv, api := s.WaitBound(claim), s.NewProxy()
	account := s.Account(harness.OutriggerRBAC(wellknown.RoleHealthMonitor))
	sidecar := s.NewSidecar(harness.SidecarOptions{Account: account, Proxy: api, Args: often("--controllers=healthmonitor")}).Start()
	expectRequests := func(step string, do func(), want ...string) {
		t.Helper()
		seen := len(api.Requests("", ""))
		do()
		s.awaitChecks(testdriver.ListHealth)
		s.WaitIdle()
		var got []string
		for _, r := range slices.DeleteFunc(api.Requests("", "")[seen:], func(r proxy.Request) bool { return r.Verb == "watch" }) {
			got = append(got, r.Verb+" "+r.Resource)
		}
		if !slices.Equal(got, want) {
			t.Errorf("%s: the requests are %q, want %q", step, got, want)
		}
	}
	s.awaitChecks(testdriver.ListHealth)
	expectRequests("healthy", func() {})

	loss := testdriver.Problem{Status: csi.VolumeHealthErrorType_DATA_LOSS, Reason: "bad blocks!", Message: strings.Repeat("é\n", 2000)}
	writes := []string{"create events", "patch persistentvolumes/status", "patch persistentvolumeclaims/status"}
	expectRequests("unhealthy", func() { s.Driver.SetHealth(handle, replicaDown, loss) }, writes...)
	s.WaitMessage(pv, "has lost data")
	sidecar.WaitMetric(unhealthyGauge, 1, `status="DataLoss"`)
	s.Get(claim)
	if harness.Since("1.37") {
		const want = "{Degraded ReplicaDown 1 of 3 replicas is down}"
		if shown := claim.Status.HealthStatus; shown == nil || len(shown.HealthConditions) != 2 || fmt.Sprint(shown.HealthConditions[1]) != want {
			t.Errorf("the claim's health status is %v", shown)
		}
	} else {
		sidecar.WaitLog("Claims get no health status")
		writes = writes[:2]
	}

	expectRequests("recovered", func() { s.Driver.SetHealth(handle) }, writes...)
	s.WaitMessage(pv)
	if s.Get(claim); claim.Status.HealthStatus != nil {
		t.Errorf("the claim still has %v", claim.Status.HealthStatus)
	}
}

func TestTheAuditBringsHealthAlongAndNothingElseDoes(t *testing.T) {
	s := scenario{cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapList | listsHealth})}
	claim, handle := s.boundClaim("data")
	s.Driver.SetHealth(handle, replicaDown)
	account := s.Account(harness.OutriggerRBAC(wellknown.RoleAuditor, wellknown.RoleResizer, wellknown.RoleSnapshotter))
	for _, args := range [][]string{{"--controllers=all"}, {"--audit-interval=100ms", "--check-health=false"}} {
		sidecar := s.NewSidecar(harness.SidecarOptions{Account: account, Args: args}).Start()
		s.PassMarkers()
		ready := sidecar.WaitLog(`"Ready"`)
		// The auditor lists health for its own report, and tells no claim of it.
		hasAskedUnbidden := !strings.Contains(ready, wellknown.RoleAuditor) && s.Driver.Count(testdriver.ListHealth) > 0
		if strings.Contains(ready, wellknown.RoleHealthMonitor) || hasAskedUnbidden {
			t.Errorf("with %q it checks health: %s", args, ready)
		}
		s.ExpectNoWarnings()
		sidecar.Terminate()
	}
	s.NewSidecar(harness.SidecarOptions{Account: account, Args: []string{"--audit-interval=100ms"}}).Start()
	s.WaitEvent(claim, wellknown.ReasonVolumeAbnormal, "is degraded")
	s.Driver.SetHealth(handle)
	s.WaitEvent(claim, wellknown.ReasonVolumeNormal)
}

func TestAMonitorWhoseDriverTellsNoHealthSaysSoOnceAndStartsWhenItDoes(t *testing.T) {
	s := scenario{cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapList | testdriver.CapGetVolume})}
	claim, handle := s.boundClaim("data")
	api := s.NewProxy()
	options := harness.SidecarOptions{Account: s.Account(monitorRules()), Proxy: api, Args: harness.FastElection(often()...)}
	sidecar := s.standIn(monitorProgram, options).Start()
	sidecar.WaitStatus("/healthz/leader-election", http.StatusOK)
	if lines, requests := sidecar.LogLines("does not report its volumes' health"), api.Requests("", ""); len(lines) != 1 || len(requests) > 0 {
		t.Errorf("it said %q, and made the requests %v", lines, requests)
	}

	s.Driver.SetHealth(handle, replicaDown)
	s.Socket.Stop()
	s.Driver.SetCapabilities(listsHealth)
	s.Must(s.Socket.Start())
	s.WaitEvent(claim, wellknown.ReasonVolumeAbnormal)
}

const podWithMonitor = `apiVersion: v1
kind: Pod
metadata: {name: controller}
spec:
  serviceAccountName: %s
  containers:
  - {name: driver, image: example.com/driver}
  - {name: provisioner, image: "csi-provisioner:v6.3.0", args: [--leader-election]}
  - name: monitor
    image: registry.k8s.io/sig-storage/csi-external-health-monitor-controller:v0.18.0
    args: [-leader-election, -monitor-interval, 100ms, -timeout=3s]
`

func TestAFoldedMonitorWorksWithWhatMigratePrints(t *testing.T) {
	s := scenario{cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapGetHealth})}
	account := s.Account(monitorRules())
	manifests := s.write("controller.yaml", fmt.Sprintf(podWithMonitor, account))
	s.says("migrate --check --controllers=all -f "+manifests+" --driver "+s.DriverName+" -n "+s.Namespace, fine)
	apply := s.Command("kubectl", "apply", "--validate=strict", "-f", "-")
	apply.Stdin = strings.NewReader(s.Output(s.command("migrate", "-f", manifests, "--driver", s.DriverName, "-n", s.Namespace,
		"--controllers=all")))
	s.Output(apply)
	s.Grant(account, harness.RBAC{}) // returns once the API server knows of all earlier roles
	pod := &corev1.Pod{ObjectMeta: s.Meta("controller")}
	if s.Get(pod); len(pod.Spec.Containers) != 2 {
		t.Fatalf("the pod has %v", pod.Spec.Containers)
	}

	sidecar := s.NewSidecar(harness.SidecarOptions{Account: account, Args: pod.Spec.Containers[1].Args}).Start()
	claim := s.Claim("data", s.Class("fast"))
	pv := s.WaitBound(claim)
	s.Driver.SetHealth(pv.Spec.CSI.VolumeHandle, replicaDown)
	s.WaitMessage(pv, "is degraded")
	if lines := sidecar.LogLines("ermission"); len(lines) > 0 {
		t.Errorf("it lacks permissions: %v", lines)
	}
	s.says("doctor "+s.DriverName, fine, "provisioner", "healthmonitor")
	s.says("status -o json "+s.DriverName, stuck, "Unhealthy volumes, whose PV's message")
}

func TestThePolicySwapsAMonitorUnlessItWatchesNodes(t *testing.T) {
	s := newPolicyScenario(t)
	account := s.Account(harness.UpstreamRBAC())
	s.installPolicy(account, s.write("controller.yaml", fmt.Sprintf(driverPod, account, "1m")), "--controllers=all", "--image=m/outrigger:v1")
	const theirs, ours = "x/" + monitorProgram + ":v0.18.0", "m/outrigger-" + monitorProgram + ":v1 /" + monitorProgram
	const agent = "x/csi-external-health-monitor-agent:v0.2.0"
	for container, want := range map[string]string{
		"image: '" + theirs + "'": ours,
		"image: '" + theirs + "', command: [/" + monitorProgram + ", -v=2]": ours + " -v=2",
		"image: '" + theirs + "', args: [--enable-node-watcher=false]":      ours + " --enable-node-watcher=false",
		"image: '" + theirs + "', args: [--enable-node-watcher=true]":       theirs + " --enable-node-watcher=true",
		"image: '" + theirs + "', args: [-enable-node-watcher]":             theirs + " -enable-node-watcher",
		"image: '" + agent + "'": agent,
	} {
		if got := sidecarLines(s.admitted(s.podOf(account, "containers: [{name: a, "+container+"}]"))); !slices.Equal(got, []string{want}) {
			t.Errorf("%s\nbecame %q\n  want %q", container, got, want)
		}
	}
}
