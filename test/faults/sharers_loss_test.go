package faults_test

import (
	"net/http"
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// This file tests that no ordinary deletion erases storage that another PV needs.

// holdUps has the ways in which a claim's deletion is kept from its volume. Each deletes the claim, and returns what ends the wait.
func holdUps() map[string]func(*harness.Scenario, filled) (end func()) {
	return map[string]func(*harness.Scenario, filled) func(){
		"it fails": func(s *harness.Scenario, old filled) func() {
			failing := failCalls(s, testdriver.Delete, codes.Internal)
			old.release(s)
			s.WaitHit(failing)
			return failing.Remove
		},
		"it waits for a detach": func(s *harness.Scenario, old filled) func() {
			attachment := s.Attachment(old.pv, s.Node("n1", ""))
			s.WaitAttached(attachment)
			detaching := s.Driver.Inject(testdriver.Fault{Method: testdriver.Unpublish, Hang: true})
			s.Delete(attachment)
			old.release(s)
			s.WaitMessage(old.pv, attachment.Spec.NodeName)
			return func() {
				detaching.Remove()
				s.WaitGone(attachment)
			}
		},
		"it waits for max-in-flight": func(s *harness.Scenario, old filled) func() {
			other := claimAndFill(s, "other", s.Class("plain"))
			occupied := s.Driver.Inject(testdriver.Fault{Method: testdriver.Delete, Times: 1, Hang: true})
			other.release(s)
			s.WaitHit(occupied)
			old.release(s)
			return occupied.Remove
		},
	}
}

func TestADeletionThatIsHeldUpNeitherStopsNorErasesANewClaim(t *testing.T) {
	t.Parallel()
	for name, holdUp := range holdUps() {
		t.Run(name, func(t *testing.T) {
			eachKind(t, sharingKinds(), publishing(), func(s *harness.Scenario, kind storageKind) {
				s.StartSidecar(quick(sendClaimNames, "--timeout=5m", "--max-in-flight=delete=1")...)
				class := kind.create(s)
				old := claimAndFill(s, "data", class)
				end := holdUp(s, old)
				next := claimAndFill(s, "data", class)
				end()

				waitDecided(s, old.pv)
				passMarker(s)
				expectUsable(s, next)
				waitMadeWay(s, old.pv, next.pv)
				deleteEverything(s)
			})
		})
	}
}

func TestStorageThatTwoLiveClaimsShareGoesOnlyWithTheSecond(t *testing.T) {
	t.Parallel()
	oneForAll := classEdits{harness.Habits(testdriver.HandleFromPath), harness.Param(testdriver.ParamPath, "/buckets/shop")}
	for name, c := range map[string]struct {
		class      classEdits
		secondName string
		newerGoes  bool
	}{
		"by claim, the older goes":   {class: classEdits{dirPerClaim}, secondName: "data"},
		"by claim, the newer goes":   {class: classEdits{dirPerClaim}, secondName: "data", newerGoes: true},
		"by claim on a share":        {class: classEdits{dirPerClaim, harness.OnShare("/srv")}, secondName: "data"},
		"by claim, recover=retain":   {class: classEdits{dirPerClaim, recoverKey("retain")}, secondName: "data"},
		"a fixed directory":          {class: classEdits{harness.Param(testdriver.ParamSubDir, "shop")}, secondName: "logs"},
		"one handle for a name":      {class: classEdits{harness.Param(testdriver.ParamReuse, "true")}, secondName: "data"},
		"one handle for a class":     {class: oneForAll, secondName: "logs"},
		"one handle, recover=delete": {class: append(classEdits{recoverKey("delete")}, oneForAll...), secondName: "logs"},
	} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, harness.Setup{})
			s.StartSidecar(sendClaimNames)
			class := s.Class("shared", c.class...)
			goes := claimAndFill(s, "data", class)
			stays := claimAndFill(s, c.secondName, class, inOtherNamespace(s, "tenant"))
			if c.newerGoes {
				goes, stays = stays, goes
			}
			goes.release(s)

			waitMadeWay(s, goes.pv, stays.pv)
			expectCalls(s, testdriver.Delete, 0)
			expectUsable(s, stays)
			deleteEverything(s)
			if s.Driver.Holds(stays.handle(), stays.text()) {
				t.Error("the data has outlived both claims")
			}
		})
	}
}

// comeback deletes a claim and creates another, which it returns once that is bound and filled.
type comeback func(s *harness.Scenario, sidecar *harness.Sidecar, old filled, claim *corev1.PersistentVolumeClaim) filled

