// Package library adapts sig-storage-lib-external-provisioner. Adapter.SyncClaim explains the detour through it.
package library

import (
	"context"
	"sync"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"
	"sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller/metrics"
)

// Provisioner is what the library asks for a claim, in this order.
type Provisioner interface {
	// Provision returns the claim's PV, or nil if it is to have none.
	Provision(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (*corev1.PersistentVolume, error)
	SavePV(ctx context.Context, pv *corev1.PersistentVolume) error
}

// Reclaimer is what the library asks for a PV, in this order.
type Reclaimer interface {
	// SetFinalizer adds the provisioner's finalizer to a PV or removes it.
	SetFinalizer(ctx context.Context, pv *corev1.PersistentVolume, present bool) (*corev1.PersistentVolume, error)
	DeleteVolume(ctx context.Context, pv *corev1.PersistentVolume) error
	// DeletePV removes a PV, finalizers and all.
	DeletePV(ctx context.Context, pv *corev1.PersistentVolume) error
}

// Config describes an Adapter.
type Config struct {
	Driver string
	// InTree is the in-tree plugin that the driver replaces, if any.
	InTree  string
	Workers int
}

// Adapter runs the library.
type Adapter struct {
	controller *controller.ProvisionController
	claims     *informer
	volumes    *informer
	jobs       *jobs
}

// New returns an Adapter. The library's constructor writes to client-go's global scheme without
// a lock, so a process calls New once, before it decodes anything from the API server.
func New(cfg Config) *Adapter {
	jobs := &jobs{byKey: map[string]*job{}}
	a := &Adapter{
		jobs:    jobs,
		claims:  &informer{store: jobStore{jobs: jobs}},
		volumes: &informer{store: jobStore{jobs: jobs}},
	}
	options := []func(*controller.ProvisionController) error{
		controller.LeaderElection(false),
		controller.Threadiness(cfg.Workers),
		controller.AddFinalizer(true),
		controller.FailedProvisionThreshold(0),
		controller.FailedDeleteThreshold(0),
		controller.RateLimiter(rateLimiter{jobs}),
		controller.CreateProvisionedPVLimiter(workqueue.DefaultTypedItemBasedRateLimiter[string]()),
		controller.ClaimsInformer(a.claims),
		controller.VolumesInformer(a.volumes),
		controller.ClassesInformer(&informer{store: classStore{jobs: jobs}}),
	}
	if cfg.InTree != "" {
		options = append(options, controller.AdditionalProvisionerNames([]string{cfg.InTree}))
	}
	// The library's event recorder lives as long as this context. Outrigger does the reporting.
	silenced, cancel := context.WithCancel(klog.NewContext(context.Background(), logr.Discard()))
	cancel()
	a.controller = controller.NewProvisionController(silenced, client{jobs: jobs}, cfg.Driver, provisioner{jobs}, options...)
	return a
}

// Run returns when ctx has ended and the library's workers have too. It can be called once.
func (a *Adapter) Run(ctx context.Context) {
	var workers sync.WaitGroup
	a.controller.ControllerWaitGroup(&workers)
	a.controller.Run(klog.NewContext(ctx, logr.Discard()))
	workers.Wait()
}

// SyncClaim provisions a claim if the library finds that it is due. For a caller, it is p.Provision and then p.SavePV,
// and returns the first error.
//
// The way there is a detour. The library decides, as it does for upstream, when a claim is provisioned, what its PV is
// stamped with, and when and in which order a PV is reclaimed. But its queues reset their backoff on any update, serve
// namespaces first come, first served, and retry an unsaved PV in memory without a word. So it gets one object at a time:
//
//  1. The object becomes a job (jobs.go), and the caller waits.
//  2. A worker of the library finds it in what it takes for an informer's store.
//  3. The library's calls to its provisioner and to its API client run the job's steps. It sends no request of its own.
//  4. Its call to its rate limiter ends the job. Any retry is up to the caller's queue.
func (a *Adapter) SyncClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, p Provisioner) error {
	key := claimKey(claim.UID)
	enqueue := func() { a.claims.handler.OnAdd(&metav1.ObjectMeta{UID: types.UID(key)}, false) }
	return a.jobs.run(key, &job{ctx: ctx, claim: claim, class: class, provisioner: p}, enqueue)
}

