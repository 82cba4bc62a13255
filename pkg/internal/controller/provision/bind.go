package provision

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/plan"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// bind returns the claim's PV. If that cannot be made or saved, the record stays open: a volume is never deleted for that.
func (p *pass) bind(ctx context.Context) (*corev1.PersistentVolume, error) {
	r := p.record
	if r.Adopted {
		// Another process may have finished it, and the claim's user may have moved on since.
		live, err := p.cluster.LiveClaim(ctx, r.ClaimRef())
		if err != nil {
			return nil, err
		}
		if !p.cluster.NeedsVolume(live) {
			return nil, queue.Racef("the claim has changed")
		}
	}
	intent, err := p.presentIntent()
	if err != nil {
		return nil, err
	}
	pv, err := p.creator.NewPV(r, intent, r.ClaimRef())
	if err != nil {
		return nil, err
	}
	p.binding = true
	// All this comes before the PV exists, so that no other deletion can take its volume for its own.
	for _, namesake := range p.records.Namesakes(r) {
		if err := p.records.NoteTaken(ctx, namesake, r.Volume.GetVolumeId()); err != nil {
			return nil, err
		}
		if p.creator.Turns.Holds(namesake.Name) {
			return nil, queue.Racef("volume %s is getting a PV, which may have to make way", namesake.Name)
		}
	}
	if err := p.creator.Successors.MakeWay(ctx, pv); err != nil {
		return nil, err
	}
	p.announcePlace()
	return pv, nil
}

// presentIntent is the record's, with what only the PV needs taken from the claim and the class as they are now.
func (p *pass) presentIntent() (translate.VolumeIntent, error) {
	r, planned := p.record, p.plan
	claim, class := p.cluster.CachedClaim(r.ClaimRef()), p.cluster.Classes.Get(r.Intent.Class)
	intent := r.Intent.Safeguarded(class)
	if planned.Err == nil && !planned.Supersedes(r.Intent) {
		intent.Secrets = planned.Intent.Secrets // the class may have been corrected, and a PV's cannot be
	}
	// A class that is gone or has a mistake leaves the copies as they were made.
	if claim == nil || class == nil {
		return intent, nil
	}
	if policy, mistake := translate.ParsePolicy(class); mistake == nil {
		if err := intent.CopyMetadata(claim, policy); err != nil {
			return intent, queue.Retry(err).WakeOn(plan.TopicMetadata(claim.UID))
		}
	}
	return intent, nil
}

// SavePV creates the PV, and tells the claim.
func (c *claimReconciler) SavePV(ctx context.Context, pv *corev1.PersistentVolume) error {
	claim := pv.Spec.ClaimRef
	saved, err := c.creator.SavePV(ctx, pv)
	if err != nil {
		return queue.Retry(err).WakeOn(plan.TopicMetadata(claim.UID))
	}
	if !saved {
		return records.NameTaken(pv.Name)
	}
	c.reporter.NormalOnce(report.Claim(claim.Namespace, claim.Name, claim.UID),
		wellknown.ReasonProvisioningSucceeded, "Successfully provisioned volume "+pv.Name, report.Fact{Key: wellknown.AnnVolume, Value: pv.Name})
	klog.FromContext(ctx).Info("Provisioned", "claim", klog.KRef(claim.Namespace, claim.Name), "pv", pv.Name)
	return nil
}
