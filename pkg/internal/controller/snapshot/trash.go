package snapshot

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"github.com/prometheus/client_golang/prometheus"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// trash keeps a deleted snapshot for its delete-after period. A deleted content cannot be brought back, so a copy takes its place:
//
//  1. The original gets the deadline. Without a copy it is held until then.
//  2. The copy is made, with the policy Retain and the old VolumeSnapshot's UID. To upstream it is a retained content.
//  3. It gets the original's status, and then the deadline.
//  4. The original goes, and with it the VolumeSnapshot.
//  5. At the deadline the copy gets the policy Delete and is deleted. From there on it is a deletion like any other.
type trash struct {
	*parts
	cluster *cluster.Cluster
	deleter *deleter
}

func singleContents() cluster.Custom {
	return cluster.Custom{API: snapshotv1.SchemeGroupVersion.String(), Resource: "volumesnapshotcontents"}
}

// deleteOrKeep is for a content whose snapshot is due for deletion. It does not ask what else
// names the snapshot, since that may go before the deadline.
func (t *trash) deleteOrKeep(ctx context.Context, c *content) error {
	marks := c.trash()
	if t.deleter.checks.skipsTrash(c) || t.progress.notes.Get(c.UID).deleted {
		return t.deleter.delete(ctx, c)
	}
	if marks.Stage != mark.Trashed {
		period, err := t.kind.periodOf(ctx, c)
		if err != nil {
			return err
		}
		if period == 0 {
			return t.deleter.delete(ctx, c)
		}
		if err := t.deleter.checks.checkOwnerGone(ctx, c); err != nil {
			return err
		}
		if err := t.write(ctx, c, marks.Until(time.Now().Add(period))); err != nil {
			return err
		}
	}
	return t.replaceWithCopy(ctx, c)
}

func (t *trash) write(ctx context.Context, c *content, change mark.Change) error {
	patch := metadataPatch{Annotations: change}
	t.progress.addPlace(c, patch)
	return t.kind.store().PatchMetadata(ctx, c, patch)
}

func (t *trash) replaceWithCopy(ctx context.Context, c *content) error {
	deadline := c.trash().Deadline
	if deadline.IsZero() {
		return unclearDeadline(c)
	}
	// Only the original tells the next leader of a call that may still land.
	if err := t.progress.awaitLateCreate(c); err != nil {
		return err
	}
	original, err := cluster.GetCustom[snapshotv1.VolumeSnapshotContent](ctx, t.cluster, singleContents(), c.Name)
	switch {
	case apierrors.IsNotFound(err):
		return errGone
	case err != nil:
		return fmt.Errorf("cannot read the content: %w", err)
	case original.ResourceVersion != c.ResourceVersion:
		return changed()
	}
	name := mark.TrashName(c.UID)
	if err := t.createCopy(ctx, original, name); err != nil {
		return t.hold(ctx, c, err)
	}
	if err := t.finishCopy(ctx, c, name); err != nil {
		return err
	}
	if err := t.deleter.release(ctx, c); err != nil {
		return err
	}
	message := fmt.Sprintf("Snapshot %s is kept until %s, as VolumeSnapshotContent %s. To get it back, run "+
		"`kubectl outrigger restore volumesnapshot/%s -n %s`.",
		c.target().handle, deadline.Format(time.RFC3339), name, c.snapshot.Name, c.snapshot.Namespace)
	klog.FromContext(ctx).Info("Moved the snapshot to the trash", "message", message)
	for _, object := range c.objects() {
		t.events.Normal(object, wellknown.ReasonSnapshotTrashed, message)
	}
	return nil
}

func (t *trash) createCopy(ctx context.Context, original *snapshotv1.VolumeSnapshotContent, name string) error {
	if t.kind.store().Get(name) != nil {
		return nil
	}
	copied := mark.ImportOf(original, name)
	copied.Finalizers = []string{wellknown.FinalizerSnapshotContent}
	// With being-deleted there already, snapshot-controller writes no annotations, and upstream's sidecar can delete it.
	copied.Annotations[wellknown.AnnSnapshotBeingDeleted], copied.Annotations[wellknown.AnnMarkedFor] = "yes", name
	if err := cluster.CreateCustom(ctx, t.cluster, singleContents(), copied); !apierrors.IsAlreadyExists(err) {
		return err
	}
	return nil
}

