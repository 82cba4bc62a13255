package plugin_test

import (
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func (s audited) adopt(handle string, more ...string) result {
	return s.run(append([]string{"adopt", handle, "--class", s.Name("fast"), "--dry-run"}, more...)...)
}

func TestAVolumeThatLeavesTheListWithItsAttachmentIsOnlyUnlisted(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: listsVolumes, Habits: testdriver.ListsOnlyAttached})
	pv, node := s.WaitBound(s.Claim("data", s.Class("fast"))), s.Node("n1", "")
	va := s.Attachment(pv, node)
	s.WaitAttached(va)
	s.expectFound()
	s.Delete(va)
	s.WaitGone(va)
	s.expectFound("Unlisted " + handleOf(pv))
	s.says("audit "+s.DriverName, fine, "Unlisted "+handleOf(pv), "proves nothing")
	s.sidecar.WaitMetric("outrigger_audit_notices", 1, `kind="Unlisted"`)
	s.expectAlerts()
	s.ExpectNoWarnings()
}

func TestAnEarlierListStillCountsAfterARestart(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: listsVolumes})
	claim := s.Claim("data", s.Class("fast"))
	pv := s.WaitBound(claim)
	s.expectFound()
	s.sidecar.Kill()
	s.Driver.Drop(handleOf(pv))
	s.sidecar.Start()
	s.expectFound("MissingVolume " + handleOf(pv))
	s.WaitEvent(claim, wellknown.ReasonVolumeMissing, "an earlier list had it")
}

func TestAMissingVolumeThatWasStoredWithoutProofStopsAlerting(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: listsVolumes, Habits: testdriver.ListsOnlyAttached}, "--audit-interval=1h")
	pv := s.WaitBound(s.Claim("data", s.Class("fast")))
	cm := &corev1.ConfigMap{ObjectMeta: s.Meta(wellknown.AuditName(s.DriverName, ""))}
	s.WaitExists(cm)
	s.sidecar.Kill()
	now := time.Now().UTC().Format(time.RFC3339)
	stored := strings.NewReplacer("DRIVER", s.DriverName, "NOW", now, "HANDLE", handleOf(pv), "PV", pv.Name).
		Replace(`{"driver":"DRIVER","tried":"NOW","volumes":{"compared":"NOW","totals":{"MissingVolume":{"count":1,"bytes":1}},
			"findings":[{"kind":"MissingVolume","handle":"HANDLE","bytes":1,"firstSeen":"NOW","object":"PV"}]}}`)
	s.Update(cm, func() { cm.Data["report.json"], cm.BinaryData = stored, nil })
	s.says("audit "+s.DriverName, stuck, "MissingVolume")
	s.sidecar.Start()
	s.says("audit "+s.DriverName, fine, "Unlisted "+handleOf(pv))
	s.expectAlerts()
	s.ExpectNoWarnings()
}

func TestAVolumeThatIsListedInAnotherSpellingIsNoLeakAndIsNotAdopted(t *testing.T) {
	for listed, habit := range map[string]testdriver.Habit{
		"VOL-000001": testdriver.ListsInUpperCase, "pool/vol-000001": testdriver.ListsWithPool,
	} {
		t.Run(habit.String(), func(t *testing.T) {
			s := newAudited(t, harness.Setup{Capabilities: canList, Habits: habit})
			pv := s.WaitBound(s.Claim("data", s.Class("fast")))
			s.expectFound()
			s.says("audit "+s.DriverName, fine, "spelt in two ways", listed)
			s.expectAlerts()
			s.Must(s.adopt(listed).check(failed, "pv/"+pv.Name))
		})
	}
}

func TestNothingIsAdoptedWhileAVolumeThatExistsIsNotListed(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: canList, Habits: testdriver.ListsWithNewLabel})
	pv := s.WaitBound(s.Claim("data", s.Class("fast")))
	s.expectFound("UnnamedVolume vol-renamed")
	s.says("audit "+s.DriverName, stuck, "spelt in two ways")
	s.Must(s.adopt("vol-renamed").check(failed, "pv/"+pv.Name, "--distinct"))
	s.Must(s.adopt("vol-renamed", "--distinct").check(fine, "would be created"))
}

func TestAPVThatIsNewerThanTheReportMayBeATwin(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: canList})
	class := s.Class("fast")
	s.WaitBound(s.Claim("old", class))
	s.Driver.AddVolume(testdriver.Volume{ID: "POOL/DISK", Bytes: 1 << 30})
	s.expectFound("UnnamedVolume POOL/DISK")
	s.WaitHit(s.Driver.Inject(testdriver.Fault{Method: testdriver.List, Hang: true}))
	s.WaitBound(s.Claim("new", class))
	s.Must(s.adopt("POOL/DISK").check(fine, "would be created"))
	for _, handle := range []string{"pool/disk", "DISK", "uuid-1"} {
		pv := s.NewPV("static", handle)
		s.Create(pv)
		s.Must(s.adopt("POOL/DISK").check(failed, "pv/"+pv.Name))
		s.Delete(pv)
		s.WaitGone(pv)
	}
}

