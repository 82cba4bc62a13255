package call

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

func TestWhatAnErrorProves(t *testing.T) {
	for want, all := range map[Outcome][]codes.Code{
		InDoubt:  {codes.DeadlineExceeded, codes.Canceled, codes.Unavailable, codes.Aborted},
		Refused:  {codes.InvalidArgument, codes.OutOfRange, codes.ResourceExhausted, codes.NotFound},
		Unproven: {codes.Internal, codes.Unknown, codes.AlreadyExists, codes.PermissionDenied, codes.FailedPrecondition},
	} {
		for _, code := range all {
			if got := OutcomeOf(fmt.Errorf("wrapped: %w", &driver.Error{Code: code})); got != want {
				t.Errorf("%s is outcome %d, want %d", code, got, want)
			}
		}
	}
	if got := OutcomeOf(new(driver.DownError)); got != NotSent {
		t.Errorf("a driver that is down is outcome %d", got)
	}
}

// oneSecret is an API server with at most one Secret.
type oneSecret struct {
	typedcorev1.SecretInterface
	password string
}

func (s *oneSecret) Secrets(string) typedcorev1.SecretInterface { return s }

func (s *oneSecret) Get(_ context.Context, name string, _ metav1.GetOptions) (*corev1.Secret, error) {
	if s.password == "" {
		return nil, apierrors.NewNotFound(corev1.Resource("secrets"), name)
	}
	return &corev1.Secret{Data: map[string][]byte{"password": []byte(s.password)}}, nil
}

func planFor(purpose Purpose) Plan {
	return Plan{Secret: &corev1.SecretReference{Namespace: "tenant", Name: "key"}, Purpose: purpose}
}

func TestWhatACallDoesWhenItsSecretIsGone(t *testing.T) {
	const waits = "waits"
	for _, tc := range []struct {
		purpose Purpose
		wasRead bool
		want    string
	}{
		{Provide, true, waits},
		{Provide, false, waits},
		{CleanUp, true, "old"},
		{CleanUp, false, waits},
		{Delete, true, "old"},
		{Delete, false, ""},
	} {
		synctest.Test(t, func(t *testing.T) {
			api := &oneSecret{password: "old"}
			caller := Caller{Secrets: cluster.NewSecrets(t.Context(), api, time.Second)}
			if tc.wasRead {
				if _, err := caller.Prepare(t.Context(), planFor(Provide)); err != nil {
					t.Fatal(err)
				}
			}
			api.password = ""
			time.Sleep(time.Minute)

			got := waits
			if prepared, err := caller.Prepare(t.Context(), planFor(tc.purpose)); err == nil {
				got = prepared.Secrets["password"]
			}
			if got != tc.want {
				t.Errorf("%+v: got %q", tc, got)
			}
		})
	}
}

func TestAFailedCallIsWokenByAChangeOfItsSecret(t *testing.T) {
	api := &oneSecret{}
	prepared, err := Caller{Secrets: cluster.NewSecrets(t.Context(), api, 0)}.Prepare(t.Context(), planFor(Delete))
	if err != nil {
		t.Fatal(err)
	}
	failure := prepared.Failure(&driver.Error{Call: "DeleteVolume", Code: codes.Unauthenticated})
	if !strings.Contains(failure.Error(), "called without credentials") {
		t.Errorf("the error is %q", failure)
	}
	if failure.Polls[0].Ready(t.Context()) {
		t.Error("it is woken with no change")
	}
	api.password = "new"
	if !failure.Polls[0].Ready(t.Context()) {
		t.Error("it is not woken by the new Secret")
	}
}

