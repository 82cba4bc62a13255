package snapshots_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// It is not parallel, and so runs before any other test has installed the CRDs.
func TestCRDsThatAreMissingTroubleNoOtherRoleAndMayComeLater(t *testing.T) {
	b := start(cluster.Cluster(t).Scenario(t, harness.Setup{Capabilities: allCalls}))
	b.sidecar.WaitStatus("/readyz", http.StatusOK)
	expect(b, "the log's lines", 1, len(b.sidecar.LogLines("CRD is not installed", `"volumesnapshotcontents"`)))
	expect(b, "the log's errors", 0, len(b.sidecar.ErrorLines()))

	b.RunSnapshotController()
	b.WaitReady(b.Snapshot("first", b.claim, b.SnapshotClass("daily")))
}

func TestASnapshotIsTakenRestoredAndDeletedWithOneCallEach(t *testing.T) {
	b := newBed(t, allCalls, "--snapshotter-extra-create-metadata")
	b.Must(b.Driver.Write(b.pv.Spec.CSI.VolumeHandle, "thesis"))
	b.Secret("key", map[string]string{"token": "hunter22"})
	b.Update(b.class, func() {
		b.class.Parameters = map[string]string{
			"tier": "cold", "csi.storage.k8s.io/snapshotter-secret-name": "key", "csi.storage.k8s.io/snapshotter-secret-namespace": b.Namespace,
		}
	})
	snapshot := b.snapshot("monday")
	b.WaitReady(snapshot)
	request, c := testdriver.Requests[*csi.CreateSnapshotRequest](b.Driver)[0], harness.ContentOf(snapshot)
	expect(b, "the name", "snapshot-"+string(snapshot.UID), request.Name)
	expect(b, "the secrets", map[string]string{"token": "hunter22"}, request.Secrets)
	expect(b, "the parameters", map[string]string{
		"tier": "cold", "csi.storage.k8s.io/volumesnapshot/name": "monday",
		"csi.storage.k8s.io/volumesnapshot/namespace": b.Namespace, "csi.storage.k8s.io/volumesnapshotcontent/name": c.Name,
	}, request.Parameters)
	expect(b, "the volume's parameters", 0, len(b.Driver.Volumes()[0].Parameters))
	expect(b, "the size", "1Gi", snapshot.Status.RestoreSize.String())
	b.WaitFor(c, "to have only its Secret's annotations", func() bool { return len(c.Labels) == 0 && len(c.Annotations) == 2 })

	restored := b.WaitBound(b.Claim("copy", b.Class("copies"), harness.RestoreOf(snapshot)))
	expect(b, "the data is in the copy", true, b.Driver.Holds(restored.Spec.CSI.VolumeHandle, "thesis"))
	b.Delete(snapshot)
	b.expectClean(snapshot, c)
	expect(b, "the calls", 2, b.Driver.Count(testdriver.CreateSnapshot, testdriver.DeleteSnapshot, testdriver.ListSnapshots))
	b.ExpectNoWarnings()
}

func TestAHealthySnapshotMakesExactlyTheseRequests(t *testing.T) {
	// The provisioner's sweep would read the contents that other scenarios are restoring.
	b := newBed(t, allCalls, "--journal=off", "--snapshot-orphan-sweep-interval=0")
	b.sidecar.Restart() // so that it is sure to know the class
	before := len(b.api.Requests("", ""))
	c := b.content("monday", "", func(c *content) { c.Finalizers = []string{wellknown.FinalizerSnapshotContent} })
	b.WaitFor(c, "to be ready and unmarked", func() bool { return c.Status != nil && len(c.Labels) == 0 })
	expect(b, "the writes to take it", []string{patch, patchStatus, patch}, harness.Writes(b.api, before))
	expect(b, "the reads of its class", 0, len(b.api.Requests("get", "volumesnapshotclasses")))

	before = len(b.api.Requests("", ""))
	b.remove(c)
	b.expectClean(c)
	expect(b, "the writes to delete it", []string{patch}, harness.Writes(b.api, before))
	expect(b, "the reads of the content", 1, len(b.api.Requests("get", "volumesnapshotcontents")))
}

