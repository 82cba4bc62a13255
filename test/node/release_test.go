//go:build node

package node

import (
	"fmt"
	"net/url"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// baseValues are what the confined node asks of any release: its network has no Services and no pod addresses.
const baseValues = `
image: {repository: ` + sidecarRepo + `, tag: ` + sidecarTag + `, pullPolicy: Never}
hostNetwork: true
extraEnv:
  - {name: KUBERNETES_SERVICE_HOST, value: "{apiHost}"}
  - {name: KUBERNETES_SERVICE_PORT, value: "{apiPort}"}
driver:
  name: "{driver}"
  image: ` + driverImage + `
  args: ["--name={driver}", --state-dir=/backend, --node-id=$(NODE_NAME), "--topology={zoneKey}=a", "--capabilities={capabilities}"]
  volumeMounts: [{name: backend, mountPath: /backend}]
extraVolumes: [{name: backend, hostPath: {path: "{backend}"}}]
csiDriver: {create: true}
storageClasses: [{name: "{namespace}", volumeBindingMode: WaitForFirstConsumer, allowVolumeExpansion: true}]
`

// release is the chart, installed for a driver of its own. The controller plugin runs
// in the chart's pods and the node plugin in this process; a folder is their backend.
type release struct {
	*harness.Scenario
	values string
}

func newRelease(t *testing.T, cluster *harness.Cluster, id string, attach bool) release {
	t.Parallel()
	s := cluster.Scenario(t, harness.Setup{ID: id})
	s.Timeout = 90 * time.Second
	config := testdriver.Config{Name: s.DriverName, Dir: s.Dir + "/backend", Persist: true}
	config.Capabilities = testdriver.CapTopology | testdriver.CapNodeExpand
	capabilities := "capacity,expand,node-expand"
	if attach {
		config.Capabilities |= testdriver.CapPublish
		capabilities += ",publish,list"
	}
	var err error
	s.Driver, err = testdriver.New(config)
	s.Must(err)
	// The controller plugin may run as another user.
	s.Must(os.Chmod(config.Dir, 0o777))
	register(s, s.NewSocket(testdriver.Endpoint{NodeID: nodeName, Topology: map[string]string{s.ZoneKey: "a"}}).Path)

	api, err := url.Parse(cluster.Config.Host)
	s.Must(err)
	r := release{s, write(s, "base.yaml", strings.NewReplacer(
		"{apiHost}", api.Hostname(), "{apiPort}", api.Port(), "{driver}", s.DriverName, "{zoneKey}", s.ZoneKey,
		"{capabilities}", capabilities, "{backend}", config.Dir, "{namespace}", s.Namespace,
	).Replace(baseValues))}
	t.Cleanup(func() {
		if !t.Failed() {
			return
		}
		for _, pod := range r.pods("") {
			for _, container := range pod.Spec.Containers {
				t.Logf("log of %s/%s:\n%s", pod.Name, container.Name, containerLog(s, &pod, container.Name))
			}
		}
	})
	return r
}

// apply installs or upgrades the release, and waits until only its new pods are left, ready.
func (r release) apply(replicas int, values string) (pods []corev1.Pod) {
	r.T.Helper()
	r.Helm("upgrade", "--install", "x", "charts/outrigger", "--values", r.values, "--values", write(r.Scenario, "values.yaml", values),
		"--wait", "--timeout", r.Timeout.String())
	r.Until("the release's pods to be ready", func() bool {
		pods = r.pods("app.kubernetes.io/name=outrigger")
		for _, pod := range pods {
			if pod.DeletionTimestamp != nil || !ready(&pod) || !strings.Contains(r.log(&pod), `"Ready"`) {
				return false
			}
		}
		return len(pods) == replicas
	})
	return pods
}

func (r release) pods(selector string) []corev1.Pod {
	list, err := r.Client.CoreV1().Pods(r.Namespace).List(r.Ctx, metav1.ListOptions{LabelSelector: selector})
	r.Must(err)
	return list.Items
}

func (r release) log(pod *corev1.Pod) string { return containerLog(r.Scenario, pod, "outrigger") }

// expectQuiet fails if a sidecar has restarted, or logged an error or a warning.
func (r release) expectQuiet() {
	r.T.Helper()
	for _, pod := range r.pods("app.kubernetes.io/name=outrigger") {
		if loud := regexp.MustCompile(`(?m)^[EW]\d{4} .*|WARNING.*`).FindAllString(r.log(&pod), -1); loud != nil {
			r.T.Errorf("%s logged:\n%s", pod.Name, strings.Join(loud, "\n"))
		}
		for _, status := range pod.Status.ContainerStatuses {
			if status.RestartCount > 0 {
				r.T.Errorf("%s/%s restarted: %v", pod.Name, status.Name, status.LastTerminationState)
			}
		}
	}
}

func ready(pod *corev1.Pod) bool {
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodReady {
			return condition.Status == corev1.ConditionTrue
		}
	}
	return false
}

