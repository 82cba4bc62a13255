package cluster

import (
	"context"
	"iter"
	"maps"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// A Secret often goes with its namespace, before the volumes and snapshots that need it. So a copy of each stays
// in memory for the calls that clean up. It has to be read beforehand: nothing that a sidecar may watch
// announces the end of a namespace early enough.

const (
	// keptBytes bounds all copies together.
	keptBytes = 8 << 20
	// scanPeriod is how often the Secrets that objects name are noted, and keptFor how long a copy outlasts its last need.
	scanPeriod = 10 * time.Minute
	keptFor    = 2 * scanPeriod
	// refreshAfter is the age at which a copy is read again, since its password may have been changed.
	refreshAfter = time.Hour
	// readAheadGap paces the reads that no call waits for.
	readAheadGap = 100 * time.Millisecond
	// triesWithCopy is how many tries at a deletion get the copy before one goes without.
	triesWithCopy = 7
)

// isGone counts a refusal too, because the RoleBinding that allows the read goes with the same namespace.
// So to take the permission away does not end a copy. A restart does.
func isGone(err error) bool { return apierrors.IsNotFound(err) || apierrors.IsForbidden(err) }

// ForCleanup is Get for a call that undoes something. For a Secret that is gone, it returns the data as last read.
func (s *Secrets) ForCleanup(ctx context.Context, ref *corev1.SecretReference) (map[string]string, error) {
	data, err := s.Get(ctx, ref)
	if !isGone(err) {
		return data, err
	}
	last := s.kept.get(*ref)
	if last == nil {
		return nil, err
	}
	klog.FromContext(ctx).Info("Cleaning up with a Secret as it was last read", "secret", klog.KRef(ref.Namespace, ref.Name), "reason", err)
	return last, nil
}

// ForDeletion is ForCleanup for a call that is also made without a Secret. An object that keeps asking
// gets no copy now and then: its password may have been revoked, and the driver may need none.
func (s *Secrets) ForDeletion(ctx context.Context, ref *corev1.SecretReference, object types.UID) (map[string]string, error) {
	if ref != nil && s.kept.countTry(*ref, object)%(triesWithCopy+1) == 0 {
		return s.Get(ctx, ref)
	}
	return s.ForCleanup(ctx, ref)
}

// Watched is a cache.
type Watched[T any] interface {
	All() iter.Seq[*T]
	OnChange(handle func(old, now *T)) (cancel func())
}

// KeepSecrets keeps a copy of the Secret that each object needs for its clean-up. SecretOf may return nil. It runs with
// the caches, on standbys too, since one may take over after the Secret has gone. It must be called before Run.
func KeepSecrets[T any](c *Cluster, objects Watched[T], secretOf func(*T) *corev1.SecretReference) {
	*c.keepers = append(*c.keepers, func(ctx context.Context) { keepSecrets(ctx, c.Secrets, objects, secretOf) })
}

// keepSecrets returns when ctx ends. A Secret that a call has read within the hour costs no request.
func keepSecrets[T any](ctx context.Context, s *Secrets, objects Watched[T], secretOf func(*T) *corev1.SecretReference) {
	if s.ttl <= 0 {
		return
	}
	var unread syncx.Map[corev1.SecretReference, bool]
	wake := make(chan struct{}, 1)
	note := func(_, object *T) {
		if object == nil {
			return
		}
		if ref := secretOf(object); ref != nil && s.kept.need(*ref) {
			unread.Set(*ref, true)
			select {
			case wake <- struct{}{}:
			default:
			}
		}
	}
	scan := func() {
		for object := range objects.All() {
			note(nil, object)
		}
	}
	defer objects.OnChange(note)()
	scan()

	// Beside the reads, which can take longer than a copy is kept.
	var scans sync.WaitGroup
	defer scans.Wait()
	scans.Go(func() { syncx.Every(ctx, scanPeriod, scan) })
	for {
		select {
		case <-ctx.Done():
			return
		case <-wake:
			s.readAhead(ctx, &unread)
		}
	}
}

// readAhead reads Secrets until the API server has answered for each, or ctx ends.
func (s *Secrets) readAhead(ctx context.Context, unread *syncx.Map[corev1.SecretReference, bool]) {
	for refs := unread.Snapshot(); len(refs) > 0; refs = unread.Snapshot() {
		for ref := range refs {
			pause := time.Duration(0)
			if s.kept.isStale(ref) {
				_, _ = s.Get(ctx, &ref) // a call that needs it reports the error
				pause = readAheadGap
			}
			if s.kept.isStale(ref) {
				pause = time.Second
			} else {
				unread.Delete(ref)
			}
			if !syncx.Sleep(ctx, pause) {
				return
			}
		}
	}
}

// keptSecrets holds the copies. The zero value is empty.
type keptSecrets struct {
	mu      sync.Mutex
	entries map[corev1.SecretReference]*keptSecret
	bytes   int
}

type keptSecret struct {
	// data is nil if it was never read, or had no room.
	data  map[string]string
	bytes int
	// answered is when the API server last answered for it, if only to say that it is gone.
	answered time.Time
	// tries counts each object's tries at a deletion since it was last read.
	tries  map[types.UID]int
	expiry *time.Timer
}

func (e *keptSecret) isStale() bool { return time.Since(e.answered) >= refreshAfter }

// renew returns a Secret's entry, and puts off its end. The caller holds k.mu.
func (k *keptSecrets) renew(ref corev1.SecretReference) *keptSecret {
	if e := k.entries[ref]; e != nil {
		e.expiry.Reset(keptFor)
		return e
	}
	if k.entries == nil {
		k.entries = map[corev1.SecretReference]*keptSecret{}
	}
	e := &keptSecret{expiry: time.AfterFunc(keptFor, func() { k.drop(ref) })}
	k.entries[ref] = e
	return e
}

func (k *keptSecrets) drop(ref corev1.SecretReference) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if e := k.entries[ref]; e != nil {
		e.expiry.Stop()
		k.setData(e, nil)
		delete(k.entries, ref)
	}
}

