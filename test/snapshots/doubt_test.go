package snapshots_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// The stand-in for snapshot-controller erases the annotations when a snapshot is deleted.
func TestASnapshotWhoseReplyWasLostInACrashIsNotLeaked(t *testing.T) {
	b := newBed(t, allCalls)
	b.KillAt(b.sidecar, b.api, harness.CrashPoint{Step: string(testdriver.CreateSnapshot), After: true})
	snapshot := b.snapshot("monday")
	b.sidecar.WaitExit()
	b.Delete(snapshot)
	c := harness.ContentOf(snapshot)
	b.WaitFor(c, "to be deleted", func() bool { return c.DeletionTimestamp != nil })
	b.sidecar.Start()
	b.expectClean(snapshot, c)
}

func TestAContentThatIsDeletedDuringItsCallBeforeItHasAControllersFinalizerIsNotLeaked(t *testing.T) {
	b := newBed(t, allCalls)
	lost := b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, Times: 1, LoseReply: true})
	c := b.content("monday", "")
	b.Until("the snapshot", func() bool { return lost.Hits() > 0 && len(b.Driver.Snapshots()) == 1 })
	b.Update(c, func() { c.Annotations = nil })
	b.remove(c)
	b.sidecar.Restart()
	b.expectClean(c)
}

func TestADeletedSnapshotInDoubtIsReplayedThroughErrorsAndRefusals(t *testing.T) {
	b := newBed(t, allCalls)
	snapshot, doubt := b.inDoubt("monday")
	refusal := b.refuse(testdriver.CreateSnapshot, codes.ResourceExhausted)
	doubt.Remove()
	b.Delete(snapshot)
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotDeleteError, "ResourceExhausted", "may exist, so its request is repeated until")
	refusal.Remove()
	b.expectClean(snapshot)
}

func TestASnapshotThatCannotBeFoundIsGivenUpByName(t *testing.T) {
	for _, policy := range []snapshotv1.DeletionPolicy{"Delete", "Retain"} {
		t.Run(string(policy), func(t *testing.T) {
			b := newBed(t, allCalls, "--journal-give-up-after=3s")
			b.Update(b.class, func() { b.class.DeletionPolicy = policy })
			snapshot, _ := b.inDoubt("monday")
			b.Delete(snapshot)
			b.WaitEvent(snapshot, wellknown.ReasonSnapshotDeleteError, "repeated until")
			b.sidecar.Restart()
			b.WaitEvent(snapshot, wellknown.ReasonSnapshotGivenUp, "snapshot-"+string(snapshot.UID))
			c := harness.ContentOf(snapshot)
			b.Until("the doubt to end", func() bool { return !b.Get(c) || len(c.Labels) == 0 })
			b.WaitGone(snapshot)
		})
	}
}

func TestAVolumeIsDeletedOnlyAfterItsSnapshotInDoubtIsSettled(t *testing.T) {
	b := newBed(t, allCalls)
	snapshot, doubt := b.inDoubt("monday")
	b.Delete(snapshot, b.claim)
	b.WaitMessage(b.pv, "its snapshot "+b.Namespace+"/monday may be unfinished")
	b.sidecar.Restart()
	b.WaitCalls(testdriver.CreateSnapshot, b.Driver.Count(testdriver.CreateSnapshot)+2)
	doubt.Remove()
	b.expectClean(snapshot)
	b.ExpectClean()
}

func TestASnapshotIsDeletedOnlyAfterARestoreInDoubtIsSettled(t *testing.T) {
	b := newBed(t, allCalls)
	snapshot := b.snapshot("monday")
	b.WaitReady(snapshot)
	doubt := b.Driver.Inject(testdriver.Fault{Method: testdriver.Create, ErrAfter: status.Error(codes.Internal, driverWords)})
	restored := b.Claim("copy", b.Class("copies"), harness.RestoreOf(snapshot))
	b.WaitEvent(restored, wellknown.ReasonProvisioningFailed, driverWords)
	b.sidecar.Kill()
	b.Delete(restored, snapshot, b.claim)
	c := harness.ContentOf(snapshot)
	b.WaitFor(c, "to be deleted", func() bool { return c.DeletionTimestamp != nil })
	b.sidecar.Start()
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotDeleting, "a volume restored from it, may be unfinished")
	doubt.Remove()
	b.expectClean(snapshot, c)
	b.ExpectClean()
}

