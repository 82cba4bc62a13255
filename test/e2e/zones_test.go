package e2e_test

import (
	"testing"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func inZones(list string) classEdit { return harness.Param(wellknown.ClassZones, list) }

func TestZonesLimitPlacementAndSpreadAStatefulSet(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapTopology))
	nodes := nodesInZones(s, "a", "b", "c", "d")
	s.StartSidecar()
	class := s.Class("three", inZones(" c ,\ta\t, b"))
	data, logs := manyClaims(s, 6, "data-web", class), manyClaims(s, 2, "logs-web", class)
	perZone := map[string]int{}
	for _, claim := range data {
		requisite, preferred := zonesAsked(s, claim)
		expectSame(s, "the requisite zones", "a b c", requisite)
		expectSame(s, "the parameters", nil, createRequestOf(s, claim).Parameters)
		perZone[preferred[:1]]++
	}
	expectSame(s, "volumes per zone", map[string]int{"a": 2, "b": 2, "c": 2}, perZone)
	for i, claim := range logs {
		expectSame(s, "the zones of one pod's volumes", s.WaitBound(data[i]).Spec.NodeAffinity, s.WaitBound(claim).Spec.NodeAffinity)
	}

	expectZones(s, s.Claim("both", s.Class("both", inZones("a,b"), allowing(s.ZoneKey, "b", "c"))), "b", "b")
	expectZones(s, s.Claim("partly", s.Class("partly", inZones("a,nowhere"))), "a", "a")
	expectZones(s, s.Claim("annotated", s.Class("annotated", inZones("a"), withClassAnnotations(dict{wellknown.ClassZones: "d"}))), "d", "d")
	late := s.Class("late", inZones("a,b"), harness.LateBinding)
	expectZones(s, s.Claim("late", late, harness.OnNode(nodes["b"])), "a b", "b a")
	expectRefused(s, s.Claim("outside", late, harness.OnNode(nodes["d"])), nodes["d"].Name, wellknown.ClassZones)
}

func TestZonesThatCannotBeUsedAreAWarningUntilANodeAppears(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapTopology))
	nodesInZones(s, "a", "b")
	s.StartSidecar(neverRetry()...)
	const key = wellknown.ClassZones
	expectRefusals(s,
		badParams("empty", dict{key: ""}, key, "empty"),
		badParams("gap", dict{key: "a,,b"}, key, "empty"),
		badParams("blank", dict{key: "a, \t ,b"}, key, "empty"),
		badParams("trailing", dict{key: "a,"}, key, "empty"),
		badParams("nowhere", dict{key: "north, south"}, key, "north", "south"),
		badParams("wrong-key", dict{key: "a", wellknown.ClassZoneKey: "example.com/room"}, "example.com/room", s.ZoneKey),
		refusal{name: "not-allowed", class: []classEdit{inZones("a"), allowing(s.ZoneKey, "b")}, words: []string{key, "allowedTopologies"}},
	)
	s.Node("north", "north")
	expectZones(s, s.NewClaim("nowhere", nil), "north", "north")
}

func TestTheZoneKeyIsGuessedOnlyWhenThereIsOneCandidate(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapTopology))
	subzone, rack := s.DriverName+"/subzone", s.DriverName+"/rack"
	nodeWithTopology(s, "n1", dict{s.ZoneKey: "a", subzone: "a1", rack: "r1"})
	nodeWithTopology(s, "n2", dict{s.ZoneKey: "b", subzone: "b1", rack: "r2"})
	s.StartSidecar()
	expectRefused(s, s.Claim("ambiguous", s.Class("ambiguous", inZones("a"))), wellknown.ClassZoneKey, s.ZoneKey, subzone)
	expectZones(s, s.Claim("by-rack", s.Class("by-rack", inZones("r2"), harness.Param(wellknown.ClassZoneKey, rack))), "b", "b")
}