func TestSnapshotControllerGetsASecondToAddItsFinalizer(t *testing.T) {
	b := newBed(t, allCalls)
	created := time.Now()
	b.waitReady(b.content("monday", ""))
	firstPatch := b.api.Requests("patch", "volumesnapshotcontents")[0]
	// Upstream's controller adds one to any content, and the stand-in only to its own.
	addsFinalizer := strings.Contains(string(firstPatch.Body), `"finalizers"`)
	waited := firstPatch.Time.Sub(created) >= time.Second
	expect(b, "the first patch found a finalizer, or waited for one", true, !addsFinalizer || waited)
}

func TestAClassThatTheCacheLacksIsRead(t *testing.T) {
	b := newBed(t, allCalls)
	defer b.api.PauseWatch("volumesnapshotclasses")()
	b.WaitReady(b.Snapshot("monday", b.claim, b.SnapshotClass("new")))
	b.ExpectNoWarnings()
}

func TestUnderElectionASnapshotsDeletionDoesNotReadTheJournal(t *testing.T) {
	b := newBed(t, allCalls, "--leader-election")
	snapshot := b.snapshot("monday")
	b.WaitReady(snapshot)
	before := len(b.api.Requests("get", "configmaps"))
	b.Delete(snapshot)
	b.expectClean(snapshot, harness.ContentOf(snapshot))
	expect(b, "the reads of ConfigMaps", before, len(b.api.Requests("get", "configmaps")))
}

func TestAnUnreadySnapshotIsPolledWithItsFirstRequestAndWithoutWrites(t *testing.T) {
	b := newBed(t, allCalls)
	b.Driver.SetUploading(true)
	snapshot := b.snapshot("monday")
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotCreating, "still making it ready")
	b.Update(b.class, func() { b.class.Parameters = map[string]string{"tier": "other"} })
	before := len(b.api.Requests("patch", ""))
	b.WaitCalls(testdriver.CreateSnapshot, b.Driver.Count(testdriver.CreateSnapshot)+3)
	expect(b, "the patches meanwhile", before, len(b.api.Requests("patch", "")))

	b.Driver.SetUploading(false)
	b.WaitReady(snapshot)
	for _, request := range testdriver.Requests[*csi.CreateSnapshotRequest](b.Driver) {
		expect(b, "the parameters", 0, len(request.Parameters))
	}
	b.ExpectNoWarnings()
}

func TestAPollThatFindsAnotherSnapshotOrNoneIsNeverReady(t *testing.T) {
	for words, rewrite := range map[string]func(*csi.CreateSnapshotResponse){
		"snapshot other":        func(r *csi.CreateSnapshotResponse) { r.Snapshot.SnapshotId, r.Snapshot.ReadyToUse = "other", true },
		"without a snapshot ID": func(r *csi.CreateSnapshotResponse) { r.Snapshot = nil },
	} {
		t.Run(words, func(t *testing.T) {
			b := newBed(t, allCalls)
			b.Driver.SetUploading(true)
			b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, Skip: 1, Rewrite: func(reply proto.Message) {
				rewrite(reply.(*csi.CreateSnapshotResponse))
			}})
			snapshot := b.snapshot("monday")
			b.WaitEvent(snapshot, wellknown.ReasonSnapshotCheckFailed, words)
			c := harness.ContentOf(snapshot)
			b.waitError(c)
			expect(b, "its handle", b.Driver.Snapshots()[0].ID, *c.Status.SnapshotHandle)
			expect(b, "its readiness", false, *c.Status.ReadyToUse)
		})
	}
}

