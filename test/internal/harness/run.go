package harness

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
)

// T is the part of *testing.T that a scenario uses. Its context ends with the test.
type T interface {
	Name() string
	Context() context.Context
	Helper()
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Skipf(format string, args ...any)
	Failed() bool
	Cleanup(func())
}

// Shared is the control plane of a test package. It starts when the first test needs it.
type Shared struct {
	get     func() (*Cluster, error)
	started *Cluster
}

// Share prepares a control plane for [Shared.Main].
func Share(o Options) *Shared {
	s := &Shared{}
	s.get = sync.OnceValues(func() (_ *Cluster, err error) {
		s.started, err = Start(context.Background(), o)
		return s.started, err
	})
	return s
}

// Main runs the tests, stops the control plane and returns the exit code.
func (s *Shared) Main(m *testing.M) int {
	// Scenarios mostly wait, so more of them than cores can run. The command line still wins.
	if err := flag.Set("test.parallel", fmt.Sprint(max(12, runtime.GOMAXPROCS(0)))); err != nil {
		fmt.Fprintln(os.Stderr, err)
		return 1
	}
	defer s.Stop()
	return m.Run()
}

// Stop is for a package's second control plane, which has no Main.
func (s *Shared) Stop() {
	if s.started != nil {
		s.started.Stop()
	}
}

// Cluster returns the running control plane.
func (s *Shared) Cluster(t T) *Cluster {
	t.Helper()
	c, err := s.get()
	if err != nil {
		t.Fatalf("%v", err)
	}
	return c
}

// Scenario marks the test as parallel and gives it a scenario. For a serial test, or a second
// scenario in one test, call Cluster(t).Scenario.
func (s *Shared) Scenario(t *testing.T, setup Setup) *Scenario {
	t.Helper()
	t.Parallel()
	return s.Cluster(t).Scenario(t, setup)
}

// Run gives a program that is not a test a T. It runs the clean-ups and returns the failures.
// Logf writes to standard error.
func Run(ctx context.Context, name string, body func(T)) error {
	p := &program{name: name, ctx: ctx}
	// Fatalf ends a goroutine, so each step gets its own.
	step := func(f func()) {
		var wg sync.WaitGroup
		wg.Go(f)
		wg.Wait()
	}
	step(func() { body(p) })
	for _, cleanup := range slices.Backward(p.cleanups) {
		step(cleanup)
	}
	return p.err()
}

type program struct {
	name string
	ctx  context.Context

	mu       sync.Mutex
	failures []error
	cleanups []func()
}

func (p *program) Name() string             { return p.name }
func (p *program) Context() context.Context { return p.ctx }
func (p *program) Helper()                  {}
func (p *program) Failed() bool             { return p.err() != nil }

func (p *program) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

func (p *program) Errorf(format string, args ...any) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.failures = append(p.failures, fmt.Errorf(format, args...))
}

func (p *program) Fatalf(format string, args ...any) {
	p.Errorf(format, args...)
	runtime.Goexit()
}

// Skipf fails, since a program has nothing else to do.
func (p *program) Skipf(format string, args ...any) { p.Fatalf(format, args...) }

func (p *program) Cleanup(f func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.cleanups = append(p.cleanups, f)
}

func (p *program) err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return errors.Join(p.failures...)
}

// Program is the main function of a command built on the harness. Ctrl-C and SIGTERM end
// the context. It returns the exit code.
func Program(run func(context.Context) error) int {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if err := run(ctx); err != nil {
		fmt.Fprintln(os.Stderr, "FAILED:", err)
		return 1
	}
	return 0
}

// RunAlone is Run with a control plane of its own.
func RunAlone(ctx context.Context, o Options, body func(T, *Cluster)) error {
	c, err := Start(ctx, o)
	if err != nil {
		return err
	}
	defer c.Stop()
	return Run(ctx, os.Args[0], func(t T) { body(t, c) })
}
