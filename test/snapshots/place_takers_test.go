package snapshots_test

import (
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func (s localSidecar) made(c testdriver.Call) bool { return c.Socket == s.socket }

func TestOnNodesAVolumeIsKeptWhileANeighbourMayBeGivenIt(t *testing.T) {
	p := layOutPlaces(t, localCopies)
	home := p.startOn(p.home, "--late-call-wait=1m")
	p.fillHome()
	doubt := status.Error(codes.Internal, driverWords)
	p.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Match: home.made, Times: 1, ErrAfter: doubt})
	claim := p.Claim("clone", p.late, harness.CloneOf(p.claim), harness.OnNode(p.home))
	p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, driverWords)

	neighbour := p.startOn(p.Node("neighbour", "home"), "--retry-interval-start=200ms", "--retry-interval-max=200ms")
	slow := p.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Match: neighbour.made, Err: doubt})
	p.Annotate(claim, wellknown.AnnTakenBy, "forged")
	p.Until("the first node to learn the handle, and the neighbour to keep trying", func() bool {
		byHome := slices.DeleteFunc(p.callsFor(claim), neighbour.made)
		return len(byHome) > 1 && slow.Hits() > 5
	})
	slow.Remove()
	handle := p.WaitBound(claim).Spec.CSI.VolumeHandle
	p.CatchUp()
	_, exists := p.Driver.Volume(handle)
	expect(p.bed, "the claim's volume exists", true, exists)
	expect(p.bed, "deletions", 0, p.Driver.Count(testdriver.Delete))
	isRecovery := func(e corev1.Event) bool { return e.Reason == wellknown.ReasonVolumeRecovered }
	expect(p.bed, "it was given a PV to be deleted by", false, slices.ContainsFunc(p.Events(claim), isRecovery))
}

func TestOnNodesAnnotatingAContentWakesTheSidecarOfItsPlace(t *testing.T) {
	p := layOutPlaces(t, localCopies)
	p.startOn(p.home)
	p.startOn(p.away)
	p.fillHome()
	snapshot, c := p.takenOnNode("monday")
	p.unrecord(c)
	p.Update(c, func() { c.Labels = nil })
	p.loseSource()
	claim := p.copyAway("restore", harness.RestoreOf(snapshot))
	p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, "not known where the snapshot is")
	p.Annotate(c, wellknown.AnnTopology, p.ZoneKey+"=home")
	expect(p.bed, "the zone", "home", p.zoneOf(claim))
}

func TestOnNodesAFullNodeLeavesACopyToItsNeighbour(t *testing.T) {
	p := layOutPlaces(t, localCopies)
	home := p.startOn(p.home)
	p.fillHome()
	p.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Match: home.made, Err: status.Error(codes.ResourceExhausted, driverWords)})
	claims := []*corev1.PersistentVolumeClaim{p.copyAway("late", harness.CloneOf(p.claim)), p.Claim("now", p.now, harness.CloneOf(p.claim))}
	for _, claim := range claims {
		p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, "No room where the source is")
	}
	p.startOn(p.Node("neighbour", "home"))
	p.expectAtHome(claims...)
}

func TestOnNodesOneWithRoomGoesFirst(t *testing.T) {
	p := layOutPlaces(t, localCopies|testdriver.CapCapacity)
	home, neighbour := p.startOn(p.home), p.startOn(p.Node("neighbour", "home"))
	p.fillHome()
	isEmptied := func(reply proto.Message) { reply.(*csi.GetCapacityResponse).AvailableCapacity = 0 }
	p.Driver.SetCapacity(func(*csi.GetCapacityRequest) *csi.GetCapacityResponse {
		return &csi.GetCapacityResponse{AvailableCapacity: 1 << 40}
	})
	p.Driver.Inject(testdriver.Fault{Method: testdriver.GetCapacity, Match: home.made, Rewrite: isEmptied})
	p.expectMadeBy(neighbour, p.Claim("clone", p.late, harness.CloneOf(p.claim), harness.OnNode(p.home)))

	// A copy may need less room than its size.
	neighbour.Terminate()
	p.expectMadeBy(home, p.Claim("thin", p.late, harness.CloneOf(p.claim), harness.OnNode(p.home)))
}

func TestOnNodesOneSidecarWarnsOfASelectedSourceNodeThatIsGone(t *testing.T) {
	p := layOutPlaces(t, localCopies)
	home := p.startOn(p.home)
	p.fillHome()
	home.Terminate()
	for _, node := range []*corev1.Node{p.away, p.Node("third", "third")} {
		p.startOn(node, "--node-registration-grace=100ms")
	}
	claims := []*corev1.PersistentVolumeClaim{
		p.Claim("late", p.late, harness.CloneOf(p.claim), harness.OnNode(p.home)), p.Claim("now", p.now, harness.CloneOf(p.claim)),
	}
	for _, claim := range claims {
		p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, p.ZoneKey+"=home", "no sidecar there has taken")
	}
	home.Start()
	p.expectMadeBy(home, claims...)
	speakers := sets.New[string]()
	for _, warning := range p.Warnings() {
		speakers.Insert(warning.InvolvedObject.Name + " " + warning.ReportingInstance)
	}
	expect(p.bed, "the sidecars that warned, for all claims", len(claims), speakers.Len())
}

func TestASnapshotFromAnotherClusterIsToldOfItsAnnotation(t *testing.T) {
	p := newPlaces(t)
	snapshot, c := p.taken("monday")
	p.Annotate(c, wellknown.AnnTopology, p.ZoneKey+"=abroad")
	claim := p.copyAway("restore", harness.RestoreOf(snapshot))
	t.Log(p.WaitEvent(claim, wellknown.ReasonProvisioningFailed, "=abroad", c.Name, wellknown.AnnTopology, "=false on StorageClass").Message)
	p.Annotate(c, wellknown.AnnTopology, p.ZoneKey+"=home")
	p.expectAtHome(claim)
}

func TestAPodsOtherNewVolumeFollowsACopyWithImmediateBinding(t *testing.T) {
	p := newPlaces(t)
	p.StartScheduler()
	slow := p.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Times: 1, Hang: true})
	scratch := p.Claim("scratch", p.plain)
	pod := p.PendingPod("app", p.Claim("clone", p.now, harness.CloneOf(p.claim)), p.preferAway, func(pod *corev1.Pod) {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: scratch.Name}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: "scratch", VolumeSource: source})
	})
	p.WaitEvent(pod, "FailedScheduling", "unbound immediate PersistentVolumeClaims")
	slow.Remove()
	expect(p.bed, "the pod's node", p.home.Name, p.WaitScheduled(pod))
	p.expectAtHome(scratch)
}
