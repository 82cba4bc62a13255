package topology

import (
	"fmt"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Place is where a volume or a snapshot can be used: in any of these segments. It is nil if that is unknown or anywhere.
type Place []Segment

// PlaceOfNode is one node, whatever its labels are.
func PlaceOfNode(name string) Place { return Place{{metav1.ObjectNameField: name}} }

// PlaceOfCSI reads a driver's accessible topology.
func PlaceOfCSI(accessible []*csi.Topology) Place {
	var segments []Segment
	for _, each := range accessible {
		segments = append(segments, each.GetSegments())
	}
	return placeOf(segments)
}

// PlaceOfAffinity reads a PV's node affinity, which may be nil. Only the operator In names a place.
func PlaceOfAffinity(affinity *corev1.VolumeNodeAffinity) Place {
	if affinity == nil || affinity.Required == nil {
		return nil
	}
	var terms []corev1.TopologySelectorTerm
	for _, term := range affinity.Required.NodeSelectorTerms {
		var named []corev1.TopologySelectorLabelRequirement
		for _, expression := range term.MatchExpressions {
			if expression.Operator == corev1.NodeSelectorOpIn {
				named = append(named, corev1.TopologySelectorLabelRequirement{Key: expression.Key, Values: expression.Values})
			}
		}
		if len(named) == 0 {
			return nil
		}
		terms = append(terms, corev1.TopologySelectorTerm{MatchLabelExpressions: named})
	}
	segments, _ := expand(terms) // so many are as good as anywhere
	return placeOf(segments)
}

func placeOf(segments []Segment) Place {
	isAnywhere := func(s Segment) bool { return len(s) == 0 }
	if len(segments) == 0 || slices.ContainsFunc(segments, isAnywhere) {
		return nil
	}
	return sortedSet(segments)
}

// ParsePlace reads what String wrote. An empty text is no place.
func ParsePlace(text string) (Place, error) {
	if strings.TrimSpace(text) == "" {
		return nil, nil
	}
	var segments []Segment
	for part := range strings.SplitSeq(text, ";") {
		set, err := labels.ConvertSelectorToLabelsMap(part)
		if err != nil || len(set) == 0 {
			return nil, fmt.Errorf("%.80q is not a list of node labels such as zone=a,rack=1", part)
		}
		segments = append(segments, Segment(set))
	}
	return placeOf(segments), nil
}

// String has each segment as a label selector, with semicolons between them.
func (p Place) String() string { return strings.Join(p.texts(), ";") }

// Describe is for a message, and names only the first few segments.
func (p Place) Describe() string {
	const few = 2
	if len(p) > few {
		return fmt.Sprintf("%s or %d more", strings.Join(p[:few].texts(), " or "), len(p)-few)
	}
	return strings.Join(p.texts(), " or ")
}

func (p Place) texts() (texts []string) {
	for _, segment := range p {
		texts = append(texts, segment.String())
	}
	return texts
}

// Has reports whether a node is in the place.
func (p Place) Has(node Node) bool {
	return slices.ContainsFunc(p, func(s Segment) bool {
		name, namesNode := s[metav1.ObjectNameField]
		return namesNode && name == node.Name || s.Within(node.Labels)
	})
}

// Excludes reports whether a node is certainly outside the place, although only some of its labels may be known, and not its name.
func (p Place) Excludes(node Node) bool {
	mayHave := func(s Segment) bool {
		for key, value := range s {
			got, known := node.Labels[key]
			if key == metav1.ObjectNameField {
				got, known = node.Name, node.Name != ""
			}
			if known && got != value {
				return false
			}
		}
		return true
	}
	return len(p) > 0 && !slices.ContainsFunc(p, mayHave)
}

// NoNodeError means that the driver has no node in a place.
type NoNodeError struct{}

func (NoNodeError) Error() string { return "no node with the driver is there" }

// RequireIn is Require for a volume that must be in a place, whichever node was selected. The nodes are the map's, with all their labels.
// It also reports whether the selected node has decided among several segments, so that another node could lead to another result.
func (m *Map) RequireIn(place Place, nodes []Node, r Request) (_ Requirement, byNode bool, _ error) {
	nodes = slices.DeleteFunc(slices.Clone(nodes), func(node Node) bool { return node.segment() == nil || !place.Has(node) })
	if len(nodes) == 0 {
		return Requirement{}, false, NoNodeError{}
	}
	nodes, zoneKey, err := m.limitToClass(nodes, r)
	if err != nil {
		return Requirement{}, false, err
	}
	var segments []Segment
	for _, node := range nodes {
		segments = append(segments, node.segment())
	}
	segments = sortedSet(segments)

	selected := slices.IndexFunc(nodes, func(node Node) bool { return node.Name == r.Node })
	if selected < 0 || len(segments) == 1 {
		return Requirement{segments, spread(r.ClaimName, segments, zoneKey)}, false, nil
	}
	here := nodes[selected].segment()
	if r.Strict {
		return Requirement{Segments: []Segment{here}}, true, nil
	}
	return Requirement{segments, slices.IndexFunc(segments, func(s Segment) bool { return s.String() == here.String() })}, true, nil
}

// limitToClass drops the nodes that the class excludes, and fails if none is left.
func (m *Map) limitToClass(nodes []Node, r Request) (_ []Node, zoneKey string, _ error) {
	allowed, err := expand(r.Allowed)
	if err != nil {
		return nil, "", err
	}
	nodes = slices.DeleteFunc(nodes, func(node Node) bool { return len(allowed) > 0 && !Place(allowed).Has(node) })
	if len(nodes) == 0 {
		return nil, "", fmt.Errorf("that is outside the class's allowedTopologies (%s)", Place(allowed).Describe())
	}
	if len(r.Zones) == 0 {
		return nodes, "", nil
	}
	if zoneKey, err = m.zoneKey(r.ZoneKey); err != nil {
		return nil, "", err
	}
	nodes = slices.DeleteFunc(nodes, func(node Node) bool { return !slices.Contains(r.Zones, node.Labels[zoneKey]) })
	if len(nodes) == 0 {
		return nil, "", fmt.Errorf("that is outside the class's %s (%s)", wellknown.ClassZones, strings.Join(r.Zones, ", "))
	}
	return nodes, zoneKey, nil
}

func (n Node) segment() Segment { return SegmentOf(n.Labels, n.Keys) }
