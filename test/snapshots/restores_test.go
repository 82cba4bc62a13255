package snapshots_test

import (
	"net/http"
	"slices"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func (b *bed) readySnapshot() *snapshotv1.VolumeSnapshot {
	snapshot := b.snapshot("monday")
	b.WaitReady(snapshot)
	return snapshot
}

// restoreInDoubt starts a restore whose calls do the work and fail, until the fault is removed.
func (b *bed) restoreInDoubt(snapshot *snapshotv1.VolumeSnapshot) (*corev1.PersistentVolumeClaim, *testdriver.Injected) {
	doubt := b.Driver.Inject(testdriver.Fault{Method: testdriver.Create, ErrAfter: status.Error(codes.Internal, driverWords)})
	restored := b.Claim("copy", b.Class("copies"), harness.RestoreOf(snapshot))
	b.WaitEvent(restored, wellknown.ReasonProvisioningFailed, driverWords)
	return restored, doubt
}

// expectHeld wants the deletion of a snapshot to wait for a restore.
func (b *bed) expectHeld(snapshot *snapshotv1.VolumeSnapshot) {
	b.T.Helper()
	c := harness.ContentOf(snapshot)
	waits := func(e corev1.Event) bool { return e.Reason == wellknown.ReasonSnapshotDeleting }
	b.Until("the deletion or its wait", func() bool { return !b.Get(c) || slices.ContainsFunc(b.Events(c), waits) })
	b.expectKept(1)
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotDeleting, "a volume restored from", "may be unfinished")
}

func TestAnOldRestoreInDoubtHoldsItsSnapshotWhenTheSnapshotterLeadsFirst(t *testing.T) {
	const giveUpAfter = 3 * time.Second
	b := newBed(t, allCalls, harness.FastElection("--journal-give-up-after="+giveUpAfter.String())...)
	snapshot := b.readySnapshot()
	restored, doubt := b.restoreInDoubt(snapshot)
	inDoubtSince := time.Now()
	b.Until("the record to be old", func() bool { return time.Since(inDoubtSince) > giveUpAfter })
	b.sidecar.Terminate()
	lease := &coordinationv1.Lease{ObjectMeta: b.Meta(wellknown.LeaseName(wellknown.RoleProvisioner, b.DriverName))}
	hold := func(holder string) {
		b.Update(lease, func() {
			lease.Spec.HolderIdentity, lease.Spec.RenewTime, lease.Spec.LeaseDurationSeconds = &holder, new(metav1.NowMicro()), new(int32(3600))
		})
	}
	hold("the-last-leader")
	b.Delete(restored, snapshot)
	b.sidecar.Start()
	b.expectHeld(snapshot)

	doubt.Remove()
	hold("")
	b.expectClean(snapshot)
}

// split gives the snapshotter a process of its own, as when each of upstream's images is swapped.
func (b *bed) split() {
	b.sidecar.Kill()
	account := b.Account(harness.OutriggerRBAC("snapshotter"))
	for _, role := range []string{wellknown.RoleProvisioner, wellknown.RoleSnapshotter} {
		b.NewSidecar(harness.SidecarOptions{Args: harness.FastRetry("--controllers="+role, "--late-call-wait=200ms"), Account: account}).Start()
	}
}

func TestARestoreInDoubtHoldsItsSnapshotAcrossProcesses(t *testing.T) {
	b := newBed(t, allCalls)
	b.split()
	snapshot := b.readySnapshot()
	restored, doubt := b.restoreInDoubt(snapshot)
	b.Delete(restored, snapshot, b.claim)
	b.expectHeld(snapshot)
	doubt.Remove()
	b.expectClean(snapshot)
	b.ExpectClean()
}

func TestASnapshotInDoubtHoldsItsVolumeAcrossProcesses(t *testing.T) {
	b := newBed(t, allCalls)
	b.split()
	snapshot, doubt := b.inDoubt("monday")
	b.Delete(snapshot, b.claim)
	b.WaitMessage(b.pv, "its snapshot "+b.Namespace+"/monday may be unfinished")
	doubt.Remove()
	b.expectClean(snapshot)
	b.ExpectClean()
}

func (b *bed) waitProtected(snapshot *snapshotv1.VolumeSnapshot) {
	b.WaitFor(snapshot, "to be protected", func() bool { return slices.Contains(snapshot.Finalizers, wellknown.FinalizerSnapshotSource) })
}

