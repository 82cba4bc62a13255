// Package snapshotcontroller is a small stand-in for upstream's snapshot-controller, for VolumeSnapshots of
// claims and for imports. It has that controller's two races, each at its worst: a content gets its
// finalizer only in a later pass, and being-deleted replaces all annotations with those that the content began with.
package snapshotcontroller

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const (
	holdsSnapshot = "snapshot.storage.kubernetes.io/volumesnapshot-bound-protection"
	holdsClaim    = "snapshot.storage.kubernetes.io/pvc-as-source-protection"
	secretStem    = "csi.storage.k8s.io/snapshotter-secret-"
)

type controller struct {
	core      coreclient.CoreV1Interface
	snapshots snapshotclient.VolumeSnapshotsGetter
	contents  snapshotclient.VolumeSnapshotContentInterface
	classes   snapshotclient.VolumeSnapshotClassInterface
	namespace string
	work      workqueue.TypedDelayingInterface[types.NamespacedName]
}

// Start serves a namespace, or metav1.NamespaceAll, until ctx ends.
func Start(ctx context.Context, config *rest.Config, namespace string) error {
	core, err := coreclient.NewForConfig(config)
	if err != nil {
		return err
	}
	asJSON := rest.CopyConfig(config)
	asJSON.ContentType, asJSON.AcceptContentTypes = runtime.ContentTypeJSON, runtime.ContentTypeJSON
	client, err := snapshotclient.NewForConfig(asJSON)
	if err != nil {
		return err
	}
	c := &controller{
		core: core, snapshots: client, contents: client.VolumeSnapshotContents(),
		classes: client.VolumeSnapshotClasses(), namespace: namespace, work: workqueue.NewTypedDelayingQueue[types.NamespacedName](),
	}
	c.watch(ctx, cache.NewListWatchFromClient(client.RESTClient(), "volumesnapshots", namespace, fields.Everything()),
		&snapshotv1.VolumeSnapshot{})
	c.watch(ctx, cache.NewListWatchFromClient(client.RESTClient(), "volumesnapshotcontents", "", fields.Everything()),
		&snapshotv1.VolumeSnapshotContent{})
	context.AfterFunc(ctx, c.work.ShutDown)
	go c.run(ctx)
	return nil
}

func (c *controller) watch(ctx context.Context, source cache.ListerWatcher, kind runtime.Object) {
	enqueue := func(o any) {
		if missed, ok := o.(cache.DeletedFinalStateUnknown); ok {
			o = missed.Obj
		}
		switch o := o.(type) {
		case *snapshotv1.VolumeSnapshot:
			c.work.Add(types.NamespacedName{Namespace: o.Namespace, Name: o.Name})
		case *snapshotv1.VolumeSnapshotContent:
			if ref := o.Spec.VolumeSnapshotRef; c.namespace == metav1.NamespaceAll || ref.Namespace == c.namespace {
				c.work.Add(types.NamespacedName{Namespace: ref.Namespace, Name: ref.Name})
			}
		}
	}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: source, ObjectType: kind,
		Handler: cache.ResourceEventHandlerFuncs{AddFunc: enqueue, UpdateFunc: func(_, o any) { enqueue(o) }, DeleteFunc: enqueue},
	})
	go informer.RunWithContext(ctx)
}

func (c *controller) run(ctx context.Context) {
	for key, stopped := c.work.Get(); !stopped; key, stopped = c.work.Get() {
		snapshot, err := c.snapshots.VolumeSnapshots(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{})
		if err == nil {
			err = c.sync(ctx, snapshot)
		} else if apierrors.IsNotFound(err) {
			err = nil
		}
		if err != nil {
			c.work.AddAfter(key, 200*time.Millisecond)
		}
		c.work.Done(key)
	}
}

