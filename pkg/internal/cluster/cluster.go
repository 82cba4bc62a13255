// Package cluster is the sidecar's view of Kubernetes: caches of the objects that
// concern one driver, patches, and Secrets. It knows nothing of CSI calls.
package cluster

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
)

// Cluster holds the API client and the caches. A cache that was not asked for is nil and reads as empty.
type Cluster struct {
	Client  kubernetes.Interface
	Secrets *Secrets
	Scope   Scope

	// Claims holds the driver's unbound claims, and claims held as clone sources.
	Claims *cache.Cache[corev1.PersistentVolumeClaim, *corev1.PersistentVolumeClaim]
	// Volumes holds the driver's PVs.
	Volumes *cache.Cache[corev1.PersistentVolume, *corev1.PersistentVolume]
	// Attachments holds the driver's VolumeAttachments.
	Attachments *cache.Cache[storagev1.VolumeAttachment, *storagev1.VolumeAttachment]
	// Classes holds all StorageClasses.
	Classes *cache.Cache[storagev1.StorageClass, *storagev1.StorageClass]
	// Nodes holds each node's labels, its system UUID, its health, and the driver's volumes that it has mounted.
	Nodes *cache.Cache[corev1.Node, *corev1.Node]
	// CSINodes holds the nodes where the driver is registered, with its entry alone.
	CSINodes *cache.Cache[storagev1.CSINode, *storagev1.CSINode]

	// caches and keepers are shared with the results of WithClient.
	caches  *[]cache.Runner
	keepers *[]func(context.Context)
	// uncached are the resources whose added caches never run.
	uncached []string
}

// New returns a Cluster with a cache for each of the given resources. They are empty until Run.
func New(client kubernetes.Interface, secrets *Secrets, scope Scope, cached ...string) *Cluster {
	c := &Cluster{Client: client, Secrets: secrets, Scope: scope, caches: new([]cache.Runner), keepers: new([]func(context.Context))}
	core, storage := client.CoreV1().RESTClient(), client.StorageV1().RESTClient()
	for _, resource := range slices.Compact(slices.Sorted(slices.Values(cached))) {
		switch resource {
		case "persistentvolumeclaims":
			c.Claims = AddCache(c, cache.Source[corev1.PersistentVolumeClaim]{
				Client: core, Resource: resource, Transform: scope.transformClaim, Index: indexClaim,
			})
		case "persistentvolumes":
			c.Volumes = AddCache(c, cache.Source[corev1.PersistentVolume]{
				Client: core, Resource: resource, Transform: scope.transformVolume, Index: scope.indexVolume,
			})
		case "volumeattachments":
			c.Attachments = AddCache(c, cache.Source[storagev1.VolumeAttachment]{
				Client: storage, Resource: resource, Transform: scope.transformAttachment, Index: indexAttachment,
			})
		case "storageclasses":
			c.Classes = AddCache(c, cache.Source[storagev1.StorageClass]{Client: storage, Resource: resource, Transform: transformClass})
		case "nodes":
			c.Nodes = AddCache(c, cache.Source[corev1.Node]{
				Client: core, Resource: resource, Fields: scope.nodeSelector(), Transform: scope.transformNode,
			})
		case "csinodes":
			c.CSINodes = AddCache(c, cache.Source[storagev1.CSINode]{
				Client: storage, Resource: resource, Fields: scope.nodeSelector(), Transform: scope.transformCSINode,
			})
		default:
			panic("there is no shared cache of " + resource + "; use AddCache")
		}
	}
	return c
}

// AddCache returns a new cache that runs with the others, on standbys too. It must be called before Run.
func AddCache[T any, P cache.Object[T]](c *Cluster, source cache.Source[T]) *cache.Cache[T, P] {
	added := cache.New[T, P](source)
	if !slices.Contains(c.uncached, source.Resource) {
		*c.caches = append(*c.caches, added)
	}
	return added
}

// WithClient returns a Cluster that shares c's caches and sends its own requests through client.
func (c *Cluster) WithClient(client kubernetes.Interface) *Cluster {
	view := *c
	view.Client = client
	return &view
}

// WithoutCaches returns a Cluster in which AddCache gives a cache that stays empty, for resources that may not be listed.
func (c *Cluster) WithoutCaches(resources []string) *Cluster {
	view := *c
	view.uncached = resources
	return &view
}

// Run keeps the caches and the copies of Secrets current until ctx ends.
func (c *Cluster) Run(ctx context.Context) {
	var wg sync.WaitGroup
	for _, each := range *c.caches {
		wg.Go(func() { each.Run(ctx) })
	}
	if c.WaitLoaded(ctx) == nil {
		for _, keep := range *c.keepers {
			wg.Go(func() { keep(ctx) })
		}
	}
	wg.Wait()
}

// WaitLoaded returns once every cache holds its first list.
func (c *Cluster) WaitLoaded(ctx context.Context) error { return cache.WaitLoaded(ctx, *c.caches...) }

