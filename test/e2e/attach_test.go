package e2e_test

import (
	"fmt"
	"testing"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func waitAttachError(s *harness.Scenario, va *storagev1.VolumeAttachment, parts ...string) {
	s.T.Helper()
	s.WaitFor(va, fmt.Sprintf("to have an attachError with %q", parts), func() bool {
		return va.Status.AttachError != nil && hasParts(va.Status.AttachError.Message, parts...)
	})
}

func TestAnAttachmentIsPublishedAsItsPVOrInlineSpecSays(t *testing.T) {
	for _, offers := range []testdriver.Capability{0, testdriver.CapReadOnly} {
		t.Run(fmt.Sprint("PUBLISH_READONLY=", offers != 0), func(t *testing.T) {
			s := cluster.Scenario(t, offering(testdriver.CapPublish|offers))
			s.StartSidecar("--default-fstype=ext4")
			node, secrets, finalizer := s.Node("n1", ""), dict{"chap": "hunter2"}, wellknown.AttacherFinalizer(s.DriverName)
			s.Secret("chap", secrets)
			detailed := func(pv *corev1.PersistentVolume) {
				pv.Spec.MountOptions = []string{"noatime"}
				pv.Spec.CSI.ReadOnly, pv.Spec.CSI.VolumeAttributes = true, dict{"portal": "p1"}
				pv.Spec.CSI.ControllerPublishSecretRef = &corev1.SecretReference{Namespace: s.Namespace, Name: "chap"}
			}
			static, inline := s.PV("static", detailed), s.NewPV("inline", s.Driver.AddVolume(testdriver.Volume{Name: s.Name("inline")}), detailed)
			inline.Spec.Capacity = nil
			for pv, source := range map[*corev1.PersistentVolume]storagev1.VolumeAttachmentSource{
				static: {PersistentVolumeName: new(static.Name)},
				inline: {InlineVolumeSpec: &inline.Spec},
			} {
				handle := pv.Spec.CSI.VolumeHandle
				va := s.Attachment(pv, node, func(va *storagev1.VolumeAttachment) { va.Spec.Source = source })
				s.WaitAttached(va)
				expectSame(s, "publishing "+pv.Name, &csi.ControllerPublishVolumeRequest{
					VolumeId: handle, NodeId: harness.NodeID(node), Readonly: offers != 0, Secrets: secrets,
					VolumeCapability: mountCapability(singleWriter, "ext4", "noatime"), VolumeContext: dict{"portal": "p1"},
				}, publishRequestOf(s, pv.Name))
				expectSame(s, "the publish context", dict{"device": "/dev/test/" + handle}, va.Status.AttachmentMetadata)
				expectSame(s, "the finalizers", []string{finalizer}, va.Finalizers)
				expectSame(s, "the recorded node", harness.NodeID(node), va.Annotations[wellknown.AnnNodeID])

				s.Delete(va)
				s.WaitGone(va)
				expectSame(s, "unpublishing "+pv.Name,
					&csi.ControllerUnpublishVolumeRequest{
						VolumeId: handle, NodeId: harness.NodeID(node), Secrets: secrets,
						Reason: csi.ControllerUnpublishVolumeRequest_NODE_CLEANUP_SUCCEEDED,
					},
					lastCall(s, testdriver.Unpublish, pv.Name).Request.(*csi.ControllerUnpublishVolumeRequest))
			}
		})
	}
}

func TestAnAttachedPVCannotGoAndATerminatingOneIsNotAttached(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	s.StartSidecar(neverRetry()...)
	pv := s.PV("static", func(pv *corev1.PersistentVolume) { pv.Spec.AccessModes[0] = corev1.ReadWriteMany })
	first := attachNow(s, pv, s.Node("n1", ""))
	s.Delete(pv)
	s.WaitFor(pv, "to be held by the attacher alone", func() bool {
		return len(pv.Finalizers) == 1 && pv.Finalizers[0] == wellknown.AttacherFinalizer(s.DriverName)
	})
	second := s.Attachment(pv, s.Node("n2", ""))
	waitAttachError(s, second, pv.Name, "delet")
	expectCount(s, testdriver.Publish, 1)
	s.Delete(first, second)
	s.WaitGone(first, second, pv)
}

func TestADriverWithoutPublishGetsItsAttachmentsMarkedAttached(t *testing.T) {
	s := cluster.Scenario(t, offering(0))
	sidecar := s.StartSidecar()
	claim := s.Claim("data", s.Class("fast"))
	pv := s.WaitBound(claim)
	va := attachNow(s, pv, s.NewNode("unregistered", ""))
	expectSame(s, "the attachment's finalizers", nil, va.Finalizers)
	waitFinalizer(s, pv, wellknown.AttacherFinalizer(s.DriverName), false)
	s.Delete(va, claim)
	s.ExpectClean()
	expectSame(s, "calls that the driver does not offer", 0, s.Driver.Count(testdriver.Publish, testdriver.Unpublish))
	expectNoComplaints(s, sidecar)
}

func TestAFailedPublishIsShownEverywhereAndClearedOnSuccess(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	s.StartSidecar(harness.FastRetry()...)
	claim, node := s.Claim("data", s.Class("fast")), s.Node("n1", "")
	pv := s.WaitBound(claim)
	fault := failCalls(s, testdriver.Publish, codes.ResourceExhausted, "no free slot")
	va := s.Attachment(pv, node)
	waitAttachError(s, va, "no free slot")
	if storesCodes := harness.Since("1.33"); storesCodes {
		expectSame(s, "the error's code", new(int32(codes.ResourceExhausted)), va.Status.AttachError.ErrorCode)
	}
	expectSame(s, "attached", false, va.Status.Attached)
	for _, o := range []harness.Object{claim, pv, va} {
		expectFailureMessage(s, waitWarning(s, o, wellknown.ReasonAttachFailed, node.Name), "no free slot")
	}
	s.WaitMessage(pv, "no free slot", node.Name)
	expectParts(s, "kubectl describe pvc", s.Kubectl("describe", "pvc", claim.Name), "Warning", "AttachFailed", "no free slot", node.Name)

	fault.Remove()
	s.WaitAttached(va)
	expectSame(s, "attachError", nil, va.Status.AttachError)
	waitNormal(s, claim, wellknown.ReasonAttachSucceeded, node.Name)
	s.WaitMessage(pv)
}

func TestAFailedUnpublishNeverCountsAsDetached(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	s.StartSidecar(harness.FastRetry()...)
	claim, node := s.Claim("data", s.Class("fast")), s.Node("n1", "")
	pv := s.WaitBound(claim)
	va := attachNow(s, pv, node)
	fault := failCalls(s, testdriver.Unpublish, codes.Internal, "the fabric is down")
	s.Delete(va)
	s.WaitFor(va, "to have a detachError", func() bool {
		return va.Status.DetachError != nil && hasParts(va.Status.DetachError.Message, "the fabric is down")
	})
	expectSame(s, "attached", true, va.Status.Attached)
	expectFailureMessage(s, waitWarning(s, claim, wellknown.ReasonDetachFailed, node.Name), "the fabric is down")
	waitWarning(s, pv, wellknown.ReasonDetachFailed, node.Name)
	s.WaitMessage(pv, "the fabric is down", node.Name)

	fault.Remove()
	s.WaitGone(va)
	waitNormal(s, claim, wellknown.ReasonDetachSucceeded, node.Name)
	s.WaitMessage(pv)
}

func TestAPublishWhoseReplyWasLostIsUndone(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	s.StartSidecar(harness.FastRetry("--attacher-timeout=2s", "--late-call-wait=500ms")...)
	s.Driver.Inject(testdriver.Fault{Method: testdriver.Publish, LoseReply: true})
	pv := s.PV("static")
	va := s.Attachment(pv, s.Node("n1", ""))
	s.Until("the backend to publish", func() bool { return len(s.Driver.PublishedTo(pv.Spec.CSI.VolumeHandle)) == 1 })
	waitAttachError(s, va, "no answer")
	waitWarning(s, va, wellknown.ReasonAttachFailed, "may still take effect", "timeout")
	s.Delete(va)
	s.WaitGone(va)
	expectSame(s, "where the volume is published", nil, s.Driver.PublishedTo(pv.Spec.CSI.VolumeHandle))
}

func TestUnpublishWaitsForARunningPublishOfTheSameVolumeAndNode(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	s.StartSidecar(neverRetry("--timeout=5m")...)
	node := s.Node("n1", "")
	marker := attachNow(s, s.PV("marker"), node)
	hang, pv := hangCalls(s, testdriver.Publish), s.PV("static")
	va := s.Attachment(pv, node)
	s.WaitHit(hang)
	s.Delete(va, marker)
	s.WaitGone(marker)
	expectSame(s, "unpublishes before that of a later detach", 0, len(callsAbout(s, testdriver.Unpublish, pv.Name)))
	hang.Remove()
	s.WaitGone(va)
	expectSame(s, "where the volume is published", nil, s.Driver.PublishedTo(pv.Spec.CSI.VolumeHandle))
}

func TestUnpublishNamesTheNodeIDThatWasPublishedTo(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	sidecar := s.StartSidecar()
	gone, reborn := s.Node("gone", ""), s.Node("reborn", "")
	pvs := map[*corev1.Node]*corev1.PersistentVolume{gone: s.PV("one"), reborn: s.PV("two")}
	vas := []*storagev1.VolumeAttachment{attachNow(s, pvs[gone], gone), attachNow(s, pvs[reborn], reborn)}
	s.DeleteNode(gone)
	s.DeleteNode(reborn)
	s.Create(s.NewNode("reborn", ""), s.NewCSINode(reborn, func(n *storagev1.CSINode) { n.Spec.Drivers[0].NodeID = "another-machine" }))
	sidecar.Restart() // so that it cannot go by memory
	deleteAll(s, vas)
	s.WaitGone(vas[0], vas[1])
	got := map[string][]string{}
	for _, call := range testdriver.Requests[*csi.ControllerUnpublishVolumeRequest](s.Driver) {
		got[call.VolumeId] = append(got[call.VolumeId], call.NodeId)
	}
	expectSame(s, "the node IDs", map[string][]string{
		pvs[gone].Spec.CSI.VolumeHandle:   {harness.NodeID(gone)},
		pvs[reborn].Spec.CSI.VolumeHandle: {harness.NodeID(reborn), "another-machine"},
	}, got)
}

func TestAFailedPublishNamesTheNodeThatStillHasTheVolume(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	s.StartSidecar(neverRetry()...)
	claim, holder := s.Claim("data", s.Class("fast")), s.Node("holder", "")
	pv := s.WaitBound(claim)
	first := attachNow(s, pv, holder)
	busy := failCalls(s, testdriver.Publish, codes.FailedPrecondition, "the disk is busy")
	second := s.Attachment(pv, s.Node("newcomer", ""))
	waitWarning(s, claim, wellknown.ReasonAttachFailed, "the disk is busy", holder.Name, s.Name("newcomer"))
	s.WaitMessage(pv, "the disk is busy", holder.Name)

	busy.Remove()
	s.Delete(first)
	s.WaitAttached(second)
}

func TestAbortedMeansThatTheDriverIsStillWorking(t *testing.T) {
	s := cluster.Scenario(t, offering(testdriver.CapPublish))
	sidecar := s.StartSidecar(harness.FastRetry("--late-call-wait=100ms")...)
	busy := failCalls(s, testdriver.Publish, codes.Aborted, "an operation is pending")
	va := s.Attachment(s.PV("static"), s.Node("n1", ""))
	waitNormal(s, va, wellknown.ReasonAttaching, "an operation is pending")
	busy.Remove()
	s.WaitAttached(va)

	busy = failCalls(s, testdriver.Unpublish, codes.Aborted, "an operation is pending")
	s.Delete(va)
	waitNormal(s, va, wellknown.ReasonDetaching, "an operation is pending")
	busy.Remove()
	s.WaitGone(va)
	expectNoComplaints(s, sidecar)
}
