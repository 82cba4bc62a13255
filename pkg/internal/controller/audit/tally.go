package audit

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"hash/maphash"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
)

// This file makes no request of its own.

// The limits of a stored section with its sightings, and of one finding. Two sections and the ignore list fit into a ConfigMap.
const (
	maxFindings     = 1000
	maxSectionBytes = 400 << 10
	maxFindingBytes = 16 << 10
)

// key stands for a handle or a finding, whose text would take many times the memory.
type key uint64

type keys struct {
	driver string
	seed   maphash.Seed
}

func newKeys(driver string) keys { return keys{driver, maphash.MakeSeed()} }

func (k keys) ofVolume(handle string) key {
	handle, _ = place.ComparableHandle(k.driver, handle)
	return k.of(handle)
}

func (k keys) of(text string) key { return key(maphash.String(k.seed, text)) }

func (k keys) ofFinding(f findings.Finding) key {
	identity := struct {
		kind                 findings.Kind
		handle, object, node string
		bytes, capacity      int64
	}{kind: f.Kind, handle: f.Handle, object: f.Object}
	switch f.Kind {
	case findings.MissingVolume, findings.MissingSnapshot:
		identity.kind = findings.Unlisted // the same difference, with proof
	case findings.StrayPublication:
		identity.node = fmt.Sprint(f.NodeIDs)
	case findings.SizeDiffers:
		identity.bytes, identity.capacity = f.Bytes, f.Capacity
	default:
	}
	return key(maphash.Comparable(k.seed, identity))
}

// memory is the differences that one pass has seen.
type memory struct {
	seen map[key]difference
	// sightings are those of all handles that objects name.
	sightings findings.Sightings
	// isPartial says that it comes from a report that was cut short.
	isPartial bool
}

type difference struct {
	// since is in Unix seconds, rounded up.
	since    uint32
	reported bool
}

func recall(k keys, stored findings.Section) memory {
	m := memory{seen: map[key]difference{}, sightings: stored.Sightings, isPartial: stored.Omitted > 0}
	for _, f := range stored.Findings {
		m.seen[k.ofFinding(f)] = difference{uint32(f.FirstSeen.Unix()), true}
	}
	return m
}

// tally is a section in the making.
type tally struct {
	keys       keys
	last, next memory
	ignored    findings.IgnoreList
	now        func() time.Time

	section findings.Section
	listed  map[key]struct{}
	hasNew  bool
}

func newTally(k keys, last memory, ignored findings.IgnoreList) *tally {
	next := memory{seen: map[key]difference{}, sightings: findings.Sightings{}}
	return &tally{
		keys: k, last: last, next: next, ignored: ignored, now: time.Now,
		section: findings.Section{Totals: map[findings.Kind]findings.Total{}, Sightings: next.sightings}, listed: map[key]struct{}{},
	}
}

// list notes an entry of the driver's list, and reports whether that is its first.
func (t *tally) list(entry key) bool {
	_, repeated := t.listed[entry]
	t.listed[entry] = struct{}{}
	return !repeated
}

// agree notes a difference, and reports whether the last pass saw it too. It then fills in FirstSeen.
func (t *tally) agree(f *findings.Finding) bool {
	id := t.keys.ofFinding(*f)
	if _, repeated := t.next.seen[id]; repeated {
		return false
	}
	if t.ignored.Covers(*f) {
		t.section.Ignored++
		return false
	}
	before, seen := t.last.seen[id]
	if !seen {
		t.next.seen[id] = difference{since: uint32(t.now().Unix() + 1)}
		t.hasNew = true
		t.section.Undecided++
		return false
	}
	t.next.seen[id] = difference{since: before.since}
	f.FirstSeen = time.Unix(int64(before.since), 0).UTC()
	return true
}

func (t *tally) wasReported(f findings.Finding) bool {
	return t.last.seen[t.keys.ofFinding(f)].reported
}

// add takes a difference that two passes agree on, and that nothing explains.
func (t *tally) add(f findings.Finding) {
	t.next.seen[t.keys.ofFinding(f)] = difference{uint32(f.FirstSeen.Unix()), true}
	addTo(&t.section, f)
}

