package stalls_test

import (
	"fmt"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// shortGrace makes the sidecar probe each second.
const shortGrace = "--driver-down-grace=3s"

func TestADriverWhoseProbeHangsOrFailsIsServed(t *testing.T) {
	for name, fault := range map[string]testdriver.Fault{
		"hangs":     {Method: testdriver.Probe, Hang: true},
		"fails":     {Method: testdriver.Probe, Err: status.Error(codes.FailedPrecondition, driverWords)},
		"times out": {Method: testdriver.Probe, Err: status.Error(codes.DeadlineExceeded, driverWords)},
	} {
		t.Run(name+" from the start", func(t *testing.T) {
			b := prepare(t, 0, harness.FastElection(shortGrace)...)
			b.Driver.Inject(fault)
			b.sidecar.Launch()
			b.bound("data")
		})
		t.Run(name+" later", func(t *testing.T) {
			b := newBed(t, 0, harness.FastElection(shortGrace)...)
			b.waitHits(b.Driver.Inject(fault), 5) // which is longer than the grace
			b.bound("data")
			b.ExpectNoWarnings()
		})
	}
}

func TestADriverThatSaysItIsNotReadyGetsNoCallUntilItIs(t *testing.T) {
	b := prepare(t, 0)
	starting := b.Driver.Inject(testdriver.Fault{Method: testdriver.Probe, Rewrite: func(reply proto.Message) {
		reply.(*csi.ProbeResponse).Ready = wrapperspb.Bool(false)
	}})
	c := b.Claim("data", b.Class("fast"))
	b.sidecar.Launch()
	b.waitHits(starting, 5)
	expect(b, "the creates", 0, b.Driver.Count(testdriver.Create))
	starting.Remove()
	b.WaitBound(c)
}

func TestALongCallKeepsItsLeaseWhileItBlocksTheDriver(t *testing.T) {
	for name, blocked := range map[string][]testdriver.Method{
		"its Probe": {testdriver.Probe},
		"all of it": {testdriver.PluginInfo, testdriver.Probe},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, everyCall, harness.FastElection(shortGrace)...)
			long := b.hang(testdriver.CreateSnapshot)
			snapshot, _ := b.snapshot()
			b.WaitHit(long)
			var probes *testdriver.Injected
			for _, method := range blocked {
				probes = b.hang(method)
			}
			b.waitHits(probes, 4) // which is twice the grace
			b.Driver.Heal()
			b.WaitReady(snapshot)
			expect(b, "the calls", 1, b.Driver.Count(testdriver.CreateSnapshot))
		})
	}
}

func TestWhileTheDriverIsAwayEverythingThatWaitsNamesIt(t *testing.T) {
	for name, flags := range map[string][]string{"elected": harness.FastElection(), "alone": nil} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, everyCall, noRetry(append(flags, shortGrace)...)...)
			grown, pv := b.bound("grown")
			deleted, deletedPV := b.bound("deleted")
			old := b.Claim("old", b.Class("old", harness.Param("tier", wrong)))
			b.waitWarning(old)
			b.Socket.Stop()
			if flags != nil {
				b.sidecar.WaitStopped("claims", "csi-attacher-va", "outrigger-modify", "csi-snapshotter-content")
			}

			late := b.Claim("late", b.Class("late"))
			b.Resize(grown, "2Gi")
			b.Delete(deleted)
			va, snapshot := b.Attachment(pv, b.Node("node", "")), b.Snapshot("monday", grown, b.SnapshotClass("daily"))
			down := "CSI driver " + b.DriverName + " is down"
			b.WaitEvent(old, wellknown.ReasonProvisioningFailed, down)
			b.WaitEvent(late, wellknown.ReasonProvisioningFailed, down)
			b.WaitEvent(deletedPV, wellknown.ReasonVolumeFailedDelete, down)
			b.WaitEvent(grown, wellknown.ReasonVolumeResizeFailed, down)
			b.WaitEvent(grown, wellknown.ReasonAttachFailed, down)
			b.WaitEvent(snapshot, wellknown.ReasonSnapshotCreationFailed, down)
			if output, _ := b.plugin("explain", "pvc/late"); !strings.Contains(output, "is down") || strings.Contains(output, "NoLeader") {
				t.Errorf("explain says:\n%s", output)
			}

			b.Must(b.Socket.Start())
			b.WaitBound(late)
			b.WaitAttached(va)
			b.WaitReady(snapshot)
			b.WaitCapacity(grown, "2Gi")
			b.WaitGone(deletedPV)
		})
	}
}

func TestAPortThatIsTakenIsBoundLater(t *testing.T) {
	for _, flag := range []string{"--liveness-endpoint", "--http-endpoint"} {
		t.Run(flag, func(t *testing.T) {
			b := prepare(t, 0)
			address, err := harness.FreeAddress()
			b.Must(err)
			taken, err := net.Listen("tcp", address)
			b.Must(err)
			defer taken.Close()
			b.sidecar.Args, b.sidecar.Address = append(b.sidecar.Args, flag+"="+address), address
			b.sidecar.Launch()
			b.bound("data")
			b.sidecar.WaitLog("Cannot listen on " + flag)
			b.Must(taken.Close())
			b.sidecar.WaitStatus("/healthz", http.StatusOK)
		})
	}
}

func TestADeadClassDoesNotHoldBackAHealthyOne(t *testing.T) {
	b := newBed(t, 0, harness.FastRetry("--adaptive-concurrency", "--timeout=10m")...)
	isDead := func(c testdriver.Call) bool {
		return c.Request.(*csi.CreateVolumeRequest).Parameters["backend"] == "dead"
	}
	shedding := b.Driver.Inject(testdriver.Fault{
		Method: testdriver.Create, Match: isDead, Delay: 300 * time.Millisecond, Err: status.Error(codes.DeadlineExceeded, driverWords),
	})
	dead := b.Class("dead", harness.Param("backend", "dead"))
	for i := range 40 {
		b.Claim(fmt.Sprint("dead-", i), dead)
	}
	limit := func() int {
		value, _ := b.sidecar.Metric("outrigger_concurrency_limit", `operation="create"`)
		return int(value)
	}
	b.Until("the limit to fall", func() bool { return limit() < 20 })
	hanging := b.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Match: isDead, Hang: true})
	shedding.Remove()
	b.Until("the dead class to use up its limit", func() bool { return hanging.Hits() >= limit() })
	b.bound("healthy")
}
