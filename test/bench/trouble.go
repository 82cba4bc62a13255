package main

import (
	"context"
	"slices"
	"strings"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// servedAtOnce is how many calls a crowded driver works on.
const servedAtOnce = 20

var errOverload = status.Error(codes.Unavailable, "too many requests")

func (b *bench) crowdedDriver(overload error) {
	b.smallCluster()
	b.s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Serves: servedAtOnce, Overload: overload, Delay: b.slowCall})
}

// crowded creates volumes until every claim has one, or for twice the time that the backend needs. It leaves them.
func (t *trial) crowded() {
	t.warmUp()
	before := t.s.Driver.Count(testdriver.Create)
	callsPerSecond := servedAtOnce / t.slowCall.Seconds()
	start, provision := time.Now(), t.lifecycle(t.volumes)[0]
	ctx, cancel := context.WithTimeout(t.ctx, 2*t.slowCall*time.Duration(t.volumes)/servedAtOnce)
	defer cancel()
	t.each(t.ctx, t.volumes, provision.request)
	provisioned := 0.0
	for i := range t.volumes {
		if provision.await(ctx, i) == nil {
			provisioned++
		}
	}
	t.record("share of the backend's throughput (%)", 100*provisioned/(callsPerSecond*time.Since(start).Seconds()))
	t.record("claims that got a PV", provisioned)
	failed := slices.DeleteFunc(t.s.Driver.Calls(testdriver.Create)[before:], func(c testdriver.Call) bool { return c.Err == nil })
	t.record("calls that timed out or were refused", float64(len(failed)))
	t.stop()
}

func (b *bench) segmentPerNode() {
	b.s.Driver.ForgetRequests()
	b.workers = make([]*corev1.Node, b.nodes)
	b.each(b.s.T.Context(), b.nodes, func(ctx context.Context, n int) error {
		node := b.ordinaryNode(n)
		node.Labels[b.s.ZoneKey], b.workers[n] = node.Name, node
		if _, err := b.s.Client.CoreV1().Nodes().Create(ctx, node, metav1.CreateOptions{}); err != nil {
			return err
		}
		_, err := b.s.Client.StorageV1().CSINodes().Create(ctx, b.s.NewCSINode(node), metav1.CreateOptions{})
		return err
	})
	b.claims, b.pvs, b.attachments = b.s.WatchClaims(), b.s.WatchPVs(), b.s.WatchAttachments()
}

// outage ends when every claim has its PV, and leaves the volumes.
func (t *trial) outage() {
	t.warmUp()
	t.markAudit()
	before := t.s.Driver.Count(testdriver.Create)
	down := t.s.Driver.Inject(testdriver.Fault{Err: status.Error(codes.Unavailable, "the backend does not answer")})
	start, provision := time.Now(), t.lifecycle(t.waiting)[0]
	t.each(t.ctx, t.waiting, provision.request)
	t.wait(t.down - time.Since(start))
	t.record("memory at the end of the outage (MiB)", t.memoryMiB("VmRSS"))

	down.Remove()
	start = time.Now()
	t.each(t.ctx, t.waiting, provision.await)
	t.record("time to recover (s)", time.Since(start).Seconds())
	t.record("CPU (s)", t.stop().Seconds())
	t.record("driver calls", float64(t.s.Driver.Count(testdriver.Create)-before))
	t.requests()
	writes := 0
	for request, count := range t.result.Requests {
		verb, resource, _ := strings.Cut(request, " ")
		if resource != "leases" && slices.Contains([]string{"create", "update", "patch", "delete"}, verb) {
			writes += count
		}
	}
	t.record("API writes", float64(writes))
	t.record(partPrefix+"new Event objects", float64(t.result.Requests["create events"]))
}
