package doctor

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/grants"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/objects"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/sidecars"
)

// workload is some pods that run sidecars.
type workload struct {
	kind     string
	meta     metav1.ObjectMeta
	selector labels.Selector
	template corev1.PodTemplateSpec
	wanted   int
	// pods are those that exist, and former those that a preview has taken away.
	pods, former []corev1.Pod
}

func (w *workload) String() string { return w.kind + "/" + w.meta.Name + " in " + w.meta.Namespace }

// AddWorkload adds a Deployment or the like, if it has a sidecar or is a node plugin. Call it after the pods were read.
func (in *Installation) AddWorkload(
	kind string, meta metav1.ObjectMeta, of *metav1.LabelSelector, pod corev1.PodTemplateSpec, wanted int32,
) {
	if isNodePlugin(&pod.Spec) {
		in.nodePlugins = append(in.nodePlugins, pod.Spec)
	}
	selector, err := metav1.LabelSelectorAsSelector(of)
	if err != nil || !HasSidecar(&pod.Spec) {
		return
	}
	w := &workload{kind: kind, meta: meta, selector: selector, template: pod, wanted: int(wanted)}
	w.pods = slices.DeleteFunc(slices.Clone(in.Pods), func(p corev1.Pod) bool { return !w.owns(p) })
	in.workloads = append(in.workloads, w)
}

func isNodePlugin(pod *corev1.PodSpec) bool {
	return slices.ContainsFunc(sidecars.Of(pod), sidecars.Container.IsRegistrar)
}

func (w *workload) owns(pod corev1.Pod) bool {
	return pod.Namespace == w.meta.Namespace && w.selector.Matches(labels.Set(pod.Labels))
}

// allWorkloads has one more for each pod that belongs to none.
func (in *Installation) allWorkloads() []*workload {
	all := slices.Clone(in.workloads)
	for _, pod := range in.Pods {
		if !slices.ContainsFunc(in.workloads, func(w *workload) bool { return w.owns(pod) }) {
			template := corev1.PodTemplateSpec{ObjectMeta: pod.ObjectMeta, Spec: pod.Spec}
			all = append(all, &workload{kind: objects.Pod, meta: pod.ObjectMeta, template: template, pods: []corev1.Pod{pod}})
		}
	}
	return all
}

// sidecarsOf goes by a workload's pods, or with none by those that it will get.
func (in *Installation) sidecarsOf(w *workload) (found []Sidecar) {
	if len(w.pods) == 0 {
		for _, s := range w.sidecarsIn(&w.template.Spec) {
			s.Replicas = w.wanted
			found = append(found, in.asAdmitted(s))
		}
	}
	for _, pod := range w.pods {
		for _, s := range w.sidecarsIn(&pod.Spec) {
			isSame := func(other Sidecar) bool {
				return other.Container == s.Container && other.Sidecar == s.Sidecar && slices.Equal(other.words, s.words)
			}
			if i := slices.IndexFunc(found, isSame); i >= 0 {
				found[i].Replicas++
			} else {
				found = append(found, s)
			}
		}
	}
	return found
}

func (w *workload) sidecarsIn(pod *corev1.PodSpec) (found []Sidecar) {
	for _, c := range slices.Concat(pod.InitContainers, pod.Containers) {
		if s := readSidecar(c, w.meta.Namespace); len(s.Roles) > 0 {
			s.of, s.Workload, s.account = w, w.String(), grants.Account{Namespace: w.meta.Namespace, Name: objects.ServiceAccount(pod)}
			found = append(found, s)
		}
	}
	return found
}
