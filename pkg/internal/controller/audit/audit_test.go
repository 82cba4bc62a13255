package audit

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/fakeapi"
)

func TestAGivenUpVolumeKeepsItsCautionAndSaysWhenAPVHasItsName(t *testing.T) {
	w := newWorld(t, "d", driver.Capabilities{})
	first := w.warning("first", wellknown.ReasonVolumeGivenUp, `{"name": "pvc-1"}`)
	w.says(w.expect("GivenUpVolume pvc-1"), "it may hold data")
	second := w.warning("second", wellknown.ReasonVolumeGivenUp, `{"name": "pvc-1", "mayBeShared": true}`)
	w.says(w.expect("GivenUpVolume pvc-1"), "could erase another's data")

	w.api.Remove(first)
	w.api.Remove(second)
	w.restart()
	pv := w.pv("pvc-1", "vol-1")
	words := w.expect("GivenUpVolume pvc-1")
	w.says(words, "PV pvc-1 is in use under that name: keep its volume vol-1")
	w.says(words, "could erase another's data")
	w.api.Remove(pv)
	if words := w.expect("GivenUpVolume pvc-1"); strings.Contains(words, "is in use") {
		t.Errorf("without the PV, the report says %q", words)
	}
}

func TestAGivenUpSnapshotSaysWhenAContentHasItsName(t *testing.T) {
	w := newWorld(t, "d", driver.Capabilities{Snapshot: true})
	w.warning("earlier", wellknown.ReasonSnapshotGivenUp, `{"name": "snapshot-1", "content": "snapcontent-1"}`)
	w.warning("kept", wellknown.ReasonSnapshotGivenUp, `{"handle": "snap-2", "content": "snapcontent-2", "mayBeShared": true}`)
	w.content("snapcontent-1", "snap-1")
	w.says(w.expect("GivenUpSnapshot snap-2", "GivenUpSnapshot snapshot-1"), "content snapcontent-1 is in use under that name")
	w.content("imported", "snap-2")
	w.expect("GivenUpSnapshot snapshot-1")
}

func TestLongHandlesThatWereGivenUpStayApart(t *testing.T) {
	w, long := newWorld(t, "d", driver.Capabilities{}), strings.Repeat("pool/", 60)
	w.warning("a", wellknown.ReasonVolumeGivenUp, `{"name": "pvc-1", "handle": "`+long+`a"}`)
	w.warning("b", wellknown.ReasonVolumeGivenUp, `{"name": "pvc-2", "handle": "`+long+`b"}`)
	w.warning("broken", wellknown.ReasonVolumeGivenUp, `{"name": 1`)
	w.expect("GivenUpVolume "+long+"a", "GivenUpVolume "+long+"b")
}

func TestOneFailedReadOfTheStoredReportErasesNothing(t *testing.T) {
	w := newWorld(t, "d", driver.Capabilities{})
	warning := w.warning("first", wellknown.ReasonVolumeGivenUp, `{"name": "pvc-1"}`)
	w.expect("GivenUpVolume pvc-1")
	w.api.Remove(warning)
	var reads atomic.Int32
	w.api.Intercept(func(r fakeapi.Request) *apierrors.StatusError {
		if r.Method == http.MethodGet && r.Resource == "configmaps" && reads.Add(1) <= 2 {
			return apierrors.NewServiceUnavailable("not now")
		}
		return nil
	})
	w.restart()
	w.expect("GivenUpVolume pvc-1")

	damaged := w.configMap()
	damaged.Data["report.json"] = "{"
	w.api.Put(damaged)
	w.restart()
	w.expect()
}

func TestTheAttachmentOfAPVThatLooksAlikeIsNoStray(t *testing.T) {
	for _, listed := range []string{"vol-1", "pool/vol-1"} {
		t.Run(listed, func(t *testing.T) {
			w := newWorld(t, "d", listsNodes)
			w.pv("a", "VOL-1")
			w.attachment("a", true)
			w.lists(listed + "@n1")
			w.expect()
			w.pv("b", listed)
			w.says(w.expect("Unlisted VOL-1"), "may be one volume")
		})
	}
}

