package reclaim

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/library"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/turn"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// deleter has the steps that the library asks for.
type deleter struct {
	cluster *cluster.Cluster
	places  places
	notes   *notebook
	marks   *marker
	checks  checks

	calls      call.Caller
	driver     Driver
	turns      *turn.Gate
	records    Records
	dependents *inuse.Reasons
	reporter   *report.Reporter
	metrics    *library.Metrics
	onDelete   func(*corev1.PersistentVolume)
	// dueSince is when a PV's present work became due.
	dueSince func(name string) time.Time
}

// DeleteVolume deletes the volume of a Released PV, once it is proved that nothing uses it.
func (d *deleter) DeleteVolume(ctx context.Context, pv *corev1.PersistentVolume) error {
	if d.notes.of(pv).volumeDeleted {
		return nil
	}
	start := time.Now()
	t, err := d.targetOf(pv)
	if err != nil {
		return err
	}
	// A first look, on caches that may be behind.
	if err := d.checks.checkKnownUses(t); err != nil {
		return err
	}
	prepared, release, err := d.prepare(ctx, pv)
	if err != nil {
		return err
	}
	defer release()
	if err := d.driver.Ready(); err != nil {
		return err
	}
	if err := d.checks.confirm(ctx, t, d.dueSince(pv.Name)); err != nil {
		return err
	}
	if err := d.callUnlessShared(ctx, t, prepared); err != nil {
		return err
	}

	d.metrics.Deleted(pv.Spec.StorageClassName, time.Since(start))
	klog.FromContext(ctx).Info("Deleted", "pv", pv.Name, "handle", t.volume.Handle)
	if hadFailed := d.reporter.Resolve(subject(pv.Name)); hadFailed {
		d.reporter.Normal(report.Volume(pv), wellknown.ReasonVolumeDeleted, "Successfully deleted volume "+t.volume.Handle)
	}
	return nil
}

// target is what is to be deleted.
type target struct {
	pv       *corev1.PersistentVolume
	volume   inuse.Volume
	migrated bool
}

func (d *deleter) targetOf(pv *corev1.PersistentVolume) (target, error) {
	name, able := d.calls.Driver.Name, d.calls.Driver.Capabilities
	spec, migrated, err := translate.CSISpec(pv, name)
	if err != nil {
		return target{}, queue.Retry(err).WithHint("To keep the data, set the PV's reclaim policy to Retain. " +
			"Otherwise its own driver destroys the data once you correct the annotation " + wellknown.AnnProvisionedBy)
	}
	if !able.CreateDelete {
		return target{}, queue.Retryf("driver %s cannot delete volumes: it lacks the capability CREATE_DELETE_VOLUME", name).
			WithHint("Set the PV's reclaim policy to Retain. The data is destroyed only if you then delete the volume in the backend")
	}
	volume := inuse.Volume{
		Handle: spec.CSI.VolumeHandle, Path: d.places.leaver(pv).Place.Path,
		// Other PVs are a matter for the rule, in callUnlessShared.
		Ignores:                func(*corev1.PersistentVolume) bool { return true },
		IgnoresIdleAttachments: !able.Publish,
	}
	return target{pv, volume, migrated}, nil
}

func (d *deleter) prepare(ctx context.Context, pv *corev1.PersistentVolume) (_ *call.Call, release func(), _ error) {
	class := translate.ClassOfVolume(pv)
	secret, err := translate.DeletionSecret(pv, d.cluster.Classes.Get(class))
	if err != nil {
		return nil, nil, queue.Retryf("cannot tell which Secret StorageClass %s means for deletion: %w", class, err).
			WithHint("Name it in the PV's annotations " + wellknown.AnnDeletionSecretName + " and -namespace").
			WakeOn(topicClass(class))
	}
	plan := call.Plan{
		Op: driver.OpDelete, Tenant: cluster.NamespaceOf(pv), Class: class, Subject: pv.Name,
		Secret: secret, Purpose: call.Delete, Object: pv.UID,
	}
	return d.calls.PrepareInSlot(ctx, plan)
}

// erasingRetry is the longest pause between the tries of a deletion that the driver is still at, since claims may wait for its end.
const erasingRetry = 10 * time.Second

