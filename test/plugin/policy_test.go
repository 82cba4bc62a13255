package plugin_test

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// policyOptions turn on the beta of MutatingAdmissionPolicies in the releases before their v1.
func policyOptions() harness.Options {
	o := harness.Options{Workloads: true}
	if harness.Since("1.34") && !harness.Since("1.36") {
		o.APIServerArgs = []string{"--feature-gates=MutatingAdmissionPolicy=true", "--runtime-config=admissionregistration.k8s.io/v1beta1=true"}
	}
	if harness.Since("1.37") {
		o.APIServerArgs = []string{"--feature-gates=CSIVolumeHealth=true"}
	}
	return o
}

func newPolicyScenario(t *testing.T) scenario {
	harness.Needs(t, "1.34", "MutatingAdmissionPolicies")
	s := scenario{withWorkloads.Scenario(t, harness.Setup{Capabilities: testdriver.CapPublish})}
	s.Build("./cmd/kubectl-outrigger")
	return s
}

// paste runs the command at the end of some advice in a shell.
func (s scenario) paste(advice string) {
	s.T.Helper()
	_, command, found := strings.Cut(advice, ": kubectl ")
	if !found {
		s.T.Fatalf("there is no command in %q", advice)
	}
	kubectl := s.Command("kubectl").Path
	path := fmt.Sprintf("PATH=%q:$PATH; ", filepath.Dir(kubectl))
	s.Output(s.withPlugin(s.Command("/bin/sh", "-ec", path+"kubectl "+command)))
}

// admitted returns a pod as the API server would save it.
func (s scenario) admitted(pod *corev1.Pod) *corev1.Pod {
	saved, err := s.Client.CoreV1().Pods(s.Namespace).Create(s.Ctx, pod, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	s.Must(err)
	return saved
}

func (s scenario) podOf(account, containers string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: s.Meta("trial"), Spec: corev1.PodSpec{ServiceAccountName: account}}
	s.Must(yaml.UnmarshalStrict([]byte(containers), &pod.Spec))
	return pod
}

// waitPolicy waits until the API server has begun, or ceased, to swap an account's sidecars.
func (s scenario) waitPolicy(account string, swaps bool) {
	s.T.Helper()
	pod := s.podOf(account, "containers: [{name: a, image: csi-provisioner}]")
	s.Until("the policy's change to take effect", func() bool {
		return strings.Contains(s.admitted(pod).Spec.Containers[0].Image, "outrigger") == swaps
	})
}

// installPolicy returns the file that it has applied.
func (s scenario) installPolicy(account, manifests string, flags ...string) string {
	text := s.Output(s.command(append([]string{"migrate", "--output=policy", "--driver", s.DriverName, "-f", manifests}, flags...)...))
	if !harness.Since("1.36") {
		text = strings.ReplaceAll(text, "admissionregistration.k8s.io/v1", "admissionregistration.k8s.io/v1beta1")
	}
	file := s.write("policy.yaml", text)
	s.Kubectl("apply", "--validate=strict", "-f", file)
	s.waitPolicy(account, true)
	return file
}

// waitOnlyPod waits until the namespace has one pod, whose first container has that in its image.
func (s scenario) waitOnlyPod(image string) (pod corev1.Pod) {
	s.T.Helper()
	s.Eventually("one pod with "+image, func() error {
		pods, err := s.Client.CoreV1().Pods(s.Namespace).List(s.Ctx, metav1.ListOptions{})
		s.Must(err)
		for i := range pods.Items {
			// No kubelet runs, and a rolling update waits for this.
			pod = pods.Items[i]
			pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
			if _, err := s.Client.CoreV1().Pods(s.Namespace).UpdateStatus(s.Ctx, &pod, metav1.UpdateOptions{}); err != nil {
				return err
			}
		}
		if len(pods.Items) != 1 || !strings.Contains(pod.Spec.Containers[0].Image, image) {
			return fmt.Errorf("%d pods, the last with %v", len(pods.Items), sidecarLines(&pod))
		}
		return nil
	})
	return pod
}

