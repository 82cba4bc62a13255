package cache

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

const (
	// checkGap spaces the checks of a burst, so that many deletions share each.
	checkGap = 250 * time.Millisecond
	// checkTimeout bounds each step of a check and not the whole, which may have any number of pages.
	checkTimeout = 10 * time.Second
	// fewObjects is the most that a check lists without first trying a cheaper proof.
	fewObjects = 200
	// busyWatch is how long to hope that ordinary traffic proves the watch current.
	busyWatch = 100 * time.Millisecond
	// bookmarkWatch is the shortest watch that gets a bookmark: the API server plans one for 2 s before the end.
	bookmarkWatch = 3 * time.Second
	// bookmarkPause is how long checks do without bookmarks once none came for a cache that was current.
	bookmarkPause = 5 * time.Minute
	// pagingGap spaces the checks that list every object of a large cluster.
	pagingGap = time.Second
	// shortcutGap spaces the checks that read one more page in place of waiting a second for a bookmark.
	shortcutGap = 10 * time.Second
)

// ErrStale means that a cache's watch is behind the API server.
var ErrStale = errors.New("the watch is behind the API server")

// lastChecks is what one check of a cache leaves for the next.
type lastChecks struct {
	// large says that the API server had more than fewObjects, of any driver.
	large bool
	// paged is when every object was last listed, and noBookmark when a watch last waited for a bookmark in vain.
	paged, noBookmark time.Time
}

// WaitCurrent returns once the cache is known to hold every change made before t. It
// is what makes "no other object refers to this volume" safe to conclude from a
// cache: the API server can search by neither volume handle nor PV name.
func (c *Cache[T, P]) WaitCurrent(ctx context.Context, t time.Time) error {
	if c == nil {
		return nil
	}
	return c.unconfirmed(c.current.Since(ctx, t))
}

// IsSmall reports whether the cache is small enough for WaitCurrent to need just one request.
func (c *Cache[T, P]) IsSmall() bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return len(c.entries) <= fewObjects
}

// CatchUp is WaitCurrent for a new leader, whose caches must show all that the last one did. It keeps
// trying until ctx ends. Pods wait for it, so it lists every object and waits for no bookmark.
func (c *Cache[T, P]) CatchUp(ctx context.Context, t time.Time) {
	if c == nil {
		return
	}
	for {
		err := c.unconfirmed(c.caughtUp.Since(ctx, t))
		if err == nil || ctx.Err() != nil {
			return
		}
		klog.FromContext(ctx).Info("Waiting for a cache before starting work", "reason", err.Error())
		syncx.Sleep(ctx, time.Second)
	}
}

func (c *Cache[T, P]) unconfirmed(err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, context.DeadlineExceeded) {
		err = ErrStale
	}
	return fmt.Errorf("cannot confirm the current %s: %w", c.source.Resource, err)
}

// check proves the cache current in the cheapest way that works. Every proof starts from a
// consistent list, which gives etcd's present version, and needs something that the API server
// sent. Silence shows nothing: a watch is served from a cache that can lag behind etcd, and
// client-go reports a broken connection as an ordinary end.
func (c *Cache[T, P]) check(ctx context.Context) error {
	limit := int64(fewObjects)
	if c.last.large {
		limit = 1
	}
	list, err := c.beginListing(ctx, limit)
	if c.meansMissing(err) {
		return c.awaitEmpty(ctx)
	}
	if err != nil {
		return err
	}
	c.last.large = list.total > fewObjects
	if list.complete() {
		return c.awaitListing(ctx, list)
	}

	takeShortcut := list.lacksOnePage() && time.Since(c.last.paged) > shortcutGap
	tryBookmark := !takeShortcut && time.Since(c.last.noBookmark) > bookmarkPause
	patience := busyWatch
	if !tryBookmark {
		patience = max(patience, pagingGap-time.Since(c.last.paged))
	}
	if c.await(ctx, patience, c.reached(list.version)) == nil {
		return nil
	}
	if tryBookmark {
		if latest, proved := c.latestChange(ctx, list.version); proved {
			return c.await(ctx, checkTimeout, c.reached(latest))
		}
	}

	err = c.awaitListing(ctx, list)
	c.last.paged = time.Now()
	if err == nil && tryBookmark {
		c.last.noBookmark = time.Now()
	}
	return err
}

// checkByListing proves the cache current by listing every object.
func (c *Cache[T, P]) checkByListing(ctx context.Context) error {
	began := time.Now()
	list, err := c.beginListing(ctx, pageSize)
	if c.meansMissing(err) {
		return c.awaitEmpty(ctx)
	}
	if err != nil {
		return err
	}
	if err := c.awaitListing(ctx, list); err != nil {
		return err
	}
	c.current.Passed(began)
	return nil
}

// latestChange has the API server repeat the changes since the cache's version, and returns the version
// of the last one up to now. Only an event or a bookmark at or past now proves that there was no other.
//
// A bookmark gets that far if the API server hears of etcd's progress. A consistent list makes it ask,
// from Kubernetes 1.31 with etcd 3.4.31 or 3.5.13. Without a watch cache no bookmark comes, and
// the changes may have been compacted.
func (c *Cache[T, P]) latestChange(ctx context.Context, now uint64) (latest uint64, proved bool) {
	latest = c.currentVersion()
	if latest >= now {
		return now, true
	}
	ctx, cancel := context.WithTimeout(ctx, bookmarkWatch+time.Second)
	defer cancel()
	w, err := c.watch(ctx, metav1.ListOptions{
		AllowWatchBookmarks: true,
		ResourceVersion:     strconv.FormatUint(latest, 10), TimeoutSeconds: ptr.To(int64(bookmarkWatch.Seconds())),
	})
	if err != nil {
		return 0, false
	}
	defer w.Stop()
	for event := range w.ResultChan() {
		obj, isObject := event.Object.(P)
		if !isObject {
			return 0, false // an error, such as 410
		}
		version := versionOf(obj.GetResourceVersion())
		if event.Type != watch.Bookmark && version <= now {
			latest = version
		}
		if version >= now {
			return latest, true
		}
	}
	return 0, false
}

func (c *Cache[T, P]) currentVersion() uint64 {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return c.resourceVersion
}

// reached is the condition that the cache's own watch has got to a version.
func (c *Cache[T, P]) reached(version uint64) func() bool {
	return func() bool { return c.resourceVersion >= version }
}

// await returns once done, which runs under the read lock, is true, or ErrStale after the timeout.
func (c *Cache[T, P]) await(ctx context.Context, timeout time.Duration, done func() bool) error {
	expired := time.After(timeout)
	for {
		c.mu.RLock()
		ok, moved := done(), c.moved
		c.mu.RUnlock()
		if ok {
			return nil
		}
		select {
		case <-moved:
		case <-expired:
			return ErrStale
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