func addTo(s *findings.Section, f findings.Finding) {
	total := s.Totals[f.Kind]
	total.Count++
	total.Bytes += min(max(f.Bytes, 0), math.MaxInt64-total.Bytes)
	s.Totals[f.Kind] = total
	s.Findings = append(s.Findings, f)
	if len(s.Findings) >= 2*maxFindings {
		sortAndFit(s)
	}
}

// sortAndFit puts first the most urgent, this cluster's and the largest, and keeps those that fit.
func sortAndFit(s *findings.Section) {
	all, kinds := s.Findings, findings.Kinds()
	rank := func(f findings.Finding) int {
		if f.HasOwnSource {
			return 2 * slices.Index(kinds, f.Kind)
		}
		return 2*slices.Index(kinds, f.Kind) + 1
	}
	slices.SortFunc(all, func(a, b findings.Finding) int {
		return cmp.Or(rank(a)-rank(b), cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.Handle, b.Handle))
	})
	n, room := 0, maxSectionBytes-s.Sightings.StoredBytes()
	for i := 0; i < len(all) && n < maxFindings && room > maxFindingBytes; i++ {
		encoded, _ := json.Marshal(all[i]) // it has only text, numbers and a present time
		if len(encoded) <= maxFindingBytes {
			all[n] = all[i]
			n++
			room -= len(encoded)
		}
	}
	s.Findings = slices.Delete(all, n, len(all))
	countOmitted(s)
}

func countOmitted(s *findings.Section) {
	s.Omitted = -len(s.Findings)
	for _, total := range s.Totals {
		s.Omitted += total.Count
	}
}

func (t *tally) finish() findings.Section {
	s := t.section
	sortAndFit(&s)
	s.Findings, s.Compared, s.Listed = slices.Clone(s.Findings), t.now().UTC(), len(t.listed)
	return s
}

// withdrawUnproved makes Unlisted of what an older release has stored as missing, and reports whether there was any.
func withdrawUnproved(s *findings.Section) bool {
	isUnproved := func(f findings.Finding) bool { return f.Kind.IsMissing() && f.Proof == "" }
	if !slices.ContainsFunc(s.Findings, isUnproved) {
		return false
	}
	for i := range s.Findings {
		if isUnproved(s.Findings[i]) {
			s.Findings[i].Kind = findings.Unlisted
		}
	}
	// A section has one of these kinds, and a release gives proof for all or for none.
	for _, kind := range []findings.Kind{findings.MissingVolume, findings.MissingSnapshot} {
		if total, found := s.Totals[kind]; found {
			s.Totals[findings.Unlisted] = total
			delete(s.Totals, kind)
		}
	}
	return true
}

// maxChecks bounds the calls with which one half of a pass asks about single handles, and likewise its requests for claims.
const maxChecks = 200

// doubt is a difference that two passes agree on, with the question that decides it.
type doubt struct {
	findings.Finding
	holds func(context.Context) (bool, error)
}

// confirm asks about the new doubts first. One that cannot be decided stays as the last pass had it.
func (t *tally) confirm(ctx context.Context, doubts []doubt) {
	// So that each gets its turn.
	rand.Shuffle(len(doubts), func(i, j int) { doubts[i], doubts[j] = doubts[j], doubts[i] })
	wasReported := func(d doubt) bool { return t.wasReported(d.Finding) }
	isNew := func(d doubt) bool { return !wasReported(d) }
	doubts = slices.Concat(slices.DeleteFunc(slices.Clone(doubts), wasReported), slices.DeleteFunc(doubts, isNew))

	unconfirmed, why := 0, error(nil)
	for i, d := range doubts {
		holds, err := false, fmt.Errorf("one pass checks only %d", maxChecks)
		if i < maxChecks {
			holds, err = d.holds(ctx)
		}
		switch {
		case holds && err == nil, err != nil && wasReported(d):
			t.add(d.Finding)
		case err != nil:
			unconfirmed, why = unconfirmed+1, err
		}
	}
	if unconfirmed > 0 {
		t.section.Undecided += unconfirmed
		t.note("%d differences could not be confirmed: %s", unconfirmed, report.Clean(why.Error(), 512))
	}
}

func (t *tally) note(format string, args ...any) {
	t.section.Notes = append(t.section.Notes, report.Sentence(fmt.Errorf(format, args...)))
}
