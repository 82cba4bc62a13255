package diagnose

import (
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/places"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// ListVolumes names a few PVs as kubectl spells them.
func ListVolumes(pvs []string) string {
	return namesOf(pvs, func(name string) string { return Ref{Kind: Volumes, Name: name}.String() })
}

func (w *walk) sharers(pv *corev1.PersistentVolume) []string {
	if w.onlyStuck {
		return nil
	}
	return w.places().Sharers(pv)
}

// goneFromMark returns the PVs that a PV waits for, and that someone has removed without their volumes.
func (v *view) goneFromMark(pv *corev1.PersistentVolume) []string {
	return slices.DeleteFunc(mark.Of(pv).SupersededBy, func(name string) bool {
		if name == sharing.Others {
			return true
		}
		_, gone := lookUp(v, v.volumes, name, Ref{Kind: Volumes, Name: name})
		return !gone
	})
}

// superseded explains a PV that is retained for the sake of others, and is not in the trash.
func (w *walk) superseded(pv *corev1.PersistentVolume) {
	if w.onlyStuck {
		return
	}
	alone := leaveSuperseded.with(pv.Name)
	if gone := w.goneFromMark(pv); len(gone) > 0 {
		why := fmt.Sprintf("Outrigger keeps this volume, because its storage may still hold the data of %s, which was removed "+
			"without its volume.", ListVolumes(gone))
		w.find(OK, "Retained", why, alone)
		return
	}
	why := fmt.Sprintf("The volume is kept, because deleting it would erase the data of %s too. "+
		"Nothing needs doing: Outrigger deletes it after the last volume that needs its storage.", ListVolumes(places.Marked(pv)))
	w.find(Waiting, "Superseded", why, keepTrashed.with(pv.Name).and(alone))
}

// checkSharing goes by what upstream does: it deletes the volume of every Released PV with the policy Delete, whoever has its storage.
func (v *view) checkSharing(r *Rollback, driver string) {
	var erasing, unknown, superseded, live []string
	wanted := v.wantedClaimNames(driver)
	for i := range v.Volumes {
		pv := &v.Volumes[i]
		deletes := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
		switch {
		case volumeDriver(pv) != driver || !places.IsDeletedBy(pv, driver):
		case mark.IsSuperseded(pv):
			superseded = append(superseded, pv.Name)
		case !deletes:
		case released(pv):
			if v.holdsOthersData(pv, wanted) {
				erasing = append(erasing, pv.Name)
			}
		case len(v.places().Needers(pv)) > 0:
			switch leaving, known := v.losesClaim(pv); {
			case !known:
				unknown = append(unknown, pv.Name)
			case leaving:
				erasing = append(erasing, pv.Name)
			default:
				live = append(live, pv.Name)
			}
		}
	}
	r.block("Volumes that upstream would delete, and with them the data of another PV", erasing)
	r.block("Volumes that share their storage, and whose claims could not be read", unknown)
	r.note("Superseded volumes, which upstream would keep for good", superseded)
	r.note("Volumes in use whose deletion under upstream would erase the data of another PV too", live)
}

// holdsOthersData reports whether deleting a released PV's volume could erase data that someone needs or has kept.
func (v *view) holdsOthersData(pv *corev1.PersistentVolume, wantedClaimNames map[string]bool) bool {
	if len(v.places().Needers(pv)) > 0 || len(v.goneFromMark(pv)) > 0 {
		return true
	}
	// The signs count only for a deletion that upstream would not have made so late, and not once an administrator has overruled them.
	signsCount := mark.Of(pv).IsOverdue && pv.Annotations[wellknown.AnnRetained] != wellknown.RetainedMaybeShared
	hasSigns := translate.SharingOf(pv, v.classes[translate.ClassOfVolume(pv)], places.Settings()) != translate.WithNone
	return signsCount && hasSigns && wantedClaimNames[boundClaim(pv).Name]
}

// wantedClaimNames returns the names of the claims, in any namespace, whose volumes are not due for deletion.
func (v *view) wantedClaimNames(driver string) map[string]bool {
	wanted := map[string]bool{}
	for i := range v.Volumes {
		pv := &v.Volumes[i]
		if volumeDriver(pv) == driver && (cluster.IsTrashed(pv) || !mark.IsLeaving(pv)) {
			wanted[boundClaim(pv).Name] = true
		}
	}
	return wanted
}

// losesClaim reports whether Kubernetes is about to release a PV, because its claim is gone or going.
func (v *view) losesClaim(pv *corev1.PersistentVolume) (leaving, known bool) {
	if pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID == "" {
		return false, true
	}
	claim, gone := lookUp(v, v.claims, boundClaim(pv), boundClaim(pv))
	if claim == nil {
		return gone, gone
	}
	return claim.UID != pv.Spec.ClaimRef.UID || claim.DeletionTimestamp != nil, true
}
