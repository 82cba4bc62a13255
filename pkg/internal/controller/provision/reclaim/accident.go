package reclaim

import (
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// warnAgain is how often a claim hears that its PV was deleted, since an event lasts an hour.
const warnAgain = 30 * time.Minute

// warnClaim tells a claim that its PV was deleted. Kubernetes does not, and the pod goes on as if nothing had happened.
func (r *Reclaimer) warnClaim(pv *corev1.PersistentVolume) error {
	ref, data := pv.Spec.ClaimRef, "The data is intact"
	if pv.Annotations[wellknown.AnnMaybeDeleted] != "" {
		data = "Its volume may be gone"
	}
	rescue := "To keep it, with no pod stopped, run `kubectl outrigger restore pv/" + pv.Name + "`."
	r.Reporter.Warning(report.Claim(ref.Namespace, ref.Name, ref.UID), wellknown.ReasonPVDeleted,
		fmt.Sprintf("PV %s has been deleted, and goes when this claim does. %s, but the PV cannot be attached anew. %s", pv.Name, data, rescue))
	return queue.Waitf("the PV was deleted, and stays only as long as claim %s/%s", ref.Namespace, ref.Name).
		WithHint(rescue).
		After(warnAgain)
}

// noteDoubt writes on a PV that outlives a DeleteVolume that its volume may be gone, so that a restore does not promise the data.
func (d *deleter) noteDoubt(ctx context.Context, pv *corev1.PersistentVolume, outcome error) {
	now := d.cluster.Volumes.Get(pv.Name)
	if now == nil || now.UID != pv.UID || now.Annotations[wellknown.AnnMaybeDeleted] != "" {
		return
	}
	goesNext := outcome == nil && isDue(now)
	if goesNext || outcome != nil && isRefusal(driver.CodeOf(outcome)) {
		return
	}
	doubt := cluster.Metadata{Annotations: map[string]*string{wellknown.AnnMaybeDeleted: new("true")}}
	if err := d.cluster.PatchVolumeMetadata(ctx, now, doubt); cluster.IgnoreNotFound(err) != nil {
		klog.FromContext(ctx).Error(err, "Cannot note on the PV that its volume may be gone", "pv", pv.Name)
	}
}

// isRefusal reports whether a code says that the driver did not begin.
func isRefusal(code codes.Code) bool {
	switch code {
	case codes.InvalidArgument, codes.FailedPrecondition, codes.PermissionDenied, codes.Unauthenticated, codes.Unimplemented:
		return true
	default:
		return false
	}
}
