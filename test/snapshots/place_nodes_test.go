package snapshots_test

import (
	"fmt"
	"testing"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// localSidecar provisions on one node.
type localSidecar struct {
	*harness.Sidecar
	socket string
}

// startOn gives the sidecar no right to read nodes, as the chart does.
func (p *places) startOn(node *corev1.Node, flags ...string) localSidecar {
	endpoint := testdriver.Endpoint{NodeID: harness.NodeID(node), Topology: map[string]string{p.ZoneKey: node.Labels[p.ZoneKey]}}
	socket := p.NewSocket(endpoint)
	args := withoutRetry("--controllers=provisioner,snapshotter", "--node-deployment", "--node-deployment-base-delay=200ms")
	sidecar := p.NewSidecar(harness.SidecarOptions{
		Socket: socket, Env: []string{"NODE_NAME=" + node.Name}, Args: append(args, flags...),
		Account: p.Account(upstreamRights().Without("nodes")),
	})
	return localSidecar{sidecar.Start(), socket.Path}
}

// takenOnNode does what snapshot-controller does under --enable-distributed-snapshotting.
func (p *places) takenOnNode(name string) (*snapshotv1.VolumeSnapshot, *content) {
	snapshot := p.snapshot(name)
	c := harness.ContentOf(snapshot)
	p.WaitExists(c)
	p.Patch(c, fmt.Sprintf(`{"metadata":{"labels":{%q:%q}}}`, wellknown.LabelSnapshotNode, p.home.Name))
	p.WaitReady(snapshot)
	return snapshot, c
}

func (p *places) expectMadeBy(sidecar localSidecar, claims ...*corev1.PersistentVolumeClaim) {
	p.T.Helper()
	for _, claim := range claims {
		p.expectAtHome(claim)
		var sockets []string
		for _, call := range p.callsFor(claim) {
			sockets = append(sockets, call.Socket)
		}
		expect(p.bed, "the sockets that were asked for "+claim.Name, []string{sidecar.socket}, sockets)
	}
}

func TestOnNodesOnlyTheSidecarOfTheSourceMakesACopy(t *testing.T) {
	p := layOutPlaces(t, localCopies)
	home := p.startOn(p.home)
	p.startOn(p.away)
	p.StartScheduler()
	p.fillHome()
	recorded, _ := p.takenOnNode("recorded")
	bare, c := p.takenOnNode("bare")
	p.unrecord(c)
	p.Update(c, func() { c.Labels = nil })

	var claims []*corev1.PersistentVolumeClaim
	var pods []*corev1.Pod
	sources := []func(*corev1.PersistentVolumeClaim){harness.CloneOf(p.claim), harness.RestoreOf(recorded), harness.RestoreOf(bare)}
	for i, source := range sources {
		late := p.copyAway(fmt.Sprint("late-", i), source)
		claims = append(claims, late, p.Claim(fmt.Sprint("now-", i), p.now, source))
		pods = append(pods, p.PendingPod(late.Name, late))
	}
	claims = append(claims,
		p.Claim("at-home", p.late, harness.CloneOf(p.claim), harness.OnNode(p.home)),
		p.Claim("no-sidecar", p.late, harness.CloneOf(p.claim), harness.OnNode(p.Node("bare", "bare"))))
	p.expectMadeBy(home, claims...)
	for _, pod := range pods {
		expect(p.bed, "the node of "+pod.Name, p.home.Name, p.WaitScheduled(pod))
	}

	labelled, c := p.takenOnNode("labelled")
	p.unrecord(c)
	p.loseSource()
	p.expectMadeBy(home, p.copyAway("by-record", harness.RestoreOf(recorded)), p.copyAway("by-label", harness.RestoreOf(labelled)))
	p.ExpectNoWarnings()
}

func TestOnNodesOneOfSeveralSidecarsInTheSourcesPlaceMakesACopy(t *testing.T) {
	p := layOutPlaces(t, localCopies)
	neighbour := p.Node("neighbour", "home")
	sidecars := map[string]localSidecar{p.home.Name: p.startOn(p.home), neighbour.Name: p.startOn(neighbour)}
	p.fillHome()
	// The call outlasts the selected node's turn.
	p.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Delay: 3 * time.Second})
	var claims []*corev1.PersistentVolumeClaim
	for i, node := range []*corev1.Node{p.away, p.away, p.away, neighbour} {
		claims = append(claims, p.Claim(fmt.Sprint("clone-", i), p.late, harness.CloneOf(p.claim), harness.OnNode(node)))
	}
	for _, claim := range claims {
		p.WaitBound(claim)
		p.expectMadeBy(sidecars[claim.Annotations[wellknown.AnnSelectedNode]], claim)
	}
	p.ExpectNoWarnings()
}

func TestOnNodesACopyWaitsAloudForTheSidecarOfItsSource(t *testing.T) {
	p := layOutPlaces(t, localCopies)
	home := p.startOn(p.home)
	p.startOn(p.away, "--node-registration-grace=100ms")
	p.fillHome()
	home.Terminate()
	late, now := p.copyAway("late", harness.CloneOf(p.claim)), p.Claim("now", p.now, harness.CloneOf(p.claim))
	p.WaitEvent(late, wellknown.ReasonProvisioning, "Waiting for the sidecar where the source is", p.ZoneKey+"=home")
	for _, claim := range []*corev1.PersistentVolumeClaim{late, now} {
		p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, p.ZoneKey+"=home", "no sidecar there has taken", "bring its node back")
	}
	home.Start()
	p.expectMadeBy(home, late, now)
}

func TestOnNodesTheKeyEndsAFailureUnlessTheClassExcludesTheSourcesPlace(t *testing.T) {
	p := layOutPlaces(t, localCopies)
	home := p.startOn(p.home)
	p.startOn(p.away)
	p.fillHome()
	class := p.Class("copies", harness.LateBinding, harness.Param(wellknown.ClassZones, "away"))
	claim := p.Claim("clone", class, harness.CloneOf(p.claim), harness.OnNode(p.away))
	p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, wellknown.ClassPlaceWithSource+"=true")
	p.Annotate(class, wellknown.ClassPlaceWithSource, "true")
	p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, "outside the class's "+wellknown.ClassZones)
	expect(p.bed, "volumes", 1, p.Driver.CountVolumes())
	p.Annotate(class, wellknown.ClassZones, "away,home")
	expect(p.bed, "the zone", "home", p.zoneOf(claim))
	calls := p.callsFor(claim)
	expect(p.bed, "the socket", home.socket, calls[len(calls)-1].Socket)
}
