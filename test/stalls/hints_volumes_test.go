package stalls_test

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const (
	retainVolume  = `{"spec": {"persistentVolumeReclaimPolicy": "Retain"}}`
	retainContent = `{"spec": {"deletionPolicy": "Retain"}}`
)

func hintsOfAttachments() []hint {
	return []hint{
		{site: "attach.publisher.publishRequest", says: "Correct the PV's access modes",
			play: func(b *bed) (harness.Object, func()) {
				pv := b.PV("static", func(pv *volume) {
					pv.Spec.StorageClassName, pv.Spec.AccessModes = b.Name("none"), append(pv.Spec.AccessModes, corev1.ReadOnlyMany)
				})
				va := b.Attachment(pv, b.Node("node", ""))
				return va, then(b.patches(pv, `{"spec": {"accessModes": ["ReadWriteOnce"]}}`), b.isAttached(va))
			}},
		{site: "attach.publisher.publishRequest", says: "To keep its data and its claim",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				b.Delete(pv)
				b.WaitEvent(c, wellknown.ReasonPVDeleted)
				va := b.Attachment(pv, b.Node("node", ""))
				return va, then(b.pastes(va), b.isAttached(va), b.isBound(c))
			}},
		{site: "reclaim.Reclaimer.warnClaim", says: "with no pod stopped",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				b.attach(pv)
				b.Delete(pv)
				return c, then(b.pastes(c), func() { expect(b, "the PV's deletion", nil, b.WaitBound(c).DeletionTimestamp) })
			}},
		{site: "attach.detacher.unpublishOnce", says: "remove the finalizer from VolumeAttachment",
			play: func(b *bed) (harness.Object, func()) {
				_, pv := b.bound("data")
				va := b.attach(pv)
				// The backend has let go of the volume with the machine, and the driver cannot tell.
				b.Driver.Inject(testdriver.Fault{Method: testdriver.Unpublish, ErrAfter: status.Error(codes.NotFound, driverWords)})
				b.DeleteNode(b.NewNode("node", ""))
				b.Delete(va)
				return va, then(b.patches(va, `{"metadata": {"finalizers": null}}`), b.isGone(va), func() {
					b.WaitAttached(b.Attachment(pv, b.Node("other", "")))
				})
			}},
	}
}

// released returns a PV whose claim is gone.
func (b *bed) released(policy corev1.PersistentVolumeReclaimPolicy, edits ...func(*volume)) *volume {
	return b.PV("static", append([]func(*volume){func(pv *volume) {
		pv.Spec.PersistentVolumeReclaimPolicy, pv.Spec.StorageClassName = policy, b.Name("none")
		pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: b.Namespace, Name: "data", UID: "gone"}
	}}, edits...)...)
}

func (b *bed) provisioned(pv *volume) {
	pv.Annotations = map[string]string{wellknown.AnnProvisionedBy: b.DriverName}
}

func (b *bed) retains(pv *volume) func() { return then(b.patches(pv, retainVolume), b.isCalm(pv)) }

func (b *bed) waitInTrash(pv *volume) {
	b.WaitFor(pv, "to be in the trash", func() bool { return pv.Annotations[wellknown.AnnDeleteAt] != "" })
}

