// Package report turns a reconciler's errors into what users read: events, the
// PV's status message and log lines.
package report

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/url"
	"strings"
	"sync"
	"time"
	"unicode"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// repeatWait is how often an unchanged wait is announced again, before its event expires.
const repeatWait = 30 * time.Minute

// Subject is one piece of work, and where its problems are shown.
type Subject struct {
	// Key identifies the work within its role.
	Key string
	// Objects get the events. The first is named in the log.
	Objects []corev1.ObjectReference
	// Volume, if set, is the PV whose status message shows the problem until it is over.
	Volume string
	// Failed and Waiting are the reasons of Warning and Normal events.
	Failed, Waiting string
}

// Reporter reports for one role, for one term.
type Reporter struct {
	*Events
	status *status

	mu   sync.Mutex
	open map[string]state
}

type state struct {
	volume, dedupeKey string
	at                time.Time
	failed            bool
	events            []eventID
}

// Config describes a Reporter.
type Config struct {
	Role    string
	Events  *Events
	Cluster *cluster.Cluster
	// WriteStatus is false without permission to patch a PV's status.
	WriteStatus bool
}

// New returns a reporter. Unfinished reports whether the role still has work on a
// PV: while it does, a message left by an earlier leader stays until it is replaced.
func New(cfg Config, unfinished func(pv *corev1.PersistentVolume) bool) *Reporter {
	return &Reporter{Events: cfg.Events, status: newStatus(cfg, unfinished), open: map[string]state{}}
}

// Run keeps status messages current until acceptCtx ends.
func (r *Reporter) Run(acceptCtx, callCtx context.Context) { r.status.run(acceptCtx, callCtx) }

// Report shows a problem that will be retried.
func (r *Reporter) Report(ctx context.Context, s Subject, err error, retry time.Duration) {
	requeue, object := queue.RequeueOf(err), s.Objects[0]
	logger := klog.FromContext(ctx).WithValues("kind", object.Kind, "object", klog.KRef(object.Namespace, object.Name))
	if requeue.State == queue.Deferred || requeue.State == queue.Raced {
		logger.V(4).Info("Retrying", "reason", Clean(err.Error(), maxCause), "after", retry)
		return
	}
	dedupeKey, message := describe(requeue), Message(err, retry)
	failed := requeue.State == queue.Failed

	r.mu.Lock()
	last := r.open[s.Key]
	r.mu.Unlock()
	if repeated := !failed && last.dedupeKey == dedupeKey && time.Since(last.at) < repeatWait; repeated {
		return
	}

	now := state{volume: s.Volume, at: time.Now(), failed: last.failed || failed}
	kind, reason := corev1.EventTypeWarning, s.Failed
	if failed {
		logger.Error(nil, "Failed", "reason", reason, "message", message)
	} else {
		kind, reason = corev1.EventTypeNormal, s.Waiting
		now.dedupeKey = dedupeKey
		logger.V(2).Info("Waiting", "reason", reason, "message", message)
	}
	for _, object := range s.Objects {
		key := eventKey{object, kind, reason, problemOf(requeue), Fact{wellknown.AnnCause, causeOf(requeue)}}
		now.events = append(now.events, r.emit(key, message))
	}
	r.mu.Lock()
	r.open[s.Key] = now
	r.mu.Unlock()
	if s.Volume != "" {
		r.status.set(s.Volume, s.Key, message)
	}
}

// Resolve ends whatever was reported under key, and reports whether that included a failure.
func (r *Reporter) Resolve(key string) (failed bool) {
	r.mu.Lock()
	last := r.open[key]
	delete(r.open, key)
	r.mu.Unlock()
	r.dropRepeats(last.events)
	if last.volume != "" {
		r.status.set(last.volume, key, "")
	}
	return last.failed
}

// Reported reports whether a problem under key is still open.
func (r *Reporter) Reported(key string) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, open := r.open[key]
	return open
}

// Recheck looks again at a message that an earlier leader left on a PV.
func (r *Reporter) Recheck(volume string) { r.status.recheck(r.status.cluster.Volumes.Get(volume)) }

// Adviser is an error that knows what a user should do about it.
type Adviser interface {
	error
	Advice() string
}