func TestAPreProvisionedSnapshotIsLookedUpIfTheDriverCan(t *testing.T) {
	t.Run("with a list", func(t *testing.T) {
		b := newBed(t, allCalls)
		c := b.content("imported", "snap-elsewhere")
		expect(b, "the error names it", true, strings.Contains(b.waitError(c), "snap-elsewhere"))
		b.Driver.AddSnapshot(testdriver.Snapshot{ID: "snap-elsewhere", Bytes: 7})
		b.waitReady(c)
		expect(b, "its size", int64(7), *c.Status.RestoreSize)
		expect(b, "its error", nil, c.Status.Error)
	})
	t.Run("without", func(t *testing.T) {
		b := newBed(t, testdriver.CapSnapshot)
		b.waitReady(b.content("imported", "snap-elsewhere"))
	})
}

func TestAMistakeIsNamedOnTheSnapshotAndItsCorrectionIsNoticed(t *testing.T) {
	for words, parameters := range map[string]map[string]string{
		"did you mean csi.storage.k8s.io/snapshotter-secret-name": {"csi.storage.k8s.io/snapshoter-secret-name": "key"},
		"may not use the parameter":                               {testdriver.ParamForbidden: "1"},
	} {
		t.Run(words, func(t *testing.T) {
			b := newBed(t, allCalls, noRetry, noMax)
			b.Update(b.class, func() { b.class.Parameters = parameters })
			snapshot := b.snapshot("monday")
			b.WaitEvent(snapshot, wellknown.ReasonSnapshotCreationFailed, words)
			expect(b, "the error has the cause", true, strings.Contains(b.waitError(harness.ContentOf(snapshot)), words))
			b.Update(b.class, func() { b.class.Parameters = nil })
			b.WaitReady(snapshot)
			expect(b, "the snapshots", 1, len(b.Driver.Snapshots()))
		})
	}
}

func TestASnapshotSaysThatItsDriverHasNone(t *testing.T) {
	b := newBed(t, 0)
	b.sidecar.WaitLog("The snapshotter is off")
	snapshot := b.snapshot("monday")
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotCreationFailed, "CREATE_DELETE_SNAPSHOT")
	b.Delete(snapshot)
	b.expectClean(snapshot)
}

func TestTheStatusHasTheDriversErrorsAndNoWaitNoTimeoutAndNoAPIError(t *testing.T) {
	b := newBed(t, allCalls, "--snapshotter-timeout=1s")
	unreadable := b.api.Inject(proxy.Fault{Verb: "patch", Resource: "volumesnapshotcontents", Status: http.StatusInternalServerError})
	busy := b.refuse(testdriver.CreateSnapshot, codes.Aborted)
	snapshot := b.snapshot("monday")
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotCreationFailed, "injected by the test")
	unreadable.Remove()
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotCreating, "still working")
	b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, Times: 2, Hang: true})
	failing := b.refuse(testdriver.CreateSnapshot, codes.Internal)
	busy.Remove()
	message := b.waitError(harness.ContentOf(snapshot))
	expect(b, message, true, strings.Contains(message, driverWords) && !strings.Contains(message, "Next try"))
	b.Until("two more failures", func() bool { return failing.Hits() > 3 })
	expect(b, "the writes to the status", 1, len(b.api.Requests("patch", "volumesnapshotcontents/status")))
	failing.Remove()
	b.WaitReady(snapshot)
}

func TestANodeServesOnlyItsOwnContents(t *testing.T) {
	b := newBed(t, allCalls)
	b.sidecar.Kill()
	b.Driver.SetCapabilities(allCalls | testdriver.CapTopology)
	b.NewSidecar(harness.SidecarOptions{
		Socket: b.NewSocket(testdriver.Endpoint{NodeID: "n1", Topology: map[string]string{b.ZoneKey: "a"}}),
		Args:   []string{"--controllers=all", "--node-deployment"}, Env: []string{"NODE_NAME=n1"},
	}).Start()
	on := func(node string) func(*snapshotv1.VolumeSnapshotContent) {
		return func(c *content) { c.Labels = map[string]string{wellknown.LabelSnapshotNode: node} }
	}
	b.content("theirs", "", on("n2"))
	b.content("nobodys", "")
	b.waitReady(b.content("ours", "", on("n1")))
	expect(b, "the calls", 1, b.Driver.Count(testdriver.CreateSnapshot))
}
