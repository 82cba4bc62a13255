// Package queue is the one worker loop of every controller: fair scheduling,
// backoff, wake-ups and panic recovery. A reconciler says through its error what it is waiting for.
package queue

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// Config describes a Queue.
type Config[K comparable] struct {
	// Name labels the queue's metrics.
	Name    string
	Workers int
	Backoff Backoff
	// Reconcile handles one key, never concurrently for the same key. Requeue says what its result does.
	Reconcile func(ctx context.Context, key K) error
	// OnError, if set, hears of each error and of the time until the next try.
	OnError func(ctx context.Context, key K, err error, retry time.Duration)
	// Group, if set, divides keys into groups that take turns, so that a burst in
	// one cannot starve another. It runs under the queue's lock.
	Group func(key K) string
	// Class, if set, divides keys into classes, none of which can take all workers. It runs under the queue's lock.
	Class func(key K) string
	// RetryOn, if set, subscribes to an event that ends every key's backoff, such as the driver coming back.
	RetryOn func(retry func()) (cancel func())
	// Metrics is nil for a queue whose measurements nobody reads.
	Metrics *Metrics
}

// topicRetry is the event of Config.RetryOn.
const topicRetry = "retry"

type state int

const (
	idle state = iota
	ready
	running
	parked
)

type item struct {
	state state
	retries
	class string
	added time.Time // when the key last stopped being idle
	due   time.Time // when it last became ready
	again bool      // added while running
	woken bool      // woken while running
	heard int       // how many signals there had been when it began to run
	// awaitedBackend says that it has failed with TopicBackend.
	awaitedBackend bool
	// wait and timer are set while it is parked.
	wait  Requeue
	timer *time.Timer
}

// Queue runs Reconcile for keys. Its methods are safe for concurrent use, also before Run.
type Queue[K comparable] struct {
	cfg     Config[K]
	metrics instruments
	polls   poller

	mu     sync.Mutex
	items  map[K]*item
	active map[K]*item
	due    classes[K]
	topics map[string]map[K]struct{}
	// recent holds the latest of all signals so far, for the keys that were running then.
	recent  [1024]string
	signals int
	// backendFailed is when a key last failed with TopicBackend.
	backendFailed time.Time
	// followed counts the keys that are.
	followed int
	callCtx  context.Context // non-nil while workers may take keys
	workers  int
	stopped  sync.WaitGroup
}

// New returns a queue that collects keys until Run is called.
func New[K comparable](cfg Config[K]) *Queue[K] {
	if cfg.Metrics == nil {
		cfg.Metrics = NewMetrics(prometheus.NewRegistry())
	}
	return &Queue[K]{
		cfg:     cfg,
		metrics: cfg.Metrics.instruments(cfg.Name),
		polls:   poller{polls: map[string]Poll{}},
		items:   map[K]*item{},
		active:  map[K]*item{},
		topics:  map[string]map[K]struct{}{},
	}
}

// Run takes keys until acceptCtx ends, then waits for the running ones, which see callCtx.
func (q *Queue[K]) Run(acceptCtx, callCtx context.Context) {
	q.cfg.Metrics.running.Set(q.cfg.Name, q)
	defer q.cfg.Metrics.running.Delete(q.cfg.Name)
	if q.cfg.RetryOn != nil {
		defer q.cfg.RetryOn(func() { q.Signal(topicRetry) })()
	}
	q.mu.Lock()
	q.callCtx = callCtx
	for range min(q.due.ready, q.cfg.Workers) {
		q.spawn()
	}
	q.mu.Unlock()

	q.stopped.Go(func() { q.probeBackend(acceptCtx) })
	q.polls.run(acceptCtx, q.awaited, q.Signal)

	q.mu.Lock()
	q.callCtx = nil
	q.mu.Unlock()
	q.stopped.Wait()
	q.mu.Lock()
	defer q.mu.Unlock()
	for key, it := range q.items {
		q.unpark(key, it)
	}
}

