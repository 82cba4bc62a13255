package main

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"
)

// The kinds of problem.
const (
	leaked    = "leaked"    // a volume or a snapshot in the backend that no object and no Warning names
	lost      = "lost"      // data that went while its volume was bound, attached or retained, or its snapshot ready
	stuck     = "stuck"     // a step that did not finish, or an object that stayed
	unsafe    = "unsafe"    // a second publish of a single-node volume, a delete of a published one, a misplaced copy, a false status
	exited    = "exited"    // a sidecar that ended or panicked by itself
	hoarded   = "hoarded"   // something that was retained or given up without a reason
	misjudged = "misjudged" // a false finding of the audit or of health, or one that it lacks
)

// report is what a run did and found.
type report struct {
	seed uint64
	took time.Duration

	mu       sync.Mutex
	counts   map[string]int
	problems map[string][]string
}

func (r *report) add(what string, n int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.counts[what] += n
}

func (r *report) problem(kind, format string, args ...any) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.problems[kind] = append(r.problems[kind], time.Now().Format("15:04:05.000 ")+fmt.Sprintf(format, args...))
}

func (r *report) clean() bool { return len(r.problems) == 0 }

func (r *report) String() string { return r.format(10) }

// format shows up to that many problems of each kind.
func (r *report) format(shown int) string {
	var out strings.Builder
	fmt.Fprintf(&out, "seed %d, %s\n", r.seed, r.took.Round(time.Second))
	for _, what := range slices.Sorted(maps.Keys(r.counts)) {
		fmt.Fprintf(&out, "%7d %s\n", r.counts[what], what)
	}
	out.WriteString("result\n")
	for _, kind := range []string{leaked, lost, stuck, unsafe, exited, hoarded, misjudged} {
		found := r.problems[kind]
		fmt.Fprintf(&out, "%7d %s\n", len(found), kind)
		for _, problem := range found[:min(len(found), shown)] {
			fmt.Fprintf(&out, "          %s\n", problem)
		}
	}
	return out.String()
}
