package provision

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// eventLifetime is how long the API server keeps events by default.
const eventLifetime = time.Hour

func recordKey(name string) string { return "record/" + name }

func (c *controller) reportRecord(ctx context.Context, name string, err error, retry time.Duration) {
	if r := c.records.named(name); r != nil {
		c.reporter.Report(ctx, report.Subject{
			Key: recordKey(name), Objects: []corev1.ObjectReference{r.claimRef()},
			Failed: wellknown.ReasonProvisioningFailed, Waiting: wellknown.ReasonProvisioning,
		}, err, retry)
	}
}

func (c *controller) cachedClaim(id journal.Claim) *corev1.PersistentVolumeClaim {
	if claim := c.Cluster.Claims.Get(cluster.Key(id.Namespace, id.Name)); claim != nil && claim.UID == id.UID {
		return claim
	}
	return nil
}

// settle ends an open record whose claim no longer waits for it, by replaying the
// request and giving the volume a PV. Kubernetes releases that PV, and normal reclaim follows.
func (c *controller) settle(ctx context.Context, name string) error {
	unlock, err := c.locks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	if r := c.records.named(name); r != nil {
		if c.waiting(c.cachedClaim(r.Claim)) {
			c.claims.Add(cluster.Key(r.Claim.Namespace, r.Claim.Name))
		} else if err := c.settleAbandoned(ctx, r); err != nil {
			return report.Fail(err).On(driver.TopicUp)
		}
	}
	c.reporter.Resolve(recordKey(name))
	return nil
}

func (c *controller) settleAbandoned(ctx context.Context, r *record) error {
	if !r.called {
		c.close(r)
		return nil
	}
	claim, err := c.liveClaim(ctx, r.Claim)
	if err != nil {
		return err
	}
	if c.waiting(claim) {
		// From here the cache's own arrival of the claim drives the record.
		return report.Quietf("the claim is not in the cache yet")
	}
	// A PV that is not in the cache yet would close the record, or at least name its volume.
	if err := c.fresh(ctx, c.settling.Due(r.Name)); err != nil || r.closed.Load() {
		return err
	}
	if err := c.create(ctx, r); err != nil {
		if r.closed.Load() {
			return nil
		}
		return c.giveUpInTime(ctx, r, err)
	}
	if r.closed.Load() || len(c.Cluster.Volumes.Find(cluster.OfHandle(r.volume.GetVolumeId()))) > 0 {
		c.close(r)
		return nil
	}

	// A claim that is going, or that this volume was bound to, may have had data in it.
	claimless := claim == nil || claim.DeletionTimestamp != nil || claim.Spec.VolumeName == r.Name && !c.takenByOther(ctx, r)
	stale := false
	if claimless && !r.doomed {
		if stale, err = c.stale(ctx, r); err != nil {
			return err
		}
	}
	// An unbound claim that is no longer this driver's must not be offered a PV.
	if r.doomed || !stale && (r.order.Check(r.volume) != nil || !claimless && claim.Spec.VolumeName == "") {
		return c.discard(ctx, r)
	}
	return c.recover(ctx, r, stale, !claimless)
}

// takenByOther reports whether the PV of the record's name is another driver's, as when
// the claim's class was given to another provisioner. The cache holds none of that name.
func (c *controller) takenByOther(ctx context.Context, r *record) bool {
	pv, err := c.Cluster.Client.CoreV1().PersistentVolumes().Get(ctx, r.Name, metav1.GetOptions{})
	return err == nil && c.Cluster.Scope.Handle(pv) != r.volume.GetVolumeId()
}

// stale reports whether someone may have finished a claimless record's volume, used
// it and kept it, as during a rollback to upstream.
func (c *controller) stale(ctx context.Context, r *record) (bool, error) {
	switch {
	case !r.adopted:
		return false, nil
	case r.Gap == journal.GapForeign || r.Gap == journal.GapUnknown && time.Since(r.Opened) > eventLifetime:
		return true, nil
	}
	selector := "involvedObject.uid=" + string(r.Claim.UID) + ",reason=" + wellknown.ReasonProvisioningSucceeded
	if r.Gap == journal.GapNone {
		// Only an Outrigger can have finished it, and then its PV was removed by force. Its
		// event is found by name; any other search makes etcd read all of the namespace's.
		selector = "metadata.name=" + report.SoleName(r.claimRef(), wellknown.ReasonProvisioningSucceeded)
	}
	events, err := c.Cluster.Client.CoreV1().Events(r.Claim.Namespace).List(ctx, metav1.ListOptions{FieldSelector: selector})
	if apierrors.IsForbidden(err) {
		return r.Gap == journal.GapUnknown, nil
	}
	if err != nil {
		return false, err
	}
	return len(events.Items) > 0, nil
}

// recover creates the PV of a volume whose claim is gone, or is bound elsewhere (surplus).
func (c *controller) recover(ctx context.Context, r *record, stale, surplus bool) error {
	pv, err := r.order.PV(c.Maker, r.volume, r.claimRef())
	if err != nil {
		return err
	}
	switch {
	case stale:
		pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	case surplus:
		// It was never bound, so there is nothing to keep.
		pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
		delete(pv.Annotations, wellknown.AnnDeleteAfter)
	}
	saved, err := c.createPV(ctx, pv)
	if err == nil && !saved {
		pv.Name = r.spareName()
		c.lateCreate.Extend(pv.Name, time.Now().Add(c.lateCreate.Left(r.Name)))
		if saved, err = c.createPV(ctx, pv); err == nil && !saved {
			err = nameTaken(pv.Name)
		}
	}
	if err != nil {
		return err
	}

	c.Metrics.recovered.Inc()
	logger := klog.FromContext(ctx).WithValues("pv", pv.Name, "claim", klog.KRef(r.Claim.Namespace, r.Claim.Name), "policy", pv.Spec.PersistentVolumeReclaimPolicy)
	if !stale {
		c.reporter.Normal(r.claimRef(), wellknown.ReasonVolumeRecovered,
			fmt.Sprintf("The claim no longer needs volume %s; it has PV %s, with policy %s", r.Name, pv.Name, pv.Spec.PersistentVolumeReclaimPolicy))
		logger.Info("Recovered a volume")
		return nil
	}
	message := fmt.Sprintf("Volume %s was recovered with policy Retain: another provisioner may have finished it for claim %s/%s, and it may hold data. If it does not, set the policy to Delete.",
		r.Name, r.Claim.Namespace, r.Claim.Name)
	c.reporter.Warning(report.Volume(either(c.Cluster.Volumes.Get(pv.Name), pv)), wellknown.ReasonVolumeRetained, message)
	klog.Warningf("WARNING: PV %s: %s", pv.Name, message)
	return nil
}
