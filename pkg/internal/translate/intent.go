package translate

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// maxMapSize is CSI's limit on the keys and values of one map together.
const maxMapSize = 4 << 10

// The parameters that --extra-create-metadata adds.
const (
	keyClaimName      = csiPrefix + "pvc/name"
	keyClaimNamespace = csiPrefix + "pvc/namespace"
	keyVolumeName     = csiPrefix + "pv/name"
)

// VolumeIntent is everything needed to create one volume and its PV, with neither claim,
// class nor node at hand. It is what a journal record freezes, so its JSON is a
// stored format: add fields, never change them. It names Secrets and holds none.
type VolumeIntent struct {
	Request
	// Node is the selected node, if any.
	Node string `json:"node,omitempty"`

	Class       string                               `json:"class"`
	Provisioner string                               `json:"provisioner"`
	Migrated    bool                                 `json:"migrated,omitempty"`
	Policy      corev1.PersistentVolumeReclaimPolicy `json:"policy"`
	ReadOnly    bool                                 `json:"readOnly,omitempty"`
	// Secrets holds the kinds other than the provisioner's.
	Secrets         map[string]*corev1.SecretReference `json:"secrets,omitempty"`
	AttributesClass string                             `json:"attributesClass,omitempty"`
	Labels          map[string]string                  `json:"labels,omitempty"`
	Annotations     map[string]string                  `json:"annotations,omitempty"`
	Recover         Recover                            `json:"recover,omitempty"`
	// ByClaimName are the parameters that a template built from the claim's name, and not from the PV's.
	ByClaimName []string `json:"byClaimName,omitempty"`
	// Placement is a digest of the class's limits on topology, if it has any.
	Placement string `json:"placement,omitempty"`
}

// Request is the part of a VolumeIntent that the driver sees.
type Request struct {
	Name         string                              `json:"name"`
	Bytes        int64                               `json:"bytes"`
	AccessModes  []corev1.PersistentVolumeAccessMode `json:"accessModes"`
	MultiWriter  bool                                `json:"multiWriter,omitempty"`
	Block        bool                                `json:"block,omitempty"`
	FSType       string                              `json:"fsType,omitempty"`
	MountOptions []string                            `json:"mountOptions,omitempty"`
	Secret       *corev1.SecretReference             `json:"secret,omitempty"`
	// Parameters are the same for all claims of a class. ClaimParameters go on top of them.
	Parameters        map[string]string  `json:"parameters,omitempty"`
	ClaimParameters   map[string]string  `json:"claimParameters,omitempty"`
	MutableParameters map[string]string  `json:"mutableParameters,omitempty"`
	Source            *Source            `json:"source,omitempty"`
	Segments          []topology.Segment `json:"segments,omitempty"`
	FirstSegment      int                `json:"firstSegment,omitempty"`
	// ClaimMutable has the values of the class's mutable keys. MutableParameters, which are the attributes class's, go on top of them.
	ClaimMutable map[string]string `json:"claimMutable,omitempty"`
}

// Source is a snapshot or a claim to fill a volume from.
type Source struct {
	Kind      string `json:"kind"`
	Namespace string `json:"namespace"`
	Name      string `json:"name"`
	// Handle is the driver's ID of it.
	Handle string `json:"handle,omitempty"`
}

// The kinds of Source.
const (
	KindSnapshot = "VolumeSnapshot"
	KindClaim    = "PersistentVolumeClaim"
)

// Settings are the flags and capabilities that shape a VolumeIntent.
type Settings struct {
	DefaultFSType                                string
	ExtraMetadata, ReadOnly, MultiWriter, Modify bool
}

// Input is what a VolumeIntent is made from.
type Input struct {
	Name   string
	Claim  *corev1.PersistentVolumeClaim
	Class  *storagev1.StorageClass
	Policy Policy
	// Namespace is the claim's. It is needed only if the policy's templates read it.
	Namespace *corev1.Namespace
	// Read hears of each label and annotation that the result depends on.
	Read func(Token)
}

