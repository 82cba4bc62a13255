package e2e_test

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestAnAttachedVolumeWaitsAndIsDeletedRightAfterItsDetach(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	sidecar := s.StartSidecar(neverRetry()...)
	claim, node := s.Claim("data", s.Class("fast")), s.Node("n1", "")
	pv := s.WaitBound(claim)
	va := attachNow(s, pv, node)
	s.Delete(claim)
	waitNormal(s, pv, wellknown.ReasonVolumeDelete, node.Name)
	s.WaitMessage(pv, node.Name)
	expectKept(s, pv)
	expectSame(s, "the phase", corev1.VolumeReleased, pv.Status.Phase)

	s.Delete(va)
	s.ExpectClean()
	expectNoComplaints(s, sidecar)
}

// versionsDuring returns each version of a PV that was written during an action, and one more to mark its end.
func versionsDuring(s *harness.Scenario, pv *corev1.PersistentVolume, action func()) (versions []*corev1.PersistentVolume) {
	s.T.Helper()
	since := pv.ResourceVersion
	action()
	s.Annotate(pv, "example.com/marker", "end")
	changes, err := s.Client.CoreV1().PersistentVolumes().Watch(s.Ctx, metav1.ListOptions{
		FieldSelector: "metadata.name=" + pv.Name, ResourceVersion: since, TimeoutSeconds: new(int64(s.Timeout.Seconds())),
	})
	s.Must(err)
	defer changes.Stop()
	for change := range changes.ResultChan() {
		version, isPV := change.Object.(*corev1.PersistentVolume)
		if !isPV {
			s.T.Fatalf("the watch of %s sent %v", pv.Name, change.Object)
		}
		if versions = append(versions, version); version.ResourceVersion == pv.ResourceVersion {
			return versions
		}
	}
	s.T.Fatalf("the watch of %s ended before its marker", pv.Name)
	return nil
}

func TestAFailedDeleteIsAWarningAndStaysInThePVsMessage(t *testing.T) {
	s := cluster.Scenario(t, offering(0))
	sidecar := s.StartSidecar(harness.FastRetry()...)
	claim := s.Claim("data", s.Class("fast"))
	pv := s.WaitBound(claim)
	fault := failCalls(s, testdriver.Delete, codes.FailedPrecondition, "it has snapshots")
	s.Delete(claim)
	expectFailureMessage(s, waitWarning(s, pv, wellknown.ReasonVolumeFailedDelete), "it has snapshots")
	s.WaitMessage(pv, "it has snapshots")
	expectParts(s, "kubectl describe pv", s.Kubectl("describe", "pv", pv.Name), "Message:", "Outrigger provisioner: ", "VolumeFailedDelete")

	versions := versionsDuring(s, pv, func() {
		sidecar.Restart()
		sidecar.WaitLog("it has snapshots")
		sidecar.WaitTries(harness.QueueVolumes, 2)
	})
	for _, version := range versions {
		expectParts(s, "the message across a restart", version.Status.Message, "it has snapshots")
		expectSame(s, "the phase across a restart", corev1.VolumeReleased, version.Status.Phase)
	}
	fault.Remove()
	s.ExpectClean()
	waitNormal(s, pv, wellknown.ReasonVolumeDeleted)
}

func TestAVolumeIsDeletedEvenIfItsPVOrItsClassWentFirst(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	sidecar, class := s.StartSidecar(neverRetry()...), s.Class("fast")
	claims := manyClaims(s, 2, "data", class)
	pvs := waitAllBound(s, claims)
	s.Delete(pvs[0], class)
	expectKept(s, pvs...)
	s.WaitEvent(claims[0], wellknown.ReasonPVDeleted)
	deleteAll(s, claims)
	s.ExpectClean()
	if warnings, errors := s.Warnings(), sidecar.ErrorLines(); len(warnings) != 1 || len(errors) > 0 {
		t.Errorf("expected only the Warning of the deleted PV, got:\n%s%q", harness.Lines(warnings, harness.DescribeEvent), errors)
	}
}

func TestOnlyThePolicyAtReleaseDecidesWhetherDataGoes(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	s.StartSidecar(neverRetry()...)
	retain := s.Class("retain", harness.Retain)
	claims := []*pvc{s.Claim("retained", retain), s.Claim("retained-later", s.Class("delete")), s.Claim("deleted-later", retain)}
	pvs := waitAllBound(s, claims)
	static := s.PV("static", withPolicy(corev1.PersistentVolumeReclaimDelete))
	claims = append(claims, claimOn(s, "static", static))
	waitFinalizer(s, static, wellknown.FinalizerProvisioner, true)
	setPolicy(s, pvs[1], corev1.PersistentVolumeReclaimRetain)
	deleteAll(s, claims)
	s.WaitGone(static)
	for _, pv := range pvs {
		s.WaitPhase(pv, corev1.VolumeReleased)
	}
	expectKept(s, pvs...)

	setPolicy(s, pvs[2], corev1.PersistentVolumeReclaimDelete)
	s.Delete(pvs[0], pvs[1])
	s.WaitGone(pvs[0], pvs[1], pvs[2])
	expectKept(s, pvs[0], pvs[1])
	s.WaitVolumes(2)
}

