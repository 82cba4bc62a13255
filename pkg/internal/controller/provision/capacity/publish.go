package capacity

import (
	"cmp"
	"context"
	"fmt"
	"hash/fnv"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/topology"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// warningPause is the least time between two Warnings on a class: a broken backend fails in every segment.
const warningPause = 30 * time.Second

func (c *Controller) reconcile(ctx context.Context, j job) error {
	if j.lane == laneNewest {
		c.overtake(ctx)
		return nil
	}
	unlock, err := c.locks.Lock(ctx, j.String())
	if err != nil {
		return err
	}
	defer unlock()
	err = c.sync(ctx, j.target)
	c.failing.Update(j.target, func(failing *bool) { *failing = err != nil })
	return err
}

// sync leaves one current object for a wanted target, and none for any other.
func (c *Controller) sync(ctx context.Context, t target) error {
	// The oldest stays, so that two processes without election choose the same.
	objects := c.objects.ByIndex(t.String())
	slices.SortStableFunc(objects, func(a, b *storagev1.CSIStorageCapacity) int {
		return a.CreationTimestamp.Compare(b.CreationTimestamp.Time)
	})
	class := c.cfg.Cluster.Classes.Get(t.class)
	segment, known := c.segments.get(t.segment)
	if !known || !c.publishes(class) {
		return c.remove(ctx, objects)
	}
	if len(objects) == 0 {
		return c.publish(ctx, class, segment, &storagev1.CSIStorageCapacity{
			ObjectMeta:       metav1.ObjectMeta{GenerateName: "csisc-", Labels: c.labels},
			StorageClassName: class.Name, NodeTopology: &metav1.LabelSelector{MatchLabels: segment},
		})
	}
	if err := c.remove(ctx, objects[1:]); err != nil {
		return err
	}
	return c.publish(ctx, class, segment, objects[0])
}

func (c *Controller) publish(
	ctx context.Context,
	class *storagev1.StorageClass,
	segment topology.Segment,
	object *storagev1.CSIStorageCapacity,
) error {
	where := cmp.Or(segment.String(), "the cluster")
	reply, err := c.cfg.Term.Driver.GetCapacity(ctx, request(class, segment))
	if err != nil {
		return fmt.Errorf("cannot learn the capacity for %s: %w", where, err)
	}
	next := revised(object, reply, c.owner)
	if equality.Semantic.DeepEqual(object, next) {
		return nil
	}
	client := c.cfg.Writer.StorageV1().CSIStorageCapacities(c.cfg.Namespace)
	if object.UID == "" {
		next, err = client.Create(ctx, next, metav1.CreateOptions{})
	} else {
		// This cache trims nothing but managed fields, which an update without them keeps.
		next, err = client.Update(ctx, next, metav1.UpdateOptions{})
		if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
			return queue.Racef("the object has just changed: %w", err).After(time.Second)
		}
	}
	if err != nil {
		return fmt.Errorf("cannot publish the capacity for %s: %w", where, err)
	}
	c.objects.ApplyWrite(next)
	return nil
}

func (c *Controller) remove(ctx context.Context, objects []*storagev1.CSIStorageCapacity) error {
	for _, object := range objects {
		if err := c.cfg.Term.Check(); err != nil {
			return err
		}
		err := c.cfg.Writer.StorageV1().
			CSIStorageCapacities(c.cfg.Namespace).
			Delete(ctx, object.Name, *metav1.NewPreconditionDeleteOptions(string(object.UID)))
		if cluster.IgnoreNotFound(err) != nil {
			return fmt.Errorf("cannot delete the obsolete CSIStorageCapacity %s: %w", object.Name, err)
		}
	}
	return nil
}

func (c *Controller) warn(ctx context.Context, name string, err error, retry time.Duration) {
	ref := corev1.ObjectReference{APIVersion: "storage.k8s.io/v1", Kind: "StorageClass", Name: name}
	if class := c.cfg.Cluster.Classes.Get(name); class != nil {
		ref.UID = class.UID
	}
	id := name + "/" + string(ref.UID)
	if _, justWarned := c.warned.Get(id); justWarned || !queue.IsFailure(err) {
		return
	}
	c.warned.Set(id, true, warningPause)
	c.reporter.Report(ctx, report.Subject{Key: id, Objects: []corev1.ObjectReference{ref}, Failed: wellknown.ReasonCapacityFailed}, err, retry)
	c.reporter.Resolve(id) // a class has no status to keep current
}

