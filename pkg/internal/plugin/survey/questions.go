package survey

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/pager"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/doctor"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/places"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Explain diagnoses one workload, pod, claim, PV or snapshot.
func (s *Survey) Explain(ctx context.Context, target diagnose.Ref) (diagnose.Report, error) {
	if err := s.fetch(ctx, target); err != nil {
		return diagnose.Report{}, err
	}
	core := s.client.CoreV1()
	isDeletedClaim := !s.state.Exists[target] && target.Kind == diagnose.Claims
	if isDeletedClaim {
		// Its volume may still be there, in the trash.
		read(ctx, s, diagnose.Volumes, &s.state.Volumes, core.PersistentVolumes().List, "")
	}
	namespace := target.Namespace
	if target.Kind == diagnose.Volumes && len(s.state.Volumes) > 0 && s.state.Volumes[0].Spec.ClaimRef != nil {
		namespace = s.state.Volumes[0].Spec.ClaimRef.Namespace
	}
	if target.Kind == diagnose.Snapshots {
		s.readAroundSnapshots(ctx, namespace)
		read(ctx, s, diagnose.Claims, &s.state.Claims, core.PersistentVolumeClaims(namespace).List, "")
	} else if namespace != "" {
		read(ctx, s, diagnose.Pods, &s.state.Pods, core.Pods(namespace).List, "")
		s.readTenantEvents(ctx, namespace)
	}
	s.readShared(ctx)
	var report diagnose.Report
	var found bool
	again := func() []diagnose.Ref {
		report, found = diagnose.Explain(&s.state, target)
		return report.Wants
	}
	s.fetchWanted(ctx, again)
	if slices.ContainsFunc(report.Path, func(step diagnose.Step) bool { return step.Kind == "volume" }) {
		if !isDeletedClaim {
			s.readOtherVolumes(ctx)
		}
		s.readVolumeEvents(ctx)
		s.readAllNodes(ctx)
		s.fetchWanted(ctx, again)
	}
	if s.err == nil && !found {
		return report, fmt.Errorf("there is no %s", target)
	}
	return report, s.err
}

func (s *Survey) readTenantEvents(ctx context.Context, namespace string) {
	for _, fields := range []string{"involvedObject.kind=PersistentVolumeClaim", "reason=FailedMount", "reason=FailedMapVolume",
		"reason=FailedAttachVolume", "reason=SuccessfulAttachVolume"} {
		read(ctx, s, diagnose.Events, &s.state.Events, s.client.CoreV1().Events(namespace).List, fields)
	}
}

// readVolumeEvents reads the events of objects without a namespace, which go to "default".
func (s *Survey) readVolumeEvents(ctx context.Context) {
	for _, kind := range []string{"PersistentVolume", "VolumeAttachment"} {
		read(ctx, s, diagnose.Events, &s.state.Events, s.client.CoreV1().Events(metav1.NamespaceDefault).List, "involvedObject.kind="+kind)
	}
}

// Status describes every driver, for one namespace or, with "", for all.
func (s *Survey) Status(ctx context.Context, namespace string) (diagnose.Status, error) {
	core := s.client.CoreV1()
	claims, err := List[corev1.PersistentVolumeClaim](ctx, core.PersistentVolumeClaims(namespace).List, metav1.ListOptions{})
	if err != nil {
		if apierrors.IsForbidden(err) && namespace == "" {
			err = fmt.Errorf("%w; pass -n to see one namespace", err)
		}
		return diagnose.Status{}, err
	}
	s.state.Claims = claims
	read(ctx, s, diagnose.Volumes, &s.state.Volumes, core.PersistentVolumes().List, "")
	// Of a large cluster's pods, only those that wait or that may hold a deleted claim matter.
	read(ctx, s, diagnose.Pods, &s.state.Pods, core.Pods(namespace).List, "status.phase=Pending")
	done := map[string]bool{}
	for _, c := range s.state.Claims {
		if c.DeletionTimestamp != nil && !done[c.Namespace] {
			done[c.Namespace] = true
			read(ctx, s, diagnose.Pods, &s.state.Pods, core.Pods(c.Namespace).List, "status.phase!=Pending")
		}
	}
	s.readTenantEvents(ctx, namespace)
	s.readVolumeEvents(ctx)
	s.readSnapshots(ctx, namespace)
	s.readAllNodes(ctx)
	s.readShared(ctx)
	var status diagnose.Status
	s.fetchWanted(ctx, func() []diagnose.Ref {
		status = diagnose.Summarize(&s.state, namespace)
		return status.Wants
	})
	return status, s.err
}

