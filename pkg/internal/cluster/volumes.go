package cluster

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// AddClaimCache is AddCache for the claims that keep accepts. It needs no watch of its own if there is one for Claims.
func (c *Cluster) AddClaimCache(
	keep func(*corev1.PersistentVolumeClaim) bool,
) *cache.Cache[corev1.PersistentVolumeClaim, *corev1.PersistentVolumeClaim] {
	if c.Claims != nil {
		return c.Claims.Branch(keep)
	}
	return AddCache(c, cache.Source[corev1.PersistentVolumeClaim]{
		Client: c.Client.CoreV1().RESTClient(), Resource: "persistentvolumeclaims", Transform: keep,
	})
}

// CachedClaim returns a claim from the cache. It is nil if the claim is not there, or another has its name.
func (c *Cluster) CachedClaim(ref corev1.ObjectReference) *corev1.PersistentVolumeClaim {
	claim := c.Claims.Get(cache.Key(ref.Namespace, ref.Name))
	if claim == nil || claim.UID != ref.UID {
		return nil
	}
	return claim
}

// LiveClaim reads a claim from the API server. It is nil if the claim is gone, even if another has its name.
func (c *Cluster) LiveClaim(ctx context.Context, ref corev1.ObjectReference) (*corev1.PersistentVolumeClaim, error) {
	claim, err := c.Client.CoreV1().PersistentVolumeClaims(ref.Namespace).Get(ctx, ref.Name, metav1.GetOptions{})
	if err != nil || claim.UID != ref.UID {
		return nil, IgnoreNotFound(err)
	}
	return claim, nil
}

// NeedsVolume reports whether a claim, which may be nil, waits for a volume of this driver.
func (c *Cluster) NeedsVolume(claim *corev1.PersistentVolumeClaim) bool {
	return claim != nil && claim.Spec.VolumeName == "" && claim.DeletionTimestamp == nil && c.Scope.Requested(claim)
}

// NamespaceOf returns the namespace of a PV's claim, whose turn the PV's work takes. The PV may be nil.
func NamespaceOf(pv *corev1.PersistentVolume) string {
	if pv == nil || pv.Spec.ClaimRef == nil {
		return ""
	}
	return pv.Spec.ClaimRef.Namespace
}

// ClassNameOf returns the name of the class of a PV, which may be nil, or "".
func ClassNameOf(pv *corev1.PersistentVolume) string {
	if pv == nil {
		return ""
	}
	return storagehelpers.GetPersistentVolumeClass(pv)
}

// ClassOf returns a PV's class from the cache, or nil.
func (c *Cluster) ClassOf(pv *corev1.PersistentVolume) *storagev1.StorageClass {
	return c.Classes.Get(storagehelpers.GetPersistentVolumeClass(pv))
}

// IsTrashed reports whether a PV, which may be nil, is in its delete-after period.
func IsTrashed(pv *corev1.PersistentVolume) bool {
	if pv == nil {
		return false
	}
	retains := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
	return retains && pv.Status.Phase == corev1.VolumeReleased && mark.Of(pv).HasDeadline
}

// AnnotationsAreCopied reports whether what an attachment's annotations say was published is about another object,
// as after a restore from a backup. SourceHandle is the handle of its PV or inline volume, or "" if the PV is gone.
func AnnotationsAreCopied(va *storagev1.VolumeAttachment, sourceHandle string) bool {
	if uid := va.Annotations[wellknown.AnnAttachmentUID]; uid != "" {
		return uid != string(va.UID)
	}
	// Early releases annotated no UID, and upstream annotates no handle either.
	annotated := va.Annotations[wellknown.AnnVolumeHandle]
	return IsRestored(va) || annotated != "" && sourceHandle != "" && annotated != sourceHandle
}

// IsRestored reports whether a backup tool has marked an object as one that it made.
func IsRestored(object metav1.Object) bool {
	labels, annotations := object.GetLabels(), object.GetAnnotations()
	byVelero := labels["velero.io/restore-name"] != "" || labels["ark.heptio.com/restore-name"] != ""
	byStork := annotations["stork.libopenstorage.org/migrated"] != ""
	return byVelero || byStork
}

// HasCopiedAnnotations is AnnotationsAreCopied for the PV in the cache.
func (c *Cluster) HasCopiedAnnotations(va *storagev1.VolumeAttachment) bool {
	if va.Annotations[wellknown.AnnAttachmentUID] != "" {
		return AnnotationsAreCopied(va, "") // the UID decides, which saves decoding the PV
	}
	return AnnotationsAreCopied(va, c.sourceHandle(va))
}

// AttachmentHandle returns the volume that an attachment is about, or "" if that is unknown.
func (c *Cluster) AttachmentHandle(va *storagev1.VolumeAttachment) string {
	if annotated := va.Annotations[wellknown.AnnVolumeHandle]; annotated != "" && !c.HasCopiedAnnotations(va) {
		return annotated
	}
	return c.sourceHandle(va)
}

func (c *Cluster) sourceHandle(va *storagev1.VolumeAttachment) string {
	if name := va.Spec.Source.PersistentVolumeName; name != nil {
		if pv := c.Volumes.Get(*name); pv != nil {
			return c.Scope.Handle(pv)
		}
	}
	return inlineHandle(va)
}

func inlineHandle(va *storagev1.VolumeAttachment) string {
	if inline := va.Spec.Source.InlineVolumeSpec; inline != nil && inline.CSI != nil {
		return inline.CSI.VolumeHandle
	}
	return ""
}