// Add asks for key to be reconciled. It respects a backoff in progress.
func (q *Queue[K]) Add(key K) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch it := q.item(key); it.state {
	case idle:
		q.schedule(key, it)
	case running:
		it.again = true
	case ready, parked:
	}
}

// Wake reconciles key at once and resets its backoff. It is for relevant changes only.
func (q *Queue[K]) Wake(key K) {
	q.mu.Lock()
	defer q.mu.Unlock()
	it := q.item(key)
	it.failures, it.races = 0, 0
	switch it.state {
	case idle, parked:
		q.schedule(key, it)
	case running:
		it.woken = true
	case ready:
	}
}

// Signal wakes the keys whose last error awaits topic. A key that is running
// hears it too, in case it has already looked and is about to wait.
func (q *Queue[K]) Signal(topic string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for key := range q.topics[topic] {
		it := q.items[key]
		if !it.wait.KeepsBackoff {
			it.failures = 0
		}
		q.schedule(key, it)
	}
	q.noteSignal(topic)
}

// SignalSome is Signal for something that only n keys can have. It leaves their backoff alone, and reports whether more are waiting.
func (q *Queue[K]) SignalSome(topic string, n int) (more bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.wakeSome(topic, n)
	q.noteSignal(topic)
	return len(q.topics[topic]) > 0
}

func (q *Queue[K]) noteSignal(topic string) {
	q.recent[q.signals%len(q.recent)] = topic
	q.signals++
}

// missed reports whether something that a key is about to wait for happened while it ran.
func (q *Queue[K]) missed(it *item, wait Requeue) bool {
	if q.signals-it.heard > len(q.recent) && wait.isIdleWait() {
		return true // it may be among the forgotten signals, and looking again costs no call
	}
	topics := wait.topics()
	for i := max(it.heard, q.signals-len(q.recent)); i < q.signals; i++ {
		if slices.Contains(topics, q.recent[i%len(q.recent)]) {
			return true
		}
	}
	return false
}

// Due returns when the running reconcile of key became due.
func (q *Queue[K]) Due(key K) time.Time {
	q.mu.Lock()
	defer q.mu.Unlock()
	if it := q.active[key]; it != nil {
		return it.due
	}
	return time.Now()
}

// Idle reports whether no key is ready or running.
func (q *Queue[K]) Idle() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.due.ready == 0 && len(q.active) == 0
}

// Empty reports whether no key is ready, running or waiting for another try.
func (q *Queue[K]) Empty() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.items) == 0
}

func (q *Queue[K]) item(key K) *item {
	it := q.items[key]
	if it == nil {
		it = &item{added: time.Now()}
		q.items[key] = it
	}
	return it
}

func (q *Queue[K]) schedule(key K, it *item) {
	q.unpark(key, it)
	it.state, it.due = ready, time.Now()
	group := ""
	if q.cfg.Group != nil {
		group = q.cfg.Group(key)
	}
	if q.cfg.Class != nil {
		it.class = q.cfg.Class(key)
	}
	q.due.push(it.class, group, key)
	q.metrics.adds.Inc()
	if q.callCtx != nil && q.workers < q.cfg.Workers {
		q.spawn()
	}
}

func (q *Queue[K]) spawn() {
	q.workers++
	q.stopped.Go(func() {
		for q.next() {
		}
	})
}

// take returns the key that a worker is to run next, if any. The caller holds q.mu.
func (q *Queue[K]) take() (key K, found bool) {
	switch {
	case q.callCtx == nil:
		return key, false
	case q.cfg.Class == nil:
		return q.due.take(q.cfg.Workers)
	default:
		return q.due.take(q.cfg.Workers - len(q.active))
	}
}

