package plugin_test

import (
	"maps"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/protobuf/proto"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// waitCopied waits until the copy of a PV's claim has some text.
func (s scenario) waitCopied(pv *corev1.PersistentVolume, text string) {
	s.T.Helper()
	s.WaitFor(pv, "to have a copy of its claim", func() bool { return strings.Contains(pv.Annotations[wellknown.AnnClaim], text) })
}

func (s scenario) answering(answer string, args ...string) func() result {
	cmd := s.command(args...)
	cmd.Stdin = strings.NewReader(answer + "\n")
	return s.start(cmd)
}

// expectNoWrites runs a command that must change nothing.
func (s scenario) expectNoWrites(line string, code int, parts ...string) {
	s.T.Helper()
	api, viaProxy := s.proxied()
	s.Must(s.run(append(strings.Fields(line), viaProxy)...).check(code, parts...))
	for _, r := range api.Requests("", "") {
		if isRealWrite(r) {
			s.T.Errorf("%s wrote: %s %s", line, r.Verb, r.Resource)
		}
	}
}

func (s scenario) expectKeptForGood(pv *corev1.PersistentVolume) {
	s.T.Helper()
	s.WaitPhase(pv, corev1.VolumeReleased)
	_, exists := s.Driver.Volume(pv.Spec.CSI.VolumeHandle)
	retains := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
	if !exists || !retains || pv.Annotations[wellknown.AnnDeleteAt] != "" {
		s.T.Fatalf("the volume is not kept for good: %+v", pv)
	}
}

func TestARestoredClaimIsAsItLastWasWithoutItsBindingOrAnOwnerThatIsGone(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Rewrite: roundUp})
	stays, goes := s.Secret("stays", nil), s.Secret("goes", nil)
	claim := s.Claim("data", s.Class("careful", keepThreeDays), harness.Size("900Mi"), func(c *corev1.PersistentVolumeClaim) {
		c.Labels = map[string]string{"app": "db", "removed": "soon"}
		c.Annotations = map[string]string{"backup": "daily", "large": strings.Repeat("x", 20<<10), wellknown.AnnAlphaSelectedNode: ""}
		for _, owner := range []*corev1.Secret{stays, goes} {
			c.OwnerReferences = append(c.OwnerReferences, metav1.OwnerReference{APIVersion: "v1", Kind: "Secret", Name: owner.Name, UID: owner.UID})
		}
	})
	pv := s.WaitBound(claim)
	s.Patch(claim, `{"metadata": {"labels": {"removed": null, "added": "last"}}}`)
	s.Delete(claim)
	s.waitTrashed(pv)
	s.waitCopied(pv, "added")
	s.Delete(goes)
	s.Secret("goes", nil)

	s.expectNoWrites("restore pvc/data --dry-run", fine, "would be restored and bound to pv/"+pv.Name)
	s.says("restore pvc/data", fine, "is restored", "no longer belongs to Secret goes", "1 of the old claim's")
	got := s.expectRestored(pv, "data")
	wantAnnotations := map[string]string{"backup": "daily", "pv.kubernetes.io/bind-completed": "yes"}
	if !maps.Equal(got.Labels, map[string]string{"app": "db", "added": "last"}) || !maps.Equal(got.Annotations, wantAnnotations) {
		t.Errorf("the claim has the labels %v and the annotations %v", got.Labels, got.Annotations)
	}
	owners := got.OwnerReferences
	if len(owners) != 1 || owners[0].UID != stays.UID || got.Spec.Resources.Requests.Storage().String() != "900Mi" {
		t.Errorf("the claim has the owners %v and the request %v", owners, got.Spec.Resources.Requests)
	}
	s.Must(s.run("restore", "pvc/data").check(failed, "is bound to pv/"+pv.Name))
}

func TestHelmKnowsItsClaimAgainAfterAnUninstallThatTookTheClassToo(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar(harness.FastElection()...)
	chart := filepath.Join(s.Dir, "app")
	s.Must(os.MkdirAll(filepath.Join(chart, "templates"), 0o755))
	s.write("app/Chart.yaml", "{apiVersion: v2, name: app, version: 1.0.0}")
	s.write("app/templates/all.yaml", strings.NewReplacer("CLASS", s.Name("own"), "DRIVER", s.DriverName).Replace(`
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata: {name: CLASS}
provisioner: DRIVER
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data}
spec: {storageClassName: CLASS, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Gi}}}
`))
	s.Helm("install", "app", chart)
	pv := s.WaitBound(s.NewClaim("data", nil))
	s.Kubectl("annotate", "storageclass", s.Name("own"), wellknown.ClassDeleteAfter+"=7d")
	s.waitCopied(pv, "meta.helm.sh/release-name")

	s.Helm("uninstall", "app")
	s.says("restore pvc/data", fine, "is restored")
	s.Helm("install", "app", chart)
	s.expectRestored(pv, "data")
}

