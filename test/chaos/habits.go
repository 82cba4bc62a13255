package main

import (
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// habit is a pair of classes for whose volumes the driver shows one habit, or none.
type habit struct {
	name            string
	immediate, late *storagev1.StorageClass
	// withSource is set only for the habit "none".
	withSource *copyClass
	// shares says that namesakes share their storage.
	shares bool
	// manyNodes says that the habit shows only on a volume that is attached to several nodes.
	manyNodes bool
}

func (h habit) create(s *harness.Scenario, edits ...func(*storagev1.StorageClass)) habit {
	edits = append(edits, harness.Expandable)
	h.immediate = s.Class(h.name, edits...)
	h.late = s.Class(h.name+"-late", append(edits, harness.LateBinding)...)
	return h
}

// tags has the claim's name in the parameters of plain disks, as the classes of EBS, Azure and GCE PD do.
func tags(class *storagev1.StorageClass) {
	class.Parameters["tagSpecification_1"] = "claim={{ .PVCNamespace }}/{{ .PVCName }}"
	class.Parameters["tags"] = "claim=${pvc.metadata.name}"
	followsTeam(class)
}

func (w *world) createHabits() {
	s, trash := w.s, harness.Param(wellknown.ClassDeleteAfter, w.lease.String())
	w.noHabit.withSource = newCopyClass(s)
	w.tagged = []habit{habit{name: "tags"}.create(s, tags), habit{name: "tags-and-trash"}.create(s, tags, trash)}
	w.habits = append(w.habits, w.tagged...)
	if w.plain {
		return
	}
	w.sharing = []habit{
		habit{name: "directory-per-claim", shares: true}.create(s, harness.DirectoryPerClaim),
		habit{name: testdriver.HandleFromClaim.String(), shares: true}.create(s, harness.Habits(testdriver.HandleFromClaim)),
		habit{name: "directory-per-claim-and-trash", shares: true}.create(s, harness.DirectoryPerClaim, harness.OnShare("/srv"), trash),
		habit{name: testdriver.KeyedOnClaim.String(), shares: true}.create(s, harness.Habits(testdriver.KeyedOnClaim)),
		habit{name: "reuse-access-point", shares: true}.create(s, harness.Param(testdriver.ParamReuse, "true")),
	}
	w.habits = append(w.habits, w.sharing...)
	for _, h := range []testdriver.Habit{
		testdriver.AbortedForErrors, testdriver.AbortedWhileWorking, testdriver.UnavailableWhenFull, testdriver.RefusesInPassing,
		testdriver.FailsAfterCreating, testdriver.NamesPerZone, testdriver.MissingFromList, testdriver.ListsFirstNode,
	} {
		w.habits = append(w.habits, habit{name: h.String(), manyNodes: h == testdriver.ListsFirstNode}.create(s, harness.Habits(h)))
	}
}
