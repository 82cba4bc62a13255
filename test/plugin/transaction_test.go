package plugin_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// interrupted runs a restore whose writes fail for good after the first few, and reports whether it needed more.
func (s scenario) interrupted(writes int, args ...string) bool {
	s.T.Helper()
	api, viaProxy := s.proxied()
	cut := api.Inject(proxy.Fault{Match: isRealWrite, Skip: writes, Status: http.StatusServiceUnavailable})
	r := s.run(append([]string{"restore", viaProxy}, args...)...)
	if cut.Hits() == 0 {
		s.Must(r.check(fine))
	}
	return cut.Hits() > 0
}

func (s scenario) expectNoRestoreUnderWay() {
	s.T.Helper()
	for _, pv := range s.PVs() {
		if pv.Annotations[wellknown.AnnRestoring] != "" || pv.Annotations[wellknown.AnnStandsInFor] != "" {
			s.T.Errorf("a restore still holds %+v", pv)
		}
	}
}

func TestARestoreIsFinishedAfterAnInterruptionAtAnyWrite(t *testing.T) {
	t.Parallel()
	for name, accident := range map[string]func(scenario, *corev1.PersistentVolumeClaim, *corev1.PersistentVolume){
		"the PV is deleted": func(s scenario, _ *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) { s.Delete(pv) },
		"both are deleted": func(s scenario, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
			s.Delete(pv, claim)
			s.waitTrashed(pv)
		},
		"the name is taken": func(s scenario, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) {
			s.Delete(claim)
			s.waitTrashed(pv)
			s.WaitBound(s.Claim(claim.Name, s.NewClass("careful")))
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newScenario(t)
			s.StartSidecar()
			class := s.Class("careful", keepThreeDays)
			for writes, wasCut := 1, true; wasCut; writes++ {
				claim := s.Claim(fmt.Sprint("data-", writes), class)
				pv := s.WaitBound(claim)
				accident(s, claim, pv)
				if wasCut = s.interrupted(writes, "pvc/"+claim.Name, "--replace", "--yes"); wasCut {
					s.Must(s.run("restore", "pvc/"+claim.Name, "--replace", "--yes").check(fine, "is restored"))
				}
				s.expectRestored(pv, claim.Name)
				s.expectIntact(claim, pv.Spec.CSI.VolumeHandle, corev1.PersistentVolumeReclaimDelete)
			}
			s.expectNoRestoreUnderWay()
			if n := s.Driver.Count(testdriver.Delete); n > 0 {
				t.Errorf("%d calls of DeleteVolume", n)
			}
		})
	}
}

func TestAReplacementIsCancelledAfterAnyWriteBeforeThePolicyIsBack(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	class := s.Class("plain")
	// They reserve the PV, retain the other, delete its claim, create the new one and give that the old labels.
	for writes := 1; writes <= 5; writes++ {
		name := fmt.Sprint("data-", writes)
		old, successor := s.trash(name), s.Claim(name, class)
		deadline, handle := old.Annotations[wellknown.AnnDeleteAt], s.WaitBound(successor).Spec.CSI.VolumeHandle
		s.interrupted(writes, old.Name, "--replace", "--yes")
		cancelled := s.run("restore", old.Name, "--cancel")
		if writes < 4 {
			s.Must(cancelled.check(fine, "is cancelled", "back in the trash until "+deadline))
			s.waitTrashed(old)
		} else {
			s.Must(cancelled.check(fine, "is cancelled", "no deadline"))
			s.expectKeptForGood(old)
		}
		policy := corev1.PersistentVolumeReclaimDelete
		if writes == 2 {
			s.expectIntact(successor, handle, corev1.PersistentVolumeReclaimRetain)
			hint, _, _ := strings.Cut(cancelled.stdout[strings.Index(cancelled.stdout, "patch pv"):], "\n")
			s.Kubectl(strings.Fields(strings.ReplaceAll(hint, "'", ""))...)
		}
		if writes >= 3 {
			s.WaitGone(successor)
			s.Must(s.followRestoreHint(cancelled.stdout).check(fine))
			policy = corev1.PersistentVolumeReclaimRetain
		}
		s.expectIntact(successor, handle, policy)
	}
	s.expectNoRestoreUnderWay()
}

func TestTheRightVolumeIsBoundAfterAnInterruptedReplacementWithTheWrongOne(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	class := s.Class("plain")
	for _, writes := range []int{1, 3, 4} {
		name := fmt.Sprint("data-", writes)
		wrong, again := s.trash(name), s.Claim(name, s.NewClass(name))
		right := s.WaitBound(again)
		s.Delete(again)
		s.waitTrashed(right)
		s.WaitBound(s.Claim(name, class))
		s.interrupted(writes, wrong.Name, "--replace", "--yes")
		s.Must(s.run("restore", right.Name, "--replace", "--yes").check(fine, "restored and bound to pv/"+right.Name))
		s.expectRestored(right, name)
		s.expectNoRestoreUnderWay()
	}
}

