package stalls_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestASnapshotThatTakesLongerThanItsCallGetsNoError(t *testing.T) {
	b := newBed(t, everyCall, harness.FastRetry("--snapshotter-timeout=1s")...)
	b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, Times: 1, Hang: true})
	working := b.refuse(testdriver.CreateSnapshot, codes.Aborted)
	snapshot, _ := b.snapshot()
	warning := b.WaitEvent(snapshot, wellknown.ReasonSnapshotCreationFailed, "Aborted")
	if !strings.HasPrefix(warning.Message, "The driver may still be working") {
		t.Errorf("the Warning is %q", warning.Message)
	}
	b.waitHits(working, working.Hits()+2)
	expect(b, "the writes to the status", 0, len(b.api.Requests("patch", "volumesnapshotcontents/status")))
	working.Remove()
	b.WaitReady(snapshot)
}

// deleteNamespace waits for the namespace and for its PVs.
func (b *bed) deleteNamespace() {
	b.T.Helper()
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: b.Namespace}}
	b.Delete(namespace)
	b.WaitGone(namespace)
	b.Until("the PVs to go", func() bool { return len(b.PVs()) == 0 })
}

func TestASnapshotThatOnlyFailsDoesNotHoldItsNamespace(t *testing.T) {
	t.Run("it is given up by name", func(t *testing.T) {
		b := newBed(t, testdriver.CapSnapshot)
		b.Timeout = 2 * time.Minute
		b.refuse(testdriver.CreateSnapshot, codes.PermissionDenied)
		snapshot, _ := b.snapshot()
		c := harness.ContentOf(snapshot)
		b.WaitFor(c, "to have its error", func() bool { return statusOf(c).Error != nil })
		// The next leader must know that every call was answered.
		b.sidecar.Restart()
		b.WaitCalls(testdriver.CreateSnapshot, b.Driver.Count(testdriver.CreateSnapshot)+1)
		b.deleteNamespace()
		b.WaitEvent(c, wellknown.ReasonSnapshotGivenUp, "snapshot-"+string(snapshot.UID))
	})
	t.Run("the driver lists none", func(t *testing.T) {
		b := newBed(t, everyCall, noRetry("--journal-give-up-after=3s")...)
		source, _ := b.bound("data")
		b.Driver.SetHabits(testdriver.NeedsSecret)
		snapshot := b.Snapshot("monday", source, b.SnapshotClass("daily"))
		b.WaitEvent(snapshot, wellknown.ReasonSnapshotCreationFailed, "Internal", "The call had no Secret")
		b.Delete(snapshot)
		b.WaitEvent(snapshot, wellknown.ReasonSnapshotDeleting, "there is nothing to delete")
		b.Driver.SetHabits(0)
		b.deleteNamespace()
	})
}

func TestASnapshotThatMayBeListedOrStillBeMadeIsNotTakenForAbsent(t *testing.T) {
	t.Run("a failed call has made it", func(t *testing.T) {
		b := newBed(t, everyCall, harness.FastRetry("--journal-give-up-after=3s")...)
		b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, ErrAfter: status.Error(codes.Internal, driverWords)})
		snapshot, _ := b.snapshot()
		b.waitWarning(snapshot)
		b.Delete(snapshot)
		b.WaitEvent(snapshot, wellknown.ReasonSnapshotGivenUp, b.Driver.Snapshots()[0].ID)
	})
	t.Run("a call was cut off with its process", func(t *testing.T) {
		b := newBed(t, everyCall, harness.FastRetry("--journal-give-up-after=1ms", "--late-call-wait=10m", "--snapshotter-timeout=10m")...)
		failing := b.refuse(testdriver.CreateSnapshot, codes.Internal)
		snapshot, _ := b.snapshot()
		c := harness.ContentOf(snapshot)
		b.WaitFor(c, "to have its error", func() bool { return statusOf(c).Error != nil })
		running := b.hangOnce(testdriver.CreateSnapshot)
		failing.Remove()
		b.WaitHit(running)
		b.sidecar.Kill()
		failing = b.refuse(testdriver.CreateSnapshot, codes.Internal)
		b.Delete(snapshot)
		b.WaitFor(c, "to be deleted", func() bool { return c.DeletionTimestamp != nil })
		b.sidecar.Start()
		b.waitHits(failing, 3)
		expect(b, "the lists", 0, b.Driver.Count(testdriver.ListSnapshots))
	})
	t.Run("a call got no answer before a restart", func(t *testing.T) {
		b := newBed(t, everyCall, harness.FastRetry("--snapshotter-timeout=1s")...)
		b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, Times: 1, Hang: true})
		failing := b.refuse(testdriver.CreateSnapshot, codes.Internal)
		snapshot, _ := b.snapshot()
		c := harness.ContentOf(snapshot)
		b.WaitFor(c, "to have its error", func() bool { return statusOf(c).Error != nil })
		b.sidecar.Restart()
		b.Delete(snapshot)
		held := b.WaitEvent(snapshot, wellknown.ReasonSnapshotDeleteError, "may exist")
		b.waitHits(failing, failing.Hits()+2)
		expect(b, "the lists", 0, b.Driver.Count(testdriver.ListSnapshots))

		b.dismiss(held.Message)
		b.WaitEvent(snapshot, wellknown.ReasonSnapshotGivenUp, "snapshot-"+string(snapshot.UID), "dismissed")
		b.WaitGone(snapshot, c)
	})
}

