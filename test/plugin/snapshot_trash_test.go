package plugin_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// album has a claim with data, and a snapshot class with a period.
type album struct {
	scenario
	sidecar *harness.Sidecar
	api     *proxy.Proxy
	storage *storagev1.StorageClass
	class   *snapshotv1.VolumeSnapshotClass
	claim   *corev1.PersistentVolumeClaim
}

func newAlbum(t *testing.T, period string) *album {
	a := &album{scenario: scenario{cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapSnapshot | testdriver.CapListSnapshots})}}
	a.Build("./cmd/kubectl-outrigger")
	a.RunSnapshotController()
	a.api = a.NewProxy()
	a.sidecar = a.NewSidecar(harness.SidecarOptions{
		Args: harness.FastRetry("--controllers=all", "--late-call-wait=200ms"), Proxy: a.api,
		Account: a.Account(harness.OutriggerRBAC("snapshotter").With(
			harness.Rule(snapshotv1.GroupName, "volumesnapshots", "get"),
			harness.Rule(snapshotv1.GroupName, "volumesnapshotcontents", "create delete"))),
	}).Start()
	a.storage = a.Class("fast")
	a.class = a.SnapshotClass("daily", func(c *snapshotv1.VolumeSnapshotClass) { c.Parameters[wellknown.ClassDeleteAfter] = period })
	a.claim = a.Claim("data", a.storage)
	a.Must(a.Driver.Write(a.WaitBound(a.claim).Spec.CSI.VolumeHandle, "thesis"))
	return a
}

func (a *album) take(name string) (*snapshotv1.VolumeSnapshot, *snapshotv1.VolumeSnapshotContent) {
	snapshot := a.Snapshot(name, a.claim, a.class)
	a.WaitReady(snapshot)
	c := harness.ContentOf(snapshot)
	a.WaitFor(c, "to be unmarked", func() bool { return c.Labels[wellknown.LabelInDoubt] == "" })
	return snapshot, c
}

func (a *album) trash(name string) (copied *snapshotv1.VolumeSnapshotContent) {
	snapshot, c := a.take(name)
	a.Delete(snapshot)
	a.WaitGone(snapshot)
	return &snapshotv1.VolumeSnapshotContent{ObjectMeta: metav1.ObjectMeta{Name: "trash-" + string(c.UID)}}
}

// once runs a command line that must work the first time.
func (a *album) once(line string, code int, parts ...string) result {
	a.T.Helper()
	r := a.run(strings.Fields(line)...)
	a.Must(r.check(code, parts...))
	return r
}

// hintIn returns the plugin's command line at the end of a text.
func hintIn(text string) string {
	return strings.TrimRight(text[strings.LastIndex(text, "kubectl outrigger ")+len("kubectl outrigger "):], ".\n")
}

func (a *album) expectData(name string) {
	a.T.Helper()
	claim := a.Claim("from-"+name, a.storage, harness.RestoreOf(&snapshotv1.VolumeSnapshot{ObjectMeta: a.Meta(name)}))
	if !a.Driver.Holds(a.WaitBound(claim).Spec.CSI.VolumeHandle, "thesis") {
		a.T.Errorf("a claim from %s lacks the data", name)
	}
}

func (a *album) expectContents(want int) {
	a.T.Helper()
	a.Until(fmt.Sprint(want, " contents"), func() bool {
		all, err := a.SnapshotClient().VolumeSnapshotContents().List(a.Ctx, metav1.ListOptions{})
		a.Must(err)
		count := 0
		for _, c := range all.Items {
			if c.Spec.Driver == a.DriverName {
				count++
			}
		}
		return count == want
	})
	if got := len(a.Driver.Snapshots()); got != want {
		a.T.Errorf("the backend has %d snapshots, want %d", got, want)
	}
}

