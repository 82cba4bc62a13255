package snapshot

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file records where a snapshot is, for place-with-source. Its source's PV may go, and any class may get that key later.
// So the place is added to the writes that a content gets anyway. It is an annotation, because backup tools copy those to their imports.

// maxPlace bounds the annotation. A snapshot with a longer one can be restored nearly anywhere.
const maxPlace = 8 << 10

// addPlace adds the place to a patch that has annotations, if the content lacks it.
func (p *progress) addPlace(c *content, patch metadataPatch) {
	if place := p.placeToAdd(c); place != "" {
		patch.Annotations[wellknown.AnnTopology] = &place
	}
}

func (p *progress) placeToAdd(c *content) string {
	if c.names.isGroup {
		return ""
	}
	recorded := c.Annotations[wellknown.AnnTopology]
	place := cmp.Or(p.notes.Get(c.UID).place, recorded)
	if place == "" {
		place = p.inferPlace(c)
	}
	if place == recorded || len(place) > maxPlace {
		return ""
	}
	return place
}

// inferPlace goes by the source's PV, and by the other contents of the same snapshot.
func (p *progress) inferPlace(c *content) string {
	same := []*content{c}
	if handle := c.target().handle; handle != "" {
		same = append(same, p.kind.store().ByIndex(ofSnapshot(handle))...)
	}
	for _, each := range same {
		if recorded := each.Annotations[wellknown.AnnTopology]; recorded != "" {
			return recorded
		}
	}
	for _, each := range same {
		if place := p.placeOfVolume(each.sourceVolume()); place != "" {
			return place
		}
	}
	return ""
}

func (c *content) sourceVolume() string {
	if c.isDynamic() {
		return c.volumes[0]
	}
	return c.Annotations[wellknown.AnnVolumeHandle]
}

// placeOfVolume finds nothing unless another role of this process has the PVs cached.
func (p *progress) placeOfVolume(handle string) string {
	return translate.PlaceOfVolumes(p.cluster.Scope.Driver, p.cluster.Volumes.ByIndex(cluster.OfHandle(handle))...).String()
}

// awaitSourcePV keeps a lagging watch from costing a snapshot its place. Without a class that has the key, no snapshot waits for that.
func (p *progress) awaitSourcePV(ctx context.Context, c *content) error {
	volumes := p.cluster.Volumes
	if c.names.isGroup || volumes == nil || len(volumes.ByIndex(cluster.OfHandle(c.sourceVolume()))) > 0 || !p.isPlaceWanted() {
		return nil
	}
	if err := volumes.WaitCurrent(ctx, time.Now()); err != nil {
		return fmt.Errorf("cannot find the PV of the snapshot's volume, to record where that is: %w", err)
	}
	return nil
}

// notePlace keeps a place for the content's next write.
func (p *progress) notePlace(c *content, place string) {
	if place != "" {
		p.notes.Update(c.UID, func(n *notes) { n.place = place })
	}
}

// noteErasedPlace is for the copy in the trash. snapshot-controller's write of being-deleted can replace all annotations with older ones.
func (p *progress) noteErasedPlace(old, now *content) {
	if old == nil || now == nil || old.UID != now.UID {
		return
	}
	isJustDeleted := !old.has(old.names.beingDeleted) && now.has(now.names.beingDeleted)
	if isJustDeleted && !now.has(wellknown.AnnTopology) {
		p.notePlace(now, old.Annotations[wellknown.AnnTopology])
	}
}

// learnPlace takes a later reply. For an import no write follows that could carry its place, so it gets one, if a class has the key.
func (p *progress) learnPlace(ctx context.Context, c *content, found snapshot) error {
	if c.isDynamic() {
		p.notePlace(c, found.place.String())
		return nil
	}
	place := cmp.Or(found.place.String(), p.placeOfVolume(found.volume))
	if place == "" || len(place) > maxPlace || c.has(wellknown.AnnTopology) || !p.isPlaceWanted() {
		return nil
	}
	patch := metadataPatch{Annotations: map[string]*string{wellknown.AnnTopology: &place}}
	return p.kind.storeResult(ctx, c, func() error { return p.kind.store().PatchMetadata(ctx, c, patch) })
}

// isUnplacedMember is for a member of a group, which gets no write either. It waits until snapshot-controller has made its own.
func (p *progress) isUnplacedMember(c *content) bool {
	if c == nil || !c.isMember() || !c.isDynamic() || c.has(wellknown.AnnTopology) {
		return false
	}
	isSettled := c.stored.handle != "" && c.hasFinalizer() && c.DeletionTimestamp == nil
	return isSettled && isOnNode(c, p.node) && p.isPlaceWanted() && p.placeToAdd(c) != ""
}

func (p *progress) placeMember(ctx context.Context, c *content) error {
	if !p.isUnplacedMember(c) {
		return nil
	}
	patch := metadataPatch{Annotations: map[string]*string{}}
	p.addPlace(c, patch)
	return p.kind.store().PatchMetadata(ctx, c, patch)
}

func (p *progress) isPlaceWanted() bool {
	for class := range p.cluster.Classes.All() {
		if p.cluster.Scope.Names(class.Provisioner) && translate.PlacesWithSource(class) {
			return true
		}
	}
	return false
}