func TestOfTwoRestoresOfOnePVTheLoserLeavesNothing(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	pv := s.trash("data")
	api, viaProxy := s.proxied()
	move := volumePatch("claimRef")
	move.Hang = true
	held := api.Inject(move)
	loser := s.start(s.command("restore", pv.Name, "--as", "loser", viaProxy))
	s.WaitHit(held)
	s.Must(s.run("restore", pv.Name, "--as", "winner").check(fine))
	if s.Get(s.NewClaim("loser", nil)) {
		t.Error("a run has made a claim before it had the PV")
	}
	held.Remove()
	s.Must(loser().check(failed, "it is bound to claim "+s.Namespace+"/winner"))
	s.expectRestored(pv, "winner")
	if claims := s.Claims(); len(claims) != 1 {
		t.Errorf("there are %d claims", len(claims))
	}
}

func TestOfTwoRestoresForOneNameOneBindsAndBothVolumesStay(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	first, again := s.trash("data"), s.Claim("data", s.NewClass("data"))
	second := s.WaitBound(again)
	s.Delete(again)
	s.waitTrashed(second)

	if first.Name > second.Name {
		first, second = second, first
	}

	// Each has looked for a rival, and found none, before either reserves its PV.
	move := volumePatch("claimRef")
	move.Hang = true
	api, viaProxy := s.proxied()
	held := api.Inject(move)
	loser := s.start(s.command("restore", second.Name, viaProxy))
	s.WaitHit(held)
	api, viaProxy = s.proxied()
	creation := api.Inject(proxy.Fault{Verb: "create", Resource: "persistentvolumeclaims", Match: isRealWrite, Hang: true, Times: 1})
	winner := s.start(s.command("restore", first.Name, viaProxy))
	s.WaitHit(creation)
	held.Remove()
	s.Must(loser().check(failed, "another restore has just reserved pv/"+first.Name))
	creation.Remove()
	s.Must(winner().check(fine, "restored and bound to pv/"+first.Name))
	s.expectRestored(first, "data")
	s.waitTrashed(second)
	s.expectNoRestoreUnderWay()
	s.WaitVolumes(2)
}

func TestARefusedRestoreLeavesADueVolumeInTheTrash(t *testing.T) {
	s := newScenario(t)
	sidecar := s.StartSidecar()
	claim := s.Claim("data", s.Class("plain"))
	pv := s.WaitBound(claim)
	sidecar.Kill()
	s.Delete(claim)
	s.WaitPhase(pv, corev1.VolumeReleased)
	s.Claim("data", s.NewClass("plain"))
	s.Must(s.run("restore", pv.Name).check(failed, "already exists", "is in the trash until"))
	sidecar.Start()
	s.CatchUp()
	s.Must(s.run("restore", pv.Name, "--as", "copy").check(fine, "may be gone"))
	s.expectRestored(pv, "copy")
}

func TestTheHintOfAPurgeThatWaitsLeadsToTheCause(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	pv := s.trash("data")
	refusing := s.Driver.Inject(testdriver.Fault{Method: testdriver.Delete, Err: status.Error(codes.FailedPrecondition, "it is locked")})
	purged := s.run("trash", "purge", pv.Name, "--yes", "--timeout=0s")
	s.Must(purged.check(waiting, "is due for deletion"))
	s.says(hintIn(purged.stdout), stuck, "it is locked")
	refusing.Remove()
	s.ExpectClean()
}

func TestAReplacementThatWouldBeRefusedDeletesNothing(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	old := s.trash("data")
	s.WaitBound(s.Claim("data", s.Class("plain"), harness.Size("500Mi")))
	expectRefused := func(why string) {
		s.says("restore pvc/data --replace --dry-run", failed, why)
		s.expectNoWrites("restore pvc/data --replace --yes", failed, why, "nothing was changed")
	}
	limits := &corev1.LimitRange{ObjectMeta: s.Meta("small"), Spec: corev1.LimitRangeSpec{Limits: []corev1.LimitRangeItem{
		{Type: corev1.LimitTypePersistentVolumeClaim, Max: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("600Mi")}},
	}}}
	s.Create(limits)
	expectRefused("maximum storage usage")
	s.Delete(limits)

	// No controller counts here.
	storage := func(size string) corev1.ResourceList {
		return corev1.ResourceList{corev1.ResourceRequestsStorage: resource.MustParse(size)}
	}
	quota := &corev1.ResourceQuota{ObjectMeta: s.Meta("tight"), Spec: corev1.ResourceQuotaSpec{Hard: storage("600Mi")}}
	s.Create(quota)
	s.UpdateStatus(quota, func() { quota.Status = corev1.ResourceQuotaStatus{Hard: storage("600Mi"), Used: storage("500Mi")} })
	expectRefused("requests.storage of quota tight")

	// There is room for either claim, but not for both.
	s.UpdateStatus(quota, func() { quota.Status.Hard = storage("1Gi") })
	wait := s.start(s.command("restore", "pvc/data", "--replace", "--yes"))
	s.WaitGone(s.NewClaim("data", nil))
	s.UpdateStatus(quota, func() { quota.Status.Used = storage("0") })
	s.Must(wait().check(fine))
	s.expectRestored(old, "data")
}
