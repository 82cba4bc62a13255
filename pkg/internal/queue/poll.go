package queue

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// Poll looks for something that cannot be watched, such as a Secret. Keys that
// name the same topic share one poll, which lasts while any of them waits.
type Poll struct {
	Topic string
	Ready func(ctx context.Context) bool
}

// isReady takes a poll that panics for one that is not ready.
func (p Poll) isReady(ctx context.Context) (ready bool) {
	ctx, cancel := context.WithTimeout(ctx, pollTimeout)
	defer cancel()
	syncx.Try(ctx, func() { ready = p.Ready(ctx) })
	return ready
}

const (
	pollInterval = time.Second
	// pollsPerRound bounds the load on the API server; more polls than this take turns.
	pollsPerRound = 20
	pollTimeout   = 10 * time.Second
)

type poller struct {
	mu    sync.Mutex
	polls map[string]Poll
	order []string
}

func (p *poller) add(poll Poll) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, known := p.polls[poll.Topic]; !known {
		p.order = append(p.order, poll.Topic)
	}
	p.polls[poll.Topic] = poll
}

// take removes the polls whose turn it is.
func (p *poller) take() []Poll {
	p.mu.Lock()
	defer p.mu.Unlock()
	var round []Poll
	for len(p.order) > 0 && len(round) < pollsPerRound {
		round = append(round, p.polls[p.order[0]])
		delete(p.polls, p.order[0])
		p.order = p.order[1:]
	}
	return round
}

func (p *poller) run(ctx context.Context, awaited func(topic string) bool, signal func(topic string)) {
	tick := time.NewTicker(pollInterval)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-tick.C:
		}
		for _, poll := range p.take() {
			if !awaited(poll.Topic) {
				continue
			}
			if poll.isReady(ctx) {
				signal(poll.Topic)
			} else {
				p.add(poll)
			}
		}
	}
}

// CheckOrPoll runs a check of objects that are not watched. If it fails, the error polls the
// check, and wakes the key when that passes or gives another Requeue.
func CheckOrPoll[T any](ctx context.Context, topic string, check func(context.Context) (T, error)) (T, error) {
	value, failure := check(ctx)
	if failure == nil {
		return value, nil
	}
	changed := func(ctx context.Context) bool {
		_, err := check(ctx)
		var explained *Requeue
		return err == nil || errors.As(err, &explained) && err.Error() != failure.Error()
	}
	return value, &Requeue{Err: failure, Polls: []Poll{{Topic: topic + "/" + failure.Error(), Ready: changed}}}
}

const maxSparseGap = 30 * time.Second

// Sparse slows a Poll's Ready that costs a request and can wait for days. The pause is a quarter of the time since its first call.
func Sparse(ready func(context.Context) bool) func(context.Context) bool {
	var first, next time.Time
	return func(ctx context.Context) bool {
		now := time.Now()
		if first.IsZero() {
			first = now
		}
		if now.Before(next) {
			return false
		}
		next = now.Add(min(now.Sub(first)/4, maxSparseGap))
		return ready(ctx)
	}
}

// Changes polls a check that has passed, for another result than it gave.
func Changes[T any](topic string, seen T, check func(context.Context) (T, error)) Poll {
	before := fmt.Sprint(seen)
	return Poll{Topic: topic + "/" + before, Ready: func(ctx context.Context) bool {
		now, err := check(ctx)
		return err == nil && fmt.Sprint(now) != before
	}}
}
