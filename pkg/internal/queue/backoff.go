package queue

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// Backoff doubles from Start up to Max.
type Backoff struct {
	Start, Max time.Duration
}

// Delay is the time to wait after the given number of failures in a row, with up
// to 20% of jitter so that keys which failed together do not retry together.
func (b Backoff) Delay(failures int) time.Duration {
	delay := b.Start
	for i := 1; i < failures && delay < b.Max; i++ {
		delay *= 2
	}
	jitter := rand.Float64() / 5
	if float64(delay)*1.2 > float64(b.Max) {
		return time.Duration(float64(min(delay, b.Max)) * (1 - jitter))
	}
	return time.Duration(float64(delay) * (1 + jitter))
}

// racePause is the first wait after a lost race, which is usually over once the cache has caught up.
const racePause = 50 * time.Millisecond

// retries is one key's history of errors.
type retries struct {
	failures int
	// races counts those that were lost in a row.
	races int
	// workingSince is when its errors began to have a Patience, and followed says that its backoff is capped for that.
	workingSince time.Time
	followed     bool
}

// next counts one more error, and returns the time until the next try.
func (h *retries) next(r Requeue, backoff Backoff) time.Duration {
	var delay time.Duration
	switch {
	case r.Delay != 0:
		delay = max(r.Delay, time.Millisecond)
	case r.KeepsBackoff:
		delay = backoff.Max
	case r.State == Raced:
		h.races++
		delay = Backoff{Start: min(racePause, backoff.Start), Max: backoff.Max}.Delay(h.races)
	default:
		h.failures++
		h.races = 0
		delay = backoff.Delay(h.failures)
	}
	if r.MaxDelay != 0 {
		delay = min(delay, max(r.MaxDelay, time.Millisecond))
	}
	return delay
}

// Work that a driver says it is still at can end at any moment, and nothing announces that. So it is followed more closely
// than a failure. Some drivers say the same of any error, so that is bounded in time and in the number of keys.
const (
	followGap   = 25 * time.Second
	followFor   = time.Hour
	maxFollowed = 100
)

// follow caps the time until a key's next try, if it may. The caller holds q.mu.
func (q *Queue[K]) follow(it *item, retry time.Duration) time.Duration {
	since := cmp.Or(it.workingSince, time.Now())
	q.endWork(it)
	it.workingSince = since
	if q.followed == maxFollowed || time.Since(since) >= followFor {
		return retry
	}
	it.followed = true
	q.followed++
	return min(retry, Backoff{Start: followGap, Max: followGap}.Delay(1))
}

// endWork is for a key whose try shows no such work. The caller holds q.mu.
func (q *Queue[K]) endWork(it *item) {
	if it.followed {
		q.followed--
	}
	it.workingSince, it.followed = time.Time{}, false
}

// TopicBackend is awaited by a key whose failure may be an outage of the backend. Nothing announces the end
// of one, so the queue finds out: now and then one key tries early, and each that succeeds wakes a few more.
// No backoff is reset, so keys that fail for reasons of their own cost little.
const TopicBackend = "backend"

const (
	// outageKeys is how many keys must await the backend before one tries early.
	outageKeys = 5
	// wideOutageKeys is how many make each backoff grow twice as fast. The early tries tell as much as their own would.
	wideOutageKeys = 100
	// probeGap is the time between such tries, in first delays of the backoff.
	probeGap = 10
	// wokenBySuccess makes the number of tries grow as fast as they succeed.
	wokenBySuccess = 2
)

// probeBackend runs until ctx ends.
func (q *Queue[K]) probeBackend(ctx context.Context) {
	gap := probeGap * q.cfg.Backoff.Start
	syncx.Every(ctx, gap, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		if len(q.topics[TopicBackend]) >= outageKeys && time.Since(q.backendFailed) >= gap/2 {
			q.wakeSome(TopicBackend, 1)
		}
	})
}

// isWideOutage reports whether a key is about to await the backend with many others. The caller holds q.mu.
func (q *Queue[K]) isWideOutage(wait Requeue) bool {
	return len(q.topics[TopicBackend]) >= wideOutageKeys && slices.Contains(wait.Topics, TopicBackend)
}

// noteBackend takes the end of a try. The caller holds q.mu.
func (q *Queue[K]) noteBackend(it *item, failed bool, wait Requeue) {
	switch {
	case slices.Contains(wait.Topics, TopicBackend):
		it.awaitedBackend, q.backendFailed = true, time.Now()
	case it.awaitedBackend && !failed:
		it.awaitedBackend = false
		q.wakeSome(TopicBackend, wokenBySuccess)
	}
}

// wakeSome leaves the keys' backoff alone. The caller holds q.mu.
func (q *Queue[K]) wakeSome(topic string, n int) {
	for key := range q.topics[topic] {
		if n--; n < 0 {
			return
		}
		q.schedule(key, q.items[key])
	}
}
