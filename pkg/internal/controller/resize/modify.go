package resize

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// modifier changes the attributes class of volumes.
type modifier struct {
	parts
	// extraMetadata is --extra-modify-metadata.
	extraMetadata bool
	// turns goes by the PV's name, and read by the attributes class's.
	turns syncx.Locks
	read  syncx.Map[string, *readNames]
}

// modify is one try at that.
type modify struct {
	pv     *corev1.PersistentVolume
	claim  *corev1.PersistentVolumeClaim
	target string
	// isRepeat says that a call for the target may be under way.
	isRepeat bool
}

func (x *modifier) reconcile(ctx context.Context, pv *corev1.PersistentVolume) error {
	end, err := x.TakeTurn(ctx, pv.Name)
	if err != nil {
		return err
	}
	defer end()
	pv = x.env.Cluster.Volumes.Get(pv.Name) // whoever had the last turn may have written it
	claim := x.claims.of(pv)
	if claim == nil || pv.Spec.CSI == nil || !x.env.Gates.Enabled(gateAttributes()) {
		return nil
	}
	switch decideClass(claim, x.claims.notes.Get(pv.Name).modifyFailed) {
	case changeCancel:
		return x.cancel(ctx, &modify{pv: pv, claim: claim})
	case changeRepeat:
		return x.try(ctx, &modify{pv: pv, claim: claim, target: claim.Status.ModifyVolumeStatus.TargetVolumeAttributesClassName, isRepeat: true})
	case changeStart:
		return x.try(ctx, &modify{pv: pv, claim: claim, target: wantedClass(claim)})
	default:
		return nil
	}
}

func (x *modifier) cancel(ctx context.Context, m *modify) error {
	err := x.claims.patch(ctx, m.claim, endModify)
	if err == nil {
		x.env.Report.Events.Normal(report.ClaimOf(m.claim), wellknown.ReasonVolumeModifyCanceled,
			"The change of volume "+m.pv.Name+" is canceled")
	}
	return err
}

func (x *modifier) try(ctx context.Context, m *modify) error {
	if !x.env.Driver.Capabilities.Modify {
		return queue.Retryf("driver %s cannot change a volume's attributes class: it lacks the capability MODIFY_VOLUME", x.env.Driver.Name).
			WithHint("Take volumeAttributesClassName back to what it was").
			KeepBackoff()
	}
	class, err := x.readClass(ctx, m)
	if err != nil {
		return err
	}
	if err := cmp.Or(x.awaitMutableCall(m.pv), x.driver.Ready()); err != nil {
		return err
	}
	defer x.calls.begin(m.pv.Spec.CSI.VolumeHandle)()
	// The target is stored before the call. The write also proves that the claim is current.
	if err := x.claims.patch(ctx, m.claim, func(c *corev1.PersistentVolumeClaim) { markModifying(c, m.target) }); err != nil {
		return err
	}
	if err := x.override(ctx, m.pv, class.Parameters); err != nil {
		return err
	}
	const ifInvalid = "Name another VolumeAttributesClass in the claim, or the one that it had; that is tried at once"
	if err := x.call(ctx, m.pv, class.Parameters, x.extraMetadata, ifInvalid); err != nil {
		return x.fail(ctx, m, queue.Retry(err).Poll(x.classChanges(class)))
	}
	return x.finish(ctx, m)
}

// errForeignClass is the cause when a class is for another driver. Kubernetes checks that only for a new volume.
var errForeignClass = errors.New("its parameters are not sent")

// readClass marks the claim Pending while the class that it asks for is missing, and Infeasible while it is another driver's.
func (x *modifier) readClass(ctx context.Context, m *modify) (*storagev1.VolumeAttributesClass, error) {
	class, err := queue.CheckOrPoll(ctx, "attributes/"+m.target, func(ctx context.Context) (*storagev1.VolumeAttributesClass, error) {
		class, err := x.env.Cluster.AttributesClass(ctx, m.target)
		if err == nil && class.DriverName != x.env.Driver.Name {
			return nil, fmt.Errorf("VolumeAttributesClass %s is for driver %s and the volume is of %s, so %w",
				m.target, class.DriverName, x.env.Driver.Name, errForeignClass)
		}
		return class, err
	})
	if errors.Is(err, errForeignClass) {
		return nil, x.refuseForeign(ctx, m, err)
	}
	if !apierrors.IsNotFound(err) {
		return class, err
	}
	missing := queue.Retry(err).WithHint("Create that VolumeAttributesClass; the change starts as soon as it is there")
	if m.isRepeat {
		return nil, missing
	}
	return nil, cmp.Or[error](x.markPending(ctx, m), missing)
}

