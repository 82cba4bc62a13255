package datasource

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster/clustertest"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// fakeRecords says whether a record in memory, or one in the stored journal, copies from any source.
type fakeRecords struct {
	open, stored bool
	err          error
}

func (r fakeRecords) CopyOf(translate.Source) string {
	if r.open {
		return "pvc-clone"
	}
	return ""
}

func (r fakeRecords) ConfirmNoCopy(context.Context, translate.Source) (bool, error) {
	return !r.stored, r.err
}

func TestWhenAProtectedSourceIsReleased(t *testing.T) {
	const claim, snapshot = translate.KindClaim, translate.KindSnapshot
	type edits = []func(*world)
	bound := func(w *world) { w.claim.Spec.VolumeName = "copy" }
	deleted := func(w *world) { deleteHeld(w.snapshot, wellknown.FinalizerSnapshotSource) }
	emptied := func(w *world) { w.content.SetName("other") }
	anothersSnapshot := func(w *world) { set(w.content, "spec", "driver", "other") }
	anothersClaim := func(w *world) { w.origin.Annotations, w.pv.Spec.CSI.Driver = nil, "other" }
	for name, tc := range map[string]struct {
		kind     string
		edits    edits
		records  fakeRecords
		released bool
	}{
		"a claim waits for its clone":          {claim, nil, fakeRecords{}, false},
		"the clone is bound":                   {claim, edits{bound}, fakeRecords{}, true},
		"its record is open":                   {claim, edits{bound}, fakeRecords{open: true}, false},
		"its record is still stored":           {claim, edits{bound}, fakeRecords{stored: true}, false},
		"the journal cannot tell":              {claim, edits{bound}, fakeRecords{err: errors.New("no answer")}, false},
		"the claim is another driver's":        {claim, edits{bound, anothersClaim}, fakeRecords{}, false},
		"a claim waits for its restore":        {snapshot, nil, fakeRecords{}, false},
		"the restore is bound":                 {snapshot, edits{bound}, fakeRecords{}, true},
		"the snapshot is another driver's":     {snapshot, edits{bound, anothersSnapshot}, fakeRecords{}, false},
		"a record names a deleted snapshot":    {snapshot, edits{bound, deleted}, fakeRecords{open: true}, false},
		"and its content is gone":              {snapshot, edits{bound, deleted, emptied}, fakeRecords{open: true}, true},
		"the content is gone, and it lives on": {snapshot, edits{bound, emptied}, fakeRecords{open: true}, false},
	} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(tc.kind)
			for _, edit := range tc.edits {
				edit(w)
			}
			api, source := w.serve(t), *Of(w.claim)
			isProtected := func() bool {
				if tc.kind == snapshot {
					return api.Get(w.snapshot) && slices.Contains(w.snapshot.GetFinalizers(), wellknown.FinalizerSnapshotSource)
				}
				return api.Get(w.origin) && slices.Contains(w.origin.Finalizers, wellknown.FinalizerCloneSource)
			}
			env := &role.Env{Cluster: clustertest.New(t, api, driverName, "persistentvolumeclaims", "persistentvolumes")}
			env.Driver = w.resolver.Driver
			p := NewProtector(env, tc.records, 1)
			if err := p.Protect(t.Context(), source); err != nil || !isProtected() {
				t.Fatalf("%s: it is not protected: %v", name, err)
			}
			err := p.release(t.Context(), source)
			if isProtected() == tc.released {
				t.Errorf("%s: want released to be %t; the error is %v", name, tc.released, err)
			}
		})
	}
}
