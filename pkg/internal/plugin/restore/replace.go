package restore

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/places"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// This file gets the reserved PV a claim, and swaps out one that has taken the name. Its controller may make another at once.

// Replaced is the claim that a restore deletes.
type Replaced struct {
	// Volume is its PV, which is kept. A claim that is not bound has none.
	Volume string `json:"volume,omitempty"`
	// SameStorage says that the restored PV has that volume's storage, so the swap changes nothing in the data.
	SameStorage bool `json:"sameStorage,omitempty"`
	// Pods use it, and keep it from going.
	Pods []string `json:"pods,omitempty"`
	uid  types.UID
}

func (p *Plan) planReplacement(ctx context.Context, req Request) error {
	holder, err := p.cluster.claim(ctx, p.Namespace, p.Claim)
	p.holder = holder
	switch {
	case err != nil || holder == nil || p.isLeftOver(holder) || belongsTo(p.pv, holder):
		return err
	case isReserved(p.pv) && holder.Spec.VolumeName == "" && !req.Replace:
		return nil // it came after the reservation, and is about to get the PV
	case !req.Replace:
		return p.nameTaken(holder)
	}
	p.Replaces = &Replaced{Volume: holder.Spec.VolumeName, uid: holder.UID}
	p.Replaces.SameStorage = p.cluster.places.Covers(p.pv, holder.Spec.VolumeName)
	p.Replaces.Pods, err = p.cluster.podsOf(ctx, holder)
	return err
}

// isLeftOver reports whether a claim is that of an earlier run for this PV.
func (p *Plan) isLeftOver(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Annotations[wellknown.AnnRestoring] != "" && claim.Spec.VolumeName == p.Volume && claim.DeletionTimestamp == nil
}

func (p *Plan) nameTaken(holder *corev1.PersistentVolumeClaim) error {
	if p.cluster.places.Covers(p.pv, holder.Spec.VolumeName) {
		return fmt.Errorf("claim %s/%s already exists, and has the storage of pv/%s, so a restore would bring back no earlier data; "+
			"to bind that PV all the same, pass --replace or --as NAME", p.Namespace, p.Claim, p.Volume)
	}
	if isReserved(p.pv) {
		return fmt.Errorf("claim %s/%s already exists; swap it out with --replace, or undo the restore of pv/%s with --cancel",
			p.Namespace, p.Claim, p.Volume)
	}
	return fmt.Errorf("claim %s/%s already exists; swap it out with --replace, or restore pv/%s under another name with --as NAME",
		p.Namespace, p.Claim, p.Volume)
}

func (c *Cluster) podsOf(ctx context.Context, claim *corev1.PersistentVolumeClaim) (names []string, _ error) {
	pods, err := c.Client.CoreV1().Pods(claim.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, fmt.Errorf("looking for the pods that use claim %s/%s: %w", claim.Namespace, claim.Name, err)
	}
	for _, pod := range pods.Items {
		if slices.Contains(diagnose.ClaimsOf(&pod), diagnose.Ref{Kind: diagnose.Claims, Namespace: claim.Namespace, Name: claim.Name}) {
			names = append(names, pod.Name)
		}
	}
	return names, nil
}

// replace returns the claim that has got the PV.
func (p *Plan) replace(ctx context.Context) (holder *corev1.PersistentVolumeClaim, _ error) {
	tries := 0
	var refused error
	err := wait.PollUntilContextCancel(ctx, pollInterval, true, func(ctx context.Context) (done bool, err error) {
		tries++
		found, err := p.cluster.claim(ctx, p.Namespace, p.Claim)
		if err != nil {
			return false, err
		}
		holder = found
		done, err = p.advance(ctx, holder, tries)
		// A quota counts a deleted claim, and a namespace stays, for a little longer.
		if refused = nil; exceedsQuota(err) || apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause) {
			refused = err
		}
		if refused != nil || apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) {
			return false, nil
		}
		return done, err
	})
	if err != nil && ctx.Err() != nil {
		return nil, cmp.Or(refused, p.explainWait(ctx, holder))
	}
	if err != nil {
		return nil, err
	}
	return holder, p.addOldMetadata(ctx, holder)
}

// advance takes one step, going by the claim that has the name, which may be nil.
func (p *Plan) advance(ctx context.Context, holder *corev1.PersistentVolumeClaim, try int) (done bool, _ error) {
	if err := p.refresh(ctx); err != nil {
		return false, err
	}
	if p.pv.Spec.ClaimRef == nil {
		return false, errChanged
	}
	reservedUID := p.pv.Spec.ClaimRef.UID
	switch {
	case holder != nil && holder.UID == reservedUID:
		return holder.DeletionTimestamp == nil, nil
	case !isReserved(p.pv) || !p.keepsName():
		return false, errChanged
	case reservedUID != "":
		return false, p.reserveAgain(ctx)
	case holder == nil:
		return false, p.create(ctx)
	case p.Replaces != nil && holder.UID == p.Replaces.uid:
		return false, p.displace(ctx, holder)
	case holder.Spec.VolumeName != "" && holder.Spec.VolumeName != p.Volume:
		return false, fmt.Errorf("a new claim of that name has got pv/%s instead, perhaps because it asks for more than the old volume has. "+
			"Stop what makes that claim", holder.Spec.VolumeName)
	case try%4 == 0:
		return false, p.cluster.nudge(ctx, holder, try)
	}
	return false, nil
}

