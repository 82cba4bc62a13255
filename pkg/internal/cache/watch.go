package cache

import (
	"context"
	"slices"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	utilnet "k8s.io/apimachinery/pkg/util/net"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
	toolscache "k8s.io/client-go/tools/cache"
)

// Source says which objects a Cache mirrors.
type Source[T any] struct {
	Client rest.Interface
	// CustomAPI is the group and version of a custom resource. Without it the type is built in, and Client is its group's.
	CustomAPI string
	Resource  string
	Namespace string
	// Labels and Fields are selectors for the API server.
	Labels, Fields string
	// Transform may trim obj in place, and reports whether to cache it at all.
	Transform func(obj *T) bool
	// Index lists the terms under which ByIndex returns obj, each once.
	Index func(obj *T) []string
}

const (
	// Pages are streamed, so their size bounds the API server's memory and not ours.
	pageSize = 2000
	protobuf = runtime.ContentTypeProtobuf
)

func (s Source[T]) isCustom() bool { return s.CustomAPI != "" }

func (s Source[T]) request(options metav1.ListOptions) *rest.Request {
	options.LabelSelector, options.FieldSelector = s.Labels, s.Fields
	request := s.Client.Get()
	if s.isCustom() {
		request = request.AbsPath("/apis", s.CustomAPI)
	}
	return request.NamespaceIfScoped(s.Namespace, s.Namespace != "").Resource(s.Resource).VersionedParams(&options, scheme.ParameterCodec)
}

// Branch returns a cache of the built-in objects that keep accepts, fed by c's list and watch. It sees
// them before c's Transform does, and must not change them. Call it before Run, and run only c.
func (c *Cache[T, P]) Branch(keep func(obj *T) bool) *Cache[T, P] {
	source := c.source
	source.Transform, source.Index = keep, nil
	branch := New[T, P](source)
	branch.reloads = c.reloads
	c.branches = append(c.branches, branch)
	return branch
}

// Run keeps the cache and its branches current until ctx ends.
func (c *Cache[T, P]) Run(ctx context.Context) {
	var checks sync.WaitGroup
	defer checks.Wait()
	for _, fed := range c.withBranches() {
		checks.Go(func() { fed.current.Serve(ctx) })
		checks.Go(func() { fed.caughtUp.Serve(ctx) })
	}
	for ctx.Err() == nil {
		untilReload, cancel := context.WithCancel(ctx)
		go func() {
			defer cancel()
			select {
			case <-c.reloads:
			case <-untilReload.Done():
			}
		}()
		c.listAndWatch(untilReload)
	}
}

// withBranches has c last, so that its Transform runs last and the branches are loaded when c is.
func (c *Cache[T, P]) withBranches() []*Cache[T, P] { return append(slices.Clone(c.branches), c) }

// reload makes Run list again, and does not wait for that.
func (c *Cache[T, P]) reload() {
	select {
	case c.reloads <- struct{}{}:
	default:
	}
}

func (c *Cache[T, P]) listAndWatch(ctx context.Context) {
	f := newFeed(c)
	toolscache.NewReflectorWithOptions(f, P(new(T)), f, toolscache.ReflectorOptions{
		Name: c.source.Resource,
		// The default waits up to a minute, which would be added to every API outage.
		Backoff: &wait.Backoff{Duration: 200 * time.Millisecond, Factor: 2, Jitter: 1, Steps: 5, Cap: 2 * time.Second},
	}).RunWithContext(ctx)
}

// Loaded is closed once the first list is in the cache, or that of a custom resource has failed.
func (c *Cache[T, P]) Loaded() <-chan struct{} { return c.loaded }

func (c *Cache[T, P]) stopHoldingUp() { c.closeLoaded.Do(func() { close(c.loaded) }) }

// Runner is a cache of any type.
type Runner interface {
	Run(ctx context.Context)
	Loaded() <-chan struct{}
}