func TestTwoVolumesThatLookAlikeAndAreBothListedHaveTheirOwnAttachments(t *testing.T) {
	w := newWorld(t, "d", listsNodes)
	w.pv("a", "VOL-1")
	w.pv("b", "vol-1")
	w.attachment("a", true)
	w.lists("vol-1@n1", "VOL-1@n1")
	w.expect("StrayPublication vol-1")
}

func TestAProvedLossStaysUntilTheVolumeIsListedAgain(t *testing.T) {
	w := newWorld(t, "d", listsNodes)
	w.pv("a", "vol-1")
	va := w.attachment("a", true)
	w.lists("vol-1@n1")
	w.expect()
	w.lists()
	w.expect("MissingVolume vol-1")
	w.api.Remove(va)
	w.expect("MissingVolume vol-1")
	w.attachment("a", false)
	w.restart()
	w.expect("MissingVolume vol-1")
	w.lists("vol-1")
	w.expect()
}

func TestALossIsFoundWhileAnAttachKeepsFailing(t *testing.T) {
	w := newWorld(t, "d", listsNodes)
	w.pv("a", "vol-1")
	w.lists("vol-1")
	w.expect()
	w.lists()
	w.attachment("a", false)
	w.expect("MissingVolume vol-1")
}

func TestAVolumeThatWasListedDuringItsAttachWasNotListedAsDetached(t *testing.T) {
	w := newWorld(t, "d", listsNodes)
	w.pv("a", "vol-1")
	va := w.attachment("a", false)
	w.lists("vol-1")
	w.expect()
	w.api.Remove(va)
	w.lists()
	w.expect("Unlisted vol-1")
}

func TestAListOfOnlyAttachedVolumesProvesNoLoss(t *testing.T) {
	w := newWorld(t, "csi.vsphere.vmware.com", listsNodes)
	w.pv("a", "vol-1")
	w.attachment("a", true)
	w.lists("vol-1@n1")
	w.expect()
	w.lists()
	w.says(w.expect("Unlisted vol-1"), "detached in the backend, or gone")
}

func TestAnIgnoredLookAlikeHidesNoLoss(t *testing.T) {
	w := newWorld(t, "d", listsNodes)
	w.pv("a", "vol-1")
	w.lists("vol-1", "staging/vol-1")
	w.expect("UnnamedVolume staging/vol-1")
	w.ignore("staging/*")
	w.expect()
	w.lists("staging/vol-1")
	w.expect("MissingVolume vol-1")
}

func TestToIgnoreTheOnlySpellingOfAVolumeMakesNoLoss(t *testing.T) {
	w := newWorld(t, "d", listsNodes)
	w.pv("a", "vol-1")
	w.lists("pool/vol-1")
	w.expect()
	w.ignore("pool/*")
	w.expect("Unlisted vol-1")
}

func TestAListThatBreaksHalfwayAfterARestartProvesNoLoss(t *testing.T) {
	w := newWorld(t, "d", listsNodes)
	w.pv("a", "vol-1")
	w.pv("b", "vol-2")
	w.lists("vol-1", "vol-2")
	w.expect()
	w.restart()
	w.change(func() { w.entries, w.refusesItsToken = []string{"vol-1"}, true })
	w.expect("Unlisted vol-2")
}

func TestALookupThatAnswersInAnotherSpellingProvesNoLoss(t *testing.T) {
	w := newWorld(t, "ebs.csi.aws.com", driver.Capabilities{Snapshot: true, ListSnapshots: true})
	w.content("monday", "pool/snap-1")
	w.change(func() { w.byID = []string{"snap-1"} })
	w.expect("Unlisted pool/snap-1")
	w.change(func() { w.byID = []string{""} })
	w.expect("MissingSnapshot pool/snap-1")
}

func TestAListOfHealthWithoutAMarkedEndIsNeitherAFailureNorARecovery(t *testing.T) {
	w := newWorld(t, "d", driver.Capabilities{ListHealth: true})
	w.pv("a", "vol-1")
	w.auditor.extras.update(findings.UnhealthyVolume, []findings.Finding{{Kind: findings.UnhealthyVolume, Handle: "vol-1"}}, nil)
	if words := w.expect("UnhealthyVolume vol-1"); strings.Contains(words, "not up to date") {
		t.Errorf("the report says %q", words)
	}
}
