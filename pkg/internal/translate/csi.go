package translate

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-lib-utils/accessmodes"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
)

// CSI returns the CreateVolume request. The same Request always gives the same message.
func (r Request) CSI(secrets map[string]string) (*csi.CreateVolumeRequest, error) {
	capabilities, err := r.capabilities()
	if err != nil {
		return nil, err
	}
	if r.Name == "" || r.FirstSegment < 0 || r.FirstSegment > len(r.Segments) {
		return nil, errors.New("the request is incomplete")
	}
	request := &csi.CreateVolumeRequest{
		Name:                      r.Name,
		CapacityRange:             &csi.CapacityRange{RequiredBytes: r.Bytes},
		VolumeCapabilities:        capabilities,
		Parameters:                r.parameters(),
		MutableParameters:         r.mutable(),
		Secrets:                   secrets,
		AccessibilityRequirements: topology.Requirement{Segments: r.Segments, First: r.FirstSegment}.CSI(),
	}
	switch {
	case r.Source == nil:
	case r.Source.Kind == KindSnapshot:
		request.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Snapshot{
			Snapshot: &csi.VolumeContentSource_SnapshotSource{SnapshotId: r.Source.Handle},
		}}
	default:
		request.VolumeContentSource = &csi.VolumeContentSource{Type: &csi.VolumeContentSource_Volume{
			Volume: &csi.VolumeContentSource_VolumeSource{VolumeId: r.Source.Handle},
		}}
	}
	return request, nil
}

// Check returns why a volume that the driver returned must not be bound, if it must not.
func (r Request) Check(volume *csi.Volume) error {
	// Zero means that the size is unknown.
	if size := volume.GetCapacityBytes(); size != 0 && size < r.Bytes {
		return fmt.Errorf("the driver returned a volume of %d bytes, smaller than the %d requested", size, r.Bytes)
	}
	if r.Source != nil && volume.GetContentSource() == nil {
		return fmt.Errorf("the driver returned a volume without the content source, %s %s", r.Source.Kind, r.Source.Name)
	}
	return nil
}

func (r Request) parameters() map[string]string {
	parameters := make(map[string]string, len(r.Parameters)+len(r.ClaimParameters))
	maps.Copy(parameters, r.Parameters)
	maps.Copy(parameters, r.ClaimParameters)
	return parameters
}

func (r Request) capabilities() ([]*csi.VolumeCapability, error) {
	if len(r.AccessModes) == 0 {
		return nil, errors.New("the claim has no access mode")
	}
	var all []*csi.VolumeCapability
	for i := range r.AccessModes {
		one, err := capability(r.AccessModes[i:i+1], r.MultiWriter, r.Block, r.FSType, r.MountOptions)
		if err != nil {
			return nil, err
		}
		all = append(all, one)
	}
	return all, nil
}

func capability(
	modes []corev1.PersistentVolumeAccessMode,
	multiWriter, block bool,
	fsType string,
	mountOptions []string,
) (*csi.VolumeCapability, error) {
	mode, err := accessmodes.ToCSIAccessMode(modes, multiWriter)
	if err != nil {
		return nil, fmt.Errorf("the access modes %v have no CSI equivalent: %w", modes, err)
	}
	c := &csi.VolumeCapability{AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode}}
	if block {
		c.AccessType = &csi.VolumeCapability_Block{Block: &csi.VolumeCapability_BlockVolume{}}
	} else {
		c.AccessType = &csi.VolumeCapability_Mount{Mount: &csi.VolumeCapability_MountVolume{FsType: fsType, MountFlags: mountOptions}}
	}
	return c, nil
}

// PublishRequest returns the request that attaches a CSI volume, without its
// secrets. Settings.ReadOnly says whether the driver can publish read-only.
func PublishRequest(settings Settings, spec *corev1.PersistentVolumeSpec, nodeID string) (*csi.ControllerPublishVolumeRequest, error) {
	block := ptr.Deref(spec.VolumeMode, "") == corev1.PersistentVolumeBlock
	c, err := capability(spec.AccessModes, settings.MultiWriter, block, cmp.Or(spec.CSI.FSType, settings.DefaultFSType), spec.MountOptions)
	if err != nil {
		return nil, err
	}
	return &csi.ControllerPublishVolumeRequest{
		VolumeId: spec.CSI.VolumeHandle, NodeId: nodeID, VolumeCapability: c,
		Readonly: spec.CSI.ReadOnly && settings.ReadOnly, VolumeContext: spec.CSI.VolumeAttributes,
	}, nil
}

