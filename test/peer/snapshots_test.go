//go:build peer

package peer_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const (
	everySnapshotCall = testdriver.CapSnapshot | testdriver.CapListSnapshots | testdriver.CapGroupSnapshot
	withGroups        = "--feature-gates=CSIVolumeGroupSnapshot=true"
)

// snapshotting is a driver and the snapshotter's flags.
type snapshotting struct {
	able  testdriver.Capability
	flags []string
}

func snapshottings() map[string]snapshotting {
	return map[string]snapshotting{
		"default flags":             {everySnapshotCall, []string{withGroups}},
		"a driver that cannot list": {testdriver.CapSnapshot, nil},
		"request flags": {everySnapshotCall, []string{
			withGroups, "--extra-create-metadata", "--snapshot-name-prefix=snap", "--snapshot-name-uuid-length=12",
			"--groupsnapshot-name-prefix=set", "--groupsnapshot-name-uuid-length=12",
		}},
	}
}

// intendedInSnapshots returns a pattern for each difference that is meant. docs/compatibility.md sums them up.
func intendedInSnapshots() map[string]string {
	return map[string]string{
		"an unready content has its request": `unready content\.metadata\.annotations\.csi-outrigger\.io/request: absent => `,
		"an import is checked":               `imported: content\.metadata\.annotations(\.csi-outrigger\.io/import-checked)?: absent => `,
	}
}

func TestSnapshotsAreUpstreamsFieldByField(t *testing.T) {
	theirs, ours := makersOf("snapshotter")
	compare(t, snapshottings(), intendedInSnapshots(), func(t *testing.T, c snapshotting) (fields, fields) {
		return observeSnapshots(t, c, theirs), observeSnapshots(t, c, ours)
	})
}

// studio is a scenario with the real snapshot-controller and a bound claim.
type studio struct {
	*harness.Scenario
	claim *corev1.PersistentVolumeClaim
	found fields
	// names are pairs of what differs from run to run and what it stands for.
	names []string
}

func newStudio(s *harness.Scenario) *studio {
	s.RunSnapshotController()
	s.StartSidecar("--controllers=provisioner")
	s.Secret("key", map[string]string{"password": "hunter22"})
	s.Secret("list-key", map[string]string{"password": "of lists"})
	claim := s.Claim("data", s.Class("fast"), func(c *corev1.PersistentVolumeClaim) { c.Labels = map[string]string{"app": "db"} })
	pv := s.WaitBound(claim)
	return &studio{s, claim, fields{}, []string{string(claim.UID), "CLAIM-UID", pv.Spec.CSI.VolumeHandle, "VOLUME"}}
}

func observeSnapshots(t *testing.T, c snapshotting, maker teamMaker) fields {
	t.Helper()
	st := newStudio(snapshotCluster.Cluster(t).Scenario(t, harness.Setup{Capabilities: c.able}))
	st.Driver.Inject(testdriver.Fault{Rewrite: fixTime})
	defer maker(st.Scenario, flags{both: c.flags}).start().kill()

	secrets := map[string]string{
		reserved + "snapshotter-secret-name": "key", reserved + "snapshotter-secret-namespace": "${volumesnapshot.namespace}",
		reserved + "snapshotter-list-secret-name": "list-key", reserved + "snapshotter-list-secret-namespace": st.Namespace,
	}
	stories := []struct {
		name string
		tell func(name string)
	}{
		{"plain", func(name string) { st.take(name, nil, "Delete") }},
		{"parameters", func(name string) { st.take(name, map[string]string{"tier": "cold", "empty": ""}, "Delete") }},
		{"secrets", func(name string) { st.take(name, secrets, "Delete") }},
		{"retain", func(name string) { st.take(name, nil, "Retain") }},
		{"slow", st.takeSlowly},
		{"imported", func(name string) { st.importOne(name, secrets) }},
		{"group", st.takeGroup},
	}
	for _, story := range stories {
		if story.name == "group" && !slices.Contains(c.flags, withGroups) {
			continue
		}
		before := st.Driver.Count()
		story.tell(story.name)
		st.found.addRequests(st.Scenario, story.name, slices.DeleteFunc(st.Driver.Calls()[before:], func(call testdriver.Call) bool {
			return !strings.Contains(string(call.Method), "Snapshot")
		}))
		st.found[story.name+": snapshots left"] = fmt.Sprint(len(st.Driver.Snapshots()))
	}
	return st.found.replacing(append(st.names, st.Namespace, "SCENARIO")...)
}

