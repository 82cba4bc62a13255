package provision

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/datasource"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/library"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/plan"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/reclaim"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/trash"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/volume"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// claimReconciler gives waiting claims their volumes.
type claimReconciler struct {
	steps
	driver   Driver
	calls    call.Caller
	planner  *plan.Planner
	library  *library.Adapter
	trash    *trash.Tally
	sources  *datasource.Protector
	reporter *report.Reporter
	metrics  *metrics
	// enabled is --enable-dynamic-provisioning.
	enabled bool
}

func keyOf(claim *corev1.PersistentVolumeClaim) string { return cache.Key(claim.Namespace, claim.Name) }

func subject(key string) string { return "claim/" + key }

func (c *claimReconciler) reconcile(ctx context.Context, key string) error {
	// One that has its PV is about to be bound by Kubernetes.
	if claim := c.cluster.Claims.Get(key); c.cluster.NeedsVolume(claim) && !c.hasPV(claim) {
		start := time.Now()
		if err := c.sync(ctx, claim); err != nil {
			return err
		}
		if c.hasPV(claim) {
			c.metrics.provisioned(claim, time.Since(start))
		}
	}
	c.reporter.Resolve(subject(key))
	return nil
}

// hasPV reports whether a provisioner has made a claim its PV, under any name.
func (c *claimReconciler) hasPV(claim *corev1.PersistentVolumeClaim) bool {
	isProvisioned := func(pv *corev1.PersistentVolume) bool { return pv.Annotations[wellknown.AnnProvisionedBy] != "" }
	return slices.ContainsFunc(c.cluster.Volumes.ByIndex(cluster.OfClaim(claim.UID)), isProvisioned)
}

// sync carries on with a claim's record, or opens one.
func (c *claimReconciler) sync(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	class := c.cluster.Classes.Get(translate.ClassOf(claim))
	if c.nodes.needsTaker(claim, class) {
		_, name := c.records.Attempts.Next(claim.UID)
		if err := c.nodes.take(ctx, claim, class, name); err != nil {
			return err
		}
	}
	if err := c.nodes.full.await(claim); err != nil {
		return err
	}
	// Until the journal has been read, it is not known which of the claim's names are used up.
	journalErr := c.records.WaitRead(ctx)
	// A forged record can pair this claim's UID with another's name, and so with its storage.
	if r := c.records.Attempts.Current(claim.UID); r != nil && journalErr == nil && r.ClaimKey() == keyOf(claim) {
		return c.resume(ctx, claim, r)
	}
	if due, err := c.isDue(ctx, claim, class); !due {
		return err
	}
	if journalErr != nil {
		return journalErr
	}
	// The library calls Provision, and then SavePV. Its package says why it is given one claim at a time.
	return c.library.SyncClaim(ctx, claim, class, c)
}

