package restore

import (
	"context"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	storagehelpers "k8s.io/component-helpers/storage/volume"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
)

func dryRunAll() []string { return []string{metav1.DryRunAll} }

// Check has the API server try each plan's writes without making them. It returns the plans that pass, and why the others do not.
// Unless it is a dry run, it stops the deletion of a volume whose plan does not pass.
func Check(ctx context.Context, plans []*Plan, dryRun bool) (passed []*Plan, refused error) {
	for _, p := range plans {
		err := retry.RetryOnConflict(retry.DefaultRetry, func() error { return p.check(ctx) })
		switch {
		case err == nil:
			passed = append(passed, p)
		case p.isExposed() && !dryRun:
			saved, failed := p.shelve(ctx)
			if failed == nil {
				err = fmt.Errorf("%w. %s", err, saved)
			}
			refused = errors.Join(refused, err, failed)
		default:
			refused = errors.Join(refused, fmt.Errorf("%w; nothing was changed", err))
		}
	}
	return passed, refused
}

func (p *Plan) check(ctx context.Context) error {
	if p.Cancelled || p.refused != nil {
		return p.refused
	}
	if p.standIn == nil {
		if err := p.reserve(ctx, dryRunAll()...); err != nil {
			return err
		}
	}
	if p.Replaces != nil {
		if err := p.checkDisplacement(ctx); err != nil {
			return err
		}
	}
	// A claim that stays needs no other. One that is going takes its volume along unless that is reserved now, whatever comes after.
	if p.holder != nil && p.Replaces == nil {
		return nil
	}
	if err := p.checkCreation(ctx); err != nil {
		return fmt.Errorf("claim %s/%s cannot be created for pv/%s: %w", p.Namespace, p.Claim, p.Volume, err)
	}
	return nil
}

func (p *Plan) checkDisplacement(ctx context.Context) error {
	if name := p.Replaces.Volume; name != "" {
		pv, err := survey.Find(ctx, p.cluster.Client.CoreV1().PersistentVolumes().Get, name)
		if pv != nil && belongsTo(pv, p.holder) {
			err = p.retain(ctx, pv, p.holder, dryRunAll()...)
		}
		if err != nil {
			return err
		}
	}
	claims := p.cluster.Client.CoreV1().PersistentVolumeClaims(p.Namespace)
	return cluster.IgnoreNotFound(claims.Delete(ctx, p.Claim, metav1.DeleteOptions{DryRun: dryRunAll()}))
}

// checkCreation relies on the API server's order: it looks at the name last, and at the quotas just before.
func (p *Plan) checkCreation(ctx context.Context) error {
	err := p.create(ctx, dryRunAll()...)
	switch {
	case apierrors.IsAlreadyExists(err), apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause):
		return nil
	case !exceedsQuota(err) || p.Replaces == nil:
		return err
	}
	// It has counted both claims, of which only one will be there.
	quotas, listErr := p.cluster.Client.CoreV1().ResourceQuotas(p.Namespace).List(ctx, metav1.ListOptions{})
	if listErr != nil {
		return errors.Join(err, listErr)
	}
	for _, quota := range quotas.Items {
		isScoped := len(quota.Spec.Scopes) > 0 || quota.Spec.ScopeSelector != nil
		hasRefused := strings.Contains(err.Error(), "quota: "+quota.Name+",")
		if isScoped && hasRefused {
			return err
		}
		if name := exceeded(quota.Status, p.holder, p.want); !isScoped && name != "" {
			return fmt.Errorf("it would exceed %s of quota %s, even without the claim that it replaces", name, quota.Name)
		}
	}
	return nil
}

func exceedsQuota(err error) bool {
	return apierrors.IsForbidden(err) && strings.Contains(err.Error(), "exceeded quota")
}

// exceeded returns a resource of a quota that has no room for one claim in place of another, or "". It is pure.
func exceeded(quota corev1.ResourceQuotaStatus, leaves, comes *corev1.PersistentVolumeClaim) corev1.ResourceName {
	freed := usageOf(leaves)
	for name, needed := range usageOf(comes) {
		hard, isLimited := quota.Hard[name]
		total := quota.Used[name].DeepCopy()
		total.Sub(freed[name])
		total.Add(needed)
		if isLimited && total.Cmp(hard) > 0 {
			return name
		}
	}
	return ""
}

func usageOf(claim *corev1.PersistentVolumeClaim) corev1.ResourceList {
	one, size := resource.MustParse("1"), *claim.Spec.Resources.Requests.Storage()
	ofClass := corev1.ResourceName(storagehelpers.GetPersistentVolumeClaimClass(claim) + ".storageclass.storage.k8s.io/")
	return corev1.ResourceList{
		corev1.ResourcePersistentVolumeClaims: one, "count/" + corev1.ResourcePersistentVolumeClaims: one,
		ofClass + corev1.ResourcePersistentVolumeClaims: one,
		corev1.ResourceRequestsStorage:                  size, ofClass + corev1.ResourceRequestsStorage: size,
	}
}