// fixTime gives both runs the same creation times.
func fixTime(reply proto.Message) {
	moment := &timestamppb.Timestamp{Seconds: 1_700_000_000, Nanos: 5}
	switch reply := reply.(type) {
	case *csi.CreateSnapshotResponse:
		reply.Snapshot.CreationTime = moment
	case *csi.CreateVolumeGroupSnapshotResponse:
		reply.GroupSnapshot.CreationTime = moment
		for _, member := range reply.GroupSnapshot.Snapshots {
			member.CreationTime = moment
		}
	}
}

func (st *studio) name(o harness.Object) {
	uid := string(o.GetUID())
	st.names = append(st.names, uid, "UID", strings.ReplaceAll(uid, "-", "")[:12], "SHORT-UID")
}

func (st *studio) class(name string, parameters map[string]string, policy snapshotv1.DeletionPolicy) *harness.SnapshotClass {
	return st.SnapshotClass(name, func(c *harness.SnapshotClass) { c.Parameters, c.DeletionPolicy = parameters, policy })
}

// look adds a content once it has a handle, that readiness, and no mark of a call under way.
func (st *studio) look(path string, content *snapshotv1.VolumeSnapshotContent, ready bool) {
	st.T.Helper()
	st.WaitFor(content, "to be settled", func() bool {
		isMarked := content.Labels[wellknown.LabelInDoubt] != "" || content.Annotations[wellknown.AnnSnapshotBeingCreated] != ""
		return content.Status != nil && ptr.Deref(content.Status.ReadyToUse, false) == ready && !isMarked && len(content.Finalizers) > 0
	})
	st.names = append(st.names, `"`+*content.Status.SnapshotHandle+`"`, "SNAPSHOT")
	// For a snapshot that the driver cannot be asked about, both take the present time.
	if created := content.Status.CreationTime; created != nil && time.Since(time.Unix(0, *created)) < time.Hour {
		*created = 0
	}
	st.found.addObject(st.Scenario, path, content)
}

func (st *studio) take(name string, parameters map[string]string, policy snapshotv1.DeletionPolicy) {
	snapshot := st.Snapshot(name, st.claim, st.class(name, parameters, policy))
	st.finish(snapshot, harness.ContentOf(snapshot))
}

func (st *studio) takeSlowly(name string) {
	st.Driver.SetUploading(true)
	snapshot := st.Snapshot(name, st.claim, st.class(name, nil, "Delete"))
	st.look(name+": unready content", harness.ContentOf(snapshot), false)
	st.Driver.SetUploading(false)
	st.finish(snapshot, harness.ContentOf(snapshot))
}

func (st *studio) importOne(name string, parameters map[string]string) {
	handle := st.Driver.AddSnapshot(testdriver.Snapshot{ID: "elsewhere", Bytes: 7, CreatedUnix: 1_600_000_000})
	content := &snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{Name: st.Name(name)},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			Driver: st.DriverName, DeletionPolicy: "Delete", VolumeSnapshotClassName: &st.class(name, parameters, "Delete").Name,
			Source:            snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: &handle},
			VolumeSnapshotRef: corev1.ObjectReference{Namespace: st.Namespace, Name: name},
		},
	}
	snapshot := &snapshotv1.VolumeSnapshot{ObjectMeta: st.Meta(name)}
	snapshot.Spec.Source.VolumeSnapshotContentName = &content.Name
	st.Create(content, snapshot)
	st.finish(snapshot, content)
}

// finish looks at a snapshot when it is ready, and deletes it.
func (st *studio) finish(snapshot *snapshotv1.VolumeSnapshot, content *snapshotv1.VolumeSnapshotContent) {
	st.name(snapshot)
	st.WaitReady(snapshot)
	st.look(snapshot.Name+": content", content, true)
	st.Delete(snapshot)
	st.WaitGone(snapshot)
	if content.Spec.DeletionPolicy == snapshotv1.VolumeSnapshotContentRetain {
		st.Delete(content)
	}
	st.WaitGone(content)
}

