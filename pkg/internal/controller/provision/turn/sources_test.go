package turn

import (
	"context"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

// copier is a driver whose copies take a second.
type copier struct {
	locksSource bool

	mu                     sync.Mutex
	calls, running, copied int
}

func (d *copier) copy() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.calls++
	if d.locksSource && d.running > 0 {
		return &driver.Error{Code: codes.Aborted}
	}
	d.running++
	d.mu.Unlock()
	time.Sleep(time.Second)
	d.mu.Lock()
	d.running--
	d.copied++
	return nil
}

// copyAll returns how long twenty copies of one source take. Any key that isGone stops waiting without a word.
func copyAll(t *testing.T, d *copier, isGone func(key int) bool) time.Duration {
	var q *queue.Queue[int]
	sources := NewSources(func(topic string) bool { return q.SignalSome(topic, 1) })
	q = queue.New(queue.Config[int]{
		Workers: 20, Backoff: queue.Backoff{Start: time.Hour, Max: time.Hour},
		Reconcile: func(_ context.Context, key int) error {
			if isGone(key) {
				return nil
			}
			turn, err := sources.Begin("snapshot")
			if err != nil {
				return err
			}
			defer turn.End()
			if err = d.copy(); turn.Collided(err) {
				return queue.Race(err)
			}
			return err
		},
	})
	go q.Run(t.Context(), t.Context())
	start := time.Now()
	for key := range 20 {
		q.Add(key)
		synctest.Wait()
	}
	for !q.Empty() {
		time.Sleep(10 * time.Millisecond)
	}
	took := time.Since(start).Round(time.Second / 2)
	time.Sleep(2 * nudge)
	synctest.Wait()
	if len(sources.lines) > 0 {
		t.Error("the source is never forgotten")
	}
	return took
}

func never(int) bool { return false }

func TestCopiesTakeTurnsAtADriverThatLocksTheirSource(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &copier{locksSource: true}
		if took := copyAll(t, d, never); took != 20*time.Second || d.calls != 21 || d.copied != 20 {
			t.Errorf("%d copies took %s and %d calls", d.copied, took, d.calls)
		}
	})
}

func TestCopiesRunTogetherAtAnyOtherDriver(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d := &copier{}
		if took := copyAll(t, d, never); took != time.Second+trial || d.calls != 20 {
			t.Errorf("the copies took %s and %d calls", took, d.calls)
		}
	})
}

func TestATurnPassesOverClaimsThatAreGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		d, start := &copier{locksSource: true}, time.Now()
		isGone := func(key int) bool { return key%2 == 1 && time.Since(start) > trial }
		if took := copyAll(t, d, isGone); took > 21*time.Second || d.copied != 10 {
			t.Errorf("%d copies took %s", d.copied, took)
		}
	})
}

func TestAbortedForALoneCopyIsNoCollision(t *testing.T) {
	turn, err := NewSources(nil).Begin("snapshot")
	if err != nil || turn.Collided(&driver.Error{Code: codes.Aborted}) {
		t.Errorf("it collided, or had to wait: %v", err)
	}
}
