// Package objects reads the workloads, the RBAC and the drivers of some manifests as the API's types.
package objects

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"go.yaml.in/yaml/v3"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/manifest"
)

// The kinds of workloads.
const (
	Deployment  = "Deployment"
	StatefulSet = "StatefulSet"
	DaemonSet   = "DaemonSet"
	Pod         = "Pod"
)

// Workload has the fields of a Deployment, a StatefulSet or a DaemonSet that say which pods it runs. A Pod is its own template.
type Workload struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata"`
	Spec              struct {
		Replicas             *int32                         `json:"replicas"`
		Selector             *metav1.LabelSelector          `json:"selector"`
		Template             corev1.PodTemplateSpec         `json:"template"`
		Strategy             appsv1.DeploymentStrategy      `json:"strategy"`
		UpdateStrategy       appsv1.DaemonSetUpdateStrategy `json:"updateStrategy"`
		VolumeClaimTemplates []corev1.PersistentVolumeClaim `json:"volumeClaimTemplates"`
	} `json:"spec"`
}

func (w Workload) String() string { return w.Kind + "/" + w.Name + " in " + w.Namespace }

// Replicas is how many pods it wants. A DaemonSet counts as one.
func (w Workload) Replicas() int32 { return ptr.Deref(w.Spec.Replicas, 1) }

// RunsOldAndNewPods reports whether an update starts a new pod while an old one still runs.
func (w Workload) RunsOldAndNewPods() bool {
	if w.Kind != Deployment || w.Replicas() == 0 {
		return w.Replicas() > 1
	}
	// Even without a surge, a new pod starts while the old one is terminating.
	return w.Spec.Strategy.Type != appsv1.RecreateDeploymentStrategyType
}

// ServiceAccount returns the name that a pod runs under.
func ServiceAccount(pod *corev1.PodSpec) string {
	return cmp.Or(pod.ServiceAccountName, pod.DeprecatedServiceAccount, "default")
}

// Set is what some manifests hold. Every object that needs a namespace has one.
type Set struct {
	Workloads           []Workload
	ServiceAccounts     []corev1.ServiceAccount
	Roles               []rbacv1.Role
	ClusterRoles        []rbacv1.ClusterRole
	RoleBindings        []rbacv1.RoleBinding
	ClusterRoleBindings []rbacv1.ClusterRoleBinding
	CSIDrivers          []storagev1.CSIDriver
	Classes             []storagev1.StorageClass
}

// Read puts the objects that name no namespace into the given one.
func Read(input []byte, namespace string) (*Set, error) {
	file, err := manifest.Parse(input)
	if err != nil {
		return nil, err
	}
	set := &Set{}
	return set, set.addAll(file.Docs, namespace)
}

func (s *Set) addAll(nodes []*yaml.Node, namespace string) error {
	var errs []error
	for _, n := range nodes {
		switch kind := manifest.Text(n, "kind"); {
		case n.Kind == yaml.SequenceNode:
			errs = append(errs, s.addAll(n.Content, namespace))
		case strings.HasSuffix(kind, "List"):
			errs = append(errs, s.addAll(manifest.Items(n, "items"), namespace))
		case kind != "":
			fields, err := manifest.Decode[map[string]any](n)
			errs = append(errs, err, s.add(&unstructured.Unstructured{Object: fields}, namespace))
		}
	}
	return errors.Join(errs...)
}

func (s *Set) add(o *unstructured.Unstructured, namespace string) error {
	namespace = cmp.Or(o.GetNamespace(), namespace)
	switch o.GetKind() {
	case Pod:
		template := map[string]any{"metadata": o.Object["metadata"], "spec": o.Object["spec"]}
		o.Object["spec"] = map[string]any{"template": template}
		return convert(o, namespace, &s.Workloads)
	case Deployment, StatefulSet, DaemonSet:
		return convert(o, namespace, &s.Workloads)
	case "ServiceAccount":
		return convert(o, namespace, &s.ServiceAccounts)
	case "Role":
		return convert(o, namespace, &s.Roles)
	case "RoleBinding":
		return convert(o, namespace, &s.RoleBindings)
	case "ClusterRole":
		return convert(o, "", &s.ClusterRoles)
	case "ClusterRoleBinding":
		return convert(o, "", &s.ClusterRoleBindings)
	case "CSIDriver":
		return convert(o, "", &s.CSIDrivers)
	case "StorageClass":
		return convert(o, "", &s.Classes)
	}
	return nil
}

func convert[T any](o *unstructured.Unstructured, namespace string, into *[]T) error {
	o.SetNamespace(namespace)
	var typed T
	if err := runtime.DefaultUnstructuredConverter.FromUnstructured(o.Object, &typed); err != nil {
		return fmt.Errorf("%s/%s is not valid: %w", o.GetKind(), o.GetName(), err)
	}
	*into = append(*into, typed)
	return nil
}
