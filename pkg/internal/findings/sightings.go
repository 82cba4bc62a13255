package findings

import (
	"crypto/sha256"
	"encoding/binary"
	"maps"
	"slices"
)

// State is a set of states of attachment. It is empty while a volume is being attached or detached. A snapshot is Detached.
type State uint8

// The states.
const (
	Attached State = 1 << iota
	Detached
)

// Verdict is what is proved of something that a list lacks.
type Verdict uint8

// The verdicts.
const (
	Unproved Verdict = iota
	Exists
	GoneByNotFound
	GoneByEarlierList
)

// Proof returns the proof of a loss, or "" for any other verdict.
func (v Verdict) Proof() Proof {
	switch v {
	case GoneByNotFound:
		return ProofNotFound
	case GoneByEarlierList:
		return ProofEarlierList
	default:
		return ""
	}
}

// Sighting is what the lists so far have shown of a handle that an object names.
type Sighting struct {
	// ListedWhile has each state in which some list had it, and AbsentWhile the one in which the latest did not.
	ListedWhile, AbsentWhile State
	// ByOwnHandle says that some list had it as its object spells it.
	ByOwnHandle bool
	// IsAccountedFor says that no other entry of the latest list can be it: it has its own, is gone, or is of a kind that is never listed.
	IsAccountedFor bool
	Verdict        Verdict
}

// Sightings has one for each handle that the latest pass looked for. It is nil in the report of a release that kept none.
type Sightings map[digest]Sighting

// digest is the first seven bytes of a handle's SHA-256, and a zero.
type digest uint64

func digestOf(handle string) digest {
	sum := sha256.Sum256([]byte(handle))
	return digest(binary.BigEndian.Uint64(sum[:]) &^ 0xff)
}

// Of returns a handle's sighting, and whether the latest pass looked for it.
func (s Sightings) Of(handle string) (_ Sighting, found bool) {
	sighting, found := s[digestOf(handle)]
	return sighting, found
}

// Set replaces a handle's sighting.
func (s Sightings) Set(handle string, sighting Sighting) { s[digestOf(handle)] = sighting }

// A stored sighting is its digest, with the fields in the last byte. Those past maxSightings are lost in a restart.
const (
	sightingBytes = 8
	maxSightings  = 25_000

	absentShift, verdictShift, twoBits = 2, 4, 3
	byOwnHandleBit, accountedForBit    = 1 << 6, 1 << 7
)

// StoredBytes is the room that they take in the ConfigMap.
func (s Sightings) StoredBytes() int { return min(len(s), maxSightings) * sightingBytes }

func (s Sightings) encode() []byte {
	encoded := make([]byte, 0, s.StoredBytes())
	for _, id := range slices.Sorted(maps.Keys(s))[:min(len(s), maxSightings)] {
		one := s[id]
		stored := uint64(id) | uint64(one.ListedWhile) | uint64(one.AbsentWhile)<<absentShift | uint64(one.Verdict)<<verdictShift
		if one.ByOwnHandle {
			stored |= byOwnHandleBit
		}
		if one.IsAccountedFor {
			stored |= accountedForBit
		}
		encoded = binary.BigEndian.AppendUint64(encoded, stored)
	}
	return encoded
}

// readSightings returns nil if there are none, or if they are damaged: that costs only proof, which the next lists bring back.
func readSightings(data map[string][]byte, key string) Sightings {
	encoded, found := data[key]
	if !found || len(encoded)%sightingBytes != 0 {
		return nil
	}
	s := Sightings{}
	for one := range slices.Chunk(encoded, sightingBytes) {
		stored := binary.BigEndian.Uint64(one)
		s[digest(stored&^0xff)] = Sighting{
			ListedWhile: State(stored & twoBits), AbsentWhile: State(stored >> absentShift & twoBits),
			Verdict:     Verdict(stored >> verdictShift & twoBits),
			ByOwnHandle: stored&byOwnHandleBit != 0, IsAccountedFor: stored&accountedForBit != 0,
		}
	}
	return s
}
