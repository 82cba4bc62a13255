package attach

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
)

// Metrics outlives the attacher's terms.
type Metrics struct {
	journal atomic.Pointer[journal.Journal]
}

// NewMetrics registers the attacher's metrics. Durable says whether it has a journal.
func NewMetrics(registry prometheus.Registerer, durable bool) *Metrics {
	m := &Metrics{}
	opts := prometheus.GaugeOpts{Name: "outrigger_attacher_journal_usable", Help: "0 while the attacher has no journal, or cannot read or write it."}
	registry.MustRegister(prometheus.NewGaugeFunc(opts, func() float64 {
		if j := m.journal.Load(); !durable || j != nil && j.Stats().Err != nil {
			return 0
		}
		return 1
	}))
	return m
}