func (c *controller) sync(ctx context.Context, snapshot *snapshotv1.VolumeSnapshot) error {
	content, err := c.contentOf(ctx, snapshot)
	switch {
	case err != nil:
		return err
	case snapshot.DeletionTimestamp != nil:
		return c.delete(ctx, snapshot, content)
	case !slices.Contains(snapshot.Finalizers, holdsSnapshot):
		snapshot.Finalizers = append(snapshot.Finalizers, holdsSnapshot)
		_, err = c.snapshots.VolumeSnapshots(snapshot.Namespace).Update(ctx, snapshot, metav1.UpdateOptions{})
	case content == nil && isImport(snapshot):
		// The content's arrival brings the next pass.
	case content == nil:
		err = c.createContent(ctx, snapshot)
	case content.Spec.VolumeSnapshotRef.UID == "":
		content.Spec.VolumeSnapshotRef.UID = snapshot.UID
		_, err = c.contents.Update(ctx, content, metav1.UpdateOptions{})
	case len(content.Finalizers) == 0 && content.DeletionTimestamp == nil:
		content.Finalizers = []string{wellknown.FinalizerSnapshotContent}
		_, err = c.contents.Update(ctx, content, metav1.UpdateOptions{})
	default:
		err = c.copyStatus(ctx, snapshot, content)
	}
	return err
}

func isImport(snapshot *snapshotv1.VolumeSnapshot) bool {
	return snapshot.Spec.Source.VolumeSnapshotContentName != nil
}

// contentOf returns nil unless the snapshot's content exists, and is bound to it or waits for it.
func (c *controller) contentOf(ctx context.Context, snapshot *snapshotv1.VolumeSnapshot) (*snapshotv1.VolumeSnapshotContent, error) {
	name := ptr.Deref(snapshot.Spec.Source.VolumeSnapshotContentName, "snapcontent-"+string(snapshot.UID))
	content, err := c.contents.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	ref := content.Spec.VolumeSnapshotRef
	waits := ref.UID == "" && ref.Namespace == snapshot.Namespace && ref.Name == snapshot.Name && snapshot.DeletionTimestamp == nil
	if ref.UID != snapshot.UID && !waits {
		return nil, nil
	}
	return content, nil
}

func (c *controller) createContent(ctx context.Context, snapshot *snapshotv1.VolumeSnapshot) error {
	class, err := c.classes.Get(ctx, *snapshot.Spec.VolumeSnapshotClassName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	claim, err := c.holdClaim(ctx, snapshot, true)
	if err != nil {
		return err
	}
	pv, err := c.core.PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return err
	}
	content := &snapshotv1.VolumeSnapshotContent{Spec: snapshotv1.VolumeSnapshotContentSpec{
		Driver: class.Driver, DeletionPolicy: class.DeletionPolicy, VolumeSnapshotClassName: &class.Name, SourceVolumeMode: pv.Spec.VolumeMode,
		Source:            snapshotv1.VolumeSnapshotContentSource{VolumeHandle: &pv.Spec.CSI.VolumeHandle},
		VolumeSnapshotRef: corev1.ObjectReference{Namespace: snapshot.Namespace, Name: snapshot.Name, UID: snapshot.UID},
	}}
	content.Name = "snapcontent-" + string(snapshot.UID)
	if name := class.Parameters[secretStem+"name"]; name != "" {
		content.Annotations = map[string]string{
			wellknown.AnnSnapshotSecretName: name, wellknown.AnnSnapshotSecretNamespace: class.Parameters[secretStem+"namespace"],
		}
	}
	_, err = c.contents.Create(ctx, content, metav1.CreateOptions{})
	return err
}

// holdClaim adds or removes the source's finalizer. The first snapshot that ends lets the claim go.
func (c *controller) holdClaim(ctx context.Context, snapshot *snapshotv1.VolumeSnapshot, hold bool) (*corev1.PersistentVolumeClaim, error) {
	if isImport(snapshot) {
		return nil, nil
	}
	claims := c.core.PersistentVolumeClaims(snapshot.Namespace)
	claim, err := claims.Get(ctx, *snapshot.Spec.Source.PersistentVolumeClaimName, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err) && !hold:
		return nil, nil
	case err != nil || slices.Contains(claim.Finalizers, holdsClaim) == hold:
		return claim, err
	case hold:
		claim.Finalizers = append(claim.Finalizers, holdsClaim)
	default:
		claim.Finalizers = without(claim.Finalizers, holdsClaim)
	}
	return claims.Update(ctx, claim, metav1.UpdateOptions{})
}

