// Package topology decides where a volume may be created. It is pure.
package topology

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Node is a node where the driver is registered.
type Node struct {
	Name string
	// Keys are the driver's topology keys there.
	Keys   []string
	Labels map[string]string
}

// Map is the driver's nodes at one moment. It is safe for concurrent use.
type Map struct {
	nodes map[string]Node
	// allKeys are the keys of any node.
	allKeys []string
	// everywhere has the place of each node, by its own keys.
	everywhere []Segment

	mu       sync.Mutex
	segments map[string][]Segment
}

// NewMap indexes nodes. It keeps only the labels that the driver has registered on each.
func NewMap(nodes []Node) *Map {
	m := &Map{nodes: make(map[string]Node, len(nodes)), segments: map[string][]Segment{}}
	for _, node := range nodes {
		node.Keys = slices.Sorted(slices.Values(node.Keys))
		m.nodes[node.Name] = node
		m.allKeys = append(m.allKeys, node.Keys...)
		if segment := SegmentOf(node.Labels, node.Keys); segment != nil {
			m.everywhere = append(m.everywhere, segment)
		}
	}
	m.allKeys = slices.Clone(slices.Compact(slices.Sorted(slices.Values(m.allKeys))))
	m.everywhere = sortedSet(m.everywhere)
	for name, node := range m.nodes {
		labels := make(map[string]string, len(node.Keys))
		for _, key := range node.Keys {
			if value, found := node.Labels[key]; found {
				labels[key] = value
			}
		}
		node.Labels = labels
		m.nodes[name] = node
	}
	return m
}

// segmentsFor returns the distinct places of the nodes that have registered all keys. The caller must not modify them.
func (m *Map) segmentsFor(keys []string) []Segment {
	m.mu.Lock()
	defer m.mu.Unlock()
	id := strings.Join(keys, ",")
	if _, done := m.segments[id]; !done {
		var segments []Segment
		for _, node := range m.nodes {
			if segment := SegmentOf(node.Labels, keys); segment != nil {
				segments = append(segments, segment)
			}
		}
		m.segments[id] = sortedSet(segments)
	}
	return m.segments[id]
}

// limitToZones returns the segments that lie in the request's zones and have a node.
func (m *Map) limitToZones(r Request, segments []Segment) (key string, limited []Segment, err error) {
	if key, err = m.zoneKey(r.ZoneKey); err != nil {
		return "", nil, err
	}
	for _, segment := range segments {
		candidates := []Segment{segment}
		if _, hasZone := segment[key]; !hasZone {
			candidates = cross(candidates, key, r.Zones) // an allowed region, say
		}
		for _, candidate := range candidates {
			if slices.Contains(r.Zones, candidate[key]) && m.inhabited(candidate) {
				limited = append(limited, candidate)
			}
		}
	}
	if len(limited) == 0 {
		var zones []string
		for _, segment := range m.segmentsFor([]string{key}) {
			zones = append(zones, segment[key])
		}
		within := ""
		if len(r.Allowed) > 0 {
			within = " and in the class's allowedTopologies"
		}
		return "", nil, fmt.Errorf("no node is in %s (%s)%s; the driver's nodes have %s in (%s)",
			wellknown.ClassZones, strings.Join(r.Zones, ", "), within, key, strings.Join(zones, ", "))
	}
	return key, sortedSet(limited), nil
}

// inhabited reports whether a node is in a segment, going by the driver's topology keys.
func (m *Map) inhabited(segment Segment) bool {
	var keys []string
	for _, key := range m.allKeys {
		if _, has := segment[key]; has {
			keys = append(keys, key)
		}
	}
	return slices.ContainsFunc(m.segmentsFor(keys), func(s Segment) bool { return s.Within(segment) })
}

