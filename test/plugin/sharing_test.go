package plugin_test

import (
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// This file tests the commands on volumes that share their storage.

const (
	sendClaimNames = "--extra-create-metadata"
	// neverTimesOut is longer than a test may take, so a purge that waits for its timeout fails it.
	neverTimesOut = "--timeout=1h"
)

// signWithoutPath suggests shared storage, and does not tell where that is.
func signWithoutPath(c *storagev1.StorageClass) { c.Parameters["export"] = "${pvc.metadata.namespace}" }

func oneHandle(c *storagev1.StorageClass) { harness.Habits(testdriver.HandleFromClaim)(c) }

// eachWayToShare runs a test with a sidecar, and a class with a trash whose claims of one name have the same storage.
func eachWayToShare(t *testing.T, test func(scenario, *storagev1.StorageClass)) {
	t.Parallel()
	for name, shares := range map[string]func(*storagev1.StorageClass){"by claim": harness.DirectoryPerClaim, "one handle": oneHandle} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t)
			s.StartSidecar(sendClaimNames)
			test(s, s.Class("shared", keepThreeDays, shares))
		})
	}
}

// fill makes a claim, and writes its PV's name to its volume.
func (s scenario) fill(name string, class *storagev1.StorageClass) *corev1.PersistentVolume {
	s.T.Helper()
	pv := s.WaitBound(s.Claim(name, class))
	s.Must(s.Driver.Write(pv.Spec.CSI.VolumeHandle, pv.Name))
	return pv
}

func (s scenario) removeClaim(name string) {
	s.T.Helper()
	claim := s.NewClaim(name, nil)
	s.Delete(claim)
	s.WaitGone(claim)
}

func (s scenario) fillAndTrash(name string, class *storagev1.StorageClass) *corev1.PersistentVolume {
	s.T.Helper()
	pv := s.fill(name, class)
	s.removeClaim(name)
	s.waitTrashed(pv)
	return pv
}

func (s scenario) expectData(pvs ...*corev1.PersistentVolume) {
	s.T.Helper()
	for _, pv := range pvs {
		if !s.Driver.Holds(pv.Spec.CSI.VolumeHandle, pv.Name) {
			s.T.Fatalf("the data of %s is lost:\n%s", pv.Name, harness.Lines(s.Driver.Destroyed(), testdriver.Destruction.String))
		}
	}
}

func (s scenario) setPolicy(pv *corev1.PersistentVolume, policy corev1.PersistentVolumeReclaimPolicy) {
	s.T.Helper()
	s.Patch(pv, `{"spec": {"persistentVolumeReclaimPolicy": "`+string(policy)+`"}}`)
}

func (s scenario) expectNoWords(r result, words ...string) {
	s.T.Helper()
	text := strings.Join(strings.Fields(r.stdout), " ")
	if i := slices.IndexFunc(words, func(part string) bool { return strings.Contains(text, part) }); i >= 0 {
		s.T.Errorf("it says %q:\n%s", words[i], r.stdout)
	}
}

// supersede leaves a PV that has served its time in the trash, and the bound PV that needs its directory.
func (s scenario) supersede(name string, class *storagev1.StorageClass) (old, next *corev1.PersistentVolume) {
	s.T.Helper()
	old, next = s.fillAndTrash(name, class), s.fill(name, class)
	s.Must(s.run("trash", "purge", old.Name, "--yes", neverTimesOut).check(stuck, "is kept, because pv/"+next.Name+" needs its storage"))
	return old, next
}