// refuseForeign also ends a change that another resizer began, which could otherwise never make way for the next.
func (x *modifier) refuseForeign(ctx context.Context, m *modify, cause error) error {
	if !showsRefusal(m.claim, m.target) {
		if err := x.claims.patch(ctx, m.claim, func(c *corev1.PersistentVolumeClaim) { markRefused(c, m.target, cause) }); err != nil {
			return err
		}
	}
	if wantedClass(m.claim) != m.target {
		return queue.Race(cause)
	}
	return queue.Retry(cause).WithHint("Name one of this driver's classes in the claim; that is tried at once")
}

func (x *modifier) markPending(ctx context.Context, m *modify) error {
	const pending = corev1.PersistentVolumeClaimModifyVolumePending
	if status := m.claim.Status.ModifyVolumeStatus; status != nil && status.Status == pending {
		return nil
	}
	return x.claims.patch(ctx, m.claim, func(c *corev1.PersistentVolumeClaim) {
		setModifyStatus(c, pending)
		removeModifyConditions(c) // they tell of another class
	})
}

// call sends parameters for a bound PV, with the names of the PV and its claim if withNames is set.
func (x *modifier) call(
	ctx context.Context, pv *corev1.PersistentVolume, parameters map[string]string, withNames bool, ifInvalid string,
) error {
	request := &csi.ControllerModifyVolumeRequest{VolumeId: x.env.Cluster.Scope.Handle(pv), MutableParameters: map[string]string{}}
	maps.Copy(request.MutableParameters, parameters)
	if withNames {
		maps.Copy(request.MutableParameters, translate.VolumeMetadata(pv))
	}
	plan := planOf(driver.OpModify, pv, modifySecret(pv))
	plan.IfInvalid = ifInvalid
	prepared, release, err := x.env.Calls().PrepareInSlot(ctx, plan)
	if err != nil {
		return err
	}
	defer release()
	request.Secrets = prepared.Secrets
	if err := prepared.Send(func() error { return x.driver.Modify(ctx, request) }); err != nil {
		x.calls.late.Note(request.VolumeId, err)
		return prepared.Failure(err)
	}
	return nil
}

// classChanges polls for a class that is made again with other parameters.
func (x *modifier) classChanges(class *storagev1.VolumeAttributesClass) queue.Poll {
	return queue.Changes("attributes/"+class.Name, class.Parameters, func(ctx context.Context) (map[string]string, error) {
		now, err := x.env.Cluster.AttributesClass(ctx, class.Name)
		if err != nil {
			return nil, err
		}
		return now.Parameters, nil
	})
}

func modifySecret(pv *corev1.PersistentVolume) *corev1.SecretReference {
	ref := &corev1.SecretReference{
		Name: pv.Annotations[wellknown.AnnModifySecretName], Namespace: pv.Annotations[wellknown.AnnModifySecretNamespace],
	}
	switch {
	case ref.Name != "" && ref.Namespace != "":
		return ref
	case pv.Spec.CSI != nil:
		return pv.Spec.CSI.ControllerExpandSecretRef
	}
	return nil
}

func (x *modifier) fail(ctx context.Context, m *modify, cause error) error {
	refusal, wasSent := errors.AsType[*driver.Error](cause)
	if !wasSent {
		return cause
	}
	x.claims.notes.Update(m.pv.Name, func(n *notes) { n.modifyFailed = isFinal(cause) })
	failure := queue.Retry(cause)
	// Only for this code does CSI promise that nothing has changed.
	infeasible := driver.CodeOf(cause) == codes.InvalidArgument
	if infeasible {
		failure = failure.After(x.env.Tuning.Backoff.Max)
	}
	err := x.claims.storeResult(ctx, m.claim, func(c *corev1.PersistentVolumeClaim) { markModifyError(c, m.target, refusal, infeasible) })
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot store the error in the claim")
	}
	wanted := wantedClass(m.claim)
	isReplaced := isFinal(cause) && wanted != "" && wanted != m.target
	if isWithdrawn := infeasible && wanted == ""; isReplaced || isWithdrawn {
		failure = failure.After(-1) // the old target is out of the way
	}
	return failure
}

func (x *modifier) finish(ctx context.Context, m *modify) error {
	if _, err := x.env.Cluster.PatchVolume(ctx, m.pv, cluster.VolumePatch{Spec: &cluster.VolumeSpec{AttributesClass: m.target}}); err != nil {
		return fmt.Errorf("cannot write the PV's new class: %w", err)
	}
	if err := x.claims.storeResult(ctx, m.claim, func(c *corev1.PersistentVolumeClaim) { markModified(c, m.target) }); err != nil {
		return err
	}
	x.claims.notes.Update(m.pv.Name, func(n *notes) { n.modifyFailed = false })
	x.env.Report.Events.Normal(report.ClaimOf(m.claim), wellknown.ReasonVolumeModifySuccessful,
		fmt.Sprintf("Changed volume %s to class %s", m.pv.Name, m.target))
	klog.FromContext(ctx).Info("Modified", "claim", klog.KObj(m.claim), "class", m.target)
	return nil
}