func without(finalizers []string, one string) []string {
	return slices.DeleteFunc(finalizers, func(finalizer string) bool { return finalizer == one })
}

func (c *controller) copyStatus(ctx context.Context, snapshot *snapshotv1.VolumeSnapshot, content *snapshotv1.VolumeSnapshotContent) error {
	from := ptr.Deref(content.Status, snapshotv1.VolumeSnapshotContentStatus{})
	status := &snapshotv1.VolumeSnapshotStatus{
		BoundVolumeSnapshotContentName: &content.Name, ReadyToUse: new(ptr.Deref(from.ReadyToUse, false)), Error: from.Error,
	}
	if from.CreationTime != nil {
		status.CreationTime = new(metav1.NewTime(time.Unix(0, *from.CreationTime).Truncate(time.Second)))
	}
	if from.RestoreSize != nil {
		status.RestoreSize = resource.NewQuantity(*from.RestoreSize, resource.BinarySI)
	}
	if equality.Semantic.DeepEqual(snapshot.Status, status) {
		return nil
	}
	if *status.ReadyToUse {
		if _, err := c.holdClaim(ctx, snapshot, false); err != nil {
			return err
		}
	}
	snapshot.Status = status
	_, err := c.snapshots.VolumeSnapshots(snapshot.Namespace).UpdateStatus(ctx, snapshot, metav1.UpdateOptions{})
	return err
}

func (c *controller) delete(ctx context.Context, snapshot *snapshotv1.VolumeSnapshot, content *snapshotv1.VolumeSnapshotContent) error {
	if err := c.checkNoRestore(ctx, snapshot); err != nil {
		return err
	}
	deletes := content != nil && content.Spec.DeletionPolicy == snapshotv1.VolumeSnapshotContentDelete
	if content != nil && content.Annotations[wellknown.AnnSnapshotBeingDeleted] == "" {
		if err := c.markBeingDeleted(ctx, content); err != nil {
			return err
		}
	}
	if deletes && content.DeletionTimestamp == nil {
		if err := c.contents.Delete(ctx, content.Name, metav1.DeleteOptions{}); err != nil {
			return err
		}
	}
	if _, err := c.holdClaim(ctx, snapshot, false); err != nil || deletes || !slices.Contains(snapshot.Finalizers, holdsSnapshot) {
		return err
	}
	snapshot.Finalizers = without(snapshot.Finalizers, holdsSnapshot)
	_, err := c.snapshots.VolumeSnapshots(snapshot.Namespace).Update(ctx, snapshot, metav1.UpdateOptions{})
	return err
}

func (c *controller) checkNoRestore(ctx context.Context, snapshot *snapshotv1.VolumeSnapshot) error {
	claims, err := c.core.PersistentVolumeClaims(snapshot.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return err
	}
	for _, claim := range claims.Items {
		if source := claim.Spec.DataSource; source != nil && source.Name == snapshot.Name && claim.Status.Phase == corev1.ClaimPending {
			return apierrors.NewTooManyRequests("a claim is being restored from it", 0)
		}
	}
	return nil
}

func (c *controller) markBeingDeleted(ctx context.Context, content *snapshotv1.VolumeSnapshotContent) error {
	annotations := map[string]string{}
	maps.Copy(annotations, content.Annotations)
	maps.DeleteFunc(annotations, func(key, _ string) bool { return !strings.Contains(key, "deletion-secret") })
	annotations[wellknown.AnnSnapshotBeingDeleted] = "yes"
	value, err := json.Marshal(annotations)
	if err != nil {
		return err
	}
	patch := `[{"op": "add", "path": "/metadata/annotations", "value": ` + string(value) + `}]`
	_, err = c.contents.Patch(ctx, content.Name, types.JSONPatchType, []byte(patch), metav1.PatchOptions{})
	return err
}
