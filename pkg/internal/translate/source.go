package translate

import (
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// withSource starts the Placement of a volume whose segments are its source's. It is part of a stored format.
const withSource = "source/"

// SetWithSource notes that the intent's segments are where its source is.
func (v *VolumeIntent) SetWithSource() { v.Placement = withSource + v.Placement }

// IsWithSource reports whether the volume is made where its source is, so that its pod has to follow it.
func (v VolumeIntent) IsWithSource() bool { return strings.HasPrefix(v.Placement, withSource) }

// PlacesWithSource reports whether a class, which may be nil, sets place-with-source, whatever else is wrong with it.
func PlacesWithSource(class *storagev1.StorageClass) bool {
	if class == nil {
		return false
	}
	on, _ := parseSwitch(policyKeys(class)[wellknown.ClassPlaceWithSource])
	return on
}

// PlaceOfVolumes returns the place of a volume, from the first of its PVs that tells.
func PlaceOfVolumes(driver string, pvs ...*corev1.PersistentVolume) topology.Place {
	for _, pv := range pvs {
		spec, _, err := CSISpec(pv, driver)
		if err != nil {
			continue
		}
		if place := topology.PlaceOfAffinity(spec.NodeAffinity); place != nil {
			return place
		}
	}
	return nil
}
