package resize_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const (
	patchClaim = "patch persistentvolumeclaims/status"
	patchPV    = "patch persistentvolumes"
)

func TestAHealthyExpansionCostsOneCallAndThreeWrites(t *testing.T) {
	b := newBed(t, testdriver.CapExpand, "--journal=off")
	before := len(b.api.Requests("", ""))
	b.Resize(b.claim, "5Gi")
	b.WaitCapacity(b.claim, "5Gi")
	b.WaitEvent(b.claim, wellknown.ReasonVolumeResizeSuccessful, "5Gi")

	expect(b, "the calls", []int64{5}, b.sizes())
	expect(b, "the writes", []string{patchClaim, patchPV, patchClaim}, harness.Writes(b.api, before))
	expect(b, "the PV's size", "5Gi", b.pvSize())
	expect(b, "the allocated size", "5Gi", b.claim.Status.AllocatedResources.Storage().String())
	expect(b, "the state and the conditions", "[]", fmt.Sprint(b.state(), b.conditions()))
	expect(b, "the mark for the kubelet", "true", b.claim.Annotations[wellknown.AnnNodeExpansionNotRequired])
	expect(b, "the requests for pods", 0, len(b.api.Requests("", "pods")))
	b.ExpectNoWarnings()
}

func TestTheResizerSharesTheProvisionersClaimsOrListsItsOwn(t *testing.T) {
	b := newBed(t, testdriver.CapExpand)
	expect(b, "the lists of claims", 1, len(b.api.Requests("list", "persistentvolumeclaims")))

	b.sidecar.Kill()
	b.Resize(b.claim, "2Gi")
	b.NewSidecar(harness.SidecarOptions{Args: []string{"--controllers=resizer"}, Account: b.Account(harness.OutriggerRBAC("resizer"))}).Start()
	b.WaitCapacity(b.claim, "2Gi")
}

func TestTheNodeFinishesOneSizeBeforeTheNextStarts(t *testing.T) {
	for name, able := range map[string]testdriver.Capability{
		"after the controller": testdriver.CapExpand | testdriver.CapNodeExpand,
		"alone":                testdriver.CapNodeExpand,
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, able)
			b.Resize(b.claim, "2Gi")
			b.waitState(corev1.PersistentVolumeClaimNodeResizePending)
			b.WaitEvent(b.claim, wellknown.ReasonFileSystemResizeRequired)
			expect(b, "the conditions", []string{"FileSystemResizePending", "Resizing"}, b.conditions())
			expect(b, "the PV's size", "2Gi", b.pvSize())
			expect(b, "its old size", "1Gi", b.pv.Annotations[wellknown.AnnPreResizeCapacity])

			b.Resize(b.claim, "3Gi")
			b.finishOnNode()
			expect(b, "the size that the node found", "2Gi", b.claim.Status.Capacity.Storage().String())
			b.waitState(corev1.PersistentVolumeClaimNodeResizePending)
			b.finishOnNode()
			b.WaitCapacity(b.claim, "3Gi")
			b.WaitFor(b.pv, "to lose its old size", func() bool { return b.pv.Annotations[wellknown.AnnPreResizeCapacity] == "" })
			b.ExpectNoWarnings()
		})
	}
}

func TestWithoutRecoveryOnlyConditionsAndCapacitiesAreWritten(t *testing.T) {
	b := newBed(t, testdriver.CapExpand|testdriver.CapNodeExpand, "--feature-gates=RecoverVolumeExpansionFailure=false")
	refusal := b.refuse(testdriver.Expand, codes.OutOfRange)
	b.Resize(b.claim, "2Gi")
	b.WaitCalls(testdriver.Expand, 2)
	b.Get(b.claim)
	expect(b, "the conditions while it fails", []string{"Resizing"}, b.conditions())
	refusal.Remove()
	b.WaitFor(b.claim, "to wait for a node", func() bool { return slices.Equal(b.conditions(), []string{"FileSystemResizePending"}) })
	expect(b, "the state and the allocated size", "map[]", fmt.Sprint(b.state(), b.claim.Status.AllocatedResources))
}

