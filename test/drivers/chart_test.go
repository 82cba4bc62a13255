//go:build drivers

package drivers_test

import (
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// The contenders.
const (
	upstream  = "upstream"
	outrigger = "outrigger"
)

const nodeName = "node"

// install applies the driver's chart, for Outrigger after a migration, and returns a pod of its controller. No kubelet runs that.
func install(s *harness.Scenario, d realDriver, contender string) *corev1.Pod {
	manifests := s.Helm("template", s.Namespace, d.chart, "--namespace", s.Namespace, "--values", write(s, "values.yaml", d.values))
	if contender == outrigger {
		plugin := s.Build("./cmd/kubectl-outrigger")
		manifests = s.Output(s.Command(plugin, "migrate", "--controllers=all", "--driver", s.DriverName, "-f", write(s, "chart.yaml", manifests)))
	}
	var wanted []string
	for document := range strings.SplitSeq(manifests, "\n---\n") {
		if !strings.Contains(document, "\nkind: StorageClass\n") {
			wanted = append(wanted, document)
		}
	}
	s.Kubectl("apply", "-f", write(s, "applied.yaml", strings.Join(wanted, "\n---\n")))

	pod := controllerPod(s)
	pod.Name, pod.Namespace, pod.Spec.NodeName, pod.Spec.PriorityClassName = "controller", s.Namespace, s.Name(nodeName), ""
	s.Create(pod)
	return pod
}

// controllerPod is that of the chart's Deployment, or else of its DaemonSet.
func controllerPod(s *harness.Scenario) *corev1.Pod {
	deployments, err := s.Client.AppsV1().Deployments(s.Namespace).List(s.Ctx, metav1.ListOptions{})
	s.Must(err)
	if len(deployments.Items) > 0 {
		return &corev1.Pod{Spec: deployments.Items[0].Spec.Template.Spec}
	}
	sets, err := s.Client.AppsV1().DaemonSets(s.Namespace).List(s.Ctx, metav1.ListOptions{})
	s.Must(err)
	pod := &corev1.Pod{Spec: sets.Items[0].Spec.Template.Spec}
	pod.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(&sets.Items[0], appsv1.SchemeGroupVersion.WithKind("DaemonSet"))}
	return pod
}

// commandLine returns a container's arguments and variables as the kubelet would fill them in.
func commandLine(pod *corev1.Pod, container corev1.Container) (args, env []string) {
	fields := map[string]string{
		"metadata.name": pod.Name, "metadata.namespace": pod.Namespace, "spec.nodeName": pod.Spec.NodeName, "status.podIP": "127.0.0.1",
	}
	args = slices.Clone(container.Args)
	for _, variable := range container.Env {
		if from := variable.ValueFrom; from != nil && from.FieldRef != nil {
			variable.Value = fields[from.FieldRef.FieldPath]
		}
		env = append(env, variable.Name+"="+variable.Value)
		for i := range args {
			args[i] = strings.ReplaceAll(args[i], "$("+variable.Name+")", variable.Value)
		}
	}
	return args, env
}

func withoutFlags(args []string, flags ...string) []string {
	return slices.DeleteFunc(slices.Clone(args), func(arg string) bool {
		return slices.ContainsFunc(flags, func(flag string) bool { return strings.HasPrefix(arg, flag) })
	})
}

// sidecarsOf prepares the pod's sidecars. Outrigger has the pod's account. Upstream's binaries are newer than the
// chart, so they get every permission, and lose the flags that they no longer know.
func sidecarsOf(s *harness.Scenario, pod *corev1.Pod, socket string) (sidecars []*harness.Sidecar) {
	for _, container := range pod.Spec.Containers {
		o := harness.SidecarOptions{Socket: &testdriver.Socket{Endpoint: testdriver.Endpoint{Path: socket}}}
		o.Args, o.Env = commandLine(pod, container)
		o.Args = withoutFlags(o.Args, "--csi-address", "--http-endpoint")
		program, _, _ := strings.Cut(container.Image[strings.LastIndex(container.Image, "/")+1:], ":")
		switch program {
		case outrigger:
			o.Account = pod.Spec.ServiceAccountName
		case "csi-provisioner", "csi-attacher", "csi-resizer", "csi-snapshotter":
			o.Peer, o.Args = program, withoutFlags(o.Args, "--enable-volume-group-snapshots", "--feature-gates=HonorPVReclaimPolicy")
		default:
			continue
		}
		sidecars = append(sidecars, s.NewSidecar(o))
	}
	return sidecars
}