// The next sweep is five minutes away.
func TestASweepThatFailsIsRepeated(t *testing.T) {
	b := newBed(t, allCalls)
	snapshot := b.readySnapshot()
	b.KillAt(b.sidecar, b.api, harness.CrashPoint{Step: "update volumesnapshots", After: true})
	restored := b.Claim("copy", b.Class("copies"), harness.RestoreOf(snapshot))
	b.sidecar.WaitExit()
	b.waitProtected(snapshot)
	b.Delete(restored, snapshot)
	b.WaitGone(restored)
	failure := b.api.Inject(proxy.Fault{Verb: "list", Resource: "volumesnapshots", Times: 1, Status: http.StatusInternalServerError})
	b.sidecar.Start()
	b.WaitHit(failure)
	b.expectClean(snapshot)
}

// It runs alone, since any driver's sidecar that starts releases a VolumeSnapshot whose content is gone.
func TestARecordThatComesBackDoesNotHoldAVolumeSnapshotWhoseContentIsGone(t *testing.T) {
	b := bedIn(cluster.Cluster(t).Scenario(t, harness.Setup{Capabilities: allCalls}))
	snapshot := b.readySnapshot()
	restored, doubt := b.restoreInDoubt(snapshot)
	journal := &corev1.ConfigMap{ObjectMeta: b.Meta(wellknown.JournalName(b.DriverName, ""))}
	b.WaitExists(journal)
	backup := journal.DeepCopy()

	// The record is settled and the snapshot deleted, and the sidecar dies before it has removed its finalizer.
	stuck := b.api.Inject(proxy.Fault{Verb: "update", Resource: "volumesnapshots", Status: http.StatusInternalServerError})
	b.Delete(restored, snapshot)
	b.WaitGone(restored)
	doubt.Remove()
	b.WaitGone(harness.ContentOf(snapshot))
	b.Until("only the source to be left", func() bool { return len(b.PVs()) == 1 })
	b.sidecar.Kill()
	b.waitProtected(snapshot)

	b.Update(journal, func() { journal.Data, journal.BinaryData = backup.Data, backup.BinaryData })
	stuck.Remove() // not sooner: the proxy may still have had a request of the killed process to read
	b.sidecar.Start()
	b.expectClean(snapshot)
}

func TestASnapshotIsDeletedOnlyOnceTheEndOfItsRestoreIsDurable(t *testing.T) {
	b := newBed(t, allCalls, harness.FastElection()...)
	snapshot := b.readySnapshot()
	restored, doubt := b.restoreInDoubt(snapshot)
	b.Delete(restored, snapshot)
	b.expectHeld(snapshot)
	unwritable := b.api.Inject(proxy.Fault{Verb: "update", Resource: "configmaps", Status: http.StatusInternalServerError})
	doubt.Remove()
	c := harness.ContentOf(snapshot)
	fails := func(e corev1.Event) bool { return e.Reason == wellknown.ReasonSnapshotDeleteError }
	b.Until("the deletion or its failure", func() bool { return !b.Get(c) || slices.ContainsFunc(b.Events(c), fails) })
	b.expectKept(1)
	unwritable.Remove()
	b.expectClean(snapshot)
}

func TestAFinalizerWhoseWriteSeemedToFailIsRemovedWhenItsClaimHasLeft(t *testing.T) {
	b := newBed(t, allCalls, "--provisioner-retry-interval-start=1h", "--provisioner-retry-interval-max=1h")
	snapshot := b.readySnapshot()
	slow := b.api.Inject(proxy.Fault{Verb: "get", Resource: "volumesnapshotcontents", Times: 1, Hang: true})
	b.api.Inject(proxy.Fault{Verb: "update", Resource: "volumesnapshots", Times: 1, StatusAfter: http.StatusGatewayTimeout})
	restored := b.Claim("copy", b.Class("copies"), harness.RestoreOf(snapshot))
	b.WaitHit(slow)
	b.Delete(restored)
	b.WaitGone(restored)
	b.WaitBound(b.Claim("marker", b.Class("marker")))
	slow.Remove()
	b.Until("the finalizer to come and go", func() bool { return len(b.api.Requests("update", "volumesnapshots")) == 2 })
	b.Delete(snapshot)
	b.expectClean(snapshot)
}