func sidecarLines(pod *corev1.Pod) (lines []string) {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		lines = append(lines, strings.Join(slices.Concat([]string{c.Image}, c.Command, c.Args), " "))
	}
	return lines
}

func TestThePolicyKeepsTheTrashThroughAHelmUpgradeThatForgetsThePostRenderer(t *testing.T) {
	s := newPolicyScenario(t)
	account, class := s.Account(harness.UpstreamRBAC()), s.Class("careful", keepThreeDays)
	chart := filepath.Dir(s.write("chart/Chart.yaml", "{apiVersion: v2, name: driver, version: 1.0.0}"))
	named := strings.Replace(driverPod, `driver:1"`, `driver:1", args: [`+s.DriverName+"]", 1)
	s.write("chart/templates/controller.yaml", fmt.Sprintf(named, account, "1m"))
	helm := func(args ...string) { s.Output(s.withPlugin(s.Command("helm", args...))) }
	helm("plugin", "install", "deploy/helm-plugin")
	helm("install", "x", chart, "--post-renderer=outrigger", "--post-renderer-args=--driver="+s.DriverName,
		"--post-renderer-args=--namespace="+s.Namespace, "--post-renderer-args=--image=mirror/outrigger:v1")
	s.Grant(account, harness.RBAC{}) // returns once the API server knows of all earlier roles
	args := s.waitOnlyPod("/outrigger:").Spec.Containers[0].Args
	migrated := s.NewSidecar(harness.SidecarOptions{Account: account, Args: args}).Start()
	before := s.fillAndTrash("before", class)

	s.expectFindings("PolicyMissing")
	s.followDoctor("PolicyMissing", "Install the policy", s.paste)
	s.waitPolicy(account, true)
	s.expectFindings()

	helm("upgrade", "x", chart)
	s.expectContainers(upstreamsContainers)
	migrated.Terminate()
	s.Grant(account, harness.RBAC{})
	for _, c := range s.waitOnlyPod("mirror/outrigger-csi-provisioner:v1").Spec.Containers {
		if !strings.Contains(c.Image, "outrigger") {
			continue
		}
		sidecar := s.standIn(c.Command[0], harness.SidecarOptions{Account: account, Args: slices.Concat(c.Command[1:], c.Args)}).Start()
		if lines := sidecar.LogLines("ermission"); len(lines) > 0 {
			t.Errorf("the upgrade took permissions away: %v", lines)
		}
	}
	after := s.fillAndTrash("after", class)
	s.CatchUp()
	s.expectData(before, after)
	s.says("doctor "+s.DriverName, fine, "csi-provisioner Outrigger provisioner", "csi-attacher Outrigger", "csi-resizer upstream")
	s.says("restore pvc/before", fine)

	s.Kubectl("delete", "mutatingadmissionpolicybinding", wellknown.PolicyName(s.Namespace, account))
	s.expectFindings("PolicyMissing")
}

func TestDoctorSaysThatPodsOlderThanThePolicyMustRestartAndDeletingItUndoesIt(t *testing.T) {
	s := newPolicyScenario(t)
	account := s.Account(harness.UpstreamRBAC())
	s.Class("careful", keepThreeDays)
	named := strings.Replace(driverPod, `driver:1"`, `driver:1", args: [`+s.DriverName+"]", 1)
	manifests := s.write("controller.yaml", fmt.Sprintf(named, account, "1m"))
	s.Kubectl("apply", "-f", manifests)
	s.waitOnlyPod("example.com/csi-provisioner")
	policy := s.installPolicy(account, manifests)

	s.expectFindings("ClassKeyIgnored", "PolicyNotInEffect")
	var pod corev1.Pod
	s.followDoctor("PolicyNotInEffect", "kubectl rollout restart", func(advice string) {
		s.paste(advice)
		pod = s.waitOnlyPod("/outrigger-csi-provisioner:")
	})
	s.expectFindings()

	s.Kubectl("delete", "-f", policy)
	s.waitPolicy(account, false)
	s.Delete(&pod)
	s.waitOnlyPod("example.com/csi-provisioner")
}

