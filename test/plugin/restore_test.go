package plugin_test

import (
	"bytes"
	"net/http"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const longAgo = "2020-01-01T00:00:00Z"

func keepThreeDays(c *storagev1.StorageClass) {
	c.Annotations = map[string]string{wellknown.ClassDeleteAfter: "72h"}
}

// trash makes a claim and deletes it, and returns its PV once that is in the trash.
func (s scenario) trash(name string) *corev1.PersistentVolume {
	claim := s.Claim(name, s.Class(name, keepThreeDays))
	pv := s.WaitBound(claim)
	s.Delete(claim)
	s.waitTrashed(pv)
	return pv
}

func (s scenario) waitTrashed(pv *corev1.PersistentVolume) {
	s.T.Helper()
	s.WaitFor(pv, "to be in the trash", func() bool {
		return pv.Status.Phase == corev1.VolumeReleased && pv.Annotations[wellknown.AnnDeleteAt] != ""
	})
}

// expectRestored checks what must hold as soon as the command has returned.
func (s scenario) expectRestored(pv *corev1.PersistentVolume, name string) *corev1.PersistentVolumeClaim {
	s.T.Helper()
	claim := s.NewClaim(name, nil)
	if !s.Get(claim) || claim.Status.Phase != corev1.ClaimBound || claim.Spec.VolumeName != pv.Name ||
		claim.Annotations[wellknown.AnnRestoring] != "" {
		s.T.Fatalf("the claim is not restored: %+v", claim)
	}
	if !s.Get(pv) || pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete ||
		pv.Annotations[wellknown.AnnDeleteAt] != "" {
		s.T.Fatalf("the PV is not restored: %+v", pv)
	}
	if _, found := s.Driver.Volume(pv.Spec.CSI.VolumeHandle); !found {
		s.T.Fatalf("the volume is gone")
	}
	return claim
}

// isRealWrite is false for a dry run, which a deletion asks for in its body.
func isRealWrite(r proxy.Request) bool {
	return r.IsWrite() && !r.Query.Has("dryRun") && (r.Verb != "delete" || !bytes.Contains(r.Body, []byte("All")))
}

func volumePatch(containing string) proxy.Fault {
	return proxy.Fault{
		Verb:     "patch",
		Resource: "persistentvolumes",
		Times:    1,
		Match:    func(r proxy.Request) bool { return isRealWrite(r) && bytes.Contains(r.Body, []byte(containing)) },
	}
}

func TestARestoredClaimHasItsVolumeAndItsPolicyBack(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	pv := s.trash("data")
	rival := s.Claim("rival", nil, func(c *corev1.PersistentVolumeClaim) {
		c.Spec.StorageClassName, c.Spec.VolumeName = &pv.Spec.StorageClassName, pv.Name
	})
	s.says("explain pvc/data", waiting, "is kept until", "kubectl outrigger restore "+pv.Name)
	s.says("__complete restore "+pv.Name[:12], fine, pv.Name+" "+s.Namespace+"/data")

	s.Must(s.run("restore", pv.Name).check(fine, "pvc/data in "+s.Namespace+" is restored"))
	claim := s.expectRestored(pv, "data")
	s.Must(s.run("restore", pv.Name).check(failed, "it is bound to claim"))
	s.says("explain pvc/rival", stuck, "reserved for another claim")

	// Right after the claim's deletion, the volume has not reached the trash.
	s.Delete(rival, claim)
	s.Must(s.run("restore", "pv/"+pv.Name).check(fine))
	s.Delete(s.expectRestored(pv, "data"))
	s.waitTrashed(pv)
	s.Annotate(pv, wellknown.AnnDeleteAt, longAgo)
	s.ExpectClean()
	s.Must(s.run("restore", pv.Name).check(failed, "does not exist"))
}

func TestRestoreTakesAnotherNameIfTheOldOneIsInUse(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	pv := s.trash("data")
	successor := s.Claim("data", s.Class("fast"))
	s.Must(s.run("restore", pv.Name).check(failed, "already exists", "--as NAME"))
	s.Must(s.run("restore", pv.Name, "--as", "recovered", "-o", "json").check(fine, `"claim": "recovered"`, `"policy": "Delete"`))
	s.expectRestored(pv, "recovered")
	if s.WaitBound(successor).Name == pv.Name {
		t.Error("the new claim of the old name got the old volume")
	}
}

func TestARestoreThatLosesToTheDeadlineLeavesNoClaim(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	pv := s.trash("data")
	deleting := s.Driver.Inject(testdriver.Fault{Method: testdriver.Delete, Hang: true})
	p, viaProxy := s.proxied()
	move := volumePatch("claimRef")
	move.Hang = true
	held := p.Inject(move)
	wait := s.start(s.command("restore", pv.Name, viaProxy))
	s.WaitHit(held)
	s.Annotate(pv, wellknown.AnnDeleteAt, longAgo)
	s.WaitHit(deleting)
	held.Remove()
	s.Must(wait().check(failed, "too late"))
	deleting.Remove()
	s.ExpectClean()
}

func TestARestoreThatBeatsTheDeadlineKeepsTheData(t *testing.T) {
	s := newScenario(t)
	p := s.NewProxy()
	s.NewSidecar(harness.SidecarOptions{Proxy: p}).Start()
	pv := s.trash("data")
	expiry := volumePatch(`"Delete"`)
	answered := make(chan struct{})
	expiry.Hang, expiry.Late, expiry.After = true, true, func(proxy.Request) { close(answered) }
	held := p.Inject(expiry)
	s.Annotate(pv, wellknown.AnnDeleteAt, longAgo)
	s.WaitHit(held)

	// The sidecar's write lands at the worst time: after the move, and before the policy is set back.
	own, viaProxy := s.proxied()
	move := volumePatch("claimRef")
	move.After = func(proxy.Request) { held.Remove(); <-answered }
	own.Inject(move)
	s.Must(s.run("restore", pv.Name, viaProxy).check(fine))
	s.expectRestored(pv, "data")
	if n := s.Driver.Count(testdriver.Delete); n > 0 {
		t.Errorf("%d calls of DeleteVolume", n)
	}
}

func TestARestoreWithoutPermissionChangesNothing(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	pv := s.trash("data")
	reader := s.Account(harness.RBAC{
		Cluster:   []rbacv1.PolicyRule{harness.Rule("", "persistentvolumes", "get")},
		Namespace: []rbacv1.PolicyRule{harness.Rule("", "persistentvolumeclaims", "get create delete")},
	})
	s.Must(s.run("restore", pv.Name, "--impersonate", s.User(reader)).check(failed, "cannot patch"))
	s.WaitGone(s.NewClaim("data", nil))
	s.Must(s.run("restore", pv.Name).check(fine))
	s.expectRestored(pv, "data")
}

func TestAnInterruptedRestoreIsFinishedByASecondRun(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	pv := s.trash("data")
	p, viaProxy := s.proxied()
	move, policy := volumePatch("claimRef"), volumePatch(`"Delete"`)
	move.LoseReply, policy.Status = true, http.StatusServiceUnavailable
	p.Inject(move)
	p.Inject(policy)
	s.Must(s.run("restore", pv.Name, viaProxy).check(failed, "its data is safe", "still Retain", "again"))
	s.Must(s.run("restore", pv.Name).check(fine))
	s.expectRestored(pv, "data")
}
