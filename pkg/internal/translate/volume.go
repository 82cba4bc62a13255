package translate

import (
	"cmp"
	"fmt"
	"maps"
	"strconv"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/go-logr/logr"
	"github.com/google/uuid"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	csitranslation "k8s.io/csi-translation-lib"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// PVDefaults is what every PV of this process gets.
type PVDefaults struct {
	Driver string
	// Identity is upstream's csiProvisionerIdentity, which some drivers take as the mark of a dynamic volume.
	Identity string
	// Topology says whether to turn the volume's topology into node affinity.
	Topology bool
	// Attaches says that this process will attach the volume, and so would add the attacher's finalizer anyway.
	Attaches bool
}

// AttributeIdentity is the volume attribute that has the identity of the process which made a PV.
const AttributeIdentity = "storage.kubernetes.io/csiProvisionerIdentity"

// PV returns the complete PV for a volume that the driver created for the given claim.
func (v VolumeIntent) PV(defaults PVDefaults, volume *csi.Volume, claim corev1.ObjectReference) (*corev1.PersistentVolume, error) {
	attributes := map[string]string{AttributeIdentity: defaults.Identity}
	maps.Copy(attributes, volume.GetVolumeContext())
	source := &corev1.CSIPersistentVolumeSource{
		Driver: defaults.Driver, VolumeHandle: volume.GetVolumeId(), VolumeAttributes: attributes, ReadOnly: v.ReadOnly,
		ControllerPublishSecretRef: v.Secrets["controller-publish"],
		NodeStageSecretRef:         v.Secrets["node-stage"],
		NodePublishSecretRef:       v.Secrets["node-publish"],
		ControllerExpandSecretRef:  v.Secrets["controller-expand"],
		NodeExpandSecretRef:        v.Secrets["node-expand"],
	}
	mode := corev1.PersistentVolumeBlock
	if !v.Block {
		mode, source.FSType = corev1.PersistentVolumeFilesystem, v.FSType
	}
	pv := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{
			Name: v.Name, Labels: maps.Clone(v.Labels), Annotations: v.annotations(),
			Finalizers: []string{wellknown.FinalizerProvisioner},
		},
		Spec: corev1.PersistentVolumeSpec{
			Capacity: corev1.ResourceList{
				corev1.ResourceStorage: *resource.NewQuantity(cmp.Or(volume.GetCapacityBytes(), v.Bytes), resource.BinarySI),
			},
			PersistentVolumeSource:        corev1.PersistentVolumeSource{CSI: source},
			AccessModes:                   v.AccessModes,
			ClaimRef:                      &claim,
			PersistentVolumeReclaimPolicy: v.Policy,
			StorageClassName:              v.Class,
			MountOptions:                  v.MountOptions,
			VolumeMode:                    &mode,
		},
	}
	if defaults.Attaches {
		pv.Finalizers = append(pv.Finalizers, wellknown.AttacherFinalizer(defaults.Driver))
	}
	if defaults.Topology {
		pv.Spec.NodeAffinity = topology.Affinity(volume.GetAccessibleTopology())
	}
	if v.AttributesClass != "" {
		pv.Spec.VolumeAttributesClassName = &v.AttributesClass
	}
	if path := v.Path(claim.Namespace, claim.Name); mark.LacksPath(pv, path) {
		maps.Copy(pv.Annotations, mark.OfPath(path, v.parameters()))
	}
	if v.Migrated {
		return toInTree(pv)
	}
	return pv, nil
}

func (v VolumeIntent) annotations() map[string]string {
	annotations := with(maps.Clone(v.Annotations), wellknown.AnnProvisionedBy, v.Provisioner)
	// Empty values tell a later delete that there is no Secret, so that it need not find the class.
	secret := ptr.Deref(v.Secret, corev1.SecretReference{})
	annotations[wellknown.AnnDeletionSecretName], annotations[wellknown.AnnDeletionSecretNamespace] = secret.Name, secret.Namespace
	// The class may be another by the end of that period.
	if annotations[wellknown.AnnDeleteAfter] != "" {
		annotations[wellknown.AnnSharing] = string(v.sharing())
	}
	if applied := v.applied().Annotation(); applied != "" {
		annotations[wellknown.AnnApplied] = applied
	}
	if modify := v.Secrets["controller-modify"]; modify != nil {
		annotations[wellknown.AnnModifySecretName], annotations[wellknown.AnnModifySecretNamespace] = modify.Name, modify.Namespace
	}
	return annotations
}

// CreationSecret returns the Secret for creating a claim's volume. It is nil if that cannot be told without the volume's name.
func CreationSecret(class *storagev1.StorageClass, claim *corev1.PersistentVolumeClaim) *corev1.SecretReference {
	const unknownVolume = "?" // makes any name that has it invalid
	secret, _ := provisionerSecret().resolve(class.Parameters, unknownVolume, claim, func(Token) {})
	return secret
}