func TestAllOfADeletedNamespaceIsRestored(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	shop, class := s.ExtraNamespace("shop"), s.Class("careful", keepThreeDays)
	claimIn := func(name string) (*corev1.PersistentVolumeClaim, *corev1.PersistentVolume) {
		claim := s.Claim(name, class, func(c *corev1.PersistentVolumeClaim) { c.Namespace = shop })
		return claim, s.WaitBound(claim)
	}
	earlier, oldest := claimIn("twice")
	s.Delete(earlier)
	s.WaitGone(earlier)
	_, latest := claimIn("twice")
	a, pvOfA := claimIn("a")
	b, pvOfB := claimIn("b")
	bystander := s.trash("bystander")
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: shop}}
	s.Delete(namespace)
	s.WaitGone(namespace)

	s.expectNoWrites("restore --all --dry-run -n "+shop, failed, "pvc/a in "+shop+" would be", "pvc/b in", "has had 2 volumes")
	api, viaProxy := s.proxied()
	policy := volumePatch(`"Delete"`)
	policy.Status = http.StatusServiceUnavailable
	api.Inject(policy)
	s.Must(s.run("restore", "--all", "-n", shop, viaProxy).check(failed, "is restored", "its data is safe"))
	s.Must(s.run("restore", "--all", "-n", shop).check(failed, "is restored", "name the PV", "pv/"+oldest.Name, "pv/"+latest.Name))
	s.Must(s.run("restore", "pvc/twice", "-n", shop).check(failed, "name the PV"))
	s.Must(s.run("restore", latest.Name).check(fine))
	s.expectNoWrites("restore --all --replace --yes -n "+shop, fine, "No claim was restored")
	for claim, pv := range map[*corev1.PersistentVolumeClaim]*corev1.PersistentVolume{a: pvOfA, b: pvOfB, earlier: latest} {
		if got := s.WaitBound(claim); got.Name != pv.Name || got.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete {
			t.Errorf("claim %s has PV %s, with policy %s", claim.Name, got.Name, got.Spec.PersistentVolumeReclaimPolicy)
		}
	}
	s.waitTrashed(oldest)
	s.waitTrashed(bystander)
}

func TestAStatefulSetsEmptyClaimIsSwappedOutWhileItsControllerRuns(t *testing.T) {
	s := scenario{withWorkloads.Scenario(t, harness.Setup{})}
	s.StartSidecar()
	labels, pod := map[string]string{"app": "db"}, s.NewPod("db-0", s.Node("n1", ""))
	template := s.NewClaim("data", s.Class("keep", keepThreeDays))
	s.Create(&appsv1.StatefulSet{ObjectMeta: s.Meta("db"), Spec: appsv1.StatefulSetSpec{
		Selector: &metav1.LabelSelector{MatchLabels: labels}, VolumeClaimTemplates: []corev1.PersistentVolumeClaim{*template},
		Template: corev1.PodTemplateSpec{ObjectMeta: metav1.ObjectMeta{Labels: labels}, Spec: pod.Spec},
	}})
	claim := s.NewClaim("data-db-0", nil)
	old := s.WaitBound(claim)
	s.Patch(claim, `{"metadata": {"labels": {"backup": "daily"}}}`)
	s.waitCopied(old, "daily")
	s.WaitExists(pod)
	s.Delete(claim, pod)
	s.waitTrashed(old)
	s.WaitFor(claim, "to be made again", func() bool { return claim.Spec.VolumeName != old.Name })
	empty := s.WaitBound(claim)
	s.WaitExists(pod)

	s.expectNoWrites("restore pvc/data-db-0", failed, "already exists", "--replace")
	s.expectNoWrites("restore pvc/data-db-0 --replace", failed, "pv/"+empty.Name+" is kept",
		"delete pod -n "+s.Namespace+" db-0", "nothing was changed")
	s.expectNoWrites("restore pvc/data-db-0 --replace --dry-run", fine, "would be kept as pv/"+empty.Name)
	impatient := s.answering("y", "restore", "pvc/data-db-0", "--replace", "--timeout=2s")
	s.Must(impatient().check(failed, "its data is safe", "its pods stop (db-0)"))

	// The controller wins the race for the name.
	api, viaProxy := s.proxied()
	api.Inject(proxy.Fault{Verb: "create", Resource: "persistentvolumeclaims", Match: isRealWrite, Status: http.StatusConflict})
	wait := s.answering("y", "restore", "pvc/data-db-0", "--replace", viaProxy)
	s.Delete(pod)
	s.Must(wait().check(fine, "is restored and bound to pv/"+old.Name))
	if got := s.expectRestored(old, "data-db-0"); got.Labels["backup"] != "daily" || old.Annotations[wellknown.AnnRestoring] != "" {
		t.Errorf("the claim has the labels %v, and its PV the annotations %v", got.Labels, old.Annotations)
	}
	s.expectKeptForGood(empty)
	s.Kubectl("delete", "statefulset", "db")
	s.WaitVolumes(2)
}