func hintsOfDeletions() []hint {
	trashed := func(b *bed) (*claim, *volume) {
		c, pv := b.bound("data", harness.Param(wellknown.ClassDeleteAfter, "7d"))
		b.Delete(c)
		b.waitInTrash(pv)
		return c, pv
	}
	return []hint{
		{site: "reclaim.deleter.targetOf", says: "Set the PV's reclaim policy to Retain", other: testdriver.CapNoCreate,
			play: func(b *bed) (harness.Object, func()) {
				pv := b.released(corev1.PersistentVolumeReclaimDelete, b.provisioned)
				return pv, b.retains(pv)
			}},
		{site: "reclaim.deleter.targetOf", says: "Otherwise its own driver destroys the data",
			play: func(b *bed) (harness.Object, func()) {
				pv := b.released(corev1.PersistentVolumeReclaimDelete, b.provisioned, func(pv *volume) { pv.Spec.CSI.Driver = otherDriver })
				return pv, b.retains(pv)
			}},
		{site: "reclaim.unreadableDelay", says: "Correct it to a period such as 7d",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := b.bound("data")
				b.Annotate(pv, wellknown.AnnDeleteAfter, "a week")
				b.Delete(c)
				return pv, then(func() { b.Annotate(pv, wellknown.AnnDeleteAfter, "7d") }, func() { b.waitInTrash(pv) })
			}},
		{site: "reclaim.keeper.waitInTrash", says: "Remove it to keep the volume for good",
			play: func(b *bed) (harness.Object, func()) {
				_, pv := trashed(b)
				b.Annotate(pv, wellknown.AnnDeleteAt, "soon")
				return pv, then(func() { b.Update(pv, func() { delete(pv.Annotations, wellknown.AnnDeleteAt) }) }, b.isCalm(pv))
			}},
		{site: "reclaim.keeper.waitInTrash", says: "To restore it",
			play: func(b *bed) (harness.Object, func()) {
				c, pv := trashed(b)
				return pv, then(b.pastes(pv), b.isBound(b.NewClaim(c.Name, nil)))
			}},
	}
}

// isWiped waits for the recycler's pod, which no kubelet runs.
func (b *bed) isWiped() {
	b.Until("a wiping pod", func() bool {
		return slices.ContainsFunc(b.api.Requests("create", "pods"), func(r proxy.Request) bool { return r.Status == http.StatusCreated })
	})
}

func hintsOfRecycling() []hint {
	const recycle = corev1.PersistentVolumeReclaimRecycle
	flags := []string{"--controllers=recycler"}
	return []hint{
		{site: "recycle.refusal", says: "The policy Delete would let its provisioner destroy the data", flags: flags,
			play: func(b *bed) (harness.Object, func()) {
				pv := b.released(recycle, func(pv *volume) { pv.Spec.CSI.ReadOnly = true })
				return pv, b.retains(pv)
			}},
		{site: "recycle.refusal", says: "The data is wiped if you remove the other PV", flags: flags,
			play: func(b *bed) (harness.Object, func()) {
				twin := b.PV("twin", func(pv *volume) { pv.Spec.StorageClassName = b.Name("other") })
				pv := b.released(recycle, func(pv *volume) { pv.Spec.CSI.VolumeHandle = twin.Spec.CSI.VolumeHandle })
				return pv, b.retains(pv)
			}},
		{site: "recycle.recycler.take", says: "remove the PV's claimRef", flags: flags,
			play: func(b *bed) (harness.Object, func()) {
				pv := b.released(recycle, func(pv *volume) {
					sum := sha256.Sum256([]byte(pv.Name))
					pv.Spec.ClaimRef.Namespace = b.Name("own")
					pv.Spec.ClaimRef.Name = fmt.Sprintf("recycle-%.42s-%x", pv.Name, sum[:6])
				})
				return pv, then(b.patches(pv, `{"spec": {"claimRef": null}}`), func() { b.WaitPhase(pv, corev1.VolumeAvailable) })
			}},
		{site: "recycle.recycler.wipe", says: "the permissions, quota and pod security level", flags: flags,
			play: func(b *bed) (harness.Object, func()) {
				b.api.Inject(proxy.Fault{Verb: "create", Resource: "pods", Status: http.StatusForbidden})
				return b.released(recycle), then(b.api.Heal, b.isWiped)
			}},
	}
}