// finishCopy leaves alone one that was kept or bound since an earlier try.
func (t *trash) finishCopy(ctx context.Context, c *content, name string) error {
	copied, err := t.kind.store().Live(ctx, name)
	switch {
	case err != nil:
		return fmt.Errorf("cannot read the content's copy: %w", err)
	case copied == nil || copied.DeletionTimestamp != nil || copied.target().handle != c.stored.handle:
		return queue.Retryf("VolumeSnapshotContent %s cannot keep the snapshot: it is being deleted, or names another", name).
			WithHint("A new one is made once that is gone")
	}
	marks, deadline := copied.trash(), c.trash().Deadline
	wasExtended := marks.Stage == mark.Trashed && marks.Deadline.Before(deadline)
	if marks.Stage != mark.Unfinished && !wasExtended {
		return nil
	}
	if err := t.kind.store().PatchStatus(ctx, copied, &c.stored, nil); err != nil {
		return ofCopy(err)
	}
	return ofCopy(t.write(ctx, copied, marks.Until(deadline)))
}

// hold is for a content that could not be copied.
func (t *trash) hold(ctx context.Context, c *content, cause error) error {
	marks := c.trash()
	left := time.Until(marks.Deadline)
	if left > 0 {
		return queue.Retryf("the snapshot is kept until %s, and its VolumeSnapshot is held until then, because the content cannot be copied: %w",
			marks.Deadline.Format(time.RFC3339), cause).
			WithHint("Let Outrigger create and delete volumesnapshotcontents. Or delete the snapshot's data now with " +
				"`kubectl outrigger trash purge volumesnapshotcontent/" + c.Name + "`").
			AtMost(left)
	}
	if err := t.write(ctx, c, marks.Expire()); err != nil {
		return err
	}
	return t.deleter.delete(ctx, c)
}

// release lets a content go that does not delete its snapshot.
func (t *trash) release(ctx context.Context, c *content) error {
	if c.trash().Stage != mark.Trashed {
		return t.deleter.release(ctx, c)
	}
	// Someone has set the original to Retain on its way to the trash. That goes for its copy too.
	copied, err := t.kind.store().Live(ctx, mark.TrashName(c.UID))
	switch {
	case err != nil:
		return fmt.Errorf("cannot read the content's copy: %w", err)
	case copied == nil:
		return t.deleter.keepAloud(ctx, c, "its content was deleted from the trash with the policy Retain")
	case copied.trash().Stage == mark.Unfinished:
		if err := t.kind.store().PatchStatus(ctx, copied, &c.stored, nil); err != nil {
			return ofCopy(err)
		}
		fallthrough
	case copied.trash().Stage == mark.Trashed:
		if err := t.write(ctx, copied, copied.trash().Keep()); err != nil {
			return ofCopy(err)
		}
	}
	return t.deleter.release(ctx, c)
}

// awaitDeadline deletes a copy whose time has come. Both writes fail if the plugin has changed it meanwhile.
func (t *trash) awaitDeadline(ctx context.Context, c *content) error {
	if marks := c.trash(); marks.Stage == mark.Trashed {
		if marks.Deadline.IsZero() {
			return unclearDeadline(c)
		}
		if left := time.Until(marks.Deadline); left > 0 {
			t.progress.reporter.Resolve(c.Name)
			return queue.Retryf("the snapshot is in the trash").ShowAs(queue.Deferred).After(left)
		}
		patch := metadataPatch{Annotations: marks.Expire()}
		patch.Annotations[c.names.beingDeleted] = new("yes")
		if !c.hasFinalizer() {
			patch.Finalizers = new(append(slices.Clone(c.Finalizers), c.names.finalizer))
		}
		if err := t.kind.store().PatchToDelete(ctx, c, patch); err != nil {
			return err
		}
	}
	err := cluster.IgnoreNotFound(cluster.DeleteCustom(ctx, t.cluster, singleContents(), &c.ObjectMeta))
	if apierrors.IsForbidden(err) {
		return queue.Retryf("the snapshot's time in the trash is over, and its content cannot be deleted: %w", err).
			WithHint("Let Outrigger delete volumesnapshotcontents. Or delete the snapshot's data yourself with " +
				"`kubectl delete volumesnapshotcontent " + c.Name + "`")
	}
	return err
}

// trashGauge is 0 on a standby, so that a sum counts each snapshot once.
func trashGauge(k *kind, node string, leads *atomic.Bool) prometheus.Collector {
	opts := prometheus.GaugeOpts{Name: "outrigger_trash_snapshots", Help: "Snapshots in the trash. 0 on a standby."}
	return prometheus.NewGaugeFunc(opts, func() (count float64) {
		if !leads.Load() {
			return 0
		}
		for c := range k.store().All() {
			if isOnNode(c, node) && c.trash().Stage == mark.Trashed {
				count++
			}
		}
		return count
	})
}

func unclearDeadline(c *content) error {
	return queue.Retryf("the snapshot is kept, because the annotation %s is no RFC 3339 time", wellknown.AnnDeleteAt).
		WithHint("Give it a new deadline with `kubectl outrigger trash extend volumesnapshotcontent/" + c.Name + " --by 7d`")
}

// ofCopy keeps a copy's end from being taken for the original's.
func ofCopy(err error) error {
	if errors.Is(err, errGone) {
		return changed()
	}
	return err
}