// need notes that an object names a Secret, and reports whether that should be read.
func (k *keptSecrets) need(ref corev1.SecretReference) (stale bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.renew(ref).isStale()
}

func (k *keptSecrets) isStale(ref corev1.SecretReference) bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	e := k.entries[ref]
	return e != nil && e.isStale()
}

// noteUnusable is for a Secret that is gone or is not text. Its copy stays.
func (k *keptSecrets) noteUnusable(ref corev1.SecretReference) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.entries[ref] != nil {
		k.renew(ref).answered = time.Now()
	}
}

// put replaces a copy. If there is no room, the largest go, so that a few cannot crowd out the rest.
func (k *keptSecrets) put(ref corev1.SecretReference, data map[string]string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	largest := k.renew(ref)
	largest.answered, largest.tries = time.Now(), nil
	k.setData(largest, data)
	for k.bytes > keptBytes {
		for _, e := range k.entries {
			if e.bytes > largest.bytes {
				largest = e
			}
		}
		k.setData(largest, nil)
	}
}

// setData keeps the count of bytes. The caller holds k.mu.
func (k *keptSecrets) setData(e *keptSecret, data map[string]string) {
	const bytesPerKey = 64
	k.bytes -= e.bytes
	e.data, e.bytes = data, 0
	for key, value := range data {
		e.bytes += bytesPerKey + len(key) + len(value)
	}
	k.bytes += e.bytes
}

func (k *keptSecrets) get(ref corev1.SecretReference) map[string]string {
	k.mu.Lock()
	defer k.mu.Unlock()
	if e := k.entries[ref]; e != nil {
		return maps.Clone(e.data)
	}
	return nil
}

// countTry returns the number of this try, or 0 if there is no copy.
func (k *keptSecrets) countTry(ref corev1.SecretReference, object types.UID) int {
	k.mu.Lock()
	defer k.mu.Unlock()
	e := k.entries[ref]
	if e == nil || e.data == nil {
		return 0
	}
	if e.tries == nil {
		e.tries = map[types.UID]int{}
	}
	e.tries[object]++
	return e.tries[object]
}