func hintsOfSnapshots() []hint {
	const snapshots = testdriver.CapSnapshot | testdriver.CapListSnapshots | testdriver.CapGroupSnapshot
	return []hint{
		{site: "snapshot.creator.create", says: "which holds no data", other: snapshots,
			play: func(b *bed) (harness.Object, func()) {
				snapshot, _ := b.snapshot()
				return snapshot, then(b.deletes(snapshot), b.isGone(snapshot, harness.ContentOf(snapshot)))
			}},
		{site: "snapshot.creator.storeProgress", says: "Take a new VolumeSnapshot",
			play: func(b *bed) (harness.Object, func()) {
				b.Driver.SetUploading(true)
				snapshot, class := b.snapshot()
				c := harness.ContentOf(snapshot)
				b.WaitFor(c, "to have its handle", func() bool { return statusOf(c).SnapshotHandle != nil })
				isFirst := func(call testdriver.Call) bool {
					return strings.Contains(fmt.Sprint(call.Request), string(snapshot.UID))
				}
				b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, Match: isFirst, Rewrite: func(reply proto.Message) {
					reply.(*csi.CreateSnapshotResponse).Snapshot.SnapshotId = "another"
				}})
				return snapshot, func() {
					b.Driver.SetUploading(false)
					b.WaitReady(b.Snapshot("tuesday", &claim{ObjectMeta: metav1.ObjectMeta{Name: "data", Namespace: b.Namespace}}, class))
				}
			}, other: testdriver.CapListSnapshots},
		{site: "snapshot.deleter.delete", says: "destroyed only if you then delete it in the backend", other: snapshots,
			play: func(b *bed) (harness.Object, func()) {
				c := b.imported("monday", "monday")
				b.UpdateStatus(c, func() {
					c.Status = &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: c.Spec.Source.SnapshotHandle, ReadyToUse: new(true)}
				})
				b.remove(c)
				return c, then(b.patches(c, retainContent), b.isGone(c))
			}},
		{site: "snapshot.deleter.delete", says: "To keep the snapshot and let the content go",
			play: func(b *bed) (harness.Object, func()) {
				b.key("key", wrong)
				c := b.imported("monday", b.Driver.AddSnapshot(testdriver.Snapshot{}))
				b.waitReady(c)
				b.Annotate(c, wellknown.AnnSnapshotSecretNamespace, b.Namespace)
				b.Annotate(c, wellknown.AnnSnapshotSecretName, "key")
				b.remove(c)
				return c, then(b.patches(c, retainContent), b.isGone(c))
			}},
		{site: "snapshot.deleter.verifyImport", says: "To keep the snapshot and let this content go",
			play: func(b *bed) (harness.Object, func()) {
				b.refuse(testdriver.ListSnapshots, codes.Unavailable)
				c := b.imported("monday", b.Driver.AddSnapshot(testdriver.Snapshot{}), func(c *content) { c.Spec.VolumeSnapshotRef.UID = "" })
				b.waitWarning(c)
				b.remove(c)
				return c, then(b.patches(c, retainContent), b.isGone(c))
			}},
		{site: "snapshot.unclearDeadline", says: "Give it a new deadline",
			play: func(b *bed) (harness.Object, func()) {
				snapshot, _ := b.snapshot(parameters(map[string]string{wellknown.ClassDeleteAfter: "7d"}))
				b.WaitReady(snapshot)
				c := harness.ContentOf(snapshot)
				b.Get(c)
				copied := &content{ObjectMeta: metav1.ObjectMeta{Name: "trash-" + string(c.UID)}}
				b.Delete(snapshot)
				b.WaitGone(c)
				b.Annotate(copied, wellknown.AnnDeleteAt, "soon")
				return copied, then(b.pastes(copied), func() {
					b.WaitFor(copied, "to have a deadline", func() bool { return copied.Annotations[wellknown.AnnDeleteAt] != "soon" })
				})
			}},
		{site: "snapshot.heldForOwner", says: "first set the content's deletionPolicy to Retain",
			play: func(b *bed) (harness.Object, func()) {
				snapshot, _ := b.snapshot()
				b.WaitReady(snapshot)
				c := harness.ContentOf(snapshot)
				b.Delete(c)
				return snapshot, then(b.patches(c, retainContent), b.deletes(snapshot), b.isGone(snapshot, c))
			}},
	}
}
