package resize

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// expander grows volumes.
type expander struct {
	parts
	offline *offline
	// expandsOnNode is nil until the driver has answered.
	expandsOnNode atomic.Pointer[bool]
}

// expand is one try at growing a volume.
type expand struct {
	pv     *corev1.PersistentVolume
	claim  *corev1.PersistentVolumeClaim
	handle string
	target resource.Quantity
	// recovery is the gate RecoverVolumeExpansionFailure.
	recovery bool
	// awaitedNode says that the claim waited for a node when this try began.
	awaitedNode bool
}

// grown is the driver's answer.
type grown struct {
	size      resource.Quantity
	needsNode bool
}

func (x *expander) reconcile(ctx context.Context, pv *corev1.PersistentVolume) error {
	e := &expand{pv: pv, claim: x.claims.of(pv), handle: x.env.Cluster.Scope.Handle(pv), recovery: x.env.Gates.Enabled(gateRecovery())}
	switch {
	case hasOutlivedError(e.claim):
		x.offline.waits.Delete(e.handle)
		return x.claims.patch(ctx, e.claim, markWithdrawn)
	case !mustGrow(e.claim) || !e.isHandedTo(x.env.Driver.Name):
		x.offline.waits.Delete(e.handle)
		return x.forgetOldCapacity(ctx, pv)
	case isRoundedDown(e.claim, pv) && stateOf(e.claim) == "":
		return cmp.Or(x.forgetOldCapacity(ctx, pv), e.explainRounding())
	}
	target, due := decideSize(e.claim, growth{
		pvSize: servedSize(pv), recovery: e.recovery, attached: len(x.env.Cluster.AttachmentsOf(e.handle)) > 0,
		onNodeOnly: !x.env.Driver.Capabilities.Expand, failed: wasRefused(e.claim, x.claims.notes.Get(pv.Name).lastExpansion),
	})
	if !due {
		x.offline.waits.Delete(e.handle)
		return e.awaitNode()
	}
	e.target, e.awaitedNode = target, hasCondition(e.claim, corev1.PersistentVolumeClaimFileSystemResizePending)
	if err := x.offline.awaitDetach(e.handle); err != nil {
		return err
	}
	wasAttached := len(x.offline.publishedOn(e.handle)) > 0
	err := x.try(ctx, e)
	if err == nil || queue.RequeueOf(err).State != queue.Raced {
		x.offline.tried(e.handle, driver.CodeOf(err) == codes.FailedPrecondition, wasAttached)
	}
	return err
}

func (e *expand) explainRounding() error {
	return queue.Waitf("the volume has %s, to which the driver rounded a request of %s down",
		e.pv.Spec.Capacity.Storage(), new(servedSize(e.pv))).
		WithHint("To get more, ask for a larger size").
		KeepBackoff()
}

// awaitNode returns nil for a claim's last size, since its condition tells of that wait.
func (e *expand) awaitNode() error {
	request := requestOf(e.claim)
	if !isSmaller(servedSize(e.pv), request) {
		return nil
	}
	return queue.Waitf("the volume is expanded to %s once its node has grown the file system to %s", &request, e.pv.Spec.Capacity.Storage()).
		WithHint("If this lasts, restart the pod that uses it, and read the log of the driver on that node").
		WakeOn(inuse.Topic(e.handle)).
		KeepBackoff()
}

// isHandedTo is false for an in-tree volume until Kubernetes has handed it over.
func (e *expand) isHandedTo(driverName string) bool {
	return e.pv.Spec.CSI != nil || e.claim.Annotations[wellknown.AnnStorageResizer] == driverName
}

func (x *expander) try(ctx context.Context, e *expand) error {
	if err := x.checkPossible(ctx, e); err != nil {
		return err
	}
	if err := x.pauseAfterNodeRefusal(e); err != nil {
		return err
	}
	// Before the size is stored, since a stored size counts as sent and outlasts a correction of the request.
	send, release, err := x.prepare(ctx, e)
	if err != nil {
		return err
	}
	defer release()
	defer x.calls.begin(e.handle)()
	// The size is stored, and counted by quota, before the call. The write also proves that the claim is current.
	if err := x.claims.patch(ctx, e.claim, e.markInProgress); err != nil {
		return err
	}
	result, err := send()
	if err != nil {
		return x.fail(ctx, e, err)
	}
	if err := x.growPV(ctx, e, result); err != nil {
		return err
	}
	return x.finish(ctx, e, result)
}