// SyncVolume corrects a PV's finalizer, and reclaims it if the library finds that it is due. It takes SyncClaim's detour.
func (a *Adapter) SyncVolume(ctx context.Context, pv *corev1.PersistentVolume, r Reclaimer) error {
	key := volumeKey(pv.Name)
	enqueue := func() { a.volumes.handler.OnAdd(cache.ExplicitKey(key), false) }
	return a.jobs.run(key, &job{ctx: ctx, pv: pv, reclaimer: r}, enqueue)
}

// provisioner is the library's view of Outrigger.
type provisioner struct{ jobs *jobs }

// errReported makes the library stop; the real error is in the job. It must not be wrapped.
func errReported() error { return &controller.IgnoredError{Reason: "reported by Outrigger"} }

func (provisioner) SupportsBlock(context.Context) bool { return true }

// Provision never answers "in background": a volume in doubt belongs to the journal.
func (p provisioner) Provision(
	_ context.Context, options controller.ProvisionOptions,
) (*corev1.PersistentVolume, controller.ProvisioningState, error) {
	j := p.jobs.running(claimKey(options.PVC.UID))
	j.step(func() (err error) {
		j.pv, err = j.provisioner.Provision(j.ctx, j.claim, options.StorageClass)
		return err
	})
	if j.err != nil || j.pv == nil {
		return nil, controller.ProvisioningFinished, errReported()
	}
	return j.pv, controller.ProvisioningFinished, nil
}

func (p provisioner) Delete(_ context.Context, pv *corev1.PersistentVolume) error {
	j := p.jobs.running(volumeKey(pv.Name))
	j.step(func() error { return j.reclaimer.DeleteVolume(j.ctx, pv) })
	if j.err != nil {
		return errReported()
	}
	return nil
}

// Metrics has the library's names. Outrigger does the counting, because the library would count each wait as a failure.
type Metrics struct{ metrics metrics.Metrics }

// NewMetrics registers them. `make generate` copies this list to docs/metrics.md.
//
//   - controller_persistentvolumeclaim_provision_total (`class`, `source`): Claims that got their volume.
//   - controller_persistentvolumeclaim_provision_failed_total (`class`, `source`): Failed tries to provision.
//   - controller_persistentvolumeclaim_provision_duration_seconds (`class`, `source`): How long provisioning took.
//   - controller_persistentvolume_delete_total (`class`): Deleted volumes.
//   - controller_persistentvolume_delete_failed_total (`class`): Failed tries to delete.
//   - controller_persistentvolume_delete_duration_seconds (`class`): How long deleting took.
func NewMetrics(registry prometheus.Registerer) *Metrics {
	m := metrics.New("controller")
	registry.MustRegister(m.PersistentVolumeClaimProvisionTotal, m.PersistentVolumeClaimProvisionFailedTotal,
		m.PersistentVolumeClaimProvisionDurationSeconds, m.PersistentVolumeDeleteTotal, m.PersistentVolumeDeleteFailedTotal,
		m.PersistentVolumeDeleteDurationSeconds)
	return &Metrics{m}
}

// Provisioned counts a claim that got its volume. The source is the kind of its data source, or "".
func (m *Metrics) Provisioned(class, source string, took time.Duration) {
	m.metrics.PersistentVolumeClaimProvisionTotal.WithLabelValues(class, source).Inc()
	m.metrics.PersistentVolumeClaimProvisionDurationSeconds.WithLabelValues(class, source).Observe(took.Seconds())
}

// ProvisionFailed counts a failed try.
func (m *Metrics) ProvisionFailed(class, source string) {
	m.metrics.PersistentVolumeClaimProvisionFailedTotal.WithLabelValues(class, source).Inc()
}

// Deleted counts a deleted volume.
func (m *Metrics) Deleted(class string, took time.Duration) {
	m.metrics.PersistentVolumeDeleteTotal.WithLabelValues(class).Inc()
	m.metrics.PersistentVolumeDeleteDurationSeconds.WithLabelValues(class).Observe(took.Seconds())
}

// DeleteFailed counts a failed try.
func (m *Metrics) DeleteFailed(class string) {
	m.metrics.PersistentVolumeDeleteFailedTotal.WithLabelValues(class).Inc()
}
