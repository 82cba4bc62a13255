package health

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster/clustertest"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/leader"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/fakeapi"
)

const (
	// driverName is that of a driver which ignores the case of a handle.
	driverName = "disk.csi.azure.com"
	interval   = time.Minute
)

var (
	listsHealth    = driver.Capabilities{ListHealth: true, GetHealth: true}
	getsHealth     = driver.Capabilities{GetHealth: true}
	listsCondition = driver.Capabilities{VolumeCondition: true, List: true}
	hasCondition   = driver.Capabilities{VolumeCondition: true, List: true, GetVolume: true}

	degraded = driver.Problem{Status: driver.Degraded, Reason: "ReplicaDown", Message: "1 of 3 replicas is down"}
	lost     = driver.Problem{Status: driver.DataLoss, Reason: "BadBlocks"}
)

// world is a backend, an API server and at most one leader, in a synctest bubble. Volume i has the PV, claim and handle "v<i>".
type world struct {
	t    *testing.T
	api  *fakeapi.Server
	able driver.Capabilities
	// stop ends the leader's term.
	stop   func()
	gauges *metrics
	// marks says that the leader may write the status of PVs and claims.
	marks bool
	// sendsOnePage makes a list end after a page, with no token.
	sendsOnePage bool
	// end is the error with which a list ends, after its entries.
	end error

	mu       sync.Mutex
	backend  map[string][]driver.Problem
	unlisted map[string]bool
	// failure is the answer to every call, and pagingFailure to a list with a page size.
	failure, pagingFailure error
	gets                   []time.Time
	requests               []string
	refuse                 func(fakeapi.Request) *apierrors.StatusError
}

func inWorld(t *testing.T, able driver.Capabilities, volumes int, body func(*world)) {
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, api: fakeapi.New(t), able: able, marks: true, backend: map[string][]driver.Problem{}, unlisted: map[string]bool{}}
		for i := range volumes {
			w.add(fmt.Sprint("v", i))
		}
		w.api.Intercept(w.intercept)
		body(w)
		w.stop()
	})
}

func (w *world) add(name string) {
	w.backend[name] = nil
	uid := types.UID("uid-of-" + name)
	w.api.Put(&corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: name, UID: uid}},
		&corev1.PersistentVolume{
			ObjectMeta: metav1.ObjectMeta{Name: name},
			Spec: corev1.PersistentVolumeSpec{
				ClaimRef:               &corev1.ObjectReference{Namespace: "team", Name: name, UID: uid},
				PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: name}},
			},
			Status: corev1.PersistentVolumeStatus{Phase: corev1.VolumeBound},
		})
}

func (w *world) intercept(r fakeapi.Request) *apierrors.StatusError {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.requests = append(w.requests, r.Method+" "+r.Resource)
	if w.refuse != nil {
		return w.refuse(r)
	}
	return nil
}

func (w *world) locked(change func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	change()
}

func (w *world) set(name string, all ...driver.Problem) { w.locked(func() { w.backend[name] = all }) }

func (w *world) EachHealth(_ context.Context, size int32, visit func(string, driver.Health)) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if size > 0 && w.pagingFailure != nil {
		return w.pagingFailure
	}
	if w.failure != nil {
		return w.failure
	}
	handles := slices.Sorted(maps.Keys(w.backend))
	if size > 0 && w.sendsOnePage {
		handles = handles[:size]
	}
	for _, handle := range handles {
		if isLeftOut := w.unlisted[handle] || w.able.ListHealth && len(w.backend[handle]) == 0; !isLeftOut {
			visit(handle, driver.Health{Known: true, Problems: w.backend[handle]})
		}
	}
	return w.end
}

func (w *world) HealthOf(_ context.Context, handle string, _ map[string]string) (driver.Health, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.gets = append(w.gets, time.Now())
	return driver.Health{Known: w.failure == nil, Problems: w.backend[handle]}, w.failure
}

