package resize_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// waitGrown returns the claim's size once it is no longer 1Gi.
func (b *bed) waitGrown() string {
	b.T.Helper()
	b.WaitFor(b.claim, "to grow", func() bool { return b.claim.Status.Capacity.Storage().Value() > gi })
	return b.claim.Status.Capacity.Storage().String()
}

func TestASizeThatWasRefusedAndCorrectedIsNotSentOnceThereIsRoom(t *testing.T) {
	for name, tc := range map[string]struct {
		code    codes.Code
		restart bool
	}{
		"ResourceExhausted":                {code: codes.ResourceExhausted},
		"ResourceExhausted, and a restart": {code: codes.ResourceExhausted, restart: true},
		"Unavailable":                      {code: codes.Unavailable},
		"Internal, and a restart":          {code: codes.Internal, restart: true},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, testdriver.CapExpand)
			quota := b.refuse(testdriver.Expand, tc.code)
			b.Resize(b.claim, "20Ti")
			b.WaitEvent(b.claim, wellknown.ReasonVolumeResizeFailed, driverWords)
			if tc.restart {
				b.sidecar.Kill()
			}
			b.Resize(b.claim, "20Gi")
			if !tc.restart {
				b.WaitCalls(testdriver.Expand, b.Driver.Count(testdriver.Expand)+2)
			}
			quota.Remove()
			if tc.restart {
				b.sidecar.Start()
			}
			expect(b, "the claim's size", "20Gi", b.waitGrown())
			expect(b, "the volume's size", 20*gi, b.Driver.Volumes()[0].Bytes)
		})
	}
}

func TestASizeThatWasCorrectedBeforeItCouldBeSentIsNeverSent(t *testing.T) {
	b := newBed(t, testdriver.CapExpand)
	const stem = "csi.storage.k8s.io/controller-expand-secret-"
	class := b.Class("secret", harness.Expandable, harness.Param(stem+"name", "key"), harness.Param(stem+"namespace", b.Namespace))
	b.claim = b.Claim("other", class)
	b.WaitBound(b.claim)
	b.Resize(b.claim, "20Ti")
	b.WaitEvent(b.claim, wellknown.ReasonVolumeResizeFailed, "Create that Secret")
	b.Resize(b.claim, "20Gi")
	b.Secret("key", nil)
	expect(b, "the claim's size", "20Gi", b.waitGrown())
	expect(b, "the calls", []int64{20}, b.sizes())
}

func TestANewClaimOfAMistakenSizeIsCorrectedByMakingItAgain(t *testing.T) {
	b := newBed(t, testdriver.CapExpand)
	tooLarge := func(c testdriver.Call) bool {
		return c.Request.(*csi.CreateVolumeRequest).CapacityRange.RequiredBytes > 20*gi
	}
	quota := b.Driver.Inject(
		testdriver.Fault{Method: testdriver.Create, Match: tooLarge, Err: status.Error(codes.ResourceExhausted, driverWords)})
	mistake := b.Claim("new", b.class, harness.Size("20Ti"))
	b.WaitEvent(mistake, wellknown.ReasonProvisioningFailed, driverWords)
	_, err := b.Client.CoreV1().PersistentVolumeClaims(b.Namespace).Patch(b.Ctx, mistake.Name, types.MergePatchType,
		[]byte(`{"spec":{"resources":{"requests":{"storage":"20Gi"}}}}`), metav1.PatchOptions{})
	expect(b, "whether Kubernetes refuses the edit", true, apierrors.IsInvalid(err) || apierrors.IsForbidden(err))

	b.Delete(mistake)
	b.WaitGone(mistake)
	corrected := b.Claim("new", b.class, harness.Size("20Gi"))
	b.WaitBound(corrected)
	quota.Remove()
	b.Delete(corrected, b.claim)
	b.ExpectClean()
	grantedTooMuch := func(c testdriver.Call) bool { return c.Applied && tooLarge(c) }
	expect(b, "whether the mistaken volume was made", false, slices.ContainsFunc(b.Driver.Calls(testdriver.Create), grantedTooMuch))
}

func TestAClassThatWasRefusedForAQuotaMakesWayForTheNext(t *testing.T) {
	b := newBed(t, testdriver.CapModify, noRetry)
	b.AttributesClass("huge")
	b.AttributesClass("gold")
	b.failTier("huge", codes.ResourceExhausted)
	b.ChangeClass(b.claim, "huge")
	b.WaitEvent(b.claim, wellknown.ReasonVolumeModifyFailed, driverWords)
	b.ChangeClass(b.claim, "gold")
	b.WaitClass(b.claim, "gold")
	expect(b, "the calls", []string{"huge", "gold"}, b.tiers())
}

func (b *bed) foreignClass(name string) *storagev1.VolumeAttributesClass {
	foreign := &storagev1.VolumeAttributesClass{
		ObjectMeta: metav1.ObjectMeta{Name: b.Name(name)}, DriverName: "other.example.com", Parameters: map[string]string{"tier": name},
	}
	b.Create(foreign)
	return foreign
}

func TestAnotherDriversAttributesClassIsNeverSent(t *testing.T) {
	harness.NeedsAttributesClasses(t)
	b := newBed(t, testdriver.CapModify, noRetry)
	foreign := b.foreignClass("foreign")
	b.AttributesClass("gold")
	b.ChangeClass(b.claim, "foreign")
	warning := b.WaitEvent(b.claim, wellknown.ReasonVolumeModifyFailed, foreign.Name, foreign.DriverName, b.DriverName)
	expect(b, "the event's type", corev1.EventTypeWarning, warning.Type)
	// Kubernetes' storage suite, like any script, waits for these two to learn that a change has failed.
	b.waitModifyStatus(corev1.PersistentVolumeClaimModifyVolumeInfeasible)
	isError := func(c corev1.PersistentVolumeClaimCondition) bool {
		return c.Type == corev1.PersistentVolumeClaimVolumeModifyVolumeError && strings.Contains(c.Message, foreign.DriverName)
	}
	expect(b, "the claim has the error", true, slices.ContainsFunc(b.claim.Status.Conditions, isError))

	b.ChangeClass(b.claim, "gold")
	b.WaitClass(b.claim, "gold")
	expect(b, "the claim has the error", false, slices.ContainsFunc(b.claim.Status.Conditions, isError))
	expect(b, "the calls", []string{"gold"}, b.tiers())
}

func TestAChangeToAnotherDriversClassThatUpstreamBeganMakesWayForTheNext(t *testing.T) {
	harness.NeedsAttributesClasses(t)
	b := newBed(t, testdriver.CapModify, noRetry)
	foreign := b.foreignClass("foreign")
	b.AttributesClass("gold")
	b.sidecar.Kill()
	b.ChangeClass(b.claim, "gold")
	b.UpdateStatus(b.claim, func() {
		b.claim.Status.ModifyVolumeStatus = &corev1.ModifyVolumeStatus{
			TargetVolumeAttributesClassName: foreign.Name, Status: corev1.PersistentVolumeClaimModifyVolumeInProgress,
		}
	})
	b.sidecar.Start()
	b.WaitClass(b.claim, "gold")
	expect(b, "the calls", []string{"gold"}, b.tiers())
}
