package diagnose_test

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func TestExplainGoesByTheLatestWordOnHealth(t *testing.T) {
	warned := func(w *world, ago time.Duration) {
		w.event(w.claim, corev1.EventTypeWarning, wellknown.ReasonVolumeAbnormal, "a path is down").LastTimestamp = *w.ago(ago)
	}
	recovered := func(w *world, ago time.Duration) {
		w.event(w.claim, corev1.EventTypeNormal, wellknown.ReasonVolumeNormal, "healthy").LastTimestamp = *w.ago(ago)
	}
	marked := func(w *world, ago time.Duration) {
		w.claim.Status.HealthStatus = &corev1.VolumeHealthStatus{
			LastTransitionTime: *w.ago(ago), HealthConditions: []corev1.VolumeHealthCondition{{Status: "DataLoss", Reason: "BadBlocks"}},
		}
	}
	for name, tt := range map[string]struct {
		play func(*world)
		want string
	}{
		"warned":                      {func(w *world) { warned(w, time.Minute) }, "not healthy: a path is down."},
		"recovered":                   {func(w *world) { warned(w, time.Minute); recovered(w, time.Second) }, ""},
		"warned again":                {func(w *world) { recovered(w, time.Minute); warned(w, time.Second) }, "a path is down"},
		"a status alone":              {func(w *world) { marked(w, 5*time.Hour) }, "not healthy: DataLoss, BadBlocks."},
		"a status since the recovery": {func(w *world) { recovered(w, time.Minute); marked(w, time.Second) }, "BadBlocks"},
		"a recovery since the status": {func(w *world) { marked(w, time.Minute); recovered(w, time.Second) }, ""},
	} {
		for _, target := range []diagnose.Ref{
			{Kind: diagnose.Claims, Namespace: "shop", Name: "data"}, {Kind: diagnose.Pods, Namespace: "shop", Name: "web"},
			{Kind: diagnose.Volumes, Name: "vol"},
		} {
			w := attached()
			tt.play(w)
			report, _ := diagnose.Explain(&w.ClusterState, target)
			isTold := len(report.Findings) == 1 && report.Findings[0].Code == "VolumeUnhealthy" && strings.Contains(report.Findings[0].Why, tt.want)
			if isTold != (tt.want != "") || !isTold && report.Verdict != diagnose.OK {
				t.Errorf("%s, %s: the findings are %+v, want %q", name, target, report.Findings, tt.want)
			}
		}
	}
}
