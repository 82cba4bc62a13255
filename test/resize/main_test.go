// Package resize_test checks the resizer on the built binary, against a real control plane.
package resize_test

import (
	"os"
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

var cluster = harness.Share(harness.Options{NoCollectors: true})

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

const (
	gi          = int64(1 << 30)
	driverWords = "the backend says no"
	// noRetry shows that a wake-up did the work.
	noRetry = "--retry-interval-start=1h"
)

// bed has a sidecar with only the resizer's own permissions beyond the default roles', and a bound claim of 1Gi.
type bed struct {
	*harness.Scenario
	sidecar *harness.Sidecar
	api     *proxy.Proxy
	account string
	class   *storagev1.StorageClass
	claim   *corev1.PersistentVolumeClaim
	pv      *corev1.PersistentVolume
}

func newBed(t *testing.T, able testdriver.Capability, flags ...string) *bed {
	b := &bed{Scenario: cluster.Scenario(t, harness.Setup{Capabilities: able})}
	b.api = b.NewProxy()
	rights := harness.OutriggerRBAC("resizer").With(
		harness.Rule("", "secrets", "get"), harness.Rule(storagev1.GroupName, "volumeattributesclasses", "get"))
	args := slices.Concat([]string{"--controllers=provisioner,attacher,resizer", "--retry-interval-start=100ms"}, flags)
	b.account = b.Account(rights)
	b.sidecar = b.NewSidecar(harness.SidecarOptions{Args: args, Proxy: b.api, Account: b.account}).Start()
	b.class = b.Class("fast", harness.Expandable)
	b.claim = b.Claim("data", b.class)
	b.pv = b.WaitBound(b.claim)
	return b
}

func (b *bed) refuse(method testdriver.Method, code codes.Code) *testdriver.Injected {
	return b.Driver.Inject(testdriver.Fault{Method: method, Err: status.Error(code, driverWords)})
}

// sizes returns the GiB that each expansion asked for.
func (b *bed) sizes() (sizes []int64) {
	for _, r := range testdriver.Requests[*csi.ControllerExpandVolumeRequest](b.Driver) {
		sizes = append(sizes, r.CapacityRange.RequiredBytes/gi)
	}
	return sizes
}

// tiers returns the class that each change asked for.
func (b *bed) tiers() (tiers []string) {
	for _, r := range testdriver.Requests[*csi.ControllerModifyVolumeRequest](b.Driver) {
		tiers = append(tiers, r.MutableParameters["tier"])
	}
	return tiers
}

func (b *bed) state() corev1.ClaimResourceStatus {
	return b.claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]
}

func (b *bed) waitState(state corev1.ClaimResourceStatus) {
	b.T.Helper()
	b.WaitFor(b.claim, "to be "+string(state), func() bool { return b.state() == state })
}

// conditions leaves out the one that Kubernetes itself gives a claim without a pod.
func (b *bed) conditions() (kinds []string) {
	for _, c := range b.claim.Status.Conditions {
		if c.Type != "Unused" {
			kinds = append(kinds, string(c.Type))
		}
	}
	return slices.Sorted(slices.Values(kinds))
}

func (b *bed) pvSize() string {
	b.Get(b.pv)
	return b.pv.Spec.Capacity.Storage().String()
}

// finishOnNode does what the kubelet would.
func (b *bed) finishOnNode() {
	b.Get(b.pv)
	b.UpdateStatus(b.claim, func() {
		b.claim.Status.Capacity, b.claim.Status.AllocatedResourceStatuses, b.claim.Status.Conditions = b.pv.Spec.Capacity, nil, nil
	})
}

func expect[V any](b *bed, what string, want, got V) {
	b.T.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		b.T.Errorf("%s (-want +got):\n%s", what, diff)
	}
}
