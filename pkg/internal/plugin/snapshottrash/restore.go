package snapshottrash

import (
	"cmp"
	"context"
	"fmt"
	"reflect"
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Result describes a restored VolumeSnapshot.
type Result struct {
	Namespace string `json:"namespace"`
	Snapshot  string `json:"snapshot"`
	Content   string `json:"content"`
	Policy    string `json:"policy"`
	Ready     bool   `json:"ready"`
	// DeletionHadBegun says that the driver may have deleted the snapshot already.
	DeletionHadBegun bool `json:"deletionHadBegun,omitempty"`
	// WasNeverReady says that it was deleted before it was ready. A driver that cannot list snapshots does not tell whether it is now.
	WasNeverReady bool `json:"wasNeverReady,omitempty"`
}

// result takes a doubt that is still open for none, if a write to the old content can yet settle it.
func (p *plan) result() Result {
	from := originOf(p.made)
	return Result{
		Namespace: p.namespace, Snapshot: p.name, Content: p.made.Name, Policy: string(p.made.Spec.DeletionPolicy),
		DeletionHadBegun: from.Doubt == deletionBegun || from.Doubt == unconfirmed && (p.old == nil || p.isBeingDeleted),
		WasNeverReady:    from.WasNeverReady,
	}
}

// reprieve is the least time that a snapshot has left in the trash once its restore has begun.
const reprieve = 24 * time.Hour

// Restore brings a VolumeSnapshot back, and waits for it to be ready until ctx ends. A content that is being deleted, or that took
// its snapshot itself, cannot be bound again. So a new one takes over. At every step some content has the snapshot:
//
//  1. The new content is made. No deletion begins from then on.
//  2. The old content's deadline is put off. That write fails if a deletion has begun meanwhile.
//  3. The new content notes whether one had, and gets the old one's status.
//  4. The old content goes, with the policy Retain.
//  5. The VolumeSnapshot is made, once the old one has gone.
func (t Trash) Restore(ctx context.Context, req Request) (result Result, _ error) {
	for {
		p, err := t.plan(ctx, req)
		if err != nil {
			return result, err
		}
		result = p.result()
		if req.DryRun {
			return result, nil
		}
		err = t.takeOver(ctx, p)
		hasChanged := apierrors.IsConflict(err) || apierrors.IsNotFound(err) || apierrors.IsAlreadyExists(err)
		if hasChanged && syncx.Sleep(ctx, pollGap) {
			continue
		}
		if err == nil {
			err = t.createSnapshot(ctx, p)
		}
		if err != nil {
			return result, fmt.Errorf("the restore of %s is not finished; run it again: %w", req.Target, err)
		}
		result.Ready = t.awaitReady(ctx, p)
		return result, nil
	}
}

func (t Trash) takeOver(ctx context.Context, p *plan) (err error) {
	if p.made.UID == "" {
		if p.made, err = t.Client.VolumeSnapshotContents().Create(ctx, p.made, metav1.CreateOptions{}); err != nil {
			return err
		}
	}
	if ref := p.made.Spec.VolumeSnapshotRef; ref.Namespace != p.namespace || ref.Name != p.name {
		from := originOf(p.made)
		from.For = destination(p.made.Name, p.namespace, p.name)
		renamed := specPatch{Snapshot: map[string]string{"namespace": p.namespace, "name": p.name}}
		if p.made, err = t.patch(ctx, p.made, contentPatch{Metadata: metadataPatch{Annotations: from.change()}, Spec: renamed}); err != nil {
			return err
		}
	}
	if p.old == nil {
		return nil
	}
	if err := t.settleDoubt(ctx, p); err != nil {
		return err
	}
	if err := t.copyStatus(ctx, p); err != nil {
		return err
	}
	return t.retireAll(ctx, p.old)
}

func (t Trash) settleDoubt(ctx context.Context, p *plan) (err error) {
	from := originOf(p.made)
	if from.Doubt != unconfirmed {
		return nil
	}
	from.Doubt = deletionBegun
	if !p.isBeingDeleted {
		if err := t.putOffDeadline(ctx, p.old); err != nil {
			return err
		}
		from.Doubt = noDoubt
	}
	p.made, err = t.patch(ctx, p.made, contentPatch{Metadata: metadataPatch{Annotations: from.change()}})
	return err
}

// putOffDeadline also writes if there is nothing to change, to learn that the content is still as it was planned with.
func (t Trash) putOffDeadline(ctx context.Context, c *Content) error {
	marks, least := marksOf(c), time.Now().Add(reprieve)
	var patch contentPatch
	if endsSoon := isTrashed(c) && !marks.Deadline.IsZero() && marks.Deadline.Before(least); endsSoon || stateOf(c) == Deleting {
		patch.Metadata.Annotations = marks.Until(least)
	}
	_, err := t.patch(ctx, c, patch)
	return err
}

// copyStatus leaves it to the driver to call a doubtful snapshot ready. The sidecar's lookup may have come first, without size and time.
func (t Trash) copyStatus(ctx context.Context, p *plan) (err error) {
	old, has := statusOf(p.old), statusOf(p.made)
	if old.SnapshotHandle == nil {
		return nil
	}
	isSound := ptr.Deref(old.ReadyToUse, false) && originOf(p.made).Doubt == noDoubt
	want := has
	if has.SnapshotHandle == nil {
		want.SnapshotHandle, want.VolumeGroupSnapshotHandle = old.SnapshotHandle, old.VolumeGroupSnapshotHandle
	}
	want.ReadyToUse = new(isSound || ptr.Deref(has.ReadyToUse, false))
	want.RestoreSize, want.CreationTime = cmp.Or(old.RestoreSize, has.RestoreSize), cmp.Or(old.CreationTime, has.CreationTime)
	if !reflect.DeepEqual(want, has) {
		p.made, err = t.patch(ctx, p.made, contentPatch{Status: &want}, "status")
	}
	return err
}

// retireAll lists the contents again, since the sidecar may have copied the old one meanwhile.
func (t Trash) retireAll(ctx context.Context, old *Content) error {
	all, err := t.all(ctx)
	if err != nil {
		return err
	}
	replaced := origin{Content: old.Name, UID: old.UID}
	for _, c := range all {
		if !replaced.is(c) || !isOnItsWayOut(c) {
			continue
		}
		if err := t.retire(ctx, c); err != nil {
			return err
		}
	}
	return nil
}

// retire takes the finalizer off as the sidecar would, which may be stopped. The mark has the next run finish this.
func (t Trash) retire(ctx context.Context, c *Content) error {
	isSidecars := func(name string) bool { return name == wellknown.FinalizerSnapshotContent }
	rest := slices.DeleteFunc(append([]string{}, c.Finalizers...), isSidecars)
	annotations := marksOf(c).Keep()
	annotations[wellknown.AnnSnapshotBeingDeleted] = new("yes")
	c, err := t.patch(ctx, c, contentPatch{
		Metadata: metadataPatch{Annotations: annotations, Finalizers: &rest}, Spec: specPatch{Policy: snapshotv1.VolumeSnapshotContentRetain},
	})
	if err != nil || c.DeletionTimestamp != nil {
		return err
	}
	thatOne := metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(c.UID))}
	return cluster.IgnoreNotFound(t.Client.VolumeSnapshotContents().Delete(ctx, c.Name, thatOne))
}

func (t Trash) createSnapshot(ctx context.Context, p *plan) error {
	for {
		_, err := t.Client.VolumeSnapshots(p.namespace).Create(ctx, p.newSnapshot(), metav1.CreateOptions{})
		if !apierrors.IsAlreadyExists(err) {
			return err
		}
		taken, err := t.snapshot(ctx, p.namespace, p.name)
		if err != nil || taken != nil {
			p.old = nil
			return cmp.Or(err, p.checkName(taken))
		}
		if !syncx.Sleep(ctx, pollGap) {
			return fmt.Errorf("the old volumesnapshot/%s is still being deleted", p.name)
		}
	}
}

func (t Trash) awaitReady(ctx context.Context, p *plan) bool {
	for {
		// After an error it is read again.
		snapshot, _ := survey.Find(ctx, t.Client.VolumeSnapshots(p.namespace).Get, p.name)
		if snapshot != nil && snapshot.Status != nil && ptr.Deref(snapshot.Status.BoundVolumeSnapshotContentName, "") == p.made.Name &&
			ptr.Deref(snapshot.Status.ReadyToUse, false) {
			return true
		}
		if !syncx.Sleep(ctx, pollGap) {
			return false
		}
	}
}