func (q *Queue[K]) next() bool {
	q.mu.Lock()
	ctx := q.callCtx
	key, found := q.take()
	if !found {
		q.workers--
		q.mu.Unlock()
		return false
	}
	it := q.items[key]
	it.state, it.heard, q.active[key] = running, q.signals, it
	due, start := it.due, time.Now()
	q.mu.Unlock()

	if q.cfg.Name != "" {
		ctx = klog.NewContext(ctx, klog.FromContext(ctx).WithValues("key", key))
	}
	err := syncx.Protect(ctx, func() error { return q.cfg.Reconcile(ctx, key) })
	q.metrics.waited.Observe(start.Sub(due).Seconds())
	q.metrics.worked.Observe(time.Since(start).Seconds())
	if err == nil {
		q.finish(key, it, false, Requeue{}, 0)
		return true
	}
	q.metrics.retries.Inc()
	wait, retry, err := q.planRetry(it, err)
	// A call that was cut short by a stop has not failed; the next leader repeats it.
	if q.cfg.OnError != nil && ctx.Err() == nil {
		q.cfg.OnError(ctx, key, err, retry)
	}
	q.finish(key, it, true, wait, retry)
	return true
}

// planRetry returns what a key waits for and for how long, and its error as it is to be reported.
func (q *Queue[K]) planRetry(it *item, err error) (wait Requeue, retry time.Duration, _ error) {
	wait = RequeueOf(err)
	// A parked key keeps only what can wake it.
	wait.Err, wait.Hint = nil, ""
	if q.cfg.RetryOn != nil {
		wait.Topics = append(wait.Topics, topicRetry)
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	retry = it.next(wait, q.cfg.Backoff)
	if q.isWideOutage(wait) {
		it.failures++
	}
	if saysNothingOfTheWork := wait.State == Raced || wait.KeepsBackoff; saysNothingOfTheWork {
		return wait, retry, err
	}
	if wait.Patience == 0 {
		q.endWork(it)
		return wait, retry, err
	}
	retry = q.follow(it, retry)
	if left := wait.Patience - time.Since(it.workingSince); left > 0 {
		return wait, min(retry, left), err
	}
	return wait, retry, &Requeue{State: Failed, Err: err}
}

func (q *Queue[K]) finish(key K, it *item, failed bool, wait Requeue, retry time.Duration) {
	q.mu.Lock()
	defer q.mu.Unlock()
	delete(q.active, key)
	q.due.done(it.class)
	q.noteBackend(it, failed, wait)
	again, woken := it.again, it.woken
	it.again, it.woken = false, false
	if !failed {
		q.endWork(it)
	}
	switch {
	case !failed && !again && !woken:
		delete(q.items, key)
	case !failed || woken:
		it.failures = 0
		q.schedule(key, it)
	case q.missed(it, wait):
		if !wait.KeepsBackoff {
			it.failures = 0
		}
		q.schedule(key, it)
	default:
		q.park(key, it, wait, retry)
	}
}

func (q *Queue[K]) park(key K, it *item, wait Requeue, retry time.Duration) {
	it.state, it.wait = parked, wait
	for _, topic := range wait.topics() {
		if q.topics[topic] == nil {
			q.topics[topic] = map[K]struct{}{}
		}
		q.topics[topic][key] = struct{}{}
	}
	for _, poll := range wait.Polls {
		q.polls.add(poll)
	}
	var timer *time.Timer
	timer = time.AfterFunc(retry, func() {
		q.mu.Lock()
		defer q.mu.Unlock()
		if it.timer == timer {
			q.schedule(key, it)
		}
	})
	it.timer = timer
}

func (q *Queue[K]) unpark(key K, it *item) {
	if it.timer == nil {
		return
	}
	it.timer.Stop()
	for _, topic := range it.wait.topics() {
		delete(q.topics[topic], key)
		if len(q.topics[topic]) == 0 {
			delete(q.topics, topic)
		}
	}
	it.timer, it.wait = nil, Requeue{}
}

func (q *Queue[K]) awaited(topic string) bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return len(q.topics[topic]) > 0
}
