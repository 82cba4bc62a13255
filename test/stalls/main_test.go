// Package stalls_test checks that a healthy driver is never stalled, and that a user always has a way on.
//
// It has four tables: the inputs of a failed call, waits, stored errors and hints. For each, a second test reads
// the product's source, and fails if that has something which no row names.
package stalls_test

import (
	"fmt"
	"maps"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

var cluster = harness.Share(harness.Options{APIServerArgs: []string{"--feature-gates=CrossNamespaceVolumeDataSource=true"}})

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

const (
	everyCall = testdriver.CapPublish | testdriver.CapClone | testdriver.CapExpand | testdriver.CapModify |
		testdriver.CapSnapshot | testdriver.CapListSnapshots | testdriver.CapGroupSnapshot
	driverWords = "the backend says no"
	// The driver refuses any request that has the word wrong in it.
	wrong, right = "wrong", "right"
	reserved     = "csi.storage.k8s.io/"
)

type (
	claim   = corev1.PersistentVolumeClaim
	volume  = corev1.PersistentVolume
	content = snapshotv1.VolumeSnapshotContent
	group   = groupv1.VolumeGroupSnapshotContent
)

// noRetry returns flags under which only a wake-up can explain a second try, followed by more.
func noRetry(more ...string) []string {
	return append([]string{"--retry-interval-start=1h", "--retry-interval-max=1h", "--secret-cache-ttl=1h"}, more...)
}

// bed has a sidecar with all roles. Its journals are in a namespace of their own, so that the scenario's can be deleted.
type bed struct {
	*harness.Scenario
	sidecar *harness.Sidecar
	api     *proxy.Proxy
}

// prepare does not start the sidecar.
func prepare(t *testing.T, able testdriver.Capability, flags ...string) *bed {
	b := &bed{Scenario: cluster.Scenario(t, harness.Setup{Capabilities: able})}
	b.RunSnapshotController()
	b.api = b.NewProxy()
	own := b.ExtraNamespace("own")
	args := []string{"--controllers=all", "--late-call-wait=200ms", "--journal-namespace=" + own, "--leader-election-namespace=" + own}
	b.sidecar = b.NewSidecar(harness.SidecarOptions{Args: append(args, flags...), Proxy: b.api})
	isWrong := func(c testdriver.Call) bool { return strings.Contains(fmt.Sprint(c.Request), wrong) }
	for _, method := range []testdriver.Method{"", testdriver.ListSnapshots, "GetVolumeGroupSnapshot"} {
		b.Driver.Inject(testdriver.Fault{Method: method, Match: isWrong, Err: status.Error(codes.InvalidArgument, driverWords)})
	}
	return b
}

func newBed(t *testing.T, able testdriver.Capability, flags ...string) *bed {
	b := prepare(t, able, flags...)
	b.sidecar.Start()
	return b
}

func (b *bed) refuse(method testdriver.Method, code codes.Code) *testdriver.Injected {
	return b.Driver.Inject(testdriver.Fault{Method: method, Err: status.Error(code, driverWords)})
}

func (b *bed) hang(method testdriver.Method) *testdriver.Injected {
	return b.Driver.Inject(testdriver.Fault{Method: method, Hang: true})
}

func (b *bed) waitHits(fault *testdriver.Injected, n int) {
	b.T.Helper()
	b.Until(fmt.Sprintf("the fault to be hit %d times", n), func() bool { return fault.Hits() >= n })
}

// bound returns a claim of 1Gi, of an expandable class of its own, and its PV.
func (b *bed) bound(name string, edits ...func(*storagev1.StorageClass)) (*claim, *volume) {
	b.T.Helper()
	c := b.Claim(name, b.Class(name, append(edits, harness.Expandable)...))
	return c, b.WaitBound(c)
}

func (b *bed) attach(pv *volume) *storagev1.VolumeAttachment {
	b.T.Helper()
	va := b.Attachment(pv, b.Node("node", ""))
	b.WaitAttached(va)
	return va
}

// snapshot takes one of a new claim.
func (b *bed) snapshot(edits ...func(*harness.SnapshotClass)) (*snapshotv1.VolumeSnapshot, *harness.SnapshotClass) {
	b.T.Helper()
	source, _ := b.bound("data")
	class := b.SnapshotClass("daily", edits...)
	return b.Snapshot("monday", source, class), class
}

// imported makes a content for a handle, which no snapshot-controller serves. Its VolumeSnapshot does not exist.
func (b *bed) imported(name, handle string, edits ...func(*content)) *content {
	c := &content{
		ObjectMeta: metav1.ObjectMeta{Name: b.Name(name), Finalizers: []string{wellknown.FinalizerSnapshotContent}},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			Driver: b.DriverName, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete,
			Source:            snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: &handle},
			VolumeSnapshotRef: corev1.ObjectReference{Namespace: b.Namespace, Name: name, UID: uuid.NewUUID()},
		},
	}
	for _, edit := range edits {
		edit(c)
	}
	b.Create(c)
	return c
}

