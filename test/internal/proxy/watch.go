package proxy

import (
	"context"
	"io"
	"net/http"
	"slices"
	"time"
)

// lag is how a resource's watches are held back.
type lag struct {
	delay time.Duration
	// resumed is open while they are paused, and otherwise nil.
	resumed chan struct{}
}

// PauseWatch holds back the events of a resource's watches, present and future, until resume
// is called. None is lost. Lists and gets still answer.
func (p *Proxy) PauseWatch(resource string) (resume func()) {
	p.changeLag(resource, func(l *lag) {
		if l.resumed == nil {
			l.resumed = make(chan struct{})
		}
	})
	return func() { p.changeLag(resource, (*lag).resume) }
}

// DelayWatch makes the events of a resource's watches arrive late. Zero ends that.
func (p *Proxy) DelayWatch(resource string, delay time.Duration) {
	p.changeLag(resource, func(l *lag) { l.delay = delay })
}

func (l *lag) resume() {
	if l.resumed != nil {
		close(l.resumed)
		l.resumed = nil
	}
}

func (p *Proxy) changeLag(resource string, change func(*lag)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	l := p.lags[resource]
	change(&l)
	p.lags[resource] = l
}

func (p *Proxy) lagOf(resource string) lag {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.lags[resource]
}

// stream relays a watch. It reads ahead, so that delays do not add up.
func (p *Proxy) stream(ctx context.Context, w http.ResponseWriter, body io.Reader, resource string) {
	type chunk struct {
		data []byte
		read time.Time
	}
	chunks := make(chan chunk, 4096)
	go func() {
		defer close(chunks)
		buffer := make([]byte, 32<<10)
		for {
			n, err := body.Read(buffer)
			select {
			case chunks <- chunk{slices.Clone(buffer[:n]), time.Now()}:
			case <-ctx.Done():
				return
			}
			if err != nil {
				return
			}
		}
	}()

	flusher := http.NewResponseController(w)
	_ = flusher.Flush()
	for c := range chunks {
		sleep(ctx, time.Until(c.read.Add(p.lagOf(resource).delay)))
		if resumed := p.lagOf(resource).resumed; resumed != nil {
			select {
			case <-resumed:
			case <-ctx.Done():
				return
			}
		}
		if _, err := w.Write(c.data); err != nil || flusher.Flush() != nil {
			return
		}
	}
}