func TestASizeThatIsTooLargeCanBeLoweredAndIsThenTriedAtOnce(t *testing.T) {
	b := newBed(t, testdriver.CapExpand)
	b.Driver.Inject(testdriver.Fault{Method: testdriver.Expand, Times: 1, Err: status.Error(codes.OutOfRange, driverWords)})
	b.Resize(b.claim, "100Gi")
	b.waitState(corev1.PersistentVolumeClaimControllerResizeInfeasible)
	b.WaitEvent(b.claim, wellknown.ReasonVolumeResizeFailed, driverWords, "lower the claim's request", "Next try in 5m")
	expect(b, "the conditions", []string{"ControllerResizeError", "Resizing"}, b.conditions())

	b.Resize(b.claim, "2Gi")
	b.WaitCapacity(b.claim, "2Gi")
	expect(b, "the calls", []int64{100, 2}, b.sizes())
	b.WaitMessage(b.pv)
}

func TestACallInDoubtIsReplayedAtItsOldSize(t *testing.T) {
	b := newBed(t, testdriver.CapExpand, "--resizer-timeout=5m")
	lost := b.Driver.Inject(testdriver.Fault{Method: testdriver.Expand, Times: 1, LoseReply: true})
	b.Resize(b.claim, "10Gi")
	b.WaitHit(lost)
	b.Resize(b.claim, "5Gi")
	b.sidecar.Restart()
	b.WaitCapacity(b.claim, "10Gi")
	expect(b, "the calls", []int64{10, 10}, b.sizes())
}

func replying(bytes int64) testdriver.Fault {
	rewrite := func(reply proto.Message) { reply.(*csi.ControllerExpandVolumeResponse).CapacityBytes = bytes }
	return testdriver.Fault{Method: testdriver.Expand, Rewrite: rewrite}
}

func TestAReplyWithoutASizeCountsAsTheTarget(t *testing.T) {
	b := newBed(t, testdriver.CapExpand)
	b.Driver.Inject(replying(0))
	b.Resize(b.claim, "2Gi")
	b.WaitCapacity(b.claim, "2Gi")
	b.WaitEvent(b.claim, wellknown.ReasonResizing, "did not say how large")
	expect(b, "the PV's size", "2Gi", b.pvSize())
	expect(b, "the Warnings", 1, len(b.Warnings()))
}

func TestAReplyBelowTheTargetIsAnErrorAndThePVNeverShrinks(t *testing.T) {
	b := newBed(t, testdriver.CapExpand)
	fault := b.Driver.Inject(replying(gi / 2))
	b.Resize(b.claim, "2Gi")
	b.WaitEvent(b.claim, wellknown.ReasonVolumeResizeFailed, "512Mi", "2Gi")
	expect(b, "the PV's size", "1Gi", b.pvSize())
	fault.Remove()
	b.WaitCapacity(b.claim, "2Gi")
}

func TestAfterAPVWasGrownByHandTheRequestIsTheTarget(t *testing.T) {
	b := newBed(t, testdriver.CapExpand)
	b.Resize(b.claim, "2Gi")
	b.WaitCapacity(b.claim, "2Gi")
	b.Update(b.pv, func() { b.pv.Spec.Capacity[corev1.ResourceStorage] = resource.MustParse("9Gi") })
	b.Resize(b.claim, "5Gi")
	b.WaitCapacity(b.claim, "5Gi")
	expect(b, "the calls", []int64{2, 5}, b.sizes())
	expect(b, "the PV's size", "9Gi", b.pvSize())
}

