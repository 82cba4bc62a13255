package adopt

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/reports"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// A twin is a volume that the list has under one handle and a PV under another. To delete either erases both.

func twinError(pv *corev1.PersistentVolume, handle, why string) error {
	return fmt.Errorf("%s may be the volume of pv/%s in another spelling, because %s. "+
		"Deleting a second PV for it would erase that one's data. If the backend shows that no PV uses it, pass --distinct", handle, pv.Name, why)
}

// checkLookAlikes needs no report.
func checkLookAlikes(pvs []corev1.PersistentVolume, driver, handle string) error {
	for i := range pvs {
		if other := translate.Handle(&pvs[i], driver); place.Resembles(handle, other) {
			return twinError(&pvs[i], handle, "that PV has the handle "+other)
		}
	}
	return nil
}

// checkAccountedFor wants every PV of the driver to be known as some other volume.
func checkAccountedFor(pvs []corev1.PersistentVolume, stored []reports.Stored, driver, handle string) error {
	known := knowledgeOf(stored)
	for i := range pvs {
		pv, other := &pvs[i], translate.Handle(&pvs[i], driver)
		if other == "" || known.unnamed[other] {
			continue
		}
		wasLookedFor, isAccountedFor := known.of(other)
		// The driver has made it since, and spells the handles of the PVs before it as its list does.
		isFresh := !wasLookedFor && pv.Annotations[wellknown.AnnProvisionedBy] != "" && known.spellsAlike
		switch {
		case isAccountedFor, isFresh:
		case wasLookedFor:
			return twinError(pv, handle, "the driver does not list that PV's handle")
		default:
			return twinError(pv, handle, "the audit has yet to look for that PV, which its next pass does")
		}
	}
	return nil
}

// knowledge is what the reports of a driver tell together. Under --node-deployment each node has one.
type knowledge struct {
	sightings []findings.Sightings
	// unnamed are handles as the list spells them.
	unnamed map[string]bool
	// spellsAlike says that a list has had some PV's very handle.
	spellsAlike bool
}

func knowledgeOf(stored []reports.Stored) knowledge {
	k := knowledge{unnamed: map[string]bool{}}
	for _, s := range stored {
		k.sightings = append(k.sightings, s.Volumes.Sightings)
		for _, sighting := range s.Volumes.Sightings {
			k.spellsAlike = k.spellsAlike || sighting.ByOwnHandle
		}
		for _, f := range s.Volumes.Findings {
			if f.Kind == findings.UnnamedVolume {
				k.unnamed[f.Handle] = true
			}
		}
	}
	return k
}

func (k knowledge) of(handle string) (wasLookedFor, isAccountedFor bool) {
	for _, sightings := range k.sightings {
		sighting, found := sightings.Of(handle)
		wasLookedFor, isAccountedFor = wasLookedFor || found, isAccountedFor || sighting.IsAccountedFor
	}
	return wasLookedFor, isAccountedFor
}
