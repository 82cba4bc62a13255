package restore

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file makes a PV object again, since neither its deletion nor its Secrets can be changed. A stand-in goes first: a retained PV
// of the same volume that no claim can bind to. It keeps the sidecar from erasing that storage, and has the PV to make, so a second
// run can go on when the old one is gone. A claim's annotation would not do, because a tenant could write any PV into that.

// rescueInterval is short, because the claim is Lost between two of the steps.
const rescueInterval = 10 * time.Millisecond

func standInName(volume string) string {
	const suffix = "-rescue"
	return volume[:min(len(volume), validation.DNS1123SubdomainMaxLength-len(suffix))] + suffix
}

func isStandIn(pv *corev1.PersistentVolume) bool {
	return pv.Annotations[wellknown.AnnStandsInFor] != ""
}

// reservedCopy returns a PV as the write that reserves it would leave it.
func reservedCopy(pv *corev1.PersistentVolume, change mark.Change, to claimRef) *corev1.PersistentVolume {
	next := change.AppliedTo(pv)
	next.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	next.Spec.ClaimRef.Namespace, next.Spec.ClaimRef.Name, next.Spec.ClaimRef.UID = to.Namespace, to.Name, to.UID
	return next
}

// newStandIn is pure. Next has the UID of the PV that it replaces. It gets no owners, whose deletion would delete it again.
func newStandIn(next *corev1.PersistentVolume) (*corev1.PersistentVolume, error) {
	isOfDeletion := func(name string) bool {
		return name == metav1.FinalizerOrphanDependents || name == metav1.FinalizerDeleteDependents
	}
	saved, err := json.Marshal(corev1.PersistentVolume{Spec: next.Spec, ObjectMeta: metav1.ObjectMeta{
		Name: next.Name, UID: next.UID, Labels: next.Labels, Annotations: next.Annotations,
		Finalizers: slices.DeleteFunc(slices.Clone(next.Finalizers), isOfDeletion),
	}})
	standIn := &corev1.PersistentVolume{Spec: *next.Spec.DeepCopy()}
	standIn.Name, standIn.Spec.ClaimRef.UID = standInName(next.Name), "stand-in"
	standIn.Annotations = map[string]string{wellknown.AnnStandsInFor: string(saved)}
	if path := mark.Path(next); path != "" {
		standIn.Annotations[wellknown.AnnPlace] = string(path)
	}
	return standIn, err
}

func savedIn(standIn *corev1.PersistentVolume) (*corev1.PersistentVolume, error) {
	next := &corev1.PersistentVolume{}
	err := json.Unmarshal([]byte(standIn.Annotations[wellknown.AnnStandsInFor]), next)
	if err != nil || !isReserved(next) || standInName(next.Name) != standIn.Name {
		return nil, fmt.Errorf("the annotation %s of pv/%s is not as a restore wrote it; remove it, and restore that PV instead",
			wellknown.AnnStandsInFor, standIn.Name)
	}
	return next, nil
}

// findVolume reads the PV, or what an interrupted rescue has saved of it. A stand-in's name means the PV that it stands in for.
func (p *Plan) findVolume(ctx context.Context) (err error) {
	get := p.cluster.Client.CoreV1().PersistentVolumes().Get
	if p.pv, err = survey.Find(ctx, get, p.Volume); err != nil {
		return err
	}
	standIn := p.pv
	if standIn == nil || !isStandIn(standIn) {
		standIn, err = survey.Find(ctx, get, standInName(p.Volume))
	}
	switch {
	case err != nil && !apierrors.IsForbidden(err):
		return err
	case standIn != nil && isStandIn(standIn):
		if p.pv, err = savedIn(standIn); err == nil {
			p.standIn, p.Volume = standIn, p.pv.Name
		}
		return err
	case p.pv == nil:
		return noSuchVolume(p.Volume)
	}
	return nil
}

// rescue replaces the PV object with next.
func (p *Plan) rescue(ctx context.Context, next *corev1.PersistentVolume, dryRun []string) error {
	standIn, err := newStandIn(next)
	if err != nil {
		return err
	}
	volumes := p.cluster.Client.CoreV1().PersistentVolumes()
	created, err := volumes.Create(ctx, standIn, metav1.CreateOptions{DryRun: dryRun})
	if err != nil {
		return fmt.Errorf("pv/%s has to be made again, and pv/%s to hold its volume meanwhile: %w", p.Volume, standIn.Name, err)
	}
	if len(dryRun) > 0 {
		return p.checkRescue(ctx, standIn)
	}
	p.standIn = created
	return p.finishRescue(ctx, true)
}

