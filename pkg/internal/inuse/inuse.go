// Package inuse is the one answer to "may this volume be destroyed?". Deletion, recovery and
// recycling all ask it. It knows of attachments and PVs, and roles add reasons of their own.
package inuse

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

// Topic is signalled by a role's handlers when a PV or an attachment of a volume changes.
func Topic(handle string) string { return "handle/" + handle }

// Volume is one that is about to be destroyed.
type Volume struct {
	Handle string
	// Path, if set, is erased with it. Whatever uses a volume there uses this one too.
	Path place.Path
	// Ignores, if set, picks the PVs that do not count, such as the volume's own.
	Ignores func(pv *corev1.PersistentVolume) bool
	// IgnoresIdleAttachments counts an attachment only while its node lists the volume in use. It is
	// for a driver that cannot publish, whose attachments mean nothing and are easily left behind.
	IgnoresIdleAttachments bool
}

// Use is one reason to keep a volume.
type Use struct {
	// ByPV says that it is a PersistentVolume with the same handle, or in the same path.
	ByPV bool
	// Because completes "The volume is kept because", and Until completes "It is deleted as soon as".
	Because, Until string
	// Ended, if set, is polled for the end of a use that no handler hears of.
	Ended func(ctx context.Context) bool
	// handle is that of the volume which is used, if that is another one in the same place.
	handle string
}

// Wait completes a Requeue so that the end of the use wakes its key.
func (u Use) Wait(handle string, requeue *queue.Requeue) error {
	handle = cmp.Or(u.handle, handle)
	requeue = requeue.WakeOn(Topic(handle))
	if u.Ended != nil {
		requeue = requeue.Poll(queue.Poll{Topic: Topic(handle) + "/" + u.Because, Ready: u.Ended})
	}
	return requeue
}

// Uses is an answer. Only an empty one from Confirm allows a volume to be destroyed.
type Uses []Use

// Reason is a role's own reason to keep volumes.
type Reason interface {
	// Known returns the use that this process knows of, or nil. It makes no request.
	Known(handle string) *Use
	// Confirm also finds what other processes began before a time. The caches are current by then.
	Confirm(ctx context.Context, handle string, since time.Time) (*Use, error)
}

// LocalReason is a Reason that needs no request.
type LocalReason func(handle string) *Use

// Known implements Reason.
func (r LocalReason) Known(handle string) *Use { return r(handle) }

// Confirm implements Reason.
func (r LocalReason) Confirm(_ context.Context, handle string, _ time.Time) (*Use, error) {
	return r(handle), nil
}

// Reasons is a list that roles add to. The zero value is empty.
type Reasons struct {
	mu   sync.Mutex
	list []*Reason
}

// Add has a reason asked about every handle, until remove is called.
func (r *Reasons) Add(reason Reason) (remove func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.list = append(r.list, &reason)
	return func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.list = slices.DeleteFunc(r.list, func(added *Reason) bool { return added == &reason })
	}
}

func (r *Reasons) added() []*Reason {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.list)
}

// Known returns the first use that a reason knows of, or nil.
func (r *Reasons) Known(handle string) *Use {
	for _, reason := range r.added() {
		if use := (*reason).Known(handle); use != nil {
			return use
		}
	}
	return nil
}

// Confirm returns the first use that a reason finds, or nil.
func (r *Reasons) Confirm(ctx context.Context, handle string, since time.Time) (*Use, error) {
	for _, reason := range r.added() {
		if use, err := (*reason).Confirm(ctx, handle, since); use != nil || err != nil {
			return use, err
		}
	}
	return nil, nil
}

// Checker finds the uses of volumes. All roles of a process share one.
type Checker struct {
	cluster *cluster.Cluster
	reasons Reasons

	// Dependents do not keep a volume, but explain why a driver refuses to delete it.
	Dependents Reasons
	// Snapshots are the reasons to keep a snapshot, by its handle.
	Snapshots Reasons
	// BeforePublish are the reasons to put off a volume's publish. Each one ends by itself.
	BeforePublish Reasons
}

// NewChecker returns a Checker that knows of attachments and PVs.
func NewChecker(c *cluster.Cluster) *Checker { return &Checker{cluster: c} }

// Add has a reason asked about every volume, until remove is called.
func (c *Checker) Add(reason Reason) (remove func()) { return c.reasons.Add(reason) }

// Known returns the uses that the caches show now. It makes no request, so an empty answer proves nothing.
func (c *Checker) Known(v Volume) Uses {
	var uses Uses
	pvs := c.cluster.VolumesIn(v.Handle, v.Path)
	handles := c.handlesOf(v, pvs)
	for _, handle := range handles {
		if attachments := c.cluster.AttachmentsOf(handle); len(attachments) > 0 && !v.IgnoresIdleAttachments {
			uses = append(uses, v.through(handle, attachedTo(attachments)))
		}
	}
	for _, pv := range pvs {
		if v.Ignores == nil || !v.Ignores(pv) {
			uses = append(uses, namedBy(pv, c.cluster.Scope.Handle(pv), v.Handle))
		}
	}
	for _, handle := range handles {
		if use := c.reasons.Known(handle); use != nil {
			uses = append(uses, v.through(handle, *use))
		}
	}
	return uses
}

