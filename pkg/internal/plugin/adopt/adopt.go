// Package adopt makes a PV for a volume that the audit has found and that no object names.
package adopt

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/uuid"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/places"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/reports"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// placeholder is the UID in the claimRef of a PV that was adopted for no claim.
const placeholder types.UID = "placeholder"

// Request describes the PV to make. A claim that exists gives it its own modes.
type Request struct {
	Handle, Class, Namespace, Claim string
	AccessMode                      corev1.PersistentVolumeAccessMode
	Block                           bool
	// AuditNamespace, if set, is the only one whose reports count.
	AuditNamespace string
	// Size is for a volume whose driver lists none.
	Size resource.Quantity
	// IsDistinct is the user's word that the volume is no PV's in another spelling.
	IsDistinct bool
}

// Plan is the PV, and what to know before using it.
type Plan struct {
	PV       *corev1.PersistentVolume
	Warnings []string
}

// Prepare only reads.
func Prepare(ctx context.Context, client kubernetes.Interface, req Request) (Plan, error) {
	class, err := client.StorageV1().StorageClasses().Get(ctx, req.Class, metav1.GetOptions{})
	if err != nil {
		return Plan{}, err
	}
	found, notes, err := find(ctx, client, class.Provisioner, req)
	if err != nil {
		return Plan{}, err
	}
	if found.Bytes <= 0 {
		found.Bytes = req.Size.Value()
	}
	if found.Bytes <= 0 {
		return Plan{}, fmt.Errorf("the driver does not tell the size of %s; give it with --size", req.Handle)
	}
	// One name for one volume, so that two runs at once cannot both make a PV.
	name := "adopted-" + uuid.NewSHA1(uuid.NameSpaceURL, []byte(class.Provisioner+"/"+req.Handle)).String()
	claim, err := claimFor(ctx, client, req, name)
	if err != nil {
		return Plan{}, err
	}
	pv, err := newPV(name, found, class, claim)
	if err != nil {
		return Plan{}, err
	}
	return Plan{pv, append(notes, warnings(pv, found)...)}, nil
}

// find returns the finding and its report's notes, unless some object has that volume or may have it.
func find(ctx context.Context, client kubernetes.Interface, driver string, req Request) (findings.Finding, []string, error) {
	pvs, err := survey.AllVolumes(ctx, client)
	if err == nil {
		err = checkUnnamed(ctx, client, pvs, driver, req.Handle)
	}
	if err == nil && !req.IsDistinct {
		err = checkLookAlikes(pvs, driver, req.Handle)
	}
	if err != nil {
		return findings.Finding{}, nil, err
	}
	stored, err := reports.Read(ctx, client, req.AuditNamespace, driver)
	if err != nil {
		return findings.Finding{}, nil, err
	}
	found, notes, err := lookUp(stored, driver, req)
	if err == nil && !req.IsDistinct {
		err = checkAccountedFor(pvs, stored, driver, req.Handle)
	}
	return found, notes, err
}

func checkUnnamed(ctx context.Context, client kubernetes.Interface, pvs []corev1.PersistentVolume, driver, handle string) error {
	isIt := func(other string) bool { return place.SameVolume(driver, handle, other) }
	for i := range pvs {
		if isIt(translate.Handle(&pvs[i], driver)) {
			return fmt.Errorf("pv/%s already names %s", pvs[i].Name, handle)
		}
	}
	attachments, err := survey.List[storagev1.VolumeAttachment](ctx, client.StorageV1().VolumeAttachments().List, metav1.ListOptions{})
	for _, va := range attachments {
		inline := va.Spec.Source.InlineVolumeSpec
		isInline := inline != nil && inline.CSI != nil && isIt(inline.CSI.VolumeHandle)
		if va.Spec.Attacher == driver && (isInline || isIt(va.Annotations[wellknown.AnnVolumeHandle])) {
			return fmt.Errorf("VolumeAttachment %s already names %s", va.Name, handle)
		}
	}
	return err
}

// lookUp returns the finding, and its report's notes.
func lookUp(stored []reports.Stored, driver string, req Request) (findings.Finding, []string, error) {
	// Anyone can make a ConfigMap in a namespace of their own, and a PV's attributes tell a node what to mount.
	if i := slices.IndexFunc(stored, func(s reports.Stored) bool { return s.Namespace != stored[0].Namespace }); i >= 0 {
		return findings.Finding{}, nil, fmt.Errorf("both %s and %s have a report of %s; name Outrigger's namespace with --audit-namespace",
			stored[0].Namespace, stored[i].Namespace, driver)
	}
	for _, s := range stored {
		for _, f := range s.Volumes.Findings {
			if f.Kind == findings.UnnamedVolume && f.Handle == req.Handle {
				source := fmt.Sprintf("Its size, attributes and topology are from the report in ConfigMap %s/%s.", s.Namespace, s.ConfigMap)
				return f, append([]string{source}, s.Volumes.Notes...), nil
			}
		}
	}
	return findings.Finding{}, nil, fmt.Errorf("the audit's report has no volume %s that is not named in this cluster; see "+
		"`kubectl outrigger audit %s`. If that is cut short, ignore other volumes and wait for the next pass", req.Handle, driver)
}

