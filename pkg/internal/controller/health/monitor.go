// Package health is the health monitor. It asks the driver how the bound volumes are (check.go), and shows the answer on their
// claims and PVs (show.go). It remembers only the volumes that are unhealthy or were, and a new leader learns those from
// what the last one has shown.
package health

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/tools/pager"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const (
	// rewordAfter is the least time between two texts of the same problems.
	rewordAfter = 5 * time.Minute
	// The events a second, and at once. A backend that fails as a whole leaves the other roles most of their budget.
	eventRate, eventBurst = 25, 100
)

// monitor works for one term.
type monitor struct {
	env *role.Env
	// claims is nil without its permissions.
	claims *claimStatus
	fence  func() error
	work   *queue.Queue[string]
	budget flowcontrol.RateLimiter

	mu sync.Mutex
	// volumes goes by the PV's name.
	volumes map[string]*volume
}

// volume is one that is unhealthy, or was.
type volume struct {
	claim corev1.ObjectReference
	// isKnown says that the driver has spoken of it in this term, and worded when its problems were last replaced.
	isKnown  bool
	problems problems
	worded   time.Time
	// told is the claim's latest event, or zero.
	told told
}

// told is an event that has been written, or is to be.
type told struct {
	report.Standing
	isStored bool
}

func (t told) isWarning() bool { return t.Reason == wellknown.ReasonVolumeAbnormal }

// status is the volume's worst, or "". Until the driver speaks, the last Warning holds.
func (v *volume) status() driver.HealthStatus {
	switch {
	case len(v.problems) > 0:
		return v.problems[0].Status
	case !v.isKnown && v.told.isWarning():
		return worstIn(v.told.Fact.Value)
	default:
		return ""
	}
}

func newMonitor(env *role.Env, claims *claimStatus, fence func() error) *monitor {
	m := &monitor{
		env: env, claims: claims, fence: fence, volumes: map[string]*volume{},
		budget: flowcontrol.NewTokenBucketRateLimiter(eventRate, eventBurst),
	}
	m.work = role.NewQueue(env, queue.Config[string]{Name: "health", Reconcile: m.show, OnError: logFailure})
	return m
}

func logFailure(ctx context.Context, name string, err error, retry time.Duration) {
	if !apierrors.IsConflict(err) {
		klog.FromContext(ctx).Error(err, "Cannot show a volume's health", "pv", name, "nextTry", retry)
	}
}

// plan checks only once the last leader's events are known, or each would be written again.
func (m *monitor) plan(check func(context.Context)) role.Plan {
	resync := time.Minute
	if given := m.env.Tuning.Resync; given > 0 {
		resync = min(resync, given)
	}
	run := func(ctx context.Context) {
		if !m.recallEvents(ctx) {
			return
		}
		m.enqueueAll()
		var resyncs sync.WaitGroup
		defer resyncs.Wait()
		resyncs.Go(func() { syncx.Every(ctx, resync, m.enqueueAll) })
		defer m.env.Cluster.Volumes.OnChange(m.noteRelease)()
		check(ctx)
	}
	plan := role.Plan{CatchUp: []role.CatchUpper{m.env.Cluster.Volumes}, Queues: []role.Queue{m.work}, Loops: []func(context.Context){run}}
	if m.claims != nil {
		plan.CatchUp = append(plan.CatchUp, m.claims.cache)
	}
	return plan
}

// noteRelease has a volume forgotten as soon as it is no longer bound.
func (m *monitor) noteRelease(old, now *corev1.PersistentVolume) {
	if _, isBound := claimOf(now); old == nil || isBound {
		return
	}
	if _, found := m.tracked(old.Name); found {
		m.work.Add(old.Name)
	}
}

// claimOf reports false unless a PV, which may be nil, is bound.
func claimOf(pv *corev1.PersistentVolume) (corev1.ObjectReference, bool) {
	if pv == nil || pv.Status.Phase != corev1.VolumeBound || pv.Spec.ClaimRef == nil {
		return corev1.ObjectReference{}, false
	}
	return report.Claim(pv.Spec.ClaimRef.Namespace, pv.Spec.ClaimRef.Name, pv.Spec.ClaimRef.UID), true
}

