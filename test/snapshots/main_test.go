// Package snapshots_test checks the snapshotter on the built binary, against a real control plane.
package snapshots_test

import (
	"os"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

var cluster = harness.Share(harness.Options{NoCollectors: true})

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

const (
	driverWords = "the backend says no"
	// noRetry shows that a wake-up did the work.
	noRetry     = "--snapshotter-retry-interval-start=1h"
	noMax       = "--snapshotter-retry-interval-max=1h"
	patch       = "patch volumesnapshotcontents"
	patchStatus = patch + "/status"
	allCalls    = testdriver.CapSnapshot | testdriver.CapListSnapshots | testdriver.CapGroupSnapshot
)

type content = snapshotv1.VolumeSnapshotContent

// bed has a sidecar with only the snapshotter's own permissions beyond the default roles', a bound claim, and a snapshot class.
type bed struct {
	*harness.Scenario
	sidecar *harness.Sidecar
	api     *proxy.Proxy
	class   *snapshotv1.VolumeSnapshotClass
	claim   *corev1.PersistentVolumeClaim
	pv      *corev1.PersistentVolume
}

func newBed(t *testing.T, able testdriver.Capability, flags ...string) *bed {
	return bedIn(cluster.Scenario(t, harness.Setup{Capabilities: able}), flags...)
}

func bedIn(s *harness.Scenario, flags ...string) *bed {
	s.RunSnapshotController()
	b := start(s, flags...)
	b.class = b.SnapshotClass("daily")
	return b
}

func start(s *harness.Scenario, flags ...string) *bed {
	b := &bed{Scenario: s, api: s.NewProxy()}
	rights := harness.OutriggerRBAC("snapshotter").With(harness.Rule("", "secrets", "get"),
		harness.Rule(snapshotv1.GroupName, "volumesnapshotcontents", "create delete"))
	args := slices.Concat(harness.FastRetry("--controllers=all", "--late-call-wait=200ms"), flags)
	b.sidecar = b.NewSidecar(harness.SidecarOptions{Args: args, Proxy: b.api, Account: b.Account(rights)}).Start()
	b.claim = b.Claim("data", b.Class("fast"))
	b.pv = b.WaitBound(b.claim)
	return b
}

func (b *bed) snapshot(name string) *snapshotv1.VolumeSnapshot {
	return b.Snapshot(name, b.claim, b.class)
}

func (b *bed) refuse(method testdriver.Method, code codes.Code) *testdriver.Injected {
	return b.Driver.Inject(testdriver.Fault{Method: method, Err: status.Error(code, driverWords)})
}

// inDoubt takes a snapshot whose calls do the work and fail, until the fault is removed.
func (b *bed) inDoubt(name string) (*snapshotv1.VolumeSnapshot, *testdriver.Injected) {
	fault := b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, ErrAfter: status.Error(codes.Internal, driverWords)})
	snapshot := b.snapshot(name)
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotCreationFailed, driverWords)
	return snapshot, fault
}

func (b *bed) reference(name string) corev1.ObjectReference {
	return corev1.ObjectReference{Namespace: b.Namespace, Name: name, UID: uuid.NewUUID()}
}

// content makes one that no controller serves, so that a test can play that part. With a handle it is pre-provisioned.
func (b *bed) content(name, handle string, edits ...func(*content)) *content {
	c := &content{ObjectMeta: metav1.ObjectMeta{Name: b.Name(name)}, Spec: snapshotv1.VolumeSnapshotContentSpec{
		Driver: b.DriverName, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete, VolumeSnapshotRef: b.reference(name),
	}}
	if handle == "" {
		c.Spec.Source.VolumeHandle, c.Spec.VolumeSnapshotClassName = &b.pv.Spec.CSI.VolumeHandle, &b.class.Name
	} else {
		c.Spec.Source.SnapshotHandle, c.Finalizers = &handle, []string{wellknown.FinalizerSnapshotContent}
	}
	for _, edit := range edits {
		edit(c)
	}
	b.Create(c)
	return c
}

func retain(c *content) { c.Spec.DeletionPolicy = snapshotv1.VolumeSnapshotContentRetain }

// remove does what snapshot-controller does for a deleted VolumeSnapshot.
func (b *bed) remove(contents ...*content) {
	for _, c := range contents {
		b.Annotate(c, wellknown.AnnSnapshotBeingDeleted, "yes")
		b.Delete(c)
	}
}

func statusOf(c *content) snapshotv1.VolumeSnapshotContentStatus {
	return ptr.Deref(c.Status, snapshotv1.VolumeSnapshotContentStatus{})
}

func (b *bed) waitReady(c *content) {
	b.T.Helper()
	b.WaitFor(c, "to be ready", func() bool { return ptr.Deref(statusOf(c).ReadyToUse, false) })
}

func (b *bed) waitError(c *content) string {
	b.T.Helper()
	b.WaitFor(c, "to have an error", func() bool { return statusOf(c).Error != nil })
	return *c.Status.Error.Message
}

// expectClean waits for the objects to go, and then wants no snapshot in the backend.
func (b *bed) expectClean(objects ...harness.Object) {
	b.T.Helper()
	b.WaitGone(objects...)
	expect(b, "the backend's snapshots", nil, b.Driver.Snapshots())
	expect(b, "the unsafe calls", nil, b.Driver.Violations())
}

func expect[V any](b *bed, what string, want, got V) {
	b.T.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		b.T.Errorf("%s (-want +got):\n%s", what, diff)
	}
}
