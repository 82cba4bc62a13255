package plugin_test

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// followRestoreHint runs the first restore of a PV that a message names.
func (s scenario) followRestoreHint(message string) result {
	s.T.Helper()
	hint := regexp.MustCompile(`kubectl outrigger (restore (pv/)?[a-z0-9-]+)`).FindStringSubmatch(message)
	if hint == nil {
		s.T.Fatalf("no restore is advised in: %s", message)
	}
	return s.run(strings.Fields(hint[1])...)
}

// expectIntact wants a claim to have a volume, through a PV that is not being deleted and that no restore holds.
func (s scenario) expectIntact(claim *corev1.PersistentVolumeClaim, handle string, policy corev1.PersistentVolumeReclaimPolicy) {
	s.T.Helper()
	pv := s.WaitBound(claim)
	_, exists := s.Driver.Volume(handle)
	isSettled := pv.DeletionTimestamp == nil && claim.DeletionTimestamp == nil && pv.Annotations[wellknown.AnnRestoring] == ""
	if !exists || !isSettled || pv.Spec.CSI.VolumeHandle != handle || pv.Spec.PersistentVolumeReclaimPolicy != policy {
		s.T.Fatalf("claim %s lacks volume %s (exists: %t) with policy %s; its PV is %+v", claim.Name, handle, exists, policy, pv)
	}
}

func TestADeletedPVIsRescuedUnderItsPod(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	claim := s.Claim("live", s.Class("plain"))
	pv := s.WaitBound(claim)
	pod := s.Pod("live", s.Node("n1", "", harness.Managed), claim)
	s.Until("the attachment", func() bool { all := s.Attachments(); return len(all) == 1 && all[0].Status.Attached })
	uid, attachment := claim.UID, s.Attachments()[0].UID
	s.Delete(pv)

	warning := s.WaitEvent(claim, wellknown.ReasonPVDeleted, "The data is intact")
	s.expectNoWrites("restore pvc/live --dry-run", fine, "would be restored")
	s.Must(s.followRestoreHint(warning.Message).check(fine, "whose pods can go on running"))
	s.expectIntact(claim, pv.Spec.CSI.VolumeHandle, corev1.PersistentVolumeReclaimDelete)
	s.CatchUp()
	if all := s.Attachments(); claim.UID != uid || len(all) != 1 || all[0].UID != attachment || s.Driver.Count(testdriver.Unpublish) > 0 {
		t.Errorf("the claim or its attachment was disturbed: %+v", all)
	}
	s.Delete(pod, claim)
	s.ExpectClean()
}

func TestEveryAccidentHasAWayBack(t *testing.T) {
	t.Parallel()
	t.Run("running", func(t *testing.T) { undoEveryAccident(t, true) })
	t.Run("stopped", func(t *testing.T) { undoEveryAccident(t, false) })
}

func undoEveryAccident(t *testing.T, sidecarRuns bool) {
	s := newScenario(t)
	sidecar := s.StartSidecar(harness.FastElection()...)
	accidents := []string{"claim", "pv", "pv-claim", "class-claim", "class-pv", "namespace", "class-pv-namespace"}
	claims, pvs := map[string]*corev1.PersistentVolumeClaim{}, map[string]*corev1.PersistentVolume{}
	for _, name := range accidents {
		namespace := s.ExtraNamespace(name)
		claims[name] = s.Claim("data", s.Class(name, keepThreeDays), func(c *corev1.PersistentVolumeClaim) { c.Namespace = namespace })
	}
	for _, name := range accidents {
		pvs[name] = s.WaitBound(claims[name])
		s.waitCopied(pvs[name], "uid")
	}
	bare := s.Claim("bare", s.Class("bare"))
	unprotected := s.WaitBound(bare)
	if !sidecarRuns {
		sidecar.Kill()
	}

	for _, name := range accidents {
		objects := map[string]harness.Object{
			"claim": claims[name], "pv": pvs[name], "class": s.NewClass(name),
			"namespace": &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: claims[name].Namespace}},
		}
		for kind := range strings.SplitSeq(name, "-") {
			s.Delete(objects[kind])
		}
	}
	s.Delete(bare)
	for _, name := range accidents {
		if !strings.HasSuffix(name, "pv") {
			s.WaitPhase(pvs[name], corev1.VolumeReleased)
			s.Must(s.run("trash", "list", "-n", claims[name].Namespace).check(fine, pvs[name].Name))
		}
		s.Must(s.run("restore", "pvc/data", "-n", claims[name].Namespace).check(fine, "is restored"))
	}
	if sidecarRuns {
		s.WaitGone(unprotected)
		s.Must(s.run("restore", "pvc/bare").check(failed, "is gone too"))
	} else {
		s.WaitGone(bare)
		s.Must(s.run("restore", "pvc/bare").check(fine, "may be gone"))
		sidecar.Start()
		s.CatchUp()
		s.expectIntact(bare, unprotected.Spec.CSI.VolumeHandle, corev1.PersistentVolumeReclaimDelete)
	}
	for _, name := range accidents {
		s.expectIntact(claims[name], pvs[name].Spec.CSI.VolumeHandle, corev1.PersistentVolumeReclaimDelete)
	}
}

