package driver

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"

	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

// Op is a kind of call that can be limited.
type Op string

// The operations, as flags name them.
const (
	OpCreate    Op = "create"
	OpDelete    Op = "delete"
	OpPublish   Op = "publish"
	OpUnpublish Op = "unpublish"
	OpExpand    Op = "expand"
	OpModify    Op = "modify"
	// OpSnapshot covers the polls for readiness too. Both kinds cover groups.
	OpSnapshot       Op = "snapshot"
	OpDeleteSnapshot Op = "delete-snapshot"
)

// Ops lists every Op.
func Ops() []Op {
	return []Op{OpCreate, OpDelete, OpPublish, OpUnpublish, OpExpand, OpModify, OpSnapshot, OpDeleteSnapshot}
}

// Limits protects the backend. A missing or zero entry is no limit.
type Limits struct {
	InFlight, PerSecond map[Op]float64
	// Adaptive also finds a limit on the calls in flight by itself.
	Adaptive bool
}

// opLimits are those of one Op.
type opLimits struct {
	// fixed is nil unless a flag limits the Op.
	fixed    *gate
	adaptive bool

	mu sync.Mutex
	// byClass has the adaptive limits, since classes can be different backends.
	byClass map[string]*gate
}

func (l Limits) perOp() map[Op]*opLimits {
	all := map[Op]*opLimits{}
	for _, op := range Ops() {
		all[op] = &opLimits{adaptive: l.Adaptive, byClass: map[string]*gate{}}
		g := &gate{limit: int(l.InFlight[op])}
		if rate := l.PerSecond[op]; rate > 0 {
			g.spacing = time.Duration(float64(time.Second) / rate)
		}
		if g.limit > 0 || g.spacing > 0 {
			all[op].fixed = g
		}
	}
	return all
}

// ofClass returns nil without an adaptive limit.
func (l *opLimits) ofClass(class string) *gate {
	if l == nil || !l.adaptive {
		return nil
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.forgetUnused()
	if l.byClass[class] == nil {
		l.byClass[class] = &gate{adaptive: &adaptiveLimit{limit: firstLimit}}
	}
	l.byClass[class].used = time.Now()
	return l.byClass[class]
}

// forgetUnused is for classes that may be gone. The caller holds l.mu.
func (l *opLimits) forgetUnused() {
	maps.DeleteFunc(l.byClass, func(_ string, g *gate) bool { return time.Since(g.used) > time.Hour })
}

// lowest is the limit of the class that has the least, or 0 for none.
func (l *opLimits) lowest() int {
	var limits []int
	if l.fixed != nil && l.fixed.limit > 0 {
		limits = append(limits, l.fixed.limit)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.forgetUnused()
	for _, g := range l.byClass {
		g.locked(func() { limits = append(limits, g.presentLimit()) })
	}
	if l.adaptive && len(l.byClass) == 0 {
		limits = append(limits, firstLimit)
	}
	if len(limits) == 0 {
		return 0
	}
	return slices.Min(limits)
}

// Slot is the room for one call. The zero value is under no limit.
type Slot struct {
	// Either gate may be nil.
	class, fixed *gate
}

// AwaitSlot waits until a call of the given kind may start; tenants take turns. The caller makes its
// last checks, calls, and then releases the slot. The call's timeout does not run meanwhile.
func (d *Driver) AwaitSlot(ctx context.Context, op Op, class, tenant string) (Slot, error) {
	limits := d.limits[op]
	if limits == nil {
		return Slot{}, nil
	}
	// In this order, so that a class which is held back takes up none of the others' room.
	slot := Slot{class: limits.ofClass(class), fixed: limits.fixed}
	if err := slot.class.enter(ctx, tenant); err != nil {
		return Slot{}, err
	}
	if err := slot.fixed.enter(ctx, tenant); err != nil {
		slot.class.leave()
		return Slot{}, err
	}
	return slot, nil
}

// Release ends the slot.
func (s Slot) Release() {
	s.fixed.leave()
	s.class.leave()
}

// Measure makes a call, and tells an adaptive limit how it went. Subject returns what could be to blame for an error.
func (s Slot) Measure(call func() error, subject func(error) string) (err error) {
	g := s.class
	if g == nil {
		return call()
	}
	start, inFlight := time.Now(), 0
	g.locked(func() {
		g.calling++
		inFlight = g.calling
	})
	defer g.locked(func() {
		g.calling--
		if wasSent := err == nil || CodeOf(err) != codes.OK; wasSent {
			g.adaptive.observe(sample{
				result: resultOf(err), took: time.Since(start), inFlight: inFlight, subject: subject(err), heldOthers: g.waiting.Len() > 0,
			})
		}
	})
	return call()
}

// A gate has either fixed limits or an adaptive one.
type gate struct {
	limit   int
	spacing time.Duration
	// used is guarded by the lock of its opLimits.
	used time.Time

	mu       sync.Mutex
	adaptive *adaptiveLimit
	// inFlight counts the slots that are taken, and calling those among them whose call has begun.
	inFlight, calling int
	next              time.Time
	timer             *time.Timer
	waiting           queue.Rotation[*ticket]
}

type ticket struct {
	granted   chan struct{}
	abandoned bool
}

// enter returns at once if there is no gate.
func (g *gate) enter(ctx context.Context, tenant string) error {
	if g == nil {
		return nil
	}
	t := &ticket{granted: make(chan struct{})}
	g.locked(func() { g.waiting.Push(tenant, t) })
	select {
	case <-t.granted:
		return nil
	case <-ctx.Done():
		g.locked(func() {
			select {
			case <-t.granted:
				g.inFlight--
			default:
				t.abandoned = true
			}
		})
		return ctx.Err()
	}
}

func (g *gate) leave() {
	if g != nil {
		g.locked(func() { g.inFlight-- })
	}
}

// presentLimit is 0 for none. The caller holds g.mu.
func (g *gate) presentLimit() int {
	if g.adaptive == nil {
		return g.limit
	}
	return g.adaptive.limit
}

// locked makes a change and then admits whoever may now enter.
func (g *gate) locked(change func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	change()
	for g.waiting.Len() > 0 && (g.presentLimit() == 0 || g.inFlight < g.presentLimit()) {
		if pause := time.Until(g.next); pause > 0 {
			if g.timer == nil {
				g.timer = time.AfterFunc(pause, func() { g.locked(func() { g.timer = nil }) })
			}
			return
		}
		if t := g.waiting.Pop(); !t.abandoned {
			g.inFlight++
			g.next = time.Now().Add(g.spacing)
			close(t.granted)
		}
	}
}

func resultOf(err error) result {
	switch code := CodeOf(err); {
	case err == nil:
		return succeeded
	case code == codes.DeadlineExceeded:
		return timedOut
	case code == codes.Unavailable || code == codes.ResourceExhausted:
		return refused
	}
	return failed
}

func registerLimits(registry prometheus.Registerer, all map[Op]*opLimits) {
	for op, limits := range all {
		if limits.fixed == nil && !limits.adaptive {
			continue
		}
		options := prometheus.GaugeOpts{
			Name: "outrigger_concurrency_limit", Help: "Calls that may be under way at once, in the class with the lowest limit. 0 is no limit.",
			ConstLabels: prometheus.Labels{"operation": string(op)},
		}
		registry.MustRegister(prometheus.NewGaugeFunc(options, func() float64 { return float64(limits.lowest()) }))
	}
}
