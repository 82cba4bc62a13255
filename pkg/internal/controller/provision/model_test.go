package provision

import (
	"flag"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/reclaim"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/turn"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/test/fakeapi"
)

// The model check drives the real provisioner through random orders of replies, crashes, rollbacks, changes of class
// and node, deletions and namesakes, under each habit of a driver.
// Each write and each call is held until the model lets it through, so anything can come between two of them.
// A seed does not fix the order of goroutines: add -count 20 if a failure does not come back at once.

var (
	modelSeed  = flag.Int("model-seed", 0, "the first seed of the model check")
	modelSeeds = flag.Int("model-seeds", 6, "how many seeds the model check plays under each habit")
)

const (
	modelSteps = 150
	// faultSeeds is far more than any fault needs, since a seed does not fix the order of goroutines.
	faultSeeds = 2000
)

func TestNoOrderOfEventsLosesLeaksOrStrands(t *testing.T) {
	for _, h := range habits() {
		t.Run(string(h), func(t *testing.T) {
			for seed := *modelSeed; seed < *modelSeed+*modelSeeds; seed++ {
				if v := play(t, h, seed, fault{}); v.failure != "" {
					t.Fatalf("%s\n%s\nplay it again with -model-seed=%d -model-seeds=1", strings.Join(v.log, "\n"), v.failure, seed)
				}
			}
		})
	}
}

// fault changes what the provisioner is built from, or one of its parts before each term.
type fault struct {
	env         func(*role.Env)
	journal     func(*journal.Config)
	provisioner func(*provisioner)
}

func TestTheModelCheckFindsAFaultThatIsPutBack(t *testing.T) {
	withoutJournal := fault{journal: func(c *journal.Config) { c.Store = nil }}
	ofElection := func(edit func(*journal.Election)) fault {
		return fault{journal: func(c *journal.Config) {
			if c.Election != nil {
				edit(c.Election)
			}
		}}
	}
	for name, tc := range map[string]struct {
		habit   habit
		fault   fault
		finding string
	}{
		"a claim marks no earlier PV": {dirPerClaim, fault{provisioner: blindSuccessors}, "lost"},
		"a deletion does not wait for a create": {namedHandle, fault{provisioner: func(p *provisioner) {
			p.orphans.Creator.Turns = turn.NewGate(lateCallWait, p.signal)
		}}, "lost"},
		"a claim does not wait for a late delete": {dirPerClaim, fault{env: func(env *role.Env) { env.LateCallWait = 0 }}, "lost"},
		"a deletion does not wait for a late create": {wellBehaved, fault{provisioner: func(p *provisioner) {
			p.records.LateCreates = call.NewLate(0)
		}}, "leaked"},
		"a rollback is ignored":      {wellBehaved, ofElection(func(e *journal.Election) { e.Since = 0 }), "lost"},
		"a crash counts as one":      {wellBehaved, ofElection(func(e *journal.Election) { e.Since = e.Transitions }), "retained"},
		"a crash forgets a record":   {wellBehaved, withoutJournal, "leaked"},
		"a name is sent again":       {zonalNames, withoutJournal, "second request"},
		"no record is ever given up": {abortedForAll, fault{env: func(env *role.Env) { env.GiveUpAfter = time.Hour }}, "still open"},
		"giving up is silent": {quotaAfterFail, fault{provisioner: func(p *provisioner) {
			p.orphans.Warner.Events = report.NewEvents(fakeapi.New(t).Client.CoreV1(), "", "")
		}}, "leaked"},
	} {
		t.Run(name, func(t *testing.T) {
			for seed := range faultSeeds {
				if v := play(t, tc.habit, seed, tc.fault); strings.Contains(v.failure, tc.finding) {
					t.Logf("seed %d: %s", seed, v.failure)
					return
				}
			}
			t.Errorf("no seed fails with %q", tc.finding)
		})
	}
}

// blindSuccessors shows a claim no PV that has come before it.
func blindSuccessors(p *provisioner) {
	env := *p.env
	env.Cluster = cluster.New(p.cluster.Client, p.cluster.Secrets, p.cluster.Scope)
	p.orphans.Creator.Successors = reclaim.New(reclaim.Config{Env: &env, Turns: p.turns}).Successors()
}

// inWorld runs a test in a bubble, where time passes only while everything waits.
func inWorld(t *testing.T, s setup, random *rand.Rand, test func(*world)) (v verdict) {
	klog.SetLogger(logr.Discard())
	defer klog.ClearLogger()
	// One of these sleeps until a moment after the last error, which by a bubble's clock is years away.
	handlers := utilruntime.ErrorHandlers
	utilruntime.ErrorHandlers = nil
	defer func() { utilruntime.ErrorHandlers = handlers }()
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, s, random)
		test(w)
		v = w.verdict
	})
	return v
}

