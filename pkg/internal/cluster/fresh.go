package cluster

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

const (
	// freshnessGap spaces the checks of a burst, so that many deletions share each.
	freshnessGap     = 250 * time.Millisecond
	freshnessTimeout = 10 * time.Second
	// fewObjects is the most that a check will list.
	fewObjects = 200
	// busyWatch is how long to hope that ordinary traffic proves the watch current.
	busyWatch = 100 * time.Millisecond
)

// ErrStale means that a cache's watch is behind the API server.
var ErrStale = errors.New("the watch is behind the API server")

// Fresh returns once the cache is known to hold every change made before t. It
// is what makes "no other object refers to this volume" safe to conclude from a
// cache: the API server can search by neither volume handle nor PV name.
func (c *Cache[T, P]) Fresh(ctx context.Context, t time.Time) error {
	if c == nil {
		return nil
	}
	return c.fresh.Since(ctx, t)
}

// Few reports whether the cache is small enough for Fresh to need just one request.
func (c *Cache[T, P]) Few() bool {
	c.mu.RLock()
	defer c.mu.RUnlock()
	return len(c.entries) <= fewObjects
}

// CatchUp is Fresh for a new leader, whose caches must show all that the last one
// did. It keeps trying until ctx ends.
func (c *Cache[T, P]) CatchUp(ctx context.Context, t time.Time) {
	for err := c.Fresh(ctx, t); err != nil && ctx.Err() == nil; err = c.Fresh(ctx, t) {
		klog.FromContext(ctx).Info("Waiting for a cache before starting work", "reason", err.Error())
		queue.Sleep(ctx, time.Second)
	}
}

func (c *Cache[T, P]) check(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, freshnessTimeout)
	defer cancel()
	err := c.compare(ctx)
	if err != nil && ctx.Err() == context.DeadlineExceeded {
		err = ErrStale
	}
	if err != nil {
		return fmt.Errorf("cannot confirm the current %s: %w", c.source.Resource, err)
	}
	return nil
}

// compare lists the objects' versions if they are few. Otherwise it asks the API
// server to repeat the changes since the watch's position, whose cost does not
// grow with the cluster.
func (c *Cache[T, P]) compare(ctx context.Context) error {
	limit := int64(fewObjects)
	if c.large {
		limit = 1
	}
	list, err := c.listVersions(ctx, limit)
	if err != nil {
		return err
	}
	c.large = int64(len(list.Items))+ptr.Deref(list.RemainingItemCount, 0) > fewObjects
	now := versionOf(list.ResourceVersion)
	if list.Continue == "" {
		return c.await(ctx, c.matches(list, now))
	}
	reached := func(version uint64) func() bool { return func() bool { return c.position >= version } }
	briefly, cancel := context.WithTimeout(ctx, busyWatch)
	defer cancel()
	if c.await(briefly, reached(now)) == nil {
		return nil
	}
	latest, err := c.latestChange(ctx, now)
	if err != nil {
		return err
	}
	return c.await(ctx, reached(latest))
}

func (c *Cache[T, P]) listVersions(ctx context.Context, limit int64) (*metav1.PartialObjectMetadataList, error) {
	list := &metav1.PartialObjectMetadataList{}
	var err error
	list.ListMeta, err = streamList(ctx, c.source.request(metav1.ListOptions{Limit: limit}), protobuf+";as=PartialObjectMetadataList;g=meta.k8s.io;v=v1", func(item []byte) error {
		var metadata metav1.PartialObjectMetadata
		err := metadata.Unmarshal(item)
		metadata.ManagedFields = nil
		list.Items = append(list.Items, metadata)
		return err
	})
	return list, err
}

// matches is the condition that the cache has seen all that a complete list shows, deletions included.
func (c *Cache[T, P]) matches(list *metav1.PartialObjectMetadataList, now uint64) func() bool {
	var newest uint64
	listed := make(map[string]bool, len(list.Items))
	for i := range list.Items {
		item := &list.Items[i]
		newest = max(newest, versionOf(item.ResourceVersion))
		listed[Key(item.Namespace, item.Name)] = true
	}
	return func() bool {
		if c.position >= now || c.position < newest {
			return c.position >= now
		}
		for key, e := range c.entries {
			if e.version <= now && !listed[key] {
				return false
			}
		}
		return true
	}
}

// latestChange returns the version of the last change up to now. A quiet
// resource costs a second, the shortest watch that the API server offers.
func (c *Cache[T, P]) latestChange(ctx context.Context, now uint64) (uint64, error) {
	c.mu.RLock()
	latest := c.position
	c.mu.RUnlock()
	start := time.Now()
	w, err := c.source.request(metav1.ListOptions{
		Watch: true, ResourceVersion: strconv.FormatUint(latest, 10), TimeoutSeconds: ptr.To[int64](1),
	}).Watch(ctx)
	if err != nil {
		return 0, err
	}
	defer w.Stop()
	for event := range w.ResultChan() {
		if event.Type == watch.Error {
			return 0, apierrors.FromObject(event.Object)
		}
		if obj, ok := event.Object.(P); ok {
			latest = versionOf(obj.GetResourceVersion())
		}
		if latest >= now {
			return now, nil
		}
	}
	// client-go reports a dropped connection as an ordinary end, so an early one proves nothing.
	if ctx.Err() != nil || time.Since(start) < time.Second {
		return 0, ErrStale
	}
	return latest, nil
}

// await returns once done, which runs under the read lock, is true.
func (c *Cache[T, P]) await(ctx context.Context, done func() bool) error {
	for {
		c.mu.RLock()
		ok, moved := done(), c.moved
		c.mu.RUnlock()
		if ok {
			return nil
		}
		select {
		case <-moved:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
