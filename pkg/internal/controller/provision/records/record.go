package records

import (
	"context"
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// Record is an open journal record and what this process knows of it.
type Record struct {
	// Name is the volume's, and its PV's.
	Name   string
	Claim  journal.Claim
	Intent translate.VolumeIntent
	// Attempt numbers the claim's names from 0.
	Attempt int
	// Adopted means that another process opened the record.
	Adopted bool
	// BlocksClaim keeps a record its claim's, although its name is used up, until its volume is deleted.
	BlocksClaim atomic.Bool
	// Dismissed says that an administrator has asked to give it up.
	Dismissed atomic.Bool

	opened  journal.Record
	earlier *translate.VolumeIntent
	closed  atomic.Bool
	// sourceFreed is state.SourceFreed.
	sourceFreed atomic.Bool
	// taken is state.Taken. It and amended, which is what the journal was last given, change under the lock of its state.
	taken   atomic.Pointer[string]
	amended journal.Record

	// The rest is guarded by the volume's lock.

	History
	// AbortedSince is when the driver began to answer Aborted. It is zero after any other end of a call.
	AbortedSince time.Time
	// YieldingSince is when its volume began to wait for another node's sidecar, or zero.
	YieldingSince time.Time
	// EventsRead means that the claim's events have been searched for a success.
	EventsRead bool
	// unsaved means that the journal lacks some of what stored returns.
	unsaved bool
}

// History is what is known of one volume name.
type History struct {
	// MayExist: some call under this name ended other than by a refusal, or was another process's.
	MayExist bool
	// Unanswered: some call got no answer, or was cut off with another process.
	Unanswered bool
	// Failed: the driver has answered some call with an error that can leave half a volume behind.
	Failed bool
	// Volume is the driver's answer, once there is one. FirstReply says that only refusals came before it.
	Volume     *csi.Volume
	FirstReply bool
	// Discarding: DeleteVolume may have been called, so the volume must never be bound.
	Discarding bool
	// MaybeUsed: someone else may have finished the volume, and a user may have filled it.
	MaybeUsed bool
	// UnwantedSince is when a replay first failed with no claim waiting for it.
	UnwantedSince time.Time
}

// NoteReply adds the end of a CreateVolume call.
func (h *History) NoteReply(volume *csi.Volume, refused bool) {
	h.Volume, h.FirstReply = volume, volume != nil && !h.MayExist
	h.MayExist = h.MayExist || !refused
}

// Read reads a journal record that has been validated.
func Read(stored journal.Record) *Record {
	content, _ := decodeRecord(stored)
	s, _ := decodeState(stored)
	r := &Record{Name: stored.Name, Claim: stored.Claim, Intent: content.VolumeIntent, Attempt: s.Attempt}
	r.opened, r.amended, r.earlier = stored, stored, content.Earlier
	r.taken.Store(&s.Taken)
	r.sourceFreed.Store(s.SourceFreed)
	r.MaybeUsed, r.UnwantedSince = stored.Continuity != journal.Unbroken, s.Unwanted
	return r
}

// stored is the record with all that must outlive this process.
func (r *Record) stored() journal.Record {
	stored := r.opened
	stored.State = state{Attempt: r.Attempt, Unwanted: r.UnwantedSince, Taken: *r.taken.Load(), SourceFreed: r.sourceFreed.Load()}.encode()
	if r.MaybeUsed && stored.Continuity == journal.Unbroken {
		stored.Continuity = journal.Broken
	}
	return stored
}

// IsClosed reports whether the record has ended. A PV that the cache shows can end it at any time.
func (r *Record) IsClosed() bool { return r.closed.Load() }

// HoldsSource reports whether the record has a data source, and keeps that from being deleted.
func (r *Record) HoldsSource() bool { return r.Intent.Source != nil && !r.sourceFreed.Load() }

// ClaimRef is the record's claim, for events and reads.
func (r *Record) ClaimRef() corev1.ObjectReference { return refTo(r.Claim) }

// ClaimKey is the key of the record's claim.
func (r *Record) ClaimKey() string { return cache.Key(r.Claim.Namespace, r.Claim.Name) }

// IDOf is a claim as records name it.
func IDOf(claim *corev1.PersistentVolumeClaim) journal.Claim {
	return journal.Claim{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
}

func refTo(claim journal.Claim) corev1.ObjectReference {
	return report.Claim(claim.Namespace, claim.Name, claim.UID)
}

const spareInfix = "-surplus-"

// SpareName is the PV's name if the record's own is taken by another volume's.
func (r *Record) SpareName() string {
	return r.Name[:min(len(r.Name), 230)] + spareInfix + string(r.Claim.UID)[:min(len(r.Claim.UID), 8)]
}

// withoutSpare returns the name of the record that a PV of this name is for.
func withoutSpare(pv string) string {
	name, _, _ := strings.Cut(pv, spareInfix)
	return name
}

// A driver that is told claims' names can give a later claim the very volume that an open record's replay will return.
// That claim's owner may keep the volume and remove its PV. So the record notes the handle before that PV is saved.

// maxTaken is how many handles a record remembers. Such a driver gives the same one each time.
const maxTaken = 8

func digestOf(handle string) string { return fmt.Sprintf("%.6x", sha256.Sum256([]byte(handle))) }

// IsTaken reports whether a later claim has been given a handle.
func (r *Record) IsTaken(handle string) bool {
	return slices.Contains(strings.Fields(*r.taken.Load()), digestOf(handle))
}

// Namesakes returns the other open records that the driver may give a record's volume, since it is told their claims' name.
func (b *Book) Namesakes(of *Record) []*Record {
	return b.index.filter(func(r *Record) bool {
		return r != of && r.Claim.Name == of.Claim.Name && r.Claim.Namespace == of.Claim.Namespace && r.Intent.TellsClaimName()
	})
}

// NoteTaken tells a record of the volume that a later claim is about to get.
func (b *Book) NoteTaken(ctx context.Context, r *Record, handle string) error {
	err := b.changeState(ctx, r, func() journal.Record {
		if !r.IsTaken(handle) {
			digests := append(strings.Fields(*r.taken.Load()), digestOf(handle))
			r.taken.Store(new(strings.Join(digests[max(0, len(digests)-maxTaken):], " ")))
		}
		stored := r.amended
		s, _ := decodeState(stored) // the journal has validated it
		s.Taken = *r.taken.Load()
		stored.State = s.encode()
		return stored
	})
	if r.IsClosed() {
		return nil
	}
	return explainJournal(err)
}