func TestOnlyANodeThatNoAttachmentCanExplainIsAStray(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: canList})
	pv, node := s.WaitBound(s.Claim("data", s.Class("fast"))), s.Node("n1", "")
	s.WaitAttached(s.Attachment(pv, node))
	listAs := func(nodeIDs ...string) {
		s.Driver.Heal()
		s.Driver.Inject(testdriver.Fault{Method: testdriver.List, Rewrite: func(reply proto.Message) {
			reply.(*csi.ListVolumesResponse).Entries[0].Status.PublishedNodeIds = nodeIDs
		}})
	}
	listAs("uuid-1", "uuid-2")
	s.expectFound()
	s.says("audit "+s.DriverName, fine, "more nodes than they have attachments")
	listAs("", "instances/"+harness.NodeID(node), "id-gone", "id-gone")
	s.expectFound("StrayPublication " + handleOf(pv))
	s.says("audit "+s.DriverName, stuck, "published to id-gone")
}

func TestThisClustersLeakedSnapshotIsNotCrowdedOutByLargerOnes(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: canListAll, Habits: testdriver.ListsPublicSnapshots})
	pv := s.WaitBound(s.Claim("data", s.Class("fast")))
	s.Driver.AddSnapshot(testdriver.Snapshot{ID: "leak", SourceVolume: handleOf(pv), Bytes: 1})
	s.awaitPasses()
	if first := s.found()[0]; first != "UnnamedSnapshot leak" {
		t.Errorf("the report starts with %s", first)
	}
}

func TestWithoutAListTheReportKeepsWhatOutriggerGaveUpOrRetained(t *testing.T) {
	s := newAudited(t, harness.Setup{}, "--journal-give-up-after=1s")
	kept := s.Claim("kept", s.Class("fast", harness.Retain))
	pv := s.WaitBound(kept)
	s.Annotate(pv, wellknown.AnnRetained, wellknown.RetainedMaybeShared)
	s.Delete(kept)
	s.WaitPhase(pv, corev1.VolumeReleased)
	s.expectFound("RetainedVolume " + handleOf(pv))
	s.expectAlerts()

	failing := s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, ErrAfter: status.Error(codes.Unavailable, "no answer")})
	claim := s.Claim("data", s.Class("slow"))
	s.WaitHit(failing)
	s.Delete(claim)
	warning, name := s.WaitEvent(claim, wellknown.ReasonVolumeGivenUp), "pvc-"+string(claim.UID)
	s.expectFound("GivenUpVolume "+name, "RetainedVolume "+handleOf(pv))

	s.sidecar.Kill()
	s.Delete(&warning)
	s.sidecar.Start()
	s.expectFound("GivenUpVolume "+name, "RetainedVolume "+handleOf(pv))
	s.says("audit "+s.DriverName, stuck, "for "+s.Namespace+"/data", "MaybeShared", "it may hold data")
	s.expectAlerts("OutriggerBackendDiffers")
	s.run("audit", s.DriverName, "--ignore", name)
	s.expectFound("RetainedVolume " + handleOf(pv))
}

func TestAListThatStartsToBreakHalfwayProvesNoLoss(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: listsVolumes, PageSize: 1})
	s.PV("first")
	second := s.PV("second")
	s.expectFound()
	isLaterPage := func(c testdriver.Call) bool { return c.Request.(*csi.ListVolumesRequest).StartingToken != "" }
	s.Driver.Inject(testdriver.Fault{Method: testdriver.List, Match: isLaterPage, Err: status.Error(codes.Aborted, "no such token")})
	s.expectFound("Unlisted " + handleOf(second))
}

func TestTheReportHasAnUnhealthyVolumeUntilTheDriverSaysItHasRecovered(t *testing.T) {
	for name, tc := range map[string]struct {
		able testdriver.Capability
		call testdriver.Method
	}{
		"a list of health": {listsVolumes | testdriver.CapListHealth | testdriver.CapGetHealth, testdriver.ListHealth},
		"one at a time":    {listsVolumes | testdriver.CapGetHealth, testdriver.GetHealth},
		"a condition":      {listsVolumes | testdriver.CapVolumeCondition, testdriver.List},
	} {
		t.Run(name, func(t *testing.T) {
			s := newAudited(t, harness.Setup{Capabilities: tc.able})
			s.PV("healthy")
			handle := handleOf(s.PV("unlucky"))
			s.Driver.SetHealth(handle, testdriver.Degraded("Rebuilding", "one replica\x1b[2J is left"))
			s.expectFound("UnhealthyVolume " + handle)
			s.says("audit "+s.DriverName, stuck, "calls unhealthy", "one replica", "is left")
			s.expectAlerts()
			s.ExpectNoWarnings()

			failing := s.Driver.Inject(testdriver.Fault{Method: tc.call, Err: status.Error(codes.Internal, "the monitor is down")})
			s.WaitHit(failing)
			s.Driver.SetHealth(handle)
			s.sidecar.Restart()
			s.expectFound("UnhealthyVolume " + handle)
			s.says("audit "+s.DriverName, stuck, "not up to date", "the monitor is down")
			if tc.call != testdriver.List {
				s.expectAlerts()
			}
			failing.Remove()
			s.expectFound()
		})
	}
}
