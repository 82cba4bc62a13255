package diagnose_test

import (
	"fmt"
	"strings"
	"testing"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func TestStatusCountsAndListsEachObjectOnce(t *testing.T) {
	for name, tc := range map[string]struct {
		world           *world
		namespace, want string
	}{
		"healthy":           {attached(), "", "map[Bound:1] map[Bound:1] map[Attached:1], 0 failing, 0 trashed"},
		"a stuck attach":    {attaching(), "", "map[Bound:1] map[Bound:1] map[Attaching:1], 1 failing, 0 trashed"},
		"a stuck delete":    {released(), "shop", "map[] map[Released:1] map[], 1 failing, 0 trashed"},
		"the trash":         {trashed(), "", "map[] map[Trashed:1] map[], 0 failing, 1 trashed"},
		"another namespace": {attaching(), "other", "map[] map[] map[], 0 failing, 0 trashed"},
	} {
		status := diagnose.Summarize(&tc.world.ClusterState, tc.namespace)
		d := status.Drivers[0]
		got := fmt.Sprintf("%v %v %v, %d failing, %d trashed", d.Claims, d.Volumes, d.Attachments, len(d.Failing), len(d.Trash))
		if got != tc.want || len(status.Drivers) != 1 || status.Failing() != (len(d.Failing) > 0) {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}

func TestAClaimWithoutADriverIsStillListed(t *testing.T) {
	w := pending()
	w.Classes = nil
	status := diagnose.Summarize(&w.ClusterState, "")
	if len(status.Unassigned) != 1 || status.Unassigned[0].Code != "ClassMissing" ||
		!status.Failing() {
		t.Errorf("got %+v", status)
	}
}

func TestARollbackIsCleanOnlyIfThatIsCertain(t *testing.T) {
	for name, tc := range map[string]struct {
		edit  func(*world)
		clean bool
		says  string
	}{
		"only the trash":       {func(*world) {}, true, "stay in the trash"},
		"a class's annotation": {func(w *world) { w.class.Annotations[wellknown.ClassZones] = "a" }, true, "would ignore: fast"},
		"a class's parameter": {
			func(w *world) { w.class.Parameters = map[string]string{wellknown.ClassZones: "a"} }, false, "pass to the driver: fast",
		},
		"an open record":          {(*world).openRecord, false, "could leak: pvc-1"},
		"another driver's record": {func(w *world) { w.openRecord(); w.Journals[0].Driver = "other" }, true, ""},
		"a damaged journal": {
			func(w *world) { w.Journals = []diagnose.Journal{{Driver: driver, Damage: "bad"}} }, false, "Unreadable",
		},
		"a deleted PV in the trash": {func(w *world) { w.terminate(w.pv, wellknown.FinalizerProvisioner) }, false, "would leak: vol"},
		"a PV that is not protected yet": {func(w *world) {
			w.pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
			w.pv.Annotations = map[string]string{wellknown.AnnDeleteAfter: "7d"}
		}, false, "erase at once: vol"},
		"a snapshot with a period": {protectedContent(func(*content) {}), true, "period: monday"},
		"a snapshot that is only held": {
			protectedContent(func(c *content) { c.DeletionTimestamp = new(metav1.Now()) }), false, "erase at once: monday",
		},
		"a snapshot's copy in the trash": {protectedContent(func(c *content) {
			c.Spec.DeletionPolicy = snapshotv1.VolumeSnapshotContentRetain
			c.Annotations = map[string]string{wellknown.AnnMarkedFor: "/", wellknown.AnnDeleteAt: "2030-01-02T15:00:00Z"}
		}), true, "for good: monday"},
		"a snapshot whose time is over": {protectedContent(func(c *content) {
			c.DeletionTimestamp, c.Annotations = new(metav1.Now()), map[string]string{wellknown.AnnMarkedFor: "/", wellknown.AnnWaited: "7d"}
		}), true, ""},
		"a later name, unbound":    {func(w *world) { w.laterName(corev1.VolumeAvailable) }, false, "second volume: vol"},
		"a later name, half bound": {func(w *world) { w.laterName(corev1.VolumeBound) }, false, "second volume: vol"},
		"a later name, bound": {
			func(w *world) { w.laterName(corev1.VolumeBound); w.Claims[0].Spec.VolumeName = "vol" }, true, "",
		},
		"a later name, released":           {func(w *world) { w.laterName(corev1.VolumeReleased) }, true, ""},
		"a later name of an earlier claim": {func(w *world) { w.laterName(corev1.VolumePending); w.Claims[0].UID = "new" }, true, ""},
		"a later name, its claim unread":   {func(w *world) { w.laterName(corev1.VolumePending); w.Claims = nil }, false, "second volume"},
		"a vanished attachment":            {(*world).attacherRecord, false, "is gone: disk on n1"},
		"an attachment with a record":      {func(w *world) { w.attacherRecord(); w.Attachments = attached().Attachments }, true, ""},
		"a detach that may land late": {
			func(w *world) { w.attacherRecord(); w.AttacherJournals[0].AttacherRecords[0].Detached = true }, false, "undo a new attach: disk on n1",
		},
		"attachments unread": {
			func(w *world) { w.attacherRecord(); w.Unread[diagnose.Attachments] = "forbidden" }, false, "checked",
		},
		"a damaged attacher's journal": {
			func(w *world) { w.attacherRecord(); w.AttacherJournals[0].Damage = "bad" }, false, "Unreadable",
		},
		"no right to see it": {func(w *world) { w.Unread[diagnose.Journals] = "forbidden" }, false, "Could not be checked"},
	} {
		w := trashed()
		tc.edit(w)
		// A namespace must not hide what concerns the whole driver.
		got := diagnose.Summarize(&w.ClusterState, "other").Drivers[0].Rollback
		if got.Clean != tc.clean || !strings.Contains(fmt.Sprint(got), tc.says) {
			t.Errorf("%s: got %+v", name, got)
		}
	}
}

type content = snapshotv1.VolumeSnapshotContent

func protectedContent(edit func(*content)) func(*world) {
	c := content{ObjectMeta: metav1.ObjectMeta{Name: "monday", Labels: map[string]string{wellknown.LabelClassDeleteAfter: "1h"}}}
	c.Spec.Driver, c.Spec.DeletionPolicy = driver, snapshotv1.VolumeSnapshotContentDelete
	edit(&c)
	return func(w *world) { w.Contents = append(w.Contents, c) }
}
