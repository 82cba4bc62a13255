package restore

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/trash"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// leastTimeLeft is what a PV has when it goes back into the trash, since its deadline may have passed during the restore.
const leastTimeLeft = 24 * time.Hour

// origin is where a PV was before its restore. Its JSON is a stored format: the value of wellknown.AnnRestoringFrom.
type origin struct {
	Namespace string `json:"namespace"`
	Claim     string `json:"claim"`
	Deadline  string `json:"deadline,omitempty"`
	// Volume is the PV object that had the deadline. A backup's copy has another UID.
	Volume types.UID                            `json:"volume,omitempty"`
	Policy corev1.PersistentVolumeReclaimPolicy `json:"policy,omitempty"`
}

// originOf takes a PV that is to be reserved.
func originOf(pv *corev1.PersistentVolume, class *storagev1.StorageClass) origin {
	deadline := mark.Of(trash.Arrival(pv, class).AppliedTo(pv)).Deadline
	return origin{
		Namespace: pv.Spec.ClaimRef.Namespace, Claim: pv.Spec.ClaimRef.Name,
		Deadline: deadline, Volume: pv.UID, Policy: pv.Spec.PersistentVolumeReclaimPolicy,
	}
}

// notedOrigin takes a PV that is reserved.
func notedOrigin(pv *corev1.PersistentVolume) origin {
	from := origin{Namespace: pv.Spec.ClaimRef.Namespace, Claim: pv.Spec.ClaimRef.Name}
	_ = json.Unmarshal([]byte(pv.Annotations[wellknown.AnnRestoringFrom]), &from) // without it the PV keeps its name and is retained
	if from.Volume != pv.UID {
		from.Deadline = ""
	}
	return from
}

// leaveClaim goes with a write that changes a reserved PV's claimRef. The old deadline is not for what a later claim may have written.
func leaveClaim(pv *corev1.PersistentVolume) mark.Change {
	from := notedOrigin(pv)
	if pv.Spec.ClaimRef.UID != "" {
		from.Deadline = ""
	}
	return mark.Change{wellknown.AnnRestoringFrom: new(from.encode())}
}

func (o origin) encode() string {
	encoded, _ := json.Marshal(o) // strings always encode
	return string(encoded)
}

func (p *Plan) planCancel(at stage, holder *corev1.PersistentVolumeClaim) error {
	switch {
	case at != stageUnfinished:
		return fmt.Errorf("no restore of pv/%s is unfinished, so there is nothing to cancel", p.Volume)
	case !isReserved(p.pv) || isOriginal(p.pv, holder):
		return fmt.Errorf("pv/%s has its claim, so there is nothing to undo; to tidy up, run `kubectl outrigger restore pv/%[1]s`", p.Volume)
	}
	p.Namespace, p.Claim = p.pv.Spec.ClaimRef.Namespace, p.pv.Spec.ClaimRef.Name
	p.Cancelled, p.Policy = true, corev1.PersistentVolumeReclaimRetain
	return nil
}

// cancel looks after the claim that was swapped out first, since a second run would find nothing to cancel once the PV is back.
func (p *Plan) cancel(ctx context.Context) error {
	if err := p.noteReplaced(ctx); err != nil {
		return err
	}
	return p.putBack(ctx)
}

// noteReplaced says how to get back a claim that was to be swapped out, or its PV's policy.
// It never sets that to Delete itself, since another run may be about to delete the claim.
func (p *Plan) noteReplaced(ctx context.Context) error {
	pvs, err := trash.OfNamespace(ctx, p.cluster.Client, p.Namespace)
	if err != nil {
		return err
	}
	holder, err := p.cluster.claim(ctx, p.Namespace, p.Claim)
	if err != nil {
		return err
	}
	for _, pv := range pvs {
		policy, wasReplaced := strings.CutPrefix(pv.Annotations[wellknown.AnnReplacedBy], p.Volume+"/")
		switch {
		case !wasReplaced:
		case holder == nil || !belongsTo(pv, holder) || holder.DeletionTimestamp != nil:
			p.Notes = append(p.Notes, "The claim that it was to replace is deleted. To bring it back: kubectl outrigger restore pv/"+pv.Name)
		case policy != string(pv.Spec.PersistentVolumeReclaimPolicy):
			p.Notes = append(p.Notes, fmt.Sprintf("The claim that it was to replace stays, and pv/%s keeps the policy Retain. "+
				"To have that volume deleted with its claim again, once no restore is running: kubectl patch pv %[1]s -p '%s'",
				pv.Name, backToDelete))
		}
	}
	return nil
}

const backToDelete = `{"metadata":{"annotations":{"` + wellknown.AnnRetained + `":null}},` +
	`"spec":{"persistentVolumeReclaimPolicy":"Delete"}}`

// putBack ends the PV's reservation. The policy stays Retain throughout.
func (p *Plan) putBack(ctx context.Context) error {
	if err := p.forgetStandIn(ctx); err != nil {
		return err
	}
	err := wait.PollUntilContextCancel(ctx, pollInterval, true, func(ctx context.Context) (bool, error) {
		done, err := p.stepBack(ctx)
		if apierrors.IsConflict(err) {
			return false, nil
		}
		return done, err
	})
	if err != nil {
		return fmt.Errorf("the restore of pv/%s is not undone: %w; to go on, run `kubectl outrigger restore pv/%[1]s --cancel`", p.Volume, err)
	}
	return nil
}

