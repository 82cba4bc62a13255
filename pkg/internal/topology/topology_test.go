package topology

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

// node takes its labels as "key=value,...". All of them are topology keys.
func node(name, labels string) Node {
	n := Node{Name: name, Labels: map[string]string{}}
	for pair := range strings.SplitSeq(labels, ",") {
		key, value, _ := strings.Cut(pair, "=")
		n.Keys, n.Labels[key] = append(n.Keys, key), value
	}
	return n
}

func allow(key string, values ...string) []corev1.TopologySelectorTerm {
	return []corev1.TopologySelectorTerm{{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: key, Values: values}}}}
}

func preferred(r Requirement) string {
	var places []string
	for _, place := range r.CSI().GetPreferred() {
		places = append(places, Segment(place.Segments).String())
	}
	return strings.Join(places, " ")
}

func TestRequire(t *testing.T) {
	m := NewMap(
		[]Node{
			node("a", "zone=a"),
			node("a2", "zone=a"),
			node("b", "zone=b"),
			node("c", "zone=c"),
			{Name: "bare"},
			{Name: "unlabelled", Keys: []string{"zone"}},
		},
	)
	for name, tc := range map[string]struct {
		Request
		want, err string
	}{
		// FNV-1 of "web" is 0 modulo 3.
		"immediate":             {Request: Request{ClaimName: "data-web-0", Immediate: true}, want: "zone=a zone=b zone=c"},
		"next ordinal":          {Request: Request{ClaimName: "logs-web-1", Immediate: true}, want: "zone=b zone=c zone=a"},
		"no immediate topology": {},
		"selected":              {Request: Request{Node: "b"}, want: "zone=b zone=c zone=a"},
		"strict":                {Request: Request{Node: "b", Strict: true, Allowed: allow("zone", "a", "b")}, want: "zone=b"},
		"allowed":               {Request: Request{Node: "c", Allowed: allow("zone", "x", "c", "c")}, want: "zone=c zone=x"},
		"zones":                 {Request: Request{Node: "c", Zones: []string{"a", "c", "x"}}, want: "zone=c zone=a"},
		"zones and allowed":     {Request: Request{Zones: []string{"a", "b"}, Allowed: allow("zone", "b", "c")}, want: "zone=b"},
		"zones without a node": {
			Request: Request{Zones: []string{"x"}, Allowed: allow("zone", "x")}, err: "the driver's nodes have zone in (a, b, c)",
		},
		"zones outside allowed": {
			Request: Request{Zones: []string{"a"}, Allowed: allow("zone", "b")}, err: "and in the class's allowedTopologies",
		},
		"unknown zone key":   {Request: Request{Zones: []string{"a"}, ZoneKey: "rack"}, err: "topology keys are zone"},
		"node outside":       {Request: Request{Node: "c", Zones: []string{"a"}}, err: "node c (zone=c) is outside"},
		"node unregistered":  {Request: Request{Node: "new"}, err: "not registered"},
		"node without keys":  {Request: Request{Node: "bare"}, err: "no topology keys"},
		"node without label": {Request: Request{Node: "unlabelled"}, err: "lacks a label"},
	} {
		got, err := m.Require(tc.Request)
		if preferred(got) != tc.want || (err == nil) != (tc.err == "") || !strings.Contains(fmt.Sprint(err), tc.err) {
			t.Errorf("%s: got %q and %v, want %q and %q", name, preferred(got), err, tc.want, tc.err)
		}
		var nodeErr *NodeError
		if errors.As(err, &nodeErr) != strings.HasPrefix(name, "node ") {
			t.Errorf("%s: wrong about blaming the node: %v", name, err)
		}
	}
}

func TestTheZoneKeyIsGuessedOnlyIfThereIsOneCandidate(t *testing.T) {
	for labels, want := range map[string]string{"x.io/zone=a,x.io/rack=1": "", "x.io/zone=a,y.io/zone=a": "2 of", "x.io/rack=1": "0 of"} {
		_, err := NewMap([]Node{node("n", labels)}).Require(Request{Zones: []string{"a"}})
		if (err == nil) != (want == "") || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v", labels, err)
		}
	}
}

func TestAStatefulSetSpreadsEvenlyOverZonesOfAnySize(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 100 {
		var nodes []Node
		var zones []string
		for zone := range 1 + random.IntN(5) {
			zones = append(zones, fmt.Sprint("z", zone))
			for host := range 1 + random.IntN(6) {
				nodes = append(nodes, node(fmt.Sprint(zone, "-", host), fmt.Sprintf("zone=z%d,host=%d", zone, host)))
			}
		}
		m, set, counts := NewMap(append(nodes, node("out", "zone=out,host=0"))), random.Int(), map[string]int{}
		for ordinal := range 4 * len(zones) {
			r, err := m.Require(Request{ClaimName: fmt.Sprintf("data-set%d-%d", set, ordinal), Zones: zones})
			if err != nil {
				t.Fatal(err)
			}
			counts[r.Segments[r.First]["zone"]]++
		}
		for _, zone := range zones {
			if counts[zone] != 4 {
				t.Fatalf("claims per zone: %v", counts)
			}
		}
	}
}

func TestEveryRegisteredSetOfKeysIsOfferedInAnyOrderOfNodes(t *testing.T) {
	nodes := []Node{node("1", "zone=a"), node("2", "zone=b"), node("3", "zone=a,rack=1"), node("4", "rack=2,zone=b"), node("5", "host=x")}
	want := []Segment{{"host": "x"}, {"zone": "a"}, {"zone": "b"}, {"rack": "1", "zone": "a"}, {"rack": "2", "zone": "b"}}
	random := rand.New(rand.NewPCG(2, 2))
	for range 50 {
		random.Shuffle(len(nodes), func(i, j int) { nodes[i], nodes[j] = nodes[j], nodes[i] })
		got, err := NewMap(nodes).Require(Request{ClaimName: "a", Immediate: true})
		if err != nil || !reflect.DeepEqual(got.Segments, want) {
			t.Fatalf("got %v and %v", got, err)
		}
	}
}

func TestALabelThatANodeDidNotRegisterIsNotOffered(t *testing.T) {
	onlyRegion := node("old", "region=r,zone=b")
	onlyRegion.Keys = []string{"region"}
	m := NewMap([]Node{node("new", "region=r,zone=a"), onlyRegion})
	for selected, want := range map[string]string{"new": "region=r,zone=a", "old": "region=r", "": "region=r region=r,zone=a"} {
		got, err := m.Require(Request{Node: selected, Immediate: true})
		got.First = 0
		if err != nil || preferred(got) != want {
			t.Errorf("node %q: got %q and %v, want %q", selected, preferred(got), err, want)
		}
	}
}

func TestAHugeProductOfAllowedTopologiesIsRefused(t *testing.T) {
	var term corev1.TopologySelectorTerm
	for key := range 20 {
		term.MatchLabelExpressions = append(term.MatchLabelExpressions, allow(fmt.Sprint(key), "a", "b", "c")[0].MatchLabelExpressions...)
	}
	_, err := NewMap(nil).Require(Request{Allowed: []corev1.TopologySelectorTerm{term}})
	if !strings.Contains(fmt.Sprint(err), "more than 10000") {
		t.Errorf("got %v", err)
	}
}