func TestAClaimThatOnlyItsPodHoldsIsSavedWithoutATrash(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	claim := s.Claim("data", s.Class("plain"), func(c *corev1.PersistentVolumeClaim) { c.Labels = map[string]string{"app": "db"} })
	pv := s.WaitBound(claim)
	pod := s.Pod("db", s.Node("n1", ""), claim)
	s.Delete(claim)
	s.says("restore pvc/data --timeout=2s", failed, "its data is safe", "its pods stop (db)")
	s.Delete(pod)
	s.WaitGone(claim)
	s.Must(s.run("restore", "pvc/data").check(fine, "is restored"))
	if got := s.expectRestored(pv, "data"); got.Labels["app"] != "db" {
		t.Errorf("the claim has the labels %v", got.Labels)
	}
}

func TestAVolumeIsKeptWhileTheSidecarIsDown(t *testing.T) {
	s := newScenario(t)
	sidecar := s.StartSidecar()
	claim := s.Claim("data", s.Class("careful", keepThreeDays))
	pv := s.WaitBound(claim)
	sidecar.Kill()
	s.Delete(claim)
	s.WaitPhase(pv, corev1.VolumeReleased)
	kept := s.run("trash", "keep", "pvc/data")
	s.Must(kept.check(fine, "kept for good"))
	s.expectKeptForGood(pv)
	s.Must(s.followRestoreHint(kept.stdout).check(fine, "is restored"))
}

func TestARestoreAfterADeletionInDoubtSaysThatTheVolumeMayBeGone(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	claim := s.Claim("data", s.Class("plain"))
	pv := s.WaitBound(claim)
	timedOut := s.Driver.Inject(testdriver.Fault{Method: testdriver.Delete, ErrAfter: status.Error(codes.DeadlineExceeded, "too slow")})
	s.Delete(claim)
	s.WaitHit(timedOut)
	s.Annotate(pv, wellknown.AnnDeleteAfter, "7d")
	s.waitTrashed(pv)
	restored := s.run("restore", pv.Name)
	s.Must(restored.check(fine, "the volume may be gone"))
	s.expectNoWords(restored, "restored")
}

func TestAnAdoptedVolumeGetsTheSecretsOfItsClaim(t *testing.T) {
	s := newAudited(t, harness.Setup{Capabilities: canList})
	class := s.Class("secret", harness.Param("csi.storage.k8s.io/controller-publish-secret-name", "${pvc.name}-key"),
		harness.Param("csi.storage.k8s.io/controller-publish-secret-namespace", "${pvc.namespace}"))
	s.Secret("found-key", map[string]string{"key": "value"})
	s.Driver.AddVolume(testdriver.Volume{ID: "stray", Bytes: 1 << 30})
	s.expectFound("UnnamedVolume stray")
	adopted := s.run("adopt", "stray", "--class", class.Name)
	s.Must(adopted.check(fine, "--as NAME -n NAMESPACE"))
	_, hint, _ := strings.Cut(adopted.stdout, "kubectl outrigger ")
	hint = strings.NewReplacer("NAMESPACE", s.Namespace, "NAME", "found").Replace(hint)
	s.Must(s.run(strings.Fields(hint)...).check(fine, "is restored"))
	s.sidecar.Kill()
	readsSecrets := s.Account(harness.OutriggerRBAC().With(harness.Rule("", "secrets", "get")))
	s.NewSidecar(harness.SidecarOptions{Account: readsSecrets}).Start()
	s.WaitAttached(s.Attachment(s.WaitBound(s.NewClaim("found", nil)), s.Node("n1", "")))
}

func TestARestoredClaimBelongsToItsOldTool(t *testing.T) {
	t.Parallel()
	const manifest = `apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data, labels: {version: "%d"}}
spec:
  storageClassName: %s
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: %[1]dGi}}
  dataSource: {kind: PersistentVolumeClaim, name: source}
`
	for name, command := range map[string]string{
		"helm3":       "helm3 upgrade --install app DIR",
		"helm4":       "helm upgrade --install app DIR",
		"client-side": "kubectl apply -f DIR/templates",
		"server-side": "kubectl apply --server-side -f DIR/templates",
	} {
		t.Run(name, func(t *testing.T) {
			s := scenario{cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapClone})}
			s.StartSidecar()
			class := s.Class("careful", keepThreeDays, harness.Expandable)
			s.WaitBound(s.Claim("source", class))
			chart := strings.TrimSuffix(s.write("app/Chart.yaml", "{apiVersion: v2, name: app, version: 1.0.0}"), "/Chart.yaml")
			deploy := func(version int) {
				s.write("app/templates/claim.yaml", fmt.Sprintf(manifest, version, class.Name))
				words := strings.Fields(strings.ReplaceAll(command, "DIR", chart))
				s.Output(s.Command(words[0], words[1:]...))
			}
			deploy(1)
			claim := s.NewClaim("data", nil)
			pv := s.WaitBound(claim)
			s.waitCopied(pv, "version")
			s.Delete(claim)
			s.waitTrashed(pv)

			s.Must(s.run("restore", "pvc/data").check(fine, "is restored"))
			deploy(2)
			if got := s.expectRestored(pv, "data"); got.Labels["version"] != "2" || got.Spec.Resources.Requests.Storage().String() != "2Gi" {
				t.Errorf("the claim is not as its tool wants it: %+v", got)
			}
		})
	}
}
