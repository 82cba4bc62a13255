// Package mark reads and words what Outrigger writes on a PV about its deletion. It is pure.
//
// A mark belongs to one PV object, and to one release of it. On a backup's copy, or on a PV
// that was given to a claim again, it is stale and counts for nothing.
package mark

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// neverInTrash is a value of wellknown.AnnWaited.
const neverInTrash = "0"

// Marks are those that count on a PV.
type Marks struct {
	// Deadline is the end of its time in the trash, as it is written.
	Deadline    string
	HasDeadline bool
	// HasWaited says that it is owed no further time in the trash, and LeftTrash that it was there.
	HasWaited, LeftTrash bool
	// SupersededBy are the PVs that it waits for.
	SupersededBy []string
	// IsOverdue says that its deletion is one that upstream would have made long ago, or never.
	IsOverdue bool
}

// Of returns the marks that count.
func Of(pv *corev1.PersistentVolume) Marks {
	if !belongTo(pv) {
		return Marks{}
	}
	var m Marks
	m.Deadline, m.HasDeadline = pv.Annotations[wellknown.AnnDeleteAt]
	waited, hasWaited := pv.Annotations[wellknown.AnnWaited]
	delayed := pv.Annotations[wellknown.AnnDelayed]
	m.LeftTrash = hasWaited && waited != neverInTrash || delayed == "delete-after"
	m.HasWaited = hasWaited || m.LeftTrash || delayed == "recovery"
	m.IsOverdue = m.HasDeadline || m.LeftTrash || delayed != ""

	// Whoever takes the deadline or the reason away means to keep the volume.
	isLeaving := m.HasDeadline || hasWaited
	names := pv.Annotations[wellknown.AnnSupersededBy]
	if isLeaving && names != "" && pv.Annotations[wellknown.AnnRetained] == wellknown.RetainedSuperseded {
		m.SupersededBy = strings.Split(names, ",")
	}
	return m
}

func belongTo(pv *corev1.PersistentVolume) bool {
	claim, phase := pv.Spec.ClaimRef, pv.Status.Phase
	if claim == nil || claim.UID == "" || phase == corev1.VolumeBound || phase == corev1.VolumeAvailable {
		return false
	}
	owner, hasOwner := pv.Annotations[wellknown.AnnMarkedFor]
	if !hasOwner {
		// A PV is never created with a deadline, unless it is a copy.
		_, hasDeadline := pv.Annotations[wellknown.AnnDeleteAt]
		return !hasDeadline || phase == corev1.VolumeReleased
	}
	return owner == ownerOf(pv) || owner == "/"+string(claim.UID)
}

func ownerOf(pv *corev1.PersistentVolume) string {
	return string(pv.UID) + "/" + string(pv.Spec.ClaimRef.UID)
}

func keys() []string {
	return []string{wellknown.AnnDeleteAt, wellknown.AnnWaited, wellknown.AnnSupersededBy, wellknown.AnnMarkedFor, wellknown.AnnDelayed}
}

// AreStale reports whether a PV has marks that do not count.
func AreStale(pv *corev1.PersistentVolume) bool {
	has := func(key string) bool { _, found := pv.Annotations[key]; return found }
	return slices.ContainsFunc(keys(), has) && !belongTo(pv)
}

// LackOwner reports whether a PV has marks that a copy of it would have too, as when someone has set a deadline by hand.
func LackOwner(pv *corev1.PersistentVolume) bool {
	return Of(pv).HasDeadline && pv.Annotations[wellknown.AnnMarkedFor] != ownerOf(pv)
}

// IsSuperseded reports whether a PV is retained only until the volumes of other PVs are deleted, and is not in the trash.
func IsSuperseded(pv *corev1.PersistentVolume) bool {
	m := Of(pv)
	return len(m.SupersededBy) > 0 && !m.HasDeadline && retains(pv)
}

// IsKeptFromTrash reports whether Outrigger retained a PV at the end of its time in the trash.
func IsKeptFromTrash(pv *corev1.PersistentVolume) bool {
	reason := pv.Annotations[wellknown.AnnRetained]
	byOutrigger := reason == wellknown.RetainedSuperseded || reason == wellknown.RetainedMaybeShared
	return byOutrigger && retains(pv) && Of(pv).LeftTrash
}

// IsLeaving reports whether a PV's volume is to be deleted, now or after a wait.
func IsLeaving(pv *corev1.PersistentVolume) bool {
	deletes := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete
	return deletes && pv.Status.Phase == corev1.VolumeReleased || Of(pv).HasDeadline && retains(pv) || IsSuperseded(pv)
}

func retains(pv *corev1.PersistentVolume) bool {
	return pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
}

// OwnPeriod returns a PV's own delete-after. One that an earlier release of the PV has served counts again.
func OwnPeriod(pv *corev1.PersistentVolume) (period string, found bool) {
	if period, found = pv.Annotations[wellknown.AnnDeleteAfter]; found {
		return period, true
	}
	served := pv.Annotations[wellknown.AnnWaited]
	if served == "" || served == neverInTrash || belongTo(pv) {
		return "", false
	}
	return served, true
}

// Change is the annotations to set on a PV, with nil for those to remove.
type Change map[string]*string