// WaitLoaded returns once every cache holds its first list.
func WaitLoaded(ctx context.Context, caches ...Runner) error {
	for _, each := range caches {
		select {
		case <-each.Loaded():
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// feed is both ends of a client-go reflector: its lister and its store.
type feed[T any, P Object[T]] struct {
	cache *Cache[T, P]
	// fed is that cache and its branches.
	fed []*Cache[T, P]
	// listed carries a list for each of those from ListWithContext to Replace, so that the reflector
	// never holds the decoded objects.
	listed []map[string]entry
	began  time.Time
}

func newFeed[T any, P Object[T]](c *Cache[T, P]) *feed[T, P] {
	return &feed[T, P]{cache: c, fed: c.withBranches()}
}

// IsWatchListSemanticsUnSupported opts out of streaming lists, which the
// reflector would collect untrimmed.
func (f *feed[T, P]) IsWatchListSemanticsUnSupported() bool { return true }

func (f *feed[T, P]) ListWithContext(ctx context.Context, _ metav1.ListOptions) (runtime.Object, error) {
	return f.listOnceServed(ctx)
}

func (f *feed[T, P]) listPages(ctx context.Context) (*metav1.List, error) {
	listed, began := make([]map[string]entry, len(f.fed)), time.Now()
	for i := range listed {
		listed[i] = map[string]entry{}
	}
	// No resource version: for "0" the API server ignores the limit, and may answer from the past.
	options := metav1.ListOptions{Limit: pageSize}
	for {
		page, err := f.cache.codec.List(ctx, f.cache.source.request(options), func(item []byte) error {
			obj := P(new(T))
			if err := f.cache.codec.Unmarshal(item, obj); err != nil {
				return err
			}
			for i, c := range f.fed {
				if e := c.encode(obj); e.data != nil {
					listed[i][Key(obj.GetNamespace(), obj.GetName())] = e
				}
			}
			return nil
		})
		if err != nil {
			return nil, err
		}
		options.Continue = page.Continue
		if options.Continue == "" {
			f.listed, f.began = listed, began
			return &metav1.List{ListMeta: metav1.ListMeta{ResourceVersion: page.ResourceVersion}}, nil
		}
	}
}

func (f *feed[T, P]) WatchWithContext(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	w, err := f.cache.watch(ctx, options)
	if utilnet.IsProbableEOF(err) || utilnet.IsTimeout(err) {
		// A broken connection is no reason to list again, and this status makes the reflector pause and go on.
		return nil, apierrors.NewTooManyRequests(err.Error(), 0)
	}
	return w, err
}

func (f *feed[T, P]) List(options metav1.ListOptions) (runtime.Object, error) {
	return f.ListWithContext(context.Background(), options)
}

func (f *feed[T, P]) Watch(options metav1.ListOptions) (watch.Interface, error) {
	return f.WatchWithContext(context.Background(), options)
}

func (f *feed[T, P]) Add(obj any) error    { return f.event(obj.(P), false) }
func (f *feed[T, P]) Update(obj any) error { return f.event(obj.(P), false) }
func (f *feed[T, P]) Delete(obj any) error { return f.event(obj.(P), true) }
func (f *feed[T, P]) Resync() error        { return nil }

func (f *feed[T, P]) event(obj P, deleted bool) error {
	for _, c := range f.fed {
		c.write.Lock()
		c.apply(obj, deleted)
		c.advance(versionOf(obj.GetResourceVersion()))
		c.write.Unlock()
	}
	return nil
}

func (f *feed[T, P]) Bookmark(resourceVersion string) error {
	for _, c := range f.fed {
		c.write.Lock()
		c.advance(versionOf(resourceVersion))
		c.write.Unlock()
	}
	return nil
}

func (f *feed[T, P]) Replace(_ []any, resourceVersion string) error {
	for i, c := range f.fed {
		c.replace(f.listed[i], versionOf(resourceVersion), f.began)
	}
	f.listed = nil
	return nil
}

// replace applies a list that has a version, and was begun at a time.
func (c *Cache[T, P]) replace(listed map[string]entry, version uint64, began time.Time) {
	c.write.Lock()
	defer c.write.Unlock()
	// An entry newer than the list is our own write, unless time went backwards (etcd was restored).
	ours := func(e entry) bool { return e.version > version && version >= c.resourceVersion }
	for key, e := range c.entries {
		if _, present := listed[key]; !present && !ours(e) {
			c.store(key, entry{}, nil)
		}
	}
	for key, e := range listed {
		if held := c.entries[key]; held.version != e.version && !ours(held) {
			c.store(key, e, nil)
		}
	}
	c.advance(version)
	c.current.Passed(began)
	c.caughtUp.Passed(began)
	c.stopHoldingUp()
}
