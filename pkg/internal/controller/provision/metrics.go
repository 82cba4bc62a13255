package provision

import (
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/datasource"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/library"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/trash"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// metrics outlives the provisioner's terms.
type metrics struct {
	library                      *library.Metrics
	trash                        *trash.Metrics
	recovered, retained, givenUp prometheus.Counter
	rivals                       prometheus.Counter
	journal                      atomic.Pointer[journal.Journal]
}

// newMetrics registers the provisioner's metrics. Durable says whether the journal is stored.
func newMetrics(registry prometheus.Registerer, durable bool) *metrics {
	counter := func(name, help string) prometheus.Counter {
		return promauto.With(registry).NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	m := &metrics{library: library.NewMetrics(registry), trash: trash.NewMetrics(registry)}
	m.recovered = counter("outrigger_volumes_recovered_total",
		"Volumes that got their PV from the journal, after a crash or after their claim had gone.")
	m.retained = counter("outrigger_volumes_retained_total",
		"Volumes that were given the policy Retain because nothing proved them safe to delete.")
	m.givenUp = counter("outrigger_volumes_given_up_total", "Volumes that may exist without a PV and are no longer looked for.")
	m.rivals = counter("outrigger_rival_volumes_total", "Volumes that another process provisioned or deleted while this one led.")

	gauge := func(name, help string, value func() float64) {
		promauto.With(registry).NewGaugeFunc(prometheus.GaugeOpts{Name: name, Help: help}, value)
	}
	gauge("outrigger_journal_enabled", "0 if the journal is off, or RBAC allows neither its ConfigMap nor its Lease.",
		func() float64 { return oneIf(durable) })
	gauge("outrigger_journal_usable", "0 while the journal cannot be read or written. 1 on a standby.",
		func() float64 { return oneIf(m.stats().Err == nil) })
	gauge("outrigger_journal_open_records", "Volumes that may exist without a PV.", func() float64 { return float64(m.stats().Open) })
	gauge("outrigger_journal_size_bytes", "Compressed size of the journal.", func() float64 { return float64(m.stats().Bytes) })
	gauge("outrigger_journal_limit_bytes", "Size at which the journal is full: 900 KiB in a ConfigMap, 160 KiB in a Lease. 0 on a standby.",
		func() float64 { return float64(m.stats().Limit) })
	gauge("outrigger_journal_oldest_record_age_seconds", "Age of the oldest request whose volume may exist without a PV.", m.oldestRecordAge)
	return m
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}

func (m *metrics) stats() journal.Stats {
	if j := m.journal.Load(); j != nil {
		return j.Stats()
	}
	return journal.Stats{}
}

func (m *metrics) oldestRecordAge() float64 {
	if stats := m.stats(); stats.Open > 0 {
		return time.Since(stats.Oldest).Seconds()
	}
	return 0
}

func (m *metrics) watch(j *journal.Journal) (stop func()) {
	m.journal.Store(j)
	return func() { m.journal.Store(nil) }
}

func (m *metrics) provisioned(claim *corev1.PersistentVolumeClaim, took time.Duration) {
	m.library.Provisioned(translate.ClassOf(claim), sourceKind(claim), took)
}

func (m *metrics) provisionFailed(claim *corev1.PersistentVolumeClaim) {
	m.library.ProvisionFailed(translate.ClassOf(claim), sourceKind(claim))
}

func sourceKind(claim *corev1.PersistentVolumeClaim) string {
	if source := datasource.Of(claim); source != nil {
		return source.Kind
	}
	return ""
}