func TestASnapshotThatWasOnlyEverRefusedIsNeverMadeAfterItsDeletion(t *testing.T) {
	for _, policy := range []snapshotv1.DeletionPolicy{"Delete", "Retain"} {
		t.Run(string(policy), func(t *testing.T) {
			b := newBed(t, allCalls)
			b.Update(b.class, func() { b.class.DeletionPolicy = policy })
			refusal := b.refuse(testdriver.CreateSnapshot, codes.ResourceExhausted)
			snapshot := b.snapshot("monday")
			b.WaitCalls(testdriver.CreateSnapshot, 2)
			b.Delete(snapshot)
			b.WaitGone(snapshot)
			b.sidecar.WaitMetric("outrigger_queue_oldest_age_seconds", 0, `name="csi-snapshotter-content"`)
			refusal.Remove()
			b.sidecar.Restart()
			b.WaitReady(b.snapshot("marker"))
			expect(b, "the snapshots", 1, len(b.Driver.Snapshots()))
		})
	}
}

func TestUpstreamsMarkIsADoubtToo(t *testing.T) {
	b := newBed(t, allCalls)
	b.sidecar.Kill()
	c := b.content("monday", "", func(c *content) {
		c.Finalizers, c.Annotations = []string{wellknown.FinalizerSnapshotContent}, map[string]string{wellknown.AnnSnapshotBeingCreated: "yes"}
	})
	b.Driver.AddSnapshot(
		testdriver.Snapshot{Name: "snapshot-" + string(c.Spec.VolumeSnapshotRef.UID), SourceVolume: *c.Spec.Source.VolumeHandle},
	)
	b.remove(c)
	b.sidecar.Start()
	b.expectClean(c)
}

func TestASnapshotSurvivesASIGKILLAtEachStep(t *testing.T) {
	for name, deleteAtOnce := range map[string]bool{"and is ready": false, "and is deleted meanwhile": true} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, allCalls)
			for i, point := range harness.CrashPoints(patch, string(testdriver.CreateSnapshot), patchStatus, patch) {
				t.Logf("%+v", point)
				b.KillAt(b.sidecar, b.api, point)
				c := b.content(fmt.Sprint("taken-", i), "")
				b.sidecar.WaitExit()
				if !deleteAtOnce {
					b.sidecar.Start()
					b.WaitFor(c, "to be ready and unmarked", func() bool { return c.Status != nil && len(c.Labels)+len(c.Annotations) == 0 })
					expect(b, "the snapshots", 1, len(b.Driver.Snapshots()))
				}
				b.remove(c)
				if deleteAtOnce {
					b.sidecar.Start()
				}
				b.expectClean(c)
			}
		})
	}
}

func TestADeletionSurvivesASIGKILLAtEachStep(t *testing.T) {
	b := newBed(t, allCalls)
	for i, point := range harness.CrashPoints(string(testdriver.DeleteSnapshot), patch) {
		c := b.content(fmt.Sprint("deleted-", i), b.Driver.AddSnapshot(testdriver.Snapshot{}))
		b.waitReady(c)
		b.KillAt(b.sidecar, b.api, point)
		b.remove(c)
		b.sidecar.WaitExit()
		b.sidecar.Start()
		b.expectClean(c)
	}
}

func TestManySnapshotsOfAFlakyDriverWithKillsLeaveNothing(t *testing.T) {
	b := newBed(t, allCalls, "--snapshotter-timeout=2s")
	b.Timeout *= 2
	sometimes := func(testdriver.Call) bool { return rand.IntN(10) == 0 }
	flaky := status.Error(codes.Internal, driverWords)
	for _, method := range []testdriver.Method{testdriver.CreateSnapshot, testdriver.DeleteSnapshot} {
		for _, fault := range []testdriver.Fault{{Err: flaky}, {ErrAfter: flaky}, {LoseReply: true}} {
			fault.Method, fault.Match = method, sometimes
			b.Driver.Inject(fault)
		}
	}
	var all []harness.Object
	for kill := range 10 {
		calls := b.Driver.Count(testdriver.CreateSnapshot)
		for i := range 12 {
			all = append(all, b.snapshot(fmt.Sprintf("snapshot-%d-%d", kill, i)))
		}
		b.WaitCalls(testdriver.CreateSnapshot, calls+6)
		b.sidecar.Kill()
		b.Delete(all[12*kill:]...)
		b.sidecar.Start()
	}
	b.expectClean(all...)
}
