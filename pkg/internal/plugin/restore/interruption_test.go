package restore

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/canned"
)

// applied returns a PV with the annotations of the patches that it was sent.
func applied(t *testing.T, pv *volume, api *canned.API) *volume {
	t.Helper()
	for _, write := range api.Writes {
		if write.Request == "patch persistentvolumes/"+pv.Name {
			pv = mark.Change(patchOf(t, write).Metadata.Annotations).AppliedTo(pv)
		}
	}
	return pv
}

// fromTrash returns pv/old as a restore has reserved it.
func fromTrash(t *testing.T, req Request) *volume {
	t.Helper()
	pv := with(trashed("old"), func(pv *volume) { pv.UID = "original" })
	p, api := mustPlan(t, objects{pv}, req)
	expectError(t, p.reserve(t.Context()), "")
	return with(applied(t, pv, api), func(pv *volume) { pv.Spec.ClaimRef.Name, pv.Spec.ClaimRef.UID = p.Claim, "" })
}

// cancelled takes the last step of a cancellation, and returns what it says.
func cancelled(t *testing.T, pv *volume) string {
	t.Helper()
	pv.Spec.ClaimRef.UID = "deleted"
	p, _ := mustPlan(t, objects{pv}, Request{Cancel: true})
	expectError(t, p.Run(t.Context()), "")
	return strings.Join(p.Notes, " ")
}

func TestACancellationDeletesNoClaimWhoseVolumeARestoreCanStillSetToDelete(t *testing.T) {
	pv, claim := reserved("old", "a"), restoring("a", "old")
	cancel, api := mustPlan(t, objects{pv, claim}, Request{Cancel: true})
	api.Fails = map[string]int{"patch persistentvolumes": http.StatusConflict}
	_, _ = cancel.stepBack(t.Context())
	expectWrites(t, api, patchOld)

	api.Fails, api.Writes = nil, nil
	_, err := cancel.stepBack(t.Context())
	expectError(t, err, "")
	expectWrites(t, api, patchOld, deleteClaim)

	racing, racingAPI := mustPlan(t, objects{pv, claim}, Request{})
	racingAPI.Objects = objects{applied(t, pv, api)}
	_, err = racing.restorePolicy(t.Context(), claim, claim)
	expectError(t, err, "someone else")
	expectWrites(t, racingAPI)
}

func TestACancellationNeverSetsTheSwappedOutVolumeToDelete(t *testing.T) {
	swapped := with(bound("new", "stranger"), func(pv *volume) { pv.Spec.PersistentVolumeReclaimPolicy = retains })
	pv := with(reserved("old", "deleted"), func(pv *volume) { pv.Status.Phase = corev1.VolumeReleased })
	all := objects{pv, annotated(swapped, wellknown.AnnReplacedBy, "old/Delete"), holder("stranger", "new")}
	p, api := mustPlan(t, all, Request{Cancel: true})
	expectError(t, p.Run(t.Context()), "")
	expectWrites(t, api, patchOld)
	if !strings.Contains(strings.Join(p.Notes, " "), "kubectl patch pv new") {
		t.Errorf("got the notes %q", p.Notes)
	}
}

func TestOnlyAVolumeThatNoClaimHasHadSinceGetsItsDeadlineBack(t *testing.T) {
	hadClaim := func(pv *volume) { pv.Spec.ClaimRef.UID = "later" }
	for name, tc := range map[string]struct {
		since func(*testing.T, *volume) *volume
		want  string
	}{
		"nothing has happened": {func(_ *testing.T, pv *volume) *volume { return pv }, "until 2100"},
		"it is a backup's copy": {func(_ *testing.T, pv *volume) *volume {
			return with(pv, func(pv *volume) { pv.UID = "copy" })
		}, "no deadline"},
		"a claim has come and gone": {func(t *testing.T, pv *volume) *volume {
			p, api := mustPlan(t, objects{with(pv, hadClaim)}, Request{Cancel: true})
			_, _ = p.stepBack(t.Context())
			return applied(t, pv, api)
		}, "no deadline"},
		"a second run has reserved it again": {func(t *testing.T, pv *volume) *volume {
			p, api := mustPlan(t, objects{with(pv, hadClaim)}, Request{})
			expectError(t, p.reserveAgain(t.Context()), "")
			return applied(t, pv, api)
		}, "no deadline"},
	} {
		t.Run(name, func(t *testing.T) {
			if got := cancelled(t, tc.since(t, fromTrash(t, Request{}))); !strings.Contains(got, tc.want) {
				t.Errorf("got %q, want %q", got, tc.want)
			}
		})
	}
}

func TestAPVInTheTrashIsNoRivalWhateverARestoreLeftOnIt(t *testing.T) {
	p, api := mustPlan(t, objects{trashed("old"), annotated(trashed("other"), wellknown.AnnRestoring, "deleted")}, Request{})
	expectError(t, p.releaseRivals(t.Context(), false), "")
	expectWrites(t, api)
}

