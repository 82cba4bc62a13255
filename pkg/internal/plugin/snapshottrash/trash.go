// Package snapshottrash finds the snapshots whose VolumeSnapshots were deleted, changes their deadlines, and brings them back.
package snapshottrash

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// Content is short for its long name.
type Content = snapshotv1.VolumeSnapshotContent

// Trash is a cluster's.
type Trash struct {
	Client snapshotclient.SnapshotV1Interface
}

// Target is a deleted VolumeSnapshot, or else a content.
type Target struct{ Namespace, Snapshot, Content string }

func (t Target) String() string {
	if t.Content != "" {
		return "volumesnapshotcontent/" + t.Content
	}
	return "volumesnapshot/" + t.Snapshot + " in " + t.Namespace
}

func (t Target) means(c *Content) bool {
	ref := c.Spec.VolumeSnapshotRef
	return c.Name == t.Content || t.Content == "" && ref.Namespace == t.Namespace && ref.Name == t.Snapshot
}

// Entry describes a snapshot whose VolumeSnapshot has been deleted.
type Entry struct {
	Content   string    `json:"content"`
	Namespace string    `json:"namespace"`
	Snapshot  string    `json:"snapshot"`
	State     State     `json:"state"`
	Class     string    `json:"class"`
	Size      string    `json:"size"`
	Taken     time.Time `json:"taken,omitzero"`
	DeleteAt  time.Time `json:"deleteAt,omitzero"`
}

// Describe takes any content.
func Describe(c *Content) Entry {
	ref, status := c.Spec.VolumeSnapshotRef, statusOf(c)
	e := Entry{
		Content: c.Name, Namespace: ref.Namespace, Snapshot: ref.Name, State: stateOf(c), Class: ptr.Deref(c.Spec.VolumeSnapshotClassName, ""),
		Size: resource.NewQuantity(ptr.Deref(status.RestoreSize, 0), resource.BinarySI).String(), DeleteAt: marksOf(c).Deadline,
	}
	if status.CreationTime != nil {
		e.Taken = time.Unix(0, *status.CreationTime).UTC().Truncate(time.Second)
	}
	return e
}

func statusOf(c *Content) snapshotv1.VolumeSnapshotContentStatus {
	return ptr.Deref(c.Status, snapshotv1.VolumeSnapshotContentStatus{})
}

func handleOf(c *Content) string {
	return ptr.Deref(cmp.Or(statusOf(c).SnapshotHandle, c.Spec.Source.SnapshotHandle), "")
}

func marksOf(c *Content) mark.Snapshot {
	return mark.OfSnapshot(&c.ObjectMeta, c.Spec.VolumeSnapshotRef.UID)
}

func deletes(c *Content) bool { return c.Spec.DeletionPolicy == snapshotv1.VolumeSnapshotContentDelete }

func isSameSnapshot(a, b *Content) bool {
	return a.Spec.Driver == b.Spec.Driver && handleOf(a) == handleOf(b)
}

// all is sorted by VolumeSnapshot, newest first. A cluster without the CRD has none.
func (t Trash) all(ctx context.Context) ([]*Content, error) {
	items, err := survey.List[Content](ctx, t.Client.VolumeSnapshotContents().List, metav1.ListOptions{})
	var all []*Content
	for i := range items {
		all = append(all, &items[i])
	}
	slices.SortStableFunc(all, func(a, b *Content) int {
		x, y := a.Spec.VolumeSnapshotRef, b.Spec.VolumeSnapshotRef
		return cmp.Or(cmp.Compare(x.Namespace, y.Namespace), cmp.Compare(x.Name, y.Name), b.CreationTimestamp.Compare(a.CreationTimestamp.Time))
	})
	return all, cluster.IgnoreNotFound(err)
}

// List returns the contents that a namespace has in the trash or on their way in or out, or any if that is "".
func (t Trash) List(ctx context.Context, namespace string) ([]*Content, error) {
	all, err := t.all(ctx)
	copies := map[string]bool{}
	for _, c := range all {
		copies[c.Name] = marksOf(c).Stage != mark.Unfinished
	}
	return slices.DeleteFunc(all, func(c *Content) bool {
		isElsewhere := namespace != "" && c.Spec.VolumeSnapshotRef.Namespace != namespace
		return isElsewhere || stateOf(c) == "" || copies[mark.TrashName(c.UID)]
	}), err
}

// Find returns the one content in the trash that a target means.
func (t Trash) Find(ctx context.Context, target Target) (*Content, error) {
	all, err := t.List(ctx, "")
	found := slices.DeleteFunc(all, func(c *Content) bool { return !target.means(c) })
	if slices.ContainsFunc(found, isTrashed) {
		found = slices.DeleteFunc(found, func(c *Content) bool { return !isTrashed(c) })
	}
	switch {
	case err != nil:
		return nil, err
	case len(found) == 0:
		return nil, notInTrash(target)
	case len(found) > 1:
		return nil, ambiguous(target, found)
	}
	return found[0], nil
}

func notInTrash(target Target) error {
	return fmt.Errorf("%s is not in the trash; `kubectl outrigger trash list -A` shows what is", target)
}