// objectLabels are upstream's, down to how a long node name is shortened.
func objectLabels(scope cluster.Scope) labels.Set {
	return labels.Set{wellknown.LabelCapacityDriver: scope.Driver, wellknown.LabelCapacityManager: manager(scope.Node)}
}

func manager(node string) string {
	const base = "external-provisioner"
	if node == "" {
		return base
	}
	whole := base + "-" + node
	if len(whole) <= validation.LabelValueMaxLength {
		return whole
	}
	if room := validation.LabelValueMaxLength - len("-12345678-") - len(node); room > 0 {
		return base[:room] + "-" + digest(base) + "-" + node
	}
	return base + "-" + digest(whole)
}

func digest(text string) string {
	hash := fnv.New32a()
	hash.Write([]byte(text))
	return fmt.Sprintf("%08x", hash.Sum32())
}

// noSegment stands for a selector that is no segment's, which makes its object obsolete.
const noSegment = "?"

func targetOf(object *storagev1.CSIStorageCapacity) target {
	if object.NodeTopology == nil || len(object.NodeTopology.MatchExpressions) > 0 {
		return target{object.StorageClassName, noSegment}
	}
	return target{object.StorageClassName, topology.Segment(object.NodeTopology.MatchLabels).String()}
}

// request keeps the csi.storage.k8s.io/ parameters, as upstream does for this call.
// It has no templates, which need a claim.
func request(class *storagev1.StorageClass, segment topology.Segment) *csi.GetCapacityRequest {
	r := &csi.GetCapacityRequest{Parameters: maps.Clone(class.Parameters)}
	maps.DeleteFunc(r.Parameters, func(key, _ string) bool { return strings.HasPrefix(key, wellknown.Prefix) })
	if len(segment) > 0 {
		r.AccessibleTopology = &csi.Topology{Segments: segment}
	}
	return r
}

// revised returns a copy of object with the driver's figures and the owner, if there is one.
func revised(
	object *storagev1.CSIStorageCapacity,
	reply *csi.GetCapacityResponse,
	owner *metav1.OwnerReference,
) *storagev1.CSIStorageCapacity {
	object = object.DeepCopy()
	// CSI forbids negative figures, but overcommitted pools give them; refusing one would leave a stale, larger figure.
	object.Capacity = resource.NewQuantity(max(reply.GetAvailableCapacity(), 0), resource.BinarySI)
	object.MaximumVolumeSize = nil
	if limit := reply.GetMaximumVolumeSize(); limit != nil {
		object.MaximumVolumeSize = resource.NewQuantity(max(limit.GetValue(), 0), resource.BinarySI)
	}
	if owner != nil && !slices.ContainsFunc(object.OwnerReferences, func(r metav1.OwnerReference) bool { return r.UID == owner.UID }) {
		// The API server allows one controller, so the previous one has to go.
		others := slices.DeleteFunc(object.OwnerReferences, func(r metav1.OwnerReference) bool { return ptr.Deref(r.Controller, false) })
		object.OwnerReferences = append(others, *owner)
	}
	return object
}

const maxArrivals = 256

// arrivals is a stack of the latest new targets. Each also has a key in
// laneChanged, but there a new node would wait behind a whole burst of others.
type arrivals struct {
	mu    sync.Mutex
	stack []target
}

func (a *arrivals) push(t target) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.stack) == maxArrivals {
		a.stack = slices.Delete(a.stack, 0, 1)
	}
	a.stack = append(a.stack, t)
}

func (a *arrivals) pop() (t target, found bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if last := len(a.stack) - 1; last >= 0 {
		t, found, a.stack = a.stack[last], true, a.stack[:last]
	}
	return t, found
}

// overtake publishes the newest target that has no object, and queues itself for the next.
func (c *Controller) overtake(ctx context.Context) {
	for t, found := c.arrivals.pop(); found; t, found = c.arrivals.pop() {
		if c.tryEarly(ctx, t) {
			c.queue.Add(job{lane: laneNewest})
			return
		}
	}
}

// tryEarly reports whether a target needed the turn. Retrying and reporting are left to its own key.
func (c *Controller) tryEarly(ctx context.Context, t target) bool {
	unlock, err := c.locks.Lock(ctx, t.String())
	if err != nil {
		return false
	}
	defer unlock()
	if !c.wanted(t) || c.failing.Get(t) || len(c.objects.ByIndex(t.String())) > 0 {
		return false
	}
	if err := c.sync(ctx, t); err != nil {
		klog.FromContext(ctx).V(4).Info("Cannot publish a new segment ahead of its turn", "class", t.class, "segment", t.segment, "err", err)
	}
	return true
}