func TestAReplacementDeletesNoClaimBeforeItsVolumeIsSafeAndCanBeUndone(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	old := s.trash("data")
	successor := s.Claim("data", s.Class("careless"))
	displaced := s.WaitBound(successor)
	api, viaProxy := s.proxied()
	retain := volumePatch(wellknown.AnnReplacedBy + `":"`)
	retain.Status = http.StatusServiceUnavailable
	api.Inject(retain)
	s.Must(s.run("restore", "pvc/data", "--replace", "--yes", viaProxy).check(failed, "its data is safe"))
	if !s.Get(successor) || successor.DeletionTimestamp != nil {
		t.Fatal("the claim was deleted although its volume was not retained")
	}
	s.Must(s.run("restore", "--all", "--replace", "--yes").check(fine, "is kept as pv/"+displaced.Name))
	s.expectRestored(old, "data")
	s.expectKeptForGood(displaced)

	s.Must(s.run("restore", displaced.Name, "--replace", "--yes").check(fine, "Its policy stays Retain"))
	s.expectKeptForGood(old)
	if got := s.WaitBound(successor); got.Name != displaced.Name {
		t.Errorf("the claim has PV %s", got.Name)
	}
}

func TestAReplacementThatLosesToTheDeadlineLeavesTheNewClaimAlone(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	old := s.trash("data")
	successor := s.Claim("data", s.Class("fast"))
	s.WaitBound(successor)
	deleting := s.Driver.Inject(testdriver.Fault{Method: testdriver.Delete, Hang: true})
	api, viaProxy := s.proxied()
	move := volumePatch("claimRef")
	move.Hang = true
	held := api.Inject(move)
	wait := s.start(s.command("restore", "pvc/data", "--replace", "--yes", viaProxy))
	s.WaitHit(held)
	s.Annotate(old, wellknown.AnnDeleteAt, longAgo)
	s.WaitHit(deleting)
	held.Remove()
	s.Must(wait().check(failed, "too late"))
	if pv := s.WaitBound(successor); successor.DeletionTimestamp != nil || pv.Spec.PersistentVolumeReclaimPolicy != "Delete" {
		t.Errorf("the new claim or its PV was changed: %+v", pv)
	}
}

func TestTheTrashIsListedKeptExtendedAndPurged(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	s.says("trash list", fine, "The trash has no volume")
	kept, extended, purged := s.trash("kept"), s.trash("extended"), s.trash("purged")
	s.says("trash list", fine, "KEPT UNTIL", s.Namespace+" kept "+kept.Name+" 1Gi")
	s.says("trash list -A -o json", fine, `"volume": "`+purged.Name)

	s.Must(s.run("trash", "keep", "pvc/kept").check(fine, "kept for good"))
	s.expectKeptForGood(kept)
	s.Must(s.run("trash", "purge", kept.Name, "--yes").check(failed, "not in the trash"))
	s.Must(s.run("restore", "pvc/kept").check(failed, "these are retained", kept.Name))

	before, err := time.Parse(time.RFC3339, extended.Annotations[wellknown.AnnDeleteAt])
	s.Must(err)
	s.Must(s.run("trash", "extend", extended.Name, "--by", "soon").check(failed, "not a duration"))
	s.Must(s.run("trash", "extend", extended.Name, "--by", "7d").check(fine))
	s.WaitMessage(extended, before.Add(7*24*time.Hour).Format(time.RFC3339))

	s.expectNoWrites("trash purge --all", failed, purged.Name, extended.Name, "nothing was changed")
	s.Must(s.answering("yes", "trash", "purge", "pvc/purged")().check(fine, "pv/"+purged.Name+" is deleted"))
	s.Delete(extended)
	s.Must(s.run("trash", "keep", "--all").check(failed, "has itself been deleted"))
	s.WaitVolumes(2)
	s.Must(s.run("restore", "pv/"+extended.Name).check(fine))
	s.expectRestored(extended, "extended")
}

func TestAPurgeSparesANamesakeThatOnlyASignPointsTo(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar(sendClaimNames)
	class := s.Class("shared", keepThreeDays, signWithoutPath)
	old := s.fillAndTrash("data", class)
	s.fill("data", class)
	s.Must(s.run("trash", "purge", "pvc/data", "--yes").check(stuck, "kept for good"))
	s.expectKeptForGood(old)
}

func TestKeepingAVolumeThatLosesToTheDeadlineSaysSo(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	pv := s.trash("data")
	deleting := s.Driver.Inject(testdriver.Fault{Method: testdriver.Delete, Hang: true})
	api, viaProxy := s.proxied()
	keep := volumePatch(wellknown.AnnDeleteAt)
	keep.Hang = true
	held := api.Inject(keep)
	wait := s.start(s.command("trash", "keep", pv.Name, viaProxy))
	s.WaitHit(held)
	s.Annotate(pv, wellknown.AnnDeleteAt, longAgo)
	s.WaitHit(deleting)
	held.Remove()
	s.Must(wait().check(failed, "not in the trash", "policy Delete"))
}

// roundUp makes a volume larger than its request, as most drivers do.
func roundUp(reply proto.Message) { reply.(*csi.CreateVolumeResponse).Volume.CapacityBytes = 1 << 30 }
