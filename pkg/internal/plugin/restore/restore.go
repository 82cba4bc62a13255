package restore

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/adopt"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const cleanUpWait = 15 * time.Second

var errChanged = errors.New("someone else has changed the claim or the PV")

// Reserve makes the volume safe, and waits for no pod. Run begins with it, unless it has been called.
func (p *Plan) Reserve(ctx context.Context) error {
	if p.standIn != nil {
		if err := p.finishRescue(ctx, false); err != nil {
			return err
		}
	}
	if p.Cancelled || p.reserved {
		return nil
	}
	if err := p.releaseRivals(ctx, false); err != nil {
		return err
	}
	if err := retry.RetryOnConflict(retry.DefaultRetry, func() error { return p.reserve(ctx) }); err != nil && !p.hasReserved(ctx) {
		return err
	}
	p.reserved = true
	return nil
}

// Run carries the plan out.
func (p *Plan) Run(ctx context.Context) error {
	if err := p.Reserve(ctx); err != nil {
		return err
	}
	if p.Cancelled {
		return p.cancel(ctx)
	}
	// Again, for a run that has reserved another PV meanwhile.
	if err := p.releaseRivals(ctx, true); err != nil {
		return err
	}
	if err := p.forgetStandIn(ctx); err != nil {
		return fmt.Errorf("pv/%s is reserved, but %w; %s", p.Volume, err, goOnOrBack)
	}
	claim, err := p.replace(ctx)
	if err == nil {
		err = p.finish(ctx, claim)
	}
	switch {
	case err == nil:
		return nil
	case errors.Is(err, errChanged):
		return fmt.Errorf("pv/%s is not restored by this run: %w; `kubectl outrigger explain pv/%[1]s` says where it is", p.Volume, err)
	case p.MayBeGone:
		return fmt.Errorf("pv/%s, whose volume may be gone, is reserved for claim %s/%s, but %w; %s",
			p.Volume, p.Namespace, p.Claim, err, goOnOrBack)
	}
	return fmt.Errorf("pv/%s is reserved for claim %s/%s, so its data is safe, but %w; %s", p.Volume, p.Namespace, p.Claim, err, goOnOrBack)
}

// hasReserved finds out whether a write has landed although its answer did not.
func (p *Plan) hasReserved(ctx context.Context) bool {
	return p.standIn == nil && p.refresh(ctx) == nil && isReserved(p.pv) && p.keepsName() && p.pv.DeletionTimestamp == nil
}

const goOnOrBack = "run this command again to finish, or with --cancel to undo it"

// reserve swaps the claimRef, retains the volume and clears the marks in one write. The sidecar's write
// at the deadline has the same precondition, and so has another restore's, so exactly one of them wins.
func (p *Plan) reserve(ctx context.Context, dryRun ...string) error {
	if err := p.refresh(ctx); err != nil {
		return err
	}
	at, _, err := p.look(ctx)
	switch {
	case err != nil:
		return err
	case at == stageOther:
		return refusal(p.pv)
	case at == stageUnfinished && !p.keepsName():
		return reservedElsewhere(p.pv)
	case at == stageUnfinished && p.pv.DeletionTimestamp == nil:
		return nil
	case at == stageUnfinished:
		return p.rescue(ctx, p.pv, dryRun)
	case p.pv.Spec.ClaimRef.UID != p.from:
		return fmt.Errorf("pv/%s has had another claim meanwhile; look at it again", p.Volume)
	case at == stageDue && p.at == stageTrashed:
		return fmt.Errorf("it is too late to keep pv/%s safe: its delete-after period has just ended, and its volume is being deleted. "+
			"If that has not gone through, running this again stops it", p.Volume)
	}
	p.at, p.MayBeGone = at, p.MayBeGone || at == stageDue || p.pv.Annotations[wellknown.AnnMaybeDeleted] != ""
	if err := p.planPolicy(ctx); err != nil {
		return err
	}
	return p.writeReservation(ctx, dryRun)
}

func (p *Plan) writeReservation(ctx context.Context, dryRun []string) error {
	class, err := p.cluster.class(ctx, p.pv)
	if err != nil {
		return err
	}
	change := p.annotations()
	change[wellknown.AnnRestoringFrom] = new(originOf(p.pv, class).encode())
	to := claimRef{Namespace: p.Namespace, Name: p.Claim}
	if p.at == stageEndangered {
		to.UID = p.from
	}
	next, hasNewSecrets, err := adopt.WithSecretsOf(p.pv, class, p.want)
	if err != nil {
		return err
	}
	if hasNewSecrets || p.pv.DeletionTimestamp != nil {
		return p.rescue(ctx, reservedCopy(next, change, to), dryRun)
	}
	_, err = p.cluster.patchVolume(ctx, p.pv, change, volumeSpec{Policy: corev1.PersistentVolumeReclaimRetain, ClaimRef: to}, dryRun...)
	return err
}

// finish waits for the binding and only then gives the PV its policy back.
func (p *Plan) finish(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	tries := 0
	err := wait.PollUntilContextCancel(ctx, pollInterval, true, func(ctx context.Context) (bool, error) {
		now, err := p.cluster.Client.CoreV1().PersistentVolumeClaims(p.Namespace).Get(ctx, p.Claim, metav1.GetOptions{})
		if err != nil {
			return false, err
		}
		if now.Status.Phase == corev1.ClaimBound {
			return p.restorePolicy(ctx, claim, now)
		}
		if tries++; tries%4 == 2 {
			return false, p.cluster.nudge(ctx, claim, tries)
		}
		return false, nil
	})
	if err != nil && ctx.Err() != nil {
		return errors.New("the wait for kube-controller-manager to bind them ended, and the policy is still Retain")
	}
	if err != nil {
		return fmt.Errorf("its policy is still Retain: %w", err)
	}
	return nil
}

// restorePolicy reports false if it must be tried again. Now is the claim as it was just read.
func (p *Plan) restorePolicy(ctx context.Context, claim, now *corev1.PersistentVolumeClaim) (done bool, err error) {
	if err := p.refresh(ctx); err != nil {
		return false, err
	}
	switch {
	case !belongsTo(p.pv, claim) || now.UID != claim.UID || now.DeletionTimestamp != nil:
		return false, errChanged
	case now.Spec.VolumeName != p.Volume:
		return false, fmt.Errorf("the claim is bound to pv/%s instead", now.Spec.VolumeName)
	case p.Retained == "" && isReserved(p.pv) && p.pv.Annotations[wellknown.AnnRetained] != "":
		return false, errChanged // a cancellation is about to delete the claim
	case p.pv.Status.Phase != corev1.VolumeBound:
		return false, nil
	}
	// The PV's write comes last, because it removes all that a second run would need.
	if err := p.handBack(ctx); err != nil {
		return false, err
	}
	if !isReserved(p.pv) {
		// Another run has done it. A claim's annotation alone must not change a policy, since a tenant can write it.
		p.Policy = p.pv.Spec.PersistentVolumeReclaimPolicy
		return true, nil
	}
	p.setPolicy(p.pv.Annotations[wellknown.AnnRetained])
	finished := mark.Change{wellknown.AnnRestoring: nil, wellknown.AnnRestoringFrom: nil, wellknown.AnnMaybeDeleted: nil}
	p.pv, err = p.cluster.patchVolume(ctx, p.pv, finished, volumeSpec{Policy: p.Policy})
	if apierrors.IsConflict(err) {
		return false, nil
	}
	return err == nil, err
}
