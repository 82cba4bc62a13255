package snapshots_test

import (
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func (p *places) loseSource() {
	p.Delete(p.claim)
	p.WaitGone(p.pv)
}

// unrecord makes a content look as if upstream had taken its snapshot.
func (p *places) unrecord(c *content) {
	p.WaitFor(c, "to lose its marks", func() bool { return c.Annotations[wellknown.AnnSnapshotRequest] == "" })
	p.Update(c, func() { delete(c.Annotations, wellknown.AnnTopology) })
}

// reimport makes a content and a VolumeSnapshot for a handle, as backup tools do.
func (p *places) reimport(name, handle string) (*snapshotv1.VolumeSnapshot, *content) {
	snapshot := &snapshotv1.VolumeSnapshot{ObjectMeta: p.Meta(name)}
	snapshot.Spec.Source.VolumeSnapshotContentName = new(p.Name(name))
	p.Create(snapshot)
	imported := p.content(name, handle, retain, func(c *content) { c.Spec.VolumeSnapshotRef.UID = snapshot.UID })
	p.WaitReady(snapshot)
	return snapshot, imported
}

func TestASnapshotKeepsItsPlaceWhenItsSourceGoes(t *testing.T) {
	p := layOutPlaces(t, localCopies)
	p.Delete(p.late, p.now)
	p.start(upstreamRights())
	snapshot, c := p.taken("monday")
	p.loseSource()
	p.Get(c)
	expect(p.bed, "the record", p.ZoneKey+"=home", c.Annotations[wellknown.AnnTopology])
	p.late = p.Class("later", harness.LateBinding, harness.WithSource)
	p.expectAtHome(p.copyAway("restore", harness.RestoreOf(snapshot)))
}

func TestTheDriversWordOnASnapshotsPlaceBeatsItsSources(t *testing.T) {
	p := newPlaces(t)
	p.refusal.Remove()
	third := p.Node("third", "third")
	p.Driver.Inject(testdriver.Fault{Method: testdriver.CreateSnapshot, Rewrite: func(reply proto.Message) {
		reply.(*csi.CreateSnapshotResponse).Snapshot.AccessibleTopology = []*csi.Topology{
			{Segments: map[string]string{p.ZoneKey: "third"}}, {Segments: map[string]string{p.ZoneKey: "home"}},
		}
	}})
	snapshot, c := p.taken("monday")
	p.WaitFor(c, "to have both zones", func() bool { return c.Annotations[wellknown.AnnTopology] == p.ZoneKey+"=home;"+p.ZoneKey+"=third" })
	expect(p.bed, "the zone", "third", p.zoneOf(p.Claim("inside", p.late, harness.RestoreOf(snapshot), harness.OnNode(third))))
	outside := p.copyAway("outside", harness.RestoreOf(snapshot))
	p.WaitBound(outside)
	where := p.callsFor(outside)[0].Request.(*csi.CreateVolumeRequest).AccessibilityRequirements
	expect(p.bed, "requisite", []string{"home", "third"}, zonesIn(p.Scenario, where.Requisite))
}

func TestASnapshotWithoutARecordIsFoundByItsSourceOrByAnotherContent(t *testing.T) {
	p := newPlaces(t)
	snapshot, original := p.taken("monday")
	p.unrecord(original)
	p.expectAtHome(p.copyAway("by-pv", harness.RestoreOf(snapshot)))

	handle := *statusOf(original).SnapshotHandle
	unrecorded, c := p.reimport("unrecorded", handle)
	p.unrecord(c)
	p.expectAtHome(p.copyAway("by-original", harness.RestoreOf(unrecorded)))

	// This one is first seen while its place can be known.
	imported, _ := p.reimport("imported", handle)
	p.Update(original, func() { retain(original) })
	p.Delete(snapshot, unrecorded)
	p.WaitGone(snapshot, unrecorded)
	p.Delete(original, c)
	p.WaitGone(original, c)
	p.loseSource()
	p.expectAtHome(p.copyAway("by-itself", harness.RestoreOf(imported)))
}

func TestAnImportLearnsItsPlaceFromTheDriversList(t *testing.T) {
	p := layOutPlaces(t, localCopies|testdriver.CapListSnapshots).start(upstreamRights())
	handle := p.Driver.AddSnapshot(testdriver.Snapshot{Name: "old", SourceVolume: p.pv.Spec.CSI.VolumeHandle, Bytes: 5})
	imported, _ := p.reimport("old", handle)
	p.loseSource()
	p.expectAtHome(p.copyAway("restore", harness.RestoreOf(imported)))
}

func TestASnapshotOfUnknownPlaceIsRestoredOnTheSelectedNode(t *testing.T) {
	p := newPlaces(t)
	snapshot, c := p.taken("monday")
	p.unrecord(c)
	p.loseSource()
	p.expectAtHome(p.Claim("lucky", p.late, harness.RestoreOf(snapshot), harness.OnNode(p.home)))
	claim := p.copyAway("restore", harness.RestoreOf(snapshot))
	p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, "not known where the snapshot is", c.Name, wellknown.AnnTopology+"="+p.ZoneKey)
}

