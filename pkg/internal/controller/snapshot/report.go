package snapshot

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// mistake is an error that a user or the driver has to mend. It goes into status.error, as the driver's own errors do.
type mistake struct{ error }

func (m mistake) Unwrap() error { return m.error }

// objects returns what gets its events: the object that its user looks at, and the content itself.
func (c *content) objects() []corev1.ObjectReference {
	itself := corev1.ObjectReference{APIVersion: c.snapshot.APIVersion, Kind: c.names.kind + "Content", Name: c.Name, UID: c.UID}
	if !c.isBound() {
		return []corev1.ObjectReference{itself}
	}
	snapshot := c.snapshot
	snapshot.ResourceVersion = ""
	return []corev1.ObjectReference{snapshot, itself}
}

func (c *content) subject() report.Subject {
	failed, waiting := wellknown.ReasonSnapshotCreationFailed, wellknown.ReasonSnapshotCreating
	switch {
	case c.DeletionTimestamp != nil || c.isUnwanted() || c.trash().Stage != mark.Unmarked:
		failed, waiting = wellknown.ReasonSnapshotDeleteError, wellknown.ReasonSnapshotDeleting
	case c.target().handle != "":
		failed = wellknown.ReasonSnapshotCheckFailed
	}
	return report.Subject{Key: c.Name, Objects: c.objects(), Failed: c.names.reasonPrefix + failed, Waiting: c.names.reasonPrefix + waiting}
}

// waiting lists the contents that have work to do.
func waiting(kinds []*kind, node string) (subjects []report.Subject) {
	for _, k := range kinds {
		for c := range k.store().All() {
			if next := decide(c, node, false); next != stepNone && next != stepAwaitDeadline {
				subjects = append(subjects, c.subject())
			}
		}
	}
	return subjects
}

func (s *snapshotter) report(ctx context.Context, name string, err error, retry time.Duration) {
	c := s.kind.store().Get(name)
	if c == nil {
		return
	}
	s.reporter.Report(ctx, c.subject(), err, retry)
	message, tells := statusMessage(err, s.progress.notes.Get(c.UID).answers == someUnanswered)
	if !tells || message == c.failure || c.isUnwanted() || c.stored.ready {
		return
	}
	var failure *statusError
	if message != "" {
		failure = &statusError{Time: new(metav1.Now()), Message: &message}
	}
	err = s.kind.storeResult(ctx, c, func() error { return s.kind.store().PatchStatus(ctx, c, &c.stored, failure) })
	if err != nil && !errors.Is(err, errGone) {
		klog.FromContext(ctx).Error(err, "Cannot store the error in the content")
	}
}

// statusMessage is what status.error says after an error, if that tells anything of the snapshot. Backup tools fail
// on that field, so it is empty for work that may be healthy: a call that took too long, and Aborted after one.
func statusMessage(err error, wasUnanswered bool) (message string, tells bool) {
	var wrong mistake
	var answer *driver.Error
	switch {
	case errors.As(err, &wrong):
		return report.Sentence(wrong), true
	case !errors.As(err, &answer):
		return "", false
	case call.MayLandLate(err), answer.Code == codes.Aborted && (wasUnanswered || !queue.IsFailure(err)):
		return "", true
	default:
		return report.Sentence(answer), true
	}
}

// warnGivenUp returns an error if the Warning may still be stored by another try.
func warnGivenUp(ctx context.Context, events *report.Events, c *content, what report.GivenUp, message string) error {
	klog.FromContext(ctx).Error(nil, "Gave up on a snapshot", "content", c.Name, "message", message)
	what.Content = c.Name
	return warnEach(c, func(object corev1.ObjectReference) error {
		return events.WarnGivenUpNow(ctx, object, c.names.reasonPrefix+wellknown.ReasonSnapshotGivenUp, message, what)
	})
}

func warnNow(ctx context.Context, events *report.Events, c *content, reason, message string) error {
	return warnEach(c, func(object corev1.ObjectReference) error {
		return events.WarnNow(ctx, object, c.names.reasonPrefix+reason, message)
	})
}

func warnEach(c *content, warn func(corev1.ObjectReference) error) error {
	var errs []error
	for _, object := range c.objects() {
		if err := warn(object); !report.Refused(err) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}
