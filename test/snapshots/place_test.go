package snapshots_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const localCopies = testdriver.CapTopology | testdriver.CapClone | testdriver.CapSnapshot

// places has nodes that each are a zone of their name, and a driver that copies only within one. Its claim is on the node "home".
type places struct {
	*bed
	home, away *corev1.Node
	// late and now set place-with-source, and plain binds late without it.
	late, now, plain *storagev1.StorageClass
	refusal          *testdriver.Injected
}

func layOutPlaces(t *testing.T, able testdriver.Capability) *places {
	s := cluster.Scenario(t, harness.Setup{Capabilities: able})
	s.RunSnapshotController()
	return &places{
		bed:  &bed{Scenario: s, api: s.NewProxy(), class: s.SnapshotClass("daily")},
		home: s.Node("home", "home", harness.Schedulable), away: s.Node("away", "away", harness.Schedulable),
		late: s.Class("late", harness.LateBinding, harness.WithSource), now: s.Class("now", harness.WithSource),
		plain: s.Class("plain", harness.LateBinding), refusal: s.Driver.CopyOnlyInPlace(codes.InvalidArgument),
	}
}

// upstreamRights are those of upstream's provisioner, attacher and snapshotter.
func upstreamRights() harness.RBAC {
	return harness.UpstreamRBAC().With(
		harness.Rule(snapshotv1.GroupName, "volumesnapshotclasses", "get list watch"),
		harness.Rule(snapshotv1.GroupName, "volumesnapshotcontents", "get list watch update patch"),
		harness.Rule(snapshotv1.GroupName, "volumesnapshotcontents/status", "update patch"),
	)
}

// withoutRetry returns flags under which only a wake-up can explain a second try, followed by more.
func withoutRetry(more ...string) []string {
	return append([]string{"--retry-interval-start=1h", "--retry-interval-max=1h", "--late-call-wait=200ms"}, more...)
}

func newPlaces(t *testing.T, flags ...string) *places {
	return layOutPlaces(t, localCopies).start(upstreamRights(), flags...)
}

func (p *places) start(rights harness.RBAC, flags ...string) *places {
	args := append(withoutRetry("--controllers=provisioner,snapshotter", "--strict-topology"), flags...)
	p.sidecar = p.NewSidecar(harness.SidecarOptions{Args: args, Proxy: p.api, Account: p.Account(rights)}).Start()
	p.fillHome()
	return p
}

func (p *places) fillHome() {
	p.claim = p.Claim("data", p.plain, harness.OnNode(p.home))
	p.pv = p.WaitBound(p.claim)
}

// copyAway is a claim of the class late, for which the node "away" is selected.
func (p *places) copyAway(name string, source func(*corev1.PersistentVolumeClaim)) *corev1.PersistentVolumeClaim {
	return p.Claim(name, p.late, source, harness.OnNode(p.away))
}

// zoneOf waits for a claim's PV.
func (p *places) zoneOf(claim *corev1.PersistentVolumeClaim) string {
	p.T.Helper()
	return p.WaitBound(claim).Spec.NodeAffinity.Required.NodeSelectorTerms[0].MatchExpressions[0].Values[0]
}

func (p *places) expectAtHome(claims ...*corev1.PersistentVolumeClaim) {
	p.T.Helper()
	for _, claim := range claims {
		expect(p.bed, "the zone of "+claim.Name, "home", p.zoneOf(claim))
	}
	expect(p.bed, "refused calls", 0, p.refusal.Hits())
}

func (p *places) callsFor(claim *corev1.PersistentVolumeClaim) []testdriver.Call {
	return slices.DeleteFunc(p.Driver.Calls(testdriver.Create), func(c testdriver.Call) bool { return c.Name != "pvc-"+string(claim.UID) })
}

func (p *places) preferAway(pod *corev1.Pod) {
	away := corev1.NodeSelectorRequirement{Key: p.ZoneKey, Operator: corev1.NodeSelectorOpIn, Values: []string{"away"}}
	pod.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		PreferredDuringSchedulingIgnoredDuringExecution: []corev1.PreferredSchedulingTerm{
			{Weight: 100, Preference: corev1.NodeSelectorTerm{MatchExpressions: []corev1.NodeSelectorRequirement{away}}},
		},
	}}
}

