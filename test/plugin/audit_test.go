package plugin_test

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const (
	canList    = testdriver.CapPublish | testdriver.CapList | testdriver.CapGetVolume
	canListAll = canList | testdriver.CapSnapshot | testdriver.CapListSnapshots
)

// audited is a scenario whose sidecar audits several times a second.
type audited struct {
	scenario
	sidecar *harness.Sidecar
}

func newAudited(t *testing.T, setup harness.Setup, args ...string) audited {
	s := scenario{cluster.Scenario(t, setup)}
	rights := harness.OutriggerRBAC(wellknown.RoleAuditor, wellknown.RoleResizer, wellknown.RoleSnapshotter).With(
		harness.Rule("groupsnapshot.storage.k8s.io", "volumegroupsnapshotcontents", "list"))
	args = harness.FastRetry(append([]string{"--audit-interval=200ms", "--reconcile-sync=0"}, args...)...)
	return audited{s, s.NewSidecar(harness.SidecarOptions{Args: args, Account: s.Account(rights)}).Start()}
}

type finding struct {
	Kind, Handle string
	FirstSeen    time.Time
}

func (s audited) findings() []finding {
	type section struct{ Findings []finding }
	type output struct {
		Reports []struct{ Volumes, Snapshots section }
	}
	var found []finding
	for _, r := range decode[output](s.scenario, s.run("audit", s.DriverName, "-o", "json")).Reports {
		found = slices.Concat(found, r.Volumes.Findings, r.Snapshots.Findings)
	}
	return found
}

// awaitPasses returns once three more passes have been stored, and so two that began after it was called.
func (s audited) awaitPasses() {
	s.T.Helper()
	cm, versions := &corev1.ConfigMap{ObjectMeta: s.Meta(wellknown.AuditName(s.DriverName, ""))}, map[string]bool{}
	s.Until("more passes", func() bool {
		if s.Get(cm) {
			versions[cm.Data["report.json"]] = true
		}
		return len(versions) > 3
	})
}

// expectFound wants just those findings, each as "kind handle", after more passes.
func (s audited) expectFound(want ...string) {
	s.T.Helper()
	s.awaitPasses()
	if got := s.found(); !slices.Equal(got, want) {
		s.T.Fatalf("the audit found %d: %q, want %q", len(got), got[:min(len(got), 10)], want)
	}
}

func (s audited) found() (lines []string) {
	for _, f := range s.findings() {
		lines = append(lines, f.Kind+" "+f.Handle)
	}
	return lines
}

func handleOf(pv *corev1.PersistentVolume) string { return pv.Spec.CSI.VolumeHandle }

func TestTheAuditReportsEachKindOfDifferenceAndChangesNothing(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: canListAll, PageSize: 2}, "--controllers=all")
	s.RunSnapshotController()
	class, daily := s.Class("fast"), s.SnapshotClass("daily")
	healthy, unlucky := s.Claim("healthy", class), s.Claim("unlucky", class)
	s.WaitAttached(s.Attachment(s.WaitBound(healthy), s.Node("n1", "")))
	lost := s.WaitBound(unlucky)
	s.WaitReady(s.Snapshot("lost", healthy, daily))
	lostSnapshot := s.Driver.Snapshots()[0].ID
	s.WaitReady(s.Snapshot("healthy", healthy, daily))
	s.expectFound()
	s.says("audit "+s.DriverName, fine, "Volumes: 2 listed", "Snapshots: 2 listed")

	calls := s.Driver.Count(testdriver.Changing()...)
	s.Driver.Drop(handleOf(lost))
	s.Driver.Drop(lostSnapshot)
	s.Create(s.NewPV("stray", "stray"), s.NewPV("grown", "grown"))
	s.Driver.AddVolume(testdriver.Volume{ID: "stray", Bytes: 1 << 30, Published: map[string]testdriver.Publication{"id-gone": {}}})
	s.Driver.AddVolume(testdriver.Volume{ID: "grown", Bytes: 3 << 30})
	s.Driver.AddVolume(testdriver.Volume{ID: "leak\x1b[2J", Bytes: 5 << 30})
	s.Driver.AddSnapshot(testdriver.Snapshot{ID: "old", SourceVolume: "leak", Bytes: 1 << 20})
	s.expectFound("MissingVolume "+handleOf(lost), "StrayPublication stray", "SizeDiffers grown", "UnnamedVolume leak\x1b[2J",
		"MissingSnapshot "+lostSnapshot, "UnnamedSnapshot old")
	s.says("audit "+s.DriverName, stuck, "1 5Gi volumes not named in this cluster", `leak\x1b[2J 5Gi`,
		"which says 1Gi", "published to id-gone")
	s.sidecar.WaitMetric("outrigger_audit_findings", 6)
	s.sidecar.WaitMetric("outrigger_audit_finding_bytes", 5<<30, `kind="UnnamedVolume"`)
	s.WaitEvent(unlucky, wellknown.ReasonVolumeMissing, handleOf(lost), "Outrigger changes nothing")
	if event := s.WaitEvent(lost, wellknown.ReasonVolumeMissing); event.Count != 1 || event.Type != corev1.EventTypeWarning {
		t.Errorf("the PV has %s", harness.DescribeEvent(event))
	}

	before := s.findings()
	s.sidecar.Restart()
	s.awaitPasses()
	if after := s.findings(); !slices.Equal(before, after) {
		t.Errorf("a restart changed the findings from %v to %v", before, after)
	}
	if more := s.Driver.Count(testdriver.Changing()...) - calls; more > 0 {
		t.Errorf("%d calls have changed the backend", more)
	}
}

