// Package turn keeps apart the creation and the deletion of one place (gate.go), and the copies of one source
// (sources.go). It blocks nobody: whoever has to wait gets a queue.Requeue, and is woken when it is their turn.
//
// A create holds its place from its call until its PV is in the cache. A deletion enters before its last look
// at that cache. So either the deletion sees the new PV, or one of the two waits for the other.
package turn

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
)

const (
	// quiet is how long a wait may take before it is worth an event.
	quiet = 2 * time.Second
	// lookAgain is for a wake-up that was missed.
	lookAgain = time.Minute
	// afterSuccess is the most that a deletion without an answer still holds up a create once its retry has succeeded.
	afterSuccess = 10 * time.Second
	// yield is how long a deletion that never gets an answer leaves to the creates that have waited for it.
	yield = time.Second
)

const callEnds = "That ends with its call, within --timeout"

// Gate works for one term.
type Gate struct {
	signal func(topic string)
	// Both go by a volume's name.
	lateCreates, lateDeletes *call.Late

	mu        sync.Mutex
	creates   map[string]*create
	deletions map[string]*deletion
}

type create struct {
	Create
	calling, holding bool
	since            time.Time
	// erased are the places that were deleted during its call. spoilt says that its volume may have been among them.
	erased []sharing.Place
	spoilt bool
	// awaited says that someone is to be woken.
	awaited bool
}

type deletion struct {
	Deletion
	calling bool
	since   time.Time
	// unanswered counts its calls that may still be running. erasing says that the driver has since answered that one is.
	unanswered       int
	erasing, awaited bool
	// succeeded says that the volume is gone, and calledOff that no further try will come.
	succeeded, calledOff bool
}

// NewGate returns a Gate that wakes those who wait through signal.
func NewGate(lateCallWait time.Duration, signal func(topic string)) *Gate {
	return &Gate{
		signal: signal, lateCreates: call.NewLate(lateCallWait), lateDeletes: call.NewLate(lateCallWait),
		creates: map[string]*create{}, deletions: map[string]*deletion{},
	}
}

// Topic is signalled when a call for a volume has ended, if anyone waits for that.
func Topic(volume string) string { return "turn/" + volume }

// Wait is the wait for a volume's turn to end. It shows nothing during the first moments of that turn.
func Wait(volume string, since time.Time, wait *queue.Requeue) error {
	delay := cmp.Or(wait.Delay, lookAgain)
	wait = wait.WakeOn(Topic(volume))
	if left := quiet - time.Since(since); left > 0 {
		return wait.ShowAs(queue.Raced).After(min(left, delay))
	}
	return wait.ShowAs(queue.Waiting).After(delay)
}

// MayCreate returns nil unless a deletion is under way that could erase what a create makes.
func (g *Gate) MayCreate(c Create) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.mayCreate(c)
}

func (g *Gate) mayCreate(c Create) error {
	for name, d := range g.deletions {
		if !d.calling && !d.erasing && time.Since(g.lateDeletes.Until(name)) > lookAgain {
			delete(g.deletions, name)
		}
		if wait := d.holdsUp(c, g.lateDeletes.Left(name)); wait != nil {
			d.awaited = true
			return Wait(name, d.since, wait)
		}
	}
	return nil
}

// holdsUp takes how long a call of d may still land.
func (d *deletion) holdsUp(c Create, left time.Duration) *queue.Requeue {
	const mayErase = "the deletion of volume %s could erase this claim's storage, and "
	switch {
	case !d.Meets(c):
		return nil
	case d.calling:
		return queue.Retryf(mayErase+"is under way", d.Volume).WithHint(callEnds)
	case d.erasing && d.endangers(c):
		return queue.Retryf(mayErase+"the driver says that it is still at work", d.Volume).
			WithHint("The claim gets its volume when that ends; if the driver is stuck, restart it")
	case left > 0 && (!d.succeeded || d.endangers(c)):
		return queue.Retryf(mayErase+"could still take effect, so this one waits for --late-call-wait", d.Volume).
			WithHint(call.LateHint).
			After(left)
	}
	return nil
}

// BeginCreate returns nil if the call may start. EndCreate must then follow.
func (g *Gate) BeginCreate(c Create) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	next := &create{Create: c, calling: true, since: time.Now()}
	if last := g.creates[c.Volume]; last != nil {
		next.awaited = last.awaited
		if last.Place.Handle != "" {
			next.Place = last.Place
		}
	}
	if err := g.mayCreate(next.Create); err != nil {
		return err
	}
	g.creates[c.Volume] = next
	return nil
}

// EndCreate takes the call's error, or else the place of its volume, which is held until Release or Forget.
func (g *Gate) EndCreate(volume string, got sharing.Place, err error) {
	g.change(volume, func(c *create) {
		erased := c.erased
		c.calling, c.erased = false, nil
		g.lateCreates.Note(volume, err)
		if err != nil {
			return
		}
		c.Place = got
		c.spoilt = slices.ContainsFunc(erased, func(p sharing.Place) bool { return p.Covers(got) })
		g.hold(c)
	})
}

// Hold holds the place of a volume that the driver has returned. It reports false if a deletion may have erased
// that volume since its call began. The call must then be repeated.
func (g *Gate) Hold(volume string) (intact bool) {
	intact = true
	g.change(volume, func(c *create) { intact = g.hold(c) })
	return intact
}

