package trash_test

import (
	"strings"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/places"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/trash"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/canned"
)

type (
	volume  = corev1.PersistentVolume
	objects = []canned.Object
)

func with(pv *volume, edit func(*volume)) *volume {
	edit(pv)
	return pv
}

func annotated(pv *volume, key, value string) *volume {
	return with(pv, func(pv *volume) { pv.Annotations[key] = value })
}

// bound returns a PV of claim shop/data. All have one handle.
func bound(name string) *volume {
	pv := &volume{ObjectMeta: metav1.ObjectMeta{Name: name, UID: "pv", ResourceVersion: "7", Annotations: map[string]string{}}}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "x.io", VolumeHandle: "disk"}
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "shop", Name: "data", UID: "claim"}
	pv.Spec.PersistentVolumeReclaimPolicy, pv.Status.Phase = corev1.PersistentVolumeReclaimDelete, corev1.VolumeBound
	return pv
}

func due(name string) *volume {
	return with(bound(name), func(pv *volume) { pv.Status.Phase = corev1.VolumeReleased })
}

func kept(name string) *volume {
	return with(due(name), func(pv *volume) { pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain })
}

func trashed(name string) *volume {
	return annotated(kept(name), wellknown.AnnDeleteAt, "2100-01-01T00:00:00Z")
}

func purged(name string) *volume {
	return annotated(kept(name), wellknown.AnnDeleteAt, "1999-01-01T00:00:00Z")
}

func supersededBy(name, others string) *volume {
	pv := annotated(kept(name), wellknown.AnnRetained, wellknown.RetainedSuperseded)
	return annotated(annotated(pv, wellknown.AnnWaited, "1h"), wellknown.AnnSupersededBy, others)
}

func terminating(pv *volume) *volume {
	return with(pv, func(pv *volume) { pv.DeletionTimestamp = new(metav1.Now()) })
}

func changed(pv *volume, change mark.Change) *volume {
	for key, value := range change {
		delete(pv.Annotations, key)
		if value != nil {
			pv.Annotations[key] = *value
		}
	}
	return pv
}

// expectError takes a part of the message, or "" for no error.
func expectError(t *testing.T, err error, says string) {
	t.Helper()
	if (err == nil) != (says == "") || err != nil && !strings.Contains(err.Error(), says) {
		t.Errorf("got the error %v, want %q", err, says)
	}
}

func TestATargetMeansOnePVThatTheCommandTakes(t *testing.T) {
	byName, byClaim := diagnose.Ref{Kind: diagnose.Volumes, Name: "a"}, diagnose.Ref{Kind: diagnose.Claims, Namespace: "shop", Name: "data"}
	ofLogs := with(trashed("b"), func(pv *volume) { pv.Spec.ClaimRef.Name = "logs" })
	elsewhere := with(trashed("c"), func(pv *volume) { pv.Spec.ClaimRef.Namespace = "other" })
	unclaimed := with(trashed("a"), func(pv *volume) { pv.Spec.ClaimRef = nil })
	for name, tc := range map[string]struct {
		objects objects
		target  diagnose.Ref
		takes   trash.Takes
		says    string
	}{
		"a PV in the trash":             {objects{trashed("a")}, byName, cluster.IsTrashed, ""},
		"a PV in use":                   {objects{bound("a")}, byName, trash.CanKeep, "it is Bound"},
		"a deadline without a claimRef": {objects{unclaimed}, byName, trash.CanKeep, "not in the trash"},
		"a superseded PV can be kept":   {objects{supersededBy("a", "b")}, byName, trash.CanKeep, ""},
		"but has no deadline to change": {objects{supersededBy("a", "b")}, byName, cluster.IsTrashed, "not in the trash"},
		"a claim, among others":         {objects{trashed("a"), ofLogs, elsewhere, bound("d"), kept("e")}, byClaim, cluster.IsTrashed, ""},
		"a claim with two volumes":      {objects{trashed("a"), trashed("b")}, byClaim, cluster.IsTrashed, "has had 2 volumes"},
		"a claim with none":             {objects{kept("a"), ofLogs, elsewhere}, byClaim, cluster.IsTrashed, "has no volume of pvc/data"},
	} {
		t.Run(name, func(t *testing.T) {
			pv, err := trash.Find(t.Context(), (&canned.API{Objects: tc.objects}).Client(), tc.target, tc.takes)
			expectError(t, err, tc.says)
			if err == nil && pv.Name != "a" {
				t.Errorf("got pv/%s", pv.Name)
			}
		})
	}
}

func TestAKeptVolumeIsNoLongerLeavingAndStillTellsWhatItKnew(t *testing.T) {
	for name, tc := range map[string]struct {
		pv                   *volume
		period, sharer, says string
	}{
		"from the trash":              {trashed("a"), "", "", ""},
		"superseded after its wait":   {supersededBy("a", "b"), "1h", "b", ""},
		"a deleted PV in the trash":   {terminating(trashed("a")), "", "", "restore pv/a` saves it"},
		"a deleted PV that is not so": {terminating(supersededBy("a", "b")), "", "", "cannot be kept"},
	} {
		t.Run(name, func(t *testing.T) {
			change, err := trash.Keep(tc.pv)
			if expectError(t, err, tc.says); err != nil {
				return
			}
			pv := changed(tc.pv, change)
			isKept := !mark.IsLeaving(pv) && pv.Annotations[wellknown.AnnRetained] == wellknown.RetainedByAdministrator
			if !isKept || pv.Annotations[wellknown.AnnDeleteAfter] != tc.period || strings.Join(places.Marked(pv), ",") != tc.sharer {
				t.Errorf("it is left with %v", pv.Annotations)
			}
		})
	}
}