func TestAListThatMissesOrRepeatsEntriesMakesNoFinding(t *testing.T) {
	for name, setup := range map[string]harness.Setup{
		"every other list":           {Capabilities: testdriver.CapList},
		"always, but it can be read": {Capabilities: canList, Habits: testdriver.MissingFromList},
	} {
		t.Run(name, func(t *testing.T) {
			s := newAudited(t, setup)
			var lists atomic.Int32
			s.Driver.Inject(testdriver.Fault{Method: testdriver.List, Rewrite: func(reply proto.Message) {
				page := reply.(*csi.ListVolumesResponse)
				page.Entries = append(page.Entries, page.Entries...)
				if lists.Add(1)%2 == 0 {
					page.Entries = []*csi.ListVolumesResponse_Entry{{Volume: &csi.Volume{VolumeId: "ghost"}}, {}}
				}
			}})
			s.WaitBound(s.Claim("data", s.Class("fast")))
			s.expectFound()
			s.expectFound()
			s.ExpectNoWarnings()
		})
	}
}

func TestSlowWorkIsNoFinding(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: canListAll | testdriver.CapExpand}, "--controllers=all")
	s.RunSnapshotController()
	class := s.Class("fast", harness.Expandable)
	busy, leaving := s.Claim("busy", class), s.Claim("leaving", class)
	pv := s.WaitBound(busy)
	s.WaitBound(leaving)
	s.Driver.AddVolume(testdriver.Volume{ID: "leak"})
	s.expectFound("UnnamedVolume leak")

	var faults []*testdriver.Injected
	slow := []testdriver.Method{testdriver.Create, testdriver.Delete, testdriver.Publish, testdriver.Expand, testdriver.CreateSnapshot}
	for _, method := range slow {
		faults = append(faults, s.Driver.Inject(testdriver.Fault{Method: method, ErrAfter: status.Error(codes.Internal, "not yet")}))
	}
	s.Claim("new", class)
	s.Delete(leaving)
	s.Attachment(pv, s.Node("n1", ""))
	s.Resize(busy, "2Gi")
	s.Snapshot("monday", busy, s.SnapshotClass("daily"))
	for _, fault := range faults {
		s.WaitHit(fault)
	}
	s.expectFound("UnnamedVolume leak")
}

func TestAListThatFailsOrDoesNotEndConcludesNothing(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: canList, PageSize: 1})
	class := s.Class("fast")
	s.WaitBound(s.Claim("a", class))
	s.WaitBound(s.Claim("b", class))
	isLaterPage := func(c testdriver.Call) bool { return c.Request.(*csi.ListVolumesRequest).StartingToken != "" }
	for words, fault := range map[string]testdriver.Fault{
		"the backend is down":              {Match: isLaterPage, Err: status.Error(codes.Internal, "the backend is down")},
		"ListVolumes does not stop paging": {Rewrite: func(reply proto.Message) { reply.(*csi.ListVolumesResponse).NextToken = "after:a" }},
	} {
		fault.Method = testdriver.List
		injected := s.Driver.Inject(fault)
		s.says("audit "+s.DriverName, failed, "The latest pass concluded nothing", words)
		s.sidecar.WaitMetric("outrigger_audit_failing", 1)
		s.expectFound()
		injected.Remove()
		s.says("audit "+s.DriverName, fine, "2 listed")
	}
}

func TestTheAuditIsOffUnlessAskedForAndSaysWhatADriverCannotList(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: testdriver.CapSnapshot})
	s.says("audit "+s.DriverName, failed, "lacks the capability LIST_VOLUMES", "lacks the capability LIST_SNAPSHOTS")

	off := scenario{cluster.Cluster(t).Scenario(t, harness.Setup{Capabilities: canList})}
	off.StartSidecar()
	off.WaitBound(off.Claim("data", off.Class("fast")))
	off.says("audit "+off.DriverName, failed, "there is no audit's report", "--audit-interval")
}