func TestWhichFailuresAwaitTheBackend(t *testing.T) {
	for _, tc := range []struct {
		op     driver.Op
		code   codes.Code
		state  queue.State
		awaits bool
	}{
		{driver.OpCreate, codes.Aborted, queue.Busy, false},
		{driver.OpCreate, codes.Internal, queue.Failed, true},
		{driver.OpCreate, codes.InvalidArgument, queue.Failed, false},
		{driver.OpPublish, codes.Internal, queue.Failed, false},
		{driver.OpPublish, codes.Unavailable, queue.Failed, true},
	} {
		got := queue.RequeueOf((&Call{plan: Plan{Op: tc.op}}).Failure(&driver.Error{Code: tc.code}))
		if got.State != tc.state || slices.Contains(got.Topics, queue.TopicBackend) != tc.awaits {
			t.Errorf("%+v: got %+v", tc, got)
		}
	}
}

func TestAbortedIsAFailureOnceItHasLasted(t *testing.T) {
	for _, op := range driver.Ops() {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			heard := make(chan string, 10)
			q := queue.New(queue.Config[string]{
				Workers: 1, Backoff: queue.Backoff{Start: time.Hour, Max: time.Hour},
				Reconcile: func(context.Context, string) error {
					return (&Call{plan: Plan{Op: op}}).Failure(&driver.Error{Code: codes.Aborted})
				},
				OnError: func(_ context.Context, _ string, err error, _ time.Duration) {
					heard <- fmt.Sprintf("%s after %s, failure: %t", driver.CodeOf(err), time.Since(began), queue.IsFailure(err))
				},
			})
			go q.Run(t.Context(), t.Context())
			q.Add("a")
			time.Sleep(abortedPatience + time.Second)
			if first := <-heard; first != "Aborted after 0s, failure: false" {
				t.Errorf("%s: heard %q first", op, first)
			}
			if followed := <-heard; !strings.HasSuffix(followed, "failure: false") {
				t.Errorf("%s: heard %q next", op, followed)
			}
			if last := <-heard; last != "Aborted after 30s, failure: true" {
				t.Errorf("%s: heard %q last", op, last)
			}
		})
	}
}

func TestHowLongACallMayStillLand(t *testing.T) {
	const wait, sinceStart = time.Minute, 10 * time.Second
	for name, tc := range map[string]struct {
		story func(*Late)
		want  time.Duration
	}{
		"it succeeded":              {func(l *Late) { l.Note("a", nil) }, 0},
		"it was refused":            {func(l *Late) { l.Note("a", &driver.Error{Code: codes.NotFound}) }, 0},
		"it timed out":              {func(l *Late) { l.Note("a", &driver.Error{Code: codes.DeadlineExceeded}) }, wait},
		"it was for another key":    {func(l *Late) { l.Expect("b") }, 0},
		"it was the last leader's":  {func(l *Late) { l.Inherit("a") }, wait - sinceStart},
		"both leaders made one":     {func(l *Late) { l.Expect("a"); l.Inherit("a") }, wait},
		"its end was stored":        {func(l *Late) { l.InheritUntil("a", time.Now().Add(time.Second)) }, time.Second},
		"its stored end was edited": {func(l *Late) { l.InheritUntil("a", time.Now().Add(time.Hour)) }, wait - sinceStart},
		"it was cut short":          {func(l *Late) { l.Expect("a"); l.Shorten("a", time.Second) }, time.Second},
		"no cut makes it longer":    {func(l *Late) { l.Expect("a"); l.Shorten("a", time.Hour) }, wait},
		"no end was stored":         {func(l *Late) { l.InheritUntil("a", time.Time{}) }, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			late := NewLate(wait)
			time.Sleep(sinceStart)
			tc.story(late)
			if got := queue.RequeueOf(late.Await("a", "it may land")).Delay; got != tc.want {
				t.Errorf("%s: the wait is %s, want %s", name, got, tc.want)
			}
			time.Sleep(tc.want)
			if err := late.Await("a", "it may land"); err != nil {
				t.Errorf("%s: the wait has no end", name)
			}
		})
	}
}

func TestTheEndOfAWaitIsRememberedForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		late := NewLate(time.Hour)
		late.Expect("a")
		end := time.Now().Add(time.Hour)
		time.Sleep(time.Hour + remembered)
		late.Expect("b")
		if got := late.Until("a"); !got.Equal(end) {
			t.Errorf("it ended at %s, want %s", got, end)
		}
		time.Sleep(2 * remembered)
		late.Expect("b")
		if !late.Until("a").IsZero() {
			t.Error("it is never forgotten")
		}
	})
}

func TestTheLastTermsCallsEndOneWaitAfterTheStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		late := NewLate(time.Minute)
		for _, want := range []time.Duration{20 * time.Second, 0} {
			time.Sleep(40 * time.Second)
			if got := late.LeftOfLastTerm(); got != want {
				t.Errorf("%s are left, want %s", got, want)
			}
		}
	})
}

func TestWhenACallIsGivenUp(t *testing.T) {
	for _, tc := range []struct {
		after                          time.Duration
		tryIsOver, holdsUpOthers, want bool
	}{
		{time.Minute, true, true, false},
		{time.Hour, true, false, true},
		{1000 * time.Hour, false, false, false},
		{time.Hour, false, true, true},
	} {
		patience := Patience{Since: time.Unix(0, 0), Limit: time.Hour, HoldsUpOthers: tc.holdsUpOthers}
		if got := patience.GivesUp(patience.Since.Add(tc.after), tc.tryIsOver); got != tc.want {
			t.Errorf("%+v: got %t", tc, got)
		}
	}
}

func TestOnlyACallWithoutAnAnswerMayLandLate(t *testing.T) {
	for name, tc := range map[string]struct {
		err  error
		want bool
	}{
		"it succeeded":           {nil, false},
		"it was not sent":        {new(driver.DownError), false},
		"it timed out":           {&driver.Error{Code: codes.DeadlineExceeded, Unanswered: true}, true},
		"its connection broke":   {&driver.Error{Code: codes.Unavailable, Unanswered: true}, true},
		"its backend timed out":  {&driver.Error{Code: codes.DeadlineExceeded}, true},
		"its backend is away":    {&driver.Error{Code: codes.Unavailable}, false},
		"an earlier one is busy": {&driver.Error{Code: codes.Aborted}, false},
		"it failed":              {&driver.Error{Code: codes.Internal}, false},
	} {
		if got := MayLandLate(tc.err); got != tc.want {
			t.Errorf("%s: got %t", name, got)
		}
	}
}

func TestAHintGoesByTheCause(t *testing.T) {
	for _, tc := range []struct {
		plan        Plan
		code        codes.Code
		words, want string
	}{
		{Plan{Op: driver.OpSnapshot}, codes.Internal, "provided secret is empty", "name it in the snapshot's class"},
		{planFor(Provide), codes.InvalidArgument, "bad credentials", "Secret tenant/key"},
		{planFor(Provide), codes.PermissionDenied, "no", "Secret tenant/key"},
		{Plan{Op: driver.OpCreate}, codes.Internal, "pool (fast) not found", "what the StorageClass or the data source names"},
		{Plan{Op: driver.OpCreate}, codes.InvalidArgument, "bad type", "Compare the StorageClass"},
		{Plan{Op: driver.OpExpand, IfInvalid: "Lower it"}, codes.OutOfRange, "too large", "Lower it"},
		{Plan{Op: driver.OpCreate}, codes.Aborted, "pending", "If this does not end"},
		{Plan{Op: driver.OpCreate}, codes.ResourceExhausted, "full", "Free some capacity"},
		{Plan{Op: driver.OpCreate}, codes.Internal, "oops", ""},
	} {
		got := hintFor(tc.plan, &driver.Error{Code: tc.code, Message: tc.words})
		if !strings.Contains(got, tc.want) || tc.want == "" && got != "" {
			t.Errorf("%s %q: the hint is %q, want %q in it", tc.code, tc.words, got, tc.want)
		}
	}
}
