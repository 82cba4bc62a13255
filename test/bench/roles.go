package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// usesAllRoles says whether the scenario also has the resizer and the snapshotter.
func (s scenario) usesAllRoles() bool { return s.capabilities&testdriver.CapSnapshot != 0 }

// upstreamSidecars are those that anybody would deploy for the scenario's driver.
func (s scenario) upstreamSidecars() []string {
	sidecars := []string{"csi-provisioner"}
	if s.capabilities&testdriver.CapPublish != 0 {
		sidecars = append(sidecars, "csi-attacher")
	}
	if s.usesAllRoles() {
		sidecars = append(sidecars, "csi-resizer", "csi-snapshotter")
	}
	return sidecars
}

func tunedFlags(sidecar string) []string {
	workers := "--worker-threads=100"
	if sidecar == "csi-resizer" {
		workers = "--workers=100"
	}
	return []string{"--kube-api-qps=2000", "--kube-api-burst=4000", workers}
}

// rights are those that either contender needs.
func (b *bench) rights() harness.RBAC {
	if !b.scenario.usesAllRoles() && !b.usesChart() {
		return harness.OutriggerRBAC()
	}
	return harness.OutriggerRBAC(wellknown.RoleResizer, wellknown.RoleSnapshotter, wellknown.RoleAuditor, wellknown.RoleHealthMonitor).With(
		harness.Rule(storagev1.GroupName, "volumeattributesclasses", "get list watch"),
		harness.Rule("", "pods", "list watch"),
		harness.Rule(snapshotv1.GroupName, "volumesnapshotcontents volumesnapshotcontents/status", "update"),
		harness.Rule("groupsnapshot.storage.k8s.io", "*", "list watch"))
}

func (b *bench) snapshotCluster() {
	b.smallCluster()
	b.s.RunSnapshotController()
	b.snapshotClass, b.snapshots, b.contents = b.s.SnapshotClass("class"), b.s.WatchSnapshots(), b.s.WatchContents()
}

// whileAttached returns the phases that expand the named claims, snapshot them, and delete the snapshots.
func (t *trial) whileAttached(names []string) []phase {
	claims := t.s.Client.CoreV1().PersistentVolumeClaims(t.s.Namespace)
	snapshots := t.snapshotClient.VolumeSnapshots(t.s.Namespace)
	size := resource.MustParse("2Gi")
	grown := fmt.Appendf(nil, `{"spec": {"resources": {"requests": {"storage": "%s"}}}}`, &size)
	contents := make([]string, len(names))
	expand := phase{"expand", func(ctx context.Context, i int) error {
		_, err := claims.Patch(ctx, names[i], types.MergePatchType, grown, metav1.PatchOptions{})
		return err
	}, func(ctx context.Context, i int) error {
		_, err := t.claims.Await(ctx, names[i], func(c *corev1.PersistentVolumeClaim) bool { return c.Status.Capacity.Storage().Equal(size) })
		return err
	}}
	take := phase{"snapshot", func(ctx context.Context, i int) error {
		claim, _ := t.claims.Get(names[i])
		snapshot, err := snapshots.Create(ctx, t.s.NewSnapshot(names[i], claim, t.snapshotClass), metav1.CreateOptions{})
		contents[i] = harness.ContentOf(snapshot).Name
		return err
	}, func(ctx context.Context, i int) error {
		if _, err := t.contents.Await(ctx, contents[i], nil); err != nil {
			return err
		}
		_, err := t.snapshots.Await(ctx, names[i], harness.IsReady)
		return err
	}}
	drop := phase{"delete the snapshot", func(ctx context.Context, i int) error {
		return snapshots.Delete(ctx, names[i], metav1.DeleteOptions{})
	}, func(ctx context.Context, i int) error {
		if err := t.contents.AwaitGone(ctx, contents[i]); err != nil {
			return err
		}
		return t.snapshots.AwaitGone(ctx, names[i])
	}}
	return []phase{expand, take, drop}
}

// largeClusterInUse gives every volume a pod and a snapshot. All are settled, so snapshot-controller would have no work.
func (b *bench) largeClusterInUse() {
	b.s.InstallSnapshotCRDs()
	b.snapshotClass = b.s.SnapshotClass("class")
	b.largeCluster(1)
	// The API server fills its cache of a custom resource on first use, which no contender should pay for.
	cached := metav1.ListOptions{ResourceVersion: "0"}
	b.s.Eventually("the API server to have every snapshot", func() error {
		snapshots, err1 := b.snapshotClient.VolumeSnapshots(b.s.Namespace).List(b.s.Ctx, cached)
		contents, err2 := b.snapshotClient.VolumeSnapshotContents().List(b.s.Ctx, cached)
		if err := errors.Join(err1, err2); err != nil {
			return err
		}
		if have := min(len(snapshots.Items), len(contents.Items)); have != b.seeded {
			return fmt.Errorf("it has %d", have)
		}
		return nil
	})
}

