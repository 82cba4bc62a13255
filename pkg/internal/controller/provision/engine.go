package provision

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/cache"
	"k8s.io/client-go/util/workqueue"
	"k8s.io/klog/v2"
	library "sigs.k8s.io/sig-storage-lib-external-provisioner/v13/controller"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
)

// steps is what the library asks of Outrigger, in the order that it decides.
type steps interface {
	volumeName(claim *corev1.PersistentVolumeClaim) string
	provision(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (*corev1.PersistentVolume, error)
	savePV(ctx context.Context, pv *corev1.PersistentVolume) error
	deleteVolume(ctx context.Context, pv *corev1.PersistentVolume) error
	// deletePV removes a PV, finalizers and all.
	deletePV(ctx context.Context, pv *corev1.PersistentVolume) error
	// setFinalizer adds the provisioner's finalizer to a PV or removes it.
	setFinalizer(ctx context.Context, pv *corev1.PersistentVolume, present bool) (*corev1.PersistentVolume, error)
}

// engine adapts the provisioning library, which decides when a claim is
// provisioned, what its PV is stamped with, and when and in which order a PV is
// reclaimed. It is handed one object at a time and reports the outcome to the
// caller, because its own queues reset backoff on any update, serve namespaces
// first come, first served, and retry an unsaved PV in memory without a word.
type engine struct {
	cluster    *cluster.Cluster
	steps      steps
	controller *library.ProvisionController
	claims     *informer
	volumes    *informer
	jobs       queue.Map[string, *job]
}

// job is one object on its way through the library.
type job struct {
	ctx   context.Context
	claim *corev1.PersistentVolumeClaim
	pv    *corev1.PersistentVolume
	err   error
	// taken tells the end of this job from the end of a stray sync of its key.
	taken atomic.Bool
	done  chan struct{}
}

// Both of the library's queues report to one rate limiter, so their keys must differ.
const (
	claimKey  = "claim:"
	volumeKey = "volume:"
)

// newEngine returns an engine for one term: the library cannot be run twice.
func newEngine(ctx context.Context, c *cluster.Cluster, s steps, workers int) *engine {
	e := &engine{cluster: c, steps: s}
	e.claims, e.volumes = &informer{store: claimStore{engine: e}}, &informer{store: volumeStore{engine: e}}
	// The library's event recorder lives as long as this context. Ours does the reporting.
	silenced, cancel := context.WithCancel(klog.NewContext(ctx, logr.Discard()))
	cancel()
	options := []func(*library.ProvisionController) error{
		library.LeaderElection(false), library.Threadiness(workers), library.AddFinalizer(true),
		library.FailedProvisionThreshold(0), library.FailedDeleteThreshold(0),
		library.VolumeName(s.volumeName), library.RateLimiter(e),
		library.CreateProvisionedPVLimiter(workqueue.DefaultTypedItemBasedRateLimiter[string]()),
		library.ClaimsInformer(e.claims), library.VolumesInformer(e.volumes),
		library.ClassesInformer(&informer{store: classStore{engine: e}}),
	}
	if c.Scope.InTree != "" {
		options = append(options, library.AdditionalProvisionerNames([]string{c.Scope.InTree}))
	}
	e.controller = library.NewProvisionController(silenced, engineClient{c.Client, e}, c.Scope.Driver, e, options...)
	return e
}

// run returns when ctx has ended and the library's workers have too.
func (e *engine) run(ctx context.Context) {
	var workers sync.WaitGroup
	e.controller.ControllerWaitGroup(&workers)
	e.controller.Run(klog.NewContext(ctx, logr.Discard()))
	workers.Wait()
}

// syncClaim provisions a claim if the library finds that it is due.
func (e *engine) syncClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	key := claimKey + string(claim.UID)
	return e.sync(key, &job{ctx: ctx, claim: claim}, func() { e.claims.handler.OnAdd(&metav1.ObjectMeta{UID: types.UID(key)}, false) })
}

// syncVolume corrects a PV's finalizer, and reclaims it if the library finds that it is due.
func (e *engine) syncVolume(ctx context.Context, pv *corev1.PersistentVolume) error {
	key := volumeKey + pv.Name
	return e.sync(key, &job{ctx: ctx, pv: pv}, func() { e.volumes.handler.OnAdd(cache.ExplicitKey(key), false) })
}

