package main

import (
	"slices"
	"sync/atomic"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const (
	// paramWithSource marks the requests of the class that sets place-with-source, which itself never reaches the driver.
	paramWithSource = "withSource"
	countWithSource = "calls for copies that follow their source"
)

// copyClass binds late, and makes copies where their source is.
type copyClass struct {
	*storagev1.StorageClass
	// copies counts those of every class. Dice could leave a short run without one of this class.
	copies atomic.Int64
}

func newCopyClass(s *harness.Scenario) *copyClass {
	return &copyClass{StorageClass: s.Class("with-source", harness.LateBinding, harness.WithSource, harness.Param(paramWithSource, "true"))}
}

// newCopy is a claim that is filled from this life's volume, or from its snapshot. Every other one has to
// be made where that is, and has a node in another zone selected.
func (l *life) newCopy(name string, source func(*corev1.PersistentVolumeClaim)) *corev1.PersistentVolumeClaim {
	class := l.noHabit.withSource
	if class.copies.Add(1)%2 == 0 {
		return l.s.NewClaim(name, l.habit.immediate, source, harness.Size(grownSize))
	}
	home := l.s.Driver.PlaceOf(l.handle())[l.s.ZoneKey]
	elsewhere := slices.IndexFunc(l.nodes, func(node *corev1.Node) bool { return node.Labels[l.s.ZoneKey] != home })
	return l.s.NewClaim(name, class.StorageClass, source, harness.Size(grownSize), harness.OnNode(l.nodes[elsewhere]))
}

// judgeCopies looks at every call for such a claim, also at those that failed.
func (w *world) judgeCopies() {
	for _, call := range w.s.Driver.Calls(testdriver.Create) {
		request, _ := call.Request.(*csi.CreateVolumeRequest)
		if request.GetParameters()[paramWithSource] == "" {
			continue
		}
		w.report.add(countWithSource, 1)
		if w.s.Driver.IsDistantCopy(call) {
			w.report.problem(unsafe, "volume %s of claim %s was asked for outside its source's place, in %v",
				request.Name, w.claimOf(call), request.AccessibilityRequirements.GetRequisite())
		}
	}
}
