//go:build peer

package peer_test

import (
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const (
	// upstreamPatience is how long upstream gets for a step, and ownPatience the most that a doubt may hold one up in Outrigger.
	upstreamPatience, ownPatience = 25 * time.Second, 2 * time.Minute
	// longWork is longer than a call's timeout and the driver's grace together.
	longWork = 8 * time.Second
)

// errand is a story of work that takes long or fails. It does not know which implementation it runs against.
type errand struct {
	run func(*errandBed)
	// lacks are the capabilities that its driver does not have.
	lacks testdriver.Capability
	// stallsUpstream says that upstream does not finish it.
	stallsUpstream bool
}

func errands() map[string]errand {
	const cannotList = testdriver.CapListSnapshots
	return map[string]errand{
		"Probe hangs":                             {run: probeHangs},
		"a snapshot blocks Probe":                 {run: snapshotBlocksProbe},
		"a snapshot outlasts its call":            {run: snapshotOutlastsItsCall},
		"a clone takes long":                      {run: cloneTakesLong},
		"an expansion is rounded down":            {run: expansionIsRoundedDown},
		"an expansion is refused in passing":      {run: expansionIsRefusedInPassing},
		"a snapshot class is not permitted":       {run: namespaceGoesAfter(forbiddenSnapshot), lacks: cannotList},
		"a snapshot class lacks its Secret":       {run: namespaceGoesAfter(snapshotWithoutSecret), lacks: cannotList},
		"the same, and the driver lists":          {run: namespaceGoesAfter(snapshotWithoutSecret)},
		"a clone's pool does not exist":           {run: namespaceGoesAfter(cloneIntoMissingPool)},
		"a backup is restored and expires":        {run: backupIsRestoredAndExpires},
		"the same, and the driver cannot list":    {run: backupIsRestoredAndExpires, lacks: cannotList},
		"a backup is moved":                       {run: backupIsMoved},
		"a snapshot is imported by its bare name": {run: importing("subscriptions/1/monday", "monday", "")},
		"a member of another's group is imported": {run: importing("member", "member", "group-elsewhere"), stallsUpstream: true},
	}
}

func TestOutriggerIsNeverWorseThanUpstreamAtWorkThatTakesLongOrFails(t *testing.T) {
	t.Parallel()
	for title, e := range errands() {
		t.Run(title, func(t *testing.T) {
			t.Parallel()
			if waiting := runErrand(t, e, startUpstream, upstreamPatience); (waiting != "") != e.stallsUpstream {
				t.Errorf("upstream was left waiting for %q, which is not what the story says", waiting)
			}
			if waiting := runErrand(t, e, startOutrigger, ownPatience); waiting != "" {
				t.Errorf("Outrigger was left waiting for %s", waiting)
			}
		})
	}
}

// errandBed has a bound claim, and sidecars whose Leases and journals are in another namespace.
type errandBed struct {
	*harness.Scenario
	claim    *corev1.PersistentVolumeClaim
	class    *storagev1.StorageClass
	patience time.Duration
	// waiting is the first step that was not finished.
	waiting string
}

func startUpstream(s *harness.Scenario, args []string, _ string) {
	for _, program := range []string{"csi-provisioner", "csi-attacher", "csi-resizer", "csi-snapshotter"} {
		s.NewSidecar(harness.SidecarOptions{Peer: program, Args: args}).Start()
	}
}

func startOutrigger(s *harness.Scenario, args []string, namespace string) {
	s.StartSidecar(append(args, "--controllers=all", "--driver-down-grace=3s", "--journal-namespace="+namespace)...)
}

func runErrand(t *testing.T, e errand, start func(*harness.Scenario, []string, string), patience time.Duration) (waiting string) {
	const all = everySnapshotCall | testdriver.CapPublish | testdriver.CapClone | testdriver.CapExpand
	s := snapshotCluster.Cluster(t).Scenario(t, harness.Setup{Capabilities: all &^ e.lacks})
	s.RunSnapshotController()
	own := s.ExtraNamespace("own")
	start(s, harness.FastRetry("--timeout=15s", "--leader-election", "--leader-election-namespace="+own), own)
	b := &errandBed{Scenario: s, class: s.Class("fast", harness.Expandable), patience: patience}
	b.claim = s.Claim("data", b.class)
	s.WaitBound(b.claim)
	e.run(b)
	return b.waiting
}

// step reports whether all so far are finished.
func (b *errandBed) step(what string, finished func() bool) bool {
	for deadline := time.Now().Add(b.patience); b.waiting == "" && !finished(); time.Sleep(200 * time.Millisecond) {
		if time.Now().After(deadline) {
			b.waiting = what
		}
	}
	return b.waiting == ""
}

func (b *errandBed) ready(snapshot *snapshotv1.VolumeSnapshot) bool {
	return b.step("snapshot "+snapshot.Name, func() bool { return b.Get(snapshot) && harness.IsReady(snapshot) })
}

func (b *errandBed) bound(claim *corev1.PersistentVolumeClaim) bool {
	return b.step("claim "+claim.Name, func() bool { return b.Get(claim) && harness.IsBound(claim) })
}

func (b *errandBed) grown(size string) bool {
	return b.step("the expansion", func() bool { return b.Get(b.claim) && b.claim.Status.Capacity.Storage().String() == size })
}

func (b *errandBed) removed(o harness.Object) bool {
	b.Delete(o)
	return b.step("the deletion of "+o.GetName(), func() bool { return !b.Get(o) })
}

func (b *errandBed) snapshot(edits ...func(*harness.SnapshotClass)) *snapshotv1.VolumeSnapshot {
	return b.Snapshot("monday", b.claim, b.SnapshotClass("daily", edits...))
}

func probeHangs(b *errandBed) {
	b.Driver.Inject(testdriver.Fault{Method: testdriver.Probe, Hang: true})
	time.Sleep(longWork)
	b.bound(b.Claim("later", b.class))
	b.ready(b.snapshot())
}

func snapshotBlocksProbe(b *errandBed) {
	blockProbe := func(testdriver.Call) { b.Driver.Inject(testdriver.Fault{Method: testdriver.Probe, Hang: true}) }
	b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, Before: blockProbe, Delay: longWork + 5*time.Second})
	b.ready(b.snapshot())
}

