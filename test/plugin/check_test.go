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

func TestCheckSaysWhichPodsRestartAndChangesNothing(t *testing.T) {
	s := newScenario(t)
	check := s.installed(harness.UpstreamRBAC())
	s.Kubectl("rollout", "restart", "daemonset/node")
	state := func() string { return s.Kubectl("get", "deployments,daemonsets,pods,roles,rolebindings", "-o=yaml") }
	before := state()
	s.Must(s.run(check...).check(fine, "Deployment/controller.v1 in "+s.Namespace+" its pods restart",
		"DaemonSet/node in "+s.Namespace+" its pods stay", "Nothing stands in the way"))
	if state() != before {
		t.Error("the check changed the cluster")
	}

	migrated := s.Output(s.command(append([]string{"migrate"}, check[2:]...)...))
	s.Kubectl("apply", "-f", s.write("migrated.yaml", migrated))
	s.Must(s.run(check...).check(fine, "Deployment/controller.v1 in "+s.Namespace+" its pods stay"))
	s.Kubectl("set", "image", "daemonset/node", "driver=example.com/hotfix:1")
	s.Must(s.run(check...).check(stuck, "DaemonSet/node in "+s.Namespace+" its pods restart", "breaks every mount"))
	s.Must(s.run(append(check, "-n", "default")...).check(stuck, "would be created", "pass -n"))
	s.Must(s.run(append(check, "--in-place")...).check(failed, "--check"))
}

func TestCheckSaysWhatWouldNotStart(t *testing.T) {
	s := newScenario(t)
	check := s.installed(harness.UpstreamRBAC())
	s.Kubectl("label", "namespace", s.Namespace, "pod-security.kubernetes.io/enforce=restricted")
	s.says(strings.Join(check, " "), stuck, "A new pod of Deployment/controller.v1", "violates PodSecurity")
	s.Kubectl("label", "namespace", s.Namespace, "pod-security.kubernetes.io/enforce-")
	s.says(strings.Join(check, " "), fine)
}

func TestCheckFindsARoleThatWouldLackAPermission(t *testing.T) {
	s := newScenario(t)
	check := s.installed(harness.UpstreamRBAC().Without("storageclasses"))
	s.Must(s.run(check...).check(stuck, "The provisioner of Deployment/controller.v1", "would not run", "on storageclasses"))
}

func TestCheckFindsControllersThatWouldOverlap(t *testing.T) {
	s := newScenario(t)
	check := s.installed(harness.UpstreamRBAC(), "--leader-election", "-v=2")
	r := s.run(check...)
	s.Must(r.check(stuck, "would both work during the update"))
	_, command, _ := strings.Cut(r.stdout, "kubectl scale ")
	s.paste(": kubectl scale " + command)
	s.Must(s.run(check...).check(fine))

	second := strings.NewReplacer("controller.v1", "second", "app: controller", "app: second", `driver:1"`, `driver:1", args: [`+s.DriverName+"]")
	s.Kubectl("apply", "-f", s.write("second.yaml", second.Replace(fmt.Sprintf(driverPod, "default", "1m"))))
	s.Must(s.run(check...).check(stuck, "runs both as upstream's, in container csi-provisioner of Deployment/second"))
}
