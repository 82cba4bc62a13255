package health

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
)

// askAgainAfter is how long an API server that has dropped the field is taken not to serve it.
const askAgainAfter = time.Hour

// claimStatus writes status.healthStatus. A nil one does nothing.
type claimStatus struct {
	client typedcorev1.PersistentVolumeClaimsGetter
	// cache has only the claims that show a problem.
	cache *cache.Cache[corev1.PersistentVolumeClaim, *corev1.PersistentVolumeClaim]
	// dropped is when a write last came back without the field, or nil.
	dropped atomic.Pointer[time.Time]
}

func showsProblems(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Status.HealthStatus != nil && len(claim.Status.HealthStatus.HealthConditions) > 0
}

func (c *claimStatus) shown(ref corev1.ObjectReference) corev1.VolumeHealthStatus {
	if c == nil {
		return corev1.VolumeHealthStatus{}
	}
	claim := c.cache.Get(cache.Key(ref.Namespace, ref.Name))
	if claim == nil || claim.UID != ref.UID {
		return corev1.VolumeHealthStatus{}
	}
	return *claim.Status.HealthStatus
}

// set writes a claim's conditions, unless it has them. With none it removes the field.
func (c *claimStatus) set(ctx context.Context, ref corev1.ObjectReference, conditions []corev1.VolumeHealthCondition) error {
	shown := c.shown(ref)
	if c == nil || slices.Equal(shown.HealthConditions, conditions) {
		return nil
	}
	// A claim that has the field keeps it, whatever the feature gate says.
	if dropped := c.dropped.Load(); dropped != nil && time.Since(*dropped) < askAgainAfter && len(shown.HealthConditions) == 0 {
		return nil
	}
	var status *corev1.VolumeHealthStatus
	if len(conditions) > 0 {
		status = &corev1.VolumeHealthStatus{HealthConditions: conditions, LastTransitionTime: metav1.Now()}
		if slices.EqualFunc(shown.HealthConditions, conditions, isSame) {
			status.LastTransitionTime = shown.LastTransitionTime
		}
	}
	patched, err := c.patch(ctx, ref, status)
	if err == nil && status != nil && !showsProblems(patched) && c.dropped.Swap(new(time.Now())) == nil {
		klog.FromContext(ctx).Info("Claims get no health status: that needs Kubernetes 1.37 with the feature gate CSIVolumeHealth")
	}
	return cluster.IgnoreNotFound(cluster.ApplyResult(c.cache, patched, err))
}

func (c *claimStatus) patch(
	ctx context.Context, ref corev1.ObjectReference, status *corev1.VolumeHealthStatus,
) (*corev1.PersistentVolumeClaim, error) {
	encoded, err := json.Marshal(status)
	if err != nil {
		return nil, err
	}
	// The test keeps the patch from a later claim of the same name.
	const format = `[{"op":"test","path":"/metadata/uid","value":%q},{"op":"add","path":"/status/healthStatus","value":%s}]`
	patch := fmt.Appendf(nil, format, ref.UID, encoded)
	options := metav1.PatchOptions{FieldValidation: metav1.FieldValidationIgnore}
	return c.client.PersistentVolumeClaims(ref.Namespace).Patch(ctx, ref.Name, types.JSONPatchType, patch, options, "status")
}
