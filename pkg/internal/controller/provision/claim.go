package provision

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func claimSubject(key string) string { return "claim/" + key }

func (c *controller) reportClaim(ctx context.Context, key string, err error, retry time.Duration) {
	if claim := c.Cluster.Claims.Get(key); c.waiting(claim) {
		if report.IsFailure(err) {
			c.Metrics.provisionFailed(claim)
		}
		c.reporter.Report(ctx, report.Subject{
			Key: claimSubject(key), Objects: []corev1.ObjectReference{report.Claim(claim.Namespace, claim.Name, claim.UID)},
			Failed: wellknown.ReasonProvisioningFailed, Waiting: wellknown.ReasonProvisioning,
		}, err, retry)
	}
}

func (c *controller) volumeName(claim *corev1.PersistentVolumeClaim) string {
	return translate.VolumeName(c.NamePrefix, c.NameLength, claim)
}

// reconcileClaim gives a waiting claim its volume.
func (c *controller) reconcileClaim(ctx context.Context, key string) error {
	claim := c.Cluster.Claims.Get(key)
	if c.waiting(claim) {
		if err := c.serve(ctx, claim); err != nil {
			return report.Fail(err).On(driver.TopicUp)
		}
	}
	c.reporter.Resolve(claimSubject(key))
	return nil
}

func (c *controller) serve(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if r := c.records.ofClaim(claim.UID); r != nil {
		if again, err := c.resume(ctx, r, claim); !again {
			return err
		}
	}
	if due, err := c.due(ctx, claim); !due {
		return err
	}
	unlock, err := c.locks.Lock(ctx, c.volumeName(claim))
	if err != nil {
		return err
	}
	defer unlock()
	start := time.Now()
	if err := c.engine.syncClaim(ctx, claim); err != nil {
		return err
	}
	if c.Cluster.Volumes.Get(c.volumeName(claim)) != nil {
		c.Metrics.provisioned(claim, time.Since(start))
	}
	return nil
}

// due reports whether a claim without a record is one for this process to provision now.
func (c *controller) due(ctx context.Context, claim *corev1.PersistentVolumeClaim) (bool, error) {
	node := cluster.SelectedNode(claim)
	if here := c.Cluster.Scope.Node; !c.Enabled || here != "" && node != "" && node != here {
		return false, nil
	}
	name := c.volumeName(claim)
	if pv := c.Cluster.Volumes.Get(name); pv != nil {
		if pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == claim.UID {
			return false, nil // Kubernetes is about to bind it
		}
		return false, nameTaken(name)
	}
	class := c.Cluster.Classes.Get(translate.ClassOf(claim))
	switch {
	case class == nil:
		return false, c.missingClass(ctx, translate.ClassOf(claim))
	case !c.Cluster.Scope.Names(class.Provisioner) || translate.Paused(class):
		return false, nil
	case c.Cluster.Scope.Node != "" && node == "":
		return false, c.volunteer(ctx, claim, class)
	case !c.provisioned.Get(claim.UID):
		return true, nil
	}
	// Its PV has come and gone. Unless the claim really still waits, a second
	// CreateVolume could hand a retained disk to a PV that would delete it.
	live, err := c.liveClaim(ctx, identify(claim))
	return c.waiting(live), err
}

func (c *controller) missingClass(ctx context.Context, name string) error {
	// Kubernetes saw the class when it marked the claim, so the cache may just be behind.
	if _, err := c.Cluster.Client.StorageV1().StorageClasses().Get(ctx, name, metav1.GetOptions{}); err == nil {
		return report.Quietf("StorageClass %s is not in the cache yet", name)
	}
	return report.Failf("StorageClass %q does not exist", name).Hint("Create it, or recreate the claim with another class")
}

func nameTaken(name string) error {
	return report.Failf("the name %s is taken by the volume of another claim", name).
		Hint("Raise --volume-name-uuid-length, or recreate the claim so that it gets another name")
}

