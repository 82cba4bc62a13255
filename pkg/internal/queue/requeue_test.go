package queue

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr/funcr"
	"k8s.io/klog/v2"
)

func TestAWaitFailsAfterItsTimeHoweverLongTheBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		var mu sync.Mutex
		var heard []string
		q := New(Config[string]{
			Workers: 1, Backoff: Backoff{time.Hour, time.Hour},
			Reconcile: func(context.Context, string) error {
				return awaiting(Requeue{State: Busy, Patience: 30 * time.Second})
			},
			OnError: func(_ context.Context, _ string, err error, _ time.Duration) {
				mu.Lock()
				defer mu.Unlock()
				heard = append(heard, fmt.Sprint(time.Since(began), " ", IsFailure(err)))
			},
		})
		go q.Run(t.Context(), t.Context())
		q.Add("a")
		time.Sleep(10 * time.Second)
		q.Wake("a") // resets the backoff, but not that time
		time.Sleep(followGap)
		mu.Lock()
		defer mu.Unlock()
		if want := []string{"0s false", "10s false", "30s true"}; !slices.Equal(heard, want) {
			t.Errorf("heard %q, want %q", heard, want)
		}
	})
}

func TestAtMostCapsTheBackoff(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		q, calls := start(t, func(*Queue[string], string) error { return awaiting(Requeue{MaxDelay: time.Second / 2}) })
		q.Add("a")
		if time.Sleep(9900 * time.Millisecond); calls() != 20 {
			t.Errorf("%d tries in 10 s, want 20", calls())
		}
	})
}

func TestNestedRequeuesAddTheirTopicsAndTheOutermostFieldWins(t *testing.T) {
	inner := &Requeue{State: Waiting, Err: errors.New("attached"), Hint: "inner", Topics: []string{"a"}, Delay: time.Second}
	got := RequeueOf(&Requeue{Err: fmt.Errorf("deleting: %w", inner), Hint: "outer", Topics: []string{"b"}})
	want := "deleting: attached outer [b a] 1s"
	if text := fmt.Sprint(got.Err, " ", got.Hint, " ", got.Topics, " ", got.Delay); text != want || got.State != Waiting {
		t.Errorf("got %q in state %d, want %q and Waiting", text, got.State, want)
	}
}

func TestAPollThatPanicsStopsNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		polls := []Poll{
			{Topic: "bad", Ready: func(context.Context) bool { panic("bad object") }},
			{Topic: "good", Ready: func(context.Context) bool { return true }},
		}
		q, calls := start(t, func(*Queue[string], string) error { return awaiting(Requeue{Polls: polls, Delay: time.Hour}) })
		q.Add("a")
		time.Sleep(1500 * time.Millisecond)
		if calls() != 2 {
			t.Errorf("%d reconciles, want 2", calls())
		}
	})
}

func TestEachReconcileLogsWithItsKey(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	var line string
	ctx = klog.NewContext(ctx, funcr.New(func(_, args string) { line = args }, funcr.Options{}))
	q := New(Config[string]{Name: "claims", Workers: 1, Reconcile: func(ctx context.Context, _ string) error {
		klog.FromContext(ctx).Info("Working")
		stop()
		return nil
	}})
	q.Add("shop/data")
	q.Run(ctx, ctx)
	if !strings.Contains(line, `"key"="shop/data"`) {
		t.Errorf("logged %s", line)
	}
}
