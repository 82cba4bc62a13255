// Package mutable sends the values of a class's mutable keys to the driver whenever they change.
//
// A PV's annotation says which values the driver is known to have. A value is taken out of it before its call and put
// back after, so a crash repeats the call even if the label has gone back to what it was.
// Claims and namespaces are watched only while a class has such a key (view.go).
package mutable

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// permissionPoll is how often a missing right to namespaces is asked for again.
const permissionPoll = 2 * time.Second

// Modifier is what a Follower shares with the changes of attributes class.
type Modifier interface {
	// TakeTurn waits until no such change of a PV is being tried.
	TakeTurn(ctx context.Context, volume string) (end func(), err error)
	// Overridden returns the names of the parameters of the attributes classes that a PV has, or is being changed to.
	Overridden(ctx context.Context, pv *corev1.PersistentVolume) ([]string, error)
	// Send makes one call, within the limits on calls.
	Send(ctx context.Context, pv *corev1.PersistentVolume, parameters map[string]string) error
	// MayLandFor returns for how long a call of either kind that got no answer may still take effect.
	MayLandFor(pv *corev1.PersistentVolume) time.Duration
	// OnChange is the driver's.
	OnChange(f func()) (cancel func())
}

// Follower works for one term.
type Follower struct {
	Queue    *queue.Queue[string]
	env      *role.Env
	cluster  *cluster.Cluster
	reporter *report.Reporter
	modifier Modifier

	// view is nil while a new one is being loaded.
	view          atomic.Pointer[view]
	classesEdited chan struct{}
}

// NewFollower returns a Follower whose queue has not started.
func NewFollower(env *role.Env, reporter *report.Reporter, modifier Modifier) *Follower {
	f := &Follower{
		env: env, cluster: env.Cluster, reporter: reporter, modifier: modifier, classesEdited: make(chan struct{}, 1),
	}
	f.Queue = role.NewQueue(env, queue.Config[string]{
		Name: "outrigger-mutable", Reconcile: f.reconcile, OnError: f.report, RetryOn: modifier.OnChange,
		Group: func(name string) string { return cluster.NamespaceOf(f.cluster.Volumes.Get(name)) },
		Class: func(name string) string { return cluster.ClassNameOf(f.cluster.Volumes.Get(name)) },
	})
	return f
}

// Handlers turns changes into work.
func (f *Follower) Handlers() (cancels []func()) {
	return []func(){
		f.cluster.Classes.OnChange(func(_, _ *storagev1.StorageClass) {
			select {
			case f.classesEdited <- struct{}{}:
			default:
			}
		}),
		f.cluster.Volumes.OnChange(func(old, now *corev1.PersistentVolume) {
			if name := cmp.Or(now, old).Name; f.HasWork(now) || f.reporter.Reported(subject(name)) {
				f.Queue.Add(name)
			}
		}),
	}
}

// Wake is for a change of something that a PV's call depends on.
func (f *Follower) Wake(volume string) {
	if f.reporter.Reported(subject(volume)) || f.view.Load().hasKeys() && f.HasWork(f.cluster.Volumes.Get(volume)) {
		f.Queue.Wake(volume)
	}
}

// Watch keeps a view of what the classes' keys read, until ctx ends.
func (f *Follower) Watch(ctx context.Context) {
	for ctx.Err() == nil {
		f.serve(ctx, newView(ctx, f.cluster))
	}
}

// serve returns once the view is out of date.
func (f *Follower) serve(ctx context.Context, v *view) {
	defer f.view.Store(nil)
	var running sync.WaitGroup
	defer running.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()

	for _, each := range v.caches {
		running.Go(func() { each.Run(ctx) })
	}
	running.Go(func() {
		if cache.WaitLoaded(ctx, v.caches...) == nil {
			f.takeUp(v)
		}
	})
	f.awaitOutdated(ctx, v)
}

// takeUp makes a loaded view the one that counts. Its handlers end with its caches.
func (f *Follower) takeUp(v *view) {
	f.view.Store(v)
	v.claims.OnChange(func(old, now *corev1.PersistentVolumeClaim) {
		if old == nil || now == nil || !readsAlike(old.ObjectMeta, now.ObjectMeta) {
			f.Wake(cmp.Or(now, old).Spec.VolumeName)
		}
	})
	v.namespaces.OnChange(func(old, now *corev1.Namespace) {
		if old != nil && now != nil && !readsAlike(old.ObjectMeta, now.ObjectMeta) {
			for _, claim := range v.claims.ByIndex(now.Name) {
				f.Wake(claim.Spec.VolumeName)
			}
		}
	})
	for pv := range f.cluster.Volumes.All() {
		if f.HasWork(pv) || f.reporter.Reported(subject(pv.Name)) {
			f.Queue.Wake(pv.Name)
		}
	}
}

func (f *Follower) awaitOutdated(ctx context.Context, v *view) {
	for {
		var askAgain <-chan time.Time
		if v.forbidden != nil {
			askAgain = time.After(permissionPoll)
		}
		select {
		case <-ctx.Done():
			return
		case <-f.classesEdited:
			if !textsOf(f.cluster).equal(v.texts) {
				return
			}
		case <-askAgain:
			if mayListNamespaces(ctx, f.cluster) == nil {
				return
			}
		}
	}
}

// HasWork reports whether a PV, which may be nil, differs from what its class's keys ask for.
func (f *Follower) HasWork(pv *corev1.PersistentVolume) bool {
	v := f.view.Load()
	if v == nil || !f.follows(v, pv) {
		return false
	}
	applied, wanted := translate.AppliedOf(pv), v.wishFor(pv)
	return len(wanted.changed(applied)) > 0 || len(wanted.problems) > 0 || len(f.droppedFrom(pv, applied)) > 0
}

// follows reports whether a PV, which may be nil, is bound, and has or had mutable keys.
func (f *Follower) follows(v *view, pv *corev1.PersistentVolume) bool {
	if pv == nil || pv.Status.Phase != corev1.VolumeBound || pv.Spec.ClaimRef == nil {
		return false
	}
	hasOrHadKeys := v.keys[translate.ClassOfVolume(pv)] != nil || pv.Annotations[wellknown.AnnApplied] != ""
	return hasOrHadKeys && f.cluster.Scope.Handle(pv) != ""
}

// droppedFrom goes by the class as it is, not by the view: a class that is deleted, as one is to be replaced, has dropped nothing.
func (f *Follower) droppedFrom(pv *corev1.PersistentVolume, applied translate.Applied) []string {
	class := f.cluster.ClassOf(pv)
	if class == nil {
		return nil
	}
	return dropped(translate.MutableKeys(class), applied)
}

// classNamed returns all that a template reads of a PV's class.
func classNamed(pv *corev1.PersistentVolume) *storagev1.StorageClass {
	return &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: translate.ClassOfVolume(pv)}}
}

func subject(volume string) string { return "mutable/" + volume }

func (f *Follower) report(ctx context.Context, name string, err error, retry time.Duration) {
	pv := f.cluster.Volumes.Get(name)
	if pv == nil || pv.Spec.ClaimRef == nil {
		return
	}
	f.reporter.Report(ctx, report.Subject{
		Key: subject(name), Objects: []corev1.ObjectReference{claimRef(pv)}, Volume: name,
		Failed: wellknown.ReasonParametersFailed, Waiting: wellknown.ReasonParametersApplying,
	}, err, retry)
}

func claimRef(pv *corev1.PersistentVolume) corev1.ObjectReference {
	ref := pv.Spec.ClaimRef
	return report.ClaimOf(&corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: ref.Namespace, Name: ref.Name, UID: ref.UID}})
}
