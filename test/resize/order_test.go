package resize_test

import (
	"slices"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const offlineOnly = testdriver.CapPublish | testdriver.CapExpand | testdriver.CapOfflineOnly

// moveDuringExpansion has an expansion refused on one node, and asks for another node before the detach has ended.
func (b *bed) moveDuringExpansion(beforeDetach func()) *storagev1.VolumeAttachment {
	first := b.Attachment(b.pv, b.Node("n1", ""))
	b.WaitAttached(first)
	b.Resize(b.claim, "2Gi")
	b.WaitEvent(b.claim, wellknown.ReasonVolumeResizeFailed, "attached to node "+b.Name("n1"))

	detach := b.Driver.Inject(testdriver.Fault{Method: testdriver.Unpublish, Hang: true})
	b.Delete(first)
	b.WaitHit(detach)
	second := b.Attachment(b.pv, b.Node("n2", ""))
	b.WaitEvent(second, wellknown.ReasonAttaching, "first expanded")
	beforeDetach()
	detach.Remove()
	return second
}

func (b *bed) order() (methods []testdriver.Method) {
	for _, call := range b.Driver.Calls(testdriver.Publish, testdriver.Unpublish, testdriver.Expand) {
		methods = append(methods, call.Method)
	}
	return methods
}

func TestAnOfflineExpansionGoesBetweenADetachAndTheNextAttach(t *testing.T) {
	b := newBed(t, offlineOnly, "--timeout=5m")
	b.WaitAttached(b.moveDuringExpansion(func() {}))
	b.WaitCapacity(b.claim, "2Gi")
	want := []testdriver.Method{testdriver.Publish, testdriver.Expand, testdriver.Unpublish, testdriver.Expand, testdriver.Publish}
	expect(b, "the calls", want, b.order())
}

func TestAFailingExpansionNeverHoldsAPod(t *testing.T) {
	for _, code := range []codes.Code{codes.Internal, codes.FailedPrecondition} {
		t.Run(code.String(), func(t *testing.T) {
			b := newBed(t, offlineOnly, "--timeout=5m")
			b.WaitAttached(b.moveDuringExpansion(func() { b.refuse(testdriver.Expand, code) }))
		})
	}
}

func TestAVolumeIsNotDeletedWhileItsExpansionRunsOrMayStillLand(t *testing.T) {
	b := newBed(t, testdriver.CapExpand, "--resizer-timeout=5m", "--late-call-wait=3s")
	timedOut := status.Error(codes.DeadlineExceeded, driverWords)
	hang := b.Driver.Inject(testdriver.Fault{Method: testdriver.Expand, Hang: true, ErrAfter: timedOut})
	b.Resize(b.claim, "2Gi")
	b.WaitHit(hang)
	b.Delete(b.claim)
	b.WaitMessage(b.pv, "an expansion or a change of it is running")
	hang.Remove()
	b.ExpectClean()

	calls := b.Driver.Calls(testdriver.Expand, testdriver.Delete)
	i := slices.IndexFunc(calls, func(c testdriver.Call) bool { return c.Method == testdriver.Delete })
	if gap := calls[i].Start.Sub(calls[0].End); gap.Seconds() < 3 {
		t.Errorf("DeleteVolume came %s after a call that might still land", gap)
	}
}