func (m *Map) zoneKey(given string) (string, error) {
	if len(m.allKeys) == 0 {
		return "", fmt.Errorf("no node has registered the driver with a topology, so none is in %s", wellknown.ClassZones)
	}
	known := strings.Join(m.allKeys, ", ")
	if given != "" {
		if !slices.Contains(m.allKeys, given) {
			return "", fmt.Errorf("%s is %q, but the driver's topology keys are %s", wellknown.ClassZoneKey, given, known)
		}
		return given, nil
	}
	guesses := slices.DeleteFunc(slices.Clone(m.allKeys), func(key string) bool { return !strings.HasSuffix(strings.ToLower(key), "zone") })
	if len(guesses) != 1 {
		return "", fmt.Errorf("%d of the driver's topology keys (%s) end in \"zone\"; name the one to use in %s", len(guesses), known,
			wellknown.ClassZoneKey)
	}
	return guesses[0], nil
}

// Segment is one place, such as a zone: a value for each of some topology keys.
type Segment map[string]string

// SegmentOf returns the values that labels have for keys, or nil if one is missing.
func SegmentOf(labels map[string]string, keys []string) Segment {
	if len(keys) == 0 {
		return nil
	}
	segment := make(Segment, len(keys))
	for _, key := range keys {
		value, found := labels[key]
		if !found {
			return nil
		}
		segment[key] = value
	}
	return segment
}

// Within reports whether something with the given labels is inside s.
func (s Segment) Within(labels map[string]string) bool {
	for key, value := range s {
		if got, found := labels[key]; !found || got != value {
			return false
		}
	}
	return true
}

// String is the segment as a label selector.
func (s Segment) String() string { return s.join("=", ",") }

func (s Segment) join(equals, comma string) string {
	var pairs []string
	for _, key := range slices.Sorted(maps.Keys(s)) {
		pairs = append(pairs, key+equals+s[key])
	}
	return strings.Join(pairs, comma)
}

// sortedSet orders segments as upstream does, by size and then key by key, without duplicates.
func sortedSet(segments []Segment) []Segment {
	byText := map[string]Segment{}
	for _, segment := range segments {
		byText[segment.join("\x00", "\x00")] = segment
	}
	texts := slices.SortedFunc(maps.Keys(byText), func(a, b string) int {
		return cmp.Or(len(byText[a])-len(byText[b]), strings.Compare(a, b))
	})
	sorted := make([]Segment, len(texts))
	for i, text := range texts {
		sorted[i] = byText[text]
	}
	return sorted
}

// maxSegments bounds the expansion of allowedTopologies, which is a product.
const maxSegments = 10000

// expand lists the segments that a class's allowedTopologies stand for.
func expand(terms []corev1.TopologySelectorTerm) ([]Segment, error) {
	var all []Segment
	for _, term := range terms {
		if len(term.MatchLabelExpressions) == 0 {
			continue
		}
		product := []Segment{{}}
		for _, expression := range term.MatchLabelExpressions {
			if len(all)+len(product)*len(expression.Values) > maxSegments {
				return nil, fmt.Errorf("the class's allowedTopologies expand to more than %d combinations; list fewer values", maxSegments)
			}
			product = cross(product, expression.Key, expression.Values)
		}
		all = append(all, product...)
	}
	return all, nil
}

func cross(segments []Segment, key string, values []string) []Segment {
	var crossed []Segment
	for _, segment := range segments {
		for _, value := range values {
			next := maps.Clone(segment)
			next[key] = value
			crossed = append(crossed, next)
		}
	}
	return crossed
}

// Affinity returns the node affinity of a volume that is accessible from the given places.
func Affinity(accessible []*csi.Topology) *corev1.VolumeNodeAffinity {
	var terms []corev1.NodeSelectorTerm
	for _, place := range accessible {
		var term corev1.NodeSelectorTerm
		for _, key := range slices.Sorted(maps.Keys(place.GetSegments())) {
			term.MatchExpressions = append(term.MatchExpressions,
				corev1.NodeSelectorRequirement{Key: key, Operator: corev1.NodeSelectorOpIn, Values: []string{place.Segments[key]}})
		}
		if len(term.MatchExpressions) > 0 {
			terms = append(terms, term)
		}
	}
	if len(terms) == 0 {
		return nil
	}
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: terms}}
}

// Reaches reports whether a node with the given labels can use a volume that is accessible from the given places.
func Reaches(labels map[string]string, accessible []*csi.Topology) bool {
	return len(accessible) == 0 || slices.ContainsFunc(accessible, func(place *csi.Topology) bool {
		return Segment(place.GetSegments()).Within(labels)
	})
}
