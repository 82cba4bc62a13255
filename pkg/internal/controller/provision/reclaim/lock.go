package reclaim

import (
	"context"
	"maps"
	"slices"
	"sync"

	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
)

// area is a set of places.
type area struct {
	// handles are keys, which are the same for all spellings of a handle.
	handles sets.Set[string]
	paths   sets.Set[place.Path]
}

func areaOf(places ...sharing.Place) area {
	a := area{sets.New[string](), sets.New[place.Path]()}
	for _, p := range places {
		a.handles.Insert(place.Handle(p.Driver, p.Handle))
		a.paths.Insert(p.Path)
	}
	a.handles.Delete("")
	a.paths.Delete("")
	return a
}

// includes reports whether a has each handle and each path of other.
func (a area) includes(other area) bool {
	return a.handles.IsSuperset(other.handles) && a.paths.IsSuperset(other.paths)
}

// overlaps reports whether a place of either may cover a place of the other.
func (a area) overlaps(other area) bool {
	return a.hasPathAbove(other) || other.hasPathAbove(a) || a.handles.HasAny(slices.Collect(maps.Keys(other.handles))...)
}

// hasPathAbove counts the same path too.
func (a area) hasPathAbove(other area) bool {
	for path := range other.paths {
		if a.paths.HasAny(path.Lineage()...) {
			return true
		}
	}
	return false
}

// areaLocks lets those whose areas overlap take turns, in the order in which they came. The zero value is ready.
type areaLocks struct {
	mu sync.Mutex
	// tickets has the area of each who holds a lock or waits for one, by a channel that is closed when it is done.
	tickets map[chan struct{}]area
}

// lock waits for an area and returns the function that frees it.
func (l *areaLocks) lock(ctx context.Context, wanted area) (unlock func(), err error) {
	ahead, leave := l.join(wanted)
	for _, done := range ahead {
		select {
		case <-done:
		case <-ctx.Done():
			leave()
			return nil, ctx.Err()
		}
	}
	return leave, nil
}

// join returns every ticket that is in the way, not just the last, since that one may leave without having had its turn.
func (l *areaLocks) join(wanted area) (ahead []chan struct{}, leave func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for done, taken := range l.tickets {
		if taken.overlaps(wanted) {
			ahead = append(ahead, done)
		}
	}
	if l.tickets == nil {
		l.tickets = map[chan struct{}]area{}
	}
	done := make(chan struct{})
	l.tickets[done] = wanted
	return ahead, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.tickets, done)
		close(done)
	}
}
