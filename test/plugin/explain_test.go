package plugin_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// unmatched keeps a claim without a class from being bound to another scenario's PV.
var unmatched = harness.Size("9Ti")

func TestExplainFindsMistakesWithNoSidecarRunning(t *testing.T) {
	s := newScenario(t)
	s.Node("n1", "")
	fast := s.Class("fast")
	s.Claim("classless", nil, unmatched, func(c *corev1.PersistentVolumeClaim) { c.Spec.StorageClassName = nil })
	s.says("explain pvc/classless", stuck, "names no class")

	s.Claim("class", s.NewClass("fsat"))
	s.says("explain pvc class", stuck, "does not exist", `Did you mean "`+fast.Name+`"`)

	s.Claim("provisioner", s.Class("typo", func(c *storagev1.StorageClass) { c.Provisioner += "m" }))
	s.says("explain persistentvolumeclaim/provisioner", stuck, `Did you mean "`+s.DriverName+`"`)

	late := s.Claim("late", s.Class("late", harness.LateBinding))
	s.says("explain pvc/late", waiting, "Create a pod that uses the claim")
	s.Pod("pinned", s.NewNode("n1", ""), late)
	s.says("explain pod/pinned", stuck, "sets nodeName")

	s.Pod("lost", s.NewNode("n1", ""), s.NewClaim("nowhere", fast))
	s.says("explain pod/lost", stuck, "claim nowhere does not exist")
	s.says("explain pvc/nowhere", failed, "there is no pvc/nowhere in "+s.Namespace)
}

func TestExplainFollowsAClaimUntilItIsBound(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar(harness.FastRetry(harness.FastElection()...)...)
	explainsProvisioning(s, "(Outrigger)")
}

// explainsProvisioning holds for upstream's sidecars too.
func explainsProvisioning(s scenario, sidecar string) {
	fault := s.Driver.Inject(
		testdriver.Fault{Method: testdriver.Create, Err: status.Error(codes.ResourceExhausted, "pool ssd-1 has 3 GiB left")},
	)
	claim := s.Claim("data", s.Class("fast",
		harness.Param("csi.storage.k8s.io/provisioner-secret-name", "${pvc.name}-key"),
		harness.Param("csi.storage.k8s.io/provisioner-secret-namespace", "${pvc.namespace}")))
	s.says("explain pvc/data", stuck, "Secret "+s.Namespace+"/data-key", "does not exist", sidecar)

	s.Secret("data-key", map[string]string{"password": "hunter2"})
	s.says("explain pvc/data", stuck, "pool ssd-1 has 3 GiB left")

	fault.Remove()
	pv := s.WaitBound(claim)
	s.says("explain pvc/data", fine, "is fine", pv.Name)

	s.Driver.Inject(testdriver.Fault{Method: testdriver.Delete, Err: status.Error(codes.FailedPrecondition, "it has snapshots")})
	s.Delete(claim)
	s.says("explain pv/"+pv.Name, stuck, "it has snapshots")
}

func TestExplainFollowsAPodUntilItsVolumeIsAttached(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar(harness.FastRetry()...)
	explainsAttaching(s)
}

// explainsAttaching holds for upstream's sidecars too.
func explainsAttaching(s scenario) {
	claim := s.Claim("data", s.Class("fast"))
	pv := s.WaitBound(claim)
	fault := s.Driver.Inject(testdriver.Fault{Method: testdriver.Publish, Err: status.Error(codes.Internal, "no free slot")})
	node := s.NewNode("n1", "")
	s.Create(node)
	s.Pod("old", node, claim)
	va := s.Attachment(pv, node)
	s.says("explain pod/old", stuck, "is not registered on node "+node.Name)

	s.Create(s.NewCSINode(node))
	s.says("explain pod/old", stuck, "no free slot")

	fault.Remove()
	s.WaitAttached(va)
	s.Pod("new", s.Node("n2", ""), claim)
	s.says("explain pod/new", stuck, "is attached to "+node.Name, "Stop pod old")

	s.Patch(claim, `{"metadata":{"finalizers":["kubernetes.io/pvc-protection","example.com/backup"]}}`)
	s.Delete(claim)
	s.says("explain pvc/data", stuck, "kubernetes.io/pvc-protection holds the claim. It belongs to kube-controller-manager",
		"Delete pod new, old", "example.com/backup holds the claim", "written by ")
}

func TestExplainTellsADeadDriverFromADeadSidecar(t *testing.T) {
	s := newScenario(t)
	sidecar := s.StartSidecar(harness.FastRetry(harness.FastElection()...)...)
	class := s.Class("fast")
	s.WaitBound(s.Claim("first", class))
	s.Socket.Stop()
	s.Claim("second", class)
	s.says("explain pvc/second", stuck, "The driver "+s.DriverName+" is down")

	sidecar.Kill()
	s.Claim("third", class)
	s.says("explain pvc/third", stuck, "No provisioner of "+s.DriverName+" is at work", "expired")
}

func TestExplainHelpsATenantWhoSeesOneNamespace(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar(harness.FastRetry()...)
	s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Err: status.Error(codes.Internal, "out of \x1b[31mdisks")})
	s.Claim("data", s.Class("fast"))
	tenant := " --as=" + s.User(
		s.Account(harness.RBAC{Namespace: []rbacv1.PolicyRule{harness.Rule("", "pods persistentvolumeclaims events", "get list")}}),
	)
	if r := s.says("explain pvc/data"+tenant, stuck, "disks", "Not read:", "storageclasses (forbidden)"); strings.Contains(r.stdout, "\x1b") {
		t.Errorf("the driver's escape reached the terminal: %q", r.stdout)
	}
	s.says("status"+tenant, failed, "pass -n")
	s.says("status --rollback -n "+s.Namespace+tenant, stuck, "1 Pending", "Could not be checked")
}

func TestThePluginWorksUnderKubectlWithItsFlags(t *testing.T) {
	s := newScenario(t)
	other := s.ExtraNamespace("other")
	claim := s.Claim(s.Name("data"), s.NewClass("absent"), func(c *corev1.PersistentVolumeClaim) { c.Namespace = other })
	s.says("explain pvc/"+claim.Name, failed, "there is no")
	s.says("explain --context=absent pvc/"+claim.Name, failed, `"absent"`)
	type report struct {
		Verdict  string
		Findings []struct{ Code string }
	}
	for _, flags := range []string{"-A -o json", "-n " + other + " -o yaml"} {
		got := decode[report](s, s.says("explain pvc/"+claim.Name+" "+flags, stuck))
		if got.Verdict != "Stuck" || len(got.Findings) != 1 || got.Findings[0].Code != "ClassMissing" {
			t.Errorf("%s: got %+v", flags, got)
		}
	}

	for _, name := range []string{"kubectl-outrigger", "kubectl_complete-outrigger"} {
		s.Must(os.Symlink(s.Build("./cmd/kubectl-outrigger"), filepath.Join(s.Dir, name)))
	}
	kubectl := func(args ...string) result {
		cmd := s.Command("kubectl", args...)
		cmd.Env = append(cmd.Env, "PATH="+s.Dir)
		return s.start(cmd)()
	}
	s.Must(kubectl("outrigger", "explain", "-A", "pvc/"+claim.Name).check(stuck, "does not exist"))
	s.Must(kubectl("__complete", "outrigger", "explain", "-n", other, "pvc/").check(fine, "pvc/"+claim.Name))
}