func (g *Gate) hold(c *create) (intact bool) {
	for _, d := range g.deletions {
		overlaps := d.calling || d.erasing || g.lateDeletes.Until(d.Volume).After(c.since)
		c.spoilt = c.spoilt || overlaps && d.Volume != c.Volume && d.Place.Covers(c.Place)
	}
	c.holding = !c.spoilt
	return c.holding
}

// Holds reports whether a volume's PV is about to be saved.
func (g *Gate) Holds(volume string) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.creates[volume] != nil && g.creates[volume].holding
}

// Release lets deletions go on that wait for a volume which gets no PV for now.
func (g *Gate) Release(volume string) { g.change(volume, func(c *create) { c.holding = false }) }

// Forget is for a volume whose record is closed.
func (g *Gate) Forget(volume string) {
	g.change(volume, func(c *create) { c.calling, c.holding, c.Place = false, false, sharing.Place{} })
}

// change edits a create, if there is one, and wakes those who have waited for it.
func (g *Gate) change(volume string, edit func(*create)) {
	g.mu.Lock()
	wake := false
	if c := g.creates[volume]; c != nil {
		edit(c)
		if idle := !c.calling && !c.holding; idle {
			wake, c.awaited = c.awaited, false
		}
		mayLand := c.Place.Path != "" && g.lateCreates.Left(volume) > 0
		if !c.calling && c.Place.Handle == "" && !mayLand {
			delete(g.creates, volume)
			g.lateCreates.Shorten(volume, 0)
		}
	}
	g.mu.Unlock()
	if wake {
		g.signal(Topic(volume))
	}
}

// BeginDelete returns nil if the deletion may take its last look at the PVs, and call. EndDelete must then follow.
func (g *Gate) BeginDelete(d Deletion) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	for name, c := range g.creates {
		if wait := c.holdsUp(d, g.lateCreates.Left(name)); wait != nil {
			c.awaited = true
			return Wait(name, c.since, wait)
		}
	}
	entry := g.deletionOf(d)
	left := time.Until(g.lateDeletes.Until(d.Volume).Add(yield))
	if entry.awaited && entry.unanswered > 1 && !entry.erasing && left > 0 {
		err := fmt.Errorf("DeleteVolume got no answer %d times, so the next try comes after the claim that waits for it", entry.unanswered)
		return queue.Wait(err).WithHint("Check the driver's log, or raise --timeout if a deletion needs longer").After(left)
	}
	entry.calling = true
	return nil
}

// holdsUp takes how long a call of c may still land.
func (c *create) holdsUp(d Deletion, left time.Duration) *queue.Requeue {
	err := fmt.Errorf("the volume is kept because claim %s/%s is getting a volume that may have the same storage", c.Namespace, c.Claim)
	switch {
	case !c.ClaimWaits || !d.Meets(c.Create):
		return nil
	case c.calling, c.holding && d.endangers(c.Create):
		return queue.Retry(err).WithHint(callEnds)
	case left > 0 && d.Place.Covers(c.Place):
		return queue.Retryf("%w, by a call that could still take effect within --late-call-wait", err).WithHint(call.LateHint).After(left)
	}
	return nil
}

func (g *Gate) deletionOf(d Deletion) *deletion {
	entry := g.deletions[d.Volume]
	if entry == nil {
		entry = &deletion{since: time.Now()}
		g.deletions[d.Volume] = entry
	}
	entry.Deletion, entry.succeeded, entry.calledOff = d, false, false
	return entry
}

// Inherit is for a deletion that the last leader may have begun.
func (g *Gate) Inherit(d Deletion) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.deletionOf(d).unanswered = 1
	g.lateDeletes.Expect(d.Volume)
}

// EndDelete takes the call's result, or why there was no call. It reports whether the driver is still at work on an earlier call.
func (g *Gate) EndDelete(volume string, err error) (erasing bool) {
	g.mu.Lock()
	d := g.deletions[volume]
	d.calling = false
	if wasSent := err == nil || call.OutcomeOf(err) != call.NotSent; wasSent {
		d.noteResult(err, g.lateDeletes)
		g.spoil(d)
	}
	if !d.erasing && g.lateDeletes.Left(volume) == 0 {
		delete(g.deletions, volume)
	}
	wake, erasing := d.awaited, d.erasing
	g.mu.Unlock()
	if wake {
		g.signal(Topic(volume))
	}
	return erasing
}

func (d *deletion) noteResult(err error, late *call.Late) {
	d.erasing = !d.calledOff && d.unanswered > 0 && driver.Answered(err) && driver.CodeOf(err) == codes.Aborted
	switch {
	case err == nil:
		// A driver without a lock for each volume can still be at the earlier call.
		d.succeeded, d.unanswered = true, 0
		late.Shorten(d.Volume, afterSuccess)
	case call.MayLandLate(err):
		d.unanswered++
		late.Expect(d.Volume)
	}
}

// spoil tells the creates of a deletion that was sent.
func (g *Gate) spoil(d *deletion) {
	for _, c := range g.creates {
		switch {
		case c.Volume == d.Volume:
		case c.calling:
			c.erased = append(c.erased, d.Place)
		case d.Place.Covers(c.Place):
			c.spoilt = true
		}
	}
}

// CallOff is for a volume that is no longer to be deleted, so that no retry will tell when the driver is done.
func (g *Gate) CallOff(volume string) {
	g.mu.Lock()
	d := g.deletions[volume]
	wake := d != nil && d.erasing
	if d != nil {
		d.calledOff = true
	}
	if wake {
		d.erasing = false
		g.lateDeletes.Expect(volume)
	}
	g.mu.Unlock()
	if wake {
		g.signal(Topic(volume))
	}
}
