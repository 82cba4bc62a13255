package harness

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

// schedulerConfig has a name of its own, so that it leaves other scenarios' pods alone.
const schedulerConfig = `{"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration",
  "clientConnection": {"kubeconfig": %q}, "leaderElection": {"leaderElect": false}, "profiles": [{"schedulerName": %q}]}`

// StartScheduler runs kube-scheduler for the scenario's [Scenario.PendingPod]s.
func (s *Scenario) StartScheduler() {
	s.T.Helper()
	path, err := tools.Find(s.Ctx, "kube-scheduler")
	s.Must(err)
	config := filepath.Join(s.Dir, "scheduler.json")
	s.Must(os.WriteFile(config, fmt.Appendf(nil, schedulerConfig, s.Cluster.Kubeconfig, s.Namespace), 0o600))
	scheduler, err := StartProcess(exec.Command(path, "--config="+config, "--secure-port=0"), filepath.Join(s.Dir, "scheduler.log"))
	s.Must(err)
	s.T.Cleanup(scheduler.Kill)
}

// Schedulable gives a node room for pods.
func Schedulable(node *corev1.Node) {
	node.Status.Allocatable = corev1.ResourceList{corev1.ResourcePods: resource.MustParse("100")}
}

// PendingPod creates a pod that StartScheduler's scheduler puts on one of the scenario's Schedulable nodes.
func (s *Scenario) PendingPod(name string, claim *corev1.PersistentVolumeClaim, edits ...func(*corev1.Pod)) *corev1.Pod {
	s.T.Helper()
	pod := s.NewPod(name, &corev1.Node{}, claim)
	pod.Spec.SchedulerName, pod.Spec.NodeSelector = s.Namespace, map[string]string{labelScenario: s.Namespace}
	return created(s, edited(pod, edits))
}

// WaitScheduled waits for a pod to have a node, and returns its name.
func (s *Scenario) WaitScheduled(pod *corev1.Pod) string {
	s.T.Helper()
	s.WaitFor(pod, "to be scheduled", func() bool { return pod.Spec.NodeName != "" })
	return pod.Spec.NodeName
}

// WithSource has a class make clones and restores where their source is, so that their pods follow.
func WithSource(c *storagev1.StorageClass) {
	metav1.SetMetaDataAnnotation(&c.ObjectMeta, wellknown.ClassPlaceWithSource, "true")
}