func TestADeletedSnapshotComesBackWithItsDataAndItsPeriod(t *testing.T) {
	for _, stopped := range []bool{false, true} {
		t.Run(fmt.Sprint("sidecar stopped: ", stopped), func(t *testing.T) {
			a := newAlbum(t, "7d")
			alone, aloneContent := a.take("alone")
			together, togetherContent := a.take("together")
			if stopped {
				a.sidecar.Kill()
			}
			remove := func(snapshot *snapshotv1.VolumeSnapshot, c *snapshotv1.VolumeSnapshotContent) {
				a.Delete(snapshot)
				a.Until("the content's deletion", func() bool { return !a.Get(c) || stopped && c.DeletionTimestamp != nil })
			}
			// Only the driver can tell that a deleted content's snapshot is still there.
			restore := func(line, name string) {
				if stopped {
					a.once(line+" --timeout=5s", waiting, name, "is not ready yet", "the driver may have carried it out")
				} else {
					a.once(line, fine, name, "is restored, and ready")
				}
			}
			remove(alone, aloneContent)
			a.once("restore volumesnapshot/alone --dry-run", fine, "would be restored")
			restore("restore volumesnapshot/alone", "volumesnapshot/alone")
			a.Delete(a.claim, a.class)
			remove(together, togetherContent)
			restore("restore --all", "volumesnapshot/together")
			if stopped {
				a.sidecar.Start()
			}
			a.expectData("alone")
			a.expectData("together")
			a.expectContents(2)

			again := &snapshotv1.VolumeSnapshot{ObjectMeta: a.Meta("together")}
			a.Delete(again)
			a.WaitGone(again)
			a.once("trash list", fine, "SNAPSHOT", "together")
			a.once("trash purge --all --yes", fine, "Snapshots left in the trash: 1")
			a.once("trash purge --all --yes --snapshots", fine, "volumesnapshot/together is deleted")
			a.once("restore volumesnapshot/together", failed, "is gone")
			a.expectContents(1)
		})
	}
}

func TestANamespaceGoesAtOnceAndItsSnapshotsComeBack(t *testing.T) {
	a := newAlbum(t, "7d")
	a.take("monday")
	namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: a.Namespace}}
	// The sidecar's account must outlive the namespace.
	a.sidecar.Kill()
	a.StartSidecar(harness.FastRetry("--controllers=snapshotter", "--late-call-wait=200ms")...)
	a.Delete(namespace)
	a.WaitGone(namespace)
	a.once("restore volumesnapshot/monday", failed, "kubectl create namespace "+a.Namespace)
	a.Kubectl("create", "namespace", a.Namespace)
	a.once("restore --all", fine, "volumesnapshot/monday", "is restored, and ready")
	a.StartSidecar(harness.FastRetry("--controllers=provisioner")...)
	a.expectData("monday")
}

func TestASnapshotWithoutAPeriodIsRescuedOnlyWhileItExists(t *testing.T) {
	a := newAlbum(t, "0")
	a.trash("gone")
	a.once("restore volumesnapshot/gone", failed, "is gone")
	retained, retainedContent := a.take("retained")
	a.Patch(retainedContent, `{"spec": {"deletionPolicy": "Retain"}}`)
	a.Delete(retained)
	a.WaitGone(retained)
	a.once("restore volumesnapshot/retained", fine, "is restored", "stays Retain")
	a.once("restore volumesnapshot/retained", fine, "is restored")

	snapshot, c := a.take("due")
	a.once("restore volumesnapshot/due", failed, "is not deleted")
	a.sidecar.Kill()
	a.Delete(snapshot)
	a.WaitFor(c, "to be deleted", func() bool { return c.DeletionTimestamp != nil })
	a.says("restore volumesnapshot/due --timeout=3s", waiting, "is not ready yet")
	a.sidecar.Start()
	a.expectData("due")
	a.expectData("retained")
}

func TestTheTrashCommandsAndTheirHintsWorkForSnapshots(t *testing.T) {
	a := newAlbum(t, "1h")
	a.trash("monday")
	type entry struct{ Snapshot, DeleteAt string }
	before := decode[[]entry](a.scenario, a.once("trash list --snapshots -o json", fine))
	a.once("trash extend volumesnapshot/monday --by 7d", fine, "is kept until")
	if after := decode[[]entry](a.scenario, a.once("trash list --snapshots -o json", fine)); after[0].DeleteAt <= before[0].DeleteAt {
		t.Errorf("the deadline went from %v to %v", before, after)
	}
	if volumes := a.once("trash list -o json", fine).stdout; strings.TrimSpace(volumes) != "[]" {
		t.Errorf("the list of volumes is %s", volumes)
	}
	a.once("trash purge volumesnapshot/monday", failed, "nothing was changed")
	a.take("monday")
	a.once(hintIn(a.once("restore volumesnapshot/monday", failed, "another volumesnapshot/monday exists").stderr), fine)
	a.expectData("monday-restored")

	a.trash("kept")
	a.once(hintIn(a.once("trash keep volumesnapshot/kept", fine, "kept for good").stdout), fine, "stays Retain")

	a.api.Inject(proxy.Fault{Verb: "create", Resource: "volumesnapshotcontents", Status: http.StatusForbidden})
	hold := func(name string) string {
		snapshot, _ := a.take(name)
		a.Delete(snapshot)
		return a.WaitEvent(snapshot, wellknown.ReasonSnapshotDeleteError, "is held").Message
	}
	a.once(hintIn(strings.Split(hold("purged"), "`")[1])+" --yes", fine, "is deleted")
	hold("held")
	a.once(hintIn(a.once("trash keep volumesnapshot/held", failed).stderr), fine, "is restored")
	a.expectData("held")
	a.expectContents(4)
}

