package resize

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/retry"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

type claimCache = cache.Cache[corev1.PersistentVolumeClaim, *corev1.PersistentVolumeClaim]

// claims reads and writes the bound claims that have work to do. They are of any driver: only the PV tells whose they are.
type claims struct {
	cluster *cluster.Cluster
	cache   *claimCache
	// notes is keyed by the PV's name. A note lasts for as long as its claim is in the cache.
	notes syncx.Map[string, notes]
}

// notes is what a term knows of a claim and its status does not show.
type notes struct {
	// lastExpansion is how this term's last call to expand ended.
	lastExpansion ending
	// modifyFailed says that the last change ended with a final error, so that nothing is under way.
	modifyFailed bool
	// nodeRefusedAt is when it was first seen in NodeResizeInfeasible, and retriedFor the request that last ended such a pause.
	nodeRefusedAt time.Time
	retriedFor    int64
}

// of returns a PV's claim if that has work to do, and otherwise nil.
func (c *claims) of(pv *corev1.PersistentVolume) *corev1.PersistentVolumeClaim {
	if pv == nil || pv.Spec.ClaimRef == nil || c.cluster.Scope.Handle(pv) == "" {
		return nil
	}
	ref := pv.Spec.ClaimRef
	claim := c.cache.Get(cache.Key(ref.Namespace, ref.Name))
	if claim == nil || claim.UID != ref.UID || claim.Spec.VolumeName != pv.Name {
		return nil
	}
	return claim
}

// patch edits a claim's status, unless the claim has changed since it was read. Claim becomes the result.
func (c *claims) patch(ctx context.Context, claim *corev1.PersistentVolumeClaim, edit func(*corev1.PersistentVolumeClaim)) error {
	edited := claim.DeepCopy()
	edit(edited)
	// The version is a difference, which makes the patch conditional.
	unversioned := *claim
	unversioned.ResourceVersion = ""
	before, err1 := json.Marshal(unversioned)
	after, err2 := json.Marshal(edited)
	if err := errors.Join(err1, err2); err != nil {
		return err
	}
	patch, err := jsonpatch.CreateMergePatch(before, after)
	if err != nil {
		return err
	}
	client := c.cluster.Client.CoreV1().PersistentVolumeClaims(claim.Namespace)
	patched, err := client.Patch(ctx, claim.Name, types.MergePatchType, patch, metav1.PatchOptions{}, "status")
	if apierrors.IsNotFound(err) {
		return queue.Race(err)
	}
	if err != nil {
		return fmt.Errorf("cannot write the claim's status: %w", err)
	}
	c.cache.ApplyWrite(patched)
	*claim = *patched
	return nil
}

// storeResult stores the result of a call. It follows the claim's changes, because starting over would repeat the call.
func (c *claims) storeResult(ctx context.Context, claim *corev1.PersistentVolumeClaim, edit func(*corev1.PersistentVolumeClaim)) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		err := c.patch(ctx, claim, edit)
		if !apierrors.IsConflict(err) {
			return err
		}
		live, getErr := c.cluster.LiveClaim(ctx, report.ClaimOf(claim))
		if live == nil {
			return getErr
		}
		*claim = *live
		return err
	})
}

// The rest are the edits of a claim's status. Each leaves the fields that upstream's resizer would, but for an error that is over.

type (
	condition     = corev1.PersistentVolumeClaimCondition
	conditionType = corev1.PersistentVolumeClaimConditionType
)

// maxMessage bounds a driver's words in a condition.
const maxMessage = 1024

func findCondition(claim *corev1.PersistentVolumeClaim, kind conditionType) int {
	return slices.IndexFunc(claim.Status.Conditions, func(c condition) bool { return c.Type == kind })
}

func hasCondition(claim *corev1.PersistentVolumeClaim, kind conditionType) bool {
	i := findCondition(claim, kind)
	return i >= 0 && claim.Status.Conditions[i].Status == corev1.ConditionTrue
}

// setCondition makes a condition true. Its transition time moves only with its status or its reason.
func setCondition(claim *corev1.PersistentVolumeClaim, c condition) {
	c.Status, c.LastTransitionTime = corev1.ConditionTrue, metav1.Now()
	i := findCondition(claim, c.Type)
	if i < 0 {
		claim.Status.Conditions = append(claim.Status.Conditions, c)
		return
	}
	if old := claim.Status.Conditions[i]; old.Status == c.Status && old.Reason == c.Reason {
		c.LastTransitionTime = old.LastTransitionTime
	}
	claim.Status.Conditions[i] = c
}

func removeConditions(claim *corev1.PersistentVolumeClaim, kinds ...conditionType) {
	claim.Status.Conditions = slices.DeleteFunc(claim.Status.Conditions, func(c condition) bool { return slices.Contains(kinds, c.Type) })
}

func removeResizeConditions(claim *corev1.PersistentVolumeClaim) {
	removeConditions(claim, corev1.PersistentVolumeClaimResizing, corev1.PersistentVolumeClaimFileSystemResizePending,
		corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimNodeResizeError)
}

func setState(claim *corev1.PersistentVolumeClaim, state corev1.ClaimResourceStatus) {
	if claim.Status.AllocatedResourceStatuses == nil {
		claim.Status.AllocatedResourceStatuses = map[corev1.ResourceName]corev1.ClaimResourceStatus{}
	}
	claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage] = state
}

func withStorage(list corev1.ResourceList, size resource.Quantity) corev1.ResourceList {
	if list == nil {
		list = corev1.ResourceList{}
	}
	list[corev1.ResourceStorage] = size
	return list
}

