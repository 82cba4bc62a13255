package stalls_test

import (
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const gi = 1 << 30

func stateOf(c *claim) corev1.ClaimResourceStatus {
	return c.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
}

// waitForNode waits until a claim's PV has a size, and it is the node's turn.
func (b *bed) waitForNode(c *claim, pv *volume, size string) {
	b.T.Helper()
	b.WaitFor(pv, "to have "+size, func() bool { return pv.Spec.Capacity.Storage().String() == size })
	b.WaitFor(c, "to wait for a node", func() bool { return stateOf(c) == corev1.PersistentVolumeClaimNodeResizePending })
}

// finishOnNode does what the kubelet would.
func (b *bed) finishOnNode(c *claim, pv *volume) {
	b.Get(pv)
	b.UpdateStatus(c, func() {
		c.Status.Capacity, c.Status.AllocatedResourceStatuses, c.Status.Conditions = pv.Spec.Capacity, nil, nil
	})
}

func (b *bed) roundDown() {
	b.Driver.Inject(testdriver.Fault{Method: testdriver.Expand, Rewrite: func(reply proto.Message) {
		reply.(*csi.ControllerExpandVolumeResponse).CapacityBytes &^= gi - 1
	}})
}

func TestASizeThatTheDriverRoundsDownIsTakenAndAskedForOnce(t *testing.T) {
	for name, able := range map[string]testdriver.Capability{"with a node step": testdriver.CapNodeExpand, "without": 0} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, testdriver.CapExpand|able, harness.FastRetry()...)
			b.roundDown()
			c, pv := b.bound("data")
			b.Resize(c, "15G")
			if able != 0 {
				b.waitForNode(c, pv, "13Gi")
				b.finishOnNode(c, pv)
			}
			b.WaitCapacity(c, "13Gi")
			b.WaitEvent(c, wellknown.ReasonResizing, "rounded the request of 15G down to 13Gi")
			b.sidecar.Restart()
			b.WaitMessage(pv, "has 13Gi", "ask for a larger size")
			b.CatchUp()
			expect(b, "the calls", 1, b.Driver.Count(testdriver.Expand))

			b.Resize(c, "16Gi")
			b.WaitFor(pv, "to have 16Gi", func() bool { return pv.Spec.Capacity.Storage().String() == "16Gi" })
			b.WaitMessage(pv)
		})
	}
}

func TestAnUnattachedClaimIsGrownAgainBeforeItsNodeStep(t *testing.T) {
	b := newBed(t, everyCall|testdriver.CapNodeExpand, noRetry("--feature-gates=AnnotateFsResize=false")...)
	c, pv := b.bound("data")
	b.Resize(c, "2Gi")
	b.waitForNode(c, pv, "2Gi")
	// A driver that does not ask for the node step a second time must not make it be forgotten.
	b.Driver.Inject(testdriver.Fault{Method: testdriver.Expand, Rewrite: func(reply proto.Message) {
		reply.(*csi.ControllerExpandVolumeResponse).NodeExpansionRequired = false
	}})
	b.Resize(c, "3Gi")
	b.waitForNode(c, pv, "3Gi")
	expect(b, "the disk's size", 3*gi, b.Driver.Volumes()[0].Bytes)
	expect(b, "the claim's capacity", "1Gi", c.Status.Capacity.Storage().String())
}

func TestARefusedSecondSizeDoesNotStrandTheFirst(t *testing.T) {
	b := newBed(t, everyCall|testdriver.CapNodeExpand, noRetry()...)
	c, pv := b.bound("data")
	b.Resize(c, "2Gi")
	b.waitForNode(c, pv, "2Gi")
	b.refuseSizesAbove(2 * gi)
	b.Resize(c, "3Ti")
	b.waitWarning(c)
	b.Resize(c, "2Gi")
	b.waitForNode(c, pv, "2Gi")
}

func (b *bed) refuseSizesAbove(bytes int64) {
	isTooLarge := func(c testdriver.Call) bool {
		return c.Request.(*csi.ControllerExpandVolumeRequest).CapacityRange.RequiredBytes > bytes
	}
	b.Driver.Inject(testdriver.Fault{Method: testdriver.Expand, Match: isTooLarge, Err: status.Error(codes.OutOfRange, driverWords)})
}

func TestAPassingFailedPreconditionDoesNotParkAnOnlineExpansion(t *testing.T) {
	b := newBed(t, everyCall, harness.FastRetry()...)
	c, pv := b.bound("data")
	b.attach(pv)
	b.Driver.Inject(testdriver.Fault{Method: testdriver.Expand, Times: 1, Err: status.Error(codes.FailedPrecondition, driverWords)})
	b.Resize(c, "2Gi")
	b.WaitCapacity(c, "2Gi")
}
