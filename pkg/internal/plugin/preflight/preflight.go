// Package preflight compares migrated manifests with the live cluster. All its writes are dry runs.
package preflight

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/util/retry"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/doctor"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/objects"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/sidecars"
)

// Report is what applying some manifests would do.
type Report struct {
	Workloads []Outcome
	Findings  []doctor.Finding
	Unread    []string
}

// Outcome says in words what would become of one workload's pods.
type Outcome struct{ Workload, Effect string }

type comparison struct {
	Report
	client kubernetes.Interface
	set    *objects.Set
}

// Check tells whether the manifests' pods would start, which would restart, and whether two controllers could overlap.
func Check(ctx context.Context, client kubernetes.Interface, in *doctor.Installation, set *objects.Set) (Report, error) {
	c := &comparison{Report: Report{Unread: in.UnreadKinds()}, client: client, set: set}
	for _, w := range set.Workloads {
		effect, err := c.compare(ctx, w)
		if err != nil {
			return Report{}, fmt.Errorf("comparing %s: %w", w, err)
		}
		c.Workloads = append(c.Workloads, Outcome{w.String(), effect})
	}
	c.Findings = append(c.Findings, doctor.Preview(in, set)...)
	return c.Report, nil
}

func (c *comparison) find(code, why, fix string) {
	c.Findings = append(c.Findings, doctor.Finding{Code: code, Why: why, Fix: fix})
}

// isDenied tells what the user may not do from what admission refuses, which is Forbidden too.
func isDenied(err error) bool {
	return apierrors.IsForbidden(err) && strings.Contains(err.Error(), `" cannot `)
}

func (c *comparison) compare(ctx context.Context, w objects.Workload) (effect string, err error) {
	if w.Kind == objects.Pod {
		return "not compared", nil
	}
	var changes bool
	err = retry.RetryOnConflict(retry.DefaultRetry, func() (err error) {
		changes, err = c.tryUpdate(ctx, w)
		return err
	})
	switch {
	case apierrors.IsNotFound(err):
		c.find("NotInstalled", fmt.Sprintf("The cluster has no %s, so the result would add pods and replace none.", w),
			"If the driver runs in another namespace, pass -n. If this is its first installation, go ahead.")
		return "would be created", nil
	case isDenied(err):
		return "", fmt.Errorf("%w; a dry run needs the same permission as the update", err)
	case apierrors.IsInvalid(err) || apierrors.IsForbidden(err) || apierrors.IsBadRequest(err):
		c.find("UpdateRefused", fmt.Sprintf("The API server would refuse %s: %v", w, err), "Correct the input, and check again.")
		return "would be refused", nil
	case err != nil:
		return "", err
	case !changes:
		return "its pods stay", nil
	}
	if w.Kind == objects.DaemonSet || slices.ContainsFunc(sidecars.Of(&w.Spec.Template.Spec), sidecars.Container.IsRegistrar) {
		c.find("NodePluginRestarts", fmt.Sprintf("The pods of %s would be replaced. With some drivers that breaks every mount on the node.", w),
			"Unless you mean to change it, use the manifests that are installed as the input, without --node-plugins. "+
				"Otherwise drain each node before its pod restarts.")
	}
	if w.Spec.UpdateStrategy.Type == appsv1.OnDeleteDaemonSetStrategyType {
		return "its pods change when you delete them", c.tryPod(ctx, w)
	}
	return "its pods restart", c.tryPod(ctx, w)
}

func (c *comparison) tryUpdate(ctx context.Context, w objects.Workload) (changes bool, _ error) {
	apps := c.client.AppsV1()
	switch w.Kind {
	case objects.Deployment:
		return tryTemplate(ctx, apps.Deployments(w.Namespace), w, func(o *appsv1.Deployment) *corev1.PodTemplateSpec { return &o.Spec.Template })
	case objects.StatefulSet:
		templateOf := func(o *appsv1.StatefulSet) *corev1.PodTemplateSpec { return &o.Spec.Template }
		return tryTemplate(ctx, apps.StatefulSets(w.Namespace), w, templateOf)
	}
	return tryTemplate(ctx, apps.DaemonSets(w.Namespace), w, func(o *appsv1.DaemonSet) *corev1.PodTemplateSpec { return &o.Spec.Template })
}

type updater[T any] interface {
	Get(context.Context, string, metav1.GetOptions) (*T, error)
	Update(context.Context, *T, metav1.UpdateOptions) (*T, error)
}

// tryTemplate has the API server fill in a template's defaults, without which it cannot be compared with the live one.
func tryTemplate[T any](
	ctx context.Context, client updater[T], w objects.Workload, templateOf func(*T) *corev1.PodTemplateSpec,
) (changes bool, _ error) {
	live, err := client.Get(ctx, w.Name, metav1.GetOptions{})
	if err != nil {
		return false, err
	}
	template := templateOf(live)
	before := template.DeepCopy()
	// An apply keeps the labels and annotations that others have added, such as that of `kubectl rollout restart`.
	template.Labels = merged(before.Labels, w.Spec.Template.Labels)
	template.Annotations = merged(before.Annotations, w.Spec.Template.Annotations)
	template.Spec = w.Spec.Template.Spec
	updated, err := client.Update(ctx, live, metav1.UpdateOptions{DryRun: []string{metav1.DryRunAll}})
	if err != nil {
		return false, err
	}
	return !equality.Semantic.DeepEqual(before, templateOf(updated)), nil
}

func merged(live, applied map[string]string) map[string]string {
	all := map[string]string{}
	maps.Copy(all, live)
	maps.Copy(all, applied)
	return all
}

// tryPod asks admission about a workload's next pod.
func (c *comparison) tryPod(ctx context.Context, w objects.Workload) error {
	template := w.Spec.Template.DeepCopy()
	pod := &corev1.Pod{Spec: template.Spec}
	pod.GenerateName, pod.Labels, pod.Annotations = w.Name+"-", template.Labels, template.Annotations
	for _, claim := range w.Spec.VolumeClaimTemplates {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: claim.Name, VolumeSource: source})
	}
	_, err := c.client.CoreV1().Pods(w.Namespace).Create(ctx, pod, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	switch {
	case isDenied(err) || c.awaitsAccount(w, err):
		c.Unread = append(c.Unread, "whether a pod of "+w.String()+" would be admitted")
	case apierrors.IsInvalid(err) || apierrors.IsForbidden(err) || apierrors.IsBadRequest(err):
		c.find("PodRefused", fmt.Sprintf("A new pod of %s would be refused: %v", w, err),
			"Correct the input, or what refuses the pod, and check again.")
	default:
		return err
	}
	return nil
}

// awaitsAccount reports whether a pod was refused for want of a service account that the manifests bring along.
func (c *comparison) awaitsAccount(w objects.Workload, err error) bool {
	name := objects.ServiceAccount(&w.Spec.Template.Spec)
	isItsOwn := func(a corev1.ServiceAccount) bool { return a.Namespace == w.Namespace && a.Name == name }
	isMissing := err != nil && strings.Contains(err.Error(), fmt.Sprintf("serviceaccount %q not found", name))
	return isMissing && slices.ContainsFunc(c.set.ServiceAccounts, isItsOwn)
}
