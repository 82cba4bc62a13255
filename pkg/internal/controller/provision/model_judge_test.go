package provision

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file holds the promises of docs/safety.md, and each of its limits that the world can run into.

// verdict is what the world knows and the provisioner does not.
type verdict struct {
	data []*modelData
	// orders has the calls under each name, but for those that were refused.
	orders map[string][]*order
	// forgiven has the handles and the names of volumes that may be left without a PV.
	forgiven map[string]bool

	log     []string
	failure string
}

func newVerdict() verdict { return verdict{orders: map[string][]*order{}, forgiven: map[string]bool{}} }

// modelData is what one claim has written.
type modelData struct {
	dir   string
	claim *modelClaim
	// pv is nil for one of upstream's.
	pv       *modelPV
	retained bool
}

func (d *modelData) isNeeded() bool { return d.retained || !d.claim.deleted }

func (w *world) logf(format string, args ...any) {
	w.log = append(w.log, fmt.Sprintf("%4.0fs ", time.Since(w.started).Seconds())+fmt.Sprintf(format, args...))
}

func (w *world) failf(format string, args ...any) {
	if w.failure == "" {
		w.failure = fmt.Sprintf(format, args...)
		w.logf("FAILURE: %s", w.failure)
	}
}

// deletion is a DeleteVolume, and the PVs that asked for it when it was sent.
type deletion struct {
	handle     string
	pvs        []*modelPV
	byUpstream bool
}

func (w *world) deletionOf(handle string) deletion {
	return deletion{handle: handle, pvs: filter(w.pvs, func(pv *modelPV) bool { return pv.isDue() && pv.handle() == handle })}
}

func (w *world) judgeDeletion(d deletion) {
	isErased := func(data *modelData) bool { return data.dir == w.backend.dirs[d.handle] }
	for _, data := range filter(w.data, isErased) {
		if data.isNeeded() && !w.isBeyondTheLimits(d, data) {
			w.failf("lost: the data of %s is deleted through %s", data.claim, d.handle)
		}
	}
	w.data = slices.DeleteFunc(w.data, isErased)

	disk := w.backend.disk(d.handle)
	wasReconsidered := slices.ContainsFunc(d.pvs, func(pv *modelPV) bool { return pv.reconsidered > 0 })
	if disk != nil && disk.policy == string(retain) && !disk.tooSmall && !wasReconsidered && !w.habit.sharesHandles() {
		w.failf("%s is deleted against its class's Retain", d.handle)
	}
}

// isBeyondTheLimits reports whether no sidecar could have kept a deletion from some data: upstream makes it, or no PV names
// that data. Even then, the provisioner must have held back each PV that was there before the data's own.
func (w *world) isBeyondTheLimits(d deletion, data *modelData) bool {
	if hasPV := data.pv != nil && !data.pv.gone; hasPV && !d.byUpstream {
		return false
	}
	isLater := func(claim *modelClaim) bool { return claim.name == data.claim.name && claim.number > data.claim.number }
	if w.habit == opaqueHandle && slices.ContainsFunc(w.claims, isLater) {
		return true // nothing shows that the later claim's volume is not new
	}
	return slices.ContainsFunc(d.pvs, func(pv *modelPV) bool {
		return isLater(pv.claim) && !pv.recovered || pv.reconsidered >= data.claim.number
	})
}

// judgeCreation takes a CreateVolume as it is sent, and returns what it does when it lands.
func (w *world) judgeCreation(o order) effect {
	if before := first(w.orders[o.name], func(other *order) bool { return *other != o }); before != nil && w.journaled {
		w.failf("a second request under one name: %s, and then %s", before, o)
	}
	w.orders[o.name] = append(w.orders[o.name], &o)
	// A claim that asks for a clone asks to have its directory filled. A replay for an earlier one must not do that.
	overwrites := first(w.data, func(d *modelData) bool {
		return o.claim.cloned && w.habit.sharesDirs() && d.dir == o.claim.name && d.claim.number >= o.claim.number && d.isNeeded()
	})
	return func(a accident) (*csi.Volume, codes.Code) {
		isNew := w.backend.find(o) == nil
		volume, code := w.backend.create(o, a)
		if slices.Contains(w.data, overwrites) && overwrites.isNeeded() && isNew && w.backend.find(o) != nil {
			w.failf("lost: the data of %s is overwritten by %s", overwrites.claim, o)
		}
		if slices.Contains([]codes.Code{codes.InvalidArgument, codes.ResourceExhausted, codes.NotFound}, code) {
			w.orders[o.name] = filter(w.orders[o.name], func(other *order) bool { return other != &o })
		}
		return volume, code
	}
}

