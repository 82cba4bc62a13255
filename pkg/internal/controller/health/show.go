package health

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const (
	// renewAfter is half the time for which Kubernetes keeps an event by default.
	renewAfter     = 30 * time.Minute
	requestTimeout = 30 * time.Second
)

// step is what a claim's events need.
type step int

const (
	nothing step = iota
	warn
	tellRecovery
	// resend is for an event whose write failed, and renew for a Warning that stays.
	resend
	renew
)

// nextStep is pure. IsMarked says that the PV or the claim shows a problem.
func nextStep(name string, v volume, isMarked bool, now time.Time) step {
	isUnhealthy, isHealthy := len(v.problems) > 0, v.isKnown && len(v.problems) == 0
	warningHasExpired := v.told.Name == "" && isMarked
	switch {
	case isUnhealthy && (!v.told.isWarning() || v.told.Fact.Value != v.problems.identity()):
		return warn
	case isHealthy && (v.told.isWarning() || warningHasExpired):
		return tellRecovery
	case v.told.Name != "" && !v.told.isStored:
		return resend
	case isUnhealthy && v.told.Message != v.problems.warning(name):
		return renew
	case v.told.isWarning() && now.Sub(v.told.At) >= renewAfter:
		return renew
	default:
		return nothing
	}
}

// show makes a claim's events, its status and its PV's message agree with what is known. It writes only what differs.
func (m *monitor) show(ctx context.Context, name string) error {
	v, found := m.tracked(name)
	pv := m.env.Cluster.Volumes.Get(name)
	if claim, _ := claimOf(pv); !found || claim != v.claim {
		m.forget(name, func(now *volume) bool { return now.claim != claim })
		return nil
	}
	if err := m.fence(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()

	// The event comes first: once the marks are gone, nothing else may show that a recovery is still to be told.
	err := m.tell(ctx, pv, v)
	if err == nil && v.isKnown {
		err = m.mark(ctx, pv, v)
	}
	if err == nil && !m.isMarked(pv) {
		// The next event must be dated after the last, so that one is remembered for its second.
		m.forget(name, func(now *volume) bool {
			return len(now.problems) == 0 && !now.told.isWarning() && time.Since(now.told.At) > time.Second
		})
	}
	return err
}

func (m *monitor) forget(name string, isOver func(*volume) bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if v := m.volumes[name]; v != nil && isOver(v) {
		delete(m.volumes, name)
	}
}

func (m *monitor) mark(ctx context.Context, pv *corev1.PersistentVolume, v volume) error {
	line := ""
	if len(v.problems) > 0 {
		line = v.problems.warning(pv.Name)
	}
	return errors.Join(report.SetStatusLine(ctx, m.env.Report, pv, line), m.claims.set(ctx, v.claim, v.problems.conditions()))
}

func (m *monitor) tell(ctx context.Context, pv *corev1.PersistentVolume, v volume) error {
	logger := klog.FromContext(ctx).WithValues("pv", pv.Name, "claim", klog.KRef(v.claim.Namespace, v.claim.Name))
	switch nextStep(pv.Name, v, m.isMarked(pv), time.Now()) {
	case warn:
		event := v.newEvent(corev1.EventTypeWarning, wellknown.ReasonVolumeAbnormal, v.problems.warning(pv.Name))
		event.Fact = report.Fact{Key: wellknown.AnnHealth, Value: v.problems.identity()}
		logger.Info("A volume is unhealthy", "message", event.Message)
		return m.create(ctx, pv, event)
	case tellRecovery:
		logger.Info("A volume is healthy again")
		message := fmt.Sprintf("The driver reports that volume %s is healthy again.", pv.Name)
		return m.create(ctx, pv, v.newEvent(corev1.EventTypeNormal, wellknown.ReasonVolumeNormal, message))
	case resend:
		event := v.told.Standing
		event.At = notBefore(event.At)
		return m.create(ctx, pv, event)
	case renew:
		return m.renew(ctx, pv, v)
	default:
		return nil
	}
}

// newEvent is dated after the claim's last, whatever the clock of its writer said. Events have whole seconds.
func (v *volume) newEvent(kind, reason, message string) report.Standing {
	at := notBefore(v.told.At.Add(time.Second))
	name := fmt.Sprintf("%s.%d", report.OnceName(v.claim, reason), at.Unix())
	return report.Standing{Name: name, Object: v.claim, Type: kind, Reason: reason, Message: message, At: at}
}

// notBefore returns the present second, or a time that is later.
func notBefore(earliest time.Time) time.Time {
	if now := time.Now().Truncate(time.Second); now.After(earliest) {
		return now
	}
	return earliest
}

// create remembers an event before it is sent, since a write that gets no answer may have landed.
func (m *monitor) create(ctx context.Context, pv *corev1.PersistentVolume, event report.Standing) error {
	m.remember(pv, told{Standing: event})
	err := m.budget.Wait(ctx)
	if err == nil {
		err = m.env.Report.Events.Create(ctx, event)
	}
	if report.Refused(err) {
		// It counts as told, so a Warning is tried again when it would have been renewed.
		klog.FromContext(ctx).Info("An event of a volume's health was refused", "pv", pv.Name, "reason", err.Error())
		err = nil
	}
	m.remember(pv, told{Standing: event, isStored: err == nil})
	return err
}

func (m *monitor) renew(ctx context.Context, pv *corev1.PersistentVolume, v volume) error {
	event := v.told.Standing
	event.At = notBefore(event.At)
	if len(v.problems) > 0 {
		event.Message = v.problems.warning(pv.Name)
	}
	err := m.budget.Wait(ctx)
	if err == nil {
		err = m.env.Report.Events.Renew(ctx, event)
	}
	// Some manifests of upstream's grant only create.
	if apierrors.IsForbidden(err) {
		successor := v.newEvent(event.Type, event.Reason, event.Message)
		successor.Fact = event.Fact
		return m.create(ctx, pv, successor)
	}
	if err == nil {
		m.remember(pv, told{Standing: event, isStored: true})
	}
	return err
}

func (m *monitor) remember(pv *corev1.PersistentVolume, event told) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if v := m.volumes[pv.Name]; v != nil && v.claim == event.Object {
		v.told = event
	}
}