func TestASnapshotKeepsItsPlaceThroughTheTrash(t *testing.T) {
	p := layOutPlaces(t, localCopies)
	p.Annotate(p.class, wellknown.ClassDeleteAfter, "1h")
	p.start(upstreamRights().With(harness.Rule(snapshotv1.GroupName, "volumesnapshotcontents", "create delete")))
	snapshot, original := p.taken("monday")
	p.loseSource()
	p.Delete(snapshot)
	expect(p.bed, "the copy's record", p.ZoneKey+"=home", p.waitTrashed(original).Annotations[wellknown.AnnTopology])
	p.WaitGone(snapshot)
	p.Output(p.Command(p.Build("./cmd/kubectl-outrigger"), "restore", "volumesnapshot/monday", "--yes"))
	p.expectAtHome(p.copyAway("restore", harness.RestoreOf(snapshot)))
}

func TestAMemberOfAGroupGetsItsPlace(t *testing.T) {
	p := newPlaces(t)
	g := &group{}
	g.Status = &groupv1.VolumeGroupSnapshotContentStatus{
		VolumeGroupSnapshotHandle: new("group"),
		VolumeSnapshotInfoList: []groupv1.VolumeSnapshotInfo{
			{VolumeHandle: p.pv.Spec.CSI.VolumeHandle, SnapshotHandle: "member", ReadyToUse: new(true)},
		},
	}
	c := p.member(g, 0)
	p.WaitFor(c, "to have its place", func() bool { return c.Annotations[wellknown.AnnTopology] == p.ZoneKey+"=home" })
}

func TestALaggingWatchOfPVsDoesNotCostASnapshotItsPlace(t *testing.T) {
	p := newPlaces(t, harness.FastRetry()...)
	resume := p.api.PauseWatch("persistentvolumes")
	handle := p.Driver.AddVolume(testdriver.Volume{Name: "static", Bytes: 5})
	pv := p.NewPV("static", handle)
	pv.Spec.NodeAffinity = p.pv.Spec.NodeAffinity
	p.Create(pv)
	claim := p.Claim("static", nil, func(c *corev1.PersistentVolumeClaim) { c.Spec.VolumeName = pv.Name })
	p.WaitBound(claim)
	lists := len(p.api.Requests("list", "persistentvolumes"))
	snapshot := p.Snapshot("monday", claim, p.class)
	p.Until("the sidecar to ask for the PVs, or to go ahead", func() bool {
		return len(p.api.Requests("list", "persistentvolumes")) > lists || p.Get(snapshot) && harness.IsReady(snapshot)
	})
	resume()
	p.WaitReady(snapshot)
	c := harness.ContentOf(snapshot)
	p.Get(c)
	expect(p.bed, "the record", p.ZoneKey+"=home", c.Annotations[wellknown.AnnTopology])
}

func (p *places) watchesBeyond(resources []string) (others []string) {
	for _, r := range p.api.Requests("watch", "") {
		if !isRoutine(r) && !slices.Contains(resources, r.Resource) {
			others = append(others, r.String())
		}
	}
	return others
}

// Without topology there is no place to record or to follow, so that driver's requests are the measure.
func TestWithoutTheKeyAPlaceCostsNoRequest(t *testing.T) {
	want := []string{
		"get persistentvolumeclaims", "get persistentvolumes", "get volumesnapshotcontents", "get volumesnapshots",
		"patch volumesnapshotcontents", "patch volumesnapshotcontents/status", "update persistentvolumeclaims", "update volumesnapshots",
	}
	cached := []string{
		"persistentvolumeclaims", "persistentvolumes", "storageclasses", "nodes", "csinodes", "volumesnapshotcontents", "volumesnapshotclasses",
	}
	for name, able := range map[string]testdriver.Capability{"topology": localCopies, "none": localCopies &^ testdriver.CapTopology} {
		t.Run(name, func(t *testing.T) {
			p := layOutPlaces(t, able|testdriver.CapListSnapshots)
			p.Delete(p.late, p.now)
			p.refusal.Remove()
			p.start(upstreamRights(), "--snapshot-orphan-sweep-interval=0")
			before := len(p.api.Requests("", ""))
			snapshot, c := p.taken("monday")
			old := testdriver.Snapshot{Name: "old", SourceVolume: p.pv.Spec.CSI.VolumeHandle, Bytes: 5}
			imported, importedContent := p.reimport("old", p.Driver.AddSnapshot(old))
			for name, source := range map[string]func(*corev1.PersistentVolumeClaim){
				"clone": harness.CloneOf(p.claim), "restore": harness.RestoreOf(snapshot), "import": harness.RestoreOf(imported),
			} {
				p.WaitBound(p.Claim(name, p.plain, source, harness.OnNode(p.away)))
			}
			p.WaitIdle()

			requests := p.api.Requests("", "")[before:]
			var others []string
			patches := map[string]int{}
			for _, r := range requests {
				what := r.Verb + " " + r.Resource
				if !isRoutine(r) && !slices.Contains(want, what) {
					others = append(others, what)
				}
				if what == patch && r.Status < 300 {
					patches[r.Name]++
				}
			}
			expect(p.bed, "other requests", nil, others)
			expect(p.bed, "other watches", nil, p.watchesBeyond(cached))
			expect(p.bed, "patches of contents", map[string]int{c.Name: 2, importedContent.Name: 1}, patches)
		})
	}
}

// isRoutine is for the requests that any claim costs.
func isRoutine(r proxy.Request) bool {
	return slices.Contains([]string{"events", "leases", "configmaps"}, r.Resource) || r.Verb == "create" && r.Resource == "persistentvolumes"
}