func TestASnapshotsRestoreCanBeRunAgainAfterAnyWrite(t *testing.T) {
	a := newAlbum(t, "1h")
	api, through := a.proxied()
	isRealWrite := func(r proxy.Request) bool { return r.IsWrite() && !r.Query.Has("dryRun") }
	const writes = 7
	for skip := range writes {
		name := fmt.Sprint("day-", skip)
		a.trash(name)
		api.Inject(proxy.Fault{Match: isRealWrite, Skip: skip, Times: 1, StatusAfter: http.StatusBadGateway})
		a.once("restore volumesnapshot/"+name+" "+through, failed, "run it again")
		a.once("restore volumesnapshot/"+name, fine, "is restored, and ready")
		a.expectContents(skip + 1)
	}
	a.expectData("day-2")
}

func TestASnapshotsRestoreAndItsDeadlineExcludeEachOther(t *testing.T) {
	a := newAlbum(t, "1h")
	const longAgo = "2020-01-01T00:00:00Z"
	for i, verb := range []string{"patch", "delete"} {
		name := "before-" + verb
		copied := a.trash(name)
		held := a.api.Inject(proxy.Fault{Verb: verb, Resource: "volumesnapshotcontents", Times: 1, Hang: true})
		a.Annotate(copied, wellknown.AnnDeleteAt, longAgo)
		a.WaitHit(held)
		first, second := a.start(a.command("restore", "volumesnapshot/"+name)), a.start(a.command("restore", "volumesnapshot/"+name))
		a.Must(first().check(fine))
		a.Must(second().check(fine))
		held.Remove()
		a.expectData(name)
		a.expectContents(i + 1)
	}
	copied := a.trash("late")
	deleting := a.Driver.Inject(testdriver.Fault{Method: testdriver.DeleteSnapshot, Hang: true})
	a.Annotate(copied, wellknown.AnnDeleteAt, longAgo)
	a.WaitHit(deleting)
	a.once("trash list", fine, "late", "(being deleted)")
	a.once("restore volumesnapshot/late --timeout=5s", waiting, "is not ready yet", "the driver may have carried it out")
	deleting.Remove()
	a.WaitEvent(&snapshotv1.VolumeSnapshot{ObjectMeta: a.Meta("late")}, wellknown.ReasonSnapshotCheckFailed, "")
}

func TestAnUnfinishedRestoreThatIsDeletedGoesBackToTheTrash(t *testing.T) {
	a := newAlbum(t, "1h")
	api, through := a.proxied()
	a.trash("monday")
	isLastWrite := func(r proxy.Request) bool {
		return r.IsWrite() && !r.Query.Has("dryRun") && r.Resource == "volumesnapshots"
	}
	api.Inject(proxy.Fault{Match: isLastWrite, Status: http.StatusBadGateway})
	a.once("restore volumesnapshot/monday "+through, failed, "run it again")
	type entry struct{ Content, State string }
	listed := decode[[]entry](a.scenario, a.once("trash list --snapshots -o json", fine))
	if len(listed) != 1 || listed[0].State != "restoring" {
		t.Fatalf("the list is %v", listed)
	}
	made := &snapshotv1.VolumeSnapshotContent{ObjectMeta: metav1.ObjectMeta{Name: listed[0].Content}}
	a.Delete(made)
	a.WaitGone(made)
	a.once("restore volumesnapshot/monday", fine, "is restored, and ready")
	a.expectData("monday")
	a.expectContents(1)
}

func TestARestoreOfAllThatIsDeclinedNamesTheSnapshotsThatItLeaves(t *testing.T) {
	a := newAlbum(t, "1h")
	a.trash("monday")
	kept := a.Class("kept", func(c *storagev1.StorageClass) { c.Parameters[wellknown.ClassDeleteAfter] = "1h" })
	claim := a.Claim("taken", kept)
	pv := a.WaitBound(claim)
	a.Delete(claim)
	a.WaitFor(pv, "to be in the trash", func() bool { return pv.Annotations[wellknown.AnnDeleteAt] != "" })
	a.WaitBound(a.Claim("taken", kept))
	said := a.once("restore --all --replace", failed, "nothing was changed", "Snapshots left in the trash: 1").stderr
	hint, _, _ := strings.Cut(hintIn(said), "\n")
	a.once(hint, failed, "volumesnapshot/monday", "is restored, and ready")
}
