package resize_test

import (
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestAnEditOfALabelStartsACreateAnewOnlyAfterAnError(t *testing.T) {
	b := newTaggedBed(t, harness.FastRetry("--timeout=1s", "--late-call-wait=200ms")...)
	slow := b.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Hang: true})
	claim := b.Claim("slow", b.class)
	b.Until("a call", func() bool { return slow.Hits() > 0 })
	b.label(claim, "team", "blue")
	before := slow.Hits()
	b.Until("three more calls", func() bool { return slow.Hits() >= before+3 })
	slow.Remove()
	pv := b.WaitBound(claim)
	expect(b, "the PV", "pvc-"+string(claim.UID), pv.Name)
	b.waitApplied(pv, `{"values":{"team":"blue"}}`)

	hasDefault := func(c testdriver.Call) bool {
		return c.Request.(*csi.CreateVolumeRequest).MutableParameters["team"] == "nobody"
	}
	b.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Match: hasDefault, Err: status.Error(codes.Internal, "bad tag")})
	claim = b.Claim("refused", b.class)
	b.WaitEvent(claim, wellknown.ReasonProvisioningFailed, "bad tag")
	b.label(claim, "team", "blue")
	b.WaitBound(claim)
}
