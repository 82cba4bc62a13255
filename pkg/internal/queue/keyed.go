package queue

import (
	"context"
	"maps"
	"sync"
	"time"
)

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

// Deadlines remembers a time per name until it has passed. The zero value is ready.
type Deadlines struct {
	mu    sync.Mutex
	until map[string]time.Time
}

// Extend moves name's deadline to the given time, unless it is later already.
func (d *Deadlines) Extend(name string, until time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.until == nil {
		d.until = map[string]time.Time{}
	}
	now := time.Now()
	maps.DeleteFunc(d.until, func(_ string, t time.Time) bool { return t.Before(now) })
	if until.After(d.until[name]) {
		d.until[name] = until
	}
}

// Left is the time until name's deadline, or zero.
func (d *Deadlines) Left(name string) time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	return max(0, time.Until(d.until[name]))
}

// Map is a map that is safe for concurrent use. The zero value is empty.
type Map[K, V comparable] struct {
	mu     sync.Mutex
	values map[K]V
	peak   int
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
	m.values = Shrink(m.values, &m.peak)
}

// Snapshot returns a copy.
func (m *Map[K, V]) Snapshot() map[K]V {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.values)
}