func (w *world) judgeBinding(pv *modelPV) {
	d, claim := w.backend.disk(pv.handle()), pv.claim
	if d == nil {
		w.failf("lost: %s is bound after its volume was deleted", pv.Name)
		return
	}
	// Without a journal, as with upstream, the pod follows its volume.
	isOutOfReach := d.zone != claim.node && !claim.moved && w.journaled && !w.habit.sharesHandles()
	if d.tooSmall || isOutOfReach {
		w.failf("%s is bound to a claim that cannot use it", pv.Name)
	}
	w.data = append(w.data, &modelData{dir: d.dir, claim: claim, pv: pv, retained: pv.Spec.PersistentVolumeReclaimPolicy == retain})
}

// judgeRecovery takes a recovered PV as it is saved. Its request may be older than the class.
func (w *world) judgeRecovery(pv *modelPV) {
	// The provisioner has had the time to see the class, and then to decide and to write.
	const enough = 5 * time.Second
	isSeen := time.Since(w.classSince) > enough && time.Since(w.lagsUntil.Get("storageclasses")) > enough
	if isSeen && w.class != nil && *w.class.ReclaimPolicy == retain && pv.Spec.PersistentVolumeReclaimPolicy != retain {
		w.failf("%s is recovered against its class's present Retain", pv.Name)
	}
}

func (w *world) judgePVs() {
	for _, pv := range w.pvs {
		if w.plain && pv.Spec.PersistentVolumeReclaimPolicy == retain {
			w.failf("the plain disk of %s is retained as %s", pv.Name, pv.Annotations[wellknown.AnnRetained])
		}
	}
}

// forgiveLeaks is for a crash without a journal.
func (w *world) forgiveLeaks() {
	for name, calls := range w.orders {
		w.forgiven[name] = len(calls) > 0
	}
}

// judgeClaims comes when every claim could have been served, and before any record has run out of time.
func (w *world) judgeClaims() {
	// Without a journal, as with upstream, a name that holds another request's volume is stuck.
	if claim := first(w.claims, (*modelClaim).waits); claim != nil && w.journaled {
		for _, e := range w.events("involvedObject.uid=" + string(claim.uid())) {
			w.logf("it has the event %s: %s", e.Reason, e.Message)
		}
		w.failf("stranded: claim %s still waits", claim)
	}
}

// judgeEnd comes when all is over.
func (w *world) judgeEnd() {
	if open := w.openRecords(); open > 0 {
		w.failf("%d records are still open", open)
	}
	if pv := first(w.pvs, (*modelPV).isDue); pv != nil {
		w.failf("%s is still not deleted", pv.Name)
	}
	warnings := w.givenUp()
	for _, d := range w.backend.disks {
		hasPV := slices.ContainsFunc(w.pvs, func(pv *modelPV) bool { return !pv.gone && pv.handle() == d.handle })
		isWarnedOf := slices.ContainsFunc(warnings, func(e corev1.Event) bool { return strings.Contains(e.Message, d.name) })
		if !hasPV && !isWarnedOf && !w.forgiven[d.handle] && !w.forgiven[d.name] {
			w.failf("leaked: %s, made by %s, has no PV and no Warning", d.handle, d.order)
		}
	}
}

func (w *world) openRecords() int { return w.sidecar.metrics.stats().Open }

func (w *world) givenUp() []corev1.Event { return w.events("reason=" + wellknown.ReasonVolumeGivenUp) }