// Names lists the objects of a kind that match a field selector, in a namespace or, with "", in all.
func (s *Survey) Names(ctx context.Context, kind diagnose.Kind, namespace, fields string) ([]diagnose.Ref, error) {
	group := corev1.SchemeGroupVersion
	switch kind {
	case diagnose.CSIDrivers:
		group = storagev1.SchemeGroupVersion
	case diagnose.Snapshots:
		group = snapshotv1.SchemeGroupVersion
	case diagnose.StatefulSets, diagnose.Deployments:
		group = appsv1.SchemeGroupVersion
	}
	resource := s.meta.Resource(group.WithResource(string(kind))).Namespace(namespace)
	objects, err := List[metav1.PartialObjectMetadata](ctx, resource.List, metav1.ListOptions{FieldSelector: fields})
	var refs []diagnose.Ref
	for _, o := range objects {
		refs = append(refs, diagnose.Ref{Kind: kind, Namespace: o.Namespace, Name: o.Name})
	}
	return refs, err
}

// Locate finds the one namespace that has an object of this name.
func (s *Survey) Locate(ctx context.Context, target diagnose.Ref) (diagnose.Ref, error) {
	refs, err := s.Names(ctx, target.Kind, "", "metadata.name="+target.Name)
	switch {
	case err != nil:
		return target, err
	case len(refs) == 0:
		return target, fmt.Errorf("there is no %s in any namespace", target)
	case len(refs) > 1:
		var namespaces []string
		for _, ref := range refs {
			namespaces = append(namespaces, ref.Namespace)
		}
		return target, fmt.Errorf("there is a %s in each of %s; choose one with -n", target, strings.Join(namespaces, ", "))
	}
	return refs[0], nil
}

// Trash lists the PVs that are in their delete-after period.
func (s *Survey) Trash(ctx context.Context) ([]corev1.PersistentVolume, error) {
	volumes, err := AllVolumes(ctx, s.client)
	return slices.DeleteFunc(volumes, func(pv corev1.PersistentVolume) bool { return !cluster.IsTrashed(&pv) }), err
}

// OwnerExists reports whether an object is known to exist, and is not being deleted.
func (s *Survey) OwnerExists(ctx context.Context, mapper meta.RESTMapper, namespace string, owner metav1.OwnerReference) bool {
	mapping, err := mapper.RESTMapping(schema.FromAPIVersionAndKind(owner.APIVersion, owner.Kind).GroupKind())
	if err != nil {
		return false
	}
	if mapping.Scope.Name() == meta.RESTScopeNameRoot {
		namespace = ""
	}
	found, err := s.meta.Resource(mapping.Resource).Namespace(namespace).Get(ctx, owner.Name, metav1.GetOptions{})
	return err == nil && found.UID == owner.UID && found.DeletionTimestamp == nil
}

// AllVolumes lists the PVs of every driver.
func AllVolumes(ctx context.Context, client kubernetes.Interface) ([]corev1.PersistentVolume, error) {
	return List[corev1.PersistentVolume](ctx, client.CoreV1().PersistentVolumes().List, metav1.ListOptions{})
}

// Places reads which PVs share their storage. A user who may not list PVs gets only what the marks on each one tell.
func Places(ctx context.Context, client kubernetes.Interface) (*places.Index, error) {
	pvs, err := AllVolumes(ctx, client)
	if err != nil && !apierrors.IsForbidden(err) {
		return nil, err
	}
	classes, err := List[storagev1.StorageClass](ctx, client.StorageV1().StorageClasses().List, metav1.ListOptions{})
	if err != nil && !apierrors.IsForbidden(err) {
		return nil, err
	}
	return places.New(pvs, classes, time.Now()), nil
}

// readOtherVolumes lists all PVs if one that was read is retained, since any of them may have its storage.
func (s *Survey) readOtherVolumes(ctx context.Context) {
	isRetained := func(pv corev1.PersistentVolume) bool {
		return pv.Status.Phase != corev1.VolumeBound && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
	}
	if !slices.ContainsFunc(s.state.Volumes, isRetained) {
		return
	}
	var all []corev1.PersistentVolume
	read(ctx, s, diagnose.Volumes, &all, s.client.CoreV1().PersistentVolumes().List, "")
	if len(all) > 0 {
		s.state.Volumes = all
	}
}

