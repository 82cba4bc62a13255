// Package capacity publishes one CSIStorageCapacity for each of the driver's
// classes in each topology segment, in the shape that upstream's provisioner
// gives them, so that each adopts the other's.
package capacity

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	utilcache "k8s.io/apimachinery/pkg/util/cache"
	"k8s.io/client-go/kubernetes"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// Config describes a Controller.
type Config struct {
	Options
	// Cluster needs Classes and Volumes, and with Topology Nodes and CSINodes,
	// except under --node-deployment.
	Cluster *cluster.Cluster
	// Writer has the rate limit for capacity objects. Reads do not use it.
	Writer kubernetes.Interface
	Term   *role.Term
	// Topology is false if volumes are reachable from everywhere: each class then has one object.
	Topology bool
	// Namespace holds the objects, and Pod, from which their owner is found.
	Namespace, Pod string
	Backoff        queue.Backoff
	Queues         *queue.Metrics
	Metrics        *Metrics
	Events         *report.Events
}

// target is what one object describes.
type target struct{ class, segment string }

func (t target) String() string { return t.class + " " + t.segment }

// A lane is a line of the queue. Lanes take turns, because at the default rate of
// one write a second a pass over a large cluster lasts for most of an hour.
type lane string

const (
	// laneNewest has one key, without a target, which serves new segments last in, first out.
	laneNewest lane = "newest"
	// laneChanged is for a change that concerns few segments.
	laneChanged lane = "changed"
	// lanePass is for everything that goes over many.
	lanePass lane = "pass"

	fewSegments = 16
)

// job is a key of the queue, which therefore holds each target at most once per lane.
type job struct {
	target
	lane lane
}

// Controller publishes capacity for one term.
type Controller struct {
	cfg      Config
	labels   labels.Set
	objects  *cache.Cache[storagev1.CSIStorageCapacity, *storagev1.CSIStorageCapacity]
	segments *segments
	queue    *queue.Queue[job]
	reporter *report.Reporter
	// owner is set before the queue runs.
	owner *metav1.OwnerReference

	arrivals arrivals
	locks    syncx.Locks
	failing  syncx.Map[target, bool]
	// warned holds the classes that have just had a Warning.
	warned *utilcache.Expiring
}

// New returns a Controller that can be run once.
func New(cfg Config) *Controller {
	c := &Controller{cfg: cfg, labels: objectLabels(cfg.Cluster.Scope), segments: newSegments(), warned: utilcache.NewExpiring()}
	c.objects = cache.New(cache.Source[storagev1.CSIStorageCapacity]{
		Client: cfg.Cluster.Client.StorageV1().RESTClient(), Resource: "csistoragecapacities",
		Namespace: cfg.Namespace, Labels: c.labels.String(),
		Transform: func(o *storagev1.CSIStorageCapacity) bool { return o.DeletionTimestamp == nil },
		Index:     func(o *storagev1.CSIStorageCapacity) []string { return []string{targetOf(o).String()} },
	})
	c.queue = queue.New(queue.Config[job]{
		Name: "csistoragecapacity", Workers: cfg.workers, Backoff: cfg.Backoff, Metrics: cfg.Queues,
		Reconcile: c.reconcile, Group: func(j job) string { return string(j.lane) }, RetryOn: cfg.Term.Driver.OnChange,
		OnError: func(ctx context.Context, j job, err error, retry time.Duration) { c.warn(ctx, j.class, err, retry) },
	})
	c.reporter = report.New(report.Config{Events: cfg.Events, Cluster: cfg.Cluster}, nil)
	return c
}

// Run publishes until the term ends.
func (c *Controller) Run() {
	term := c.cfg.Term
	if !c.findOwner(term.AcceptCtx) {
		return
	}
	term.Run(role.Plan{
		TermCaches: []cache.Runner{c.objects},
		Handlers:   c.handlers,
		EnqueueAll: c.firstPass,
		Queues:     []role.Queue{c.queue},
		Loops:      []func(context.Context){func(ctx context.Context) { syncx.Every(ctx, c.cfg.poll, c.poll) }},
	})
}

func (c *Controller) handlers() (cancels []func()) {
	return []func(){
		c.trackSegments(),
		c.cfg.Cluster.Classes.OnChange(c.classChanged),
		c.cfg.Cluster.Volumes.OnChange(c.volumeChanged),
		c.objects.OnChange(c.objectChanged),
		c.cfg.Metrics.watch(c),
	}
}

// Refresh asks the driver again about a class, in every segment.
func (c *Controller) Refresh(class string) {
	if c.publishes(c.cfg.Cluster.Classes.Get(class)) {
		schedule([]string{class}, c.segments.ids(), c.queue.Add)
	}
}

func (c *Controller) publishes(class *storagev1.StorageClass) bool {
	if class == nil || class.Provisioner != c.cfg.Cluster.Scope.Driver {
		return false
	}
	return translate.BindsLate(class) || c.cfg.immediate
}

