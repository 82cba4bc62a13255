//go:build peer

package plugin_test

import (
	"testing"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

func TestExplainFollowsAClaimUnderUpstream(t *testing.T) {
	s := newScenario(t)
	// Upstream stops reporting after 25 events on one object, so it must not retry too fast.
	s.StartUpstream(harness.SidecarOptions{Args: harness.FastElection("--retry-interval-max=4s")})
	explainsProvisioning(s, "(upstream)")
	s.says("status --rollback "+s.DriverName, stuck, "provisioner held by", "(upstream)", "1 Released", "DeleteFailed", "rollback clean")
}

func TestExplainFollowsAPodUnderUpstream(t *testing.T) {
	s := newScenario(t)
	s.StartUpstream(harness.SidecarOptions{Args: harness.FastRetry()})
	explainsAttaching(s)
}