func (st *studio) newGroup(name string) *groupv1.VolumeGroupSnapshot {
	class := &groupv1.VolumeGroupSnapshotClass{
		ObjectMeta: metav1.ObjectMeta{Name: st.Name(name)}, Driver: st.DriverName, DeletionPolicy: "Delete",
		Parameters: map[string]string{
			"tier": "cold", reserved + "group-snapshotter-secret-name": "key", reserved + "group-snapshotter-secret-namespace": st.Namespace,
		},
	}
	group := &groupv1.VolumeGroupSnapshot{ObjectMeta: st.Meta(name), Spec: groupv1.VolumeGroupSnapshotSpec{
		Source:                       groupv1.VolumeGroupSnapshotSource{Selector: &metav1.LabelSelector{MatchLabels: st.claim.Labels}},
		VolumeGroupSnapshotClassName: &class.Name,
	}}
	st.Create(class, group)
	return group
}

func (st *studio) waitGroup(group *groupv1.VolumeGroupSnapshot) *groupv1.VolumeGroupSnapshotContent {
	st.T.Helper()
	st.WaitFor(group, "to be ready", func() bool { return group.Status != nil && ptr.Deref(group.Status.ReadyToUse, false) })
	content := &groupv1.VolumeGroupSnapshotContent{ObjectMeta: metav1.ObjectMeta{Name: *group.Status.BoundVolumeGroupSnapshotContentName}}
	st.WaitFor(content, "to be settled", func() bool { return content.Annotations[wellknown.AnnGroupBeingCreated] == "" })
	return content
}

func (st *studio) takeGroup(name string) {
	group := st.newGroup(name)
	content := st.waitGroup(group)
	st.name(group)
	st.names = append(st.names, `"`+*content.Status.VolumeGroupSnapshotHandle+`"`, "GROUP")
	st.names = append(st.names, `"`+content.Status.VolumeSnapshotInfoList[0].SnapshotHandle+`"`, "MEMBER")
	st.found.addObject(st.Scenario, name+": content", content)
	st.Delete(group)
	st.WaitGone(group, content)
}

func TestEitherSnapshotterFinishesWhatTheOtherWasStoppedIn(t *testing.T) {
	eachOrderOf(t, "snapshotter", func(t *testing.T, first, second teamMaker) {
		st := newStudio(snapshotCluster.Scenario(t, harness.Setup{Capabilities: everySnapshotCall}))
		class := st.SnapshotClass("daily")
		f := elected()
		f.both = append(f.both, "--timeout=5m", withGroups)
		leader := first(st.Scenario, f).start()
		deleting := st.Snapshot("deleting", st.claim, class)
		st.WaitReady(deleting)

		// One call of each kind is carried out and never answered. The user gives up on one of them.
		lost := st.Driver.Inject(testdriver.Fault{LoseReply: true})
		taking, abandoned, group := st.Snapshot("taking", st.claim, class), st.Snapshot("abandoned", st.claim, class), st.newGroup("group")
		st.Delete(deleting)
		st.Until("four calls to be under way", func() bool { return lost.Hits() >= 4 })
		standby := second(st.Scenario, f).start()
		keepWatch(st.Scenario, "the standby to heed the Lease", func() bool { return !standby.hasCalled(st.Scenario) })
		leader.kill()
		lost.Remove()
		st.Delete(abandoned)

		st.WaitReady(taking)
		content := st.waitGroup(group)
		st.Delete(taking, group)
		if standby.name == "upstream" {
			st.wake(harness.ContentOf(abandoned))
			st.wake(harness.ContentOf(taking))
		}
		st.WaitGone(deleting, abandoned, harness.ContentOf(abandoned), taking, harness.ContentOf(taking), group, content)
		if left := st.Driver.Snapshots(); len(left) > 0 {
			t.Errorf("the backend still has %+v", left)
		}
	})
}

// wake edits a content once its creation is over, unless it is gone by then. Upstream's snapshotter does not delete a content
// whose cached copy still has the annotation being-created, and does not look again when that annotation goes.
func (st *studio) wake(content *snapshotv1.VolumeSnapshotContent) {
	st.T.Helper()
	st.Until("the creation of "+content.Name+" to be over", func() bool {
		return !st.Get(content) || !metav1.HasAnnotation(content.ObjectMeta, wellknown.AnnSnapshotBeingCreated)
	})
	edit := []byte(`{"metadata":{"annotations":{"example.com/wake":"up"}}}`)
	_, err := st.SnapshotClient().VolumeSnapshotContents().Patch(st.Ctx, content.Name, types.MergePatchType, edit, metav1.PatchOptions{})
	if !apierrors.IsNotFound(err) {
		st.Must(err)
	}
}
