package provision

import (
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
)

// retainedVolumes measures the volumes that have lost their claims, and that nothing will delete.
type retainedVolumes struct {
	cluster *cluster.Cluster
	// leads keeps standbys at 0, so that a sum over pods counts each volume once.
	leads atomic.Bool
}

func newRetainedVolumes(c *cluster.Cluster, registry prometheus.Registerer) *retainedVolumes {
	r := &retainedVolumes{cluster: c}
	volumes := prometheus.GaugeOpts{
		Name: "outrigger_retained_volumes", Help: "Released PVs with the policy Retain, outside the trash. 0 on a standby.",
	}
	bytes := prometheus.GaugeOpts{Name: "outrigger_retained_bytes", Help: "Size of the retained volumes. 0 on a standby."}
	registry.MustRegister(
		prometheus.NewGaugeFunc(volumes, func() float64 { count, _ := r.measure(); return count }),
		prometheus.NewGaugeFunc(bytes, func() float64 { _, size := r.measure(); return size }))
	return r
}

func (r *retainedVolumes) measure() (count, bytes float64) {
	if !r.leads.Load() {
		return 0, 0
	}
	for _, pv := range r.cluster.Volumes.ByIndex(cluster.Retained) {
		count++
		bytes += pv.Spec.Capacity.Storage().AsApproximateFloat64()
	}
	return count, bytes
}