func indexAttachment(va *storagev1.VolumeAttachment) []string {
	var values []string
	if name := va.Spec.Source.PersistentVolumeName; name != nil {
		values = append(values, OfVolume(*name))
	}
	inline := inlineHandle(va)
	if inline != "" {
		values = append(values, OfHandle(inline))
	}
	// Without a UID, a PV that has another handle may have been replaced while the annotated
	// volume is still attached. So only a UID or a mark keeps the annotation from holding up a deletion.
	annotated := va.Annotations[wellknown.AnnVolumeHandle]
	if annotated != "" && annotated != inline && !AnnotationsAreCopied(va, "") {
		values = append(values, OfHandle(annotated))
	}
	return values
}

// AttachmentsOf returns the attachments that may have a volume: through any PV that names it, inline, or by their annotations.
func (c *Cluster) AttachmentsOf(handle string) []*storagev1.VolumeAttachment {
	found := c.Attachments.ByIndex(OfHandle(handle))
	for _, pv := range c.Volumes.ByIndex(OfHandle(handle)) {
		for _, va := range c.Attachments.ByIndex(OfVolume(pv.Name)) {
			if !slices.ContainsFunc(found, func(known *storagev1.VolumeAttachment) bool { return known.Name == va.Name }) {
				found = append(found, va)
			}
		}
	}
	return found
}

// What follows finds the PVs that share their storage. These are its values for Cache.ByIndex.

// Due finds the PVs that are Released with policy Delete.
const Due = "d"

// NamedAfterClaim finds the provisioned PVs whose handle is their claim's name.
const NamedAfterClaim = "k"

// DueOfClaimName finds the PVs that are Released with policy Delete, and whose claim had a name, in any namespace.
func DueOfClaimName(name string) string { return Due + "/" + name }

// BoundToName finds the PVs with policy Delete that are bound to a claim of a namespace and a name, or are about to be.
// Kubernetes releases both kinds once that claim is gone.
func BoundToName(namespace, name string) string { return "b" + cache.Key(namespace, name) }

// WithoutPath finds the provisioned PVs of a class that tell no path by themselves.
func WithoutPath(class string) string { return "w" + class }

func speltOtherwise(key string) string   { return "o" + key }
func atOrBelow(path place.Path) string   { return "p" + string(path) }
func leavingHandle(key string) string    { return "l" + key }
func leavingPath(path place.Path) string { return "q" + string(path) }

func (s Scope) indexPlace(pv *corev1.PersistentVolume, handle string) (values []string) {
	key, path := place.Handle(s.Driver, handle), mark.Path(pv)
	if key != handle {
		values = append(values, speltOtherwise(key))
	}
	for _, above := range path.Lineage() {
		values = append(values, atOrBelow(above))
	}
	if mark.IsLeaving(pv) {
		values = append(values, leavingHandle(key))
		if path != "" {
			values = append(values, leavingPath(path))
		}
	}
	claim := pv.Spec.ClaimRef
	if claim == nil {
		return values
	}

	switch deletes := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete; {
	case deletes && pv.Status.Phase == corev1.VolumeReleased:
		values = append(values, Due, DueOfClaimName(claim.Name))
	case deletes && claim.UID != "" && pv.Status.Phase != corev1.VolumeFailed:
		values = append(values, BoundToName(claim.Namespace, claim.Name))
	}
	_, isDynamic := pv.Annotations[wellknown.AnnProvisionedBy]
	if isDynamic && path == "" {
		values = append(values, WithoutPath(storagehelpers.GetPersistentVolumeClass(pv)))
	}
	if isDynamic && place.HandleIsClaimName(handle, claim.Namespace, claim.Name, pv.Name) {
		values = append(values, NamedAfterClaim)
	}
	return values
}

// VolumesIn returns the PVs that have a handle, however it is spelt, or a path or one below it.
func (c *Cluster) VolumesIn(handle string, path place.Path) []*corev1.PersistentVolume {
	key := place.Handle(c.Scope.Driver, handle)
	found := c.withHandle(handle, slices.Concat(c.Volumes.ByIndex(OfHandle(key)), c.Volumes.ByIndex(speltOtherwise(key))))
	return Distinct(found, c.Volumes.ByIndex(atOrBelow(path)))
}

// LeavingAround returns the PVs that are on their way to deletion, and have a handle, or a path or one above it.
func (c *Cluster) LeavingAround(handle string, path place.Path) []*corev1.PersistentVolume {
	found := c.withHandle(handle, c.Volumes.ByIndex(leavingHandle(place.Handle(c.Scope.Driver, handle))))
	for _, above := range path.Lineage() {
		found = append(found, c.Volumes.ByIndex(leavingPath(above))...)
	}
	return Distinct(found)
}

func (c *Cluster) withHandle(handle string, candidates []*corev1.PersistentVolume) []*corev1.PersistentVolume {
	return slices.DeleteFunc(candidates, func(pv *corev1.PersistentVolume) bool {
		return !place.SameHandle(c.Scope.Driver, handle, c.Scope.Handle(pv))
	})
}

// Distinct returns each PV of the lists once, in the order of their names.
func Distinct(lists ...[]*corev1.PersistentVolume) []*corev1.PersistentVolume {
	all := slices.Concat(lists...)
	slices.SortStableFunc(all, func(a, b *corev1.PersistentVolume) int { return strings.Compare(a.Name, b.Name) })
	return slices.CompactFunc(all, func(a, b *corev1.PersistentVolume) bool { return a.Name == b.Name })
}

// HasAttachment reports whether the cache has an attachment itself, and not another of its name.
func (c *Cluster) HasAttachment(name string, uid types.UID) bool {
	cached := c.Attachments.Get(name)
	return cached != nil && cached.UID == uid
}