// NewVolumeIntent works out all of a VolumeIntent that follows from the claim and the class.
// The caller adds the source, the attributes class and the topology.
func NewVolumeIntent(settings Settings, in Input) (VolumeIntent, error) {
	claim, class := in.Claim, in.Class
	if claim.Spec.Selector != nil {
		return VolumeIntent{}, errors.New("a claim with a selector cannot be provisioned; recreate it without one, or create a PV that matches")
	}
	if err := checkLimits(in); err != nil {
		return VolumeIntent{}, err
	}
	v := VolumeIntent{
		Request: Request{
			Name:         in.Name,
			Bytes:        claim.Spec.Resources.Requests.Storage().Value(),
			AccessModes:  claim.Spec.AccessModes,
			MultiWriter:  settings.MultiWriter,
			Block:        ptr.Deref(claim.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock,
			MountOptions: class.MountOptions,
		},
		Class:       class.Name,
		Provisioner: class.Provisioner,
		Policy:      ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete),
		ReadOnly:    settings.ReadOnly && slices.Equal(claim.Spec.AccessModes, []corev1.PersistentVolumeAccessMode{corev1.ReadOnlyMany}),
		Recover:     in.Policy.Recover,
		Placement:   placementOf(class, in.Policy),
	}
	if in.Policy.DeleteAfter != "" {
		v.Annotations = with(v.Annotations, wellknown.AnnDeleteAfter, in.Policy.DeleteAfter)
	}
	if err := v.CopyMetadata(claim, in.Policy); err != nil {
		return VolumeIntent{}, err
	}
	if err := v.readClass(settings, in); err != nil {
		return VolumeIntent{}, &ClassError{class.Name, err}
	}
	if _, err := v.capabilities(); err != nil {
		return VolumeIntent{}, err
	}
	return v, nil
}

func (v *VolumeIntent) readClass(settings Settings, in Input) error {
	if err := v.readParameters(in.Class.Parameters); err != nil {
		return err
	}
	v.FSType = cmp.Or(v.FSType, settings.DefaultFSType)
	for _, kind := range secretKinds() {
		ref, err := kind.resolve(in.Class.Parameters, in.Name, in.Claim, in.Read)
		switch {
		case err != nil:
			return err
		case kind == provisionerSecret():
			v.Secret = ref
		case ref != nil:
			v.Secrets = with(v.Secrets, kind.name, ref)
		}
	}
	if settings.ExtraMetadata {
		v.ClaimParameters = ClaimMetadata(in.Claim, in.Name)
	}
	if err := v.renderTemplates(in); err != nil {
		return err
	}
	return v.renderMutable(settings, in)
}

func (v *VolumeIntent) readParameters(parameters map[string]string) error {
	known := []string{csiPrefix + "fstype"}
	for _, kind := range append(secretKinds(), secretKind{}) {
		name, namespace := kind.keys()
		known = append(known, name, namespace)
	}
	fsTypeKey := ""
	for _, key := range slices.Sorted(maps.Keys(parameters)) {
		if key == csiPrefix+"fstype" || strings.EqualFold(key, "fstype") {
			if fsTypeKey != "" {
				return fmt.Errorf("both %s and %s are set; keep only %sfstype", fsTypeKey, key, csiPrefix)
			}
			fsTypeKey, v.FSType = key, parameters[key]
		}
		switch {
		case strings.HasPrefix(key, wellknown.Prefix) || slices.Contains(known, key):
		case strings.HasPrefix(key, csiPrefix):
			return fmt.Errorf("unknown parameter %s; did you mean %s?", key, nearest(key, known))
		default:
			v.Parameters = with(v.Parameters, key, parameters[key])
		}
	}
	return nil
}

func (v *VolumeIntent) renderTemplates(in Input) error {
	if len(in.Policy.Params) == 0 {
		return nil
	}
	for _, name := range slices.Sorted(maps.Keys(in.Policy.Params)) {
		value, err := in.Render(name, in.Policy.Params[name])
		if err != nil {
			return fmt.Errorf("%s%s: %w", wellknown.ClassParamPrefix, name, err)
		}
		v.setFromTemplate(name, value, in.Policy.Params[name])
	}
	if size := mapSize(v.parameters()); size > maxMapSize {
		return fmt.Errorf("with its templates filled in, the parameters take %d bytes and CSI allows %d; shorten the values that they read", size,
			maxMapSize)
	}
	return nil
}