const snapshotClasses diagnose.Kind = "volumesnapshotclasses"

// Installation reads what a check-up needs.
func (s *Survey) Installation(ctx context.Context) (*doctor.Installation, error) {
	in := &doctor.Installation{ClusterState: &s.state}
	storage, rbac, volumeEvents := s.client.StorageV1(), s.client.RbacV1(), s.client.CoreV1().Events(metav1.NamespaceDefault)
	read(ctx, s, diagnose.Classes, &s.state.Classes, storage.StorageClasses().List, "")
	read(ctx, s, diagnose.CSIDrivers, &s.state.CSIDrivers, storage.CSIDrivers().List, "")
	read(ctx, s, diagnose.Events, &s.state.Events, volumeEvents.List, "reason="+wellknown.ReasonRivalDetected)
	read(ctx, s, doctor.RBAC, &in.Roles, rbac.Roles("").List, "")
	read(ctx, s, doctor.RBAC, &in.ClusterRoles, rbac.ClusterRoles().List, "")
	read(ctx, s, doctor.RBAC, &in.RoleBindings, rbac.RoleBindings("").List, "")
	read(ctx, s, doctor.RBAC, &in.ClusterRoleBindings, rbac.ClusterRoleBindings().List, "")
	s.readSidecarPods(ctx)
	s.readWorkloads(ctx, in)
	s.readJournals(ctx)
	s.readLeases(ctx)
	var classes []snapshotv1.VolumeSnapshotClass
	in.LacksSnapshotCRDs = !read(ctx, s, snapshotClasses, &classes, s.snapshots.VolumeSnapshotClasses().List, "")
	isServed := func(version string) bool { return s.servesGroupsAs(ctx, version) }
	in.HasOnlyOldGroups = isServed("v1beta1") && !slices.ContainsFunc(cluster.GroupSnapshotVersions(), isServed)
	return in, s.err
}

func (s *Survey) servesGroupsAs(ctx context.Context, version string) bool {
	return s.client.Discovery().RESTClient().Get().AbsPath("/apis", groupv1.GroupName, version).Do(ctx).Error() == nil
}

// readSidecarPods keeps few of a large cluster's pods.
func (s *Survey) readSidecarPods(ctx context.Context) {
	pods := pager.New(func(ctx context.Context, o metav1.ListOptions) (runtime.Object, error) {
		return s.client.CoreV1().Pods("").List(ctx, o)
	})
	unfinished := metav1.ListOptions{FieldSelector: "status.phase!=Succeeded,status.phase!=Failed"}
	s.note(diagnose.Pods, pods.EachListItem(ctx, unfinished, func(o runtime.Object) error {
		if pod := o.(*corev1.Pod); doctor.HasSidecar(&pod.Spec) {
			s.state.Pods = append(s.state.Pods, *pod.DeepCopy())
		}
		return nil
	}))
}

func (s *Survey) readWorkloads(ctx context.Context, in *doctor.Installation) {
	var deployments []appsv1.Deployment
	var statefulSets []appsv1.StatefulSet
	var daemonSets []appsv1.DaemonSet
	apps := s.client.AppsV1()
	read(ctx, s, "deployments", &deployments, apps.Deployments("").List, "")
	read(ctx, s, "statefulsets", &statefulSets, apps.StatefulSets("").List, "")
	read(ctx, s, "daemonsets", &daemonSets, apps.DaemonSets("").List, "")
	for _, d := range deployments {
		in.AddWorkload("Deployment", d.ObjectMeta, d.Spec.Selector, d.Spec.Template, ptr.Deref(d.Spec.Replicas, 1))
	}
	for _, set := range statefulSets {
		in.AddWorkload("StatefulSet", set.ObjectMeta, set.Spec.Selector, set.Spec.Template, ptr.Deref(set.Spec.Replicas, 1))
	}
	for _, set := range daemonSets {
		in.AddWorkload("DaemonSet", set.ObjectMeta, set.Spec.Selector, set.Spec.Template, set.Status.DesiredNumberScheduled)
	}
}