func zonesIn(s *harness.Scenario, segments []*csi.Topology) (zones []string) {
	for _, each := range segments {
		zones = append(zones, each.Segments[s.ZoneKey])
	}
	return zones
}

func TestTwentyPodsOnTenNodesFollowTheirCopies(t *testing.T) {
	p := newPlaces(t)
	nodes := []*corev1.Node{p.home, p.away}
	for i := range 8 {
		nodes = append(nodes, p.Node(fmt.Sprint("n", i), fmt.Sprint("n", i), harness.Schedulable))
	}
	p.StartScheduler()
	// With sources on only three nodes, a scheduler that spreads the pods is bound to choose others.
	var sources []*corev1.PersistentVolumeClaim
	var snapshots []*snapshotv1.VolumeSnapshot
	for i, node := range nodes[:3] {
		sources = append(sources, p.Claim(fmt.Sprint("source-", i), p.plain, harness.OnNode(node)))
		p.WaitBound(sources[i])
		snapshots = append(snapshots, p.Snapshot(fmt.Sprint("snapshot-", i), sources[i], p.class))
	}
	var claims []*corev1.PersistentVolumeClaim
	var pods []*corev1.Pod
	for i := range 20 {
		class, source := p.late, harness.CloneOf(sources[i%3])
		if i%2 == 0 {
			source = harness.RestoreOf(snapshots[i%3])
		}
		if i >= 16 {
			class = p.now
		}
		claims = append(claims, p.Claim(fmt.Sprint("copy-", i), class, source))
		pods = append(pods, p.PendingPod(fmt.Sprint("app-", i), claims[i]))
	}
	moved := 0
	for i, pod := range pods {
		want := nodes[i%3]
		expect(p.bed, "the node of "+pod.Name, want.Name, p.WaitScheduled(pod))
		expect(p.bed, "the zone of its volume", want.Labels[p.ZoneKey], p.zoneOf(claims[i]))
		expect(p.bed, "its calls", 1, len(p.callsFor(claims[i])))
		if selected := claims[i].Annotations[wellknown.AnnSelectedNode]; selected != "" && selected != want.Name {
			moved++
		}
	}
	if moved == 0 {
		t.Error("the scheduler chose each source's node by itself, which shows nothing")
	}
	expect(p.bed, "refused calls", 0, p.refusal.Hits())
	p.ExpectNoWarnings()

	// Without the key.
	stuck := p.Claim("stuck", p.plain, harness.RestoreOf(snapshots[0]))
	pod := p.PendingPod("stuck", stuck, p.preferAway)
	t.Log(p.WaitEvent(stuck, wellknown.ReasonProvisioningFailed, p.ZoneKey+"=home", wellknown.ClassPlaceWithSource+"=true").Message)
	p.Annotate(p.plain, wellknown.ClassPlaceWithSource, "true")
	expect(p.bed, "the node of the stuck pod", p.home.Name, p.WaitScheduled(pod))

	// A pod that cannot run there.
	claim := p.Claim("picky", p.late, harness.CloneOf(sources[0]))
	picky := p.PendingPod("picky", claim, func(pod *corev1.Pod) { pod.Spec.NodeSelector["pool"] = "apps" })
	p.Patch(p.away, `{"metadata":{"labels":{"pool":"apps"}}}`)
	t.Log(p.WaitEvent(claim, wellknown.ReasonPlacedWithSource, p.ZoneKey+"=home", "stays Pending", "node selector").Message)
	p.WaitEvent(picky, "FailedScheduling", "0/", "PersistentVolume's node affinity")
	p.Patch(p.home, `{"metadata":{"labels":{"pool":"apps"}}}`)
	expect(p.bed, "the node of the picky pod", p.home.Name, p.WaitScheduled(picky))
}