// Render fills in the template for one of the driver's parameters. What it reads stays text, also to a driver that expands that parameter.
func (in Input) Render(parameter string, template Template) (string, error) {
	return template.Render(func(token Token) (string, bool) {
		value, found := in.Lookup(token)
		return place.Quote(parameter, value), found
	})
}

// Lookup returns the value of a token.
func (in Input) Lookup(token Token) (string, bool) {
	var from map[string]string
	switch token.Field {
	case "pvc.name":
		return in.Claim.Name, true
	case "pvc.namespace":
		return in.Claim.Namespace, true
	case "pv.name":
		return in.Name, true
	case "class.name":
		return in.Class.Name, true
	case FieldClaimLabels:
		from = in.Claim.Labels
	case FieldClaimAnnotations:
		from = in.Claim.Annotations
	case FieldNamespaceLabels:
		from = in.Namespace.Labels
	case FieldNamespaceAnnotations:
		from = in.Namespace.Annotations
	}
	if in.Read != nil {
		in.Read(token)
	}
	value, found := from[token.Key]
	return value, found
}

// with sets a key in a map that may be nil, so that an empty map is always nil and survives JSON.
func with[V any](m map[string]V, key string, value V) map[string]V {
	if m == nil {
		m = map[string]V{}
	}
	m[key] = value
	return m
}

const (
	// maxName is CSI's limit on a string.
	maxName = 128
	// maxMetadata bounds the labels and annotations that are copied to a PV. Kubernetes allows
	// 256 KiB of annotations, and the rest is for Outrigger's and Kubernetes' own.
	maxMetadata = 250 << 10
)

// checkLimits refuses what would make the request invalid.
func checkLimits(in Input) error {
	// Kubernetes rounds a larger binary quantity down to this very value.
	if size := in.Claim.Spec.Resources.Requests.Storage(); size.CmpInt64(math.MaxInt64) >= 0 {
		return fmt.Errorf("the requested size %s is too large for CSI, whose sizes have 63 bits; recreate the claim with a size below 8Ei", size)
	}
	if len(in.Name) > maxName {
		return fmt.Errorf("the volume's name would have %d bytes and CSI allows %d; shorten --volume-name-prefix", len(in.Name), maxName)
	}
	return nil
}

// MetadataError means that a class copies more of a claim's labels and annotations than a PV can hold.
type MetadataError struct{ size int }

func (e *MetadataError) Error() string {
	return fmt.Sprintf("the labels and annotations to copy to the PV take %d bytes, and the limit is %d", e.size, maxMetadata)
}

// Advice says what to do.
func (e *MetadataError) Advice() string {
	return fmt.Sprintf("Shorten them on the claim, or narrow the class's %s and %s", wellknown.ClassPVLabels, wellknown.ClassPVAnnotations)
}

// CopyMetadata replaces the intent's copies of a claim's labels and annotations.
func (v *VolumeIntent) CopyMetadata(claim *corev1.PersistentVolumeClaim, policy Policy) error {
	labels, annotations := copyKeys(claim.Labels, policy.PVLabels), copyKeys(claim.Annotations, policy.PVAnnotations)
	if size := mapSize(labels) + mapSize(annotations); size > maxMetadata {
		return &MetadataError{size}
	}
	if delay, delayed := v.Annotations[wellknown.AnnDeleteAfter]; delayed {
		annotations = with(annotations, wellknown.AnnDeleteAfter, delay)
	}
	v.Labels, v.Annotations = labels, annotations
	return nil
}

// Annotated returns the intent with one more annotation for its PV.
func (v VolumeIntent) Annotated(key, value string) VolumeIntent {
	v.Annotations = with(maps.Clone(v.Annotations), key, value)
	return v
}

func mapSize(m map[string]string) (size int) {
	for key, value := range m {
		size += len(key) + len(value)
	}
	return size
}