// comebacks has the moments at which a claim is made again.
func comebacks() map[string]comeback {
	return map[string]comeback{
		"at once": func(s *harness.Scenario, _ *harness.Sidecar, old filled, claim *corev1.PersistentVolumeClaim) filled {
			removeWatched(s, s.WatchClaims(), []filled{old})
			s.Create(claim)
			return bindAndFill(s, claim)
		},
		"while the deletion fails": func(s *harness.Scenario, _ *harness.Sidecar, old filled, claim *corev1.PersistentVolumeClaim) filled {
			s.WaitHit(releaseWhileDeletesFail(s, old))
			s.Create(claim)
			return bindAndFill(s, claim)
		},
		"while the sidecar is down": func(s *harness.Scenario, sidecar *harness.Sidecar, old filled, claim *corev1.PersistentVolumeClaim) filled {
			sidecar.Kill()
			old.release(s)
			s.Create(claim)
			sidecar.Start()
			return bindAndFill(s, claim)
		},
	}
}

// releaseWhileDeletesFail leaves a PV due for deletion, for as long as the fault is in force.
func releaseWhileDeletesFail(s *harness.Scenario, old filled) *testdriver.Injected {
	s.T.Helper()
	failing := failCalls(s, testdriver.Delete, codes.Internal)
	old.release(s)
	return failing
}

func TestARollbackSparesAClaimThatWasMadeAgain(t *testing.T) {
	t.Parallel()
	for name, comeBack := range comebacks() {
		t.Run(name, func(t *testing.T) {
			eachKind(t, []storageKind{oneHandleKind(), directoryKinds()[0]}, harness.Setup{}, func(s *harness.Scenario, kind storageKind) {
				sidecar := s.StartSidecar(sendClaimNames)
				class := kind.create(s)
				old := claimAndFill(s, "data", class)
				next := comeBack(s, sidecar, old, s.NewClaim("data", class))
				sidecar.Kill()
				s.Driver.Heal()
				old.waitReleased(s)
				s.RollBack()
				expectUsable(s, next)
			})
		})
	}
}

func TestARollbackSparesAClaimWhosePVWasTheSidecarsLastWrite(t *testing.T) {
	eachKind(t, sharingKinds(), harness.Setup{}, func(s *harness.Scenario, kind storageKind) {
		sidecar, api := startProxied(s, sendClaimNames)
		class := kind.create(s)
		failing := releaseWhileDeletesFail(s, claimAndFill(s, "data", class))
		s.WaitHit(failing)
		s.KillAt(sidecar, api, harness.CrashPoint{Step: "create persistentvolumes", After: true})
		next := claimAndFill(s, "data", class)
		sidecar.WaitExit()
		failing.Remove()
		s.RollBack()
		expectUsable(s, next)
	})
}

func TestAnOldPVSparesTheDataThatItsSuccessorsOwnerKeptWithoutAPV(t *testing.T) {
	t.Parallel()
	for name, comeBack := range comebacks() {
		t.Run(name, func(t *testing.T) {
			eachKind(t, []storageKind{oneHandleKind(), directoryKinds()[0]}, harness.Setup{}, func(s *harness.Scenario, kind storageKind) {
				sidecar := s.StartSidecar(quick(sendClaimNames)...)
				class := kind.create(s)
				old := claimAndFill(s, "data", class)
				next := comeBack(s, sidecar, old, s.NewClaim("data", class))
				next.keepVolumeWithoutPV(s)
				s.Driver.Heal()

				waitDecided(s, old.pv)
				passMarker(s)
				sidecar.Restart()
				passMarker(s)
				expectUsable(s, next)
			})
		})
	}
}

// subDirIn is a class's fixed directory on a share.
func subDirIn(share, subDir string) classEdits {
	return classEdits{harness.OnShare(share), harness.Param(testdriver.ParamSubDir, subDir)}
}

func TestADirectoryIsNotDeletedWhileAPVLiesUnderIt(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ upper, lower classEdits }{
		"told by the classes": {
			classEdits{harness.Param(testdriver.ParamSubDir, "shop")}, classEdits{harness.Param(testdriver.ParamSubDir, "shop/data")},
		},
		"on one share":         {subDirIn("/srv", "shop"), subDirIn("/srv", "shop/data")},
		"spelt in another way": {subDirIn("/srv/", "/shop/"), subDirIn("srv", "./shop//data")},
		"as another's share":   {subDirIn("/srv", "shop"), classEdits{harness.OnShare("/srv/shop")}},
		"by claim":             {subDirIn("/srv", "${pvc.metadata.name}"), subDirIn("/srv", "shop/${pv.metadata.name}")},
	} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, harness.Setup{})
			s.StartSidecar(sendClaimNames)
			upper := claimAndFill(s, "shop", s.Class("upper", c.upper...))
			lower := claimAndFill(s, "data", s.Class("lower", c.lower...))
			upper.release(s)

			waitSupersededBy(s, upper.pv, lower.pv)
			expectUsable(s, lower)
			deleteEverything(s)
		})
	}
}

