package reclaim

import (
	"context"
	"errors"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

// checks proves that nothing uses a volume, and that its PV still asks for its deletion.
type checks struct {
	cluster  *cluster.Cluster
	inUse    *inuse.Checker
	records  Records
	nextStep func(*corev1.PersistentVolume) step
}

// confirm repeats every check on data that is known to be current. Due is when the deletion became due.
func (c checks) confirm(ctx context.Context, t target, due time.Time) error {
	since := inuse.CheckedSince(due)
	var uses inuse.Uses
	var group errgroup.Group
	group.Go(func() (err error) {
		uses, err = c.inUse.Confirm(ctx, t.volume, since)
		return err
	})
	group.Go(func() error { return c.closeRecord(ctx, t.pv, since) })
	group.Go(func() error { return c.waitCurrentClasses(ctx, t.pv, since) })
	if err := group.Wait(); err != nil {
		return err
	}
	if len(uses) > 0 {
		return t.waitFor(uses[0])
	}

	if err := c.checkUnchanged(ctx, t.pv); err != nil {
		return err
	}
	// Again, for what the caches and the journal have learnt meanwhile.
	if err := c.checkKnownUses(t); err != nil {
		return err
	}
	return c.checkUnclaimed(ctx, t.pv)
}

func (c checks) closeRecord(ctx context.Context, pv *corev1.PersistentVolume, since time.Time) error {
	err := c.records.CloseDurably(ctx, pv, since)
	if errors.Is(err, journal.ErrUnreadable) {
		return nil // a record in such a journal can at worst bring back an empty volume
	}
	return err
}

func (c checks) checkKnownUses(t target) error {
	if uses := c.inUse.Known(t.volume); len(uses) > 0 {
		return t.waitFor(uses[0])
	}
	return c.records.AwaitLateCreate(t.pv)
}

func (t target) waitFor(use inuse.Use) error {
	return use.Wait(t.volume.Handle, queue.Waitf("the volume is kept because %s", use.Because).
		WithHint("It is deleted as soon as "+use.Until))
}

// waitCurrentClasses is for a deletion that goes by the signs in its class.
func (c checks) waitCurrentClasses(ctx context.Context, pv *corev1.PersistentVolume, since time.Time) error {
	if !mark.Of(pv).IsOverdue {
		return nil
	}
	return inuse.ExplainStale("volume", c.cluster.Classes.WaitCurrent(ctx, since))
}

// checkUnchanged reads the PV from the API server.
func (c checks) checkUnchanged(ctx context.Context, pv *corev1.PersistentVolume) error {
	live, err := c.cluster.Client.CoreV1().PersistentVolumes().Get(ctx, pv.Name, metav1.GetOptions{})
	if cluster.IgnoreNotFound(err) != nil {
		return err
	}
	same := err == nil && live.UID == pv.UID && sameInputs(live, pv)
	if !same || !c.cluster.Scope.Owns(live) || c.nextStep(live) != stepDelete {
		return lookAgain(nil)
	}
	return nil
}

// checkUnclaimed catches a PV that is being bound again, and is Released only
// because Kubernetes has not looked at its new claimRef yet.
func (c checks) checkUnclaimed(ctx context.Context, pv *corev1.PersistentVolume) error {
	ref := pv.Spec.ClaimRef
	if !hasClaim(pv) {
		return queue.Waitf("the volume is kept because its claimRef was cleared; waiting for Kubernetes to make the PV Available").
			WithHint("Check kube-controller-manager if this lasts")
	}
	if strings.HasSuffix(pv.Name, string(ref.UID)) {
		return nil // still the claim that it was made for, and Released says that this one is done with it
	}
	claim, err := c.cluster.LiveClaim(ctx, *ref)
	mayBind := claim != nil && (claim.Spec.VolumeName == "" || claim.Spec.VolumeName == pv.Name)
	if mayBind {
		return queue.Waitf("the volume is kept because claim %s/%s exists; waiting for Kubernetes to bind it", ref.Namespace, ref.Name).
			WithHint("Check kube-controller-manager if this lasts. " +
				"The data is destroyed if you delete that claim, unless you first set the PV's reclaim policy to Retain")
	}
	return err
}
