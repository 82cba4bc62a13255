package health

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"google.golang.org/grpc/codes"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

const (
	pageSize = 500
	// Volumes are asked about one at a time, with a gap that doubles while calls fail.
	shortestGap, longestGap = 100 * time.Millisecond, 10 * time.Second
	// downPause is the pause after a pass that found the driver down.
	downPause = 5 * time.Second
)

// healthCalls is what a driver.Client offers.
type healthCalls interface {
	EachHealth(ctx context.Context, pageSize int32, visit func(handle string, health driver.Health)) error
	HealthOf(ctx context.Context, handle string, secrets map[string]string) (driver.Health, error)
}

// checker asks the driver. Only an answer about a volume changes what is known of it.
type checker struct {
	*monitor
	driver   healthCalls
	able     driver.Capabilities
	interval time.Duration
	// failing says that a call of the latest pass has failed.
	failing atomic.Bool
}

func (c *checker) run(ctx context.Context) {
	for pause := time.Duration(0); syncx.Sleep(ctx, pause); {
		err := syncx.Protect(ctx, func() error { return c.pass(ctx) })
		if ctx.Err() != nil {
			return
		}
		if hasFailedBefore := c.failing.Swap(err != nil); err != nil && !hasFailedBefore {
			klog.FromContext(ctx).Error(nil, "Cannot check the health of some volumes; what is shown stays", "reason", report.Sentence(err))
		}
		pause = c.interval
		if isDown(err) {
			pause = min(pause, downPause)
		}
	}
}

func isDown(err error) bool {
	_, is := errors.AsType[*driver.DownError](err)
	return is
}

// listing is what a list has said, by the PVs' names.
type listing struct {
	heard map[string]problems
	// doubted are the PVs that an unhealthy entry may mean, though it spells the handle otherwise.
	doubted map[string]bool
	entries int
}

func (c *checker) pass(ctx context.Context) error {
	listed, err := c.readList(ctx)
	mayBeCut := errors.Is(err, driver.ErrUnmarkedEnd)
	omitsOnlyHealthy := c.able.ListHealth && !mayBeCut

	var suspects, others []string
	for pv := range c.env.Cluster.Volumes.All() {
		_, isBound := claimOf(pv)
		switch found, isHeard := listed.heard[pv.Name]; {
		case !isBound:
		case isHeard:
			c.record(pv, found)
		case c.isSuspect(pv.Name) || listed.doubted[pv.Name]:
			suspects = append(suspects, pv.Name)
		case !omitsOnlyHealthy:
			others = append(others, pv.Name)
		}
	}
	// Some drivers end every list so. That is no failure if each volume is heard of in some way.
	if mayBeCut && (c.able.GetsHealth() || len(suspects)+len(others) == 0) {
		err = nil
	}
	if err != nil || !c.able.GetsHealth() {
		return err
	}
	// A pass may outlast its term, and then the same volumes must not always come last.
	rand.Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	return c.askEach(ctx, append(suspects, others...))
}

func (c *checker) readList(ctx context.Context) (listing, error) {
	if !c.able.ListsHealth() {
		return listing{}, nil
	}
	paged, err := c.list(ctx, pageSize)
	if !mayNotPage(paged.entries, err) {
		return paged, err
	}
	whole, wholeErr := c.list(ctx, 0)
	if wholeErr != nil && errors.Is(err, driver.ErrUnmarkedEnd) {
		return paged, err
	}
	return whole, wholeErr
}

// mayNotPage reports whether a list has ended as that of a driver would which works only if asked for all at once, as upstream asks.
func mayNotPage(entries int, err error) bool {
	refusals := []codes.Code{codes.InvalidArgument, codes.OutOfRange, codes.Unimplemented, codes.Aborted}
	return entries == pageSize || errors.Is(err, driver.ErrEndlessList) || slices.Contains(refusals, driver.CodeOf(err))
}

func (c *checker) list(ctx context.Context, size int32) (listing, error) {
	listed := listing{heard: map[string]problems{}, doubted: map[string]bool{}}
	err := c.driver.EachHealth(ctx, size, func(handle string, health driver.Health) {
		listed.entries++
		if !health.Known || handle == "" {
			return
		}
		for _, pv := range c.env.Cluster.Volumes.ByIndex(cluster.OfHandle(handle)) {
			// Of two entries for one volume, the worse counts.
			listed.heard[pv.Name] = tidy(slices.Concat(listed.heard[pv.Name], health.Problems))
		}
		if len(health.Problems) > 0 {
			for _, pv := range c.env.Cluster.VolumesIn(handle, "") {
				listed.doubted[pv.Name] = true
			}
		}
	})
	return listed, err
}

// askEach returns the last failure.
func (c *checker) askEach(ctx context.Context, names []string) (failure error) {
	gap := shortestGap
	for i, name := range names {
		if i > 0 && !syncx.Sleep(ctx, gap) {
			return ctx.Err()
		}
		switch err := c.ask(ctx, name); {
		case isDown(err):
			return err
		case err != nil:
			gap, failure = min(2*gap, longestGap), err
		default:
			gap = shortestGap
		}
	}
	return failure
}

func (c *checker) ask(ctx context.Context, name string) error {
	pv := c.env.Cluster.Volumes.Get(name)
	if _, isBound := claimOf(pv); !isBound || c.env.Cluster.Scope.Handle(pv) == "" {
		return nil
	}
	health, err := c.driver.HealthOf(ctx, c.env.Cluster.Scope.Handle(pv), nil)
	if err == nil && health.Known {
		c.record(pv, tidy(health.Problems))
	}
	// A volume that is gone is for the audit to report. It has not recovered.
	if driver.CodeOf(err) == codes.NotFound {
		return nil
	}
	return err
}