// claimFor returns the claim that the PV is reserved for. Without a name it is a placeholder, whose UID no claim can have.
func claimFor(ctx context.Context, client kubernetes.Interface, req Request, volume string) (*corev1.PersistentVolumeClaim, error) {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: req.Namespace, Name: cmp.Or(req.Claim, volume)}}
	claim.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{req.AccessMode}
	if req.Block {
		claim.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	}
	if req.Claim == "" {
		claim.UID = placeholder
		return claim, nil
	}
	existing, err := survey.Find(ctx, client.CoreV1().PersistentVolumeClaims(req.Namespace).Get, req.Claim)
	switch {
	case existing == nil:
		return claim, err
	case existing.Spec.VolumeName != "" && existing.Spec.VolumeName != volume:
		return nil, fmt.Errorf("claim %s/%s already has pv/%s; name another claim", req.Namespace, req.Claim, existing.Spec.VolumeName)
	case req.Block && ptr.Deref(existing.Spec.VolumeMode, "") != corev1.PersistentVolumeBlock:
		return nil, fmt.Errorf("claim %s/%s asks for a file system, and mounting a raw block device can format it; "+
			"name a claim with volumeMode Block", req.Namespace, req.Claim)
	}
	claim.Annotations = existing.Annotations
	claim.Spec.AccessModes, claim.Spec.VolumeMode = existing.Spec.AccessModes, existing.Spec.VolumeMode
	return claim, nil
}

// newPV is pure.
func newPV(
	name string, f findings.Finding, class *storagev1.StorageClass, claim *corev1.PersistentVolumeClaim,
) (*corev1.PersistentVolume, error) {
	in := translate.Input{Name: name, Claim: claim, Class: class, Read: func(translate.Token) {}}
	intent, err := translate.NewVolumeIntent(translate.Settings{}, in)
	if err != nil {
		return nil, err
	}
	intent.Policy = corev1.PersistentVolumeReclaimRetain
	volume := &csi.Volume{VolumeId: f.Handle, CapacityBytes: f.Bytes, VolumeContext: f.Context}
	for _, segments := range f.Topology {
		volume.AccessibleTopology = append(volume.AccessibleTopology, &csi.Topology{Segments: segments})
	}
	pv, err := intent.PV(translate.PVDefaults{Driver: class.Provisioner, Topology: true}, volume, report.ClaimOf(claim))
	if err != nil {
		return nil, err
	}
	pv.APIVersion, pv.Kind, pv.Finalizers = "v1", "PersistentVolume", nil
	delete(pv.Spec.CSI.VolumeAttributes, translate.AttributeIdentity)
	pv.Annotations[wellknown.AnnRetained] = wellknown.RetainedByAdministrator
	// The intent has no names for the class's placeholders. The attributes tell the path, or else the sidecar's first look does.
	delete(pv.Annotations, wellknown.AnnPlace)
	delete(pv.Annotations, wellknown.AnnOnDelete)
	if mayShare(pv, class) {
		pv.Annotations[wellknown.AnnRetained] = wellknown.RetainedMaybeShared
	}
	return pv, nil
}

// mayShare reports whether a volume shows signs of sharing, and has no path or one that follows from its first names, which are lost.
// The PV's own names cannot stand in for those: its placeholder claim has the PV's name, which passes for storage of its own.
func mayShare(pv *corev1.PersistentVolume, class *storagev1.StorageClass) bool {
	settings, one, other := places.Settings(), withNames(pv, "one"), withNames(pv, "other")
	followsNames := translate.PathOf(one, class, settings) != translate.PathOf(other, class, settings)
	return places.MayShare(one, class) || followsNames && translate.SharingOf(one, class, settings) != translate.WithNone
}

func withNames(pv *corev1.PersistentVolume, suffix string) *corev1.PersistentVolume {
	named := pv.DeepCopy()
	named.Name, named.Spec.ClaimRef.Namespace, named.Spec.ClaimRef.Name = "volume-"+suffix, "namespace-"+suffix, "claim-"+suffix
	return named
}

func warnings(pv *corev1.PersistentVolume, f findings.Finding) []string {
	all := []string{"No object of this cluster names the volume, but another cluster's may. Check that before you write to it or delete it."}
	if len(f.NodeIDs) > 0 {
		all = append(all, "The backend has it attached to "+strings.Join(f.NodeIDs, ", ")+", so something is likely to be using it.")
	}
	if *pv.Spec.VolumeMode == corev1.PersistentVolumeFilesystem {
		all = append(all, "If it was used as a raw block device, mounting it can format it. For such a volume pass --block.")
	}
	if pv.Annotations[wellknown.AnnRetained] == wellknown.RetainedMaybeShared {
		all = append(all, "Volumes of this class may share their storage, so deleting this one could erase another's data.")
	}
	return all
}
