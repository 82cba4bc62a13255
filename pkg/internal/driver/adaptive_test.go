package driver

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"
)

// backend answers a call that starts with so many in flight.
type backend func(random *rand.Rand, inFlight int) sample

func TestTheAdaptiveLimitSettlesWhereTheBackendDoes(t *testing.T) {
	const call = 2 * time.Second
	healthy := func(*rand.Rand, int) sample { return sample{took: call} }
	troubled := func(share float64, trouble sample) backend {
		return func(random *rand.Rand, _ int) sample {
			if random.Float64() < share {
				return trouble
			}
			return sample{took: call}
		}
	}
	pastTwenty := func(result result) backend {
		return func(_ *rand.Rand, inFlight int) sample {
			if inFlight > 20 {
				return sample{result: result}
			}
			return sample{took: call}
		}
	}
	queues := func(_ *rand.Rand, inFlight int) sample { return sample{took: call * time.Duration((inFlight+19)/20)} }
	differs := func(random *rand.Rand, _ int) sample {
		return sample{took: time.Duration(1+random.IntN(30)) * time.Second}
	}
	for name, tc := range map[string]struct {
		backend
		least, most int
	}{
		"it takes any load":      {healthy, MaxAdaptiveLimit, MaxAdaptiveLimit},
		"its calls differ":       {differs, 80, MaxAdaptiveLimit},
		"it queues past 20":      {queues, 20, 60},
		"it refuses past 20":     {pastTwenty(refused), 18, 30},
		"it times out past 20":   {pastTwenty(timedOut), 12, 30},
		"one node is full":       {troubled(0.4, sample{result: refused, subject: "node"}), MaxAdaptiveLimit, MaxAdaptiveLimit},
		"some claims are broken": {troubled(0.4, sample{result: failed}), MaxAdaptiveLimit, MaxAdaptiveLimit},
	} {
		for seed := range uint64(20) {
			if got := meanLimit(tc.backend, rand.New(rand.NewPCG(seed, 0))); got < tc.least || got > tc.most {
				t.Errorf("%s, seed %d: the limit is about %d, want from %d to %d", name, seed, got, tc.least, tc.most)
			}
		}
	}
}

func TestABacklogRaisesTheLimitOnlyOnceTheLastCallsHaveAnswered(t *testing.T) {
	a := &adaptiveLimit{limit: firstLimit}
	answer := func(from, to int) {
		for inFlight := from; inFlight <= to; inFlight++ {
			a.observe(sample{took: 2 * time.Second, inFlight: inFlight, heldOthers: true})
		}
	}
	if answer(1, 20); a.limit != backlogLimit {
		t.Errorf("the limit is %d after a fifth of the calls, want %d", a.limit, backlogLimit)
	}
	if answer(21, firstLimit); a.limit <= firstLimit {
		t.Errorf("the limit is %d after all calls, want more than %d", a.limit, firstLimit)
	}
}

// meanLimit sends waves that fill the limit, and averages over the later ones.
func meanLimit(answer backend, random *rand.Rand) (sum int) {
	const waves = 60
	a := &adaptiveLimit{limit: firstLimit}
	for wave := range waves {
		for i := range a.limit {
			s := answer(random, i+1)
			s.inFlight, s.heldOthers = i+1, true
			if s.subject == "" {
				s.subject = fmt.Sprint(wave, i)
			}
			a.observe(s)
		}
		if wave >= waves/2 {
			sum += a.limit
		}
	}
	return sum / (waves / 2)
}
