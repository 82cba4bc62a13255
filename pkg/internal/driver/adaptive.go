package driver

import (
	"slices"
	"time"
)

// This file is pure. The libraries for this take the fastest call ever for the unloaded latency, and so throttle
// a backend whose calls merely differ, and they cannot tell one full node from overload.

// The bounds of an adaptive limit. It starts where tuned upstream stays, since each step upwards would cost a whole slow call.
const (
	minLimit, firstLimit = 5, 100
	// backlogLimit replaces firstLimit when calls first wait for it. The first answers
	// say nothing about the calls behind them, which may already be in a long queue.
	backlogLimit = firstLimit / 2
	// MaxAdaptiveLimit is also the number of workers that a class needs to use it.
	MaxAdaptiveLimit = 200
)

const (
	minWindow = 10
	// noise is a latency that the sidecar's own load can add.
	noise = 50 * time.Millisecond
	// Latency holds up to holdingRatio times the baseline, and has grown past growingRatio.
	holdingRatio, growingRatio = 1.5, 2.0
)

type result int

const (
	succeeded result = iota
	// refused is an answer that a backend gives when it has too much to do, though not only then.
	refused
	timedOut
	// failed says nothing about load.
	failed
)

// sample is one finished call.
type sample struct {
	result result
	took   time.Duration
	// inFlight counts the calls at its start, itself included.
	inFlight int
	// subject is the volume or the place that could be the reason for a refusal.
	subject string
	// heldOthers says that calls were waiting for the limit.
	heldOthers bool
}

// adaptiveLimit finds how many calls of one kind a backend serves at once. It decides on windows of calls.
type adaptiveLimit struct {
	limit int
	// baseline is the mean latency without load.
	baseline time.Duration
	window   []sample
	// sawBacklog says that a call has had to wait for the limit.
	sawBacklog bool
}

func (a *adaptiveLimit) observe(s sample) {
	if s.heldOthers && !a.sawBacklog {
		a.sawBacklog, a.limit = true, min(a.limit, backlogLimit)
	}
	a.window = append(a.window, s)
	if len(a.window) < max(minWindow, a.limit/5) {
		return
	}
	a.limit = min(max(a.decide(), minLimit), MaxAdaptiveLimit)
	a.window = a.window[:0]
}

func (a *adaptiveLimit) decide() int {
	// A call that fails with few others in flight has a reason of its own.
	shed := a.pick(func(s sample) bool { return (s.result == refused || s.result == timedOut) && s.inFlight > minLimit })
	if isOverload(shed, len(a.window)) {
		inFlight, _ := means(shed)
		keep := 0.9
		if slices.ContainsFunc(shed, func(s sample) bool { return s.result == timedOut }) {
			keep = 0.5
		}
		return min(a.limit, int(keep*inFlight))
	}

	served := a.pick(func(s sample) bool { return s.result == succeeded })
	if len(served) < len(a.window)/2 {
		return a.limit
	}
	inFlight, latency := means(served)
	// At the lowest limit the latency is the backend's own, however long it is.
	if a.baseline == 0 || latency < a.baseline || inFlight <= minLimit {
		a.baseline = latency
	}
	switch ratio := float64(latency+noise) / float64(a.baseline+noise); {
	case ratio > growingRatio:
		servedAtOnce := inFlight / ratio
		return min(a.limit, int(holdingRatio*servedAtOnce))
	case ratio < holdingRatio && slices.ContainsFunc(served, func(s sample) bool { return s.heldOthers }):
		// These calls vouch only for the load that they met.
		met := slices.MaxFunc(served, func(a, b sample) int { return a.inFlight - b.inFlight }).inFlight
		return max(a.limit, met+met/4+1)
	}
	return a.limit
}

func (a *adaptiveLimit) pick(matches func(sample) bool) []sample {
	return slices.DeleteFunc(slices.Clone(a.window), func(s sample) bool { return !matches(s) })
}

// isOverload holds if a fifth of a window's calls were shed, and not all for one volume or one place.
func isOverload(shed []sample, calls int) bool {
	return 5*len(shed) > calls && slices.ContainsFunc(shed, func(s sample) bool { return s.subject != shed[0].subject })
}

func means(samples []sample) (inFlight float64, latency time.Duration) {
	for _, s := range samples {
		inFlight += float64(s.inFlight)
		latency += s.took
	}
	return inFlight / float64(len(samples)), latency / time.Duration(len(samples))
}