func (p *Plan) stepBack(ctx context.Context) (done bool, _ error) {
	if err := p.refresh(ctx); err != nil {
		return false, err
	}
	if !isReserved(p.pv) {
		if p.pv.Status.Phase == corev1.VolumeBound {
			return false, errChanged
		}
		return true, nil
	}
	ref, from := p.pv.Spec.ClaimRef, notedOrigin(p.pv)
	holder, err := p.cluster.claim(ctx, ref.Namespace, ref.Name)
	if err != nil {
		return false, err
	}
	stillHasOld := holder != nil && holder.UID == deletedClaim(p.pv)
	switch {
	case stillHasOld:
		from.Deadline = ""
	case holder != nil && (holder.Spec.VolumeName == p.Volume || belongsTo(p.pv, holder)):
		return false, p.deleteUnused(ctx, holder)
	case ref.UID != deletedClaim(p.pv):
		old := claimRef{Namespace: from.Namespace, Name: from.Claim, UID: deletedClaim(p.pv)}
		_, err := p.cluster.patchVolume(ctx, p.pv, leaveClaim(p.pv), volumeSpec{ClaimRef: old})
		return false, err
	case p.pv.Status.Phase != corev1.VolumeReleased:
		return false, nil // a deadline counts only on a Released PV
	}
	change, note := backTo(p.pv, from, time.Now())
	if _, err := p.cluster.patchVolume(ctx, p.pv, change, volumeSpec{}); err != nil {
		return false, err
	}
	p.Notes = append(p.Notes, note)
	return true, nil
}

// backTo is pure. It returns the last write of a cancellation, and where that leaves the PV.
func backTo(pv *corev1.PersistentVolume, from origin, now time.Time) (change mark.Change, note string) {
	change, note = mark.Change{}, fmt.Sprintf("pv/%s is kept, with policy Retain and no deadline.", pv.Name)
	if deadline, err := time.Parse(time.RFC3339, from.Deadline); err == nil && pv.Annotations[wellknown.AnnRetained] == "" {
		if least := now.Add(leastTimeLeft); deadline.Before(least) {
			from.Deadline = least.UTC().Format(time.RFC3339)
		}
		change, note = mark.InTrash(pv, from.Deadline), fmt.Sprintf("pv/%s is back in the trash until %s.", pv.Name, from.Deadline)
	}
	change[wellknown.AnnRestoring], change[wellknown.AnnRestoringFrom] = nil, nil
	return change, note
}

// deleteUnused deletes the claim that has got the PV in this restore. The volume is kept for good, as that claim may have written to it.
func (p *Plan) deleteUnused(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	pods, err := p.cluster.podsOf(ctx, claim)
	switch {
	case err != nil:
		return err
	case len(pods) > 0:
		return fmt.Errorf("claim %s/%s has got it, and is in use; stop its pods (%s)", claim.Namespace, claim.Name, strings.Join(pods, ", "))
	case claim.DeletionTimestamp != nil:
		return nil
	}
	// A run that is about to finish the restore has the same precondition. It has either won, or will see this and stop.
	if p.pv.Annotations[wellknown.AnnRetained] == "" {
		keep := mark.Change{wellknown.AnnRetained: new(wellknown.RetainedByAdministrator)}
		if _, err := p.cluster.patchVolume(ctx, p.pv, keep, volumeSpec{}); err != nil {
			return err
		}
	}
	unchanged := metav1.NewPreconditionDeleteOptions(string(claim.UID))
	return cluster.IgnoreNotFound(p.cluster.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Delete(ctx, claim.Name, *unchanged))
}

// rivals returns the other PVs that are reserved for the name. Kubernetes would bind any of them.
func (p *Plan) rivals(ctx context.Context) (names []string, _ error) {
	pvs, err := trash.OfNamespace(ctx, p.cluster.Client, p.Namespace)
	if apierrors.IsForbidden(err) && p.Replaces == nil {
		return nil, nil // its own claim names the PV, and finish checks which one is bound
	}
	for _, pv := range pvs {
		isSwappedOut := p.holder != nil && belongsTo(pv, p.holder)
		if pv.Name != p.Volume && isReserved(pv) && pv.Spec.ClaimRef.Name == p.Claim && !isSwappedOut {
			names = append(names, pv.Name)
		}
	}
	return names, err
}

// releaseRivals puts them back. Of two runs that have reserved theirs at the same time, the one whose PV comes later in the alphabet
// gives way.
func (p *Plan) releaseRivals(ctx context.Context, hasReserved bool) error {
	names, err := p.rivals(ctx)
	if err != nil {
		return err
	}
	for _, name := range names {
		if hasReserved && name < p.Volume {
			return errors.Join(fmt.Errorf("another restore has just reserved pv/%s for claim %s/%s", name, p.Namespace, p.Claim), p.putBack(ctx))
		}
		rival := &Plan{cluster: p.cluster, Result: Result{Volume: name}}
		if err := rival.putBack(ctx); err != nil {
			return err
		}
		if !slices.Contains(p.Undoes, name) {
			p.Undoes = append(p.Undoes, name)
		}
		p.Notes = append(p.Notes, rival.Notes...)
	}
	return nil
}