func snapshotOutlastsItsCall(b *errandBed) {
	b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, Times: 1, LoseReply: true})
	b.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, Times: 3, Err: status.Error(codes.Aborted, "still at work")})
	b.ready(b.snapshot())
}

func cloneTakesLong(b *errandBed) {
	b.Driver.SetCloneTime(longWork)
	b.bound(b.Claim("clone", b.Class("slow", harness.Habits(testdriver.AbortedWhileCloning)), harness.CloneOf(b.claim)))
}

func expansionIsRoundedDown(b *errandBed) {
	b.Driver.Inject(testdriver.Fault{Method: testdriver.Expand, Rewrite: func(reply proto.Message) {
		reply.(*csi.ControllerExpandVolumeResponse).CapacityBytes &^= 1<<30 - 1
	}})
	b.Resize(b.claim, "15G")
	b.grown("13Gi")
}

func expansionIsRefusedInPassing(b *errandBed) {
	b.WaitAttached(b.Attachment(b.WaitBound(b.claim), b.Node("node", "")))
	b.Driver.Inject(testdriver.Fault{Method: testdriver.Expand, Times: 1, Err: status.Error(codes.FailedPrecondition, "not now")})
	b.Resize(b.claim, "2Gi")
	b.grown("2Gi")
}

// namespaceGoesAfter deletes the namespace once a mistake has made a call fail.
func namespaceGoesAfter(mistake func(*errandBed)) func(*errandBed) {
	return func(b *errandBed) {
		mistake(b)
		b.Until("a call to fail", func() bool {
			return slices.ContainsFunc(b.Driver.Calls(testdriver.Changing()...), func(c testdriver.Call) bool { return c.Err != nil })
		})
		b.removed(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: b.Namespace}})
		b.step("the PVs to go", func() bool { return len(b.PVs()) == 0 })
	}
}

func forbiddenSnapshot(b *errandBed) {
	b.snapshot(func(c *harness.SnapshotClass) { c.Parameters = map[string]string{testdriver.ParamForbidden: "yes"} })
}

func snapshotWithoutSecret(b *errandBed) {
	b.snapshot(func(c *harness.SnapshotClass) {
		c.Parameters = map[string]string{"habits": testdriver.NeedsSecret.String()}
	})
}

