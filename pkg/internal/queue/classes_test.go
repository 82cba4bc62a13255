package queue

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestClassesThatHangLeaveWorkersForTheNext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var mu sync.Mutex
		begun := map[string]int{}
		classOf := func(key string) string { return strings.Split(key, "/")[0] }
		q := New(Config[string]{
			Workers: 16, Backoff: Backoff{time.Second, time.Minute}, Class: classOf,
			Reconcile: func(ctx context.Context, key string) error {
				mu.Lock()
				begun[classOf(key)]++
				mu.Unlock()
				if classOf(key) != "healthy" {
					<-ctx.Done()
				}
				return nil
			},
		})
		go q.Run(t.Context(), t.Context())
		for _, tc := range []struct {
			class string
			want  int
		}{{"first", 8}, {"second", 4}, {"third", 2}, {"healthy", 100}} {
			for i := range 100 {
				q.Add(fmt.Sprint(tc.class, "/", i))
			}
			synctest.Wait()
			if got := begun[tc.class]; got != tc.want {
				t.Errorf("%d keys of the %s class have begun, want %d", got, tc.class, tc.want)
			}
		}
	})
}

// triesOfWork returns how often each of some keys is tried in the ten minutes after a time, while the driver stays at work on all.
func triesOfWork(t *testing.T, keys int, after time.Duration) map[int]int {
	var mu sync.Mutex
	tries, start := map[int]int{}, time.Now()
	q := New(Config[int]{
		Workers: 10, Backoff: Backoff{time.Second, 5 * time.Minute},
		Reconcile: func(_ context.Context, key int) error {
			mu.Lock()
			defer mu.Unlock()
			if time.Since(start) > after {
				tries[key]++
			}
			return Retry(errors.New("at work")).FailAfter(time.Minute)
		},
	})
	ctx, stop := context.WithTimeout(t.Context(), after+10*time.Minute)
	defer stop()
	for key := range keys {
		q.Add(key)
	}
	q.Run(ctx, ctx)
	return tries
}

func TestWorkIsFollowedForAHundredKeysAndAnHour(t *testing.T) {
	for name, tc := range map[string]struct {
		keys     int
		after    time.Duration
		followed int
	}{
		"one key":       {1, 45 * time.Minute, 1},
		"too many keys": {150, 45 * time.Minute, 100},
		"for too long":  {1, time.Hour, 0},
	} {
		synctest.Test(t, func(t *testing.T) {
			followed := 0
			for _, tries := range triesOfWork(t, tc.keys, tc.after) {
				if tries >= 20 {
					followed++
				} else if tries > 3 {
					t.Errorf("%s: a key that is not followed had %d tries in ten minutes", name, tries)
				}
			}
			if followed != tc.followed {
				t.Errorf("%s: %d keys were tried twice a minute, want %d", name, followed, tc.followed)
			}
		})
	}
}