func TestASnapshotThatIsStillWantedIsNotDismissed(t *testing.T) {
	b := newBed(t, everyCall, noRetry()...)
	b.refuse(testdriver.CreateSnapshot, codes.Internal)
	snapshot, _ := b.snapshot()
	b.waitWarning(snapshot)
	if output, code := b.plugin("dismiss", harness.ContentOf(snapshot).Name, "-y"); code != 1 || !strings.Contains(output, "still wanted") {
		t.Errorf("it ended with %d: %s", code, output)
	}
}

func TestACorrectedClassSettlesADeletedSnapshotAtOnce(t *testing.T) {
	b := newBed(t, testdriver.CapSnapshot, noRetry()...)
	hasNoSecret := func(c testdriver.Call) bool { return !strings.Contains(fmt.Sprint(c.Request), right) }
	b.Driver.Inject(testdriver.Fault{
		Method: testdriver.CreateSnapshot, Match: hasNoSecret, ErrAfter: status.Error(codes.Internal, driverWords),
	})
	snapshot, class := b.snapshot()
	b.waitWarning(snapshot)
	b.Delete(snapshot)
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotDeleteError, "may exist")
	b.Update(class, func() { class.Parameters = b.secretKeys("snapshotter", b.key("key", right).Name) })
	b.WaitGone(snapshot)
	expect(b, "the snapshots", 0, len(b.Driver.Snapshots()))
	// The call without a Secret could have gone to another account.
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotGivenUp, "with its new Secret")
}

func TestASecretThatWasPutOnAContentByHandStays(t *testing.T) {
	b := newBed(t, everyCall, harness.FastRetry()...)
	b.key("of-class", wrong)
	failing := b.refuse(testdriver.CreateSnapshot, codes.Internal)
	snapshot, _ := b.snapshot(parameters(b.secretKeys("snapshotter", "of-class")))
	b.waitWarning(snapshot)
	b.Annotate(harness.ContentOf(snapshot), wellknown.AnnSnapshotSecretName, b.key("by-hand", right).Name)
	b.waitHits(failing, 3)
	failing.Remove()
	b.WaitReady(snapshot)
}

func TestAGroupBecomesReadyThoughItsSourceIsDeletedWhileItUploads(t *testing.T) {
	b := newBed(t, everyCall, harness.FastRetry()...)
	b.Driver.SetUploading(true)
	g, _ := b.group(nil)
	b.WaitEvent(g, "Group"+wellknown.ReasonSnapshotCreating, "still making it ready")
	b.Driver.Drop(g.Spec.Source.VolumeHandles[0])
	b.Driver.SetUploading(false)
	b.waitGroup(g)
}

func TestASnapshotBecomesReadyThoughItsSourceIsDeletedWhileItUploads(t *testing.T) {
	b := newBed(t, everyCall, harness.FastRetry()...)
	b.Driver.SetUploading(true)
	snapshot, _ := b.snapshot()
	b.WaitEvent(snapshot, wellknown.ReasonSnapshotCreating, "still making it ready")
	b.Driver.Drop(b.Driver.Volumes()[0].ID)
	b.Driver.SetUploading(false)
	b.WaitReady(snapshot)
}

func TestAMemberWithoutASizeOrATimeGetsNeither(t *testing.T) {
	b := newBed(t, everyCall)
	b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateGroup, Rewrite: func(reply proto.Message) {
		made := reply.(*csi.CreateVolumeGroupSnapshotResponse).GroupSnapshot
		made.CreationTime, made.Snapshots[0].CreationTime, made.Snapshots[0].SizeBytes = nil, nil, 0
	}})
	g, _ := b.group(nil)
	b.waitGroup(g)
	member := g.Status.VolumeSnapshotInfoList[0]
	expect(b, "its time", nil, member.CreationTime)
	expect(b, "its size", nil, member.RestoreSize)
	expect(b, "that the group's time is before its content's", false, g.Status.CreationTime.Before(&g.CreationTimestamp))
}

// snapshot-controller leaves a VolumeSnapshot unready while its content's status names a group that it cannot find.
func TestAnImportFromAGroupThatIsElsewhereShowsNoGroupAndStaysAMember(t *testing.T) {
	b := newBed(t, everyCall, noRetry()...)
	handle := b.Driver.AddSnapshot(testdriver.Snapshot{Group: "group-elsewhere"})
	c := b.imported("member", handle)
	b.waitReady(c)
	b.WaitFor(c, "to show no group", func() bool { return statusOf(c).VolumeGroupSnapshotHandle == nil })
	b.waitReady(c)
	b.sidecar.Restart()
	b.remove(c)
	b.WaitEvent(c, wellknown.ReasonSnapshotGivenUp, handle, "group-elsewhere")
	expect(b, "the deletions", 0, b.Driver.Count(testdriver.DeleteSnapshot))
}