// markInProgress leaves an error visible while the same size is tried again.
func (e *expand) markInProgress(claim *corev1.PersistentVolumeClaim) {
	allocated, wasAllocated := allocatedOf(claim)
	isNewTarget := !wasAllocated || allocated.Cmp(e.target) != 0
	if isNewTarget || !e.recovery {
		removeResizeConditions(claim)
	}
	setCondition(claim, condition{Type: corev1.PersistentVolumeClaimResizing})
	if !e.recovery {
		return
	}
	delete(claim.Annotations, wellknown.AnnNodeExpansionNotRequired)
	if isNewTarget {
		claim.Status.AllocatedResources = withStorage(claim.Status.AllocatedResources, e.target)
		setState(claim, corev1.PersistentVolumeClaimControllerResizeInProgress)
	}
}

func markResizeError(claim *corev1.PersistentVolumeClaim, cause error, infeasible bool) {
	setCondition(claim, condition{Type: corev1.PersistentVolumeClaimControllerResizeError, Message: report.Sentence(cause)})
	if infeasible {
		setState(claim, corev1.PersistentVolumeClaimControllerResizeInfeasible)
	}
}

// markWithdrawn is for a failed expansion that nobody asks for any more.
func markWithdrawn(claim *corev1.PersistentVolumeClaim) {
	removeResizeConditions(claim)
	delete(claim.Status.AllocatedResourceStatuses, corev1.ResourceStorage)
	delete(claim.Status.AllocatedResources, corev1.ResourceStorage)
}

// markNodePending hands over to the kubelet.
func (e *expand) markNodePending(claim *corev1.PersistentVolumeClaim, _ resource.Quantity) {
	if e.recovery {
		setState(claim, corev1.PersistentVolumeClaimNodeResizePending)
	} else {
		removeResizeConditions(claim)
	}
	setCondition(claim, condition{
		Type:    corev1.PersistentVolumeClaimFileSystemResizePending,
		Message: "A node grows the file system once a pod has the volume mounted. Start a pod, or restart it if this lasts.",
	})
}

func (e *expand) markFinished(claim *corev1.PersistentVolumeClaim, size resource.Quantity) {
	claim.Status.Capacity = withStorage(claim.Status.Capacity, size)
	removeResizeConditions(claim)
	if e.recovery {
		delete(claim.Status.AllocatedResourceStatuses, corev1.ResourceStorage)
		metav1.SetMetaDataAnnotation(&claim.ObjectMeta, wellknown.AnnNodeExpansionNotRequired, "true")
	}
}

func setModifyStatus(claim *corev1.PersistentVolumeClaim, status corev1.PersistentVolumeClaimModifyVolumeStatus) {
	claim.Status.ModifyVolumeStatus = cmp.Or(claim.Status.ModifyVolumeStatus, &corev1.ModifyVolumeStatus{})
	claim.Status.ModifyVolumeStatus.Status = status
}

func setModifying(claim *corev1.PersistentVolumeClaim, format, class string) {
	setCondition(claim, condition{
		Type: corev1.PersistentVolumeClaimVolumeModifyingVolume, Message: fmt.Sprintf(format, class), LastProbeTime: metav1.Now(),
	})
}

// markModifying leaves an error visible while the same class is tried again.
func markModifying(claim *corev1.PersistentVolumeClaim, class string) {
	setModifyStatus(claim, corev1.PersistentVolumeClaimModifyVolumeInProgress)
	if claim.Status.ModifyVolumeStatus.TargetVolumeAttributesClassName != class {
		removeConditions(claim, corev1.PersistentVolumeClaimVolumeModifyVolumeError)
	}
	claim.Status.ModifyVolumeStatus.TargetVolumeAttributesClassName = class
	setModifying(claim, "The volume is being changed to class %q.", class)
}

func markModifyError(claim *corev1.PersistentVolumeClaim, class string, failure *driver.Error, infeasible bool) {
	if infeasible {
		setModifyStatus(claim, corev1.PersistentVolumeClaimModifyVolumeInfeasible)
	}
	if isFinal(failure) {
		setModifying(claim, "The change to class %q failed, and is tried again.", class)
	}
	setModifyError(claim, failure.Code, failure.Message)
}

func setModifyError(claim *corev1.PersistentVolumeClaim, code codes.Code, message string) {
	setCondition(claim, condition{
		Type:   corev1.PersistentVolumeClaimVolumeModifyVolumeError,
		Reason: code.String(), Message: report.Clean(message, maxMessage), LastProbeTime: metav1.Now(),
	})
}

// markRefused leaves a claim as a driver's InvalidArgument would, for a class that is never sent.
func markRefused(claim *corev1.PersistentVolumeClaim, class string, cause error) {
	claim.Status.ModifyVolumeStatus = &corev1.ModifyVolumeStatus{
		TargetVolumeAttributesClassName: class, Status: corev1.PersistentVolumeClaimModifyVolumeInfeasible,
	}
	removeModifyConditions(claim)
	setModifyError(claim, codes.InvalidArgument, cause.Error())
}

func showsRefusal(claim *corev1.PersistentVolumeClaim, class string) bool {
	status := claim.Status.ModifyVolumeStatus
	return status != nil && status.TargetVolumeAttributesClassName == class &&
		status.Status == corev1.PersistentVolumeClaimModifyVolumeInfeasible
}

func markModified(claim *corev1.PersistentVolumeClaim, class string) {
	claim.Status.CurrentVolumeAttributesClassName = &class
	endModify(claim)
}

func endModify(claim *corev1.PersistentVolumeClaim) {
	claim.Status.ModifyVolumeStatus = nil
	removeModifyConditions(claim)
}

func removeModifyConditions(claim *corev1.PersistentVolumeClaim) {
	removeConditions(claim, corev1.PersistentVolumeClaimVolumeModifyingVolume, corev1.PersistentVolumeClaimVolumeModifyVolumeError)
}
