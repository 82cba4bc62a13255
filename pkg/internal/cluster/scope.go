package cluster

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Scope decides which objects concern this process, and how much of each.
type Scope struct {
	Driver string
	// InTree is the in-tree plugin that the driver replaces, if any.
	InTree string
	// Handle returns the driver's ID of a PV's volume, or "" if the PV is not the driver's.
	Handle func(pv *corev1.PersistentVolume) string
	// Node and its Topology are set under --node-deployment.
	Node     string
	Topology map[string]string
}

// Names reports whether a provisioner's name means this driver.
func (s Scope) Names(provisioner string) bool {
	return provisioner == s.Driver || provisioner != "" && provisioner == s.InTree
}

// Requested reports whether Kubernetes marked a claim for this driver.
func (s Scope) Requested(claim *corev1.PersistentVolumeClaim) bool {
	name, found := claim.Annotations[wellknown.AnnStorageProvisioner]
	if !found {
		name = claim.Annotations[wellknown.AnnBetaStorageProvisioner]
	}
	return name == s.Driver || s.Names(name) && claim.Annotations[wellknown.AnnMigratedTo] == s.Driver
}

// Owns reports whether deleting a PV's volume is this driver's job.
func (s Scope) Owns(pv *corev1.PersistentVolume) bool {
	migrated := s.Names(pv.Annotations[wellknown.AnnMigratedTo])
	if by, dynamic := pv.Annotations[wellknown.AnnProvisionedBy]; dynamic {
		return s.Names(by) || migrated
	}
	if pv.Spec.CSI != nil {
		return pv.Spec.CSI.Driver == s.Driver
	}
	return migrated
}

// SelectedNode is the node that the scheduler chose for a claim, if any.
func SelectedNode(claim *corev1.PersistentVolumeClaim) string {
	return cmp.Or(claim.Annotations[wellknown.AnnSelectedNode], claim.Annotations[wellknown.AnnAlphaSelectedNode])
}

// Values for Cache.ByIndex.

// WithMessage finds the PVs that have a status message.
const WithMessage = "m"

// InTrash finds the PVs that are in their delete-after period, or that Outrigger retained at its end.
const InTrash = "t"

// Retained finds the Released PVs with the policy Retain that are not in their delete-after period.
const Retained = "r"

// OfHandle finds the PVs and attachments of a volume.
func OfHandle(handle string) string { return "h" + handle }

// OfVolume finds the attachments of a PV.
func OfVolume(name string) string { return "v" + name }

// OfClaim finds the PVs whose claimRef has a UID.
func OfClaim(uid types.UID) string { return "c" + string(uid) }

// OfClaimName finds the PVs whose claimRef has a name, in any namespace.
func OfClaimName(name string) string { return "n" + name }

// OfSource finds the unbound claims whose data source is the named object.
func OfSource(kind, namespace, name string) string {
	return "s" + kind + "/" + cache.Key(namespace, name)
}

func (s Scope) transformClaim(claim *corev1.PersistentVolumeClaim) bool {
	claim.OwnerReferences = nil
	return claim.Spec.VolumeName == "" && s.Requested(claim) || slices.Contains(claim.Finalizers, wellknown.FinalizerCloneSource)
}

func indexClaim(claim *corev1.PersistentVolumeClaim) []string {
	source, ref := claim.Spec.DataSource, claim.Spec.DataSourceRef
	switch {
	case claim.Spec.VolumeName != "":
	case source != nil:
		return []string{OfSource(source.Kind, claim.Namespace, source.Name)}
	case ref != nil:
		return []string{OfSource(ref.Kind, cmp.Or(ptr.Deref(ref.Namespace, ""), claim.Namespace), ref.Name)}
	}
	return nil
}

func (s Scope) transformVolume(pv *corev1.PersistentVolume) bool {
	if s.Handle(pv) == "" && !s.Owns(pv) {
		return false
	}
	if s.Node != "" && len(s.Topology) > 0 && storagehelpers.CheckNodeAffinity(pv, s.Topology) != nil {
		return false
	}
	if pv.Spec.CSI != nil {
		pv.Labels = nil // only the translation of in-tree PVs reads them
	}
	pv.OwnerReferences = nil
	delete(pv.Annotations, corev1.LastAppliedConfigAnnotation)
	return true
}