// owned is imported with a VolumeSnapshot.
func (b *bed) owned(name, handle string, edits ...func(*content)) (*content, *snapshotv1.VolumeSnapshot) {
	snapshot := &snapshotv1.VolumeSnapshot{ObjectMeta: b.Meta(name)}
	snapshot.Spec.Source.VolumeSnapshotContentName = new(b.Name(name))
	b.Create(snapshot)
	bind := func(c *content) { c.Spec.VolumeSnapshotRef.UID = snapshot.UID }
	return b.imported(name, handle, append([]func(*content){bind}, edits...)...), snapshot
}

// remove does what snapshot-controller does for a deleted VolumeSnapshot.
func (b *bed) remove(c *content) {
	b.Annotate(c, wellknown.AnnSnapshotBeingDeleted, "yes")
	b.Delete(c)
}

func statusOf(c *content) snapshotv1.VolumeSnapshotContentStatus {
	return ptr.Deref(c.Status, snapshotv1.VolumeSnapshotContentStatus{})
}

func (b *bed) waitReady(c *content) {
	b.T.Helper()
	b.WaitFor(c, "to be ready", func() bool { return ptr.Deref(statusOf(c).ReadyToUse, false) })
}

// group makes the content of a group snapshot of one volume, and its class.
func (b *bed) group(parameters map[string]string, edits ...func(*group)) (*group, *groupv1.VolumeGroupSnapshotClass) {
	class := &groupv1.VolumeGroupSnapshotClass{
		ObjectMeta: metav1.ObjectMeta{Name: b.Name("groups")}, Driver: b.DriverName, DeletionPolicy: "Delete", Parameters: parameters,
	}
	source := b.Driver.AddVolume(testdriver.Volume{Bytes: 5})
	g := &group{ObjectMeta: metav1.ObjectMeta{Name: b.Name("group")}, Spec: groupv1.VolumeGroupSnapshotContentSpec{
		Driver: b.DriverName, DeletionPolicy: "Delete", VolumeGroupSnapshotClassName: &class.Name,
		VolumeGroupSnapshotRef: corev1.ObjectReference{Namespace: b.Namespace, Name: "group", UID: uuid.NewUUID()},
		Source:                 groupv1.VolumeGroupSnapshotContentSource{VolumeHandles: []string{source}},
	}}
	for _, edit := range edits {
		edit(g)
	}
	b.Create(class, g)
	return g, class
}

func (b *bed) waitGroup(g *group) {
	b.T.Helper()
	b.WaitFor(g, "to be ready", func() bool { return g.Status != nil && ptr.Deref(g.Status.ReadyToUse, false) })
}

// secretKeys are a class's keys for one use of a Secret in the scenario's namespace.
func (b *bed) secretKeys(use, name string) map[string]string {
	return map[string]string{reserved + use + "-secret-name": name, reserved + use + "-secret-namespace": b.Namespace}
}

func (b *bed) withSecret(use, name string) func(*storagev1.StorageClass) {
	return func(class *storagev1.StorageClass) { maps.Copy(class.Parameters, b.secretKeys(use, name)) }
}

func parameters(all map[string]string) func(*harness.SnapshotClass) {
	return func(class *harness.SnapshotClass) { class.Parameters = all }
}

func (b *bed) key(name, password string) *corev1.Secret {
	return b.Secret(name, map[string]string{"password": password})
}

func (b *bed) setPassword(secret *corev1.Secret, password string) {
	b.Update(secret, func() { secret.Data["password"] = []byte(password) })
}

// waitWarning returns a Warning of the sidecar's about an object.
func (b *bed) waitWarning(o harness.Object) (found corev1.Event) {
	b.T.Helper()
	b.Until("a Warning about "+o.GetName(), func() bool {
		i := slices.IndexFunc(b.Events(o), func(e corev1.Event) bool {
			found = e
			return e.Type == corev1.EventTypeWarning && strings.HasPrefix(e.Source.Component, b.DriverName)
		})
		return i >= 0
	})
	return found
}

// plugin runs kubectl outrigger, and returns all that it printed and its exit code.
func (b *bed) plugin(args ...string) (output string, code int) {
	b.T.Helper()
	cmd := b.Command(b.Build("./cmd/kubectl-outrigger"), args...)
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		b.Must(err)
	}
	return string(out), cmd.ProcessState.ExitCode()
}

// dismiss runs the command that a message names.
func (b *bed) dismiss(message string) {
	b.T.Helper()
	command := regexp.MustCompile(`kubectl outrigger (dismiss) ([\w-]+)`).FindStringSubmatch(message)
	if command == nil {
		b.T.Fatalf("no command to dismiss in %q", message)
	}
	if output, code := b.plugin(command[1], command[2], "--yes"); code != 0 {
		b.T.Fatalf("%s ended with %d: %s", command[0], code, output)
	}
}

func expect[V comparable](b *bed, what string, want, got V) {
	b.T.Helper()
	if got != want {
		b.T.Errorf("%s: got %v, want %v", what, got, want)
	}
}