// checkRescue tries the writes that follow the stand-in's creation.
func (p *Plan) checkRescue(ctx context.Context, standIn *corev1.PersistentVolume) error {
	next, err := savedIn(standIn)
	if err != nil {
		return err
	}
	volumes := p.cluster.Client.CoreV1().PersistentVolumes()
	next.UID = ""
	if _, err := volumes.Create(ctx, next, metav1.CreateOptions{DryRun: dryRunAll()}); err != nil && !apierrors.IsAlreadyExists(err) {
		return fmt.Errorf("pv/%s could not be made again: %w", p.Volume, err)
	}
	if _, err := p.cluster.patchVolume(ctx, p.pv, nil, volumeSpec{Policy: corev1.PersistentVolumeReclaimRetain}, dryRunAll()...); err != nil {
		return err
	}
	return cluster.IgnoreNotFound(volumes.Delete(ctx, standIn.Name, metav1.DeleteOptions{DryRun: dryRunAll()}))
}

// finishRescue goes on from wherever the rescue is. IsNew says that nothing has been written but the stand-in.
func (p *Plan) finishRescue(ctx context.Context, isNew bool) error {
	next, err := savedIn(p.standIn)
	if err != nil {
		return err
	}
	volumes := p.cluster.Client.CoreV1().PersistentVolumes()
	err = wait.PollUntilContextCancel(ctx, rescueInterval, true, func(ctx context.Context) (bool, error) {
		old, err := survey.Find(ctx, volumes.Get, p.Volume)
		if err != nil || old != nil && old.UID != next.UID {
			return true, err
		}
		// The deletion may have begun before the sidecar saw the stand-in.
		if old == nil && isNew || old != nil && p.isDue(ctx, old) {
			p.MayBeGone = true
		}
		if p.MayBeGone {
			next.Annotations[wellknown.AnnMaybeDeleted] = "true"
		}
		isNew = false
		if err = p.cluster.stepTowards(ctx, old, next); apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
			return false, nil
		}
		return false, cluster.IgnoreNotFound(err)
	})
	if err == nil {
		err = cluster.IgnoreNotFound(volumes.Delete(ctx, p.standIn.Name, *metav1.NewPreconditionDeleteOptions(string(p.standIn.UID))))
	}
	if err != nil {
		return fmt.Errorf("pv/%s holds the volume of pv/%s, but %w; to finish, run `kubectl outrigger restore pv/%[2]s`",
			p.standIn.Name, p.Volume, err)
	}
	p.standIn = nil
	return nil
}

// wasExposed reports whether an interrupted rescue may have left the old PV with the policy Delete and no claim.
// Upstream erases such a volume whatever stands in for it. Own is the claim that has the name, or nil.
func (p *Plan) wasExposed(own *corev1.PersistentVolumeClaim) bool {
	wasDelete := p.standIn != nil && notedOrigin(p.pv).Policy == corev1.PersistentVolumeReclaimDelete
	return wasDelete && (own == nil || own.UID != deletedClaim(p.pv))
}

func (p *Plan) isDue(ctx context.Context, pv *corev1.PersistentVolume) bool {
	class, _ := p.cluster.class(ctx, pv) // without it the PV's own note of the period counts
	return pv.Status.Phase == corev1.VolumeReleased && stageOf(pv, nil, class) == stageDue
}

// stepTowards makes one write. Old is nil once it is gone.
func (c *Cluster) stepTowards(ctx context.Context, old, next *corev1.PersistentVolume) (err error) {
	volumes := c.Client.CoreV1().PersistentVolumes()
	switch {
	case old == nil:
		fresh := next.DeepCopy()
		fresh.UID = ""
		_, err = volumes.Create(ctx, fresh, metav1.CreateOptions{})
	case old.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain || mark.IsLeaving(old):
		// A write of its own: watchers never see the one that removes the last finalizer.
		_, err = c.patchVolume(ctx, old, mark.Clear(old), volumeSpec{Policy: corev1.PersistentVolumeReclaimRetain})
	case old.DeletionTimestamp == nil:
		err = volumes.Delete(ctx, old.Name, *metav1.NewPreconditionDeleteOptions(string(old.UID)))
	default:
		var change patch
		change.Metadata.Finalizers = []string{}
		_, err = c.sendPatch(ctx, old, change, metav1.PatchOptions{})
	}
	return err
}

// forgetStandIn has the PVs that wait for the stand-in wait for the PV itself. They would otherwise be kept for good.
// Every run does it, since nothing else shows that there was a stand-in.
func (p *Plan) forgetStandIn(ctx context.Context) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error { return p.renameStandIn(ctx) })
}

func (p *Plan) renameStandIn(ctx context.Context) error {
	all, err := survey.AllVolumes(ctx, p.cluster.Client)
	if apierrors.IsForbidden(err) {
		return nil // they are kept, which loses nothing
	}
	for i := 0; i < len(all) && err == nil; i++ {
		names := mark.Of(&all[i]).SupersededBy
		if at := slices.Index(names, standInName(p.Volume)); at >= 0 {
			names[at] = p.Volume
			slices.Sort(names)
			change := mark.Change{wellknown.AnnSupersededBy: new(strings.Join(slices.Compact(names), ","))}
			_, err = p.cluster.patchVolume(ctx, &all[i], change, volumeSpec{})
		}
	}
	return err
}