// callUnlessShared looks last of all for a PV that needs the storage, and keeps a claim from moving in until the call has ended.
func (d *deleter) callUnlessShared(ctx context.Context, t target, prepared *call.Call) error {
	if err := d.turns.BeginDelete(d.places.deletionOf(t.pv)); err != nil {
		return err
	}
	err := d.checkUnneeded(ctx, t)
	if err == nil {
		err = d.send(ctx, t, prepared)
	}
	if erasing := d.turns.EndDelete(t.pv.Name, err); erasing {
		return queue.Retry(err).AtMost(erasingRetry)
	}
	return err
}

func (d *deleter) checkUnneeded(ctx context.Context, t target) error {
	pv := d.cluster.Volumes.Get(t.pv.Name)
	if pv == nil || !sameInputs(pv, t.pv) {
		return lookAgain(nil)
	}
	if d.places.judge(pv).Step != sharing.Delete {
		return cmp.Or(d.marks.review(ctx, pv), lookAgain(nil))
	}
	if sharer := d.places.possibleSharer(pv); sharer != "" {
		return cmp.Or(d.marks.retainShared(ctx, pv, sharer), lookAgain(nil))
	}
	return nil
}

func (d *deleter) send(ctx context.Context, t target, prepared *call.Call) error {
	d.onDelete(t.pv)
	err := prepared.Send(func() error { return d.driver.DeleteVolume(ctx, t.volume.Handle, prepared.Secrets, t.migrated) })
	d.noteDoubt(ctx, t.pv, err)
	if err == nil {
		// Before the turn ends, since a create can then make a volume with the same handle.
		d.notes.update(t.pv, func(n *notes) { n.volumeDeleted = true })
		return nil
	}
	failure := prepared.Failure(err).WakeOn(topicClass(t.pv.Spec.StorageClassName))
	dependents := d.dependents.Known(t.volume.Handle)
	if dependents == nil || driver.CodeOf(err) != codes.FailedPrecondition {
		return failure
	}
	failure.Hint = "The likely reason is that " + dependents.Because + "; it is tried again as soon as " + dependents.Until
	return dependents.Wait(t.volume.Handle, failure)
}

// SetFinalizer adds the provisioner's finalizer to a PV or removes it.
func (d *deleter) SetFinalizer(ctx context.Context, pv *corev1.PersistentVolume, present bool) (*corev1.PersistentVolume, error) {
	finalizers := []string{wellknown.FinalizerProvisioner}
	change := cluster.Metadata{AddFinalizers: finalizers}
	if !present {
		if err := d.records.CloseDurably(ctx, pv, d.dueSince(pv.Name)); err != nil {
			return nil, err
		}
		// Conditional: if the policy has gone back to Delete, letting the PV go would leak its volume.
		change = cluster.Metadata{RemoveFinalizers: finalizers, ResourceVersion: pv.ResourceVersion}
	}
	patched, err := d.cluster.PatchVolume(ctx, pv, cluster.VolumePatch{Metadata: change})
	return patched, cluster.IgnoreNotFound(err)
}

// DeletePV removes the PV of a deleted volume. Nothing is attached to that, so the
// attacher's finalizer goes in the same write as ours. They go before the delete,
// which sets off a write of Kubernetes' own that a later patch would conflict with.
func (d *deleter) DeletePV(ctx context.Context, pv *corev1.PersistentVolume) (err error) {
	leaver := sharing.Departure{Volume: d.places.leaver(pv), Deleted: true}
	if err := d.marks.handOver(ctx, leaver, d.places.describe(pv).Place); err != nil {
		return fmt.Errorf("the volume is deleted, but the PVs that waited for that cannot be updated: %w", err)
	}
	finalizers := []string{wellknown.FinalizerProvisioner, wellknown.AttacherFinalizer(d.calls.Driver.Name)}
	if slices.Contains(pv.Finalizers, finalizers[0]) || slices.Contains(pv.Finalizers, finalizers[1]) {
		err = d.cluster.PatchVolumeMetadata(ctx, pv, cluster.Metadata{RemoveFinalizers: finalizers})
	}
	if err == nil && pv.DeletionTimestamp == nil {
		err = d.cluster.Client.CoreV1().PersistentVolumes().Delete(ctx, pv.Name, *metav1.NewPreconditionDeleteOptions(string(pv.UID)))
	}
	if cluster.IgnoreNotFound(err) != nil {
		return fmt.Errorf("the volume is deleted, but its PV is not: %w", err)
	}
	d.notes.update(pv, func(n *notes) { n.pvDeleted = true })
	return nil
}