func TestALastMomentRetainIsHonouredWhileTheWatchLags(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	api := s.NewProxy()
	sidecar := s.NewSidecar(harness.SidecarOptions{Proxy: api, Args: harness.FastRetry()}).Start()
	claims := manyClaims(s, 2, "data", s.Class("fast"))
	pvs := waitAllBound(s, claims)
	// The second is as close as it gets: the cache has it Released and Delete when the last obstacle goes.
	va := attachNow(s, pvs[1], s.Node("n1", ""))
	s.Delete(claims[1])
	waitNormal(s, pvs[1], wellknown.ReasonVolumeDelete)

	resume, lists := api.PauseWatch("persistentvolumes"), len(api.Requests("list", "persistentvolumes"))
	for _, pv := range pvs {
		setPolicy(s, pv, corev1.PersistentVolumeReclaimRetain)
	}
	s.Delete(claims[0], va)
	s.WaitGone(claims[0], va)
	s.Until("the deletion to check its cache", func() bool {
		expectKeptNow(s, pvs...)
		return len(api.Requests("list", "persistentvolumes")) > lists
	})
	sidecar.WaitTriesEnd()
	expectKeptNow(s, pvs...)
	// The next check gets its proof, and with it the new policy.
	sidecar.WaitRunning(harness.QueueVolumes, 0)
	resume()
	for _, pv := range pvs {
		waitFinalizer(s, pv, wellknown.FinalizerProvisioner, false)
		s.WaitMessage(pv)
	}
	expectKept(s, pvs...)
}

func TestAHandleThatTwoPVsShareIsDeletedOnlyWhenBothAreReleased(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	s.StartSidecar(neverRetry()...)
	claim := s.Claim("data", s.Class("fast"))
	pv := s.WaitBound(claim)
	twin := s.NewPV("twin", pv.Spec.CSI.VolumeHandle, withPolicy(corev1.PersistentVolumeReclaimDelete))
	s.Create(twin)
	twinClaim := claimOn(s, "twin", twin)
	s.Delete(claim)
	waitWarning(s, pv, wellknown.ReasonVolumeRetained, twin.Name)
	s.WaitGone(pv)
	expectKept(s, twin)
	s.Delete(twinClaim)
	s.ExpectClean()
}

func TestAnUnusableReply(t *testing.T) {
	for name, c := range map[string]struct {
		rewrite func(proto.Message)
		words   string
	}{
		"undersized":         {testdriver.Undersize, "smaller"},
		"without its source": {testdriver.OmitSource, "content source"},
	} {
		start := func(t *testing.T, args []string) (*harness.Scenario, *harness.Sidecar, func() *pvc) {
			s := cluster.Scenario(t, offering(testdriver.CapClone))
			sidecar, class := s.StartSidecar(args...), s.Class("fast")
			source := s.Claim("source", class)
			s.WaitBound(source)
			return s, sidecar, func() *pvc {
				s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Rewrite: c.rewrite})
				return s.Claim("copy", class, harness.CloneOf(source))
			}
		}
		t.Run(name+" gets no PV and its volume is deleted", func(t *testing.T) {
			s, _, clone := start(t, neverRetry())
			waitWarning(s, clone(), wellknown.ReasonProvisioningFailed, c.words, "deleted")
			s.WaitCalls(testdriver.Delete, 1)
			expectSame(s, "the remaining volume's source", "", s.WaitVolumes(1)[0].SourceVolume)
			expectSame(s, "PVs", 1, len(s.PVs()))
		})
		t.Run(name+" does not delete a volume that a PV has", func(t *testing.T) {
			s, sidecar, clone := start(t, harness.FastRetry("--late-call-wait=100ms"))
			doubt := doubtCreates(s)
			claim := clone()
			adopted := s.NewPV("adopted", s.WaitVolumes(2)[1].ID)
			s.Create(adopted)
			doubt.Remove()
			waitWarning(s, claim, wellknown.ReasonProvisioningFailed, c.words, adopted.Name)
			sidecar.WaitTries(harness.QueueClaims, 2)
			expectKept(s, adopted)
		})
	}
}

func TestHungDeletesDoNotHoldUpANewVolume(t *testing.T) {
	s := cluster.Scenario(t, offering(0))
	s.StartSidecar("--worker-threads=2", "--timeout=5m")
	class := s.Class("fast")
	claims := manyClaims(s, 4, "old", class)
	waitAllBound(s, claims)
	hangCalls(s, testdriver.Delete)
	deleteAll(s, claims)
	s.WaitCalls(testdriver.Delete, 2)
	s.WaitBound(s.Claim("new", class))
	expectSame(s, "deletes in flight", 2, s.Driver.Peak(testdriver.Delete))
}
