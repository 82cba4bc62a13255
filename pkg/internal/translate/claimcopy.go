package translate

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// MaxClaimCopy bounds an encoded ClaimCopy.
const MaxClaimCopy = 16 << 10

// ClaimCopy is what a restore needs of a claim. Its JSON is a stored format: the value of wellknown.AnnClaim.
type ClaimCopy struct {
	UID         types.UID                           `json:"uid"`
	Request     resource.Quantity                   `json:"request"`
	AccessModes []corev1.PersistentVolumeAccessMode `json:"accessModes,omitempty"`
	Labels      map[string]string                   `json:"labels,omitempty"`
	Annotations map[string]string                   `json:"annotations,omitempty"`
	Owners      []metav1.OwnerReference             `json:"owners,omitempty"`
	// These cannot be changed on a claim, so its manifest applies only to one that has them.
	DataSource    *corev1.TypedLocalObjectReference `json:"dataSource,omitempty"`
	DataSourceRef *corev1.TypedObjectReference      `json:"dataSourceRef,omitempty"`
	Selector      *metav1.LabelSelector             `json:"selector,omitempty"`
	// Omitted counts the labels, owners and annotations that did not fit.
	Omitted int `json:"omitted,omitempty"`
}

// EncodeClaim returns a claim's ClaimCopy. Labels get room first, then owners, and then annotations, the shortest first.
func EncodeClaim(claim *corev1.PersistentVolumeClaim) string {
	c := ClaimCopy{UID: claim.UID, Request: *claim.Spec.Resources.Requests.Storage()}
	for _, mode := range claim.Spec.AccessModes {
		if !slices.Contains(c.AccessModes, mode) {
			c.AccessModes = append(c.AccessModes, mode)
		}
	}
	whole := c
	whole.DataSource, whole.DataSourceRef, whole.Selector = claim.Spec.DataSource, claim.Spec.DataSourceRef, claim.Spec.Selector
	if len(encode(whole)) <= MaxClaimCopy/4 {
		c = whole
	}
	const fieldNames = 100
	room := MaxClaimCopy - len(encode(c)) - fieldNames
	fits := func(encoded string) bool {
		if len(encoded) >= room {
			c.Omitted++
			return false
		}
		room -= len(encoded) + len(",")
		return true
	}
	for _, key := range shortestFirst(claim.Labels) {
		if fits(encode([]string{key, claim.Labels[key]})) {
			c.Labels = with(c.Labels, key, claim.Labels[key])
		}
	}
	for _, owner := range claim.OwnerReferences {
		if fits(encode(owner)) {
			c.Owners = append(c.Owners, owner)
		}
	}
	for _, key := range shortestFirst(claim.Annotations) {
		if !isOfBinding(key) && fits(encode([]string{key, claim.Annotations[key]})) {
			c.Annotations = with(c.Annotations, key, claim.Annotations[key])
		}
	}
	return encode(c)
}

// DecodeClaim returns the copy on a PV, if that is of the claim with the UID.
func DecodeClaim(pv *corev1.PersistentVolume, uid types.UID) (c ClaimCopy, found bool) {
	if err := json.Unmarshal([]byte(pv.Annotations[wellknown.AnnClaim]), &c); err != nil || c.UID != uid {
		return ClaimCopy{}, false
	}
	return c, true
}

func encode[T ClaimCopy | metav1.OwnerReference | []string](value T) string {
	encoded, _ := json.Marshal(value) // these types always encode
	return string(encoded)
}

func shortestFirst(m map[string]string) []string {
	return slices.SortedFunc(maps.Keys(m), func(a, b string) int { return cmp.Or(len(m[a])-len(m[b]), strings.Compare(a, b)) })
}

// isOfBinding reports whether a claim's annotation is about how it got its volume.
func isOfBinding(key string) bool {
	domain, _, _ := strings.Cut(key, "/")
	domains := []string{"pv.kubernetes.io", "volume.kubernetes.io", "volume.beta.kubernetes.io", "volume.alpha.kubernetes.io"}
	return slices.Contains(domains, domain) || key == wellknown.AnnRestoring
}
