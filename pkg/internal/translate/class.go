package translate

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	storagehelpers "k8s.io/component-helpers/storage/volume"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// ClassOf returns the name of a claim's class.
func ClassOf(claim *corev1.PersistentVolumeClaim) string {
	return storagehelpers.GetPersistentVolumeClaimClass(claim)
}

// ClassOfVolume returns the name of a PV's class.
func ClassOfVolume(pv *corev1.PersistentVolume) string {
	return storagehelpers.GetPersistentVolumeClass(pv)
}

// BindsLate reports whether a class waits for the scheduler to select a node.
func BindsLate(class *storagev1.StorageClass) bool {
	return ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
}

// IsNewOrCorrected reports whether a change of a class could let something succeed that failed before. Either may be nil.
func IsNewOrCorrected(old, now *storagev1.StorageClass) bool {
	if old == nil || now == nil {
		return now != nil
	}
	before, after := *old, *now
	before.ResourceVersion, after.ResourceVersion = "", ""
	before.AllowVolumeExpansion, after.AllowVolumeExpansion = nil, nil
	return !equality.Semantic.DeepEqual(before, after)
}

// Recover is what a class's author says about whether its volumes share their storage.
type Recover string

const (
	// RecoverAuto leaves it to the signs.
	RecoverAuto Recover = ""
	// RecoverRetain says that the class's volumes may share their storage.
	RecoverRetain Recover = "retain"
	// RecoverDelete vouches that they never do.
	RecoverDelete Recover = "delete"
)

// parseRecover returns RecoverRetain with its error, for a caller that has to go on.
func parseRecover(value string) (Recover, error) {
	switch mode := Recover(strings.ToLower(strings.TrimSpace(value))); mode {
	case RecoverAuto, "auto":
		return RecoverAuto, nil
	case RecoverRetain, RecoverDelete:
		return mode, nil
	}
	return RecoverRetain, fmt.Errorf(`%.40q is none of "auto", "retain" and "delete"`, value)
}

func saferRecover(a, b Recover) Recover {
	switch {
	case a == RecoverRetain || b == RecoverRetain:
		return RecoverRetain
	case a == RecoverDelete && b == RecoverDelete:
		return RecoverDelete
	}
	return RecoverAuto
}

// Safeguarded returns the intent with the safer of its own and the present class's reclaim
// policy, delete-after and recover. The class may be nil, or have mistakes.
func (v VolumeIntent) Safeguarded(class *storagev1.StorageClass) VolumeIntent {
	if class == nil {
		return v
	}
	if ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete) != corev1.PersistentVolumeReclaimDelete {
		v.Policy = corev1.PersistentVolumeReclaimRetain
	}
	keys := policyKeys(class)
	present, _ := parseRecover(keys[wellknown.ClassRecover])
	v.Recover = saferRecover(v.Recover, present)
	if delay, delayed := keys[wellknown.ClassDeleteAfter]; delayed && isLonger(delay, v.Annotations[wellknown.AnnDeleteAfter]) {
		v = v.Annotated(wellknown.AnnDeleteAfter, strings.TrimSpace(delay))
	}
	return v
}

// isLonger compares two values of delete-after. One that cannot be read keeps its volume until it is corrected.
func isLonger(delay, than string) bool {
	a, unreadable := ParseDuration(delay)
	b, none := ParseDuration(than)
	return unreadable != nil || none != nil || a > b
}

// Delay is a value of delete-after. One that cannot be read keeps its volume until it is corrected.
type Delay struct {
	Value string
	// FromClass says that the PV has no value of its own.
	FromClass bool
}

// DelayOf returns how long a PV's volume outlives its claim under the policy Delete, if it does. The class may be nil.
// A PV's own value wins, and a new PV gets one. So an edit of the class reaches only the PVs that were made without the key.
func DelayOf(pv *corev1.PersistentVolume, class *storagev1.StorageClass) (delay Delay, delayed bool) {
	delay.Value, delayed = mark.OwnPeriod(pv)
	if !delayed && !mark.Of(pv).HasWaited {
		delay = Delay{Value: ClassDelay(class), FromClass: true}
		if class == nil {
			delay.Value = pv.Annotations[wellknown.AnnClassDeleteAfter]
		}
		delayed = delay.Value != ""
	}
	period, unreadable := ParseDuration(delay.Value)
	return delay, delayed && (period > 0 || unreadable != nil)
}

// ClassDelay returns a class's delete-after, whatever else is wrong with it, or "". The class may be nil.
func ClassDelay(class *storagev1.StorageClass) string {
	if class == nil {
		return ""
	}
	return strings.TrimSpace(policyKeys(class)[wellknown.ClassDeleteAfter])
}

// TrashLimit returns how much a namespace may have in the trash and still get volumes of a class. It is nil without a valid limit.
func TrashLimit(class *storagev1.StorageClass) *resource.Quantity {
	limit, _ := parseTrashLimit(policyKeys(class)[wellknown.ClassTrashLimit])
	return limit
}

func parseTrashLimit(value string) (*resource.Quantity, error) {
	if value = strings.TrimSpace(value); value == "" {
		return nil, nil
	}
	limit, err := resource.ParseQuantity(value)
	if err != nil || limit.Sign() < 0 {
		return nil, fmt.Errorf("%.40q is not a size such as 500Gi", value)
	}
	return &limit, nil
}

// placementOf tells a class's own limits on topology from the nodes that happen to exist.
func placementOf(class *storagev1.StorageClass, policy Policy) string {
	if len(class.AllowedTopologies)+len(policy.Zones) == 0 {
		return ""
	}
	text := fmt.Appendf(nil, "%q %q", policy.Zones, policy.ZoneKey)
	for _, term := range class.AllowedTopologies {
		text = append(text, ';')
		for _, expression := range term.MatchLabelExpressions {
			text = fmt.Appendf(text, "%q %q", expression.Key, expression.Values)
		}
	}
	sum := sha256.Sum256(text)
	return fmt.Sprintf("%x", sum[:8])
}

// Supersedes reports whether the intent that a claim would get now asks for another volume than the
// one that was sent. Nodes that join or leave make no difference, unless the place that was preferred has gone.
func (v VolumeIntent) Supersedes(sent VolumeIntent) bool {
	now, before := v.Request, sent.Request
	now.Segments, now.FirstSegment = nil, 0
	before.Segments, before.FirstSegment = nil, 0
	if !equality.Semantic.DeepEqual(now, before) {
		return true
	}
	isPreferred := func(segment topology.Segment) bool { return maps.Equal(segment, sent.Preferred()) }
	switch {
	case v.Placement != sent.Placement && !slices.EqualFunc(v.Segments, sent.Segments, maps.Equal):
		return true
	case v.Node != "":
		return !isPreferred(v.Preferred())
	case len(v.Segments) == 0 || len(sent.Segments) == 0:
		return false
	}
	// The first look spares a search of a large cluster's segments.
	return !isPreferred(v.Preferred()) && !slices.ContainsFunc(v.Segments, isPreferred)
}

// Preferred returns the place that the driver is asked to try first, or nil.
func (r Request) Preferred() topology.Segment {
	if len(r.Segments) == 0 {
		return nil
	}
	return r.Segments[r.FirstSegment%len(r.Segments)]
}