func TestARollbackThatStatusCallsCleanErasesNoClaimThatWasMadeAgain(t *testing.T) {
	s := newScenario(t)
	sidecar, class, line := s.StartSidecar(sendClaimNames), s.Class("shared", oneHandle), "status --rollback "+s.DriverName
	failing := s.Driver.Inject(testdriver.Fault{Method: testdriver.Delete, Err: status.Error(codes.Internal, "busy")})
	old := s.fill("data", class)
	s.removeClaim("data")
	s.WaitHit(failing)
	next := s.fill("data", class)
	s.WaitGone(old)
	s.says(line, fine, "rollback clean")
	sidecar.Kill()
	failing.Remove()

	// The same, as upstream's provisioner leaves it while its deletion fails.
	due := s.NewPV("due", next.Spec.CSI.VolumeHandle, func(pv *corev1.PersistentVolume) {
		pv.Annotations = map[string]string{wellknown.AnnProvisionedBy: s.DriverName}
		pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
		pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: s.Namespace, Name: "data", UID: "gone"}
	})
	s.Create(due)
	s.WaitPhase(due, corev1.VolumeReleased)
	s.says(line+" -n default", fine, "rollback NOT clean", "with them the data of another PV: "+due.Name)

	sidecar.Start()
	s.says(line, fine, "rollback clean")
	sidecar.Kill()
	s.RollBack()
	s.expectData(next)
}

func TestStatusNotesLiveVolumesThatShareTheirStorage(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar(sendClaimNames)
	class := s.Class("shared", harness.DirectoryPerClaim)
	first, other := s.fill("data", class), s.ExtraNamespace("other")
	second := s.WaitBound(s.Claim("data", class, func(c *corev1.PersistentVolumeClaim) { c.Namespace = other }))
	s.says("status --rollback -n default "+s.DriverName, fine, "rollback clean", "would erase the data of another PV too",
		first.Name, second.Name)
}

func TestASupersededVolumeIsListedExplainedAndKept(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar(sendClaimNames)
	old, next := s.supersede("data", s.Class("shared", keepThreeDays, harness.DirectoryPerClaim))
	s.says("status --rollback "+s.DriverName, fine, "rollback clean", "upstream would keep for good: "+old.Name,
		old.Name+" "+s.Namespace+"/data 1Gi Superseded")
	s.expectNoWords(s.says("explain pv/"+old.Name, waiting, "the data of pv/"+next.Name, "kubectl delete pv "+old.Name), "to Delete")

	s.Must(s.run("trash", "purge", old.Name, "--yes").check(failed, "not in the trash"))
	s.Must(s.run("trash", "keep", old.Name).check(fine, "kept for good"))
	s.expectNoWords(s.says("explain pv/"+old.Name, fine, "shares its storage with pv/"+next.Name), "to Delete")
	s.removeClaim("data")
	s.waitTrashed(next)
	s.Must(s.run("trash", "purge", next.Name, "--yes", neverTimesOut).check(stuck, "pv/"+old.Name+" needs its storage"))
	s.expectKeptForGood(old)
	s.expectData(old)
}

func TestAVolumeOverDataThatSomeoneKeptIsNeitherPurgedNorRestoredToDelete(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar(sendClaimNames)
	class := s.Class("shared", keepThreeDays, harness.DirectoryPerClaim)
	old, next := s.fillAndTrash("data", class), s.fill("data", class)
	s.setPolicy(next, corev1.PersistentVolumeReclaimRetain)
	s.removeClaim("data")
	s.Delete(next)
	s.WaitGone(next)

	s.Must(s.run("trash", "purge", old.Name, "--yes", neverTimesOut).check(stuck, "the data of pv/"+next.Name+", which is gone"))
	s.expectNoWords(s.says("explain pv/"+old.Name, fine, "the data of pv/"+next.Name+", which was removed"), "to Delete")
	s.Must(s.run("restore", old.Name).check(fine, "shares its storage with pv/"+next.Name, "Its policy stays Retain"))
	s.removeClaim("data")
	s.expectKeptForGood(old)
	s.expectData(next)
}

