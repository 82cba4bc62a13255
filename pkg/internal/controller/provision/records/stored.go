package records

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"strings"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/lru"

	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// payload is a journal record's content. Its JSON is a stored format. The request's
// parameters and segments are stored as the record's first and second part.
type payload struct {
	translate.VolumeIntent
	// Earlier is only read: see KeepEarlierRequest.
	Earlier *translate.VolumeIntent `json:"earlier,omitempty"`
}

// state is a journal record's State. Its JSON is a stored format, and the zero value is not stored.
type state struct {
	// Attempt numbers the claim's names from 0. In a closed entry it is the lowest that the claim may still use.
	Attempt  int       `json:"attempt,omitempty"`
	Unwanted time.Time `json:"unwanted,omitzero"`
	// Taken has a digest of each handle that a later claim of its name has been given, with spaces between them.
	Taken string `json:"taken,omitempty"`
	// SourceFreed says that its data source may be deleted, although the request is still replayed.
	SourceFreed bool `json:"sourceFreed,omitempty"`
}

func (s state) encode() json.RawMessage {
	if s == (state{}) {
		return nil
	}
	encoded, _ := json.Marshal(s) // a number and a present time always encode
	return encoded
}

func decodeState(record journal.Record) (s state, err error) {
	if len(record.State) > 0 {
		err = json.Unmarshal(record.State, &s)
	}
	if err == nil && s.Attempt < 0 {
		err = errors.New("its attempt is negative")
	}
	return s, err
}

// attemptEntry remembers that a claim's names below an attempt are used up. No volume can have its name.
func attemptEntry(claim journal.Claim, class string, attempt int) journal.Record {
	return journal.Record{
		Name: AttemptKey(claim.UID), Class: class, Claim: claim,
		Closed: true, State: state{Attempt: attempt}.encode(), Payload: json.RawMessage("{}"),
	}
}

const attemptPrefix = "attempt/"

// AttemptKey is the name of a claim's attemptEntry.
func AttemptKey(claim types.UID) string { return attemptPrefix + string(claim) }

// ClaimOfAttemptKey is the opposite.
func ClaimOfAttemptKey(name string) (claim types.UID, isAttemptKey bool) {
	uid, isAttemptKey := strings.CutPrefix(name, attemptPrefix)
	return types.UID(uid), isAttemptKey
}

func encodeRecord(claim journal.Claim, intent translate.VolumeIntent) (journal.Record, error) {
	parameters, err1 := json.Marshal(intent.Parameters)
	segments, err2 := encodeSegments(intent.Segments)
	intent.Parameters, intent.Segments = nil, nil
	rest, err3 := json.Marshal(intent)
	parts := []json.RawMessage{parameters, segments}
	record := journal.Record{Name: intent.Name, Class: intent.Class, Claim: claim, Payload: rest, Parts: parts}
	return record, errors.Join(err1, err2, err3)
}

func decodeRecord(record journal.Record) (payload, error) {
	var p payload
	if len(record.Parts) != 2 {
		return p, errors.New("it does not have two parts")
	}
	shared, err := decodeSegments(record.Parts[1])
	err = errors.Join(err, json.Unmarshal(record.Payload, &p), json.Unmarshal(record.Parts[0], &p.Parameters))
	p.Segments = shared.segments
	if err == nil && (p.Name != record.Name || record.Claim.UID == "" || p.Policy == "") {
		err = errors.New("it is incomplete")
	}
	if err == nil {
		_, err = p.CSI(nil)
	}
	return p, err
}

func validateRecord(record journal.Record) error {
	_, err := decodeState(record)
	if err == nil && !record.Closed {
		_, err = decodeRecord(record)
	}
	return err
}

// With a segment for each node, a request's list of segments is most of its record, and the same for thousands.
// So all records share one copy of each list, encoded and decoded. Nothing may modify it.

type segmentList struct {
	encoded  json.RawMessage
	segments []topology.Segment
}

var (
	// segmentLists holds the latest lists by the hash of their encoding.
	segmentLists = lru.New(32)
	// lastEncoded spares the encoding of the list that the nodes' map hands to every claim.
	lastEncoded atomic.Pointer[segmentList]
)

func encodeSegments(segments []topology.Segment) (json.RawMessage, error) {
	if last := lastEncoded.Load(); last != nil && topology.IsSameList(segments, last.segments) {
		return last.encoded, nil
	}
	encoded, err := json.Marshal(segments)
	if err != nil {
		return nil, err
	}
	shared, err := decodeSegments(encoded)
	if err == nil {
		lastEncoded.Store(&segmentList{shared.encoded, segments})
	}
	return shared.encoded, err
}

func decodeSegments(encoded json.RawMessage) (segmentList, error) {
	key := sha256.Sum256(encoded)
	if known, found := segmentLists.Get(key); found {
		return known.(segmentList), nil
	}
	list := segmentList{encoded: encoded}
	if err := json.Unmarshal(encoded, &list.segments); err != nil {
		return segmentList{}, err
	}
	segmentLists.Add(key, list)
	return list, nil
}

// A record of format 1 can hold two requests, because a name was then sent again with a changed one. Only the driver can
// tell which of them made the volume. So such a record goes on as one of the later request, until that meets the other's volume.

// HasEarlierRequest reports whether the record has such a request, which ends with it.
func (r *Record) HasEarlierRequest() bool { return r.earlier != nil }

// KeepEarlierRequest is for the answer AlreadyExists. It replaces the record with one that has only the earlier request.
func (b *Book) KeepEarlierRequest(ctx context.Context, old *Record) error {
	wanted, err := encodeRecord(old.Claim, *old.earlier)
	if err != nil {
		return err
	}
	before := old.stored()
	wanted.State, wanted.Continuity = before.State, before.Continuity
	stored, err := b.Journal.Open(ctx, wanted, before.ID)
	if err != nil {
		return explainJournal(err)
	}
	r := Read(stored)
	r.Adopted, r.MayExist, r.Unanswered = true, true, old.Unanswered
	b.track(r)
	return queue.Racef("an earlier request made volume %s", r.Name)
}
