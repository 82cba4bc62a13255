package topology

import (
	"fmt"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
)

func parsed(t *testing.T, text string) Place {
	t.Helper()
	place, err := ParsePlace(text)
	if err != nil {
		t.Fatal(err)
	}
	return place
}

func TestAPlaceIsReadFromWhatNamesOne(t *testing.T) {
	type term = []corev1.NodeSelectorRequirement
	affinity := func(terms ...term) Place {
		required := &corev1.NodeSelector{}
		for _, each := range terms {
			required.NodeSelectorTerms = append(required.NodeSelectorTerms, corev1.NodeSelectorTerm{MatchExpressions: each})
		}
		return PlaceOfAffinity(&corev1.VolumeNodeAffinity{Required: required})
	}
	zones := corev1.NodeSelectorRequirement{Key: "zone", Operator: corev1.NodeSelectorOpIn, Values: []string{"b", "a"}}
	rack := corev1.NodeSelectorRequirement{Key: "rack", Operator: corev1.NodeSelectorOpIn, Values: []string{"1"}}
	notHere := corev1.NodeSelectorRequirement{Key: "host", Operator: corev1.NodeSelectorOpNotIn, Values: []string{"x"}}
	for name, tc := range map[string]struct {
		got  Place
		want string
	}{
		"no affinity":              {PlaceOfAffinity(nil), ""},
		"a product":                {affinity(term{zones, rack}), "rack=1,zone=a;rack=1,zone=b"},
		"alternatives":             {affinity(term{zones}, term{rack}), "rack=1;zone=a;zone=b"},
		"another operator":         {affinity(term{rack, notHere}), "rack=1"},
		"nearly anywhere":          {affinity(term{rack}, term{notHere}), ""},
		"a driver's empty segment": {PlaceOfCSI([]*csi.Topology{{Segments: Segment{"zone": "a"}}, {}}), ""},
		"a text with spaces":       {parsed(t, " zone = a ; rack=1, zone=b"), "zone=a;rack=1,zone=b"},
		"a blank text":             {parsed(t, " "), ""},
	} {
		if tc.got.String() != tc.want || parsed(t, tc.want).String() != tc.want {
			t.Errorf("%s: got %q, want %q", name, tc.got, tc.want)
		}
	}
	for _, text := range []string{"a", "zone=a;", "zone!=a", "zone=a b", "=a"} {
		if place, err := ParsePlace(text); err == nil {
			t.Errorf("%q was read as %q", text, place)
		}
	}
}

func TestANodeIsExcludedOnlyByWhatIsKnownOfIt(t *testing.T) {
	node := Node{Name: "n1", Labels: Segment{"zone": "a"}}
	for text, want := range map[string][2]bool{
		"":                 {false, false},
		"zone=a":           {true, false},
		"zone=b":           {false, true},
		"zone=b;zone=a":    {true, false},
		"rack=1":           {false, false},
		"rack=1,zone=b":    {false, true},
		"metadata.name=n1": {true, false},
		"metadata.name=n2": {false, true},
	} {
		if place := parsed(t, text); [2]bool{place.Has(node), place.Excludes(node)} != want {
			t.Errorf("%q: has and excludes are not %v", text, want)
		}
	}
}

func TestWhereACopyMayGo(t *testing.T) {
	var nodes []Node
	for _, name := range []string{"a1", "a2", "b1"} {
		labels := Segment{"zone": name[:1], "node": name, "hostname": "host-" + name}
		nodes = append(nodes, Node{Name: name, Keys: []string{"zone", "node"}, Labels: labels})
	}
	nodes = append(nodes, Node{Name: "c1", Keys: []string{"zone", "node"}, Labels: Segment{"zone": "c"}})
	for name, tc := range map[string]struct {
		place   string
		request Request
		// want has the preferred nodes and whether the selected one has decided, or else words of the error.
		want string
	}{
		"another node is selected":        {"node=a2", Request{Node: "b1", Strict: true}, "[a2] false"},
		"its own node is selected":        {"node=a2", Request{Node: "a2"}, "[a2] false"},
		"an unknown node is selected":     {"node=a2", Request{Node: "new"}, "[a2] false"},
		"no node is selected":             {"node=a2", Request{}, "[a2] false"},
		"a label that is no key":          {"hostname=host-b1", Request{Node: "a1"}, "[b1] false"},
		"a node by name":                  {"metadata.name=b1", Request{Node: "a1"}, "[b1] false"},
		"a node within a wider place":     {"zone=a", Request{Node: "a2"}, "[a2 a1] true"},
		"the same, strictly":              {"zone=a", Request{Node: "a2", Strict: true}, "[a2] true"},
		"a node outside a wider place":    {"zone=a", Request{Node: "b1", Strict: true, ClaimName: "data-web-1"}, "[a1 a2] false"},
		"the class allows a part":         {"zone=a", Request{Node: "a1", Allowed: allow("hostname", "host-a2")}, "[a2] false"},
		"the zones allow a part":          {"node=a1;node=b1", Request{Node: "a1", Zones: []string{"b"}}, "[b1] false"},
		"the class allows none":           {"zone=a", Request{Allowed: allow("zone", "b")}, "allowedTopologies (zone=b)"},
		"the zones allow none":            {"zone=a", Request{Zones: []string{"b"}}, "zones (b)"},
		"the node is gone":                {"node=a3", Request{Node: "a1"}, "no node"},
		"the node lacks a driver's label": {"zone=c", Request{}, "no node"},
	} {
		requirement, byNode, err := NewMap(nodes).RequireIn(parsed(t, tc.place), nodes, tc.request)
		var preferred []string
		for _, each := range requirement.CSI().GetPreferred() {
			preferred = append(preferred, each.Segments["node"])
		}
		got := fmt.Sprint(preferred, " ", byNode)
		if err != nil {
			got = err.Error()
		}
		if !strings.Contains(got, tc.want) {
			t.Errorf("%s: got %q, want %q", name, got, tc.want)
		}
	}
}
