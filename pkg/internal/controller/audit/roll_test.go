package audit

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
)

func TestOnlyProofMakesAnAbsenceALoss(t *testing.T) {
	const attached, detached = findings.Attached, findings.Detached
	type seen = findings.Sighting
	vanished := seen{ListedWhile: attached, AbsentWhile: attached}
	judged := func(verdict findings.Verdict) seen {
		return seen{ListedWhile: attached, AbsentWhile: attached, Verdict: verdict}
	}
	for name, tc := range map[string]struct {
		before  seen
		state   findings.State
		said    answer
		isWhole bool
		want    findings.Verdict
	}{
		"never listed":                 {seen{AbsentWhile: detached}, detached, cannotTell, true, findings.Unproved},
		"never listed, even by its ID": {seen{AbsentWhile: detached}, detached, noEntry, true, findings.Unproved},
		"never listed, and not found":  {seen{}, detached, notFound, false, findings.GoneByNotFound},
		"listed in this state":         {vanished, attached, cannotTell, true, findings.GoneByEarlierList},
		"listed in the other":          {seen{ListedWhile: attached, AbsentWhile: detached}, detached, cannotTell, true, findings.Unproved},
		"just attached again":          {seen{ListedWhile: attached, AbsentWhile: detached}, attached, cannotTell, true, findings.Unproved},
		"being detached":               {seen{ListedWhile: attached | detached}, 0, cannotTell, true, findings.Unproved},
		"a list that may be cut":       {vanished, attached, cannotTell, false, findings.Unproved},
		"that, and no entry by its ID": {vanished, attached, noEntry, false, findings.GoneByEarlierList},
		"a backend that is down":       {vanished, attached, askLater, true, findings.Unproved},
		"it exists":                    {judged(findings.GoneByNotFound), attached, exists, true, findings.Exists},
		"it existed":                   {judged(findings.Exists), attached, askLater, true, findings.Exists},
		"it was not found":             {judged(findings.GoneByNotFound), attached, askLater, true, findings.GoneByNotFound},
		"it had vanished":              {judged(findings.GoneByEarlierList), attached, askLater, true, findings.GoneByEarlierList},
	} {
		if got := verdictOf(tc.before, tc.state, tc.said, tc.isWhole); got != tc.want {
			t.Errorf("%s: got %d, want %d", name, got, tc.want)
		}
	}
}

// call makes a pass in which objects name some handles and the list has others, and returns its findings and its memory.
func call(k keys, last memory, named, listed []string, ask question) (found []string, _ memory) {
	t := newTally(k, last, findings.IgnoreList{})
	r := newRoll(t, "volumes", findings.MissingVolume, findings.UnnamedVolume)
	for _, handle := range named {
		e := &expected{Finding: findings.Finding{Kind: findings.Unlisted, Handle: handle}, state: findings.Detached}
		if slices.Contains(listed, handle) {
			e.listedAs = handle
		}
		r.add(e)
	}
	for _, handle := range listed {
		f := findings.Finding{Kind: findings.UnnamedVolume, Handle: handle}
		if !slices.Contains(named, handle) && r.pair(f, r.lookAlikes(handle)) == nil && t.agree(&f) {
			t.add(f)
		}
	}
	r.judge(context.Background(), ask, true)
	for _, f := range t.finish().Findings {
		found = append(found, string(f.Kind)+" "+f.Handle)
	}
	return found, t.next
}

func TestALookAlikeHidesNeitherALeakNorALoss(t *testing.T) {
	for name, tc := range map[string]struct{ first, then, want string }{
		"another case":            {"A", "A", ""},
		"a case that changes":     {"a", "A", ""},
		"a part more":             {"pool/a", "pool/a", ""},
		"two look-alikes":         {"x/a y/a", "x/a y/a", "UnnamedVolume y/a"},
		"both are listed":         {"a A", "a A", "UnnamedVolume A"},
		"one of the two is lost":  {"a A", "A", "MissingVolume a, UnnamedVolume A"},
		"a twin is lost":          {"A", "", "MissingVolume a"},
		"only the same beginning": {"a-1", "a-1", "UnnamedVolume a-1, Unlisted a"},
	} {
		k, last, found := newKeys("d"), memory{}, []string(nil)
		for _, listed := range []string{tc.first, tc.then, tc.then} {
			found, last = call(k, last, []string{"a"}, strings.Fields(listed), nil)
		}
		if got := strings.Join(found, ", "); got != tc.want {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestALossIsAskedAboutBeforeWhatWasNeverListed(t *testing.T) {
	named, asked := []string{"lost"}, 0
	for i := range 20 * maxChecks {
		named = append(named, fmt.Sprint("hidden-", i))
	}
	ask := func(context.Context, string) (answer, error) { asked++; return noEntry, nil }
	k, last, found := newKeys("d"), memory{}, []string(nil)
	for _, listed := range [][]string{{"lost"}, nil, nil} {
		asked = 0
		found, last = call(k, last, named, listed, ask)
	}
	if found[0] != "MissingVolume lost" || !strings.HasPrefix(found[1], "Unlisted") || asked != maxChecks {
		t.Errorf("the report starts with %q, after %d calls", found[:2], asked)
	}
}

func TestANodeIsAStrayOnlyIfEachAttachmentHasAnother(t *testing.T) {
	for _, tc := range []struct{ listed, attached, want string }{
		{"a", "", "[a] false"},
		{"A zone/b", "a b", "[] false"},
		{"A b", "a", "[b] false"},
		{"x", "a", "[] false"},
		{"x y", "a", "[] true"},
	} {
		strays, isUnclear := straysAmong(strings.Fields(tc.listed), strings.Fields(tc.attached))
		if got := fmt.Sprint(strays, isUnclear); got != tc.want {
			t.Errorf("%+v: got %s", tc, got)
		}
	}
}