func (c *Controller) classes() []string {
	var names []string
	for class := range c.cfg.Cluster.Classes.All() {
		if c.publishes(class) {
			names = append(names, class.Name)
		}
	}
	return names
}

func (c *Controller) wanted(t target) bool {
	_, known := c.segments.get(t.segment)
	return known && c.publishes(c.cfg.Cluster.Classes.Get(t.class))
}

// schedule passes each class in each segment to add, in the lane that suits their number.
func schedule(classes, segments []string, add func(job)) {
	lane := laneChanged
	if len(segments) > fewSegments {
		lane = lanePass
	}
	for _, segment := range segments {
		for _, class := range classes {
			add(job{target{class, segment}, lane})
		}
	}
}

// firstPass starts with the missing objects, since no pod is scheduled without
// one, while an adopted one may only need a new owner.
func (c *Controller) firstPass() {
	var adopted []job
	schedule(c.classes(), c.segments.ids(), func(j job) {
		if len(c.objects.ByIndex(j.String())) > 0 {
			adopted = append(adopted, j)
		} else {
			c.queue.Add(j)
		}
	})
	for object := range c.objects.All() {
		if t := targetOf(object); !c.wanted(t) {
			c.queue.Add(job{t, lanePass})
		}
	}
	for _, j := range adopted {
		c.queue.Add(j)
	}
}

func (c *Controller) poll() {
	schedule(c.classes(), c.segments.ids(), func(j job) {
		// A failing target is backing off in some lane already.
		if !c.failing.Get(j.target) {
			c.queue.Add(job{j.target, lanePass})
		}
	})
}

// classChanged ignores updates: nothing that matters here can be edited.
func (c *Controller) classChanged(old, now *storagev1.StorageClass) {
	isUpdate := old != nil && now != nil
	if class := cmp.Or(now, old); !isUpdate && c.publishes(class) {
		schedule([]string{class.Name}, c.segments.ids(), c.queue.Wake)
	}
}

// volumeChanged follows creates and deletes. Classes often share a pool, so all
// of them are refreshed where the volume is; if that is unknown, its class is, everywhere.
func (c *Controller) volumeChanged(old, now *corev1.PersistentVolume) {
	if old != nil && now != nil {
		return
	}
	pv := cmp.Or(now, old)
	if segments := c.segments.reaching(pv.Spec.NodeAffinity); len(segments) > 0 {
		schedule(c.classes(), segments, c.queue.Add)
	} else {
		c.Refresh(storagehelpers.GetPersistentVolumeClass(pv))
	}
}

// objectChanged reacts to a wrong number of objects only, so our own writes cost no call.
func (c *Controller) objectChanged(old, now *storagev1.CSIStorageCapacity) {
	t := targetOf(cmp.Or(now, old))
	if count, wanted := len(c.objects.ByIndex(t.String())), c.wanted(t); wanted && count != 1 || !wanted && count > 0 {
		c.queue.Add(job{t, laneChanged})
	}
}

// Metrics is upstream's three gauges. They are zero while no Controller runs.
type Metrics struct {
	goal, current, obsolete *prometheus.Desc
	running                 atomic.Pointer[Controller]
}

// NewMetrics registers the gauges, once per process.
func NewMetrics(registry prometheus.Registerer) *Metrics {
	m := &Metrics{
		goal:     prometheus.NewDesc("csistoragecapacities_desired_goal", "CSIStorageCapacity objects that should exist.", nil, nil),
		current:  prometheus.NewDesc("csistoragecapacities_desired_current", "CSIStorageCapacity objects that should exist and do.", nil, nil),
		obsolete: prometheus.NewDesc("csistoragecapacities_obsolete", "CSIStorageCapacity objects that are yet to be deleted.", nil, nil),
	}
	registry.MustRegister(m)
	return m
}

// Describe implements prometheus.Collector.
func (m *Metrics) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(m, out) }

// Collect implements prometheus.Collector.
func (m *Metrics) Collect(out chan<- prometheus.Metric) {
	var goal, current, obsolete int
	if c := m.running.Load(); c != nil {
		goal, current, obsolete = c.count()
	}
	for desc, value := range map[*prometheus.Desc]int{m.goal: goal, m.current: current, m.obsolete: obsolete} {
		out <- prometheus.MustNewConstMetric(desc, prometheus.GaugeValue, float64(value))
	}
}

func (m *Metrics) watch(c *Controller) (stop func()) {
	m.running.Store(c)
	return func() { m.running.CompareAndSwap(c, nil) }
}

func (c *Controller) count() (goal, current, obsolete int) {
	missing := map[target]bool{}
	schedule(c.classes(), c.segments.ids(), func(j job) { missing[j.target] = true })
	goal = len(missing)
	for object := range c.objects.All() {
		if t := targetOf(object); missing[t] {
			delete(missing, t)
		} else {
			obsolete++
		}
	}
	return goal, goal - len(missing), obsolete
}