// shell is a pod that runs a script with a claim's volume at /data. $UID is the pod's.
func shell(script string) corev1.PodSpec {
	return corev1.PodSpec{
		HostNetwork: true, TerminationGracePeriodSeconds: new(int64(1)), AutomountServiceAccountToken: new(false),
		Containers: []corev1.Container{
			{
				Name:    "app",
				Image:   busyboxImage,
				Command: []string{"sh", "-ec", script},
				Env: []corev1.EnvVar{
					{Name: "UID", ValueFrom: &corev1.EnvVarSource{FieldRef: &corev1.ObjectFieldSelector{FieldPath: "metadata.uid"}}},
				},
				VolumeMounts: []corev1.VolumeMount{{Name: "data", MountPath: "/data"}},
			},
		},
	}
}

// launch creates a pod that runs a script once, with a claim.
func (r release) launch(claim *corev1.PersistentVolumeClaim, script string) *corev1.Pod {
	r.T.Helper()
	pod := &corev1.Pod{ObjectMeta: r.Meta(claim.Name), Spec: shell(script)}
	pod.Spec.RestartPolicy = corev1.RestartPolicyNever
	pod.Spec.Volumes = []corev1.Volume{{Name: "data", VolumeSource: corev1.VolumeSource{
		PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name},
	}}}
	r.Create(pod)
	return pod
}

// signal sends a signal to a container of a pod, behind the kubelet's back.
func (r release) signal(pod *corev1.Pod, container, signal string) {
	r.T.Helper()
	id := strings.TrimPrefix(statusOf(pod, container).ContainerID, "containerd://")
	r.Output(ctr(r.Scenario, "tasks", "kill", "--signal="+signal, id))
}

func statusOf(pod *corev1.Pod, container string) corev1.ContainerStatus {
	for _, status := range pod.Status.ContainerStatuses {
		if status.Name == container {
			return status
		}
	}
	return corev1.ContainerStatus{}
}

// run runs a script in a pod that uses a claim, removes the pod, and returns what it printed.
func (r release) run(claim *corev1.PersistentVolumeClaim, script string) string {
	r.T.Helper()
	pod := r.launch(claim, script)
	r.WaitFor(pod, "to succeed", func() bool { return pod.Status.Phase == corev1.PodSucceeded })
	output := containerLog(r.Scenario, pod, "app")
	r.Delete(pod)
	r.WaitGone(pod)
	return output
}

// uninstall follows docs/uninstall.md from its last step, and checks that nothing is left.
func (r release) uninstall(leftByHelm ...string) {
	r.T.Helper()
	r.Helm("uninstall", "x", "--wait")
	r.Until("the pods to go", func() bool { return len(r.pods("")) == 0 })
	r.Kubectl(append([]string{"delete"}, leftByHelm...)...)

	const namespaced = "all,configmaps,secrets,serviceaccounts,roles,rolebindings,leases,pdb,pvc,csistoragecapacities,controllerrevisions"
	r.Eventually("nothing to be left", func() error {
		left := r.Kubectl("get", namespaced, "--output=name")
		for name := range strings.Lines(r.Kubectl("get", "clusterroles,clusterrolebindings,csidrivers,storageclasses", "--output=name",
			"--selector=app.kubernetes.io/instance=x")) {
			if strings.Contains(name, r.Namespace) {
				left += name
			}
		}
		if left != "configmap/kube-root-ca.crt\nserviceaccount/default\n" {
			return fmt.Errorf("left are:\n%s", left)
		}
		return nil
	})
	mounts, err := os.ReadFile("/proc/self/mountinfo")
	r.Must(err)
	if strings.Contains(string(mounts), r.Dir+"/backend") {
		r.T.Errorf("a volume is still mounted:\n%s", mounts)
	}
}
