package audit

import (
	"context"
	"math/rand/v2"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
)

// expected is a volume or a snapshot that an object names.
type expected struct {
	// Finding is the one to report if the list lacks it.
	findings.Finding
	state findings.State
	// mayBeGone is for one that is being deleted, and isNeverListed for one of a kind that the driver is known to omit.
	mayBeGone, isNeverListed bool
	// mayHaveAnyHandle says that an entry with which its handle has nothing in common can be it.
	mayHaveAnyHandle bool

	// listedAs is the handle of its entry, and isTwin says that this only resembles its own.
	listedAs string
	isTwin   bool
	// mayBeListed says that an entry which it was not given may be it, so that to lack one proves nothing.
	mayBeListed bool
}

// roll is all that one list is expected to have. It pairs other spellings with their objects, and judges what is absent.
type roll struct {
	tally *tally
	// what is "volumes" or "snapshots", and the other two are their kinds of finding.
	what             string
	missing, unnamed findings.Kind
	all              []*expected
	// listsOnlyAttached says that to leave the list may only mean to lose an attachment.
	listsOnlyAttached bool
	// byWhole and byShortening index them in lower case. The second lacks those that a list has had by their own handles.
	byWhole, byShortening map[key][]*expected
}

func newRoll(t *tally, what string, missing, unnamed findings.Kind) *roll {
	return &roll{
		tally: t, what: what, missing: missing, unnamed: unnamed, byWhole: map[key][]*expected{}, byShortening: map[key][]*expected{},
	}
}

func (r *roll) add(e *expected) {
	r.all = append(r.all, e)
	handle := strings.ToLower(e.Handle)
	whole := r.tally.keys.of(handle)
	r.byWhole[whole] = append(r.byWhole[whole], e)
	if r.wasListedByOwnHandle(e) {
		return
	}
	for _, shortening := range place.Shortenings(handle) {
		id := r.tally.keys.of(shortening)
		r.byShortening[id] = append(r.byShortening[id], e)
	}
}

func (r *roll) wasListedByOwnHandle(e *expected) bool {
	before, _ := r.tally.last.sightings.Of(e.Handle)
	return before.ByOwnHandle
}

// lookAlikes returns those whose handles a listed one resembles, by the rule of place.Resembles.
func (r *roll) lookAlikes(listed string) []*expected {
	listed = strings.ToLower(listed)
	whole := r.tally.keys.of(listed)
	found := slices.Concat(r.byWhole[whole], r.byShortening[whole])
	for _, shortening := range place.Shortenings(listed) {
		found = append(found, r.byWhole[r.tally.keys.of(shortening)]...)
	}
	return found
}

// pair gives an entry to the first of the candidates that has none, or returns nil. The list must have ended.
func (r *roll) pair(entry findings.Finding, candidates []*expected) *expected {
	entry.Kind = r.unnamed
	// What is ignored is said to belong elsewhere.
	if r.tally.ignored.Covers(entry) {
		for _, e := range candidates {
			r.doubtAbsence(e)
		}
		return nil
	}
	_, wasUnnamed := r.tally.last.seen[r.tally.keys.ofFinding(entry)]
	i := slices.IndexFunc(candidates, func(e *expected) bool {
		// Two that were listed side by side are two, and the one that is left must not hide the other's loss.
		areTwo := wasUnnamed && r.wasListedByOwnHandle(e)
		return e.listedAs == "" && !areTwo
	})
	if i < 0 {
		return nil
	}
	candidates[i].listedAs, candidates[i].isTwin = entry.Handle, true
	return candidates[i]
}

// doubtAbsence is for one that resembles an entry which it cannot be given. If it has had its own entry, the two are two.
func (r *roll) doubtAbsence(e *expected) { e.mayBeListed = !r.wasListedByOwnHandle(e) }

// answer is what the driver says when it is asked about one handle.
type answer int

const (
	// cannotTell is from a driver that has no such call, or that fails it.
	cannotTell answer = iota
	// askLater is for a passing fault, and for one whose turn has not come.
	askLater
	// noEntry is a list for that one ID which lacks it.
	noEntry
	exists
	notFound
)

func answerOf(err error) answer {
	if err == nil {
		return exists
	}
	switch driver.CodeOf(err) {
	case codes.NotFound:
		return notFound
	case codes.OK, codes.Unavailable, codes.DeadlineExceeded, codes.Canceled, codes.Aborted, codes.ResourceExhausted:
		return askLater // OK is the code of a call that was not sent
	default:
		return cannotTell
	}
}

// question asks about one handle. The error is only for a note.
type question func(ctx context.Context, handle string) (answer, error)

// hasVanished reports whether a list had it in its present state, and the last pass already missed it in that state.
func hasVanished(before findings.Sighting, state findings.State) bool {
	return before.AbsentWhile == state && before.ListedWhile&state != 0
}

