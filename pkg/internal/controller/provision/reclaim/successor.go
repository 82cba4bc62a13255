package reclaim

import (
	"context"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/turn"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
)

// firstTryPatience is how long a claim waits for a due deletion to begin. One that takes longer waits for a worker or a slot.
const firstTryPatience = 5 * time.Second

// Successors is what a claim asks before it moves into storage that an earlier volume may have.
type Successors struct {
	cluster  *cluster.Cluster
	places   places
	notes    *notebook
	marks    *marker
	turns    *turn.Gate
	nextStep func(*corev1.PersistentVolume) step
	inherit  func()
}

// Successors returns the Reclaimer's side that faces the claims.
func (r *Reclaimer) Successors() Successors {
	return Successors{
		cluster: r.cluster, places: r.places, notes: r.notes, marks: r.marks,
		turns: r.Turns, nextStep: r.nextStep, inherit: r.inherit,
	}
}

// AwaitTurn returns nil once a create may call. It lets one try of a due deletion go first, so that the claim starts empty.
func (s Successors) AwaitTurn(ctx context.Context, c turn.Create, claim types.UID) error {
	s.inherit()
	if !c.ClaimWaits {
		return s.turns.MayCreate(c)
	}
	due := cluster.Distinct(s.cluster.LeavingAround("", c.Place.Path), s.cluster.Volumes.ByIndex(cluster.DueOfClaimName(c.Claim)))
	for _, pv := range append(due, s.unreleased(c.Namespace, c.Claim, claim)...) {
		isDue := pv.Status.Phase != corev1.VolumeReleased || s.nextStep(pv).leadsToDeletion()
		if !isDue || !s.cluster.Scope.Owns(pv) || s.notes.of(pv).tried || !s.places.deletionOf(pv).Meets(c) {
			continue
		}
		if left := firstTryPatience - time.Since(s.awaitedSince(ctx, pv)); left > 0 {
			err := fmt.Errorf("waiting for the deletion of volume %s, which may have the same storage", pv.Name)
			return turn.Wait(pv.Name, time.Now(), queue.Retry(err).
				WithHint("The claim goes on by itself within "+firstTryPatience.String()).
				After(min(left, time.Second)))
		}
	}
	return s.turns.MayCreate(c)
}

// MakeWay keeps any other PV's deletion from erasing the volume of a PV that is about to be saved. That
// has to come first: upstream would delete a PV that is Released and Delete, whenever it took over.
func (s Successors) MakeWay(ctx context.Context, pv *corev1.PersistentVolume) error {
	claim, where := pv.Spec.ClaimRef, s.places.describe(pv).Place
	for _, old := range s.unreleased(claim.Namespace, claim.Name, claim.UID) {
		if s.cluster.Scope.Owns(old) && s.places.leaver(old).Place.Covers(where) {
			cause := fmt.Errorf("waiting for Kubernetes to release PV %s, which has the same storage and whose claim is gone", old.Name)
			return turn.Wait(old.Name, s.awaitedSince(ctx, old), queue.Retry(cause).
				WithHint("Check kube-controller-manager").
				After(time.Second))
		}
	}
	if err := s.marks.makeWayFor(ctx, pv); err != nil {
		return fmt.Errorf("volume %s gets its PV once the earlier PVs of its storage are kept from deletion: %w", pv.Name, err)
	}
	return nil
}

// Withdraw is for a volume that made way for itself, and then got no PV because its claim went.
func (s Successors) Withdraw(ctx context.Context, volume string, where sharing.Place) error {
	return s.marks.handOver(ctx, sharing.Departure{Volume: sharing.Volume{Name: volume, Place: where}}, where)
}

// unreleased returns the PVs that are about to be due: they are bound to an earlier claim of this name, which must be gone.
func (s Successors) unreleased(namespace, name string, claim types.UID) []*corev1.PersistentVolume {
	isOwn := func(pv *corev1.PersistentVolume) bool { return pv.Spec.ClaimRef.UID == claim }
	return slices.DeleteFunc(s.cluster.Volumes.ByIndex(cluster.BoundToName(namespace, name)), isOwn)
}

// awaitedSince returns when a claim began to wait for a PV.
func (s Successors) awaitedSince(ctx context.Context, pv *corev1.PersistentVolume) time.Time {
	since := s.notes.of(pv).awaited
	if since.IsZero() {
		since = time.Now()
		s.notes.update(pv, func(n *notes) { n.awaited = since })
	}
	if pv.Status.Phase != corev1.VolumeReleased && time.Since(since) > time.Second/2 {
		_ = s.marks.refresh(ctx, pv) // the watch may lag; if this fails too, the claim waits for it
	}
	return since
}