// Confirm returns the uses that began before a time. With an error nothing is known, and the volume must be kept.
func (c *Checker) Confirm(ctx context.Context, v Volume, since time.Time) (Uses, error) {
	if err := c.WaitCurrent(ctx, since); err != nil {
		return nil, err
	}
	if uses := c.Known(v); len(uses) > 0 {
		return uses, nil
	}
	for _, handle := range c.handlesOf(v, c.cluster.VolumesIn(v.Handle, v.Path)) {
		use, err := c.confirmHandle(ctx, handle, v.IgnoresIdleAttachments, since)
		if err != nil {
			return nil, err
		}
		if use != nil {
			return Uses{v.through(handle, *use)}, nil
		}
	}
	return nil, nil
}

func (c *Checker) confirmHandle(ctx context.Context, handle string, asksNodes bool, since time.Time) (*Use, error) {
	if asksNodes {
		if use, err := c.usedOnNode(ctx, handle); use != nil || err != nil {
			return use, err
		}
	}
	return c.reasons.Confirm(ctx, handle, since)
}

// handlesOf returns a volume's handle, and then the others that the PVs in its place have.
func (c *Checker) handlesOf(v Volume, pvs []*corev1.PersistentVolume) []string {
	var others []string
	for _, pv := range pvs {
		if handle := c.cluster.Scope.Handle(pv); handle != v.Handle {
			others = append(others, handle)
		}
	}
	slices.Sort(others)
	return append([]string{v.Handle}, slices.Compact(others)...)
}

// through makes the use of a volume in v's place one of v.
func (v Volume) through(handle string, use Use) Use {
	if handle != v.Handle {
		use.handle, use.Because = handle, fmt.Sprintf("volume %.128s shares its storage, and %s", handle, use.Because)
	}
	return use
}

// WaitCurrent makes the caches of PVs and attachments show all that happened before a time.
func (c *Checker) WaitCurrent(ctx context.Context, since time.Time) error {
	var caches errgroup.Group
	caches.Go(func() error { return c.cluster.Volumes.WaitCurrent(ctx, since) })
	caches.Go(func() error { return c.cluster.Attachments.WaitCurrent(ctx, since) })
	return ExplainStale("volume", caches.Wait())
}

// maxCheckAge is how old the proof that the caches are current may be when a call to delete starts.
const maxCheckAge = 2 * time.Second

// CheckedSince is the time before which a deletion's checks must show every change. It is never before the deletion became due.
func CheckedSince(due time.Time) time.Time {
	return slices.MaxFunc([]time.Time{due, time.Now().Add(-maxCheckAge)}, time.Time.Compare)
}

// ExplainStale turns the error of a cache that is behind into a wait. Kept is "volume" or "snapshot".
func ExplainStale(kept string, err error) error {
	if !errors.Is(err, cache.ErrStale) {
		return err
	}
	return queue.Retryf("the %s is kept until it is certain that nothing uses it: %w", kept, err).
		ShowAs(queue.Busy).
		WithHint("Check the API server if this lasts")
}

func attachedTo(attachments []*storagev1.VolumeAttachment) Use {
	var nodes []string
	for _, va := range attachments {
		nodes = append(nodes, va.Spec.NodeName)
	}
	slices.Sort(nodes)
	return Use{Because: "it is still attached to node " + strings.Join(slices.Compact(nodes), ", "), Until: "it is detached"}
}

func namedBy(pv *corev1.PersistentVolume, itsHandle, handle string) Use {
	relation := "names the same volume handle"
	if itsHandle != handle {
		relation = "shares its storage"
	}
	because := fmt.Sprintf("PV %s %s (it is %s, with policy %s)", pv.Name, relation, pv.Status.Phase, pv.Spec.PersistentVolumeReclaimPolicy)
	return Use{ByPV: true, Because: because, Until: "that PV is gone", handle: itsHandle}
}

// usedOnNode finds a node that has an attachment of a volume, and lists it in use.
func (c *Checker) usedOnNode(ctx context.Context, handle string) (*Use, error) {
	for _, va := range c.cluster.AttachmentsOf(handle) {
		node, err := c.cluster.Client.CoreV1().Nodes().Get(ctx, va.Spec.NodeName, metav1.GetOptions{})
		switch {
		// Without the permission, it goes as with upstream, which ignores such attachments.
		case apierrors.IsNotFound(err) || apierrors.IsForbidden(err):
		case err != nil:
			return nil, err
		case c.cluster.Scope.ListsInUse(node, handle):
			ended := func(ctx context.Context) bool {
				use, err := c.usedOnNode(ctx, handle)
				return use == nil && err == nil
			}
			return &Use{Because: "node " + node.Name + " still lists it as in use", Until: "its pod there has stopped", Ended: ended}, nil
		}
	}
	return nil, nil
}
