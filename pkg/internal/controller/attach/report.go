package attach

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// wording is how a direction is spoken of.
type wording struct {
	doing, done, preposition, errorField string
	failed, waiting, succeeded           string
}

func (d direction) words() wording {
	if d == attaching {
		return wording{
			doing: "attaching", done: "Attached", preposition: "to", errorField: "attachError",
			failed: wellknown.ReasonAttachFailed, waiting: wellknown.ReasonAttaching, succeeded: wellknown.ReasonAttachSucceeded,
		}
	}
	return wording{
		doing: "detaching", done: "Detached", preposition: "from", errorField: "detachError",
		failed: wellknown.ReasonDetachFailed, waiting: wellknown.ReasonDetaching, succeeded: wellknown.ReasonDetachSucceeded,
	}
}

func (d direction) subject(name string) string { return d.words().doing + "/" + name }

// events tells users how their attachments fare.
type events struct {
	cluster  *cluster.Cluster
	reporter *report.Reporter
	// errorCodes says that an attachError has the driver's code.
	errorCodes bool
}

// objects lists where a user would look: the attachment, its PV and that PV's claim.
func (e *events) objects(va *storagev1.VolumeAttachment) []corev1.ObjectReference {
	objects := []corev1.ObjectReference{report.Attachment(va)}
	if pv := volumeOf(e.cluster, va); pv != nil {
		objects = append(objects, report.Volume(pv))
		if ref := pv.Spec.ClaimRef; ref != nil && ref.UID != "" && pv.Status.Phase != corev1.VolumeReleased {
			objects = append(objects, report.Claim(ref.Namespace, ref.Name, ref.UID))
		}
	}
	return objects
}

func (e *events) warn(va *storagev1.VolumeAttachment, reason, message string) {
	for _, object := range e.objects(va) {
		e.reporter.Warning(object, reason, message)
	}
}

func (e *events) show(ctx context.Context, d direction, subject string, va *storagev1.VolumeAttachment, err error, retry time.Duration) {
	w := d.words()
	e.reporter.Report(ctx, e.subjectOf(d, subject, va), fmt.Errorf("%s %s node %s: %w", w.doing, w.preposition, va.Spec.NodeName, err), retry)
}

func (e *events) subjectOf(d direction, key string, va *storagev1.VolumeAttachment) report.Subject {
	return report.Subject{Key: key, Objects: e.objects(va), Volume: volumeName(va), Failed: d.words().failed, Waiting: d.words().waiting}
}

// waiting lists the attachments that have work to do.
func waiting(c *cluster.Cluster, in setting) (subjects []report.Subject) {
	e := &events{cluster: c}
	for va := range c.Attachments.All() {
		for _, d := range []direction{attaching, detaching} {
			if decide(va, state{}, in).belongsTo(d) {
				subjects = append(subjects, e.subjectOf(d, d.subject(va.Name), va))
			}
		}
	}
	return subjects
}

// failed shows an error, and puts a failure in the attachment's status too.
func (e *events) failed(ctx context.Context, d direction, va *storagev1.VolumeAttachment, err error, retry time.Duration) {
	e.show(ctx, d, d.subject(va.Name), va, err, retry)
	if !queue.IsFailure(err) {
		return
	}

	// The status keeps "attached" as it is: a failure leaves the state uncertain.
	failure := storagev1.VolumeError{Time: metav1.Now(), Message: report.Clean(err.Error(), 1024)}
	if code := driver.CodeOf(err); code != codes.OK && d == attaching && e.errorCodes {
		failure.ErrorCode = new(int32(code))
	}
	if err := e.cluster.SetAttachmentError(ctx, va, d.words().errorField, failure); cluster.IgnoreNotFound(err) != nil {
		klog.FromContext(ctx).V(2).Info("Cannot write the error to the attachment", "attachment", va.Name, "err", err)
	}
}

// succeeded logs the end of an attach or a detach. It is an event only after trouble: Kubernetes reports the ordinary case on the pod.
func (e *events) succeeded(ctx context.Context, d direction, subject string, va *storagev1.VolumeAttachment, troubled bool) {
	hadFailed := e.reporter.Resolve(subject)
	w := d.words()
	klog.FromContext(ctx).Info(w.done, "attachment", va.Name, "pv", volumeName(va), "node", va.Spec.NodeName)
	if hadFailed || troubled {
		for _, object := range e.objects(va) {
			e.reporter.Normal(object, w.succeeded, fmt.Sprintf("%s the volume %s node %s.", w.done, w.preposition, va.Spec.NodeName))
		}
	}
}

// logFailure is the OnError of a queue whose work no user waits for.
func logFailure(message, kind string) func(context.Context, string, error, time.Duration) {
	return func(ctx context.Context, name string, err error, _ time.Duration) {
		if queue.IsFailure(err) {
			klog.FromContext(ctx).Error(err, message, kind, name)
		}
	}
}

// registerMetrics is for all terms. Running holds the attacher while there is one.
func registerMetrics(env *role.Env, running *atomic.Pointer[attacher]) {
	env.Registry.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "outrigger_unmount_wait_oldest_age_seconds",
		Help: "How long the oldest detach that waits for an unmount has waited, or 0. A deleted attachment counts from its deletion.",
	}, func() float64 { return oldestUnmountWait(running.Load()) }))
	if !env.Driver.Capabilities.Publish {
		return
	}
	env.Registry.MustRegister(prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "outrigger_attacher_journal_usable",
		Help: "0 while the attacher has no journal, or cannot read or write it. Only for a driver that attaches.",
	}, func() float64 {
		if a := running.Load(); env.Journal.Store == nil || a != nil && a.vanished.Journal.Stats().Err != nil {
			return 0
		}
		return 1
	}))
}

func oldestUnmountWait(a *attacher) float64 {
	if a == nil {
		return 0
	}
	var oldest time.Duration
	a.progress.states.Each(func(s state) {
		if !s.unmountWaitSince.IsZero() {
			oldest = max(oldest, time.Since(s.unmountWaitSince))
		}
	})
	return oldest.Seconds()
}