// verdictOf judges what two lists in a row have lacked. A list that is not whole may have ended early.
// A proof stays until it is listed or found again.
func verdictOf(before findings.Sighting, state findings.State, said answer, isWhole bool) findings.Verdict {
	isFreshProof := said == noEntry || said == cannotTell && isWhole
	switch {
	case said == exists:
		return findings.Exists
	case said == notFound, before.Verdict == findings.GoneByNotFound:
		return findings.GoneByNotFound
	case hasVanished(before, state) && isFreshProof, before.Verdict == findings.GoneByEarlierList:
		return findings.GoneByEarlierList
	case before.Verdict == findings.Exists && said == askLater:
		return findings.Exists
	}
	return findings.Unproved
}

// judge notes what the list has shown, and reports what it lacks. The question is nil if the driver has none.
func (r *roll) judge(ctx context.Context, ask question, isWhole bool) {
	var likely, others, twins []*expected
	for _, e := range r.all {
		before, _ := r.tally.last.sightings.Of(e.Handle)
		r.tally.next.sightings.Set(e.Handle, e.sightingAfter(before))
		switch {
		case e.isTwin:
			twins = append(twins, e)
		case e.listedAs != "", e.mayBeGone, !r.tally.agree(&e.Finding):
		case before.ListedWhile != 0 && before.Verdict == findings.Unproved:
			likely = append(likely, e)
		default:
			others = append(others, e)
		}
	}
	if len(twins) > 0 {
		r.tally.note("handles are spelt in two ways: %d %s are taken to be listed under another, such as %s of %s as %s",
			len(twins), r.what, report.Clean(twins[0].Handle, 256), twins[0].Object, report.Clean(twins[0].listedAs, 256))
	}
	// So that what a driver never lists cannot keep the rest from their turn.
	for _, some := range [][]*expected{likely, others} {
		rand.Shuffle(len(some), func(i, j int) { some[i], some[j] = some[j], some[i] })
	}
	r.judgeAbsent(ctx, slices.Concat(likely, others), ask, isWhole)
}

// sightingAfter adds what the list alone tells.
func (e *expected) sightingAfter(before findings.Sighting) findings.Sighting {
	now := findings.Sighting{ListedWhile: before.ListedWhile, ByOwnHandle: before.ByOwnHandle}
	if e.listedAs == "" {
		now.AbsentWhile, now.IsAccountedFor = e.state, e.isNeverListed && !e.mayHaveAnyHandle
		if before.Verdict.Proof() != "" {
			now.Verdict = before.Verdict
		}
		return now
	}
	isGuess := e.isTwin && e.mayHaveAnyHandle
	now.IsAccountedFor, now.ByOwnHandle = !isGuess, before.ByOwnHandle || !e.isTwin
	if !e.mayHaveAnyHandle {
		now.ListedWhile |= e.state
	}
	return now
}

func (r *roll) judgeAbsent(ctx context.Context, absent []*expected, ask question, isWhole bool) {
	var existing []*expected
	var failure error
	for i, e := range absent {
		said, err := cannotTell, error(nil)
		switch {
		case ask != nil && i < maxChecks:
			said, err = ask(ctx, e.Handle)
		case ask != nil:
			said = askLater
		}
		if err != nil && said != notFound {
			failure = err
		}
		verdict := r.verdictOn(e, said, isWhole)
		r.record(e, verdict)
		if verdict == findings.Exists {
			existing = append(existing, e)
		}
	}
	if len(existing) > 0 {
		r.tally.note("%d %s exist and are not listed, such as %s of %s. Handles may be spelt in two ways, so what is not named may be in use",
			len(existing), r.what, report.Clean(existing[0].Handle, 256), existing[0].Object)
	}
	if failure != nil {
		r.tally.note("the driver could not be asked about some %s that it does not list: %s", r.what, report.Clean(failure.Error(), 512))
	}
}

func (r *roll) verdictOn(e *expected, said answer, isWhole bool) findings.Verdict {
	before, _ := r.tally.last.sightings.Of(e.Handle)
	if e.mayBeListed {
		before.ListedWhile = 0
	}
	verdict := verdictOf(before, e.state, said, isWhole)
	if verdict == findings.GoneByEarlierList && r.listsOnlyAttached {
		e.Detail = "the driver lists only attached volumes, and has ceased to list this one: it is detached in the backend, or gone"
		return findings.Unproved
	}
	return verdict
}

func (r *roll) record(e *expected, verdict findings.Verdict) {
	now, _ := r.tally.next.sightings.Of(e.Handle)
	now.Verdict = verdict
	now.IsAccountedFor = now.IsAccountedFor || verdict == findings.GoneByNotFound
	if verdict == findings.Exists {
		now.ListedWhile = 0 // so to leave the list means nothing for this one
	}
	r.tally.next.sightings.Set(e.Handle, now)

	f := e.Finding
	if f.Proof = verdict.Proof(); f.Proof != "" {
		f.Kind = r.missing
	}
	if verdict != findings.Exists {
		r.tally.add(f)
	}
}
