// Package topology decides where a volume may be created. It is pure.
package topology

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
)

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