// DeletionSecret returns the Secret for deleting a PV's volume: as its annotations
// name it, or else as its class does. The class may be nil.
func DeletionSecret(pv *corev1.PersistentVolume, class *storagev1.StorageClass) (*corev1.SecretReference, error) {
	name, hasName := pv.Annotations[wellknown.AnnDeletionSecretName]
	namespace, hasNamespace := pv.Annotations[wellknown.AnnDeletionSecretNamespace]
	switch {
	case name != "" && namespace != "":
		return &corev1.SecretReference{Namespace: namespace, Name: name}, nil
	case hasName && hasNamespace || class == nil || pv.Spec.ClaimRef == nil:
		return nil, nil
	}
	return provisionerSecret().resolve(class.Parameters, pv.Name, claimOf(pv), func(Token) {})
}

// VolumeMetadata is ClaimMetadata for a bound PV.
func VolumeMetadata(pv *corev1.PersistentVolume) map[string]string {
	return ClaimMetadata(claimOf(pv), pv.Name)
}

// VolumeName is the name of a claim's volume and PV. The first attempt has upstream's name.
// A later one has the same length and shape, because drivers cut names short. A length
// of -1 keeps the whole UID. Two writers must agree on these names, so they never change.
func VolumeName(prefix string, length int, claim types.UID, attempt int) string {
	uid := string(claim)
	if attempt > 0 {
		uid = deriveUID(claim, strconv.Itoa(attempt))
	}
	if length >= 0 {
		uid = strings.ReplaceAll(uid, "-", "")
		uid = uid[:min(length, len(uid))]
	}
	return prefix + "-" + uid
}

// UnbindableUID stands for a claim's UID in the PV of a volume that the claim must never get.
// Kubernetes binds a PV that has the real UID without looking at its node affinity, and releases one that has another.
func UnbindableUID(claim types.UID) types.UID { return types.UID(deriveUID(claim, "unbindable")) }

func deriveUID(claim types.UID, purpose string) string {
	return uuid.NewSHA1(uuid.NameSpaceURL, []byte("csi-outrigger.io/"+string(claim)+"/"+purpose)).String()
}

// InTreePlugin returns the in-tree plugin that a driver replaces, or "".
func InTreePlugin(driver string) string {
	name, _ := csitranslation.New().GetInTreeNameFromCSIName(driver)
	return name
}

// CSIClass returns an in-tree class with the parameters and topologies that the driver understands.
func CSIClass(class *storagev1.StorageClass) (*storagev1.StorageClass, error) {
	translated, err := csitranslation.New().TranslateInTreeStorageClassToCSI(logr.Discard(), class.Provisioner, class)
	if err != nil {
		return nil, &ClassError{class.Name, fmt.Errorf("its in-tree parameters cannot be translated: %w", err)}
	}
	return translated, nil
}

// CSISpec returns a PV's spec with a CSI source of the given driver, translating an in-tree PV in memory.
func CSISpec(pv *corev1.PersistentVolume, driver string) (spec *corev1.PersistentVolumeSpec, migrated bool, err error) {
	name := pv.Name
	migrated = pv.Spec.CSI == nil && csitranslation.New().IsPVMigratable(pv)
	if migrated {
		if pv, err = csitranslation.New().TranslateInTreePVToCSI(logr.Discard(), pv); err != nil {
			return nil, false, fmt.Errorf("cannot translate the in-tree PV %s: %w", name, err)
		}
	}
	if pv.Spec.CSI == nil || pv.Spec.CSI.Driver != driver {
		return nil, false, fmt.Errorf("PV %s is not a volume of driver %s", name, driver)
	}
	return &pv.Spec, migrated, nil
}

// Handle returns the driver's ID of a PV's volume, or "" if it is not the driver's.
func Handle(pv *corev1.PersistentVolume, driver string) string {
	if source := pv.Spec.CSI; source != nil && source.Driver != driver {
		return ""
	}
	spec, _, err := CSISpec(pv, driver)
	if err != nil {
		return ""
	}
	return spec.CSI.VolumeHandle
}

// ListedHandle returns a migrated volume's handle as ListVolumes spells it, which for some plugins takes parts of the node's ID.
func ListedHandle(driver, handle, nodeID string) (string, error) {
	return csitranslation.New().RepairVolumeHandle(driver, handle, nodeID)
}

func toInTree(pv *corev1.PersistentVolume) (*corev1.PersistentVolume, error) {
	translated, err := csitranslation.New().TranslateCSIPVToInTree(pv)
	if err != nil {
		return nil, fmt.Errorf("cannot express the volume as an in-tree PV: %w", err)
	}
	return translated, nil
}
