package main

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const (
	countHealthChanges  = "health: changes in the backend"
	countHealthWarnings = "health: Warnings"
)

// patient is a claim that lasts for the whole run, and whose volume turns degraded and recovers. No other volume does.
type patient struct {
	claim *corev1.PersistentVolumeClaim
	pv    *corev1.PersistentVolume
}

// healthCapabilities gives a run with upstream's RBAC the older generation of the API.
func healthCapabilities(cfg config) testdriver.Capability {
	if cfg.upstreamRBAC {
		return testdriver.CapVolumeCondition
	}
	return testdriver.CapListHealth | testdriver.CapGetHealth
}

// disturbHealth changes the patients' health until the function that it returns is called. That one judges, and removes them.
func (w *world) disturbHealth() (end func()) {
	var patients []patient
	for i := range 4 {
		name := fmt.Sprint("patient-", i)
		pv := w.s.PV(name, func(pv *corev1.PersistentVolume) {
			pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: w.s.Namespace, Name: name}
		})
		patients = append(patients, patient{w.s.Claim(name, nil, func(c *corev1.PersistentVolumeClaim) { c.Spec.VolumeName = pv.Name }), pv})
	}
	for _, method := range []testdriver.Method{testdriver.ListHealth, testdriver.GetHealth} {
		isUnlucky := func(c testdriver.Call) bool { return c.Start.UnixMicro()%5 == 0 }
		w.s.Driver.Inject(testdriver.Fault{Method: method, Match: isUnlucky, Err: status.Error(codes.Internal, "injected by chaos")})
	}

	ctx, stop := context.WithCancel(w.s.Ctx)
	var changing sync.WaitGroup
	changing.Go(func() { w.changeHealth(ctx, patients) })
	return func() {
		stop()
		changing.Wait()
		w.judgeHealth(patients)
		for _, p := range patients {
			w.s.Delete(p.claim)
			// The binder may need until its next resync to release it.
			w.s.ForceDelete(p.pv)
			w.s.Driver.Drop(p.pv.Spec.CSI.VolumeHandle)
		}
	}
}

// changeHealth leaves the first patient degraded, so that the last count is never zero.
func (w *world) changeHealth(ctx context.Context, patients []patient) {
	problem, random := testdriver.Degraded("ReplicaDown", "a replica is down"), w.random(-24)
	degrade := func(handle string) {
		w.everDegraded.Store(handle, true)
		w.s.Driver.SetHealth(handle, problem)
	}
	degrade(patients[0].pv.Spec.CSI.VolumeHandle)
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(w.lease / 4):
		}
		handle := patients[1+random.IntN(len(patients)-1)].pv.Spec.CSI.VolumeHandle
		if w.isDegraded(handle) {
			w.s.Driver.SetHealth(handle)
		} else {
			degrade(handle)
		}
		w.report.add(countHealthChanges, 1)
	}
}

func (w *world) isDegraded(handle string) bool {
	return slices.ContainsFunc(w.s.Driver.Volumes(), func(v testdriver.Volume) bool { return v.ID == handle && len(v.Problems) > 0 })
}

// judgeHealth waits for the metric and the patients' events to agree with the ledger.
func (w *world) judgeHealth(patients []patient) {
	var wrong []string
	var events []corev1.Event
	began := time.Now()
	w.s.Until("the verdict on health", func() bool {
		// A list of events is slow, so it waits for the metric.
		if wrong = w.checkHealthMetric(patients); len(wrong) == 0 {
			events = w.healthEvents()
			wrong = w.checkHealthEvents(patients, events)
		}
		return len(wrong) == 0 || time.Since(began) > 15*w.lease
	})
	for _, text := range wrong {
		w.report.problem(misjudged, "%s", text)
	}
	for _, e := range events {
		if e.Type == corev1.EventTypeWarning {
			w.report.add(countHealthWarnings, 1)
		}
		if !slices.ContainsFunc(patients, func(p patient) bool { return p.claim.UID == e.InvolvedObject.UID }) {
			w.report.problem(misjudged, "the healthy claim %s was told: %s", e.InvolvedObject.Name, e.Message)
		}
	}
}

func (w *world) healthEvents() (events []corev1.Event) {
	for _, reason := range []string{wellknown.ReasonVolumeAbnormal, wellknown.ReasonVolumeNormal} {
		list, err := w.s.Client.CoreV1().Events(w.s.Namespace).List(w.s.Ctx, metav1.ListOptions{FieldSelector: "reason=" + reason})
		w.s.Must(err)
		events = append(events, list.Items...)
	}
	return events
}

func (w *world) checkHealthMetric(patients []patient) (wrong []string) {
	var degraded, counted float64
	for _, p := range patients {
		if w.isDegraded(p.pv.Spec.CSI.VolumeHandle) {
			degraded++
		}
	}
	for _, r := range w.replicas {
		count, _ := r.Metric("outrigger_unhealthy_volumes")
		counted += count
	}
	if counted != degraded {
		return []string{fmt.Sprintf("%v volumes are degraded, and the metric has %v", degraded, counted)}
	}
	return nil
}

func (w *world) checkHealthEvents(patients []patient, events []corev1.Event) (wrong []string) {
	for _, p := range patients {
		var latest corev1.Event
		for _, e := range events {
			if e.InvolvedObject.UID == p.claim.UID && latest.LastTimestamp.Before(&e.LastTimestamp) {
				latest = e
			}
		}
		isDegraded, isWarned := w.isDegraded(p.pv.Spec.CSI.VolumeHandle), latest.Type == corev1.EventTypeWarning
		if isWarned != isDegraded {
			wrong = append(wrong, fmt.Sprintf("%s is degraded: %t, and its latest event is %q", p.claim.Name, isDegraded, latest.Reason))
		}
	}
	return wrong
}