// ExpandRequest returns the request that grows a CSI volume, without its secrets.
func ExpandRequest(spec *corev1.PersistentVolumeSpec, bytes int64, multiWriter bool) (*csi.ControllerExpandVolumeRequest, error) {
	block := ptr.Deref(spec.VolumeMode, "") == corev1.PersistentVolumeBlock
	c, err := capability(spec.AccessModes, multiWriter, block, spec.CSI.FSType, spec.MountOptions)
	if err != nil {
		return nil, err
	}
	return &csi.ControllerExpandVolumeRequest{
		VolumeId: spec.CSI.VolumeHandle, CapacityRange: &csi.CapacityRange{RequiredBytes: bytes}, VolumeCapability: c,
	}, nil
}

// ClaimMetadata is what --extra-create-metadata and --extra-modify-metadata send of a volume.
func ClaimMetadata(claim *corev1.PersistentVolumeClaim, volume string) map[string]string {
	return map[string]string{keyClaimName: claim.Name, keyClaimNamespace: claim.Namespace, keyVolumeName: volume}
}

// SnapshotMetadata is the same of a snapshot. The kind is "volumesnapshot" or "volumegroupsnapshot".
func SnapshotMetadata(kind string, snapshot corev1.ObjectReference, content string) map[string]string {
	stem := csiPrefix + kind
	return map[string]string{stem + "/name": snapshot.Name, stem + "/namespace": snapshot.Namespace, stem + "content/name": content}
}

// SnapshotParameters returns those of a snapshot class's parameters that go to the driver.
func SnapshotParameters(class map[string]string) (map[string]string, error) {
	var known []string
	for _, use := range []string{"snapshotter", "snapshotter-list", "group-snapshotter", "group-snapshotter-get"} {
		name, namespace := secretKind{name: use}.keys()
		known = append(known, name, namespace)
	}
	parameters := map[string]string{}
	for _, key := range slices.Sorted(maps.Keys(class)) {
		switch {
		case !strings.HasPrefix(key, csiPrefix):
			parameters[key] = class[key]
		case !slices.Contains(known, key):
			return nil, fmt.Errorf("the key %s is unknown; did you mean %s?", key, nearest(key, known))
		}
	}
	return parameters, nil
}

// LookupSecret returns the Secret with which a snapshot is looked up, or nil. The use is "snapshotter-list"
// or "group-snapshotter-get". Its one token is the content's name, as with upstream.
func LookupSecret(class map[string]string, use, kind, content string) (*corev1.SecretReference, error) {
	tokens := map[string]string{kind + "content.name": content}
	return snapshotSecret(class, use, tokens, tokens)
}

// SnapshotSecret returns the Secret that snapshot-controller would note on a new content, or nil. The use is "snapshotter" or
// "group-snapshotter". A tenant chooses a snapshot's name, so that cannot stand for a namespace.
func SnapshotSecret(class map[string]string, use, kind, content string, snapshot corev1.ObjectReference) (*corev1.SecretReference, error) {
	inNamespace := map[string]string{kind + "content.name": content, kind + ".namespace": snapshot.Namespace}
	inName := maps.Clone(inNamespace)
	inName[kind+".name"] = snapshot.Name
	return snapshotSecret(class, use, inName, inNamespace)
}

func snapshotSecret(class map[string]string, use string, inName, inNamespace map[string]string) (*corev1.SecretReference, error) {
	name, namespace, err := secretKind{name: use}.templates(class)
	if err != nil || name == "" {
		return nil, err
	}
	expand := func(template string, tokens map[string]string) string {
		return os.Expand(template, func(token string) string { return cmp.Or(tokens[token], "${"+token+"}") })
	}
	ref := &corev1.SecretReference{Name: expand(name, inName), Namespace: expand(namespace, inNamespace)}
	if len(validation.IsDNS1123Subdomain(ref.Name))+len(validation.IsDNS1123Label(ref.Namespace)) > 0 {
		return nil, fmt.Errorf("its %s Secret resolves to %.80q in %.80q, which is no valid name; its name can have only ${%s}",
			use, ref.Name, ref.Namespace, strings.Join(slices.Sorted(maps.Keys(inName)), "}, ${"))
	}
	return ref, nil
}