func identify(claim *corev1.PersistentVolumeClaim) journal.Claim {
	return journal.Claim{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
}

// liveClaim reads a claim from the API server. It is nil if the claim is gone or is a namesake.
func (c *controller) liveClaim(ctx context.Context, id journal.Claim) (*corev1.PersistentVolumeClaim, error) {
	claim, err := c.Cluster.Client.CoreV1().PersistentVolumeClaims(id.Namespace).Get(ctx, id.Name, metav1.GetOptions{})
	if err != nil || claim.UID != id.UID {
		return nil, cluster.IgnoreNotFound(err)
	}
	return claim, nil
}

func (c *controller) markProvisioned(id journal.Claim) {
	c.provisioned.Set(id.UID, true)
	// In this order, so that the mark cannot outlive a claim that leaves the cache just now.
	if claim := c.Cluster.Claims.Get(cluster.Key(id.Namespace, id.Name)); !c.waiting(claim) || claim.UID != id.UID {
		c.provisioned.Delete(id.UID)
	}
}

// provision is the first attempt for a claim: record, then call. It returns the PV
// for the library to save, or nil if the claim is not to be provisioned.
func (c *controller) provision(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (*corev1.PersistentVolume, error) {
	p := c.plan(ctx, claim, class)
	if errors.Is(p.err, errPopulator) {
		c.reporter.Normal(report.Claim(claim.Namespace, claim.Name, claim.UID), wellknown.ReasonProvisioning, "Assuming an external populator will provision the volume")
		return nil, nil
	}
	if p.err != nil {
		return nil, p.explain(c.reconsiderNode(ctx, claim, p.err))
	}
	if err := c.readyToCreate(ctx, p.order); err != nil {
		return nil, p.explain(err)
	}
	r, err := c.open(ctx, identify(claim), payload{Order: p.order}, nil)
	if err != nil {
		return nil, err
	}
	if r.adopted {
		return nil, report.Quietf("another process has begun volume %s", r.Name)
	}
	if err := c.create(ctx, r); err != nil {
		return nil, p.explain(c.refusedOnNode(ctx, claim, r, err))
	}
	if err := c.discardIfUnfit(ctx, r); err != nil {
		return nil, p.explain(err)
	}
	return r.order.PV(c.Maker, r.volume, r.claimRef())
}

// readyToCreate checks all that can fail without a call, so that no record is opened in vain, and holds the data source.
func (c *controller) readyToCreate(ctx context.Context, order translate.Order) error {
	if left := c.lateDelete.Left(order.Name); left > 0 {
		return report.Waitf("waiting for an earlier DeleteVolume of %s, which timed out, to be over", order.Name).After(left)
	}
	if _, err := report.Secret(ctx, c.Cluster.Secrets, order.Secret); err != nil {
		return err
	}
	if err := c.Driver.Ready(); err != nil {
		return err
	}
	return c.holdSource(ctx, order.Source)
}

// resume carries on with the open record of a claim that still waits. It reports
// whether that record is over, so that the claim can start anew.
func (c *controller) resume(ctx context.Context, r *record, claim *corev1.PersistentVolumeClaim) (again bool, err error) {
	unlock, err := c.locks.Lock(ctx, r.Name)
	if err != nil {
		return false, err
	}
	defer unlock()
	if r.closed.Load() {
		return false, report.Quietf("the record of %s has just changed", r.Name)
	}
	start := time.Now()
	p := c.planAgain(ctx, claim)
	changed := p.err == nil && (!reflect.DeepEqual(p.order.Request, r.order.Request) || p.order.Node != r.order.Node)
	if !changed {
		r.unwanted, r.replays = time.Time{}, 0
	}

	err = c.create(ctx, r)
	if err != nil && changed && !r.closed.Load() && !r.doubt && answered(err) {
		// Every call was answered, so the name can be reused: whatever the old request left
		// behind, the driver will either hand over or refuse as AlreadyExists.
		if err = c.readyToCreate(ctx, p.order); err == nil {
			var next *record
			if next, err = c.open(ctx, r.Claim, payload{p.order, &r.order.Order}, r); err == nil {
				r, changed, err = next, false, c.create(ctx, next)
			}
		}
	}
	switch {
	case err == nil:
		again, err = c.finish(ctx, r, claim)
		if !again && err == nil {
			c.Metrics.provisioned(claim, time.Since(start))
		}
	case changed && r.closed.Load():
		return true, nil
	case changed:
		err = c.giveUpInTime(ctx, r, err)
		again = err == nil
	default:
		err = c.refusedOnNode(ctx, claim, r, err)
	}
	return again, p.explain(err)
}

// finish binds a volume that a replay returned, or discards it if the claim can no longer use it.
func (c *controller) finish(ctx context.Context, r *record, claim *corev1.PersistentVolumeClaim) (again bool, err error) {
	if err := c.discardIfUnfit(ctx, r); err != nil {
		return false, err
	}
	if r.doomed || !c.usable(r, claim) {
		err := c.discard(ctx, r)
		return err == nil, err
	}
	if r.adopted {
		// Another process may have finished it, and the claim's user may have moved on since.
		if live, err := c.liveClaim(ctx, r.Claim); err != nil || !c.waiting(live) {
			return false, cmp.Or[error](err, report.Quietf("the claim has changed"))
		}
	}
	pv, err := r.order.PV(c.Maker, r.volume, r.claimRef())
	if err != nil || r.closed.Load() {
		return false, err
	}
	if err := c.savePV(ctx, pv); err != nil {
		return false, err
	}
	if r.adopted {
		c.Metrics.recovered.Inc()
	}
	return false, nil
}

// savePV creates a waiting claim's PV. If that fails the record stays open: a volume is never deleted for that.
func (c *controller) savePV(ctx context.Context, pv *corev1.PersistentVolume) error {
	saved, err := c.createPV(ctx, pv)
	if err != nil {
		return err
	}
	if !saved {
		return nameTaken(pv.Name)
	}
	claim := pv.Spec.ClaimRef
	c.reporter.Sole(report.Claim(claim.Namespace, claim.Name, claim.UID), wellknown.ReasonProvisioningSucceeded, "Successfully provisioned volume "+pv.Name)
	klog.FromContext(ctx).Info("Provisioned", "claim", klog.KRef(claim.Namespace, claim.Name), "pv", pv.Name)
	return nil
}

// createPV creates a PV and closes its record. It reports false if the name belongs to another volume's PV.
func (c *controller) createPV(ctx context.Context, pv *corev1.PersistentVolume) (bool, error) {
	client := c.Cluster.Client.CoreV1().PersistentVolumes()
	saved, err := client.Create(ctx, pv, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		saved, err = client.Get(ctx, pv.Name, metav1.GetOptions{})
		if err == nil && c.Cluster.Scope.Handle(saved) != c.Cluster.Scope.Handle(pv) {
			return false, nil
		}
	}
	if err != nil {
		return false, report.Failf("volume %s exists, but its PV cannot be saved: %w", pv.Name, err).
			Hint("The volume is kept; lift whatever refuses the PV")
	}
	c.Cluster.Volumes.Observe(saved)
	c.closeFinished(pv)
	return true, nil
}

func lateBinding(class *storagev1.StorageClass) bool {
	return ptr.Deref(class.VolumeBindingMode, "") == storagev1.VolumeBindingWaitForFirstConsumer
}