func cloneIntoMissingPool(b *errandBed) {
	b.Driver.SetMissingPools("missing")
	class := b.Class("clones", harness.Param(testdriver.ParamPool, "missing"), harness.Habits(testdriver.InternalForErrors))
	b.Claim("clone", class, harness.CloneOf(b.claim))
}

// What follows does with snapshots as Velero does.

// backUp takes a snapshot, retains it and removes its VolumeSnapshot. It returns the content as it is then, or nil.
func (b *errandBed) backUp() *snapshotv1.VolumeSnapshotContent {
	snapshot := b.snapshot()
	if !b.ready(snapshot) {
		return nil
	}
	content := harness.ContentOf(snapshot)
	b.Patch(content, `{"spec": {"deletionPolicy": "Retain"}}`)
	if !b.removed(snapshot) {
		return nil
	}
	b.Get(content)
	return content
}

// copyOf returns a content for the same snapshot, with all of the original's annotations and finalizers.
func (b *errandBed) copyOf(
	original *snapshotv1.VolumeSnapshotContent, name string, policy snapshotv1.DeletionPolicy,
) *snapshotv1.VolumeSnapshotContent {
	return &snapshotv1.VolumeSnapshotContent{
		ObjectMeta: metav1.ObjectMeta{Name: b.Name(name), Annotations: maps.Clone(original.Annotations), Finalizers: original.Finalizers},
		Spec: snapshotv1.VolumeSnapshotContentSpec{
			Driver: b.DriverName, DeletionPolicy: policy,
			Source:            snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: original.Status.SnapshotHandle},
			VolumeSnapshotRef: corev1.ObjectReference{Namespace: b.Namespace, Name: name},
		},
	}
}

func (b *errandBed) snapshotOf(content *snapshotv1.VolumeSnapshotContent) *snapshotv1.VolumeSnapshot {
	snapshot := &snapshotv1.VolumeSnapshot{ObjectMeta: b.Meta(content.Spec.VolumeSnapshotRef.Name)}
	snapshot.Spec.Source.VolumeSnapshotContentName = &content.Name
	b.Create(snapshot)
	return snapshot
}

func (b *errandBed) noSnapshotIsLeft() {
	b.step("the snapshot to go from the backend", func() bool { return len(b.Driver.Snapshots()) == 0 })
}

func backupIsRestoredAndExpires(b *errandBed) {
	original := b.backUp()
	if original == nil || !b.removed(original.DeepCopy()) {
		return
	}
	restored := b.copyOf(original, "restored", snapshotv1.VolumeSnapshotContentRetain)
	restored.Labels = map[string]string{"velero.io/restore-name": "drill"}
	b.Create(restored)
	snapshot := b.snapshotOf(restored)
	if !b.ready(snapshot) || !b.bound(b.Claim("restored", b.class, harness.RestoreOf(snapshot))) || !b.removed(snapshot) {
		return
	}
	expiring := b.copyOf(original, "expiring", snapshotv1.VolumeSnapshotContentDelete)
	b.Create(expiring)
	time.Sleep(2 * time.Second)
	b.removed(expiring)
	b.noSnapshotIsLeft()
}

// backupIsMoved hands a snapshot over to a content of the data mover's, which deletes it when it is done.
func backupIsMoved(b *errandBed) {
	original := b.backUp()
	if original == nil || !b.removed(original.DeepCopy()) {
		return
	}
	moved := b.copyOf(original, "moved", snapshotv1.VolumeSnapshotContentDelete)
	snapshot := b.snapshotOf(moved)
	moved.Spec.VolumeSnapshotRef.UID, moved.Finalizers = snapshot.UID, nil
	b.Create(moved)
	if b.ready(snapshot) && b.bound(b.Claim("moved", b.class, harness.RestoreOf(snapshot))) && b.removed(snapshot) {
		b.noSnapshotIsLeft()
	}
}

func importing(id, asked, group string) func(*errandBed) {
	return func(b *errandBed) {
		b.Driver.AddSnapshot(testdriver.Snapshot{ID: id, Group: group})
		known := &snapshotv1.VolumeSnapshotContent{Status: &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: &asked}}
		content := b.copyOf(known, "imported", snapshotv1.VolumeSnapshotContentRetain)
		b.Create(content)
		b.ready(b.snapshotOf(content))
	}
}
