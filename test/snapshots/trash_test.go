package snapshots_test

import (
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const longAgo = "2020-01-01T00:00:00Z"

func newTrashBed(t *testing.T, period string, able testdriver.Capability, flags ...string) *bed {
	b := newBed(t, able, flags...)
	b.class = b.SnapshotClass("kept", func(c *snapshotv1.VolumeSnapshotClass) { c.Parameters[wellknown.ClassDeleteAfter] = period })
	return b
}

// taken returns a snapshot that is ready, and its content.
func (b *bed) taken(name string) (*snapshotv1.VolumeSnapshot, *content) {
	snapshot := b.snapshot(name)
	b.WaitReady(snapshot)
	c := harness.ContentOf(snapshot)
	b.WaitFor(c, "to be unmarked", func() bool { return c.Labels[wellknown.LabelInDoubt] == "" })
	return snapshot, c
}

// waitTrashed returns the copy that has taken a content's place.
func (b *bed) waitTrashed(original *content) *content {
	b.T.Helper()
	b.WaitGone(original)
	copied := &content{ObjectMeta: metav1.ObjectMeta{Name: "trash-" + string(original.UID)}}
	if !b.Get(copied) || copied.Annotations[wellknown.AnnDeleteAt] == "" || statusOf(copied).SnapshotHandle == nil {
		b.T.Fatalf("the content went without a finished copy: %+v", copied)
	}
	expect(b, "the copy's policy", snapshotv1.VolumeSnapshotContentRetain, copied.Spec.DeletionPolicy)
	b.expectInBackend(*copied.Status.SnapshotHandle)
	return copied
}

func (b *bed) expectInBackend(handle string) {
	b.T.Helper()
	if !slices.ContainsFunc(b.Driver.Snapshots(), func(s testdriver.Snapshot) bool { return s.ID == handle }) {
		b.T.Fatalf("snapshot %s was deleted", handle)
	}
}

func (b *bed) expire(copied *content) { b.Annotate(copied, wellknown.AnnDeleteAt, longAgo) }

func TestATrashedSnapshotOutlivesItsClassAndIsDeletedAtItsDeadlineWithASecretThatIsGone(t *testing.T) {
	b := newBed(t, allCalls, "--secret-cache-ttl=1ms")
	secret := b.Secret("key", map[string]string{"token": "hunter22"})
	b.class = b.SnapshotClass("secret", func(c *snapshotv1.VolumeSnapshotClass) {
		const stem = "csi.storage.k8s.io/snapshotter-secret-"
		c.Parameters = map[string]string{stem + "name": secret.Name, stem + "namespace": secret.Namespace}
	})
	snapshot, c := b.taken("monday")
	b.Annotate(b.class, wellknown.ClassDeleteAfter, "7d")
	b.WaitFor(c, "to have its class's period", func() bool { return c.Labels[wellknown.LabelClassDeleteAfter] != "" })
	b.Delete(b.class, secret, snapshot)
	copied := b.waitTrashed(c)
	b.WaitGone(snapshot)
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotTrashed, "kubectl outrigger restore volumesnapshot/monday")
	deadline, err := time.Parse(time.RFC3339, copied.Annotations[wellknown.AnnDeleteAt])
	b.Must(err)
	expect(b, "the period", 7*24*time.Hour, time.Until(deadline).Round(time.Hour))
	b.sidecar.WaitMetric("outrigger_trash_snapshots", 1)
	expect(b, "the lookups", 0, b.Driver.Count(testdriver.ListSnapshots))

	b.Annotate(copied, wellknown.AnnDeleteAt, time.Now().Add(2*time.Second).Format(time.RFC3339))
	b.expectClean(copied)
	expect(b, "the token", "hunter22", testdriver.Requests[*csi.DeleteSnapshotRequest](b.Driver)[0].Secrets["token"])
	b.sidecar.WaitMetric("outrigger_trash_snapshots", 0)
}

func TestTheTrashSurvivesASIGKILLAtEachWrite(t *testing.T) {
	const create, remove = "create volumesnapshotcontents", "delete volumesnapshotcontents"
	t.Run("on the way in", func(t *testing.T) {
		b := newTrashBed(t, "1h", allCalls)
		for i, point := range harness.CrashPoints(patch, create, patchStatus, patch, patch) {
			snapshot, c := b.taken(fmt.Sprint("day-", i))
			b.KillAt(b.sidecar, b.api, point)
			b.Delete(snapshot)
			b.sidecar.WaitExit()
			b.sidecar.Start()
			copied := b.waitTrashed(c)
			b.expire(copied)
			b.expectClean(snapshot, copied)
		}
		parameters := testdriver.Requests[*csi.CreateSnapshotRequest](b.Driver)[0].Parameters
		expect(b, "the number of parameters that reach the driver", 0, len(parameters))
	})
	t.Run("on the way out", func(t *testing.T) {
		b := newTrashBed(t, "1h", allCalls)
		for i, point := range harness.CrashPoints(patch, remove, string(testdriver.DeleteSnapshot)) {
			snapshot, c := b.taken(fmt.Sprint("day-", i))
			b.Delete(snapshot)
			copied := b.waitTrashed(c)
			b.KillAt(b.sidecar, b.api, point)
			b.expire(copied)
			b.sidecar.WaitExit()
			b.sidecar.Start()
			b.expectClean(snapshot, copied)
		}
	})
}

