package diagnose

import (
	"fmt"
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/utils/ptr"
)

// Workload is a StatefulSet or a Deployment.
type Workload struct {
	Ref      Ref
	Selector *metav1.LabelSelector
	Replicas int
	// Template is the pod that it makes.
	Template corev1.PodSpec
}

// StatefulSetAsWorkload keeps what a diagnosis needs.
func StatefulSetAsWorkload(set appsv1.StatefulSet) Workload {
	// A claim template replaces the volume of its name.
	template := *set.Spec.Template.Spec.DeepCopy()
	for _, claim := range set.Spec.VolumeClaimTemplates {
		template.Volumes = slices.DeleteFunc(template.Volumes, func(v corev1.Volume) bool { return v.Name == claim.Name })
	}
	return Workload{Ref{StatefulSets, set.Namespace, set.Name}, set.Spec.Selector, int(ptr.Deref(set.Spec.Replicas, 1)), template}
}

// DeploymentAsWorkload keeps what a diagnosis needs.
func DeploymentAsWorkload(d appsv1.Deployment) Workload {
	return Workload{Ref{Deployments, d.Namespace, d.Name}, d.Spec.Selector, int(ptr.Deref(d.Spec.Replicas, 1)), d.Spec.Template.Spec}
}

// workload diagnoses each pod of a workload, or while it has none, the claims that they would name.
func (w *walk) workload(load *Workload) {
	pods := w.podsOf(load)
	w.step(kindWords()[load.Ref.Kind], load.Ref.Namespace+"/"+load.Ref.Name, "%d of %d pods", len(pods), load.Replicas)
	for _, pod := range pods {
		w.part(Ref{Pods, pod.Namespace, pod.Name}, func(p *walk) { p.pod(pod) })
	}
	for _, volume := range load.Template.Volumes {
		if len(pods) > 0 || volume.PersistentVolumeClaim == nil {
			continue
		}
		ref := Ref{Claims, load.Ref.Namespace, volume.PersistentVolumeClaim.ClaimName}
		w.part(ref, func(p *walk) { p.claimOfPod(ref, nil) })
	}
	if len(pods) < load.Replicas && w.verdict() == OK && w.read(Pods) {
		w.find(Waiting, "PodPending", fmt.Sprintf("It has %d of its %d pods, and nothing was found wrong with their volumes.",
			len(pods), load.Replicas), describeWorkload.with(load.Ref.Namespace))
	}
}

// podsOf returns the unfinished pods that a workload selects.
func (v *view) podsOf(load *Workload) (pods []*corev1.Pod) {
	selector, err := metav1.LabelSelectorAsSelector(load.Selector)
	if err != nil {
		return nil // the API server accepts no such selector
	}
	for i := range v.Pods {
		pod := &v.Pods[i]
		isLatestCopy := v.pods[Ref{Pods, load.Ref.Namespace, pod.Name}] == pod
		if isLatestCopy && !hasFinished(pod) && selector.Matches(labels.Set(pod.Labels)) {
			pods = append(pods, pod)
		}
	}
	return pods
}

// part diagnoses one object of a workload on its own. Each finding names that object, or the claim that it is about.
func (w *walk) part(object Ref, diagnosis func(*walk)) {
	p := &walk{view: w.view, subject: Ref{Kind: object.Kind, Name: object.Name}}
	diagnosis(p)
	w.path, w.findings = appendNew(w.path, p.path...), appendNew(w.findings, p.findings...)
}

func appendNew[T comparable](all []T, more ...T) []T {
	for _, item := range more {
		if !slices.Contains(all, item) {
			all = append(all, item)
		}
	}
	return all
}