// track changes what is remembered of a bound PV.
func (m *monitor) track(pv *corev1.PersistentVolume, change func(*volume)) {
	claim, isBound := claimOf(pv)
	if !isBound {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if known := m.volumes[pv.Name]; known == nil || known.claim != claim {
		m.volumes[pv.Name] = &volume{claim: claim}
	}
	change(m.volumes[pv.Name])
}

// tracked returns a copy of what is remembered of a PV.
func (m *monitor) tracked(name string) (_ volume, found bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if v := m.volumes[name]; v != nil {
		return *v, true
	}
	return volume{}, false
}

// isSuspect reports whether a PV counts as unhealthy until the driver says otherwise.
func (m *monitor) isSuspect(name string) bool {
	v, found := m.tracked(name)
	return found && (!v.isKnown || len(v.problems) > 0)
}

// record takes the driver's word on a PV.
func (m *monitor) record(pv *corev1.PersistentVolume, now problems) {
	if len(now) == 0 && !m.isSuspect(pv.Name) {
		return
	}
	m.track(pv, func(v *volume) {
		isNews := !v.isKnown || now.identity() != v.problems.identity()
		if isNews || !slices.Equal(now, v.problems) && time.Since(v.worded) >= rewordAfter {
			v.isKnown, v.problems, v.worded = true, now, time.Now()
		}
	})
	m.work.Add(pv.Name)
}

// enqueueAll also picks up the volumes whose PV or claim shows a problem. Those outlast an event.
func (m *monitor) enqueueAll() {
	marked := m.env.Cluster.Volumes.ByIndex(cluster.WithMessage)
	if m.claims != nil {
		for claim := range m.claims.cache.All() {
			marked = append(marked, m.env.Cluster.Volumes.ByIndex(cluster.OfClaim(claim.UID))...)
		}
	}
	for _, pv := range marked {
		if m.isMarked(pv) {
			m.track(pv, func(*volume) {})
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for name := range m.volumes {
		m.work.Add(name)
	}
}

// isMarked reports whether a PV or its claim shows a problem that this process could clear.
func (m *monitor) isMarked(pv *corev1.PersistentVolume) bool {
	claim, isBound := claimOf(pv)
	hasLine := m.env.Report.WriteStatus && report.StatusLine(pv, wellknown.RoleHealthMonitor) != ""
	return isBound && (hasLine || len(m.claims.shown(claim).HealthConditions) > 0)
}

// recallEvents reads what earlier leaders have told, upstream's too. It reports false if the term ended first.
func (m *monitor) recallEvents(ctx context.Context) bool {
	if !m.env.Granted(listEvents()) {
		return true
	}
	for pause := time.Second; ; pause = min(2*pause, time.Minute) {
		err := errors.Join(m.recall(ctx, wellknown.ReasonVolumeAbnormal), m.recall(ctx, wellknown.ReasonVolumeNormal))
		if err == nil || apierrors.IsForbidden(err) {
			return true
		}
		if ctx.Err() == nil {
			klog.FromContext(ctx).Error(err, "Cannot read which claims have been warned of their volumes' health", "nextTry", pause)
		}
		if !syncx.Sleep(ctx, pause) {
			return false
		}
	}
}

func (m *monitor) recall(ctx context.Context, reason string) error {
	pages := pager.New(func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
		ctx, cancel := context.WithTimeout(ctx, requestTimeout)
		defer cancel()
		return m.env.Cluster.Client.CoreV1().Events("").List(ctx, options)
	})
	ofClaims := metav1.ListOptions{FieldSelector: "involvedObject.kind=PersistentVolumeClaim,reason=" + reason}
	return pages.EachListItem(ctx, ofClaims, func(object runtime.Object) error {
		event := object.(*corev1.Event)
		for _, pv := range m.env.Cluster.Volumes.ByIndex(cluster.OfClaim(event.InvolvedObject.UID)) {
			m.track(pv, func(v *volume) { v.recall(event) })
		}
		return nil
	})
}

// recall keeps the later of two events. Of two in one second, as upstream may write them, it keeps the Warning.
func (v *volume) recall(event *corev1.Event) {
	if event.Namespace != v.claim.Namespace || !event.LastTimestamp.After(v.told.At) {
		return
	}
	v.told = told{isStored: true, Standing: report.Standing{
		Name: event.Name, Object: v.claim, Type: event.Type, Reason: event.Reason, Message: report.Clean(event.Message, maxMessage),
		Fact: report.Fact{Key: wellknown.AnnHealth, Value: event.Annotations[wellknown.AnnHealth]}, At: event.LastTimestamp.Time,
	}}
}
