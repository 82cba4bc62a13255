// Package syncx has the building blocks for concurrent code that the standard library lacks.
package syncx

import (
	"context"
	"fmt"
	"maps"
	"runtime/debug"
	"sync"
	"time"

	"k8s.io/klog/v2"
)

// Protect turns a panic in f into an error, so that one bad object cannot end the process.
func Protect(ctx context.Context, f func() error) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("internal error: %v", r)
			klog.FromContext(ctx).Error(err, "Recovered from a panic", "stack", string(debug.Stack()))
		}
	}()
	return f()
}

// Try calls f, and only logs a panic in it.
func Try(ctx context.Context, f func()) {
	_ = Protect(ctx, func() error {
		f()
		return nil
	})
}

// Every calls f once per period until ctx ends. A period of zero never calls it.
func Every(ctx context.Context, period time.Duration, f func()) {
	for period > 0 && Sleep(ctx, period) {
		f()
	}
}

// Sleep waits for d and reports whether ctx outlasted it.
func Sleep(ctx context.Context, d time.Duration) bool {
	// Under synctest and the race detector, Go 1.26 can crash on a timer that has already expired.
	if d <= 0 {
		return ctx.Err() == nil
	}
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return ctx.Err() == nil
	}
}

// Map is a map that is safe for concurrent use. The zero value is empty.
type Map[K, V comparable] struct {
	mu     sync.Mutex
	values map[K]V
}

// Get returns key's value, or the zero value.
func (m *Map[K, V]) Get(key K) V {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.values[key]
}

// Set stores a value.
func (m *Map[K, V]) Set(key K, value V) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.values == nil {
		m.values = map[K]V{}
	}
	m.values[key] = value
}

// Delete removes key.
func (m *Map[K, V]) Delete(key K) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.values, key)
}

// Snapshot returns a copy.
func (m *Map[K, V]) Snapshot() map[K]V {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.values)
}

// Update changes key's value, which may be the zero value, in one step. A result that is the zero value is not kept.
func (m *Map[K, V]) Update(key K, change func(*V)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	value := m.values[key]
	change(&value)
	var zero V
	if value == zero {
		delete(m.values, key)
		return
	}
	if m.values == nil {
		m.values = map[K]V{}
	}
	m.values[key] = value
}

// Each calls visit for every value, under the map's lock.
func (m *Map[K, V]) Each(visit func(V)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, value := range m.values {
		visit(value)
	}
}

// Locks is a mutex per name, for work that two queues share. The zero value is ready.
type Locks struct {
	mu   sync.Mutex
	held map[string]chan struct{}
}

// Lock waits for name and returns the function that frees it.
func (l *Locks) Lock(ctx context.Context, name string) (unlock func(), err error) {
	for {
		l.mu.Lock()
		freed, busy := l.held[name]
		if !busy {
			break
		}
		l.mu.Unlock()
		select {
		case <-freed:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	defer l.mu.Unlock()
	if l.held == nil {
		l.held = map[string]chan struct{}{}
	}
	freed := make(chan struct{})
	l.held[name] = freed
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.held, name)
		close(freed)
	}, nil
}

// Batch lets many callers share one run of an expensive check: at once when idle, and no more
// often than once per gap under load. A run has the context of the Batch's owner, who calls
// Serve, so a caller that gives up spoils it for no other.
type Batch struct {
	gap    time.Duration
	run    func(ctx context.Context) error
	wanted chan struct{}

	mu            sync.Mutex
	running, next *batchRun
	// passed is the start of the latest run that succeeded.
	passed time.Time
}

type batchRun struct {
	done    chan struct{}
	started time.Time
	err     error
}

// NewBatch returns a Batch whose callers wait until Serve is called.
func NewBatch(gap time.Duration, run func(ctx context.Context) error) *Batch {
	return &Batch{gap: gap, run: run, wanted: make(chan struct{}, 1)}
}

// Serve does the runs until ctx ends.
func (b *Batch) Serve(ctx context.Context) {
	var last time.Time
	for {
		select {
		case <-b.wanted:
		case <-ctx.Done():
			return
		}
		if !Sleep(ctx, b.gap-time.Since(last)) {
			return
		}
		r := b.begin()
		last = r.started
		r.err = Protect(ctx, func() error { return b.run(ctx) })
		b.end(r)
	}
}

func (b *Batch) begin() *batchRun {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.running, b.next = b.next, nil
	b.running.started = time.Now()
	return b.running
}

func (b *Batch) end(r *batchRun) {
	if r.err == nil {
		b.Passed(r.started)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.running = nil
	close(r.done)
}

// Since returns the result of a run that started at or after t.
func (b *Batch) Since(ctx context.Context, t time.Time) error {
	r := b.runSince(t)
	if r == nil {
		return nil
	}
	select {
	case <-r.done:
		return r.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// runSince returns the run to wait for, or nil if one that is recent enough has passed.
func (b *Batch) runSince(t time.Time) *batchRun {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case !b.passed.Before(t):
		return nil
	case b.running != nil && !b.running.started.Before(t):
		return b.running
	case b.next == nil:
		b.next = &batchRun{done: make(chan struct{})}
		b.wanted <- struct{}{}
	}
	return b.next
}

// Passed notes that something which began at t was as good as a successful run.
func (b *Batch) Passed(t time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if t.After(b.passed) {
		b.passed = t
	}
}