func TestPurgingALaterVolumeSparesTheEarlierAndRestoreSaysWhatItBringsBack(t *testing.T) {
	eachWayToShare(t, func(s scenario, class *storagev1.StorageClass) {
		first := s.fillAndTrash("data", class)
		s.expectNoWords(s.says("trash list", fine, first.Name), "cannot keep")
		later := s.fillAndTrash("data", class)
		s.says("trash list", fine, "The trash cannot keep the old data", "pv/"+first.Name+" shares it with pv/"+later.Name)
		s.says("trash list -o json", fine, `"sharesWith": [ "`+later.Name+`" ]`)
		s.says("explain pv/"+first.Name, waiting, "shares that with pv/"+later.Name, "a restore gets what is there now")

		s.Must(s.run("trash", "purge", later.Name, "--yes", neverTimesOut).check(stuck, "pv/"+first.Name+" needs its storage"))
		s.expectData(first)
		s.expectNoWrites("restore pvc/data --dry-run", fine, "would be bound to pv/"+first.Name+", with the data as it is now")
		s.expectNoWrites("restore pvc/data --dry-run -o json", fine, `"sharesWith": [ "`+later.Name+`" ]`)
		restored := s.run("restore", "pvc/data")
		s.Must(restored.check(fine, "shares its storage with pv/"+later.Name))
		s.expectNoWords(restored, "restored")
		s.expectRestored(first, "data")
		s.expectData(first)
	})
}

func TestAPurgeThatANewClaimStandsInTheWayOfSaysThatTheDataIsKept(t *testing.T) {
	eachWayToShare(t, func(s scenario, class *storagev1.StorageClass) {
		old, next := s.fillAndTrash("data", class), s.fill("data", class)
		s.Must(s.run("trash", "purge", old.Name, "--yes", neverTimesOut).check(stuck, "is kept, because pv/"+next.Name))
		s.expectData(old, next)
	})
}

func TestPurgingAllVolumesOfOnePlaceDeletesThemAll(t *testing.T) {
	eachWayToShare(t, func(s scenario, class *storagev1.StorageClass) {
		var deleted []string
		for range 3 {
			deleted = append(deleted, "pv/"+s.fillAndTrash("data", class).Name+" is deleted")
		}
		s.Must(s.run("trash", "purge", "--all", "--yes", "--timeout=2m").check(fine, deleted...))
		s.ExpectClean()
	})
}

func TestReplacingAClaimThatHasTheSameStorageErasesNothingAndSaysSo(t *testing.T) {
	eachWayToShare(t, func(s scenario, class *storagev1.StorageClass) {
		old, next := s.fillAndTrash("data", class), s.fill("data", class)
		s.expectNoWrites("restore pvc/data", failed, "would bring back no earlier data")
		s.expectNoWrites("restore pvc/data --replace", failed, "the swap brings back no earlier data", "nothing was changed")
		s.Must(s.run("restore", "pvc/data", "--replace", "--yes", "-o", "json").check(fine, `"sameStorage": true`, `"policy": "Delete"`))
		s.expectRestored(old, "data")
		s.says("status "+s.DriverName, fine, next.Name+" "+s.Namespace+"/data 1Gi ByAdministrator")

		s.removeClaim("data")
		s.waitTrashed(old)
		s.Must(s.run("trash", "purge", old.Name, "--yes", neverTimesOut).check(stuck, "pv/"+next.Name+" needs its storage"))
		s.expectData(old, next)
	})
}

func TestARestoredSupersededVolumeHasItsPolicyAndItsPeriodBack(t *testing.T) {
	s := newScenario(t)
	sidecar := s.StartSidecar(sendClaimNames)
	old, next := s.supersede("data", s.Class("shared", keepThreeDays, harness.DirectoryPerClaim))
	// The sidecar would clear stale marks too.
	sidecar.Kill()
	s.Must(s.run("restore", old.Name, "--as", "again").check(fine, "shares its storage with pv/"+next.Name))
	s.expectRestored(old, "again")
	for key, want := range map[string]string{
		wellknown.AnnDeleteAfter: "72h", wellknown.AnnRetained: "", wellknown.AnnSupersededBy: "", wellknown.AnnWaited: "",
		wellknown.AnnMarkedFor: "",
	} {
		if got := old.Annotations[key]; got != want {
			t.Errorf("%s is %q, want %q", key, got, want)
		}
	}
}

