package translate

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// MutableKeys returns the text of a class's mutable templates by the driver's parameter name, whatever else is wrong with it.
func MutableKeys(class *storagev1.StorageClass) map[string]string {
	var texts map[string]string
	for key, text := range policyKeys(class) {
		if name, isMutable := strings.CutPrefix(key, wellknown.ClassMutablePrefix); isMutable {
			texts = with(texts, name, text)
		}
	}
	return texts
}

// CheckMutableSize refuses mutable parameters that are too large for one request.
func CheckMutableSize(values map[string]string) error {
	if size := mapSize(values); size > maxMapSize {
		return fmt.Errorf("with their templates filled in, the mutable parameters take %d bytes and CSI allows %d; "+
			"shorten the values that they read", size, maxMapSize)
	}
	return nil
}

func (v *VolumeIntent) renderMutable(settings Settings, in Input) error {
	for _, name := range slices.Sorted(maps.Keys(in.Policy.Mutable)) {
		if !settings.Modify {
			return fmt.Errorf("%s%s: the driver lacks the capability MODIFY_VOLUME; use %s%s for a value that is set once",
				wellknown.ClassMutablePrefix, name, wellknown.ClassParamPrefix, name)
		}
		value, err := in.Render(name, in.Policy.Mutable[name])
		if err != nil {
			return fmt.Errorf("%s%s: %w", wellknown.ClassMutablePrefix, name, err)
		}
		v.ClaimMutable = with(v.ClaimMutable, name, value)
	}
	return CheckMutableSize(v.ClaimMutable)
}

// mutable returns the mutable parameters of a create. An attributes class wins over a template.
func (r Request) mutable() map[string]string {
	if len(r.ClaimMutable) == 0 {
		return r.MutableParameters
	}
	merged := maps.Clone(r.ClaimMutable)
	maps.Copy(merged, r.MutableParameters)
	return merged
}

// Applied is the value of wellknown.AnnApplied. Its JSON is a stored format: add fields, never change them.
type Applied struct {
	// Values are those that the driver is known to have. It may have any value for another name.
	Values map[string]string `json:"values,omitempty"`
	// Sending says that a call may have been sent whose result is not stored.
	Sending bool `json:"sending,omitempty"`
}

// AppliedOf reads a PV's annotation. One that cannot be read says nothing, so every value is sent again.
func AppliedOf(pv *corev1.PersistentVolume) Applied {
	var applied Applied
	if json.Unmarshal([]byte(pv.Annotations[wellknown.AnnApplied]), &applied) != nil {
		return Applied{}
	}
	return applied
}

// Without returns what is known once the values of some names are not.
func (a Applied) Without(names ...string) Applied {
	a.Values = maps.Clone(a.Values)
	maps.DeleteFunc(a.Values, func(name, _ string) bool { return slices.Contains(names, name) })
	return a
}

// With returns what is known once the driver has taken some values.
func (a Applied) With(values map[string]string) Applied {
	a.Values = maps.Clone(a.Values)
	for name, value := range values {
		a.Values = with(a.Values, name, value)
	}
	return a
}

// Annotation returns the annotation's value, or "" if the PV needs none.
func (a Applied) Annotation() string {
	if len(a.Values) == 0 && !a.Sending {
		return ""
	}
	text, _ := json.Marshal(a) // strings and a bool can always be encoded
	return string(text)
}

// applied is what the driver has once it has answered the request.
func (r Request) applied() Applied {
	return Applied{Values: r.ClaimMutable}.Without(slices.Collect(maps.Keys(r.MutableParameters))...)
}