func (x *expander) checkPossible(ctx context.Context, e *expand) error {
	expands, err := x.canExpand(ctx)
	switch {
	case err != nil:
		return err
	case !expands:
		const lack = "it has EXPAND_VOLUME on neither its controller nor its node service"
		return queue.Retryf("driver %s cannot expand volumes: %s", x.env.Driver.Name, lack).
			WithHint("Copy the data to a larger claim, and turn off allowVolumeExpansion in the StorageClass").
			KeepBackoff()
	case e.target.CmpInt64(1<<63-1) >= 0:
		return queue.Retryf("%s is more than CSI can express", &e.target).WithHint("Lower the request").KeepBackoff()
	}
	return x.driver.Ready()
}

// pauseAfterNodeRefusal keeps the kubelet and the resizer from handing a size back and forth without end.
func (x *expander) pauseAfterNodeRefusal(e *expand) error {
	known := x.claims.notes.Get(e.pv.Name)
	if stateOf(e.claim) != corev1.PersistentVolumeClaimNodeResizeInfeasible {
		x.claims.notes.Update(e.pv.Name, func(n *notes) { n.nodeRefusedAt = time.Time{} })
		return nil
	}
	if known.nodeRefusedAt.IsZero() {
		known.nodeRefusedAt = time.Now()
		x.claims.notes.Update(e.pv.Name, func(n *notes) { n.nodeRefusedAt = known.nodeRefusedAt })
	}
	request := requestOf(e.claim)
	allocated, _ := allocatedOf(e.claim)
	isNewRequest := request.Cmp(allocated) != 0 && request.Value() != known.retriedFor
	left := x.env.Tuning.Backoff.Max - time.Since(known.nodeRefusedAt)
	if isNewRequest || left <= 0 {
		return nil
	}
	return queue.Retryf("the node cannot grow the file system to %s", &allocated).
		WithHint("Read the claim's condition NodeResizeError, and the log of the driver on that node").
		After(left)
}

// prepare returns the function that makes the call, once that has its Secret and its slot.
func (x *expander) prepare(ctx context.Context, e *expand) (send func() (grown, error), release func(), err error) {
	if !x.env.Driver.Capabilities.Expand {
		return func() (grown, error) { return grown{size: e.target, needsNode: true}, nil }, func() {}, nil
	}
	spec, migrated, err := translate.CSISpec(e.pv, x.env.Driver.Name)
	if err != nil {
		return nil, nil, err
	}
	request, err := translate.ExpandRequest(spec, e.target.Value(), x.env.Driver.Capabilities.SingleNodeMultiWriter)
	if err != nil {
		return nil, nil, err
	}
	plan := planOf(driver.OpExpand, e.pv, spec.CSI.ControllerExpandSecretRef)
	if e.recovery {
		plan.IfInvalid = lowerHint
	}
	prepared, release, err := x.env.Calls().PrepareInSlot(ctx, plan)
	if err != nil {
		return nil, nil, err
	}
	request.Secrets = prepared.Secrets
	send = func() (grown, error) {
		var reply *csi.ControllerExpandVolumeResponse
		err := prepared.Send(func() (err error) {
			reply, err = x.driver.Expand(ctx, request, migrated)
			return err
		})
		if err != nil {
			x.calls.late.Note(e.handle, err)
			return grown{}, prepared.Failure(err)
		}
		return x.readReply(e, reply)
	}
	return send, release, nil
}

const lowerHint = "If the size is too large, lower the claim's request to any size above its present capacity; that is tried at once"

// errTooSmall is a success that is none.
var errTooSmall = errors.New("the driver did not grow the volume enough")

