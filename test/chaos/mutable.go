package main

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const (
	countRelabels = "edits of a label that a mutable key follows"

	teamKey = wellknown.ClassMutablePrefix + "team"
)

func followsTeam(class *storagev1.StorageClass) {
	class.Parameters[teamKey] = "${pvc.labels['team']:-nobody}"
}

// relabel edits the claim's label a few times in a row, perhaps back to what it was, if its class follows that.
// Await returns once the PV says that the driver has the last value, and checks that.
func (l *life) relabel() (await func() error, err error) {
	if l.habit.immediate.Parameters[teamKey] == "" {
		return func() error { return nil }, nil
	}
	var team string
	for range 1 + l.dice.IntN(3) {
		team = []string{"nobody", "red", "blue"}[l.dice.IntN(3)]
		patch := fmt.Appendf(nil, `{"metadata":{"labels":{"team":%q}}}`, team)
		claims := l.s.Client.CoreV1().PersistentVolumeClaims(l.s.Namespace)
		if _, err := claims.Patch(l.ctx, l.claim.Name, types.MergePatchType, patch, metav1.PatchOptions{}); err != nil {
			return nil, err
		}
		l.report.add(countRelabels, 1)
	}
	return func() error { return l.awaitTeam(team) }, nil
}

// awaitTeam looks again if an earlier edit of the label is still on its way.
func (l *life) awaitTeam(team string) error {
	want, seen := fmt.Sprintf(`{"values":{"team":%q}}`, team), ""
	for {
		pv, err := l.pvs.Await(l.ctx, l.pv.Name, func(pv *corev1.PersistentVolume) bool {
			return pv.Annotations[wellknown.AnnApplied] == want && pv.ResourceVersion != seen
		})
		volume, _ := l.s.Driver.Volume(l.handle())
		if err != nil {
			return fmt.Errorf("the label's value %q, where the backend has %v: %w", team, volume.MutableParameters, err)
		}
		if volume.MutableParameters["team"] == team {
			return nil
		}
		seen = pv.ResourceVersion
	}
}
