package turn

import (
	"sync"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

const (
	// trial is how long two copies of a source run beside each other before more may. A driver that locks the source says so at once.
	trial = 500 * time.Millisecond
	// nudge is how long a turn waits for the volume that was woken, whose claim may be gone.
	nudge = time.Second
)

// Sources makes the restores and clones of one source take turns, once the driver has answered Aborted to
// one of them while another ran. It works for one term.
type Sources struct {
	// wakeOne wakes a key that awaits a topic, and reports whether more do.
	wakeOne func(topic string) (more bool)

	mu    sync.Mutex
	lines map[string]*line
}

// line is for a source whose copies are under way, or wait.
type line struct {
	// running counts its calls, and begun all so far.
	running, begun int
	// paired is when two first ran at once.
	paired     time.Time
	oneAtATime bool
}

// NewSources returns a Sources that wakes those who wait through wakeOne.
func NewSources(wakeOne func(topic string) (more bool)) *Sources {
	return &Sources{wakeOne: wakeOne, lines: map[string]*line{}}
}

func topicSource(handle string) string { return "source/" + handle }

// Copy is one call's turn at its source.
type Copy struct {
	sources *Sources
	handle  string
	line    *line
	// number is its place in line.begun, and joined says that another call was running when it began.
	number int
	joined bool
}

// Begin returns a wait unless a call that copies a source may start. End must then follow.
func (s *Sources) Begin(handle string) (*Copy, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	l := s.lines[handle]
	if l == nil {
		l = &line{}
		s.lines[handle] = l
	}
	if wait := l.holdsUp(); wait != nil {
		return nil, wait.WakeOn(topicSource(handle)).KeepBackoff()
	}
	l.running++
	l.begun++
	if l.running > 1 && l.paired.IsZero() {
		l.paired = time.Now()
	}
	return &Copy{sources: s, handle: handle, line: l, number: l.begun, joined: l.running > 1}, nil
}

func (l *line) holdsUp() *queue.Requeue {
	switch left := trial - time.Since(l.paired); {
	case l.oneAtATime && l.running > 0:
		return queue.Waitf("the driver makes one copy of the data source at a time, and this one waits for its turn").
			WithHint("That comes by itself; more sources would let more copies run at once").
			After(lookAgain)
	case l.running > 1 && left > 0:
		return queue.Racef("two other copies of the data source go first").After(left)
	default:
		return nil
	}
}

// Collided takes a call's error, and reports whether another call from its source is the likely reason for that.
func (c *Copy) Collided(err error) bool {
	c.sources.mu.Lock()
	defer c.sources.mu.Unlock()
	hadCompany := c.joined || c.line.begun > c.number
	collided := hadCompany && driver.CodeOf(err) == codes.Aborted
	c.line.oneAtATime = c.line.oneAtATime || collided
	return collided
}

// End passes the turn on.
func (c *Copy) End() {
	c.sources.mu.Lock()
	c.line.running--
	begun := c.line.begun
	c.sources.mu.Unlock()
	c.sources.wakeOne(topicSource(c.handle))
	time.AfterFunc(nudge, func() { c.passOn(begun) })
}

// passOn wakes the next in line if no call has begun since, and forgets a source that none waits for.
func (c *Copy) passOn(begun int) {
	s := c.sources
	isIdle := func() bool { return s.lines[c.handle] == c.line && c.line.running == 0 && c.line.begun == begun }
	s.mu.Lock()
	wasIdle := isIdle()
	s.mu.Unlock()
	if !wasIdle {
		return
	}
	if more := s.wakeOne(topicSource(c.handle)); more {
		time.AfterFunc(nudge, func() { c.passOn(begun) })
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if isIdle() {
		delete(s.lines, c.handle)
	}
}