func TestADirectoryIsDeletedBesidePVsThatItWouldNotErase(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{})
	s.StartSidecar(sendClaimNames)
	var others []filled
	for name, class := range map[string]classEdits{
		"above":          subDirIn("/srv", "www"),
		"beside":         subDirIn("/srv", "www/shopping"),
		"another-share":  subDirIn("/home", "www/shop"),
		"another-server": append(subDirIn("/srv", "www/shop"), harness.Param(testdriver.ParamServer, "other.test")),
	} {
		others = append(others, claimAndFill(s, name, s.Class(name, class...)))
	}
	shop := claimAndFill(s, "shop", s.Class("shop", subDirIn("/srv", "www/shop")...))
	shop.release(s)
	waitVolumeDeleted(s, shop.pv.Name)
	expectUsable(s, others...)
	s.ExpectNoWarnings()
}

func TestRecoverySparesTheDataThatAnEarlierClaimsOwnerKeptWithoutAPV(t *testing.T) {
	eachKind(t, sharingKinds(), harness.Setup{}, func(s *harness.Scenario, kind storageKind) {
		sidecar := s.StartSidecar(quick(sendClaimNames)...)
		class := kind.create(s)
		kept := claimAndFill(s, "data", class)
		kept.keepVolumeWithoutPV(s)
		s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Times: 1, After: func(testdriver.Call) { sidecar.Kill() }})
		claim := s.Claim("data", class)
		sidecar.WaitExit()
		remove(s, claim)
		sidecar.Start()

		waitRecords(s, 0)
		waitDecided(s, pvFor(claim))
		passMarker(s)
		expectUsable(s, kept)
		expectStillRetained(s, pvFor(claim))
		s.WaitEvent(pvFor(claim), wellknown.ReasonVolumeRetained)
	})
}

func TestAReplayThatMakesADeletedVolumeAgainIsNotLeftToThatVolumesPV(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct{ pvIsTerminating bool }{
		"the PV cannot be deleted yet":                  {false},
		"the PV is terminating, and another term began": {true},
	} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, harness.Setup{})
			sidecar, api := startProxied(s, quick(sendClaimNames)...)
			class := oneHandleKind().create(s)
			failing := failCalls(s, testdriver.Create, codes.Internal)
			first := s.Claim("data", class)
			s.WaitHit(failing)
			replays := failCreatesThat(s, callsNamed(volumeName(first)), codes.Internal)
			failing.Remove()
			remove(s, first)

			namesake := claimAndFill(s, "data", class)
			if tc.pvIsTerminating {
				s.Update(namesake.pv, func() { namesake.pv.Finalizers = append(namesake.pv.Finalizers, "example.com/slow") })
				namesake.release(s)
				s.WaitFor(namesake.pv, "to be terminating", func() bool { return namesake.pv.DeletionTimestamp != nil })
				sidecar.Kill()
				sidecar.Start()
			} else {
				refused := api.Inject(proxy.Fault{Verb: "delete", Resource: "persistentvolumes", Status: http.StatusInternalServerError})
				namesake.release(s)
				s.WaitHit(refused)
			}
			replays.Remove()

			s.WaitEvent(pvFor(first), wellknown.ReasonVolumeRetained)
			expectStillRetained(s, pvFor(first))
		})
	}
}

func TestRecoverySparesTheDataOfAPVThatWasLetGoByHand(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{})
	sidecar := s.StartSidecar(quick(sendClaimNames)...)
	// With this key, the handle is no sign of sharing.
	class := oneHandleKind().create(s, harness.Param(wellknown.ClassRecover, "delete"))
	kept := claimAndFill(s, "data", class)
	sidecar.Kill()
	kept.release(s)
	s.Update(kept.pv, func() { kept.pv.Finalizers = []string{"example.com/slow"} })
	s.Delete(kept.pv)
	sidecar.Start()

	failing := failCalls(s, testdriver.Create, codes.Internal)
	claim := s.Claim("data", class)
	s.WaitHit(failing)
	remove(s, claim)
	s.WaitEvent(claim, wellknown.ReasonProvisioningFailed, "request is repeated")
	failing.Remove()

	s.WaitEvent(pvFor(claim), wellknown.ReasonVolumeRetained)
	expectStillRetained(s, pvFor(claim))
	expectDataKept(s, kept)
}
