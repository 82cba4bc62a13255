package main

import (
	"encoding/json"
	"fmt"
	"slices"
	"sync"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/client-go/tools/cache"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// The audit is a second witness: it knows only what the driver lists, while the run knows the ledger.

const countAuditFindings = "audit: findings at the end"

type auditReport struct{ Volumes, Snapshots auditSection }

type auditSection struct {
	Compared time.Time
	Totals   map[string]struct{ Count int }
	Findings []struct{ Kind, Handle string }
}

func readAudit(cm *corev1.ConfigMap) (report auditReport, err error) {
	err = json.Unmarshal([]byte(cm.Data["report.json"]), &report)
	return report, err
}

// watchAudit checks each report of a run that leaks nothing.
func (w *world) watchAudit() {
	if !w.plain || w.journal == "off" || w.upstreamRBAC {
		return
	}
	var blamed sync.Map
	trueOf := map[string]*sync.Map{"UnnamedVolume": &w.kept, "SizeDiffers": &w.halfGrown, "UnhealthyVolume": &w.everDegraded}
	check := func(o any) {
		report, err := readAudit(o.(*corev1.ConfigMap))
		if err != nil {
			w.report.problem(misjudged, "%v", err)
		}
		w.report.add("audit: reports checked during the run", 1)
		for _, f := range slices.Concat(report.Volumes.Findings, report.Snapshots.Findings) {
			isTrue := trueOf[f.Kind] != nil && has(trueOf[f.Kind], f.Handle)
			if _, repeated := blamed.LoadOrStore(f, true); !isTrue && !repeated {
				w.report.problem(misjudged, "%s %s is false", f.Kind, f.Handle)
			}
		}
	}
	name := fields.OneTermEqualSelector("metadata.name", wellknown.AuditName(w.s.DriverName, ""))
	_, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ListerWatcher: cache.NewListWatchFromClient(w.s.Client.CoreV1().RESTClient(), "configmaps", w.s.Namespace, name),
		ObjectType:    &corev1.ConfigMap{},
		Handler:       cache.ResourceEventHandlerFuncs{AddFunc: check, UpdateFunc: func(_, o any) { check(o) }},
	})
	go informer.RunWithContext(w.s.Ctx)
}

// hearAudit waits for a report that agrees with the ledger, once the run has settled.
func (w *world) hearAudit() {
	if w.upstreamRBAC {
		return
	}
	settled, want, hidden := time.Now(), w.trueFindings(), map[string]bool{}
	for _, v := range w.s.Driver.Volumes() {
		hidden[v.ID] = isNeverListed(v)
	}
	cm := &corev1.ConfigMap{ObjectMeta: w.s.Meta(wellknown.AuditName(w.s.DriverName, ""))}
	var wrong []string
	w.s.Until("the audit's verdict", func() bool {
		w.s.Get(cm)
		report, err := readAudit(cm)
		wrong = []string{fmt.Sprintf("no pass has ended since the run settled (%v)", err)}
		if report.Volumes.Compared.After(settled) && report.Snapshots.Compared.After(settled) {
			wrong = report.differences(want, hidden)
		}
		return len(wrong) == 0 || time.Since(settled) > 15*w.lease
	})
	for _, text := range wrong {
		w.report.problem(misjudged, "%s", text)
	}
	w.report.add(countAuditFindings, 0)
	for kind, handles := range want {
		w.report.add(countAuditFindings, len(handles))
		w.report.add(countAuditFindings+": "+kind, len(handles))
	}
}

// differences goes by the totals too, since a long report is cut short.
func (r auditReport) differences(want map[string][]string, hidden map[string]bool) (wrong []string) {
	for _, f := range slices.Concat(r.Volumes.Findings, r.Snapshots.Findings) {
		// That is true until the driver has answered for the volume, and it is asked about only so many in a pass.
		if f.Kind == "Unlisted" && hidden[f.Handle] {
			continue
		}
		if !slices.Contains(want[f.Kind], f.Handle) {
			wrong = append(wrong, fmt.Sprintf("%s %s is false", f.Kind, f.Handle))
		}
	}
	for kind, handles := range want {
		if got := r.Volumes.Totals[kind].Count + r.Snapshots.Totals[kind].Count; got != len(handles) {
			wrong = append(wrong, fmt.Sprintf("there are %d of %s, and the audit has %d", len(handles), kind, got))
		}
	}
	return wrong
}

// trueFindings returns the handles that the audit must report, by kind.
func (w *world) trueFindings() map[string][]string {
	want := map[string][]string{}
	note := func(kind, handle string) { want[kind] = append(want[kind], handle) }
	pvs := map[string][]corev1.PersistentVolume{}
	for _, pv := range w.s.PVs() {
		pvs[pv.Spec.CSI.VolumeHandle] = append(pvs[pv.Spec.CSI.VolumeHandle], pv)
	}
	attached := w.attachedNodeIDs()
	for _, v := range w.s.Driver.Volumes() {
		naming := pvs[v.ID]
		delete(pvs, v.ID)
		hasItsSize := func(pv corev1.PersistentVolume) bool { return pv.Spec.Capacity.Storage().Value() == v.Bytes }
		switch {
		case isNeverListed(v):
		case len(naming) == 0:
			note("UnnamedVolume", v.ID)
		default:
			if slices.ContainsFunc(naming, isStaying) && !slices.ContainsFunc(naming, hasItsSize) {
				note("SizeDiffers", v.ID)
			}
			isElsewhere := func(id string) bool { return !slices.Contains(v.Nodes(), id) }
			if !slices.ContainsFunc(attached[v.ID], isElsewhere) {
				for range slices.DeleteFunc(v.Nodes(), func(id string) bool { return slices.Contains(attached[v.ID], id) }) {
					note("StrayPublication", v.ID)
				}
			}
		}
	}
	for handle, naming := range pvs {
		if slices.ContainsFunc(naming, isStaying) {
			note("MissingVolume", handle)
		}
	}
	want["UnnamedSnapshot"] = w.snapshotsWithoutContent()
	return want
}

func (w *world) snapshotsWithoutContent() (handles []string) {
	contents, err := w.s.SnapshotClient().VolumeSnapshotContents().List(w.s.Ctx, metav1.ListOptions{})
	w.s.Must(err)
	for _, snapshot := range w.s.Driver.Snapshots() {
		isIts := func(c snapshotv1.VolumeSnapshotContent) bool {
			return "snapshot-"+string(c.Spec.VolumeSnapshotRef.UID) == snapshot.Name
		}
		if !slices.ContainsFunc(contents.Items, isIts) {
			handles = append(handles, snapshot.ID)
		}
	}
	return handles
}

func isNeverListed(v testdriver.Volume) bool {
	return v.Parameters[testdriver.ParamHabits] == testdriver.MissingFromList.String()
}

func isStaying(pv corev1.PersistentVolume) bool {
	return pv.Status.Phase != corev1.VolumeReleased || pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete
}

// attachedNodeIDs has an entry for each attachment that is stuck, by its volume's handle.
func (w *world) attachedNodeIDs() map[string][]string {
	attached := map[string][]string{}
	for _, va := range w.s.Attachments() {
		if pv, found := w.pvs.Get(*va.Spec.Source.PersistentVolumeName); found {
			attached[pv.Spec.CSI.VolumeHandle] = append(attached[pv.Spec.CSI.VolumeHandle], va.Annotations[wellknown.AnnNodeID])
		}
	}
	return attached
}
