package faults_test

import (
	"slices"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const (
	newMachineID   = "new-machine"
	unmountWaitAge = "outrigger_unmount_wait_oldest_age_seconds"
)

// attachForPod attaches a volume that its node then lists as attached and in use.
func attachForPod(s *harness.Scenario, edits ...func(*corev1.PersistentVolume)) attachedVolume {
	s.T.Helper()
	v := attachedVolume{pv: s.PV("static", edits...), node: s.Node("n1", "")}
	v.va = s.Attachment(v.pv, v.node)
	s.WaitAttached(v.va)
	reportVolume(s, v, true, true)
	return v
}

// replaceMachine registers a node anew, under newMachineID.
func replaceMachine(s *harness.Scenario, node *corev1.Node) {
	s.T.Helper()
	remove(s, s.NewCSINode(node))
	s.Create(s.NewCSINode(node, func(n *storagev1.CSINode) { n.Spec.Drivers[0].NodeID = newMachineID }))
}

func waitOnNewMachine(s *harness.Scenario, v attachedVolume) {
	s.T.Helper()
	s.Until("a publish to the new ID", func() bool { return slices.Contains(s.Driver.PublishedTo(v.handle()), newMachineID) })
	s.WaitFor(v.va, "to be attached to the new ID", func() bool {
		return v.va.Status.Attached && v.va.Annotations[wellknown.AnnNodeID] == newMachineID
	})
	s.WaitMessage(v.pv)
}

func TestAVolumeThatAReplacedMachineLostIsAttachedToTheNewOne(t *testing.T) {
	s := cluster.Scenario(t, listing())
	s.StartSidecar(noRetry("--reconcile-sync=200ms")...)
	v := attachForPod(s)
	replaceMachine(s, v.node)
	s.Driver.DropAttachment(v.handle(), harness.NodeID(v.node))
	waitOnNewMachine(s, v)
	expectPublished(s, v.handle(), newMachineID)
	s.WaitEvent(v.va, wellknown.ReasonAttachmentLost, harness.NodeID(v.node), newMachineID)
	// The list could have been wrong, and the ID another name for the same machine.
	expectCalls(s, testdriver.Unpublish, 0)
}

func TestDeletingTheAttachmentOfAReplacedMachineMovesItsVolume(t *testing.T) {
	t.Parallel()
	for name, tc := range map[string]struct {
		deletedFirst bool
		answer       codes.Code
	}{
		"after the replacement":               {},
		"before the replacement":              {deletedFirst: true},
		"if the driver forgot the machine":    {answer: codes.NotFound},
		"if the driver cannot detach from it": {answer: codes.Internal},
	} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, publishing())
			flags := noRetry()
			if tc.answer == codes.Internal {
				flags, s.Timeout = quick(), 2*s.Timeout
			}
			s.StartSidecar(flags...)
			v := attachForPod(s)
			if tc.answer != codes.OK {
				s.Driver.DropAttachment(v.handle(), harness.NodeID(v.node))
				oldID := func(c testdriver.Call) bool { return c.NodeID != newMachineID }
				s.Driver.Inject(testdriver.Fault{Method: testdriver.Unpublish, Match: oldID, Err: status.Error(tc.answer, driverWords)})
			}
			if tc.deletedFirst {
				s.Delete(v.va)
				s.WaitMessage(v.pv, "mounted")
			}
			replaceMachine(s, v.node)
			remove(s, v.va)
			v.va = s.Attachment(v.pv, v.node)
			waitOnNewMachine(s, v)
			expectPublished(s, v.handle(), newMachineID)
			if tc.answer == codes.Internal {
				s.WaitEvent(v.pv, wellknown.ReasonDetachFailed, "Gave up", v.handle(), harness.NodeID(v.node), driverWords)
			}
		})
	}
}

func TestAVolumeIsDetachedFromAMachineThatOnlyChangedItsID(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	sidecar := s.StartSidecar(noRetry()...)
	v := attachForPod(s)
	reportVolume(s, v, false, false)
	replaceMachine(s, v.node)
	s.Driver.AddVolume(testdriver.Volume{ID: v.handle(), Published: map[string]testdriver.Publication{newMachineID: {}}})
	expectPublished(s, v.handle(), newMachineID)
	sidecar.Restart() // so that it has seen the new ID
	remove(s, v.va)
	expectPublished(s, v.handle())
}