func TestOnlyTheSourcesPlaceIsOfferedWhateverATenantWrites(t *testing.T) {
	p := newPlaces(t, "--strict-topology=false", "--immediate-topology=false")
	snapshot := p.NewSnapshot("monday", p.claim, p.class)
	forged := map[string]string{wellknown.AnnTopology: p.ZoneKey + "=away"}
	snapshot.Annotations = forged
	p.Create(snapshot)
	p.Annotate(p.claim, wellknown.AnnTopology, p.ZoneKey+"=away")
	forge := func(c *corev1.PersistentVolumeClaim) {
		c.Annotations = map[string]string{wellknown.AnnTopology: p.ZoneKey + "=away"}
	}
	for _, claim := range []*corev1.PersistentVolumeClaim{
		p.Claim("late-clone", p.late, forge, harness.CloneOf(p.claim), harness.OnNode(p.away)),
		p.Claim("late-restore", p.late, forge, harness.RestoreOf(snapshot), harness.OnNode(p.away)),
		p.Claim("clone", p.now, forge, harness.CloneOf(p.claim)), p.Claim("restore", p.now, forge, harness.RestoreOf(snapshot)),
	} {
		p.expectAtHome(claim)
		where := p.callsFor(claim)[0].Request.(*csi.CreateVolumeRequest).AccessibilityRequirements
		expect(p.bed, "requisite", []string{"home"}, zonesIn(p.Scenario, where.Requisite))
		expect(p.bed, "preferred", []string{"home"}, zonesIn(p.Scenario, where.Preferred))
	}
	expect(p.bed, "the zone of an empty volume", "away", p.zoneOf(p.Claim("empty", p.late, harness.OnNode(p.away))))
}

func TestAClassThatExcludesTheSourcesPlaceGetsAWarningAndNoCall(t *testing.T) {
	p := newPlaces(t)
	onlyAway := func(c *storagev1.StorageClass) {
		away := corev1.TopologySelectorLabelRequirement{Key: p.ZoneKey, Values: []string{"away"}}
		c.AllowedTopologies = []corev1.TopologySelectorTerm{{MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{away}}}
	}
	allowed := p.Class("allowed", harness.LateBinding, harness.WithSource, onlyAway)
	first := p.Claim("first", allowed, harness.CloneOf(p.claim), harness.OnNode(p.away))
	second := p.Claim("second", p.Class("zones", harness.WithSource, harness.Param(wellknown.ClassZones, "away")), harness.CloneOf(p.claim))
	p.WaitEvent(first, wellknown.ReasonProvisioningFailed, p.ZoneKey+"=home", "allowedTopologies")
	p.WaitEvent(second, wellknown.ReasonProvisioningFailed, p.ZoneKey+"=home", wellknown.ClassZones)
	p.CatchUp()
	expect(p.bed, "calls", 1, p.Driver.Count(testdriver.Create))
	p.Get(first)
	expect(p.bed, "the selected node", p.away.Name, first.Annotations[wellknown.AnnSelectedNode])
	p.ReplaceClass("allowed", harness.LateBinding, harness.WithSource)
	p.expectAtHome(first)
}

func TestACopyWaitsAloudForItsSourcesNode(t *testing.T) {
	p := newPlaces(t)
	snapshot, _ := p.taken("monday")
	p.DeleteNode(p.home)
	p.sidecar.Restart()
	clone, restore := p.copyAway("clone", harness.CloneOf(p.claim)), p.Claim("restore", p.now, harness.RestoreOf(snapshot))
	for _, claim := range []*corev1.PersistentVolumeClaim{clone, restore} {
		p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, p.ZoneKey+"=home", "no node with the driver is there", "Bring that node back")
	}
	expect(p.bed, "calls", 1, p.Driver.Count(testdriver.Create))
	p.Node("home", "home")
	p.expectAtHome(clone, restore)
}