// These leave room for the next try in an event's 1 KiB.
const (
	maxCause = 640
	maxHint  = 336
)

// Message is the text that users see for err.
func Message(err error, retry time.Duration) string {
	r := queue.RequeueOf(err)
	if r.State == queue.Waiting || r.KeepsBackoff {
		return describe(r)
	}
	shown := retry.Round(time.Second)
	if retry < time.Second {
		shown = retry.Round(time.Millisecond)
	}
	return fmt.Sprintf("%s Next try in %s, at %s.", describe(r), shown, time.Now().Add(retry).UTC().Format("15:04:05 UTC"))
}

// describe is the message without the time of the next try.
func describe(r queue.Requeue) string {
	cause := r.Err.Error()
	switch {
	case isAborted(r) && r.State == queue.Busy:
		cause = "the driver is still working: " + cause
	case isAborted(r):
		cause = fmt.Sprintf("the driver may still be working, but has said so for over %s: %s", r.Patience, cause)
	}
	text := sentence(Clean(cause, maxCause))
	if hint := hintFor(r); hint != "" {
		text += " " + sentence(Clean(hint, maxHint))
	}
	return text
}

// isAborted reports whether the driver has answered Aborted, which call.Call.Failure takes at its word for a while.
func isAborted(r queue.Requeue) bool { return r.Patience > 0 && driver.CodeOf(r.Err) == codes.Aborted }

func hintFor(r queue.Requeue) string {
	var adviser Adviser
	var status apierrors.APIStatus
	var unreachable *url.Error
	switch {
	case r.Hint != "" || r.State != queue.Failed:
		return r.Hint
	case errors.As(r.Err, &adviser):
		return adviser.Advice()
	case apierrors.IsForbidden(r.Err):
		return "Grant this permission to Outrigger's service account, or lift the policy that refuses it"
	case errors.As(r.Err, &status) || errors.As(r.Err, &unreachable):
		return "Check the API server if this lasts"
	}
	return ""
}

// AddHint returns the hint that an error has, followed by another.
func AddHint(err error, more string) string {
	return strings.TrimSpace(sentence(hintFor(queue.RequeueOf(err))) + " " + more)
}

func causeOf(r queue.Requeue) string {
	if down := new(driver.DownError); errors.As(r.Err, &down) {
		return wellknown.CauseDriverDown
	}
	return cmp.Or(r.Cause, wellknown.CauseOther)
}

// problemOf is the same for the repeats of one problem. A driver's words are left out, since they often have a request's ID or a time.
func problemOf(r queue.Requeue) string {
	if call := new(driver.Error); errors.As(r.Err, &call) {
		return strings.Replace(r.Err.Error(), call.Message, "", 1)
	}
	return describe(r)
}

// Sentence is err's text, made safe to show.
func Sentence(err error) string { return sentence(Clean(err.Error(), maxCause)) }

func sentence(text string) string {
	if text == "" {
		return ""
	}
	first, size := utf8.DecodeRuneInString(text)
	// A key such as csi-outrigger.io/zones must stay as it is spelled.
	if word, _, _ := strings.Cut(text, " "); !strings.ContainsAny(word, "./-$") {
		text = string(unicode.ToUpper(first)) + text[size:]
	}
	if strings.HasSuffix(text, "?") || strings.HasSuffix(text, "!") {
		return text
	}
	return strings.TrimRight(text, ". ") + "."
}

// Clean makes text from a driver or a tenant safe to show: valid UTF-8 on one
// line, without control or direction characters, and at most limit bytes long.
func Clean(text string, limit int) string {
	text = strings.Join(strings.Fields(strings.Map(func(r rune) rune {
		if !unicode.IsGraphic(r) {
			return ' '
		}
		return r
	}, text)), " ")
	if len(text) <= limit {
		return text
	}
	const ellipsis = "…"
	cut := limit - len(ellipsis)
	for cut > 0 && !utf8.RuneStart(text[cut]) {
		cut--
	}
	return text[:cut] + ellipsis
}

// List names the first few of some things, and counts the rest.
func List(names []string, few int) string {
	if len(names) > few {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:few], ", "), len(names)-few)
	}
	return strings.Join(names, ", ")
}