func TestThePolicySwapsOnlyWhatAStandInCanRunInAControllersPod(t *testing.T) {
	s := newPolicyScenario(t)
	account, other := s.Account(harness.UpstreamRBAC()), s.Account(harness.RBAC{})
	manifests := s.write("controller.yaml", fmt.Sprintf(driverPod, account, "1m"))
	s.installPolicy(account, manifests, "--controllers=all", "--image=mirror:5000/outrigger:v1")
	ours := func(program string) string { return "mirror:5000/outrigger-" + program + ":v1 /" + program }
	// A pod's spec, and its containers once it is admitted.
	for spec, want := range map[string][]string{
		"containers: [{name: a, image: x/driver}, {name: b, image: 'x/csi-resizer:v2.0.0', args: [-v=2]}, {name: c, image: x/livenessprobe}]": {
			"x/driver", ours("csi-resizer") + " -v=2", ours("livenessprobe"),
		},
		"initContainers: [{name: a, image: 'ose-csi-external-attacher:v3.1.0', restartPolicy: Always}]\ncontainers: [{name: b, image: d}]": {
			ours("csi-attacher"), "d",
		},
		"containers: [{name: a, image: 'x/csi-provisioner:v4.0.1', command: [/bin/csi-provisioner, -v=2]}]": {
			ours("csi-provisioner") + " --feature-gates=Topology=false -v=2",
		},
		"containers: [{name: a, image: 'x/all:csi-attacher-v3.5.0'}]":               {ours("csi-attacher") + " --default-fstype=ext4"},
		"containers: [{name: snapshotter, image: x/y, args: [--csi-address=/s]}]":   {ours("csi-snapshotter") + " --csi-address=/s"},
		"containers: [{name: a, image: x/csi-attacher, command: [sh, -c, run]}]":    {"x/csi-attacher sh -c run"},
		"containers: [{name: a, image: 'x/outrigger-csi-attacher:v2'}]":             {"x/outrigger-csi-attacher:v2"},
		"containers: [{name: a, image: x/driver}, {name: b, image: livenessprobe}]": {"x/driver", "livenessprobe"},
	} {
		if got := sidecarLines(s.admitted(s.podOf(account, spec))); !slices.Equal(got, want) {
			t.Errorf("%s\nbecame %q\n  want %q", spec, got, want)
		}
	}

	const probed = `containers: [{name: a, image: csi-attacher, livenessProbe: {exec: {command: [ls]}},
  readinessProbe: {tcpSocket: {port: 1}}, lifecycle: {preStop: {exec: {command: [sleep]}}}}]`
	c := s.admitted(s.podOf(account, probed)).Spec.Containers[0]
	if c.LivenessProbe != nil || c.Lifecycle.PreStop != nil || c.ReadinessProbe == nil {
		t.Errorf("only the probes and hooks that run a program should go: %v", c)
	}
	nodePlugin := s.podOf(account, probed)
	nodePlugin.OwnerReferences = []metav1.OwnerReference{{APIVersion: "apps/v1", Kind: "DaemonSet", Name: "node", UID: "1"}}
	for whose, pod := range map[string]*corev1.Pod{"a node plugin's": nodePlugin, "another account's": s.podOf(other, probed)} {
		if got := s.admitted(pod).Spec.Containers[0].Image; got != "csi-attacher" {
			t.Errorf("%s pod got %s", whose, got)
		}
	}
	elsewhere := s.ExtraNamespace("elsewhere")
	s.Kubectl("create", "serviceaccount", account, "-n", elsewhere)
	overrides := fmt.Sprintf(`--overrides={"spec": {"serviceAccountName": %q}}`, account)
	got := s.Kubectl("run", "a", "-n", elsewhere, "--image=csi-attacher", overrides, "--dry-run=server", "-o=yaml")
	if strings.Contains(got, "mirror") {
		t.Errorf("a pod of another namespace was changed:\n%s", got)
	}
}