func ambiguous(target Target, candidates []*Content) error {
	var lines strings.Builder
	for _, c := range candidates {
		fmt.Fprintf(&lines, "\n  volumesnapshotcontent/%s  taken %s", c.Name, Describe(c).Taken.Format(time.RFC3339))
	}
	return fmt.Errorf("%s has had %d snapshots; name the content that you mean:%s", target, len(candidates), lines.String())
}

// Change returns what a command does to a content in the trash.
type Change func(*Content) (mark.Change, error)

// Keep takes the deadline away.
func Keep(c *Content) (mark.Change, error) {
	if err := checkHasDeadline(c); err != nil {
		return nil, err
	}
	if deletes(c) {
		return nil, fmt.Errorf("only its deadline holds volumesnapshotcontent/%s, so it cannot be kept as it is; "+
			"to keep the snapshot: kubectl outrigger restore volumesnapshotcontent/%[1]s", c.Name)
	}
	return marksOf(c).Keep(), nil
}

// Extend moves the deadline, or the present if that is later.
func Extend(by time.Duration) Change {
	return func(c *Content) (mark.Change, error) {
		if err := checkHasDeadline(c); err != nil {
			return nil, err
		}
		marks := marksOf(c)
		from := slices.MaxFunc([]time.Time{marks.Deadline, time.Now()}, time.Time.Compare)
		return marks.Until(from.Add(by)), nil
	}
}

// Purge ends the wait. It leaves the deletion to the sidecar, which first looks for another content that needs the snapshot.
func Purge(c *Content) (mark.Change, error) {
	switch stateOf(c) {
	case Deleting:
		return mark.Change{}, nil
	case Restoring:
		return nil, checkHasDeadline(c)
	case Due, Trashed:
	}
	// This machine's clock may be ahead of the sidecar's.
	return marksOf(c).Until(time.Now().Add(-time.Hour)), nil
}

// Apply changes a content that is still in the trash. The sidecar's write at the deadline has the same precondition, so just one wins.
func (t Trash) Apply(ctx context.Context, seen *Content, change Change) (changed *Content, err error) {
	err = retry.RetryOnConflict(retry.DefaultRetry, func() error {
		c, err := survey.Find(ctx, t.Client.VolumeSnapshotContents().Get, seen.Name)
		switch {
		case err != nil:
			return err
		case c == nil || c.UID != seen.UID || stateOf(c) == "":
			return notInTrash(Target{Content: seen.Name})
		}
		annotations, err := change(c)
		if err != nil {
			return err
		}
		changed, err = t.patch(ctx, c, contentPatch{Metadata: metadataPatch{Annotations: annotations}})
		return err
	})
	return changed, err
}

type contentPatch struct {
	Metadata metadataPatch                           `json:"metadata"`
	Spec     specPatch                               `json:"spec,omitzero"`
	Status   *snapshotv1.VolumeSnapshotContentStatus `json:"status,omitempty"`
}

type metadataPatch struct {
	ResourceVersion string      `json:"resourceVersion"`
	Annotations     mark.Change `json:"annotations,omitempty"`
	Finalizers      *[]string   `json:"finalizers,omitempty"`
}

type specPatch struct {
	Policy   snapshotv1.DeletionPolicy `json:"deletionPolicy,omitempty"`
	Snapshot map[string]string         `json:"volumeSnapshotRef,omitempty"`
}

// patch fails with a Conflict if the content has changed since it was read.
func (t Trash) patch(ctx context.Context, c *Content, patch contentPatch, subresource ...string) (*Content, error) {
	patch.Metadata.ResourceVersion = c.ResourceVersion
	body, err := json.Marshal(patch)
	if err != nil {
		return nil, err
	}
	return t.Client.VolumeSnapshotContents().Patch(ctx, c.Name, types.MergePatchType, body, metav1.PatchOptions{}, subresource...)
}

const pollGap = 250 * time.Millisecond

// AwaitPurged reports whether a content has gone in time. If another content keeps its snapshot, it returns that one's name.
func (t Trash) AwaitPurged(ctx context.Context, purged *Content, until time.Time) (isGone bool, heir string, _ error) {
	for {
		all, err := t.all(ctx)
		sharers := slices.DeleteFunc(all, func(c *Content) bool { return !isSameSnapshot(c, purged) })
		isLeaving := func(c *Content) bool {
			marks := marksOf(c)
			isOver := marks.Stage == mark.Expired || isTrashed(c) && !marks.Deadline.IsZero() && marks.Deadline.Before(time.Now())
			return c.UID == purged.UID || isOver
		}
		if err == nil && !slices.ContainsFunc(sharers, isLeaving) {
			inherits := func(c *Content) bool { return deletes(c) || isTrashed(c) || marksOf(c).Stage == mark.Kept }
			if i := slices.IndexFunc(sharers, inherits); i >= 0 {
				heir = sharers[i].Name
			}
			return true, heir, nil
		}
		if err != nil || time.Now().After(until) || !syncx.Sleep(ctx, pollGap) {
			return false, "", err
		}
	}
}
