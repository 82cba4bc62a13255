package diagnose_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// withSharer adds the PV "next", which has the same handle and is bound to a claim that exists.
func withSharer(w *world) *world {
	next, claim := attached().Volumes[0], attached().Claims[0]
	next.Name, next.Spec.ClaimRef.Name, next.Spec.ClaimRef.UID = "next", "next", "next"
	claim.Name, claim.UID, claim.Spec.VolumeName = "next", "next", "next"
	w.pv.Spec.CSI.VolumeHandle, next.Spec.CSI.VolumeHandle = "one", "one"
	w.Volumes, w.Claims = append(w.Volumes, next), append(w.Claims, claim)
	w.pv, w.claim = &w.Volumes[0], &w.Claims[0]
	return w
}

func markedFor(w *world, other string) *world {
	w.pv.Annotations[wellknown.AnnRetained], w.pv.Annotations[wellknown.AnnSupersededBy] = wellknown.RetainedSuperseded, other
	w.pv.Annotations[wellknown.AnnMarkedFor] = "vol/data"
	w.Exists[diagnose.Ref{Kind: diagnose.Volumes, Name: "removed"}] = false
	return w
}

func supersededBy(other string) *world {
	w := markedFor(retained(""), other)
	w.pv.Annotations[wellknown.AnnWaited] = "0"
	return w
}

func edited(w *world, edit func(*world)) *world {
	edit(w)
	return w
}

func aCopy(w *world) { w.pv.UID = "copy" }
func setToDelete(w *world) {
	w.pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
}

func TestARollbackIsNotCleanWhileUpstreamWouldEraseNeededData(t *testing.T) {
	const erases = "with them the data of another PV: vol"
	claimUnread := func(w *world) { w.Claims = w.Claims[1:] }
	claimGone := func(w *world) {
		claimUnread(w)
		w.Exists[diagnose.Ref{Kind: diagnose.Claims, Namespace: "shop", Name: "data"}] = false
	}
	lateNamesake := func(w *world) {
		w.pv.Annotations[wellknown.AnnDelayed], w.pv.Annotations[wellknown.AnnMayShare] = "delete-after", "true"
		w.Volumes[1].Spec.CSI.VolumeHandle, w.Volumes[1].Spec.ClaimRef.Name = "two", "data"
		w.Volumes[1].Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	}
	for name, tc := range map[string]struct {
		world *world
		clean bool
		says  string
	}{
		"due, and alone":              {released(), true, ""},
		"due, and needed":             {withSharer(released()), false, erases},
		"both in use":                 {withSharer(attached()), true, "of another PV too: vol, next"},
		"its claim is gone":           {edited(withSharer(attached()), claimGone), false, erases},
		"its claim was made again":    {edited(withSharer(attached()), func(w *world) { w.claim.UID = "new" }), false, erases},
		"its claim is going":          {edited(withSharer(attached()), func(w *world) { w.terminate(w.claim) }), false, erases},
		"its claim is unread":         {edited(withSharer(attached()), claimUnread), false, "could not be read: vol"},
		"superseded":                  {withSharer(supersededBy("next")), true, "keep for good: vol"},
		"superseded, and set back":    {edited(withSharer(supersededBy("next")), setToDelete), false, erases},
		"purged over data that stays": {edited(markedFor(trashed(), "removed"), setToDelete), false, erases},
		"late, with a namesake":       {edited(withSharer(released()), lateNamesake), false, erases},
	} {
		got := diagnose.Summarize(&tc.world.ClusterState, "other").Drivers[0].Rollback
		if got.Clean != tc.clean || !strings.Contains(fmt.Sprint(got), tc.says) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

func TestSharedStorageIsExplainedWithoutAdviceToDeleteIt(t *testing.T) {
	unread := func(w *world) { w.Unread[diagnose.Volumes] = "forbidden" }
	for name, tc := range map[string]struct {
		world              *world
		code, says, listed string
	}{
		"waiting":                {withSharer(supersededBy("next")), "Superseded", "data of pv/next too", "Superseded"},
		"left":                   {supersededBy("removed"), "Retained", "data of pv/removed, which was removed", "Superseded"},
		"in the trash":           {withSharer(markedFor(trashed(), "next")), "InTrash", "shares that with pv/next", ""},
		"the same, yet unmarked": {withSharer(trashed()), "InTrash", "cannot keep its old data apart", ""},
		"retained by its owner":  {withSharer(retained("")), "Retained", "shares its storage with pv/next", ""},
		"other PVs are unread":   {edited(retained(""), unread), "Retained", "restore vol", ""},
		"a copy of a superseded": {edited(supersededBy("removed"), aCopy), "Retained", "policy Retain keeps the volume", ""},
		"a copy with a deadline": {edited(markedFor(trashed(), "next"), aCopy), "Retained", "policy Retain keeps the volume", ""},
	} {
		report, _ := diagnose.Explain(&tc.world.ClusterState, diagnose.Ref{Kind: diagnose.Volumes, Name: "vol"})
		text := fmt.Sprint(report.Findings)
		if len(report.Findings) != 1 || report.Findings[0].Code != tc.code || !strings.Contains(text, tc.says) ||
			strings.Contains(text, "to Delete") {
			t.Errorf("%s: %s", name, text)
		}
		listed := ""
		for _, r := range diagnose.Summarize(&tc.world.ClusterState, "").Drivers[0].Retained {
			listed += r.Reason
		}
		if listed != tc.listed {
			t.Errorf("%s: status lists it as %q, want %q", name, listed, tc.listed)
		}
	}
}
