package audit

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
)

// healthPass is the part of a pass that is about the health of the cluster's volumes.
type healthPass struct {
	*auditor
	pvs *named
	// problems has the words for each unhealthy volume, by its PV's handle. They stay until the driver says otherwise.
	problems map[string]string
	// answered has the handles that the driver has told of in this pass.
	answered map[string]bool
}

func (a *auditor) findUnhealthy(ctx context.Context) (found []findings.Finding, err error) {
	able := a.driver.Capabilities
	if !able.TellsHealth() {
		return nil, nil
	}
	p := &healthPass{auditor: a, problems: map[string]string{}, answered: map[string]bool{}}
	if p.pvs, err = a.readPVs(ctx); err != nil {
		return nil, err
	}
	for _, f := range a.extras[findings.UnhealthyVolume].found {
		if len(p.pvs.matching(f.Handle)) > 0 {
			p.problems[f.Handle] = f.Detail
		}
	}
	if able.ListsHealth() {
		err = p.readList(ctx)
	} else {
		err = p.askAbout(ctx, p.inTurn())
	}
	if err != nil {
		return nil, err
	}
	for handle, words := range p.problems {
		if v := p.pvs.volume(handle); !v.isLeaving() {
			f := v.pvs[0].finding(findings.UnhealthyVolume)
			f.Detail = words
			found = append(found, f)
		}
	}
	return found, nil
}

func (p *healthPass) note(handle string, health driver.Health) {
	if !health.Known {
		return
	}
	for _, v := range p.pvs.matching(handle) {
		p.answered[v.handle] = true
		delete(p.problems, v.handle)
		if len(health.Problems) > 0 {
			p.problems[v.handle] = describe(health.Problems)
		}
	}
}

func (p *healthPass) readList(ctx context.Context) error {
	err := p.driver.EachHealth(ctx, p.pageSize, p.note)
	if err != nil && !errors.Is(err, driver.ErrUnmarkedEnd) {
		return err
	}
	unlisted := slices.DeleteFunc(slices.Collect(maps.Keys(p.problems)), func(handle string) bool { return p.answered[handle] })
	switch able := p.driver.Capabilities; {
	case able.GetsHealth():
		return p.askAbout(ctx, unlisted)
	case able.ListHealth && err == nil:
		// That list leaves out healthy volumes, and there is nothing else to ask.
		for _, handle := range unlisted {
			delete(p.problems, handle)
		}
	}
	return nil
}

// inTurn returns the handles of all PVs: first the unhealthy ones, up to half a pass's calls, and then all in a random order.
func (p *healthPass) inTurn() []string {
	var first, rest []string
	for _, volumes := range p.pvs.volumes {
		for _, v := range volumes {
			if p.problems[v.handle] != "" && len(first) < maxChecks/2 {
				first = append(first, v.handle)
			} else {
				rest = append(rest, v.handle)
			}
		}
	}
	rand.Shuffle(len(rest), func(i, j int) { rest[i], rest[j] = rest[j], rest[i] })
	return append(first, rest...)
}

// askAbout goes on past one volume's error, so that it cannot hide the others.
func (p *healthPass) askAbout(ctx context.Context, handles []string) (failure error) {
	for _, handle := range handles[:min(len(handles), maxChecks)] {
		health, err := p.driver.HealthOf(ctx, handle, nil)
		switch code := driver.CodeOf(err); {
		case err == nil:
			p.note(handle, health)
		case code == codes.DeadlineExceeded:
			return err // more such calls would hold up the rest of the audit
		case code != codes.NotFound:
			failure = err
		}
	}
	if len(p.answered) > 0 {
		return nil
	}
	return failure
}

func describe(problems []driver.Problem) string {
	var each []string
	for _, problem := range problems {
		parts := []string{string(problem.Status), problem.Reason, problem.Message}
		each = append(each, strings.Join(slices.DeleteFunc(parts, func(part string) bool { return part == "" }), ": "))
	}
	return report.Clean(strings.Join(each, "; "), 256)
}