func TestALongReportIsCutShortAndForeignVolumesCanBeIgnored(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: canList})
	for i := range 1200 {
		s.Driver.AddVolume(testdriver.Volume{ID: fmt.Sprint("theirs-", i), Bytes: 1 << 30})
	}
	s.Driver.AddVolume(testdriver.Volume{ID: "ours", Bytes: 1 << 20})
	audit := "audit " + s.DriverName
	s.says(audit, stuck, "cut short: 201 findings", "1201 1228801Mi volumes not named")
	s.Must(s.run("adopt", "ours", "--class", s.Class("fast").Name).check(failed, "ignore other volumes"))
	s.run("audit", s.DriverName, "--ignore", "theirs-*")
	s.expectFound("UnnamedVolume ours")
	s.says(audit+" --ignore ours", fine, "1201 ignored")
	s.run("audit", s.DriverName, "--unignore", "ours")
	s.expectFound("UnnamedVolume ours")
}

func TestAnAdoptedVolumeCanBeUsedOrDeletedAndNoStrangerBindsIt(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: canList})
	class := s.Class("late", harness.LateBinding, harness.Param("csi.storage.k8s.io/fstype", "xfs"))
	stranger := s.Claim("stranger", class)
	for _, id := range []string{"wanted", "unknown", "junk"} {
		s.Driver.AddVolume(testdriver.Volume{ID: id, Bytes: 5 << 30, Topology: map[string]string{s.ZoneKey: "b"}})
	}
	s.Driver.AddVolume(testdriver.Volume{ID: "sizeless"})
	s.expectFound("UnnamedVolume junk", "UnnamedVolume unknown", "UnnamedVolume wanted", "UnnamedVolume sizeless")
	adopt := func(line string) result {
		return s.run(append([]string{"adopt", "--class", class.Name}, strings.Fields(line)...)...)
	}
	adopted := func(line string) *corev1.PersistentVolume {
		return new(decode[corev1.PersistentVolume](s.scenario, adopt(line+" -o yaml")))
	}

	s.Must(adopt("wanted --dry-run").check(fine, "would be created", "another cluster's may"))
	s.Must(adopt("sizeless").check(failed, "--size"))
	s.Must(adopt("nonsense").check(failed, "has no volume nonsense"))
	if pvs := s.PVs(); len(pvs) > 0 {
		t.Fatalf("there is a PV: %s", pvs[0].Name)
	}

	wanted := adopted("wanted --claim found")
	s.Must(adopt("wanted").check(failed, "pv/"+wanted.Name+" already names wanted"))
	spec := s.WaitBound(s.Claim("found", class)).Spec
	zone := spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values[0]
	got := fmt.Sprint(spec.CSI.VolumeHandle, " ", spec.Capacity.Storage(), " ", spec.PersistentVolumeReclaimPolicy, " ", spec.CSI.FSType, " ",
		spec.CSI.VolumeAttributes, " ", zone)
	if want := "wanted 5Gi Retain xfs map[backend:test] b"; got != want {
		t.Errorf("the PV has %s, want %s", got, want)
	}

	unknown, junk := adopted("unknown"), adopted("junk")
	s.Patch(stranger, fmt.Sprintf(`{"spec": {"volumeName": %q}}`, unknown.Name))
	s.says("explain pvc/stranger", stuck, "reserved for another claim")
	s.WaitPhase(unknown, corev1.VolumeReleased)
	s.Must(s.run("restore", unknown.Name, "--as", "look").check(fine, "Its policy stays Retain"))
	s.Patch(junk, `{"spec": {"persistentVolumeReclaimPolicy": "Delete"}}`)
	s.WaitGone(junk)
	s.WaitVolumes(3)
	s.expectFound("UnnamedVolume sizeless")

	s.Create(s.forgedReport())
	s.Must(adopt("sizeless --size 1Gi").check(failed, "--audit-namespace"))
	s.Must(adopt("sizeless --size 1Gi --audit-namespace "+s.Namespace).check(fine, "with 1Gi"))
}

// forgedReport is one that a tenant could make.
func (s audited) forgedReport() *corev1.ConfigMap {
	return &corev1.ConfigMap{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: s.ExtraNamespace("tenant"), Name: wellknown.AuditName(s.DriverName, ""),
			Labels: map[string]string{wellknown.LabelAudit: "true"}, Annotations: map[string]string{wellknown.AnnDriver: s.DriverName},
		},
		Data: map[string]string{"format": "1", "report.json": `{"driver":"` + s.DriverName + `"}`},
	}
}
