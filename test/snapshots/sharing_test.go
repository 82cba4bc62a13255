package snapshots_test

import (
	"net/http"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// forbidOwners does what upstream's rules for the snapshotter do.
func (b *bed) forbidOwners() {
	b.api.Inject(proxy.Fault{Verb: "get", Resource: "volumesnapshots", Status: http.StatusForbidden})
}

func TestACopyIsHeldThoughItsVolumeSnapshotCannotBeRead(t *testing.T) {
	b := newBed(t, allCalls)
	b.forbidOwners()
	c, _ := b.imported("restored", b.Driver.AddSnapshot(testdriver.Snapshot{}), copied)
	b.Delete(c)
	b.WaitEvent(c, wellknown.ReasonSnapshotDeleting, "is held until VolumeSnapshot")
	b.expectKept(1)
}

func TestARetainedImportHoldsAnExpiryOnlyUntilItsUnreadableVolumeSnapshotIsDeleted(t *testing.T) {
	b := newBed(t, allCalls, noRetry, noMax)
	b.forbidOwners()
	expired, restored := b.twins(retain)
	b.remove(expired)
	b.WaitEvent(expired, wellknown.ReasonSnapshotDeleting, restored.Name, "Retain")
	b.expectKept(1)
	b.Annotate(restored, wellknown.AnnSnapshotBeingDeleted, "yes")
	b.expectClean(expired)
}

func TestAContentThatAppearsDuringTheLastChecksCounts(t *testing.T) {
	b := newBed(t, allCalls)
	handle := b.Driver.AddSnapshot(testdriver.Snapshot{})
	c := b.content("first", handle)
	b.waitReady(c)
	slow := b.api.Inject(proxy.Fault{Verb: "get", Resource: "volumesnapshotcontents", Times: 1, Hang: true})
	b.remove(c)
	b.WaitHit(slow)
	keeper := b.content("second", handle, retain)
	// The keeper's own lookup waits for those checks, so a later content shows that the sidecar has seen it.
	b.waitReady(b.content("marker", b.Driver.AddSnapshot(testdriver.Snapshot{})))
	slow.Remove()
	b.WaitEvent(c, wellknown.ReasonSnapshotDeleting, keeper.Name)
	b.waitReady(keeper)
	b.expectKept(2)
}

func TestAnImportIsDeletedWhileGroupsCannotBeListed(t *testing.T) {
	b := newBed(t, allCalls)
	b.api.Inject(proxy.Fault{Resource: "volumegroupsnapshotcontents", Status: http.StatusInternalServerError})
	b.sidecar.Restart()
	c := b.content("imported", b.Driver.AddSnapshot(testdriver.Snapshot{}))
	b.waitReady(c)
	b.remove(c)
	b.expectClean(c)
}

func TestAnImportWithoutAClassIsLookedUpWithItsOwnSecretIfThatExists(t *testing.T) {
	b := newBed(t, allCalls)
	b.Secret("key", map[string]string{"token": "hunter22"})
	for _, name := range []string{"key", "missing"} {
		b.waitReady(b.content(name, b.Driver.AddSnapshot(testdriver.Snapshot{}), func(c *content) {
			c.Annotations = map[string]string{wellknown.AnnSnapshotSecretName: name, wellknown.AnnSnapshotSecretNamespace: b.Namespace}
		}))
	}
	expect(b, "the token", "hunter22", testdriver.Requests[*csi.ListSnapshotsRequest](b.Driver)[0].Secrets["token"])
}

func TestAMemberOfAGroupThatWouldNotDeleteItGetsAWarning(t *testing.T) {
	b := newBed(t, allCalls)
	g, handle := b.readyGroup()
	b.Update(g, func() { g.Spec.DeletionPolicy = "Retain" })
	c := b.content("expired", handle)
	b.waitReady(c)
	b.remove(c)
	b.WaitEvent(c, wellknown.ReasonSnapshotGivenUp, handle, g.Name)
	b.WaitGone(c)
	b.expectKept(2)
}

func TestARetainedSnapshotThatExpiresWhileItUploadsIsNotTakenAgain(t *testing.T) {
	b := newBed(t, testdriver.CapSnapshot)
	b.Update(b.class, func() { b.class.DeletionPolicy = "Retain" })
	b.Driver.SetUploading(true)
	snapshot := b.snapshot("monday")
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotCreating, "still making it ready")
	b.Delete(snapshot)
	b.WaitGone(snapshot)
	left := harness.ContentOf(snapshot)
	b.WaitExists(left)
	expired := b.content("expired", *left.Status.SnapshotHandle)
	b.waitReady(expired)
	b.remove(expired)
	b.expectClean(expired)

	// A new leader would poll at once.
	b.sidecar.Restart()
	b.Driver.SetUploading(false)
	b.WaitReady(b.snapshot("marker"))
	expect(b, "the snapshots", 1, len(b.Driver.Snapshots()))
}
