package plugin_test

import (
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// retain leaves a released PV as Outrigger does when it keeps a volume.
func (s scenario) retain(name, reason string) *corev1.PersistentVolume {
	pv := s.PV(name, func(pv *corev1.PersistentVolume) {
		pv.Annotations = map[string]string{wellknown.AnnRetained: reason}
		pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: s.Namespace, Name: name, UID: "gone"}
	})
	s.WaitPhase(pv, corev1.VolumeReleased)
	return pv
}

func TestRetainedVolumesAreListedAndExplained(t *testing.T) {
	s := newScenario(t)
	shared, used := s.retain("shared", wellknown.RetainedMaybeShared), s.retain("used", wellknown.RetainedMaybeUsed)
	s.says("status --rollback "+s.DriverName, fine, "volumes 2 Released", "rollback clean", "RETAINED CLAIM SIZE REASON",
		shared.Name+" "+s.Namespace+"/shared 1Gi MaybeShared", used.Name+" "+s.Namespace+"/used 1Gi MaybeUsed")

	type row struct{ Volume, Claim, Size, Reason string }
	got := decode[struct{ Drivers []struct{ Retained []row } }](s, s.says("status -o json "+s.DriverName, fine)).Drivers[0].Retained
	want := []row{{shared.Name, s.Namespace + "/shared", "1Gi", "MaybeShared"}, {used.Name, s.Namespace + "/used", "1Gi", "MaybeUsed"}}
	if !slices.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}

	expectNoAdviceToDelete := func(r result) {
		t.Helper()
		if strings.Contains(r.stdout, "Delete") {
			t.Errorf("deleting is advised:\n%s", r.stdout)
		}
	}
	expectNoAdviceToDelete(s.says("explain pv/"+shared.Name, fine, "may share its storage"))
	expectNoAdviceToDelete(s.says("explain pvc/shared", fine, "may share its storage"))
	s.says("explain pv/"+used.Name, fine, "may hold data", "set the policy to Delete")
	s.Claim("used", nil, unmatched)
	expectNoAdviceToDelete(s.says("explain pv/"+used.Name, fine, "There is another pvc/used"))
}

func TestAVolumeRestoredUnderAnotherNameStaysRetainedIfItMayShareItsStorage(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar("--extra-create-metadata")
	class := s.Class("shared", keepThreeDays, signWithoutPath)
	first := s.Claim("data", class)
	pv := s.WaitBound(first)
	s.Delete(first)
	s.waitTrashed(pv)
	s.WaitBound(s.Claim("data", class))

	s.Must(s.run("restore", pv.Name, "--as", "recovered").check(fine, "is restored", "Its policy stays Retain"))
	s.Delete(s.NewClaim("recovered", nil))
	s.says("status "+s.DriverName, fine, pv.Name+" "+s.Namespace+"/recovered 1Gi MaybeShared")
	if calls := s.Driver.Count(testdriver.Delete); calls > 0 {
		t.Errorf("DeleteVolume was called %d times", calls)
	}
}
