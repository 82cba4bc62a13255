package call

import (
	"errors"
	"maps"
	"sync"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

// remembered is how long Until still knows of a wait that has ended: longer than any call that began during it.
const remembered = time.Hour

// MayLandLate reports whether a call got no answer, from the driver or, as that says, from its backend. Any other
// error is the end of its call. Aborted tells of an earlier one, which has a wait of its own.
func MayLandLate(err error) bool {
	code := driver.CodeOf(err)
	return code == codes.DeadlineExceeded || code == codes.Canceled || code != codes.OK && !driver.Answered(err)
}

// Late remembers until when such calls may still land. CSI cannot fence one, so its opposite waits for
// --late-call-wait. A key names what one kind of call works on, such as a volume. A Late lasts for one term.
type Late struct {
	wait    time.Duration
	started time.Time

	mu    sync.Mutex
	until map[string]time.Time
	swept time.Time
}

// NewLate is for the start of a term.
func NewLate(wait time.Duration) *Late {
	return &Late{wait: wait, started: time.Now(), until: map[string]time.Time{}}
}

// Note takes the result of a call of this term.
func (l *Late) Note(key string, err error) {
	if MayLandLate(err) {
		l.Expect(key)
	}
}

// Expect is for a call that may have been sent until just now.
func (l *Late) Expect(key string) { l.ExpectUntil(key, time.Now().Add(l.wait)) }

// Inherit is for a call that the last leader may have sent. It can be no later than this term's start.
func (l *Late) Inherit(key string) { l.ExpectUntil(key, l.started.Add(l.wait)) }

// InheritUntil is Inherit where the last leader has stored the end of its wait. Anyone may have edited that, so it can only shorten it.
func (l *Late) InheritUntil(key string, stored time.Time) {
	if stored.Before(l.started.Add(l.wait)) {
		l.ExpectUntil(key, stored)
	} else {
		l.Inherit(key)
	}
}

// ExpectUntil extends a key's wait, and never shortens it.
func (l *Late) ExpectUntil(key string, until time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	// Not at every call, since a new leader may inherit thousands.
	if time.Since(l.swept) > remembered {
		maps.DeleteFunc(l.until, func(_ string, end time.Time) bool { return time.Since(end) > remembered })
		l.swept = time.Now()
	}
	if until.After(l.until[key]) {
		l.until[key] = until
	}
}

// Shorten leaves a key at most so much of its wait.
func (l *Late) Shorten(key string, left time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if end := time.Now().Add(left); end.Before(l.until[key]) {
		l.until[key] = end
	}
}

// Until is the end of a key's wait, which may have passed, or the zero time.
func (l *Late) Until(key string) time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.until[key]
}

// Left is how long a call for key may still land, or zero.
func (l *Late) Left(key string) time.Duration { return max(0, time.Until(l.Until(key))) }

// LeftOfLastTerm is how long any call of the last leader may still land, or zero.
func (l *Late) LeftOfLastTerm() time.Duration { return max(0, time.Until(l.started.Add(l.wait))) }

// LateHint is the way out of every wait for a late call.
const LateHint = "That ends by itself; lower the flag if calls to this backend never take effect late"

// Await returns nil once no call for key can land any more. Until then it returns a wait that says why.
func (l *Late) Await(key, why string) error {
	if left := l.Left(key); left > 0 {
		return queue.Wait(errors.New(why)).WithHint(LateHint).After(left)
	}
	return nil
}

// Patience is the rule for giving up a call that only cleans up: it is repeated for --journal-give-up-after.
type Patience struct {
	// Since is when the repeats began. It is stored, so that a restart does not start the time anew.
	Since time.Time
	Limit time.Duration
	// HoldsUpOthers says that someone's work waits for the repeats to end.
	HoldsUpOthers bool
}

// Deadline is the earliest time to give up.
func (p Patience) Deadline() time.Time { return p.Since.Add(p.Limit) }

// GivesUp decides after a try that failed. A try is over if the driver answered it, or if a mistake kept it from being
// sent. Any other may still make something, and so is repeated without limit, as long as that holds up nobody.
func (p Patience) GivesUp(now time.Time, tryIsOver bool) bool {
	outOfTime := !now.Before(p.Deadline())
	return outOfTime && (tryIsOver || p.HoldsUpOthers)
}

// answeredPatience is how long a doubt holds up other objects if every call was answered, and the last not with Aborted.
// It leaves Kubernetes as long again to finish their deletion within two minutes.
const answeredPatience = time.Minute

// AfterAnswers returns the patience for such a doubt.
func (p Patience) AfterAnswers() Patience {
	p.Limit = min(p.Limit, answeredPatience)
	return p
}

// DismissHint says how to give up a record or a doubt at once.
func DismissHint(name string) string {
	return "To give it up now, run `kubectl outrigger dismiss " + name + "`"
}
