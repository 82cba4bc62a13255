package queue

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// Metrics measures every queue of the process, under client-go's names where it has them.
type Metrics struct {
	adds, retries   *prometheus.CounterVec
	waited, worked  *prometheus.HistogramVec
	depth, failing  *prometheus.Desc
	oldest          *prometheus.Desc
	undone, longest *prometheus.Desc

	// running has the queues that run, by name.
	running syncx.Map[string, measured]
}

// measured is a Queue of any kind of key.
type measured interface{ stats() stats }

// NewMetrics registers the queues' metrics.
func NewMetrics(registry prometheus.Registerer) *Metrics {
	label := []string{"name"}
	counter := func(name, help string) *prometheus.CounterVec {
		return prometheus.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, label)
	}
	histogram := func(name, help string) *prometheus.HistogramVec {
		return prometheus.NewHistogramVec(prometheus.HistogramOpts{Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(10e-9, 10, 10)},
			label)
	}
	gauge := func(name, help string) *prometheus.Desc { return prometheus.NewDesc(name, help, label, nil) }
	m := &Metrics{
		adds:    counter("workqueue_adds_total", "Objects that became ready for a worker."),
		retries: counter("workqueue_retries_total", "Tries that must be repeated."),
		waited:  histogram("workqueue_queue_duration_seconds", "Time from an object being ready to a worker taking it."),
		worked:  histogram("workqueue_work_duration_seconds", "Time that one try takes."),
		depth:   gauge("workqueue_depth", "Objects that wait for a worker."),
		undone:  gauge("workqueue_unfinished_work_seconds", "Time since the running tries became due, summed."),
		longest: gauge("workqueue_longest_running_processor_seconds", "Time since the oldest running try became due."),
		failing: gauge("outrigger_queue_failing", "Objects whose last try failed."),
		oldest:  gauge("outrigger_queue_oldest_age_seconds", "Age of the oldest object that is queued, running or failing."),
	}
	registry.MustRegister(m.adds, m.retries, m.waited, m.worked, m)
	return m
}

// Describe implements prometheus.Collector.
func (m *Metrics) Describe(out chan<- *prometheus.Desc) {
	for _, desc := range []*prometheus.Desc{m.depth, m.failing, m.oldest, m.undone, m.longest} {
		out <- desc
	}
}

// Collect implements prometheus.Collector.
func (m *Metrics) Collect(out chan<- prometheus.Metric) {
	for name, q := range m.running.Snapshot() {
		s := q.stats()
		for desc, value := range map[*prometheus.Desc]float64{
			m.depth: float64(s.depth), m.failing: float64(s.failing),
			m.oldest: s.oldest.Seconds(), m.undone: s.undone.Seconds(), m.longest: s.longest.Seconds(),
		} {
			out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, value, name)
		}
	}
}

// instruments are one queue's.
type instruments struct {
	adds, retries  prometheus.Counter
	waited, worked prometheus.Observer
}

func (m *Metrics) instruments(name string) instruments {
	return instruments{
		m.adds.WithLabelValues(name),
		m.retries.WithLabelValues(name),
		m.waited.WithLabelValues(name),
		m.worked.WithLabelValues(name),
	}
}

type stats struct {
	depth, failing          int
	oldest, undone, longest time.Duration
}

func (q *Queue[K]) stats() stats {
	q.mu.Lock()
	defer q.mu.Unlock()
	s := stats{depth: q.due.ready}
	for _, it := range q.items {
		switch {
		case it.state == parked && it.wait.isIdleWait():
			continue // a volume may sit in the trash for a week without being late
		case it.state == parked:
			s.failing++
		case it.state == running:
			s.undone += time.Since(it.due)
			s.longest = max(s.longest, time.Since(it.due))
		}
		s.oldest = max(s.oldest, time.Since(it.added))
	}
	return s
}
