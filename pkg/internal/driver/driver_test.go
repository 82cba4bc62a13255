package driver

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

func TestADriverThatEchoesASecretIsRedacted(t *testing.T) {
	secrets := map[string]string{"password": "hunter\"2\n", "longer": "hunter\"2\nand more", "port": "1"}
	for text, want := range map[string]string{
		"bad hunter\"2 for user 1": "bad *** for user 1",
		`bad "hunter\"2\n"`:        `bad "***"`,
		"Basic aHVudGVyIjIK":       "Basic ***",
		"68756e74657222320a":       "***",
		"hunter\"2\nand more":      "***",
	} {
		if got := redact(text, secrets); got != want {
			t.Errorf("redact(%q) = %q, want %q", text, got, want)
		}
	}
}

func TestSocketPath(t *testing.T) {
	for address, want := range map[string]string{
		"/csi/csi.sock": "/csi/csi.sock", "unix:///csi/csi.sock": "/csi/csi.sock", "unix:/csi/csi.sock": "/csi/csi.sock",
		"": "", "tcp://localhost:1": "", "$(ADDRESS)": "",
	} {
		if got, err := SocketPath(address); got != want || (err == nil) != (want != "") {
			t.Errorf("SocketPath(%q) = %q, %v", address, got, err)
		}
	}
}

func TestSlotsKeepTheLimitsAndTenantsTakeTurns(t *testing.T) {
	for name, limits := range map[string]Limits{
		"in flight":  {InFlight: map[Op]float64{OpCreate: 1}},
		"per second": {PerSecond: map[Op]float64{OpCreate: 1}},
	} {
		synctest.Test(t, func(t *testing.T) {
			d, start := &Driver{Connection: &Connection{limits: limits.perOp()}}, time.Now()
			var mu sync.Mutex
			var got []string
			var calls sync.WaitGroup
			for _, tenant := range []string{"a", "a", "a", "a", "impatient", "b"} {
				calls.Go(func() {
					ctx, cancel := context.WithCancel(t.Context())
					defer cancel()
					if tenant == "impatient" {
						cancel()
					}
					slot, err := d.AwaitSlot(ctx, OpCreate, "class", tenant)
					if err != nil {
						return
					}
					mu.Lock()
					got = append(got, fmt.Sprint(tenant, " ", time.Since(start)))
					mu.Unlock()
					time.Sleep(time.Second)
					slot.Release()
				})
				synctest.Wait()
			}
			calls.Wait()
			if want := []string{"a 0s", "a 1s", "b 2s", "a 3s", "a 4s"}; !slices.Equal(got, want) {
				t.Errorf("%s: calls began %v, want %v", name, got, want)
			}
		})
	}
}

func TestOnlyAValueThatTheRequestShowsAnywayStaysInAnError(t *testing.T) {
	secrets := map[string]string{"userID": "kubernetes", "userKey": "hunter22"}
	request := &csi.CreateVolumeRequest{Parameters: map[string]string{"pool": "kubernetes", "note": "hunter22"}, Secrets: secrets}
	const want = "pool kubernetes not found, with key ***"
	if got := redact("pool kubernetes not found, with key hunter22", notShownBy(request, secrets)); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestAClassAtItsAdaptiveLimitHoldsBackNoOther(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limits := Limits{Adaptive: true, InFlight: map[Op]float64{OpCreate: firstLimit + 1}}
		d := &Driver{Connection: &Connection{limits: limits.perOp()}}
		var mu sync.Mutex
		admitted := map[string]int{}
		for _, class := range append(slices.Repeat([]string{"dead"}, 2*firstLimit), "healthy") {
			go func() {
				if _, err := d.AwaitSlot(t.Context(), OpCreate, class, "tenant"); err == nil {
					mu.Lock()
					defer mu.Unlock()
					admitted[class]++
				}
			}()
			synctest.Wait()
		}
		if admitted["dead"] != firstLimit || admitted["healthy"] != 1 {
			t.Errorf("admitted %v", admitted)
		}
	})
}
