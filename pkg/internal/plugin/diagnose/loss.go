package diagnose

import (
	"fmt"
	"regexp"
	"slices"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// missingInBackend reports what the audit does not find. The handle is empty if the object does not tell it.
func (w *walk) missingInBackend(kind findings.Kind, driver, object, handle string) bool {
	for _, audit := range w.Audits {
		section, what := audit.Volumes, "volume"
		if kind == findings.MissingSnapshot {
			section, what = audit.Snapshots, "snapshot"
		}
		i := slices.IndexFunc(section.Findings, func(f findings.Finding) bool {
			return f.Kind == kind && f.Object == object && (handle == "" || f.Handle == handle)
		})
		if audit.Driver != driver || i < 0 {
			continue
		}
		f := section.Findings[i]
		why := fmt.Sprintf("The backend has not listed %s %s since %s, so its data may be gone. The audit last looked %s ago.",
			what, f.Handle, f.FirstSeen.UTC().Format(time.RFC3339), w.age(section.Compared))
		w.find(Stuck, "MissingInBackend", why, recoverBackend.with())
		return true
	}
	return false
}

// isAuditedSince reports whether the audit's reports are complete and recent enough to overrule a Warning of that time.
func (v *view) isAuditedSince(pv *corev1.PersistentVolume, warned time.Time) bool {
	audited := false
	for _, audit := range v.Audits {
		if audit.Driver != volumeDriver(pv) {
			continue
		}
		if audit.Volumes.Omitted > 0 || audit.Volumes.Compared.Before(warned) {
			return false
		}
		audited = true
	}
	return audited
}

func snapshotHandleOf(content *snapshotv1.VolumeSnapshotContent) string {
	return ptr.Deref(ptr.Deref(content.Status, snapshotv1.VolumeSnapshotContentStatus{}).SnapshotHandle, "")
}

// namesANode matches the labels by which drivers tie a volume to one machine, such as topolvm.io/node.
var namesANode = regexp.MustCompile(`(?i)(^|[/.])(node|node[-_]?(name|id)|hostname)$`)

// HomeNode returns the only node that can use a volume, or "". A zone is no such home: its nodes come and go.
func HomeNode(pv *corev1.PersistentVolume, claim *corev1.PersistentVolumeClaim) string {
	if pv.Spec.NodeAffinity == nil || pv.Spec.NodeAffinity.Required == nil || len(pv.Spec.NodeAffinity.Required.NodeSelectorTerms) != 1 {
		return ""
	}
	term := pv.Spec.NodeAffinity.Required.NodeSelectorTerms[0]
	for _, r := range slices.Concat(term.MatchExpressions, term.MatchFields) {
		if r.Operator != corev1.NodeSelectorOpIn || len(r.Values) != 1 {
			continue
		}
		if r.Key == "metadata.name" || namesANode.MatchString(r.Key) || r.Values[0] == claim.Annotations[wellknown.AnnSelectedNode] {
			return r.Values[0]
		}
	}
	return ""
}

// lostNode reports a node-local volume that no node can use any more.
func (w *walk) lostNode(c *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) bool {
	home := HomeNode(pv, c)
	if home == "" || c.DeletionTimestamp != nil || w.AllNodes == nil {
		return false
	}
	selector, err := nodeaffinity.NewNodeSelector(pv.Spec.NodeAffinity.Required)
	if err != nil || slices.ContainsFunc(w.AllNodes, selector.Match) {
		return false
	}
	w.volumeStep(pv)
	why := fmt.Sprintf("The volume is on node %s, which is no longer in the cluster. No pod can use it anywhere else.", home)
	w.find(Stuck, "NodeLost", why, returnNode.with().or(abandonVolume, c.Name, c.Namespace))
	return true
}

// deletedInUse explains a PV that was deleted while its claim is bound to it.
func (w *walk) deletedInUse(pv *corev1.PersistentVolume) {
	data := "The data is intact"
	if pv.Annotations[wellknown.AnnMaybeDeleted] != "" {
		data = "Its volume may be gone, after an earlier DeleteVolume"
	}
	why := fmt.Sprintf("The PV was deleted, stays only as long as %s does, and cannot be attached anew. %s. "+
		"Deleting the claim would apply the policy %s to it.", boundClaim(pv), data, pv.Spec.PersistentVolumeReclaimPolicy)
	w.find(Stuck, "PVDeleted", why, rescueVolume.with(pv.Name))
}

// keepsClaimsData says how to keep the data that goes with a deleted claim, if any does.
func (v *view) keepsClaimsData(c *corev1.PersistentVolumeClaim) advice {
	if c.Spec.VolumeName == "" || c.Status.Phase != corev1.ClaimBound {
		return advice{}
	}
	if pv := v.volumes[c.Spec.VolumeName]; pv != nil && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
		return advice{}
	}
	return keepVolume.with(c.Spec.VolumeName)
}

// keepsVolumesData says how to keep the data of a PV that is due to be deleted or wiped, if it is.
func (v *view) keepsVolumesData(pv *corev1.PersistentVolume) advice {
	isReclaimed := released(pv) || pv.Annotations[wellknown.AnnWiping] != ""
	switch {
	case v.isOverdue(pv):
		return restoreVolume.with(pv.Name)
	case isReclaimed && pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain:
		return keepVolume.with(pv.Name)
	}
	return advice{}
}