func TestACopyWithoutRoomBesideItsSourceIsNotHandedBack(t *testing.T) {
	p := newPlaces(t)
	p.Driver.SetFull("home")
	for name, node := range map[string]*corev1.Node{"here": p.home, "there": p.away} {
		claim := p.Claim(name, p.late, harness.CloneOf(p.claim), harness.OnNode(node))
		p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, "No room where the source is", "Free some capacity")
		p.CatchUp()
		p.Get(claim)
		expect(p.bed, "the selected node", node.Name, claim.Annotations[wellknown.AnnSelectedNode])
		expect(p.bed, "calls", 1, len(p.callsFor(claim)))
	}
}

func TestAClaimThatIsHandedBackForItsSourceIsToldOfTheKey(t *testing.T) {
	p := newPlaces(t)
	p.refusal.Remove()
	p.Driver.CopyOnlyInPlace(codes.ResourceExhausted)
	claim := p.Claim("clone", p.plain, harness.CloneOf(p.claim), harness.OnNode(p.away))
	for range 2 {
		p.WaitFor(claim, "to be handed back", func() bool { return claim.Annotations[wellknown.AnnSelectedNode] == "" })
		p.Annotate(claim, wellknown.AnnSelectedNode, p.away.Name)
	}
	p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, wellknown.ClassPlaceWithSource+"=true", "handed back")
	p.WaitEvent(claim, wellknown.ReasonProvisioning, "again chosen a node that had no room")
	p.Annotate(p.plain, wellknown.ClassPlaceWithSource, "true")
	p.expectAtHome(claim)
}

func TestAFailureInTheSourcesOwnPlaceDoesNotNameTheKey(t *testing.T) {
	p := newPlaces(t)
	p.refuse(testdriver.Create, codes.Internal)
	claim := p.Claim("clone", p.plain, harness.CloneOf(p.claim), harness.OnNode(p.home))
	message := p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, driverWords).Message
	expect(p.bed, message, false, strings.Contains(message, wellknown.ClassPlaceWithSource))
}

func TestANameThatMayExistElsewhereIsNotSentWithTheSourcesPlace(t *testing.T) {
	p := newPlaces(t, "--retry-interval-start=200ms", "--retry-interval-max=1s")
	p.refusal.Remove()
	doubt := p.Driver.Inject(testdriver.Fault{
		Method: testdriver.Create, Match: p.Driver.IsDistantCopy, ErrAfter: status.Error(codes.Internal, driverWords),
	})
	claim := p.Claim("clone", p.plain, harness.CloneOf(p.claim), harness.OnNode(p.away))
	p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, driverWords, wellknown.ClassPlaceWithSource)
	p.Annotate(p.plain, wellknown.ClassZones, "away")
	p.Annotate(p.plain, wellknown.ClassPlaceWithSource, "true")
	p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, "outside the class's", driverWords, "allow that place")
	p.Annotate(p.plain, wellknown.ClassZones, "away,home")
	p.expectAtHome(claim)
	for _, call := range p.callsFor(claim) {
		expect(p.bed, "the first name goes with its first place", true, p.Driver.IsDistantCopy(call))
	}
	doubt.Remove()
	p.Delete(claim, p.claim)
	p.ExpectClean()
}

func TestACopyThatWasMadeBeforeACrashIsBoundOrDeleted(t *testing.T) {
	for _, meanwhile := range []string{"another node is selected", "the source's node goes", "the claim goes"} {
		t.Run(meanwhile, func(t *testing.T) {
			p := newPlaces(t, harness.FastElection()...)
			p.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Times: 1, After: func(testdriver.Call) { p.sidecar.Kill() }})
			claim := p.copyAway("clone", harness.CloneOf(p.claim))
			p.sidecar.WaitExit()
			switch meanwhile {
			case "another node is selected":
				p.Annotate(claim, wellknown.AnnSelectedNode, p.Node("third", "third").Name)
			case "the source's node goes":
				p.DeleteNode(p.home)
			default:
				p.Delete(claim)
				p.WaitGone(claim)
			}
			p.sidecar.Start()
			if p.Get(claim) {
				p.expectAtHome(claim)
				expect(p.bed, "the PV", "pvc-"+string(claim.UID), claim.Spec.VolumeName)
			}
			p.Delete(claim, p.claim)
			p.ExpectClean()
		})
	}
}