func (x *expander) readReply(e *expand, reply *csi.ControllerExpandVolumeResponse) (grown, error) {
	result := grown{size: *resource.NewQuantity(reply.GetCapacityBytes(), resource.BinarySI), needsNode: reply.GetNodeExpansionRequired()}
	switch {
	case result.size.IsZero():
		result.size = e.target
		x.env.Report.Events.Warning(report.ClaimOf(e.claim), wellknown.ReasonResizing,
			fmt.Sprintf("The driver did not say how large the volume is now, so it counts as %s.", &e.target))
	case isSmaller(result.size, e.target) && !e.hasGrownTo(result.size):
		return result, queue.Retryf("%w: it reports %s, and was asked for %s", errTooSmall, &result.size, &e.target).
			WithHint("Check the driver's log, or ask for a size that it supports")
	case isSmaller(result.size, e.target):
		x.env.Report.Events.Warning(report.ClaimOf(e.claim), wellknown.ReasonResizing,
			fmt.Sprintf("The driver has rounded the request of %s down to %s. To get more, ask for a larger size.", &e.target, &result.size))
	}
	result.needsNode = result.needsNode || e.owesNodeStep()
	return result, nil
}

// hasGrownTo is false for a driver that reports the old size, as some do while they are still at work.
func (e *expand) hasGrownTo(size resource.Quantity) bool {
	capacity := *e.pv.Spec.Capacity.Storage()
	isRepeat := size.Cmp(capacity) == 0 && !isSmaller(servedSize(e.pv), e.target)
	return isSmaller(capacity, size) || isRepeat
}

// owesNodeStep says that no node has done its part of an earlier expansion. A driver need not ask for that twice.
func (e *expand) owesNodeStep() bool {
	isBehind := isSmaller(*e.claim.Status.Capacity.Storage(), *e.pv.Spec.Capacity.Storage())
	return isBehind && (hasOldCapacity(e.pv) || e.awaitedNode)
}

// fail stores a final error in the claim. Any other leaves the claim in progress, since the call may be under way.
func (x *expander) fail(ctx context.Context, e *expand, cause error) error {
	code := driver.CodeOf(cause)
	// Some drivers say Unavailable when they are full, and a volume that has grown by mistake cannot shrink.
	final := isFinal(cause) || errors.Is(cause, errTooSmall) || code == codes.Unavailable && driver.Answered(cause)
	switch {
	case final:
		x.claims.notes.Update(e.pv.Name, func(n *notes) { n.lastExpansion = endRefused })
	case call.OutcomeOf(cause) != call.NotSent:
		x.claims.notes.Update(e.pv.Name, func(n *notes) { n.lastExpansion = endInDoubt })
		x.withdrawRefusal(ctx, e)
	}
	infeasible := code == codes.InvalidArgument || code == codes.OutOfRange || code == codes.NotFound
	failure := queue.Retry(cause)
	if code == codes.FailedPrecondition {
		x.offline.explain(e.handle, failure)
	}
	if !final || !e.recovery {
		return failure
	}
	switch {
	case infeasible:
		failure = failure.After(x.env.Tuning.Backoff.Max)
	case code == codes.ResourceExhausted:
		failure.Hint = lowerHint + ". Otherwise free some capacity or raise the limit in the backend"
	}
	err := x.claims.storeResult(ctx, e.claim, func(c *corev1.PersistentVolumeClaim) { markResizeError(c, cause, infeasible) })
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot store the error in the claim")
	}
	return failure
}

// withdrawRefusal keeps the next leader from taking an earlier call's error for the end of one that is in doubt.
func (x *expander) withdrawRefusal(ctx context.Context, e *expand) {
	const refusal = corev1.PersistentVolumeClaimControllerResizeError
	if !hasCondition(e.claim, refusal) {
		return
	}
	err := x.claims.storeResult(ctx, e.claim, func(c *corev1.PersistentVolumeClaim) { removeConditions(c, refusal) })
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot remove an earlier error from the claim")
	}
}

func (x *expander) finish(ctx context.Context, e *expand, result grown) error {
	mark, reason := e.markFinished, wellknown.ReasonVolumeResizeSuccessful
	message := fmt.Sprintf("Expanded volume %s to %s", e.pv.Name, &result.size)
	if result.needsNode {
		mark, reason = e.markNodePending, wellknown.ReasonFileSystemResizeRequired
		message += ". A node grows its file system once a pod has it mounted"
	}
	if err := x.claims.storeResult(ctx, e.claim, func(c *corev1.PersistentVolumeClaim) { mark(c, result.size) }); err != nil {
		return err
	}
	request := requestOf(e.claim)
	x.claims.notes.Update(e.pv.Name, func(n *notes) {
		n.lastExpansion, n.nodeRefusedAt, n.retriedFor = endUnseen, time.Time{}, request.Value()
	})
	x.env.Report.Events.Normal(report.ClaimOf(e.claim), reason, message)
	klog.FromContext(ctx).Info("Expanded", "claim", klog.KObj(e.claim), "size", result.size.String(), "needsNode", result.needsNode)
	return nil
}

