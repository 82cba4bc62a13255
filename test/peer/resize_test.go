//go:build peer

package peer_test

import (
	"slices"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// resizing is a driver, the resizer's flags, and what happens to each claim.
type resizing struct {
	able  testdriver.Capability
	flags []string
	story func(*resized)
}

func resizings() map[string]resizing {
	const controller, node, modify = testdriver.CapExpand, testdriver.CapNodeExpand, testdriver.CapModify
	const noRecovery = "--feature-gates=RecoverVolumeExpansionFailure=false"
	return map[string]resizing{
		"only the controller expands":     {controller | testdriver.CapSingleNodeMultiWriter, nil, (*resized).grow},
		"the controller and the node":     {controller | node, nil, (*resized).growOnNode},
		"only the node expands":           {node, nil, (*resized).growOnNode},
		"no recovery":                     {controller, []string{noRecovery}, (*resized).grow},
		"no recovery, and a node's step":  {controller | node, []string{noRecovery}, (*resized).growOnNode},
		"a size that is too large":        {controller, nil, (*resized).lower},
		"a class is changed":              {modify, nil, (*resized).modify},
		"with metadata":                   {modify, []string{"--extra-modify-metadata"}, (*resized).modify},
		"a class is refused, rolled back": {modify, nil, (*resized).rollBack},
	}
}

// intendedInResizing returns a pattern for each difference that is meant. docs/compatibility.md sums them up.
func intendedInResizing() map[string]string {
	return map[string]string{
		"a PV says what failed":       `: \S+ PV\.status\.message: absent => `,
		"a condition has other words": `claim\.status\.conditions\.\w+\.message: ".+" => "`,
	}
}

func TestResizingIsUpstreamsFieldByField(t *testing.T) {
	theirs, ours := makersOf("resizer")
	compare(t, resizings(), intendedInResizing(), func(t *testing.T, r resizing) (fields, fields) {
		return observeResizing(t, r, theirs), observeResizing(t, r, ours)
	})
}

// resized is a bound claim under observation.
type resized struct {
	*harness.Scenario
	claim *corev1.PersistentVolumeClaim
	pv    *corev1.PersistentVolume
	found fields
}

func observeResizing(t *testing.T, r resizing, maker teamMaker) fields {
	t.Helper()
	s := cluster.Cluster(t).Scenario(t, harness.Setup{Capabilities: r.able})
	for _, tier := range []string{"silver", "gold", "forbidden"} {
		s.AttributesClass(tier)
	}
	s.Secret("key", map[string]string{"password": "hunter22"})
	provisioner := s.StartSidecar("--controllers=provisioner")
	var claims []*resized
	for _, sample := range resizeSamples(s) {
		claim := s.Claim(sample.name, s.Class(sample.name, append(sample.class, harness.Expandable)...), sample.claim...)
		claims = append(claims, &resized{Scenario: s, claim: claim, pv: s.WaitBound(claim)})
	}
	provisioner.Kill()
	refuseTheImpossible(s)
	// Whether this gate is on by default depends on upstream's release.
	defer maker(s, flags{both: append(r.flags, "--feature-gates=AnnotateFsResize=true")}).start().kill()

	found, names := fields{}, []string{s.Namespace, "SCENARIO"}
	for _, x := range claims {
		x.found = found
		r.story(x)
		handle := x.pv.Spec.CSI.VolumeHandle
		calls := s.Driver.Calls(testdriver.Expand, testdriver.Modify)
		found.addRequests(s, x.claim.Name, slices.DeleteFunc(calls, func(call testdriver.Call) bool { return call.VolumeID != handle }))
		names = append([]string{string(x.claim.UID), "UID", handle, "HANDLE"}, names...)
	}
	return found.replacing(names...)
}

func resizeSamples(s *harness.Scenario) []sample {
	return []sample{
		{name: "plain"},
		{name: "fstype", class: class(params(reserved+"fstype", "xfs"), mountOptions)},
		{name: "block", claim: claim(harness.Block)},
		{name: "rwx", claim: claim(harness.Modes(corev1.ReadWriteMany))},
		{name: "rwop", claim: claim(harness.Modes(corev1.ReadWriteOncePod))},
		{name: "expand-secret", class: class(secret("controller-expand-", "key", s.Namespace))},
		{name: "modify-secret", class: class(secret("controller-modify-", "key", s.Namespace))},
	}
}

func refuseTheImpossible(s *harness.Scenario) {
	s.Driver.Inject(testdriver.Fault{Err: status.Error(codes.InvalidArgument, "the backend says no"), Match: func(call testdriver.Call) bool {
		switch request := call.Request.(type) {
		case *csi.ControllerExpandVolumeRequest:
			return request.CapacityRange.RequiredBytes >= 1<<40
		case *csi.ControllerModifyVolumeRequest:
			return request.MutableParameters["tier"] == "forbidden"
		}
		return false
	}})
}

// look adds the claim and its PV once the claim has an event.
func (x *resized) look(step, reason string, holds func() bool) {
	x.T.Helper()
	x.found[x.claim.Name+": "+reason] = x.WaitEvent(x.claim, reason).Type
	x.WaitFor(x.claim, "to be "+step, holds)
	x.Get(x.pv)
	x.found.addObject(x.Scenario, x.claim.Name+": "+step+" claim", x.claim)
	x.found.addObject(x.Scenario, x.claim.Name+": "+step+" PV", x.pv)
}

func (x *resized) has(kind corev1.PersistentVolumeClaimConditionType) func() bool {
	return func() bool {
		return slices.ContainsFunc(x.claim.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool { return c.Type == kind })
	}
}

func (x *resized) isQuiet() bool { return len(x.claim.Status.Conditions) == 0 }

func (x *resized) grow() {
	x.Resize(x.claim, "2Gi")
	x.WaitCapacity(x.claim, "2Gi")
	x.look("grown", wellknown.ReasonVolumeResizeSuccessful, x.isQuiet)
}

func (x *resized) growOnNode() {
	x.Resize(x.claim, "2Gi")
	x.look("waiting", wellknown.ReasonFileSystemResizeRequired, x.has(corev1.PersistentVolumeClaimFileSystemResizePending))
	x.UpdateStatus(x.claim, func() {
		x.claim.Status.Capacity, x.claim.Status.AllocatedResourceStatuses, x.claim.Status.Conditions = x.pv.Spec.Capacity, nil, nil
	})
	x.WaitFor(x.pv, "to lose its old size", func() bool { return x.pv.Annotations[wellknown.AnnPreResizeCapacity] == "" })
	x.look("grown", wellknown.ReasonFileSystemResizeRequired, x.isQuiet)
}

func (x *resized) lower() {
	x.Resize(x.claim, "1Ti")
	x.look("refused", wellknown.ReasonVolumeResizeFailed, func() bool {
		return x.claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage] == corev1.PersistentVolumeClaimControllerResizeInfeasible
	})
	x.grow()
	x.WaitMessage(x.pv)
}

