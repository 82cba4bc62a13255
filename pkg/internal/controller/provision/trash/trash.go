// Package trash adds up the volumes that are in their delete-after period. No quota counts them, so a class can limit them.
package trash

import (
	"cmp"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Metrics outlives the provisioner's terms.
type Metrics struct {
	volumes, bytes prometheus.Gauge
	refusals       prometheus.Counter
}

// NewMetrics registers them.
func NewMetrics(registry prometheus.Registerer) *Metrics {
	m := &Metrics{
		volumes: prometheus.NewGauge(prometheus.GaugeOpts{Name: "outrigger_trash_volumes", Help: "Volumes in the trash. 0 on a standby."}),
		bytes:   prometheus.NewGauge(prometheus.GaugeOpts{Name: "outrigger_trash_bytes", Help: "Size of the trash's volumes. 0 on a standby."}),
		refusals: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "outrigger_trash_limit_refusals_total", Help: "Tries of claims whose namespace was past its class's trash-limit.",
		}),
	}
	registry.MustRegister(m.volumes, m.bytes, m.refusals)
	return m
}

// Tally works for one term.
type Tally struct {
	cluster *cluster.Cluster
	metrics *Metrics
	// signal wakes the claims that await a topic.
	signal func(topic string)

	mu          sync.Mutex
	byVolume    map[string]entry
	byNamespace map[string]resource.Quantity
}

type entry struct {
	namespace string
	size      resource.Quantity
	// isKept says that Outrigger retained it at the end of its period.
	isKept bool
}

// counts reports whether a PV, which may be nil, counts toward a limit.
func counts(pv *corev1.PersistentVolume) bool {
	return pv != nil && (cluster.IsTrashed(pv) || mark.IsKeptFromTrash(pv))
}

// NewTally returns an empty Tally. Watch fills it.
func NewTally(c *cluster.Cluster, metrics *Metrics, signal func(topic string)) *Tally {
	return &Tally{cluster: c, metrics: metrics, signal: signal, byVolume: map[string]entry{}, byNamespace: map[string]resource.Quantity{}}
}

// Watch counts the PVs, and follows them until cancel is called.
func (t *Tally) Watch() (cancel func()) {
	stop := t.cluster.Volumes.OnChange(func(old, now *corev1.PersistentVolume) {
		if counts(old) || counts(now) {
			t.recount(cmp.Or(now, old).Name)
		}
	})
	for _, pv := range t.cluster.Volumes.ByIndex(cluster.InTrash) {
		t.recount(pv.Name)
	}
	return func() {
		stop()
		t.metrics.volumes.Set(0)
		t.metrics.bytes.Set(0)
	}
}

// recount reads the cache under the lock, so that the first count cannot overwrite a later change.
func (t *Tally) recount(name string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	before, wasCounted := t.byVolume[name]
	if wasCounted {
		delete(t.byVolume, name)
		t.add(before, -1)
	}
	if pv := t.cluster.Volumes.Get(name); counts(pv) {
		t.byVolume[name] = entry{cluster.NamespaceOf(pv), *pv.Spec.Capacity.Storage(), !cluster.IsTrashed(pv)}
		t.add(t.byVolume[name], 1)
	} else if wasCounted {
		t.signal(topic(before.namespace))
	}
}

// add takes a sign of 1 or -1.
func (t *Tally) add(e entry, sign int64) {
	size, sum := e.size.DeepCopy(), t.byNamespace[e.namespace]
	size.Mul(sign)
	sum.Add(size)
	t.byNamespace[e.namespace] = sum
	if sum.IsZero() {
		delete(t.byNamespace, e.namespace)
	}
	if !e.isKept {
		t.metrics.volumes.Add(float64(sign))
		t.metrics.bytes.Add(size.AsApproximateFloat64())
	}
}

// keptIn names the first few of a namespace's volumes that will not expire, or returns "".
func (t *Tally) keptIn(namespace string) string {
	const few = 5
	t.mu.Lock()
	defer t.mu.Unlock()
	var names []string
	for name, e := range t.byVolume {
		if e.isKept && e.namespace == namespace {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return report.List(names, few)
}

func topic(namespace string) string { return "trash/" + namespace }

// Admit returns why a namespace gets no new volume of a class for now, or nil.
// All of its trash counts, whatever the class. Nothing is deleted early to make room.
func (t *Tally) Admit(namespace string, class *storagev1.StorageClass) error {
	limit := translate.TrashLimit(class)
	t.mu.Lock()
	used := t.byNamespace[namespace].DeepCopy()
	t.mu.Unlock()
	if limit == nil || used.Cmp(*limit) <= 0 {
		return nil
	}
	t.metrics.refusals.Inc()
	hint := "The claim gets its volume as soon as enough of them have expired or been purged. " +
		"An administrator can see them with `kubectl outrigger trash list -n " + namespace + "`"
	if kept := t.keptIn(namespace); kept != "" {
		hint += ". These PVs count too, and do not expire, because they were retained for shared storage: " + kept +
			". Removing such a PV object leaves its data alone"
	}
	return queue.Retryf("namespace %s has %s of deleted volumes in the trash, and StorageClass %s allows %s with %s",
		namespace, &used, class.Name, limit, wellknown.ClassTrashLimit).
		WithHint(hint).
		WakeOn(topic(namespace))
}