// reserveAgain is for a PV whose claim has gone since it was reserved. That claim is read after the PV, as it may be brand new.
func (p *Plan) reserveAgain(ctx context.Context) error {
	holder, err := p.cluster.claim(ctx, p.Namespace, p.Claim)
	if err != nil || holder != nil && belongsTo(p.pv, holder) {
		return err
	}
	_, err = p.cluster.patchVolume(ctx, p.pv, leaveClaim(p.pv), volumeSpec{ClaimRef: claimRef{Namespace: p.Namespace, Name: p.Claim}})
	return err
}

func (p *Plan) create(ctx context.Context, dryRun ...string) error {
	options := metav1.CreateOptions{FieldManager: fieldManager, DryRun: dryRun}
	_, err := p.cluster.Client.CoreV1().PersistentVolumeClaims(p.Namespace).Create(ctx, p.want, options)
	if apierrors.IsNotFound(err) && p.createsNamespace {
		_, err = p.cluster.Client.CoreV1().Namespaces().Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: p.Namespace}}, options)
	}
	return err
}

// displace deletes a claim, after making sure that Kubernetes keeps its volume.
func (p *Plan) displace(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	if p.displaced {
		return nil
	}
	// A PV can be made for a claim some time before the claim names it.
	all, err := survey.AllVolumes(ctx, p.cluster.Client)
	if err != nil {
		return err
	}
	for i := range all {
		if pv := &all[i]; belongsTo(pv, claim) && pv.Name != p.Volume {
			p.Replaces.Volume = pv.Name
			if err := p.retain(ctx, pv, claim); err != nil {
				return err
			}
		}
	}
	unchanged := metav1.DeleteOptions{Preconditions: &metav1.Preconditions{UID: &claim.UID, ResourceVersion: &claim.ResourceVersion}}
	err = cluster.IgnoreNotFound(p.cluster.Client.CoreV1().PersistentVolumeClaims(p.Namespace).Delete(ctx, p.Claim, unchanged))
	p.displaced = err == nil
	return err
}

// retain keeps the volume of the claim that is swapped out, with what it takes to bring that claim back.
func (p *Plan) retain(ctx context.Context, pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim, dryRun ...string) error {
	if pv.DeletionTimestamp != nil {
		return fmt.Errorf("pv/%s, of the claim that has the name, has been deleted and would go with it; "+
			"first run `kubectl outrigger restore pv/%[1]s`", pv.Name)
	}
	class, err := p.cluster.class(ctx, pv)
	if err != nil {
		return err
	}
	reason := wellknown.RetainedByAdministrator
	// An adoption or an earlier restore may have known of sharing that the PV no longer shows.
	if places.MayShare(pv, class) || pv.Annotations[wellknown.AnnRetained] == wellknown.RetainedMaybeShared {
		reason = wellknown.RetainedMaybeShared
	}
	annotations := places.Unmark(pv)
	annotations[wellknown.AnnRetained] = &reason
	annotations[wellknown.AnnClaim] = new(translate.EncodeClaim(claim))
	annotations[wellknown.AnnRestoring], annotations[wellknown.AnnRestoringFrom] = nil, nil
	// After an earlier run, the policy is no longer the PV's own.
	_, policy, _ := strings.Cut(pv.Annotations[wellknown.AnnReplacedBy], "/")
	annotations[wellknown.AnnReplacedBy] = new(p.Volume + "/" + cmp.Or(policy, string(pv.Spec.PersistentVolumeReclaimPolicy)))
	_, err = p.cluster.patchVolume(ctx, pv, annotations, volumeSpec{Policy: corev1.PersistentVolumeReclaimRetain}, dryRun...)
	return err
}

func (p *Plan) explainWait(ctx context.Context, holder *corev1.PersistentVolumeClaim) error {
	if holder == nil || holder.DeletionTimestamp == nil {
		return errors.New("the wait for kube-controller-manager to bind them ended")
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpWait)
	defer cancel()
	if pods, _ := p.cluster.podsOf(ctx, holder); len(pods) > 0 {
		return fmt.Errorf("the claim that has the name stays until its pods stop (%s)", strings.Join(pods, ", "))
	}
	return fmt.Errorf("the claim that has the name has not gone; `kubectl outrigger explain pvc/%s -n %s` says why", p.Claim, p.Namespace)
}

// addOldMetadata gives a claim that a controller made the old labels and annotations that it lacks.
func (p *Plan) addOldMetadata(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	labels, annotations := maps.Clone(p.want.Labels), map[string]*string{}
	for key := range claim.Labels {
		delete(labels, key)
	}
	for key, value := range p.want.Annotations {
		if _, has := claim.Annotations[key]; !has {
			annotations[key] = &value
		}
	}
	var change patch
	change.Metadata.Labels, change.Metadata.Annotations = labels, annotations
	return p.cluster.patchClaim(ctx, claim, change)
}