// lead starts a process that knows nothing, and returns after its first pass.
func (w *world) lead() {
	c := clustertest.New(w.t, w.api, driverName, "persistentvolumes")
	env := &role.Env{
		Cluster: c, Tuning: *Spec().Tuning, Granted: func(...role.Permission) bool { return true },
		Report: report.Config{
			Role: wellknown.RoleHealthMonitor, Cluster: c, WriteStatus: w.marks, Events: report.NewEvents(c.Client.CoreV1(), "test", "test"),
		},
	}
	ctx, cancel := context.WithCancel(w.t.Context())
	var running sync.WaitGroup
	var claims *claimStatus
	if w.marks {
		claims = w.claimStatus(ctx, &running)
	}
	m := newMonitor(env, claims, func() error { return nil })
	check := &checker{monitor: m, driver: w, able: w.able, interval: interval}
	w.gauges = newMetrics(prometheus.NewRegistry())
	w.gauges.leading.Store(check)
	plan := m.plan(check.run)
	plan.CatchUp = nil
	term := &role.Term{Leadership: leader.Leadership{LeaseCtx: ctx, AcceptCtx: ctx, CallCtx: ctx}}
	running.Go(func() { term.Run(plan) })
	w.stop = func() {
		cancel()
		running.Wait()
	}
	w.pass(5 * time.Second)
}

func (w *world) claimStatus(ctx context.Context, running *sync.WaitGroup) *claimStatus {
	claims := clustertest.New(w.t, w.api, driverName).AddClaimCache(showsProblems)
	running.Go(func() { claims.Run(ctx) })
	synctest.Wait()
	return &claimStatus{client: w.api.Client.CoreV1(), cache: claims}
}

// pass lets time go by, in which the API server drops events an hour after their last write.
func (w *world) pass(d time.Duration) {
	for ; d > 0; d -= time.Minute {
		time.Sleep(min(d, time.Minute))
		synctest.Wait()
		for _, e := range w.events() {
			if time.Since(e.LastTimestamp.Time) >= time.Hour {
				w.api.Remove(&e)
			}
		}
	}
}

func (w *world) events() (all []corev1.Event) {
	for _, name := range w.api.Names("events") {
		e := corev1.Event{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: name}}
		w.api.Get(&e)
		all = append(all, e)
	}
	slices.SortFunc(all, func(a, b corev1.Event) int { return a.LastTimestamp.Compare(b.LastTimestamp.Time) })
	return all
}

// expectEvents wants each as "v0 Warning", oldest first, and each told once.
func (w *world) expectEvents(want ...string) {
	w.t.Helper()
	var got []string
	for _, e := range w.events() {
		got = append(got, e.InvolvedObject.Name+" "+e.Type)
		if e.Count != 1 {
			w.t.Errorf("event %s has the count %d", e.Name, e.Count)
		}
	}
	if !slices.Equal(got, want) {
		w.t.Fatalf("the events are %q, want %q", got, want)
	}
}

// expectShown wants a claim's status, the PV's message and the metric to agree on the worst status of the only unhealthy volume.
func (w *world) expectShown(name string, want driver.HealthStatus) {
	w.t.Helper()
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "team", Name: name}}
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}}
	w.api.Get(claim)
	w.api.Get(pv)
	var inClaim, inMetric driver.HealthStatus
	if showsProblems(claim) {
		inClaim = driver.HealthStatus(claim.Status.HealthStatus.HealthConditions[0].Status)
	}
	for _, status := range statuses() {
		if w.gauges.unhealthy(status) > 0 {
			inMetric += status
		}
	}
	if inMetric != want || w.marks && (inClaim != want || (pv.Status.Message != "") != (want != "")) {
		w.t.Fatalf("want %q; the claim has %q, the metric %q, and the PV %q", want, inClaim, inMetric, pv.Status.Message)
	}
}

// requestsDuring returns the requests that some time brings.
func (w *world) requestsDuring(d time.Duration) (requests []string) {
	w.locked(func() { w.requests = nil })
	w.pass(d)
	w.locked(func() { requests = w.requests })
	return requests
}