func TestAnImportByItsBareNameIsReadyAndKnownAsTheSameSnapshot(t *testing.T) {
	b := newBed(t, everyCall, noRetry()...)
	whole := b.Driver.AddSnapshot(testdriver.Snapshot{ID: "subscriptions/1/snapshots/monday"})
	original := b.imported("original", whole)
	b.waitReady(original)
	lookingUp := b.hang(testdriver.ListSnapshots)
	bare := b.imported("bare", "monday")
	b.WaitHit(lookingUp)
	b.remove(original)
	b.WaitEvent(original, wellknown.ReasonSnapshotDeleting, bare.Name)
	lookingUp.Remove()
	b.waitReady(bare)
	b.WaitGone(original)
	expect(b, "the snapshots", 1, len(b.Driver.Snapshots()))
	b.remove(bare)
	b.WaitGone(bare)
	expect(b, "the snapshots", 0, len(b.Driver.Snapshots()))
}

// Upstream stores the bare name in the status too.
func TestAnImportThatKeptItsBareNameAndOneWithTheWholeHandleHoldEachOther(t *testing.T) {
	const bare, whole = "monday", "subscriptions/1/snapshots/monday"
	for deleted, kept := range map[string]string{bare: whole, whole: bare} {
		t.Run(deleted+" is deleted", func(t *testing.T) {
			b := prepare(t, everyCall, noRetry()...)
			b.Driver.AddSnapshot(testdriver.Snapshot{ID: whole})
			keeper, _ := b.owned("keeper", kept, func(c *content) { c.Spec.DeletionPolicy = snapshotv1.VolumeSnapshotContentRetain })
			expired := b.imported("expired", deleted)
			for _, c := range []*content{keeper, expired} {
				b.UpdateStatus(c, func() {
					c.Status = &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: c.Spec.Source.SnapshotHandle, ReadyToUse: new(true)}
				})
			}
			b.remove(expired)
			b.sidecar.Start()
			b.WaitEvent(expired, wellknown.ReasonSnapshotDeleting, keeper.Name)
			expect(b, "the deletions", 0, b.Driver.Count(testdriver.DeleteSnapshot))
		})
	}
}

func TestThePolicyOfADeletedContentAppliesOnceItsVolumeSnapshotIsProvedGone(t *testing.T) {
	for name, tc := range map[string]struct {
		edit func(*content)
		left int
	}{
		"Delete":                 {func(*content) {}, 0},
		"Retain":                 {func(c *content) { c.Spec.DeletionPolicy = snapshotv1.VolumeSnapshotContentRetain }, 1},
		"restored from a backup": {func(c *content) { c.Labels = map[string]string{"velero.io/restore-name": "drill"} }, 1},
		"applied from another cluster": {func(c *content) {
			applied := fmt.Sprintf(`{"spec":{"volumeSnapshotRef":{"uid":%q}}}`, c.Spec.VolumeSnapshotRef.UID)
			c.Annotations = map[string]string{corev1.LastAppliedConfigAnnotation: applied}
		}, 1},
	} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, everyCall, noRetry()...)
			c := b.imported("orphan", b.Driver.AddSnapshot(testdriver.Snapshot{}), tc.edit)
			b.waitReady(c)
			b.Delete(c)
			b.WaitGone(c)
			expect(b, "the snapshots", tc.left, len(b.Driver.Snapshots()))
		})
	}
	for name, age := range map[string]time.Duration{"taken for it": 0, "taken long before it, for its original": time.Hour} {
		t.Run(name, func(t *testing.T) {
			b := newBed(t, everyCall, noRetry()...)
			b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, Rewrite: func(reply proto.Message) {
				reply.(*csi.CreateSnapshotResponse).Snapshot.CreationTime = timestamppb.New(time.Now().Add(-age))
			}})
			source, class := b.Driver.AddVolume(testdriver.Volume{}), b.SnapshotClass("daily")
			c := b.imported("orphan", "", func(c *content) {
				c.Spec.Source, c.Spec.VolumeSnapshotClassName = snapshotv1.VolumeSnapshotContentSource{VolumeHandle: &source}, &class.Name
			})
			b.waitReady(c)
			b.Delete(c)
			b.WaitGone(c)
			expect(b, "that the snapshot is kept", age > 0, len(b.Driver.Snapshots()) == 1)
		})
	}
	t.Run("but not while one with another UID refers to it", func(t *testing.T) {
		b := newBed(t, everyCall, noRetry()...)
		otherUID := func(c *content) { c.Spec.VolumeSnapshotRef.UID = uuid.NewUUID() }
		c, snapshot := b.owned("restored", b.Driver.AddSnapshot(testdriver.Snapshot{}), otherUID)
		b.waitReady(c)
		b.Delete(c)
		b.WaitEvent(c, wellknown.ReasonSnapshotDeleting, "is held until")
		expect(b, "the snapshots", 1, len(b.Driver.Snapshots()))
		b.ForceDelete(snapshot)
		b.WaitGone(c)
	})
}