func (s Scope) indexVolume(pv *corev1.PersistentVolume) []string {
	var values []string
	if handle := s.Handle(pv); handle != "" {
		values = append(s.indexPlace(pv, handle), OfHandle(handle))
	}
	if claim := pv.Spec.ClaimRef; claim != nil {
		values = append(values, OfClaimName(claim.Name))
		if claim.UID != "" {
			values = append(values, OfClaim(claim.UID))
		}
	}
	if pv.Status.Message != "" {
		values = append(values, WithMessage)
	}
	if IsTrashed(pv) || mark.IsKeptFromTrash(pv) {
		values = append(values, InTrash)
	}
	retains := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
	if retains && pv.Status.Phase == corev1.VolumeReleased && !IsTrashed(pv) {
		values = append(values, Retained)
	}
	return values
}

func (s Scope) transformAttachment(va *storagev1.VolumeAttachment) bool {
	// Under --node-deployment another node's attachment is kept too: it must block deletion.
	return va.Spec.Attacher == s.Driver
}

func transformClass(class *storagev1.StorageClass) bool {
	class.Labels, class.OwnerReferences = nil, nil
	maps.DeleteFunc(class.Annotations, func(key, _ string) bool { return !strings.HasPrefix(key, wellknown.Prefix) })
	return true
}

func (s Scope) nodeSelector() string {
	if s.Node == "" {
		return ""
	}
	return "metadata.name=" + s.Node
}

// transformNode keeps a node's labels, its machine's ID, and what tells whether it uses the driver's volumes.
func (s Scope) transformNode(node *corev1.Node) bool {
	kept := corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: node.Name, UID: node.UID, ResourceVersion: node.ResourceVersion, Labels: node.Labels},
	}
	kept.Status.NodeInfo.SystemUUID = node.Status.NodeInfo.SystemUUID
	if IsReady(node) {
		kept.Status.Conditions = []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}}
	}
	if IsOutOfService(node) {
		kept.Spec.Taints = []corev1.Taint{{Key: corev1.TaintNodeOutOfService}}
	}
	for _, name := range node.Status.VolumesInUse {
		if !strings.HasPrefix(string(name), s.volumePrefix()) {
			continue
		}
		kept.Status.VolumesInUse = append(kept.Status.VolumesInUse, name)
		if listsAttached(node, name) {
			kept.Status.VolumesAttached = append(kept.Status.VolumesAttached, corev1.AttachedVolume{Name: name})
		}
	}
	*node = kept
	return true
}

func listsAttached(node *corev1.Node, name corev1.UniqueVolumeName) bool {
	return slices.ContainsFunc(node.Status.VolumesAttached, func(v corev1.AttachedVolume) bool { return v.Name == name })
}

// IsReady reports whether a node's kubelet says so.
func IsReady(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
	})
}

// Mounted returns the handles of the driver's volumes that a healthy node shows as mounted.
//
// The kubelet lists a volume as in use before it is attached, so that list alone
// would hold a detach for ever; it must be listed as attached too.
func (s Scope) Mounted(node *corev1.Node) []string {
	if !IsReady(node) || IsOutOfService(node) {
		return nil
	}
	var handles []string
	for _, attached := range node.Status.VolumesAttached {
		handle, ours := strings.CutPrefix(string(attached.Name), s.volumePrefix())
		if ours && slices.Contains(node.Status.VolumesInUse, attached.Name) {
			handles = append(handles, handle)
		}
	}
	return handles
}

// InUse reports whether a node lists a volume as wanted by its pods, and is not out of service.
func (s Scope) InUse(node *corev1.Node, handle string) bool {
	return !IsOutOfService(node) && s.ListsInUse(node, handle)
}

// ListsInUse is InUse for a node in any state.
func (s Scope) ListsInUse(node *corev1.Node, handle string) bool {
	return slices.Contains(node.Status.VolumesInUse, corev1.UniqueVolumeName(s.volumePrefix()+handle))
}

// volumePrefix precedes a handle in a node's status.
func (s Scope) volumePrefix() string { return "kubernetes.io/csi/" + s.Driver + "^" }

// IsOutOfService reports whether an administrator has declared that a node is shut down.
func IsOutOfService(node *corev1.Node) bool {
	return slices.ContainsFunc(node.Spec.Taints, func(t corev1.Taint) bool { return t.Key == corev1.TaintNodeOutOfService })
}

func (s Scope) transformCSINode(node *storagev1.CSINode) bool {
	node.Annotations, node.OwnerReferences = nil, nil
	node.Spec.Drivers = slices.DeleteFunc(node.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name != s.Driver })
	return len(node.Spec.Drivers) > 0
}