// isFinal reports whether the driver has said that nothing is under way. Upstream does not take
// ResourceExhausted for that, and so carries out a request that was withdrawn once there is room for it.
func isFinal(err error) bool {
	outcome := call.OutcomeOf(err)
	return outcome == call.Refused || outcome == call.Unproven
}

func (x *expander) canExpand(ctx context.Context) (bool, error) {
	if x.env.Driver.Capabilities.Expand {
		return true, nil
	}
	if known := x.expandsOnNode.Load(); known != nil {
		return *known, nil
	}
	expands, err := x.driver.ExpandsOnNode(ctx)
	if err == nil {
		x.expandsOnNode.Store(&expands)
	}
	return expands, err
}

func (x *expander) logIfOff(ctx context.Context) {
	if x.env.Driver.Capabilities.Modify {
		return
	}
	if expands, err := x.canExpand(ctx); err == nil && !expands {
		klog.FromContext(ctx).Info("The resizer is off: the driver can neither expand nor modify volumes")
	}
}

// growPV never shrinks it. The kubelet takes the new size from the PV, so this comes before the claim is finished.
func (x *expander) growPV(ctx context.Context, e *expand, result grown) error {
	pv := e.pv
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		patch := cluster.VolumePatch{Metadata: cluster.Metadata{ResourceVersion: pv.ResourceVersion}}
		if isSmaller(*pv.Spec.Capacity.Storage(), result.size) {
			patch.Spec = &cluster.VolumeSpec{Capacity: withStorage(nil, result.size)}
		}
		patch.Metadata.Annotations = x.annotationsFor(pv, e, result)
		if patch.Spec == nil && len(patch.Metadata.Annotations) == 0 {
			return nil
		}
		_, err := x.env.Cluster.PatchVolume(ctx, pv, patch)
		if !apierrors.IsConflict(err) {
			return err
		}
		live, getErr := x.env.Cluster.Client.CoreV1().PersistentVolumes().Get(ctx, pv.Name, metav1.GetOptions{})
		if getErr == nil && live.UID == pv.UID {
			pv = live
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("cannot write the PV's new capacity: %w", err)
	}
	return nil
}

func (x *expander) annotationsFor(pv *corev1.PersistentVolume, e *expand, result grown) map[string]*string {
	annotations := map[string]*string{}
	// With this, a node step that is still due outlives its claim.
	if result.needsNode && x.env.Gates.Enabled(gateAnnotate()) && pv.Annotations[wellknown.AnnPreResizeCapacity] == "" {
		annotations[wellknown.AnnPreResizeCapacity] = new(e.claim.Status.Capacity.Storage().String())
	}
	// With this, the same size is not asked for again and again.
	if isSmaller(result.size, e.target) {
		annotations[wellknown.AnnExpandedFor] = new(e.target.String())
	} else if pv.Annotations[wellknown.AnnExpandedFor] != "" {
		annotations[wellknown.AnnExpandedFor] = nil
	}
	return annotations
}

func hasOldCapacity(pv *corev1.PersistentVolume) bool {
	return pv.Annotations[wellknown.AnnPreResizeCapacity] != "" && pv.Status.Phase == corev1.VolumeBound && pv.Spec.ClaimRef != nil
}

// forgetOldCapacity removes that annotation once a node has finished.
func (x *expander) forgetOldCapacity(ctx context.Context, pv *corev1.PersistentVolume) error {
	if !hasOldCapacity(pv) || !x.env.Gates.Enabled(gateAnnotate()) {
		return nil
	}
	claim, err := x.env.Cluster.LiveClaim(ctx, *pv.Spec.ClaimRef)
	if claim == nil || isSmaller(*claim.Status.Capacity.Storage(), *pv.Spec.Capacity.Storage()) {
		return err
	}
	change := cluster.Metadata{ResourceVersion: pv.ResourceVersion, Annotations: map[string]*string{wellknown.AnnPreResizeCapacity: nil}}
	return cluster.IgnoreNotFound(x.env.Cluster.PatchVolumeMetadata(ctx, pv, change))
}