func TestANodeThatCannotExpandGetsAPauseUnlessTheRequestChanges(t *testing.T) {
	b := newBed(t, testdriver.CapExpand|testdriver.CapNodeExpand)
	b.Resize(b.claim, "4Gi")
	b.waitState(corev1.PersistentVolumeClaimNodeResizePending)
	b.UpdateStatus(b.claim, func() {
		b.claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage] = corev1.PersistentVolumeClaimNodeResizeInfeasible
	})
	b.WaitEvent(b.claim, wellknown.ReasonVolumeResizeFailed, "node cannot grow the file system to 4Gi", "Next try in 5m")
	expect(b, "the calls during the pause", []int64{4}, b.sizes())
	b.Resize(b.claim, "3Gi")
	b.waitState(corev1.PersistentVolumeClaimNodeResizePending)
}

func TestAClaimSaysWhyItsDriverCannotExpand(t *testing.T) {
	for name, nodeService := range map[string]bool{"with a node service": true, "without": false} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, 0)
			if !nodeService {
				b.refuse("NodeGetCapabilities", codes.Unimplemented)
				b.sidecar.Restart()
			}
			b.sidecar.WaitLog("The resizer is off")
			b.Resize(b.claim, "2Gi")
			b.WaitEvent(b.claim, wellknown.ReasonVolumeResizeFailed, "cannot expand volumes", "EXPAND_VOLUME")
			b.AttributesClass("gold")
			b.ChangeClass(b.claim, "gold")
			b.WaitEvent(b.claim, wellknown.ReasonVolumeModifyFailed, "MODIFY_VOLUME")
			b.WaitBound(b.Claim("other", b.class))
		})
	}
}

func TestAMissingSecretIsNamedAndTheExpansionResumesWithIt(t *testing.T) {
	b := newBed(t, testdriver.CapExpand, noRetry)
	const stem = "csi.storage.k8s.io/controller-expand-secret-"
	claim := b.Claim("guarded",
		b.Class("guarded", harness.Expandable, harness.Param(stem+"name", "key"), harness.Param(stem+"namespace", b.Namespace)))
	b.WaitBound(claim)
	b.Resize(claim, "2Gi")
	b.WaitEvent(claim, wellknown.ReasonVolumeResizeFailed, "Secret "+b.Namespace+"/key")
	b.Secret("key", map[string]string{"token": "hunter22"})
	b.WaitCapacity(claim, "2Gi")
	expect(b, "the secrets", map[string]string{"token": "hunter22"},
		testdriver.Requests[*csi.ControllerExpandVolumeRequest](b.Driver)[0].Secrets)
}

func TestAnExpansionAndAChangeSurviveASIGKILLAtEachStep(t *testing.T) {
	for _, method := range []testdriver.Method{testdriver.Expand, testdriver.Modify} {
		t.Run(string(method), func(t *testing.T) {
			b := newBed(t, testdriver.CapExpand|testdriver.CapModify)
			for i, point := range harness.CrashPoints(patchClaim, string(method), patchPV, patchClaim) {
				t.Logf("%+v", point)
				size, tier := fmt.Sprint(i+2, "Gi"), fmt.Sprint("tier-", i)
				b.KillAt(b.sidecar, b.api, point)
				if method == testdriver.Expand {
					b.Resize(b.claim, size)
				} else {
					b.AttributesClass(tier)
					b.ChangeClass(b.claim, tier)
				}
				b.sidecar.WaitExit()
				b.sidecar.Start()
				b.expectSettled(method, int64(i+2), tier)
			}
		})
	}
}

// expectSettled compares the claim, the PV and the backend.
func (b *bed) expectSettled(method testdriver.Method, size int64, tier string) {
	if method == testdriver.Expand {
		b.WaitCapacity(b.claim, fmt.Sprint(size, "Gi"))
		expect(b, "the PV's size", fmt.Sprint(size, "Gi"), b.pvSize())
		expect(b, "the backend's size", size*gi, b.Driver.Volumes()[0].Bytes)
	} else {
		b.WaitClass(b.claim, tier)
		b.Get(b.pv)
		expect(b, "the PV's class", b.Name(tier), *b.pv.Spec.VolumeAttributesClassName)
		expect(b, "the backend's class", tier, b.Driver.Volumes()[0].MutableParameters["tier"])
	}
	expect(b, "the conditions", nil, b.conditions())
}
