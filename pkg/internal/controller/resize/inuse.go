package resize

import (
	"context"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// calls is the resizer's reason to keep a volume: a call for it is running, or may still land.
// Only a provisioner in the same process learns of it.
type calls struct {
	// running counts the calls by the volume's handle.
	running syncx.Map[string, int]
	late    *call.Late
}

func (c *calls) begin(handle string) (end func()) {
	c.running.Update(handle, func(n *int) { *n++ })
	return func() { c.running.Update(handle, func(n *int) { *n-- }) }
}

// inherit takes each call that a claim shows for the last leader's, until stop is called before this term's first write.
// It looks at once, since the claim may be deleted before its turn comes.
func (c *calls) inherit(from *claims) (stop func()) {
	look := func(_, claim *corev1.PersistentVolumeClaim) {
		if claim == nil || !showsCall(claim) {
			return
		}
		if pv := from.cluster.Volumes.Get(claim.Spec.VolumeName); pv != nil {
			c.late.Inherit(from.cluster.Scope.Handle(pv))
		}
	}
	stop = sync.OnceFunc(from.cache.OnChange(look))
	for claim := range from.cache.All() {
		look(nil, claim)
	}
	return stop
}

func (c *calls) use(handle string) *inuse.Use {
	use := &inuse.Use{Ended: func(context.Context) bool { return c.use(handle) == nil }}
	switch {
	case c.running.Get(handle) > 0:
		use.Because, use.Until = "an expansion or a change of it is running", "that has ended"
	case c.late.Left(handle) > 0:
		use.Because, use.Until = "an expansion or a change of it may still take effect", "--late-call-wait has passed"
	default:
		return nil
	}
	return use
}

// Some drivers expand only a detached volume, and answer FailedPrecondition otherwise. Such an expansion has one try
// after the detach, before the volume is attached again. Until then it is retried like any failure, since drivers
// give that code for passing states too, unless the driver has declared that it expands only offline.

// offline makes expansions and publishes take those turns.
type offline struct {
	env *role.Env
	// awaitsDetach is --handle-volume-inuse-error, for such a driver.
	awaitsDetach bool
	// waits is keyed by the volume's handle.
	waits syncx.Map[string, offlineWait]
}

// offlineWait is for a volume whose last expansion was refused in that way.
type offlineWait struct {
	refused bool
	// owed says that the volume was attached then, so that a try after its detach is still to come.
	owed bool
	// holdsSince is when a publish first waited for that try.
	holdsSince time.Time
}

// tried ends the publishes' wait, whatever came of the try: a failing expansion never holds a pod.
func (o *offline) tried(handle string, refused, wasAttached bool) {
	o.waits.Delete(handle)
	if refused {
		o.waits.Set(handle, offlineWait{refused: true, owed: wasAttached})
	}
}

// publishedOn returns the attachments for which the volume may be published.
func (o *offline) publishedOn(handle string) []*storagev1.VolumeAttachment {
	finalizer := wellknown.AttacherFinalizer(o.env.Driver.Name)
	return slices.DeleteFunc(o.env.Cluster.AttachmentsOf(handle), func(va *storagev1.VolumeAttachment) bool {
		return !slices.Contains(va.Finalizers, finalizer)
	})
}

// awaitDetach returns nil unless another call would only be refused again.
func (o *offline) awaitDetach(handle string) error {
	attachments := o.publishedOn(handle)
	if !o.awaitsDetach || !o.waits.Get(handle).refused || len(attachments) == 0 {
		return nil
	}
	o.waits.Update(handle, func(w *offlineWait) { w.owed = true })
	wait := queue.Waitf("the driver expands this volume only while it is detached").KeepBackoff()
	o.explain(handle, wait)
	return wait
}

func (o *offline) explain(handle string, r *queue.Requeue) {
	r = r.WakeOn(inuse.Topic(handle))
	r.Hint = "If the driver expands only volumes that are not in use, stop the pods that use this one"
	if attachments := o.publishedOn(handle); len(attachments) > 0 {
		r.Hint = "It is attached to node " + attachments[0].Spec.NodeName +
			". If that is why, stop the pod that uses it there, and it is expanded before it is attached again"
	}
}

// expansionGoesFirst is the resizer's reason to put off a publish.
func (o *offline) expansionGoesFirst(handle string) *inuse.Use {
	stays := func(va *storagev1.VolumeAttachment) bool { return va.DeletionTimestamp == nil }
	if slices.ContainsFunc(o.publishedOn(handle), stays) {
		return nil
	}
	var wait offlineWait
	o.waits.Update(handle, func(w *offlineWait) {
		if w.owed && w.holdsSince.IsZero() {
			w.holdsSince = time.Now()
		}
		wait = *w
	})
	// The bound is for a detach that fails, or workers that are all busy.
	if !wait.owed || time.Since(wait.holdsSince) > 3*o.env.Tuning.Timeout {
		return nil
	}
	return &inuse.Use{
		Because: "the volume is first expanded, which its driver does only while it is detached",
		Until:   "one try of that has ended",
		Ended:   func(context.Context) bool { return o.expansionGoesFirst(handle) == nil },
	}
}
