package faults_test

import (
	"testing"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// This file tests that what an earlier try left behind does not keep a claim from a volume that it can use.

func TestEachNodeOfAFullZoneIsHandedBackDespiteAnOpenRecord(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapTopology})
	s.Driver.SetHabits(testdriver.AbortedWhileWorking | testdriver.NamesPerZone)
	s.Driver.SetFull("zone-a")
	first, second, roomy := s.Node("a1", "zone-a"), s.Node("a2", "zone-a"), s.Node("b", "zone-b")
	s.StartSidecar(quick("--strict-topology")...)
	claim := s.Claim("data", s.Class("late", harness.LateBinding), harness.OnNode(first))
	waitHandedBack(s, claim)
	s.Annotate(claim, wellknown.AnnSelectedNode, second.Name)
	waitHandedBack(s, claim)
	s.Annotate(claim, wellknown.AnnSelectedNode, roomy.Name)
	expectBoundInZone(s, claim, "zone-b")
}

func TestTheReplayOfAnEarlierRequestDoesNotUseUpTheQuotaThatItsClaimNeeds(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		flags []string
		class classEdits
	}{
		"a plain class":  {},
		"a Retain class": {class: classEdits{harness.Retain}},
		"the name sent":  {flags: []string{sendClaimNames}},
	} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, harness.Setup{})
			s.Driver.SetQuota(1)
			s.StartSidecar(quick(c.flags...)...)
			outageForIron := failCreatesThat(s, callsOfTier("iron"), codes.Internal)
			outageForGold := failCreatesThat(s, callsOfTier("gold"), codes.Internal)
			claim := s.Claim("data", s.Class("fast", append(c.class, tierParam("iron"))...))
			s.WaitHit(outageForIron)
			s.ReplaceClass("fast", append(c.class, tierParam("gold"))...)
			s.WaitHit(outageForGold)
			// No volume exists yet. The outage ends just before the earlier request's turn.
			outageForIron.Remove()
			waitHits(s, outageForGold, outageForGold.Hits()+10)
			outageForGold.Remove()
			s.WaitBound(claim)
		})
	}
}

func TestAReplayDoesNotBindAVolumeInAZoneThatAllNodesHaveLeft(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapTopology})
	old := s.Node("a", "zone-a")
	sidecar := s.StartSidecar(noRetry()...)
	failing := failCalls(s, testdriver.Create, codes.Internal)
	claim := s.Claim("data", s.Class("fast"))
	s.WaitEvent(claim, wellknown.ReasonProvisioningFailed, driverWords)
	sidecar.Kill()
	s.DeleteNode(old)
	s.Node("b", "zone-b")
	failing.Remove()
	sidecar.Start()
	expectBoundInZone(s, claim, "zone-b")
}

func TestAPVNamesTheSecretsOfItsPresentClass(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{})
	s.StartSidecar(quick()...)
	typo, right := &corev1.Secret{ObjectMeta: s.Meta("typo")}, s.Secret("right", nil)
	failing := failCalls(s, testdriver.Create, codes.Internal)
	claim := s.Claim("data", s.Class("fast", withSecret("node-stage", typo)))
	s.WaitHit(failing)
	s.ReplaceClass("fast", withSecret("node-stage", right))
	waitHits(s, failing, failing.Hits()+3)
	failing.Remove()
	if got := s.WaitBound(claim).Spec.CSI.NodeStageSecretRef.Name; got != right.Name {
		t.Errorf("the PV names the Secret %s for good, want %s", got, right.Name)
	}
}

// strandOnNode has the first node make a volume for a claim that then moves to the second.
func strandOnNode(s *harness.Scenario, first, second *corev1.Node) (*harness.Sidecar, *corev1.PersistentVolumeClaim) {
	sidecar := startOnNode(s, first, "--journal=off")
	makeDiskAndFailOnce(s)
	failing := failCalls(s, testdriver.Create, codes.Internal)
	claim := s.Claim("data", s.Class("late", harness.LateBinding), harness.OnNode(first))
	s.WaitHit(failing)
	s.Annotate(claim, wellknown.AnnSelectedNode, second.Name)
	waitHits(s, failing, failing.Hits()+3)
	failing.Remove()
	return sidecar, claim
}

func TestWithoutAJournalANodeStillCleansUpAfterAClaimThatMovedToAnother(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapTopology})
	sidecar, claim := strandOnNode(s, s.Node("a", "zone-a"), s.Node("b", "zone-b"))
	waitVolumeDeleted(s, volumeName(claim))
	sidecar.WaitMetric("outrigger_journal_open_records", 0)
}

func TestAVolumeThatOneNodeLeftDoesNotKeepAnotherFromServingItsClaim(t *testing.T) {
	t.Parallel()
	for name, habits := range map[string]testdriver.Habit{"names are global": 0, "names are per zone": testdriver.NamesPerZone} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapTopology, Habits: habits})
			b := s.Node("b", "zone-b")
			sidecar, claim := strandOnNode(s, s.Node("a", "zone-a"), b)
			startOnNode(s, b, "--journal=off")
			expectBoundInZone(s, claim, "zone-b")
			sidecar.WaitMetric("outrigger_journal_open_records", 0)
			s.WaitVolumes(1)
			if _, exists := s.Driver.Volume(s.WaitBound(claim).Spec.CSI.VolumeHandle); !exists {
				t.Error("the claim's own volume was deleted")
			}
		})
	}
}

func TestAVolumeThatOneNodeKeepsDoesNotTakeThePVNameThatAnotherNodeNeeds(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapTopology})
	s.Driver.SetHabits(testdriver.NamesPerZone)
	a, b := s.Node("a", "zone-a"), s.Node("b", "zone-b")
	onA := startOnNode(s, a)
	claim := s.NewClaim("data", s.Class("late", harness.LateBinding, harness.Retain), harness.OnNode(a))
	crashInDoubt(s, onA, claim)
	s.Annotate(claim, wellknown.AnnSelectedNode, b.Name)
	onA.Start()
	s.Until("the first node to keep its volume", func() bool { return len(s.PVs()) == 1 })
	startOnNode(s, b)
	expectBoundInZone(s, claim, "zone-b")
}

func startOnNode(s *harness.Scenario, node *corev1.Node, flags ...string) *harness.Sidecar {
	s.T.Helper()
	socket := s.NewSocket(testdriver.Endpoint{NodeID: harness.NodeID(node), Topology: map[string]string{s.ZoneKey: node.Labels[s.ZoneKey]}})
	args := quick(append(flags, "--node-deployment")...)
	return s.NewSidecar(harness.SidecarOptions{Args: args, Env: []string{"NODE_NAME=" + node.Name}, Socket: socket}).Start()
}
