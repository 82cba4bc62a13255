package restore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/places"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file is about volumes that could be erased while a restore is refused, or waits for an answer.

// Save makes safe the volumes that cannot wait, and says what it did. It deletes no claim, and undoes no other restore.
func Save(ctx context.Context, plans []*Plan) (notes []string, failed error) {
	for _, p := range plans {
		var note string
		var err error
		switch {
		case p.isExposed():
			note, err = p.shelve(ctx)
		case p.at == stageEndangered:
			note = fmt.Sprintf("pv/%s is saved. If you stop here, finish with `kubectl outrigger restore pv/%[1]s`", p.Volume)
			err = retry.RetryOnConflict(retry.DefaultRetry, func() error { return p.reserve(ctx) })
		default:
			continue
		}
		if err == nil {
			notes = append(notes, note)
		}
		failed = errors.Join(failed, err)
	}
	return notes, failed
}

// isExposed reports whether the PV has lost its claim, and has the policy Delete.
func (p *Plan) isExposed() bool { return p.at == stageDue || p.at == stageArriving }

// shelve puts an exposed PV into the trash, from where any kind of restore can take it.
func (p *Plan) shelve(ctx context.Context) (note string, _ error) {
	if err := retry.RetryOnConflict(retry.DefaultRetry, func() error { return p.writeDeadline(ctx) }); err != nil {
		return "", fmt.Errorf("the deletion of pv/%s is not stopped: %w", p.Volume, err)
	}
	note = fmt.Sprintf("So that its volume is not deleted meanwhile, pv/%s has the policy Retain now", p.Volume)
	if cluster.IsTrashed(p.pv) {
		note += fmt.Sprintf(", and is in the trash until %s. To keep it for good: kubectl outrigger trash keep pv/%s",
			mark.Of(p.pv).Deadline, p.Volume)
	}
	return note, nil
}

func (p *Plan) writeDeadline(ctx context.Context) error {
	if err := p.refresh(ctx); err != nil {
		return err
	}
	if p.pv.Spec.ClaimRef == nil || p.pv.Spec.ClaimRef.UID != p.from {
		return errChanged
	}
	if p.pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
		return nil
	}
	class, err := p.cluster.class(ctx, p.pv)
	if err != nil {
		return err
	}
	deadline := time.Now().Add(leastTimeLeft).UTC().Format(time.RFC3339)
	if stageOf(p.pv, nil, class) == stageArriving {
		deadline = cmp.Or(originOf(p.pv, class).Deadline, deadline)
	}
	change := places.Unmark(p.pv)
	maps.Copy(change, mark.InTrash(p.pv, deadline))
	if p.MayBeGone {
		change[wellknown.AnnMaybeDeleted] = new("true")
	}
	p.pv, err = p.cluster.patchVolume(ctx, p.pv, change, volumeSpec{Policy: corev1.PersistentVolumeReclaimRetain})
	return err
}

// upstreamMayDelete is false only if the Leases show that the PV's provisioner is Outrigger. Upstream knows no delete-after.
func (c *Cluster) upstreamMayDelete(ctx context.Context, pv *corev1.PersistentVolume) bool {
	elections := metav1.ListOptions{FieldSelector: "metadata.namespace!=" + corev1.NamespaceNodeLease}
	leases, err := survey.List[coordinationv1.Lease](ctx, c.Client.CoordinationV1().Leases("").List, elections)
	if err != nil || pv.Spec.CSI == nil {
		return true
	}
	state := diagnose.ClusterState{Leases: leases, Now: time.Now()}
	leaders := state.Leaders(wellknown.RoleProvisioner, pv.Spec.CSI.Driver)
	return len(leaders) == 0 || slices.ContainsFunc(leaders, func(l diagnose.Leader) bool { return l.Sidecar == diagnose.Upstream })
}
