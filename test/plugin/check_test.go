package plugin_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

// installed applies a controller and a node plugin, and returns the command that checks their migration.
func (s scenario) installed(rights harness.RBAC, edits ...string) (check []string) {
	text := fmt.Sprintf(driverPod, s.Account(rights), "1m") + "---\n" + fmt.Sprintf(registeringNodePlugin, s.Namespace, s.DriverName)
	text = strings.Replace(text, `driver:1"`, `driver:1", args: [`+s.DriverName+"]", 1)
	file := s.write("driver.yaml", strings.NewReplacer(edits...).Replace(text))
	s.Class("fast")
	s.Kubectl("apply", "-f", file)
	return []string{"migrate", "--check", "--driver", s.DriverName, "-f", file}
}

// checkOf returns the command that checks the migration of some manifests.
func (s scenario) checkOf(manifests string) []string {
	return []string{"migrate", "--check", "--driver", s.DriverName, "-f", s.write("input.yaml", manifests)}
}

func TestCheckSaysWhichPodsRestartAndChangesNothing(t *testing.T) {
	s := newScenario(t)
	check := s.installed(harness.UpstreamRBAC())
	s.Kubectl("rollout", "restart", "daemonset/node")
	state := func() string { return s.Kubectl("get", "deployments,daemonsets,pods,roles,rolebindings", "-o=yaml") }
	before := state()
	s.Must(s.run(check...).check(fine, "Deployment/controller.v1 in "+s.Namespace+" its pods restart",
		"DaemonSet/node in "+s.Namespace+" its pods stay", "Nothing stands in the way", "can pull", "/outrigger:latest"))
	if state() != before {
		t.Error("the check changed the cluster")
	}

	migrated := s.Output(s.command(append([]string{"migrate"}, check[2:]...)...))
	s.Kubectl("apply", "-f", s.write("migrated.yaml", migrated))
	s.Must(s.run(check...).check(fine, "Deployment/controller.v1 in "+s.Namespace+" its pods stay"))
	s.Kubectl("set", "image", "daemonset/node", "driver=example.com/hotfix:1")
	restarts := []string{"DaemonSet/node in " + s.Namespace + " its pods restart", "breaks every mount", "the manifests that are installed"}
	s.followCheck("NodePluginRestarts", check, restarts, func(string) []string {
		return s.checkOf(s.Kubectl("get", "deployment/controller.v1", "daemonset/node", "-o=yaml"))
	})
	s.Kubectl("set", "image", "daemonset/node", "driver=example.com/"+s.Namespace+":1")
	s.followCheck("NotInstalled", append(check, "-n", "default"), []string{"would be created", "pass -n"}, func(string) []string {
		return append(check, "-n", s.Namespace)
	})
	s.Must(s.run(append(check, "--in-place")...).check(failed, "--check"))
}

func TestCheckSaysWhatWouldNotStart(t *testing.T) {
	s := newScenario(t)
	check := s.installed(harness.UpstreamRBAC())
	s.Kubectl("label", "namespace", s.Namespace, "pod-security.kubernetes.io/enforce=restricted")
	refused := []string{"A new pod of Deployment/controller.v1", "violates PodSecurity", "or what refuses the pod"}
	s.followCheck("PodRefused", check, refused, func(string) []string {
		s.Kubectl("label", "namespace", s.Namespace, "pod-security.kubernetes.io/enforce-")
		return check
	})

	installed := s.Kubectl("get", "deployment/controller.v1", "-o=yaml")
	mistyped := s.checkOf(strings.Replace(installed, "name: driver", "name: Driver", 1))
	s.followCheck("UpdateRefused", mistyped, []string{"would be refused", `"Driver"`, "Correct the input"}, func(string) []string {
		return s.checkOf(installed)
	})
}

func TestCheckFindsARoleThatWouldLackAPermission(t *testing.T) {
	s := newScenario(t)
	check := s.withoutNewRules(s.installed(harness.UpstreamRBAC().Without("storageclasses")))
	lacks := []string{"The provisioner of Deployment/controller.v1", "would be off", "on storageclasses", "Add those rules"}
	s.followCheck("MissingPermission", check, lacks, func(string) []string {
		s.Grant(s.controllersAccount(), harness.RBAC{}.With(harness.Rule("storage.k8s.io", "storageclasses", "get list watch")))
		return check
	})
}

// withoutNewRules returns the check of a controller that was migrated before, and whose new RBAC was left out.
func (s scenario) withoutNewRules(check []string) []string {
	migrated := s.Output(s.command(append([]string{"migrate"}, check[2:]...)...))
	controller, _, _ := strings.Cut(migrated, "\n---\n")
	return s.checkOf(controller)
}

func (s scenario) controllersAccount() string {
	return s.Kubectl("get", "deployment/controller.v1", "-o=jsonpath={.spec.template.spec.serviceAccountName}")
}

func TestDoctorAndCheckAgreeWithTheSidecarOnUpdateInPlaceOfPatch(t *testing.T) {
	s := newScenario(t)
	check := s.withoutNewRules(s.installed(harness.OutriggerRBAC().Without("volumeattachments/status")))
	account := s.controllersAccount()
	s.deploy("migrated", account, 0, "outrigger --leader-election")
	sidecar := s.NewSidecar(harness.SidecarOptions{Account: account})
	sidecar.Launch().WaitLog("the attacher is off")
	s.says("doctor "+s.DriverName, stuck, "lacks patch on volumeattachments/status", "the attacher is off", "starts by itself")
	s.says(strings.Join(check, " "), stuck, "The attacher of Deployment/controller.v1", "would be off")

	s.Grant(account, harness.RBAC{}.With(harness.Rule("storage.k8s.io", "volumeattachments/status", "update")))
	s.WaitAttached(s.Attachment(s.WaitBound(s.Claim("data", s.Class("other"))), s.Node("n1", "")))
	s.expectFindings()
	s.says(strings.Join(check, " "), fine)
}

func TestCheckFindsControllersThatWouldOverlap(t *testing.T) {
	s := newScenario(t)
	check := s.installed(harness.UpstreamRBAC(), "--leader-election", "-v=2")
	s.followCheck("OverlapInRollout", check, []string{"would both work during the update"}, func(output string) []string {
		_, command, _ := strings.Cut(output, "kubectl scale ")
		s.paste(": kubectl scale " + command)
		return check
	})

	second := strings.NewReplacer("controller.v1", "second", "app: controller", "app: second",
		`driver:1"`, `driver:1", args: [`+s.DriverName+"]")
	s.Kubectl("apply", "-f", s.write("second.yaml", second.Replace(fmt.Sprintf(driverPod, "default", "1m"))))
	s.Must(s.run(check...).check(stuck, "runs both as upstream's, in container csi-provisioner of Deployment/second"))
}
