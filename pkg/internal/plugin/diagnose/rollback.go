package diagnose

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Rollback says whether upstream's sidecars could take over now.
type Rollback struct {
	// Clean is true only if that is certain.
	Clean bool `json:"clean"`
	// Blockers would erase data, leak a volume or break a class. Notes are changes to expect.
	Blockers []string `json:"blockers,omitempty"`
	Notes    []string `json:"notes,omitempty"`
}

func (r *Rollback) block(what string, objects []string) {
	if len(objects) > 0 {
		r.Blockers = append(r.Blockers, fmt.Sprintf("%s: %s.", what, names(objects)))
	}
}

func (r *Rollback) note(what string, objects []string) {
	if len(objects) > 0 {
		r.Notes = append(r.Notes, fmt.Sprintf("%s: %s.", what, names(objects)))
	}
}

func (v *view) rollback(driver string) Rollback {
	var r Rollback
	v.checkJournals(&r, driver)
	v.checkClasses(&r, driver)
	v.checkVolumes(&r, driver)
	v.checkSharing(&r, driver)
	v.checkHealth(&r, driver)
	v.checkSnapshots(&r, driver)
	needed := []Kind{Journals, Leases, Classes, Volumes}
	if slices.ContainsFunc(v.AttacherJournals, func(j Journal) bool { return j.Driver == driver && len(j.AttacherRecords) > 0 }) {
		needed = append(needed, Attachments)
	}
	v.checkRead(&r, needed...)
	r.Clean = len(r.Blockers) == 0
	return r
}

func (v *view) checkRead(r *Rollback, needed ...Kind) {
	var unread []string
	for _, kind := range needed {
		if !v.read(kind) {
			unread = append(unread, string(kind))
		}
	}
	r.block("Could not be checked", unread)
}

func (v *view) checkJournals(r *Rollback, driver string) {
	var open, published, detached, damaged []string
	for _, j := range slices.Concat(v.Journals, v.AttacherJournals) {
		if j.Driver != driver {
			continue
		}
		if j.Damage != "" {
			damaged = append(damaged, j.Namespace+"/"+j.Name)
		}
		for _, record := range j.Records {
			open = append(open, record.Volume)
		}
		published = append(published, v.withoutAttachment(j.AttacherRecords, false)...)
		detached = append(detached, v.withoutAttachment(j.AttacherRecords, true)...)
	}
	r.block("Open journal records, whose volumes could leak", open)
	r.block("Volumes that would stay attached, because their VolumeAttachment is gone", published)
	r.block("Detached volumes whose unanswered detach could still take effect and undo a new attach", detached)
	r.block("Unreadable journals, which may hold open records", damaged)
}

// withoutAttachment describes the records that upstream would not close. It detaches by the attachment alone.
func (v *view) withoutAttachment(records []AttacherRecord, detached bool) []string {
	if len(records) == 0 || !v.read(Attachments) {
		return nil
	}
	byUID := index(v.Attachments, (*storagev1.VolumeAttachment).GetUID)
	var found []string
	for _, record := range records {
		if record.Detached == detached && byUID[record.AttachmentUID] == nil {
			found = append(found, record.Handle+" on "+record.Node)
		}
	}
	return found
}

func (v *view) checkClasses(r *Rollback, driver string) {
	var parameters, annotations []string
	for _, class := range v.Classes {
		switch {
		case class.Provisioner != driver:
		case hasOwnKey(class.Parameters):
			parameters = append(parameters, class.Name)
		case hasOwnKey(class.Annotations):
			annotations = append(annotations, class.Name)
		}
	}
	r.block("Classes whose "+wellknown.Prefix+" parameters upstream would pass to the driver", parameters)
	r.note("Classes whose "+wellknown.Prefix+" annotations upstream would ignore", annotations)
}

func (v *view) checkVolumes(r *Rollback, driver string) {
	var unprotected, deleted, renamed, trashed, delayed, wiping []string
	for i := range v.Volumes {
		pv := &v.Volumes[i]
		inTrash := cluster.IsTrashed(pv)
		deletes := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
		_, hasDelay := translate.DelayOf(pv, v.classes[translate.ClassOfVolume(pv)])
		switch {
		case volumeDriver(pv) != driver:
		case inTrash && pv.DeletionTimestamp != nil:
			// Upstream takes its finalizer off a PV with policy Retain, and the PV goes without its volume.
			deleted = append(deleted, pv.Name)
		case inTrash:
			trashed = append(trashed, pv.Name)
		case pv.Annotations[wellknown.AnnAttempt] != "" && v.awaitedByClaim(pv):
			renamed = append(renamed, pv.Name)
		case hasDelay && deletes && released(pv):
			unprotected = append(unprotected, pv.Name)
		case hasDelay && deletes:
			delayed = append(delayed, pv.Name)
		case pv.Annotations[wellknown.AnnWiping] != "":
			wiping = append(wiping, pv.Name)
		}
	}
	r.block("Volumes that are not protected yet, which upstream would erase at once", unprotected)
	r.block("Deleted PVs in the trash, whose volumes would leak", deleted)
	r.block("Unbound PVs that are not named after their claim's UID, whose claims upstream would give a second volume", renamed)
	r.note("Volumes that would stay in the trash for good", trashed)
	r.note("Volumes that would lose their delete-after period", delayed)
	r.note("Volumes whose recycling would stop", wiping)
}

// awaitedByClaim reports whether the claim that a PV was made for may still be waiting for a volume.
func (v *view) awaitedByClaim(pv *corev1.PersistentVolume) bool {
	if pv.Spec.ClaimRef == nil || released(pv) {
		return false
	}
	ref := boundClaim(pv)
	if pv.Status.Phase == corev1.VolumeBound && v.claims[ref] == nil {
		return false // not worth a request for each bound PV of other namespaces
	}
	claim, gone := lookUp(v, v.claims, ref, ref)
	if claim == nil {
		return !gone
	}
	return claim.UID == pv.Spec.ClaimRef.UID && claim.Spec.VolumeName == ""
}

func hasOwnKey(keys map[string]string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(keys)), func(key string) bool { return strings.HasPrefix(key, wellknown.Prefix) })
}