func TestAContentThatCannotBeCopiedIsHeldAndSaysSo(t *testing.T) {
	b := newTrashBed(t, "1h", allCalls)
	forbidden := b.api.Inject(proxy.Fault{Verb: "create", Resource: "volumesnapshotcontents", Status: http.StatusForbidden})
	held := func(name string) *content {
		snapshot, c := b.taken(name)
		b.Delete(snapshot)
		b.WaitEvent(snapshot, wellknown.ReasonSnapshotDeleteError, "is held until then", "Let Outrigger create")
		b.expectInBackend(*c.Status.SnapshotHandle)
		return c
	}
	expires := held("expires")
	b.expire(expires)
	b.expectClean(expires)

	waits := held("waits")
	forbidden.Remove()
	copied := b.waitTrashed(waits)
	b.api.Inject(proxy.Fault{Verb: "delete", Resource: "volumesnapshotcontents", Status: http.StatusForbidden})
	b.expire(copied)
	b.WaitEvent(copied, wellknown.ReasonSnapshotDeleteError, "kubectl delete volumesnapshotcontent "+copied.Name)
	b.Delete(copied)
	b.expectClean(copied)
}

func TestAClassCacheThatLagsDoesNotKeepASnapshotFromTheTrash(t *testing.T) {
	b := newTrashBed(t, "0", allCalls)
	snapshot, c := b.taken("monday")
	b.WaitFor(c, "to note its period", func() bool { return c.Labels[wellknown.LabelClassDeleteAfter] != "" })
	resume := b.api.PauseWatch("volumesnapshotclasses")
	b.Annotate(b.class, wellknown.ClassDeleteAfter, "7d")
	lists := len(b.api.Requests("list", "volumesnapshotclasses"))
	b.Delete(snapshot)
	b.Until("its check", func() bool { return len(b.api.Requests("list", "volumesnapshotclasses")) > lists || !b.Get(c) })
	resume()
	b.waitTrashed(c)
}

func TestAMistypedPeriodKeepsTheSnapshot(t *testing.T) {
	b := newTrashBed(t, "7 days", allCalls, noRetry, noMax)
	first, firstContent := b.taken("monday")
	second, secondContent := b.taken("tuesday")
	b.WaitEvent(first, wellknown.ReasonSnapshotTrashFailed, `"7 days" is not a duration`)
	b.Delete(first, second)
	b.WaitEvent(second, wellknown.ReasonSnapshotDeleteError, "its period is not clear")
	event := b.WaitEvent(first, wellknown.ReasonSnapshotDeleteError, "its period is not clear")
	b.Kubectl(strings.Fields(strings.Split(event.Message, "`")[1])[1:]...)
	b.waitTrashed(firstContent)
	b.Annotate(b.class, wellknown.ClassDeleteAfter, "7d")
	b.waitTrashed(secondContent)
}

func TestOtherContentsCannotCutATrashedSnapshotsTimeShort(t *testing.T) {
	b := newTrashBed(t, "1h", allCalls)
	snapshot, c := b.taken("monday")
	handle := *c.Status.SnapshotHandle
	together, later := b.content("together", handle), b.content("later", handle, retain)
	b.waitReady(together)
	b.waitReady(later)
	b.remove(later)
	b.WaitGone(later)
	b.sidecar.Kill()
	b.remove(together)
	b.Delete(snapshot)
	b.WaitFor(c, "to be deleted", func() bool { return c.DeletionTimestamp != nil })
	b.sidecar.Start()
	b.WaitGone(together)
	copied := b.waitTrashed(c)

	expiry := b.content("expiry", handle)
	b.waitReady(expiry)
	b.remove(expiry)
	b.WaitEvent(expiry, wellknown.ReasonSnapshotKept, copied.Name)
	b.expectInBackend(handle)

	// A backup's copy has the marks, and they are not its own.
	backup := b.content("backup", handle, retain, func(c *content) {
		c.Annotations = map[string]string{wellknown.AnnDeleteAt: longAgo, wellknown.AnnMarkedFor: copied.Annotations[wellknown.AnnMarkedFor]}
	})
	b.waitReady(backup)
	b.expire(copied)
	b.WaitEvent(copied, wellknown.ReasonSnapshotDeleting, backup.Name)
	b.expectInBackend(handle)
	b.remove(backup)
	b.expectClean(backup, copied)
}

func TestAnUnreadySnapshotInTheTrashIsNotPolledAndItsVolumeNamesIt(t *testing.T) {
	b := newTrashBed(t, "1h", allCalls|testdriver.CapDependentSnapshots)
	b.Driver.SetUploading(true)
	snapshot := b.snapshot("monday")
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotCreating, "still making it ready")
	c := harness.ContentOf(snapshot)
	b.WaitExists(c)
	b.Delete(snapshot)
	copied := b.waitTrashed(c)
	// The original may have been looked up on its way out.
	lookups := b.Driver.Count(testdriver.ListSnapshots)
	b.Delete(b.claim)
	b.WaitMessage(b.pv, "monday in the trash")
	expect(b, "the lookups", lookups, b.Driver.Count(testdriver.ListSnapshots))
	b.expire(copied)
	b.expectClean(copied, b.pv)
}

func TestACopyThatIsDeletedFromTheTrashKeepsItsSnapshotAndNamesIt(t *testing.T) {
	b := newTrashBed(t, "1h", allCalls)
	snapshot, c := b.taken("monday")
	b.Delete(snapshot)
	copied := b.waitTrashed(c)
	b.Delete(copied)
	b.WaitEvent(copied, wellknown.ReasonSnapshotGivenUp, *copied.Status.SnapshotHandle)
	b.WaitGone(copied)
	b.expectInBackend(*copied.Status.SnapshotHandle)
}