// isDue reports whether a claim without a record is one for this process to provision now.
func (c *claimReconciler) isDue(ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (bool, error) {
	selected, here := cluster.SelectedNode(claim), c.cluster.Scope.Node
	forAnotherNode := here != "" && selected != "" && selected != here
	if !c.enabled || forAnotherNode {
		return false, nil
	}
	_, name := c.records.Attempts.Next(claim.UID)
	switch pv := c.cluster.Volumes.Get(name); {
	case pv != nil && pv.Spec.ClaimRef != nil && pv.Spec.ClaimRef.UID == claim.UID:
		return false, nil // Kubernetes is about to bind it
	case pv != nil:
		return false, records.NameTaken(name)
	case class == nil:
		return false, c.explainMissingClass(ctx, translate.ClassOf(claim))
	case !c.planner.Serves(class):
		return false, nil
	case here != "" && selected == "":
		return false, c.nodes.selectOwnNode(ctx, claim, class, name)
	case !c.records.GotPV.Get(claim.UID):
		return true, nil
	}
	// Its PV has come and gone. Unless the claim really still waits, a second
	// CreateVolume could hand a retained disk to a PV that would delete it.
	live, err := c.cluster.LiveClaim(ctx, report.ClaimOf(claim))
	return c.cluster.NeedsVolume(live), err
}

// Provision is the first try under a name: plan, record, call. It returns the PV, or nil if the claim is not to be provisioned.
func (c *claimReconciler) Provision(
	ctx context.Context, claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass,
) (*corev1.PersistentVolume, error) {
	attempt, name := c.records.Attempts.Next(claim.UID)
	unlock, err := c.records.LockVolume(ctx, name)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if !c.cluster.NeedsVolume(c.cluster.CachedClaim(report.ClaimOf(claim))) {
		return nil, nil // it has gone meanwhile, and this name may have had a record that is closed by now
	}

	planned := c.planner.Plan(ctx, claim, class, name)
	if errors.Is(planned.Err, plan.ErrPopulator) {
		c.reporter.Normal(report.ClaimOf(claim), wellknown.ReasonProvisioning, "Assuming an external populator will provision the volume")
		return nil, nil
	}
	if planned.Err != nil {
		return nil, planned.WakeOnInputs(c.nodes.reconsider(ctx, claim, planned))
	}
	if planned.Origin.Here && !isTaken(claim) {
		return nil, queue.Racef("the claim's source has just been found")
	}
	if err := c.trash.Admit(claim.Namespace, class); err != nil {
		return nil, err
	}
	if err := c.creator.AwaitTurn(ctx, planned.Intent, records.IDOf(claim), true); err != nil {
		return nil, err
	}
	if err := c.prepare(ctx, planned.Intent); err != nil {
		return nil, planned.WakeOnInputs(err)
	}

	r, err := c.records.Open(ctx, records.IDOf(claim), attempt, planned.Intent)
	if err != nil {
		return nil, err
	}
	if r.Adopted {
		return nil, queue.Racef("another process has begun volume %s", r.Name)
	}
	pv, err := newPass(c.steps, claim, planned, r).run(ctx)
	return pv, planned.WakeOnInputs(err)
}

// prepare checks all that can fail without a call, so that no record is opened in vain, and protects the data source.
func (c *claimReconciler) prepare(ctx context.Context, intent translate.VolumeIntent) error {
	lateDelete := fmt.Sprintf("waiting for an earlier DeleteVolume of %s, which timed out, to be over", intent.Name)
	if err := c.records.LateDeletes.Await(intent.Name, lateDelete); err != nil {
		return err
	}
	if _, err := c.calls.Prepare(ctx, call.Plan{Secret: intent.Secret}); err != nil {
		return err
	}
	if err := c.driver.Ready(); err != nil {
		return err
	}
	if intent.Source == nil {
		return nil
	}
	return c.sources.Protect(ctx, *intent.Source)
}

// resume is any later try. The library has no part in it, because it turns away a claim whose class or node is gone.
func (c *claimReconciler) resume(ctx context.Context, claim *corev1.PersistentVolumeClaim, r *records.Record) error {
	unlock, err := c.records.LockVolume(ctx, r.Name)
	if err != nil {
		return err
	}
	defer unlock()
	planned := c.planner.PlanAgain(ctx, claim, r.Name)
	p := newPass(c.steps, claim, planned, r)
	for {
		pv, err := p.run(ctx)
		if pv != nil {
			err = c.SavePV(ctx, pv)
		}
		if err == nil && r.Adopted {
			c.metrics.recovered.Inc()
		}
		// A PV that the API server turns down is a reply to decide on, once.
		if !errors.Is(err, volume.ErrPVRefused) || p.last.Kind == volume.PVRefused {
			return planned.WakeOnInputs(err)
		}
		p.last = volume.Reply{Kind: volume.PVRefused, Err: err}
	}
}

func (c *claimReconciler) explainMissingClass(ctx context.Context, name string) error {
	// Kubernetes saw the class when it marked the claim, so the cache may just be behind.
	if err := c.cluster.Classes.WaitCurrent(ctx, time.Now()); err != nil {
		return queue.Retryf("looking for StorageClass %q: %w", name, err).ShowAs(queue.Busy).WithHint("Check the API server if this lasts")
	}
	if c.cluster.Classes.Get(name) != nil {
		return queue.Racef("StorageClass %s has just arrived", name)
	}
	return queue.Retryf("StorageClass %q does not exist", name).WithHint("Create it, or recreate the claim with another class")
}

func (c *claimReconciler) report(ctx context.Context, key string, err error, retry time.Duration) {
	claim := c.cluster.Claims.Get(key)
	if !c.cluster.NeedsVolume(claim) {
		return
	}
	if queue.IsFailure(err) {
		c.metrics.provisionFailed(claim)
	}
	c.reporter.Report(ctx, subjectOf(claim), err, retry)
}

func subjectOf(claim *corev1.PersistentVolumeClaim) report.Subject {
	return report.Subject{
		Key: subject(keyOf(claim)), Objects: []corev1.ObjectReference{report.ClaimOf(claim)},
		Failed: wellknown.ReasonProvisioningFailed, Waiting: wellknown.ReasonProvisioning,
	}
}

// waiting lists the claims and the PVs that need the driver.
func waiting(c *cluster.Cluster) []report.Subject {
	subjects := reclaim.Waiting(c)
	for claim := range c.Claims.All() {
		if c.NeedsVolume(claim) {
			subjects = append(subjects, subjectOf(claim))
		}
	}
	return subjects
}
