package audit

import (
	"maps"
	"slices"
	"time"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
)

// extras are the findings that do not come from comparing a list, by kind. They need no second pass, and outlast a list that fails.
type extras map[findings.Kind]extra

type extra struct {
	found []findings.Finding
	// failure says why the latest look at them changed nothing.
	failure string
}

// takeExtras moves them out of a stored report.
func takeExtras(r *findings.Report) extras {
	x := extras{}
	kinds := []findings.Kind{findings.UnhealthyVolume, findings.GivenUpVolume, findings.GivenUpSnapshot, findings.RetainedVolume}
	for _, kind := range kinds {
		s := sectionOf(r, kind)
		isOther := func(f findings.Finding) bool { return f.Kind != kind }
		x[kind] = extra{found: slices.DeleteFunc(slices.Clone(s.Findings), isOther)}
		s.Findings = slices.DeleteFunc(s.Findings, func(f findings.Finding) bool { return f.Kind == kind })
		delete(s.Totals, kind)
		countOmitted(s)
	}
	return x
}

func sectionOf(r *findings.Report, kind findings.Kind) *findings.Section {
	if kind == findings.GivenUpSnapshot {
		return &r.Snapshots
	}
	return &r.Volumes
}

// update replaces those of one kind, unless there is an error. One that was there before keeps its FirstSeen.
func (x extras) update(kind findings.Kind, found []findings.Finding, err error) {
	if err != nil {
		x[kind] = extra{x[kind].found, "The findings " + string(kind) + " are not up to date. " + report.Sentence(err)}
		return
	}
	since := map[[2]string]time.Time{}
	for _, f := range x[kind].found {
		since[[2]string{f.Handle, f.Object}] = f.FirstSeen
	}
	for i, f := range found {
		if before, wasThere := since[[2]string{f.Handle, f.Object}]; wasThere {
			found[i].FirstSeen = before
		} else if f.FirstSeen.IsZero() {
			found[i].FirstSeen = time.Now().UTC().Truncate(time.Second)
		}
	}
	x[kind] = extra{found: found}
}

// addedTo returns a copy of a report with them.
func (x extras) addedTo(r findings.Report) findings.Report {
	for _, kind := range findings.Kinds() {
		s, more := sectionOf(&r, kind), x[kind]
		if more.failure != "" && !slices.Contains(s.Notes, more.failure) {
			s.Notes = append(slices.Clone(s.Notes), more.failure)
		}
		if len(more.found) == 0 {
			continue
		}
		totals := map[findings.Kind]findings.Total{}
		maps.Copy(totals, s.Totals)
		s.Totals, s.Findings = totals, slices.Clone(s.Findings)
		for _, f := range more.found {
			addTo(s, f)
		}
		sortAndFit(s)
	}
	return r
}
