package queue

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
)

// Requeue is the retry contract of every reconciler. What a reconciler returns decides what happens to its key:
//
//   - nil: the key is forgotten, and its backoff with it.
//   - A plain error: a Warning, and another try after the backoff. A Conflict counts as a Race.
//   - The result of Retry, Wait or Race: the same, with the differences that they and the methods below give.
//
// The backoff doubles with each try. Only Queue.Wake, a topic or a poll resets it.
//
// Requeues can wrap each other, with any errors between them. Their topics and polls add up.
// For everything else, the outermost one that sets it wins.
type Requeue struct {
	State State
	// Err is what went wrong or is awaited, in words for a user.
	Err error

	// The method that sets each of these says what it means.
	Hint, Cause               string
	Topics                    []string
	Polls                     []Poll
	Delay, MaxDelay, Patience time.Duration
	KeepsBackoff              bool
}

// Retry is a failure, unless err is a wait or a race already.
func Retry(err error) *Requeue { return &Requeue{Err: err} }

// Wait is for something that is expected, and that costs nothing to look at again.
func Wait(err error) *Requeue { return &Requeue{State: Waiting, Err: err} }

// Race is for a cache that is about to catch up.
func Race(err error) *Requeue { return &Requeue{State: Raced, Err: err} }

// Retryf is Retry for the error that fmt.Errorf makes.
func Retryf(format string, args ...any) *Requeue { return Retry(fmt.Errorf(format, args...)) }

// Waitf is Wait for the error that fmt.Errorf makes.
func Waitf(format string, args ...any) *Requeue { return Wait(fmt.Errorf(format, args...)) }

// Racef is Race for the error that fmt.Errorf makes.
func Racef(format string, args ...any) *Requeue { return Race(fmt.Errorf(format, args...)) }

// ShowAs changes what a user sees.
func (r *Requeue) ShowAs(state State) *Requeue {
	r.State = state
	return r
}

// WithHint says what a user can do, as a sentence without its full stop.
func (r *Requeue) WithHint(hint string) *Requeue {
	r.Hint = hint
	return r
}

// WithCause says for programs what went wrong: a value of wellknown.AnnCause.
func (r *Requeue) WithCause(cause string) *Requeue {
	r.Cause = cause
	return r
}

// WakeOn retries the key as soon as one of the topics is signalled.
func (r *Requeue) WakeOn(topics ...string) *Requeue {
	r.Topics = append(r.Topics, topics...)
	return r
}

// Poll retries the key as soon as one of the polls is ready.
func (r *Requeue) Poll(polls ...Poll) *Requeue {
	r.Polls = append(r.Polls, polls...)
	return r
}

// After replaces the backoff. A negative time means at once.
func (r *Requeue) After(delay time.Duration) *Requeue {
	r.Delay = delay
	return r
}

// AtMost caps the backoff. A negative time means at once.
func (r *Requeue) AtMost(delay time.Duration) *Requeue {
	r.MaxDelay = delay
	return r
}

// FailAfter is for work that may still be under way. It is asked about at least every half minute, and the
// State turns into Failed once such results have followed each other for this long.
func (r *Requeue) FailAfter(patience time.Duration) *Requeue {
	r.Patience = patience
	return r
}

// KeepBackoff neither raises nor resets the backoff. The key waits for a wake-up, or else for the longest delay.
func (r *Requeue) KeepBackoff() *Requeue {
	r.KeepsBackoff = true
	return r
}

// State says what a user sees of a Requeue, and how soon it is tried again.
type State int

const (
	// Failed is a Warning that gives the time of the next try. It is the default.
	Failed State = iota + 1
	// Busy is a Normal event that gives the time of the next try. It is for a wait whose every try costs a call.
	Busy
	// Waiting is a Normal event.
	Waiting
	// Deferred shows nothing.
	Deferred
	// Raced shows nothing, and retries after 50 ms, on a backoff of its own.
	Raced
)

func (r *Requeue) Error() string { return r.Err.Error() }
func (r *Requeue) Unwrap() error { return r.Err }

// RequeueOf returns what an error asks for, with all the Requeues in it merged.
func RequeueOf(err error) Requeue {
	merged := Requeue{Err: err}
	for next := (*Requeue)(nil); errors.As(err, &next); err = next.Err {
		merged.State = cmp.Or(merged.State, next.State)
		merged.Hint = cmp.Or(merged.Hint, next.Hint)
		merged.Cause = cmp.Or(merged.Cause, next.Cause)
		merged.Topics = append(merged.Topics, next.Topics...)
		merged.Polls = append(merged.Polls, next.Polls...)
		merged.Delay = cmp.Or(merged.Delay, next.Delay)
		merged.MaxDelay = cmp.Or(merged.MaxDelay, next.MaxDelay)
		merged.Patience = cmp.Or(merged.Patience, next.Patience)
		merged.KeepsBackoff = merged.KeepsBackoff || next.KeepsBackoff
	}
	if merged.State == 0 && apierrors.IsConflict(merged.Err) {
		merged.State = Raced
	}
	merged.State = cmp.Or(merged.State, Failed)
	return merged
}

// IsFailure reports whether an error is shown as a Warning.
func IsFailure(err error) bool { return err != nil && RequeueOf(err).State == Failed }

// isIdleWait reports whether nothing is wrong, and another look would cost nothing.
func (r *Requeue) isIdleWait() bool { return r.State == Waiting || r.State == Raced }

func (r *Requeue) topics() []string {
	topics := append([]string(nil), r.Topics...)
	for _, poll := range r.Polls {
		topics = append(topics, poll.Topic)
	}
	return topics
}