func play(t *testing.T, h habit, seed int, f fault) verdict {
	random := rand.New(rand.NewPCG(uint64(seed), uint64(slices.Index(habits(), h))))
	s := setup{habit: h, fault: f, journaled: seed%5 != 4, elected: random.IntN(3) > 0}
	s.extraMetadata = h.sharesDirs() || random.IntN(3) > 0
	s.plain = !h.sharesDirs() && seed%2 == 1
	return inWorld(t, s, random, func(w *world) {
		w.logf("journaled: %t, elected: %t, plain: %t", s.journaled, s.elected, s.plain)
		w.makeTrouble()
		w.calmDown()
		w.runUntil(giveUpAfter/2, func() bool { return !slices.ContainsFunc(w.claims, (*modelClaim).waits) })
		w.judgeClaims()
		for _, claim := range filter(w.claims, (*modelClaim).waits) {
			w.deleteClaim(claim)
		}
		w.runFor(2 * callTimeout)
		w.runUntil(giveUpAfter+time.Minute, func() bool { return w.openRecords() == 0 && !slices.ContainsFunc(w.pvs, (*modelPV).isDue) })
		w.runFor(2 * callTimeout)
		w.judgeEnd()
	})
}

// makeTrouble gives each run a mix of its own, since a rare order needs some events often and the others not at all.
func (w *world) makeTrouble() {
	w.odds = odds{
		accident: pick(w, []int{2, 3, 6}), lostWrite: pick(w, []int{0, 0, 20}),
		unluckyClaim: pick(w, []int{0, 0, 2}), busyBackend: pick(w, []int{0, 1, 2}),
	}
	w.accidents = pick(w, [][]accident{
		{failsBefore, failsAfter, lostBefore, lostAfter, landsLate, answersLate, tooSmall},
		{failsBefore, failsAfter, tooSmall},
		{landsLate, answersLate},
	})
	names := pick(w, [][]string{{"data"}, {"data"}, {"data", "logs"}})
	clones := pick(w, []int{0, 0, 2})
	var events []func()
	add := func(weight int, event func()) { events = append(events, slices.Repeat([]func(){event}, weight)...) }
	perhaps := func(weight int, event func()) { add(weight*w.random.IntN(2), event) }

	add(40, func() { w.serveOne() })
	add(12, func() { _ = w.syncVolume() || w.schedule() })
	add(12, w.tick)
	add(4, func() { w.runFor(time.Duration(1+w.random.IntN(12)) * time.Second) })
	add(30, w.startTerm)
	again := func() { w.makeClaimAgain(pick(w, names), w.oneIn(clones)) }
	add(pick(w, []int{1, 5}), again)
	perhaps(4, func() { again(); w.runFor(2 * callTimeout) })
	add(1, w.deleteAnyClaim)
	perhaps(3, w.deleteAnyClaim)
	perhaps(5, w.crash)
	perhaps(3, w.retainVolume)
	perhaps(4, func() { again(); w.afterNextPV(w.retainVolume) })
	perhaps(2, w.tidyUp)
	perhaps(2, w.changeClass)
	perhaps(2, w.moveClaim)
	perhaps(2, w.lagWatch)
	perhaps(1, w.restartNode)
	perhaps(1, w.bindClaimElsewhere)
	perhaps(1, func() { w.refusesPVs, w.backend.sourceGone = w.oneIn(3), w.oneIn(3) })
	if !w.plain {
		perhaps(2, w.rollBack)
		perhaps(4, func() { again(); w.afterNextPV(w.rollBack) })
	}
	for step := 0; step < modelSteps && w.failure == ""; step++ {
		nextMoment()
		pick(w, events)()
	}
}

// calmDown ends every fault, so that each claim could be served.
func (w *world) calmDown() {
	w.logf("all is calm")
	w.odds, w.refusesPVs, w.backend.sourceGone = odds{}, false, false
	// A disk that is too small or has used up the quota can be in the way until the request changes.
	isInTheWay := func(d *disk) bool { return d.tooSmall || d.failed && w.habit == quotaAfterFail }
	if w.class == nil || w.class.Parameters["edition"] == typo || slices.ContainsFunc(w.backend.disks, isInTheWay) {
		w.putClass("last", reclaimDelete)
	}
	for _, claim := range w.claims {
		claim.failsUntil = time.Time{}
		if claim.waits() && claim.node == fullZone {
			w.selectNode(claim, "a")
		}
	}
	w.startTerm()
}