// seedPod writes one with about as much in it as a small service has.
func (b *bench) seedPod(ctx context.Context, o *original, claim *corev1.PersistentVolumeClaim, node *corev1.Node) error {
	pod := b.s.NewPod(claim.Name, node, claim)
	pod.Labels = map[string]string{"app.kubernetes.io/name": "database", "app.kubernetes.io/instance": claim.Name}
	app := &pod.Spec.Containers[0]
	app.Image = "images.example.com/team/database:v1.2.3"
	app.VolumeMounts = []corev1.VolumeMount{{Name: pod.Spec.Volumes[0].Name, MountPath: "/data"}}
	app.Resources.Requests = corev1.ResourceList{"cpu": resource.MustParse("100m"), "memory": resource.MustParse("256Mi")}
	for i := range 5 {
		app.Env = append(app.Env, corev1.EnvVar{Name: fmt.Sprint("SETTING_", i), Value: "a value"})
	}
	pod, err := write(ctx, b.s.Client.CoreV1().Pods(pod.Namespace), pod, func(pod *corev1.Pod) {
		pod.Status.Phase = corev1.PodRunning
		for _, kind := range []corev1.PodConditionType{corev1.PodScheduled, corev1.PodInitialized, corev1.ContainersReady, corev1.PodReady} {
			pod.Status.Conditions = append(pod.Status.Conditions,
				corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now()})
		}
		pod.Status.ContainerStatuses = []corev1.ContainerStatus{{
			Name: app.Name, Image: app.Image, Ready: true, ContainerID: fmt.Sprintf("containerd://%x", sha256.Sum256([]byte(pod.UID))),
			State: corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: metav1.Now()}},
		}}
	})
	if err != nil {
		return err
	}
	return o.keep(ctx, b.s, "pods/"+pod.Namespace, pod)
}

// seedSnapshot writes a ready VolumeSnapshot and its content.
func (b *bench) seedSnapshot(ctx context.Context, o *original, claim *corev1.PersistentVolumeClaim) error {
	i := o.number
	contentName, size := "snapcontent-00000000-0000-4000-8000-"+serial(i), claim.Status.Capacity.Storage()
	snapshot := b.s.NewSnapshot(claim.Name, claim, b.snapshotClass)
	snapshot, err := write(ctx, b.snapshotClient.VolumeSnapshots(claim.Namespace), snapshot, func(s *snapshotv1.VolumeSnapshot) {
		s.Status = &snapshotv1.VolumeSnapshotStatus{
			BoundVolumeSnapshotContentName: &contentName, ReadyToUse: new(true), CreationTime: new(metav1.Now()), RestoreSize: size,
		}
	})
	if err != nil {
		return err
	}
	content := &snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{Name: contentName, Finalizers: []string{wellknown.FinalizerSnapshotContent}},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			Driver: b.s.DriverName, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete, VolumeSnapshotClassName: &b.snapshotClass.Name,
			Source: snapshotv1.VolumeSnapshotContentSource{VolumeHandle: new(handle(i))}, SourceVolumeMode: claim.Spec.VolumeMode,
			VolumeSnapshotRef: corev1.ObjectReference{
				APIVersion: snapshotv1.SchemeGroupVersion.String(), Kind: "VolumeSnapshot",
				Namespace: snapshot.Namespace, Name: snapshot.Name, UID: snapshot.UID, ResourceVersion: snapshot.ResourceVersion,
			},
		},
	}
	content, err = write(ctx, b.snapshotClient.VolumeSnapshotContents(), content, func(c *snapshotv1.VolumeSnapshotContent) {
		c.Status = &snapshotv1.VolumeSnapshotContentStatus{
			SnapshotHandle: new("of-" + handle(i)), ReadyToUse: new(true), CreationTime: new(time.Now().UnixNano()), RestoreSize: new(size.Value()),
		}
	})
	if err != nil {
		return err
	}
	return errors.Join(
		o.keep(ctx, b.s, snapshotv1.GroupName+"/volumesnapshots/"+snapshot.Namespace, snapshot),
		o.keep(ctx, b.s, snapshotv1.GroupName+"/volumesnapshotcontents", content))
}
