package stalls_test

import (
	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// twoPlaces has a bound claim at home, and a driver that copies it nowhere else.
type twoPlaces struct {
	*bed
	home, away *corev1.Node
	source     *claim
	refusal    *testdriver.Injected
}

func (b *bed) twoPlaces() twoPlaces {
	p := twoPlaces{bed: b, home: b.Node("home", "home"), away: b.Node("away", "away")}
	p.refusal = b.Driver.CopyOnlyInPlace(codes.InvalidArgument)
	p.source = b.Claim("source", b.Class("source", harness.LateBinding), harness.OnNode(p.home))
	b.WaitBound(p.source)
	return p
}

// clone selects the node that is away.
func (p twoPlaces) clone(edits ...func(*storagev1.StorageClass)) (*claim, *storagev1.StorageClass) {
	class := p.Class("copies", append(edits, harness.LateBinding)...)
	return p.Claim("data", class, harness.CloneOf(p.source), harness.OnNode(p.away)), class
}

// restore is of an import that has a value of wellknown.AnnTopology, and nothing else that tells its place.
func (p twoPlaces) restore(recorded string) (*claim, *content) {
	handle := p.Driver.AddSnapshot(testdriver.Snapshot{Name: "old", Bytes: 5})
	p.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Match: p.isAway, Err: errNotThere()})
	imported, snapshot := p.owned("old", handle, func(c *content) { c.Annotations = map[string]string{wellknown.AnnTopology: recorded} })
	class := p.Class("copies", harness.LateBinding, harness.WithSource)
	return p.Claim("data", class, harness.RestoreOf(snapshot), harness.OnNode(p.away)), imported
}

func (p twoPlaces) isAway(c testdriver.Call) bool {
	return c.Request.(*csi.CreateVolumeRequest).AccessibilityRequirements.Preferred[0].Segments[p.ZoneKey] == "away"
}

func errNotThere() error { return status.Error(codes.InvalidArgument, driverWords) }

func (b *bed) annotates(o harness.Object, key, value string) func() {
	return func() { b.Annotate(o, key, value) }
}

// troublesOfPlaces has the hint that each gives, and the function that gives it.
func troublesOfPlaces() map[[2]string]func(b *bed) trouble {
	const explain, place = "provision.pass.explainPlace", "plan.Planner.placeWithSource"
	return map[[2]string]func(b *bed) trouble{
		{explain, wellknown.ClassPlaceWithSource + "=true"}: func(b *bed) trouble {
			c, class := b.twoPlaces().clone()
			return trouble{c, b.annotates(class, wellknown.ClassPlaceWithSource, "true"), b.isBound(c)}
		},
		{explain, "annotate VolumeSnapshotContent"}: func(b *bed) trouble {
			c, imported := b.twoPlaces().restore("")
			return trouble{c, b.annotates(imported, wellknown.AnnTopology, b.ZoneKey+"=home"), b.isBound(c)}
		},
		{"datasource.Resolver.KnownPlace", "correct or remove that annotation"}: func(b *bed) trouble {
			c, imported := b.twoPlaces().restore("at home")
			return trouble{c, b.annotates(imported, wellknown.AnnTopology, b.ZoneKey+"=home"), b.isBound(c)}
		},
		{place, "allow that place"}: func(b *bed) trouble {
			c, class := b.twoPlaces().clone(harness.WithSource, harness.Param(wellknown.ClassZones, "away"))
			return trouble{c, b.annotates(class, wellknown.ClassZones, "away,home"), b.isBound(c)}
		},
		{place, "Bring that node back"}: func(b *bed) trouble {
			p := b.twoPlaces()
			p.loseHome()
			c, _ := p.clone(harness.WithSource)
			return trouble{c, func() { b.Node("home", "home") }, b.isBound(c)}
		},
		{place, wellknown.ClassPlaceWithSource + "=false"}: func(b *bed) trouble {
			p := b.twoPlaces()
			p.loseHome()
			p.refusal.Remove()
			c, class := p.clone(harness.WithSource)
			return trouble{c, b.annotates(class, wellknown.ClassPlaceWithSource, "false"), b.isBound(c)}
		},
	}
}

// loseHome restarts the sidecar, so that it has seen the node go.
func (p twoPlaces) loseHome() {
	p.DeleteNode(p.home)
	p.sidecar.Restart()
}

func inputsOfPlaces() map[string]input {
	all := map[string]input{}
	for hint, spoil := range troublesOfPlaces() {
		all["the source's place: "+hint[1]] = input{"CreateVolume.accessibility_requirements", spoil}
	}
	return all
}

func hintsOfPlaces() (all []hint) {
	for its, spoil := range troublesOfPlaces() {
		all = append(all, hint{site: its[0], says: its[1], other: testdriver.CapTopology, play: func(b *bed) (harness.Object, func()) {
			t := spoil(b)
			return t.on, then(t.mend, t.done)
		}})
	}
	return all
}

func waitsForSourceNodes() []wait {
	return []wait{{
		site: "provision.nodeSelector.awaitTaker", says: "waiting for the sidecar where the source is", wayOut: "Check the driver there",
		unplayed: "it needs a sidecar on each node, which TestOnNodesACopyWaitsAloudForTheSidecarOfItsSource has",
	}}
}