func TestARestoreUnderAnotherNameWritesThePathThatTheOldNameTold(t *testing.T) {
	s := newScenario(t)
	sidecar, class := s.StartSidecar(sendClaimNames), s.Class("shared", keepThreeDays, harness.DirectoryPerClaim)
	old := s.fillAndTrash("data", class)
	path := old.Annotations[wellknown.AnnPlace]
	sidecar.Kill()
	s.Update(old, func() { delete(old.Annotations, wellknown.AnnPlace) })
	s.Must(s.run("restore", old.Name, "--as", "renamed").check(fine, "is restored"))
	s.expectRestored(old, "renamed")
	if got := old.Annotations[wellknown.AnnPlace]; got != path || path == "" {
		t.Fatalf("the PV has the path %q, want %q", got, path)
	}

	sidecar.Start()
	next := s.fill("data", class)
	s.removeClaim("renamed")
	s.waitTrashed(old)
	s.Must(s.run("trash", "purge", old.Name, "--yes", neverTimesOut).check(stuck, "pv/"+next.Name+" needs its storage"))
	s.expectData(next)
}

func TestTheDeadlineOnACopyOfAPVCountsForNothing(t *testing.T) {
	s := newScenario(t)
	pv := s.PV("copy", func(pv *corev1.PersistentVolume) {
		pv.Annotations = map[string]string{wellknown.AnnDeleteAt: longAgo, wellknown.AnnMarkedFor: "original/gone"}
		pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: s.Namespace, Name: "data", UID: "gone"}
	})
	s.WaitPhase(pv, corev1.VolumeReleased)
	s.says("trash list", fine, "The trash has no volume")
	s.says("explain pv/"+pv.Name, fine, "the policy Retain keeps the volume")
	s.Must(s.run("restore", pv.Name).check(fine, "Its policy stays Retain"))
}

func TestAnAdoptedVolumeGetsNoPathFromNamesThatItNeverHad(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: canList}, sendClaimNames)
	byClaim := s.Class("by-claim", harness.DirectoryPerClaim)
	onShare := s.Class("on-share", harness.DirectoryPerClaim, harness.OnShare("/srv"))
	reasons := map[*storagev1.StorageClass]string{byClaim: wellknown.RetainedMaybeShared, onShare: wellknown.RetainedByAdministrator}
	for class, reason := range reasons {
		lost := s.fill("data", class)
		s.setPolicy(lost, corev1.PersistentVolumeReclaimRetain)
		s.removeClaim("data")
		s.Delete(lost)
		line := "adopt " + lost.Spec.CSI.VolumeHandle + " --class " + class.Name + " --dry-run -o yaml"
		pv := decode[corev1.PersistentVolume](s.scenario, s.says(line, fine))
		if pv.Annotations[wellknown.AnnPlace] != "" || pv.Annotations[wellknown.AnnRetained] != reason {
			t.Errorf("with class %s the PV has the annotations %v, want %s and no path", class.Name, pv.Annotations, reason)
		}
	}
}

func TestDoctorWarnsOnlyOfSharingThatNoPathDescribes(t *testing.T) {
	s := newScenario(t)
	s.Create(&storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: s.DriverName}})
	s.Class("by-claim", harness.DirectoryPerClaim)
	s.expectFindings()
	class := s.Class("unclear", signWithoutPath)
	s.says("doctor "+s.DriverName, stuck, class.Name+" may share their storage, because its parameter export has a placeholder",
		"the reclaim policy Retain")
	s.Annotate(class, wellknown.ClassRecover, "retain")
	s.expectFindings()
}