func TestOfTwoRestoresForOneNameTheLaterInTheAlphabetGivesWay(t *testing.T) {
	waiting := func(name string) *volume {
		return with(reserved(name, "deleted"), func(pv *volume) { pv.Status.Phase = corev1.VolumeReleased })
	}
	for rival, tc := range map[string]struct{ undone, says string }{"new": {"old", "has just reserved pv/new"}, "other": {"other", ""}} {
		p, api := mustPlan(t, objects{trashed("old")}, Request{})
		api.Objects = objects{waiting("old"), waiting(rival)}
		expectError(t, p.releaseRivals(t.Context(), true), tc.says)
		expectWrites(t, api, "patch persistentvolumes/"+tc.undone)
	}
}

func TestAnInterruptedRestoreUnderAnotherNameBelongsToItsOldClaim(t *testing.T) {
	ofLogs := with(trashed("logs"), func(pv *volume) { pv.Spec.ClaimRef.Name = "logs" })
	c, _ := clusterOf(objects{fromTrash(t, Request{Name: "tmp"}), ofLogs})
	for _, tc := range []struct{ claim, as, want string }{{"data", "tmp", "old"}, {"data", "", "old"}, {"logs", "tmp", "logs"}} {
		if got, err := c.VolumeOf(t.Context(), "shop", tc.claim, Request{Name: tc.as}); got != tc.want {
			t.Errorf("%+v: got pv/%s, %v", tc, got, err)
		}
	}
}

func TestAVolumeThatUpstreamMayHaveErasedMayBeGone(t *testing.T) {
	lease := func(holder string) *coordinationv1.Lease {
		return &coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Namespace: "storage", Name: "x-io"},
			Spec:       coordinationv1.LeaseSpec{HolderIdentity: &holder},
		}
	}
	for name, tc := range map[string]struct {
		leases objects
		want   bool
	}{
		"Outrigger was the last to lead": {objects{lease("csi-0-outrigger-1")}, false},
		"upstream has taken over":        {objects{lease("upstream")}, true},
		"nothing tells":                  {nil, true},
	} {
		p, _ := mustPlan(t, append(tc.leases, annotated(released("old"), wellknown.AnnDeleteAfter, "1h")), Request{})
		if p.MayBeGone != tc.want {
			t.Errorf("%s: MayBeGone is %t", name, p.MayBeGone)
		}
	}
}

func TestTheDoubtAboutAVolumeStaysUntilTheLastWrite(t *testing.T) {
	pv := annotated(reserved("old", "a"), wellknown.AnnMaybeDeleted, "true")
	p, api := mustPlan(t, objects{pv, restoring("a", "old")}, Request{})
	expectError(t, p.Run(t.Context()), "")
	expectWrites(t, api, "patch persistentvolumeclaims/data", "patch persistentvolumeclaims/data", patchOld)

	api.Fails = map[string]int{"patch persistentvolumes": http.StatusServiceUnavailable}
	expectError(t, p.Run(t.Context()), "may be gone")
}

func TestAResumedRescueDoubtsAVolumeThatCouldBeErasedMeanwhile(t *testing.T) {
	inUse := objects{terminating(bound("old", "a")), holder("a", "old")}
	for name, tc := range map[string]struct {
		before, after objects
		want          bool
	}{
		"it was Delete, and its claim has gone": {inUse, nil, true},
		"its claim is still there":              {inUse, objects{holder("a", "old")}, false},
		"it was Retain":                         {objects{terminating(trashed("old"))}, nil, false},
	} {
		t.Run(name, func(t *testing.T) {
			first, api := mustPlan(t, tc.before, Request{})
			api.Fails = map[string]int{"create persistentvolumes": http.StatusServiceUnavailable}
			expectError(t, first.reserve(t.Context()), "has to be made again")
			standIn := &volume{}
			expectError(t, json.Unmarshal([]byte(api.Writes[0].Body), standIn), "")

			second, api := mustPlan(t, append(tc.after, standIn), Request{})
			api.Fails = map[string]int{"create persistentvolumes": http.StatusServiceUnavailable}
			expectError(t, second.Run(t.Context()), "to finish")
			if isNoted := strings.Contains(api.Writes[0].Body, wellknown.AnnMaybeDeleted); second.MayBeGone != tc.want || isNoted != tc.want {
				t.Errorf("MayBeGone is %t, and it creates %s", second.MayBeGone, api.Writes[0].Body)
			}
		})
	}
}

func TestASecondRunHasNoPVWaitForAStandInThatIsGone(t *testing.T) {
	unbound := with(reserved("old", "deleted"), func(pv *volume) { pv.Status.Phase = corev1.VolumeReleased })
	for cancel, all := range map[bool]objects{false: {reserved("old", "a"), restoring("a", "old")}, true: {unbound}} {
		waiting := supersededBy("earlier", standInName("old"))
		p, api := mustPlan(t, append(all, waiting), Request{Cancel: cancel})
		expectError(t, p.Run(t.Context()), "")
		if got := applied(t, waiting, api).Annotations[wellknown.AnnSupersededBy]; got != "old" {
			t.Errorf("with cancel %t it waits for %s", cancel, got)
		}
	}
}