func TestADeadlineMovesFromItselfOrFromThePresent(t *testing.T) {
	// In the bubble it is midnight on 1 January 2000.
	synctest.Test(t, func(t *testing.T) {
		for name, tc := range map[string]struct {
			change         trash.Change
			deadline, want string
		}{
			"one that lies ahead":       {trash.Extend(time.Hour), "2000-01-02T01:00:00+01:00", "2000-01-02T01:00:00Z"},
			"one that has passed":       {trash.Extend(time.Hour), "1999-01-01T00:00:00Z", "2000-01-01T01:00:01Z"},
			"one that cannot be read":   {trash.Extend(time.Hour), "soon", "2000-01-01T01:00:01Z"},
			"a purge allows for clocks": {trash.Purge, "2000-01-02T00:00:00Z", "1999-12-31T23:00:00Z"},
		} {
			pv := annotated(kept("a"), wellknown.AnnDeleteAt, tc.deadline)
			change, err := tc.change(pv)
			if got := mark.Of(changed(pv, change)).Deadline; err != nil || got != tc.want || len(change) != 1 {
				t.Errorf("%s: got %s from %d changes and the error %v, want %s", name, got, len(change), err, tc.want)
			}
		}
	})
}

func TestAChangeReachesOnlyThePVThatWasShown(t *testing.T) {
	for name, tc := range map[string]struct {
		now  *volume
		says string
	}{
		"it is as it was":           {trashed("a"), ""},
		"its deadline has won":      {due("a"), "not in the trash"},
		"it was restored":           {bound("a"), "not in the trash"},
		"and was deleted once more": {with(trashed("a"), func(pv *volume) { pv.Spec.ClaimRef.UID = "second" }), "another claim"},
		"another PV has its name":   {with(trashed("a"), func(pv *volume) { pv.UID = "second" }), "another claim"},
	} {
		t.Run(name, func(t *testing.T) {
			api := &canned.API{Objects: objects{tc.now}}
			_, err := trash.Apply(t.Context(), api.Client(), trashed("a"), cluster.IsTrashed, trash.Purge)
			expectError(t, err, tc.says)
			isConditional := len(api.Writes) == 1 && strings.Contains(api.Writes[0].Body, `"resourceVersion":"7"`)
			if tc.says == "" && !isConditional || tc.says != "" && len(api.Writes) > 0 {
				t.Errorf("got the writes %v", api.Writes)
			}
		})
	}
}

func TestAPurgeSaysDeletedOnlyIfNoOtherPVKeepsTheData(t *testing.T) {
	spared := annotated(kept("a"), wellknown.AnnRetained, wellknown.RetainedMaybeShared)
	for name, tc := range map[string]struct {
		before []volume
		now    objects
		fate   trash.Fate
		other  string
	}{
		"the sidecar has yet to act":          {nil, objects{purged("a")}, trash.Waiting, ""},
		"the driver has yet to answer":        {nil, objects{due("a")}, trash.Waiting, ""},
		"it is gone":                          {nil, nil, trash.Deleted, ""},
		"a claim got the storage afterwards":  {nil, objects{bound("b")}, trash.Deleted, ""},
		"a PV had it, and stays":              {[]volume{*bound("b")}, objects{bound("b")}, trash.Inherited, "b"},
		"a PV had it, and stays in the trash": {[]volume{*trashed("b")}, objects{trashed("b")}, trash.Inherited, "b"},
		"a PV had it, and was purged too":     {[]volume{*trashed("b")}, objects{purged("b")}, trash.Deleted, ""},
		"it is kept for a sign":               {nil, objects{spared}, trash.Spared, ""},
		"it waits for a PV in use":            {nil, objects{supersededBy("a", "b"), bound("b")}, trash.Superseded, "b"},
		"it waits for one that is due":        {nil, objects{supersededBy("a", "b"), due("b")}, trash.Waiting, ""},
		"it waits for one that waits":         {nil, objects{supersededBy("a", "b"), supersededBy("b", "c"), bound("c")}, trash.Superseded, "c"},
		"two wait for each other":             {nil, objects{supersededBy("a", "b"), supersededBy("b", "a")}, trash.Waiting, ""},
		"it waits for one that was removed":   {nil, objects{supersededBy("a", "b")}, trash.Left, "b"},
	} {
		volumes := (&canned.API{Objects: tc.now}).Client().CoreV1().PersistentVolumes()
		watcher := trash.Watcher{Volumes: volumes, Before: places.New(tc.before, nil, time.Now())}
		got, err := watcher.Await(t.Context(), purged("a"), time.Time{})
		if want := (trash.Outcome{Fate: tc.fate, Other: tc.other}); err != nil || got != want {
			t.Errorf("%s: got %+v and the error %v, want %+v", name, got, err, want)
		}
	}
}
