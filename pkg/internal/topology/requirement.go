package topology

import (
	"errors"
	"fmt"
	"hash/fnv"
	"slices"
	"strconv"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Request is what decides a volume's place.
type Request struct {
	ClaimName string
	// Node is the node that the scheduler selected, if any.
	Node    string
	Allowed []corev1.TopologySelectorTerm
	// Zones, if set, limits the values of ZoneKey. An empty ZoneKey is guessed.
	Zones   []string
	ZoneKey string
	// Strict and Immediate are --strict-topology and --immediate-topology.
	Strict, Immediate bool
}

// Requirement is where a volume may go. The zero value means anywhere.
type Requirement struct {
	Segments []Segment
	// First is the most preferred segment. The rest follow in order, wrapping around.
	First int
}

// CSI returns the requirement as CreateVolume takes it. The caller must not modify it.
func (r Requirement) CSI() *csi.TopologyRequirement {
	if len(r.Segments) == 0 {
		return nil
	}
	places := make([]*csi.Topology, len(r.Segments))
	for i, segment := range r.Segments {
		places[i] = &csi.Topology{Segments: segment}
	}
	return &csi.TopologyRequirement{Requisite: places, Preferred: slices.Concat(places[r.First:], places[:r.First])}
}

// IsSameList reports whether two lists are one in memory. No list of segments is modified once it is made.
func IsSameList(a, b []Segment) bool { return len(a) > 0 && len(a) == len(b) && &a[0] == &b[0] }

// NodeError means that the selected node cannot have the volume, though another might.
type NodeError struct {
	// Unregistered means that the node may only need more time.
	Unregistered bool
	text         string
}

func (e *NodeError) Error() string { return e.text }

// Require returns where a volume may go.
func (m *Map) Require(r Request) (Requirement, error) {
	available := m.everywhere
	var here Segment
	if r.Node != "" {
		var err error
		if here, err = m.locate(r.Node); err != nil {
			return Requirement{}, err
		}
		available = m.segmentsFor(m.nodes[r.Node].Keys)
	}

	segments, err := expand(r.Allowed)
	switch {
	case err != nil:
		return Requirement{}, err
	case len(segments) > 0:
		segments = sortedSet(segments)
	case r.Node == "" && !r.Immediate && len(r.Zones) == 0:
		return Requirement{}, nil
	default:
		segments = available
		if len(segments) == 0 {
			return Requirement{}, errors.New("no node has registered the driver with a topology; check that the driver's node plugin is running")
		}
	}
	zoneKey := ""
	if len(r.Zones) > 0 {
		if zoneKey, segments, err = m.limitToZones(r, segments); err != nil {
			return Requirement{}, err
		}
	}
	if r.Node == "" {
		return Requirement{segments, spread(r.ClaimName, segments, zoneKey)}, nil
	}

	first := slices.IndexFunc(segments, func(s Segment) bool { return s.Within(here) })
	switch {
	case first >= 0:
	case zoneKey != "" && !slices.Contains(r.Zones, here[zoneKey]):
		return Requirement{}, outside(r.Node, here, fmt.Sprintf(
			"%s (%s), which the scheduler does not read; give the same limit in the class's allowedTopologies",
			wellknown.ClassZones, strings.Join(r.Zones, ", ")))
	default:
		return Requirement{}, outside(r.Node, here, "the class's allowedTopologies, which must use the driver's topology keys")
	}
	if r.Strict {
		return Requirement{Segments: []Segment{here}}, nil
	}
	return Requirement{segments, first}, nil
}

func outside(node string, here Segment, limit string) error {
	return &NodeError{text: fmt.Sprintf("the selected node %s (%s) is outside %s", node, here, limit)}
}

func (m *Map) locate(name string) (Segment, error) {
	node, found := m.nodes[name]
	here := SegmentOf(node.Labels, node.Keys)
	switch {
	case !found:
		return nil, &NodeError{true, fmt.Sprintf("the driver is not registered on the selected node %s", name)}
	case len(node.Keys) == 0:
		return nil, &NodeError{true, fmt.Sprintf("the driver reports no topology keys on the selected node %s", name)}
	case here == nil:
		return nil, &NodeError{
			true,
			fmt.Sprintf("the selected node %s lacks a label for one of the driver's topology keys (%s)", name, strings.Join(node.Keys, ", ")),
		}
	}
	return here, nil
}

// spread picks the preferred segment from the claim's name. The claims of a
// StatefulSet share a hash and differ by their ordinal, so they go round the
// segments; and a pod's several claims land together. With a zone key they go
// round the zones first, however many segments each zone has.
func spread(claim string, segments []Segment, zoneKey string) int {
	name, ordinal := claim, uint64(0)
	if dash := strings.LastIndexByte(claim, '-'); dash >= 0 {
		if n, err := strconv.ParseUint(claim[dash+1:], 10, 32); err == nil {
			name, ordinal = claim[strings.LastIndexByte(claim[:dash], '-')+1:dash], n
		}
	}
	hash := fnv.New32()
	hash.Write([]byte(name))
	if zoneKey == "" {
		return int((hash.Sum32() + uint32(ordinal)) % uint32(len(segments)))
	}
	byZone := map[string][]int{}
	var zones []string
	for i, segment := range segments {
		zone := segment[zoneKey]
		if byZone[zone] == nil {
			zones = append(zones, zone)
		}
		byZone[zone] = append(byZone[zone], i)
	}
	turn := uint64(hash.Sum32()) + ordinal
	inZone := byZone[zones[turn%uint64(len(zones))]]
	return inZone[turn/uint64(len(zones))%uint64(len(inZone))]
}