// Metadata is the metadata part of a strategic merge patch. It leaves other
// finalizers and annotations alone, so it needs no retry on conflict.
type Metadata struct {
	// UID is filled in by the Patch methods: no patch reaches a later object of the same name.
	UID types.UID `json:"uid"`
	// ResourceVersion, if set, makes the patch conditional.
	ResourceVersion  string   `json:"resourceVersion,omitempty"`
	AddFinalizers    []string `json:"finalizers,omitempty"`
	RemoveFinalizers []string `json:"$deleteFromPrimitiveList/finalizers,omitempty"`
	// Annotations sets each key, or removes it if the value is nil.
	Annotations map[string]*string `json:"annotations,omitempty"`
}

// VolumePatch changes a PV, or its status if Status is set.
type VolumePatch struct {
	Metadata Metadata      `json:"metadata"`
	Spec     *VolumeSpec   `json:"spec,omitempty"`
	Status   *VolumeStatus `json:"status,omitempty"`
}

// VolumeSpec is what a patch may change of a PV's spec.
type VolumeSpec struct {
	Policy          corev1.PersistentVolumeReclaimPolicy `json:"persistentVolumeReclaimPolicy,omitempty"`
	Capacity        corev1.ResourceList                  `json:"capacity,omitempty"`
	AttributesClass string                               `json:"volumeAttributesClassName,omitempty"`
}

// VolumeStatus is what a patch may change of a PV's status. The phase belongs to Kubernetes.
type VolumeStatus struct {
	Message string `json:"message"`
}

// PatchVolume patches a PV and applies the result to the cache.
func (c *Cluster) PatchVolume(ctx context.Context, pv *corev1.PersistentVolume, patch VolumePatch) (*corev1.PersistentVolume, error) {
	patch.Metadata.UID = pv.UID
	data, err := json.Marshal(patch)
	if err != nil {
		return nil, err
	}
	var subresource []string
	if patch.Status != nil {
		subresource = []string{"status"}
	}
	volumes := c.Client.CoreV1().PersistentVolumes()
	patched, err := volumes.Patch(ctx, pv.Name, types.StrategicMergePatchType, data, metav1.PatchOptions{}, subresource...)
	if err != nil {
		return nil, err
	}
	c.Volumes.ApplyWrite(patched)
	return patched, nil
}

// PatchVolumeMetadata is PatchVolume for a caller that changes only the metadata, and does not need the result.
func (c *Cluster) PatchVolumeMetadata(ctx context.Context, pv *corev1.PersistentVolume, metadata Metadata) error {
	_, err := c.PatchVolume(ctx, pv, VolumePatch{Metadata: metadata})
	return err
}

// PatchAttachment patches a VolumeAttachment's metadata and applies the result to the cache.
func (c *Cluster) PatchAttachment(
	ctx context.Context,
	va *storagev1.VolumeAttachment,
	metadata Metadata,
) (*storagev1.VolumeAttachment, error) {
	metadata.UID = va.UID
	data, err := json.Marshal(map[string]Metadata{"metadata": metadata})
	if err != nil {
		return nil, err
	}
	return c.patchAttachment(ctx, va.Name, types.StrategicMergePatchType, data)
}

// SetAttachmentStatus replaces a VolumeAttachment's status and applies the result to the cache.
func (c *Cluster) SetAttachmentStatus(ctx context.Context, va *storagev1.VolumeAttachment, status storagev1.VolumeAttachmentStatus) error {
	return setStatus(ctx, c, va, "/status", status)
}

// SetAttachmentError sets "attachError" or "detachError", and leaves the rest of the status alone.
func (c *Cluster) SetAttachmentError(
	ctx context.Context,
	va *storagev1.VolumeAttachment,
	field string,
	failure storagev1.VolumeError,
) error {
	return setStatus(ctx, c, va, "/status/"+field, failure)
}

func setStatus[V any](ctx context.Context, c *Cluster, va *storagev1.VolumeAttachment, path string, value V) error {
	encoded, err := json.Marshal(value)
	if err != nil {
		return err
	}
	// The status subresource ignores a changed UID instead of refusing it, hence the test.
	const patch = `[{"op":"test","path":"/metadata/uid","value":%q},{"op":"add","path":%q,"value":%s}]`
	_, err = c.patchAttachment(ctx, va.Name, types.JSONPatchType, fmt.Appendf(nil, patch, va.UID, path, encoded), "status")
	return err
}

func (c *Cluster) patchAttachment(
	ctx context.Context,
	name string,
	kind types.PatchType,
	data []byte,
	subresource ...string,
) (*storagev1.VolumeAttachment, error) {
	patched, err := c.Client.StorageV1().VolumeAttachments().Patch(ctx, name, kind, data, metav1.PatchOptions{}, subresource...)
	if err != nil {
		return nil, err
	}
	c.Attachments.ApplyWrite(patched)
	return patched, nil
}

// ApplyResult applies what a request has returned to a cache, unless the request has failed. It returns the request's error.
func ApplyResult[T any, P cache.Object[T]](to *cache.Cache[T, P], result *T, err error) error {
	if err == nil {
		to.ApplyWrite(result)
	}
	return err
}

// IgnoreNotFound returns nil if err says that the object is gone.
func IgnoreNotFound(err error) error {
	if apierrors.IsNotFound(err) {
		return nil
	}
	return err
}