func TestADetachFromAnOldIDSparesAnotherAttachmentOnTheNewOne(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	sidecar := s.StartSidecar(noRetry()...)
	v := attachForPod(s, sharedAccess)
	replaceMachine(s, v.node)
	sidecar.Restart() // so that it has seen the new ID
	s.WaitAttached(s.Attachment(v.pv, v.node, func(va *storagev1.VolumeAttachment) { va.Name = s.Name("twin") }))
	remove(s, v.va)
	expectPublished(s, v.handle(), newMachineID)
}

func TestAVolumeStaysOnANodesOldIDWhileItMayBeMounted(t *testing.T) {
	t.Parallel()
	for name, release := range map[string]func(*harness.Scenario, attachedVolume){
		"until it is unmounted": func(s *harness.Scenario, v attachedVolume) { reportVolume(s, v, false, true) },
		"until the backend drops it": func(s *harness.Scenario, v attachedVolume) {
			s.Driver.DropAttachment(v.handle(), harness.NodeID(v.node))
		},
		"until it is forced": func(s *harness.Scenario, v attachedVolume) { s.Annotate(v.va, wellknown.AnnForceDetach, "true") },
	} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, listing())
			sidecar := s.StartSidecar(noRetry("--reconcile-sync=200ms")...)
			v := attachForPod(s)
			replaceMachine(s, v.node)
			s.WaitMessage(v.pv, harness.NodeID(v.node), "mounted", "delete the attachment", wellknown.AnnForceDetach)
			expectCalls(s, testdriver.Unpublish, 0)
			release(s, v)
			waitOnNewMachine(s, v)
			expectPublished(s, v.handle(), newMachineID)
			sidecar.WaitMetric(unmountWaitAge, 0)
			if _, kept := v.va.Annotations[wellknown.AnnForceDetach]; kept {
				t.Error("the next detach would be forced too")
			}
		})
	}
}

func TestANodeThatIsNotReadyKeepsAVolumeOnItsOldID(t *testing.T) {
	s := cluster.Scenario(t, listing())
	s.StartSidecar(quick("--reconcile-sync=200ms")...)
	v := attachForPod(s)
	s.UpdateStatus(v.node, func() { v.node.Status.Conditions[0].Status = corev1.ConditionUnknown })
	replaceMachine(s, v.node)
	s.WaitMessage(v.pv, "mounted")
	expectPublished(s, v.handle(), harness.NodeID(v.node))
}

func TestASharedVolumeIsAttachedToANodesNewIDWithoutAWait(t *testing.T) {
	s := cluster.Scenario(t, listing())
	s.StartSidecar(noRetry("--reconcile-sync=200ms")...)
	v := attachForPod(s, sharedAccess)
	replaceMachine(s, v.node)
	waitOnNewMachine(s, v)
	s.WaitEvent(v.va, wellknown.ReasonAttachmentLost, harness.NodeID(v.node), "detach it there")
	expectCalls(s, testdriver.Unpublish, 0)
}

func TestForceDetachEndsTheWaitForAnUnmountAtOnce(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	sidecar := s.StartSidecar(noRetry()...)
	v := attachForPod(s)
	s.Annotate(v.va, wellknown.AnnForceDetach, "false")
	s.Delete(v.va)
	s.WaitEvent(v.pv, wellknown.ReasonDetaching, v.va.Name, wellknown.AnnForceDetach+"=true", "This can corrupt the data of a mounted volume")
	s.Until("the wait to be measured", func() bool {
		age, _ := sidecar.Metric(unmountWaitAge)
		return age > 0
	})
	expectCalls(s, testdriver.Unpublish, 0)

	s.Annotate(v.va, wellknown.AnnForceDetach, "true")
	s.WaitGone(v.va)
	expectPublished(s, v.handle())
	sidecar.WaitMetric(unmountWaitAge, 0)
}

func TestAListAloneDoesNotEndTheWaitForAnUnmount(t *testing.T) {
	s := cluster.Scenario(t, listing())
	s.StartSidecar(quick("--reconcile-sync=100ms")...)
	v := attachForPod(s)
	omitFromLists(s)
	s.WaitEvent(v.va, wellknown.ReasonAttachmentLost)
	s.Delete(v.va)
	s.WaitMessage(v.pv, "mounted")
	expectCalls(s, testdriver.Unpublish, 0)
}
