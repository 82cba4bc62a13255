package restore

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/survey"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// newClaim is pure. It gives the claim no owners.
func newClaim(pv *corev1.PersistentVolume, old translate.ClaimCopy, req Request) *corev1.PersistentVolumeClaim {
	spec := pv.Spec
	claim := &corev1.PersistentVolumeClaim{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: cmp.Or(req.Namespace, spec.ClaimRef.Namespace), Name: cmp.Or(req.Name, spec.ClaimRef.Name),
			Labels: old.Labels, Annotations: maps.Clone(old.Annotations),
		},
		Spec: corev1.PersistentVolumeClaimSpec{
			VolumeName:                pv.Name,
			StorageClassName:          new(translate.ClassOfVolume(pv)),
			AccessModes:               spec.AccessModes,
			VolumeMode:                spec.VolumeMode,
			VolumeAttributesClassName: spec.VolumeAttributesClassName,
		},
	}
	metav1.SetMetaDataAnnotation(&claim.ObjectMeta, wellknown.AnnRestoring, "0")
	if len(old.AccessModes) > 0 {
		claim.Spec.AccessModes = old.AccessModes
	}
	// A larger request is an expansion that never finished.
	size := *spec.Capacity.Storage()
	if !old.Request.IsZero() && old.Request.Cmp(size) < 0 {
		size = old.Request
	}
	claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: size}
	return claim
}

// planClaim works out the claim to create, and notes what it lacks.
func (p *Plan) planClaim(ctx context.Context, req Request) {
	old, found := translate.DecodeClaim(p.pv, deletedClaim(p.pv))
	p.want = newClaim(p.pv, old, req)
	p.Namespace, p.Claim = p.want.Namespace, p.want.Name
	if p.keepsName() {
		// They have no effect on a claim that names its PV, but cannot be added later, as applying its old manifest would.
		p.want.Spec.DataSource, p.want.Spec.DataSourceRef, p.want.Spec.Selector = old.DataSource, old.DataSourceRef, old.Selector
	}
	if p.Rescued {
		return
	}
	if !found {
		p.Notes = append(p.Notes, "The PV has no copy of its old claim, so the new one has no labels or annotations.")
	}
	if old.Omitted > 0 {
		p.Notes = append(p.Notes, fmt.Sprintf("%d of the old claim's labels, owners and annotations did not fit on the PV.", old.Omitted))
	}
	for _, owner := range old.Owners {
		// The garbage collector would delete a claim whose owner is gone.
		if p.keepsName() && p.cluster.OwnerExists(ctx, p.Namespace, owner) {
			p.want.OwnerReferences = append(p.want.OwnerReferences, owner)
		} else {
			p.Notes = append(p.Notes, fmt.Sprintf("The claim no longer belongs to %s %s.", owner.Kind, owner.Name))
		}
	}
}

func (p *Plan) keepsName() bool {
	return p.pv.Spec.ClaimRef.Namespace == p.Namespace && p.pv.Spec.ClaimRef.Name == p.Claim
}

// claim returns nil for one that does not exist.
func (c *Cluster) claim(ctx context.Context, namespace, name string) (*corev1.PersistentVolumeClaim, error) {
	return survey.Find(ctx, c.Client.CoreV1().PersistentVolumeClaims(namespace).Get, name)
}

func (c *Cluster) patchClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim, change patch) error {
	data, err := json.Marshal(change)
	if err == nil {
		claims := c.Client.CoreV1().PersistentVolumeClaims(claim.Namespace)
		_, err = claims.Patch(ctx, claim.Name, types.MergePatchType, data, metav1.PatchOptions{FieldManager: fieldManager})
	}
	return err
}

// nudge makes the binder look at a claim, which it otherwise does every 15 s.
func (c *Cluster) nudge(ctx context.Context, claim *corev1.PersistentVolumeClaim, try int) error {
	var change patch
	change.Metadata.Annotations = map[string]*string{wellknown.AnnRestoring: new(fmt.Sprint(try))}
	return c.patchClaim(ctx, claim, change)
}

// handBack removes the restore's annotation from its claim, and gives up the fields that it wrote.
// A server-side apply of the claim's old tool would otherwise conflict with them.
func (p *Plan) handBack(ctx context.Context) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		claim, err := p.cluster.claim(ctx, p.Namespace, p.Claim)
		if claim == nil {
			return err
		}
		isOurs := func(entry metav1.ManagedFieldsEntry) bool { return entry.Manager == fieldManager }
		var change patch
		change.Metadata.ResourceVersion = claim.ResourceVersion
		change.Metadata.Annotations = map[string]*string{wellknown.AnnRestoring: nil}
		change.Metadata.ManagedFields = slices.DeleteFunc(claim.ManagedFields, isOurs)
		return p.cluster.patchClaim(ctx, claim, change)
	})
}
