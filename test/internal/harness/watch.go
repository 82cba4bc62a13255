package harness

import (
	"context"
	"fmt"
	"sync"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"
)

// Watched follows the objects of one kind through a watch. It lets any number of goroutines
// wait, where polling would load the API server or blur a measurement.
type Watched[O Object] struct {
	mu      sync.Mutex
	objects map[string]O
	changed map[string]chan struct{}
}

// WatchClaims follows the claims in the scenario's namespace.
func (s *Scenario) WatchClaims() *Watched[*corev1.PersistentVolumeClaim] {
	return watch(s, s.Client.CoreV1().RESTClient(), "persistentvolumeclaims", s.Namespace, &corev1.PersistentVolumeClaim{})
}

// WatchPVs follows all PVs.
func (s *Scenario) WatchPVs() *Watched[*corev1.PersistentVolume] {
	return watch(s, s.Client.CoreV1().RESTClient(), "persistentvolumes", "", &corev1.PersistentVolume{})
}

// WatchPV follows the PV with that name.
func (s *Scenario) WatchPV(name string) *Watched[*corev1.PersistentVolume] {
	named := fields.OneTermEqualSelector("metadata.name", name)
	return follow(s, cache.NewListWatchFromClient(s.Client.CoreV1().RESTClient(), "persistentvolumes", "", named), &corev1.PersistentVolume{})
}

// WatchNodes follows all nodes.
func (s *Scenario) WatchNodes() *Watched[*corev1.Node] {
	return watch(s, s.Client.CoreV1().RESTClient(), "nodes", "", &corev1.Node{})
}

// WatchAttachments follows all attachments.
func (s *Scenario) WatchAttachments() *Watched[*storagev1.VolumeAttachment] {
	return watch(s, s.Client.StorageV1().RESTClient(), "volumeattachments", "", &storagev1.VolumeAttachment{})
}

func watch[O Object](s *Scenario, client cache.Getter, resource, namespace string, kind O) *Watched[O] {
	return follow(s, cache.NewListWatchFromClient(client, resource, namespace, fields.Everything()), kind)
}

func follow[O Object](s *Scenario, source cache.ListerWatcher, kind O) *Watched[O] {
	w := &Watched[O]{objects: map[string]O{}, changed: map[string]chan struct{}{}}
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: source,
		ObjectType:    kind,
		Handler: cache.ResourceEventHandlerFuncs{
			AddFunc:    func(o any) { w.note(o, true) },
			UpdateFunc: func(_, o any) { w.note(o, true) },
			DeleteFunc: func(o any) { w.note(o, false) },
		},
	})
	go informer.RunWithContext(s.Ctx)
	s.Until(fmt.Sprintf("the watch on each %T", kind), informer.HasSynced)
	return w
}

func (w *Watched[O]) note(event any, exists bool) {
	if missed, ok := event.(cache.DeletedFinalStateUnknown); ok {
		event = missed.Obj
	}
	o := event.(O)
	w.mu.Lock()
	defer w.mu.Unlock()
	if exists {
		w.objects[o.GetName()] = o
	} else {
		delete(w.objects, o.GetName())
	}
	if changed := w.changed[o.GetName()]; changed != nil {
		close(changed)
		delete(w.changed, o.GetName())
	}
}

// Get returns the object with that name, as it was last seen. Do not change it.
func (w *Watched[O]) Get(name string) (o O, exists bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	o, exists = w.objects[name]
	return o, exists
}

// Any says whether a condition holds for some object.
func (w *Watched[O]) Any(holds func(O) bool) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, o := range w.objects {
		if holds(o) {
			return true
		}
	}
	return false
}

// Await returns the object with that name once it exists and the condition, if any, holds. Do not change it.
func (w *Watched[O]) Await(ctx context.Context, name string, holds func(O) bool) (O, error) {
	return w.await(ctx, name, func(o O, exists bool) bool { return exists && (holds == nil || holds(o)) })
}

// AwaitGone returns once the object, which Await must have seen, is gone.
func (w *Watched[O]) AwaitGone(ctx context.Context, name string) error {
	_, err := w.await(ctx, name, func(_ O, exists bool) bool { return !exists })
	return err
}

func (w *Watched[O]) await(ctx context.Context, name string, done func(O, bool) bool) (O, error) {
	for {
		w.mu.Lock()
		o, exists := w.objects[name]
		if done(o, exists) {
			w.mu.Unlock()
			return o, nil
		}
		if w.changed[name] == nil {
			w.changed[name] = make(chan struct{})
		}
		changed := w.changed[name]
		w.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
			return o, fmt.Errorf("wait for %T %s (exists: %t): %w", o, name, exists, context.Cause(ctx))
		}
	}
}

// IsBound is a condition for Await.
func IsBound(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Status.Phase == corev1.ClaimBound
}

// IsAttached is a condition for Await.
func IsAttached(va *storagev1.VolumeAttachment) bool { return va.Status.Attached }