func (e *engine) sync(key string, j *job, enqueue func()) error {
	j.done = make(chan struct{})
	e.jobs.Set(key, j)
	defer e.jobs.Delete(key)
	enqueue()
	select {
	case <-j.done:
	case <-j.ctx.Done():
		if j.taken.CompareAndSwap(false, true) {
			return j.ctx.Err()
		}
		<-j.done
	}
	return j.err
}

// take returns the job under key, once.
func (e *engine) take(key string) *job {
	if j := e.jobs.Get(key); j != nil && j.taken.CompareAndSwap(false, true) {
		e.jobs.Set("running:"+key, j)
		return j
	}
	return nil
}

func (e *engine) running(key string) *job { return e.jobs.Get("running:" + key) }

// step runs one step of a job, unless an earlier one failed, and reports whether it worked.
func (j *job) step(f func() error) bool {
	if j.err == nil {
		j.err = queue.Protect(j.ctx, f)
	}
	return j.err == nil
}

// Forget and When are the library's rate limiter: it calls one of them after each sync.
func (e *engine) Forget(key string) {
	if j := e.running(key); j != nil {
		e.jobs.Delete("running:" + key)
		close(j.done)
	}
}

func (e *engine) When(key string) time.Duration {
	if j := e.running(key); j != nil && j.err == nil {
		j.err = report.Quietf("the class changed while it was being read")
	}
	e.Forget(key)
	return 0 // the library's own retry finds no job, and ends
}

func (e *engine) NumRequeues(string) int { return 0 }

// errReported makes the library stop; the real error is in the job. It must not be wrapped.
func errReported() error { return &library.IgnoredError{Reason: "reported by Outrigger"} }

func (e *engine) SupportsBlock(context.Context) bool { return true }

func (e *engine) Provision(_ context.Context, options library.ProvisionOptions) (*corev1.PersistentVolume, library.ProvisioningState, error) {
	var pv *corev1.PersistentVolume
	j := e.running(claimKey + string(options.PVC.UID))
	if !j.step(func() (err error) { pv, err = e.steps.provision(j.ctx, j.claim, options.StorageClass); return err }) || pv == nil {
		// Never "in background": a volume in doubt belongs to the journal.
		return nil, library.ProvisioningFinished, errReported()
	}
	return pv, library.ProvisioningFinished, nil
}

func (e *engine) Delete(_ context.Context, pv *corev1.PersistentVolume) error {
	j := e.running(volumeKey + pv.Name)
	if !j.step(func() error { return e.steps.deleteVolume(j.ctx, pv) }) {
		return errReported()
	}
	return nil
}

// informer stands in for a shared informer, with just the methods that the library calls.
type informer struct {
	cache.SharedIndexInformer
	store   cache.Indexer
	handler cache.ResourceEventHandler
}

func (i *informer) AddEventHandlerWithResyncPeriod(handler cache.ResourceEventHandler, _ time.Duration) (cache.ResourceEventHandlerRegistration, error) {
	i.handler = handler
	return nil, nil
}
func (i *informer) AddIndexers(cache.Indexers) error { return nil }
func (i *informer) GetIndexer() cache.Indexer        { return i.store }
func (i *informer) GetStore() cache.Store            { return i.store }
func (i *informer) HasSynced() bool                  { return true }

type claimStore struct {
	cache.Indexer
	engine *engine
}

func (s claimStore) ByIndex(_, key string) ([]any, error) {
	if j := s.engine.take(key); j != nil {
		return []any{j.claim}, nil
	}
	return nil, nil
}

type volumeStore struct {
	cache.Indexer
	engine *engine
}

// GetByKey finds only jobs. The library also looks PVs up by name: before provisioning,
// which has been checked already, and after deleting, when deletePV has left it nothing to do.
func (s volumeStore) GetByKey(key string) (any, bool, error) {
	if j := s.engine.take(key); j != nil {
		return j.pv, true, nil
	}
	return nil, false, nil
}

type classStore struct {
	cache.Indexer
	engine *engine
}

func (s classStore) GetByKey(name string) (any, bool, error) {
	if class := s.engine.cluster.Classes.Get(name); class != nil {
		return class, true, nil
	}
	return nil, false, errors.New("no such class")
}
