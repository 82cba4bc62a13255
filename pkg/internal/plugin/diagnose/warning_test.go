package diagnose_test

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func (w *world) warn(o metav1.Object, reason string) *corev1.Event {
	e := w.event(o, corev1.EventTypeWarning, reason, "Its words")
	e.Source.Component = driver + "_outrigger"
	return e
}

func TestAnObjectIsNotFineWhileAWarningHolds(t *testing.T) {
	warned := func(reason string, more ...func(*world)) func(*world) {
		return func(w *world) {
			w.warn(w.claim, reason)
			for _, edit := range more {
				edit(w)
			}
		}
	}
	audited := func(ago time.Duration, omitted int) func(*world) {
		return func(w *world) {
			w.Audits = []findings.Report{{Driver: driver, Volumes: findings.Section{Compared: w.ago(ago).Time, Omitted: omitted}}}
		}
	}
	const holds = "Stuck Warning"
	check(t, theClaim(), []diagnosis{
		{"a later release's reason", attached, warned("Novel"), holds, "Novel: Its words"},
		{"on its PV", attached, func(w *world) { w.warn(w.pv, wellknown.ReasonClaimCopyFailed) }, holds, "ClaimCopyFailed"},
		{"someone else's", attached, func(w *world) { w.event(w.claim, "Warning", "Novel", "") }, "OK", ""},
		{"about an earlier PV", attached, warned("Novel", func(w *world) { w.pv.CreationTimestamp.Time = w.Now }), "OK", ""},
		{"a retry that has stopped", attached, warned("Novel", func(w *world) {
			w.Events[0].Annotations, w.Events[0].LastTimestamp = map[string]string{wellknown.AnnCause: wellknown.CauseOther}, *w.ago(time.Hour / 2)
		}), "OK", ""},
		{"a volume that was given up", attached, warned(wellknown.ReasonVolumeGivenUp), holds, ""},
		{"a volume that was retained", attached, warned(wellknown.ReasonVolumeRetained), "OK Warning", ""},
		{"a failure before it was bound", attached, warned(wellknown.ReasonProvisioningFailed), "OK", ""},
		{"a replay that goes on", attached, warned(wellknown.ReasonProvisioningFailed, (*world).openRecord), holds, ""},
		{"its own volume's record, about to be closed", attached,
			warned(wellknown.ReasonProvisioningFailed, (*world).openRecord, func(w *world) {
				w.Journals[0].Records[0].Volume = w.pv.Name
			}), "OK", ""},
		{"a mutable key that is refused", attached, warned(wellknown.ReasonParametersFailed, func(w *world) {
			w.pv.Status.Message = "Cannot apply " + wellknown.ClassMutablePrefix + "team"
		}), holds, "ParametersFailed"},
		{"one that has been applied since", attached, warned(wellknown.ReasonParametersFailed), "OK", ""},
		{"a failure before it was attached", attached, warned(wellknown.ReasonAttachFailed), "OK", ""},
		{"a missing disk", attached, warned(wellknown.ReasonVolumeMissing), holds, ""},
		{"one that the audit has found again", attached, warned(wellknown.ReasonVolumeMissing, audited(0, 0)), "OK", ""},
		{"one after the audit's report", attached, warned(wellknown.ReasonVolumeMissing, audited(time.Minute, 0)), holds, ""},
		{"one that did not fit the report", attached, warned(wellknown.ReasonVolumeMissing, audited(0, 1)), holds, ""},
	})
}

func TestOnlyAVolumeOfOneNodeCanLoseIt(t *testing.T) {
	tiedBy := func(key string, nodeHasIt bool) func(*world) {
		return func(w *world) {
			here := []corev1.NodeSelectorRequirement{{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{"x"}}}
			w.pv.Spec.NodeAffinity = &corev1.VolumeNodeAffinity{
				Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{MatchExpressions: here}}},
			}
			w.AllNodes = []*corev1.Node{&w.Nodes[0]}
			if nodeHasIt {
				w.Nodes[0].Labels = map[string]string{key: "x"}
			}
		}
	}
	check(t, theClaim(), []diagnosis{
		{"by its host name", attached, tiedBy(corev1.LabelHostname, false), "Stuck NodeLost", "node x"},
		{"by a driver's label", attached, tiedBy("openebs.io/nodename", false), "Stuck NodeLost", "node x"},
		{"its node is there", attached, tiedBy("topology.topolvm.io/node", true), "OK", ""},
		{"a zone without nodes", attached, tiedBy(corev1.LabelTopologyZone, false), "OK", ""},
		{"the nodes are unread", attached, func(w *world) { tiedBy(corev1.LabelHostname, false)(w); w.AllNodes = nil }, "OK", ""},
	})
}

func TestAdviceThatLetsADeletionGoOnFirstSaysHowToKeepTheData(t *testing.T) {
	held := func(w *world) { w.terminate(w.claim, "kubernetes.io/pvc-protection") }
	overdue := func(w *world) {
		w.expireLeases()
		w.pv.Annotations[wellknown.AnnDeleteAt] = "2030-01-01T12:00:00Z"
	}
	retains := func(w *world) { w.pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain }
	for name, tc := range map[string]struct {
		world  *world
		begins string
	}{
		"a pod holds the claim":     {edited(attached(), held), "To keep the data"},
		"and its PV is unread":      {edited(edited(attached(), held), func(w *world) { w.Volumes = nil }), "To keep the data"},
		"and its PV is retained":    {edited(edited(attached(), held), retains), "Delete pod"},
		"the provisioner is down":   {edited(released(), (*world).expireLeases), "To keep the data"},
		"and the trash is past due": {edited(trashed(), overdue), "To get it back"},
	} {
		report, _ := diagnose.Explain(&tc.world.ClusterState, theClaim())
		if fix := report.Findings[0].Fix; !strings.HasPrefix(fix, tc.begins) || strings.Contains(fix, "destroys") != (tc.begins != "Delete pod") {
			t.Errorf("%s: %s", name, fix)
		}
	}
}

func TestATenantsTextStaysOneWordOfACommand(t *testing.T) {
	const name = "it's;\n$(date)"
	check(t, diagnose.Ref{Kind: diagnose.Pods, Namespace: "shop", Name: "web"}, []diagnosis{
		{"a claim's name", attaching, func(w *world) {
			w.pod.Spec.Volumes[0].PersistentVolumeClaim.ClaimName = name
			w.Exists[diagnose.Ref{Kind: diagnose.Claims, Namespace: "shop", Name: name}] = false
		}, "Stuck ClaimMissing", `explain pvc/'it'\''s; $(date)' -n shop`},
	})
}
