package chart

import (
	"testing"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestHealthWorksWithTheChartsRulesAloneAndWithTheAudit(t *testing.T) {
	for name, values := range map[string]string{
		"alone":          "healthmonitor: {enabled: true, interval: 200ms}",
		"with the audit": "auditor: {enabled: true, interval: 1s}",
	} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapAll | testdriver.CapVolumeCondition})
			r := installAndRun(s, s.Node("n", "a"), values)
			claim := s.Claim("data", s.Class("c"))
			pv := s.WaitBound(claim)
			s.Driver.SetHealth(pv.Spec.CSI.VolumeHandle, testdriver.Degraded("", "a replica is down"))
			s.WaitEvent(claim, wellknown.ReasonVolumeAbnormal, "a replica is down")
			s.WaitMessage(pv, "a replica is down")
			if lines := r.LogLines("ermission"); len(lines) > 0 {
				t.Errorf("it lacks permissions: %v", lines)
			}
		})
	}
}