func (x *resized) changeTo(tier string) {
	x.ChangeClass(x.claim, tier)
	x.WaitClass(x.claim, tier)
	x.look(tier, wellknown.ReasonVolumeModifySuccessful, x.isQuiet)
}

func (x *resized) modify() {
	x.changeTo("silver")
	x.changeTo("gold")
}

func (x *resized) rollBack() {
	x.changeTo("silver")
	x.ChangeClass(x.claim, "forbidden")
	x.look("refused", wellknown.ReasonVolumeModifyFailed, func() bool {
		state := x.claim.Status.ModifyVolumeStatus
		return state != nil && state.Status == corev1.PersistentVolumeClaimModifyVolumeInfeasible
	})
	x.changeTo("silver")
}

func TestEitherResizerFinishesWhatTheOtherWasStoppedIn(t *testing.T) {
	eachOrderOf(t, "resizer", func(t *testing.T, first, second teamMaker) {
		s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapExpand | testdriver.CapModify})
		s.StartSidecar("--controllers=provisioner")
		s.AttributesClass("gold")
		class := s.Class("fast", harness.Expandable)
		growing, changing := s.Claim("growing", class), s.Claim("changing", class)
		s.WaitBound(growing)
		s.WaitBound(changing)

		f := elected()
		f.both = append(f.both, "--timeout=5m")
		lost := s.Driver.Inject(testdriver.Fault{LoseReply: true})
		leader := first(s, f).start()
		s.Resize(growing, "5Gi")
		s.ChangeClass(changing, "gold")
		s.Until("both calls to be under way", func() bool { return lost.Hits() >= 2 })
		standby := second(s, f).start()
		keepWatch(s, "the standby to heed the Lease", func() bool { return !standby.hasCalled(s) })
		leader.kill()
		lost.Remove()

		s.WaitCapacity(growing, "5Gi")
		s.WaitClass(changing, "gold")
		deleteEverything(s)
	})
}
