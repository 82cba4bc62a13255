package health

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
)

// metrics outlives the monitor's terms. Only a leader's are other than zero.
type metrics struct {
	leading atomic.Pointer[checker]
}

func newMetrics(registry prometheus.Registerer) *metrics {
	m := &metrics{}
	for _, status := range statuses() {
		options := prometheus.GaugeOpts{
			Name: "outrigger_unhealthy_volumes",
			Help: "Bound volumes that the driver reports as unhealthy, by their worst status: DataLoss, Inaccessible, Degraded, " +
				"or Abnormal if the driver tells no more. 0 on a standby.",
			ConstLabels: prometheus.Labels{"status": string(status)},
		}
		registry.MustRegister(prometheus.NewGaugeFunc(options, func() float64 { return float64(m.unhealthy(status)) }))
	}
	options := prometheus.GaugeOpts{Name: "outrigger_health_check_failing", Help: "1 if a call of the latest check of health failed."}
	registry.MustRegister(prometheus.NewGaugeFunc(options, func() float64 {
		if c := m.leading.Load(); c != nil && c.failing.Load() {
			return 1
		}
		return 0
	}))
	return m
}

func (m *metrics) unhealthy(status driver.HealthStatus) (count int) {
	c := m.leading.Load()
	if c == nil {
		return 0
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, v := range c.volumes {
		if v.status() == status {
			count++
		}
	}
	return count
}