// AppliedTo returns a copy of a PV with the change.
func (c Change) AppliedTo(pv *corev1.PersistentVolume) *corev1.PersistentVolume {
	changed := pv.DeepCopy()
	for key, value := range c {
		if value == nil {
			delete(changed.Annotations, key)
		} else {
			metav1.SetMetaDataAnnotation(&changed.ObjectMeta, key, *value)
		}
	}
	return changed
}

// Clear removes every mark, and gives the PV back the period that it has served.
func Clear(pv *corev1.PersistentVolume) Change {
	c := Change{}
	for _, key := range keys() {
		c[key] = nil
	}
	if pv.Annotations[wellknown.AnnRetained] == wellknown.RetainedSuperseded {
		c[wellknown.AnnRetained] = nil
	}
	if period, found := OwnPeriod(pv); found {
		c[wellknown.AnnDeleteAfter] = &period
	}
	return c
}

// Own ties the marks to the PV object and its claim.
func Own(pv *corev1.PersistentVolume) Change {
	return Change{wellknown.AnnMarkedFor: new(ownerOf(pv))}
}

// InTrash gives a PV a deadline, and no other mark.
func InTrash(pv *corev1.PersistentVolume, deadline string) Change {
	c := anew(pv)
	c[wellknown.AnnDeleteAt] = &deadline
	return c
}

// Waited says that a PV is owed no further time in the trash, and leaves it no other mark.
func Waited(pv *corev1.PersistentVolume) Change {
	waited, hasWaited := pv.Annotations[wellknown.AnnWaited]
	c, m := anew(pv), Of(pv)
	switch {
	case m.HasDeadline || m.LeftTrash && !hasWaited:
		// Its own period is put aside, because one that is set after the deadline starts another wait.
		if waited = pv.Annotations[wellknown.AnnDeleteAfter]; waited == neverInTrash {
			waited = ""
		}
		c[wellknown.AnnDeleteAfter] = nil
	case !m.HasWaited || !hasWaited:
		waited = neverInTrash
	}
	c[wellknown.AnnWaited] = &waited
	return c
}

func anew(pv *corev1.PersistentVolume) Change {
	c := Clear(pv)
	c[wellknown.AnnMarkedFor], c[wellknown.AnnRetained] = new(ownerOf(pv)), nil
	return c
}

// SupersededBy adds the PVs to wait for, if there are any.
func (c Change) SupersededBy(names []string) Change {
	if len(names) > 0 {
		c[wellknown.AnnRetained], c[wellknown.AnnSupersededBy] = new(wellknown.RetainedSuperseded), new(strings.Join(names, ","))
	}
	return c
}

// MaybeShared adds that the volume is kept for a sign of shared storage.
func (c Change) MaybeShared() Change {
	c[wellknown.AnnRetained] = new(wellknown.RetainedMaybeShared)
	return c
}

// NeverUsed exempts a PV that is about to be created from its class's delete-after.
func NeverUsed(pv *corev1.PersistentVolume) {
	pv.Annotations[wellknown.AnnWaited], pv.Annotations[wellknown.AnnMarkedFor] = neverInTrash, ownerOf(pv)
}

// Path returns the path that a PV tells by itself: the one that is written on it, or else that of its attributes.
func Path(pv *corev1.PersistentVolume) place.Path {
	if written := pv.Annotations[wellknown.AnnPlace]; written != "" {
		return place.Path(written)
	}
	var names place.Order
	if claim := pv.Spec.ClaimRef; claim != nil {
		names.Namespace, names.Claim = claim.Namespace, claim.Name
	}
	return pathOfAttributes(pv, names)
}

// LacksPath reports whether a path has yet to be written on a PV. Attributes cannot change, so one that they give alone need not be.
func LacksPath(pv *corev1.PersistentVolume, path place.Path) bool {
	return path != "" && pv.Annotations[wellknown.AnnPlace] == "" && path != pathOfAttributes(pv, place.Order{})
}

func pathOfAttributes(pv *corev1.PersistentVolume, names place.Order) place.Path {
	if pv.Spec.CSI == nil {
		return ""
	}
	_, isDynamic := pv.Annotations[wellknown.AnnProvisionedBy]
	names.Volume = pv.Name
	return place.PathOfAttributes(pv.Spec.CSI.VolumeAttributes, names, !isDynamic)
}

// OfPath returns the annotations that tell a path, and what the driver does with it by a volume's parameters.
func OfPath(path place.Path, parameters map[string]string) map[string]string {
	annotations := map[string]string{wellknown.AnnPlace: string(path)}
	if fate := place.FateOf(parameters); fate != place.Erased {
		annotations[wellknown.AnnOnDelete] = string(fate)
	}
	return annotations
}

// Fate returns what the driver does with the data in a PV's path when it deletes the volume.
func Fate(pv *corev1.PersistentVolume) place.Fate {
	written := place.Fate(pv.Annotations[wellknown.AnnOnDelete])
	if source := pv.Spec.CSI; source != nil {
		return cmp.Or(place.FateOfHandle(source.Driver, source.VolumeHandle), place.FateOf(source.VolumeAttributes), written)
	}
	return written
}
