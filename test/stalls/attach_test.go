package stalls_test

import (
	"testing"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestAnAttachSaysThatTheSecretOfItsOldPublicationIsMissing(t *testing.T) {
	b := prepare(t, everyCall, noRetry()...)
	va := b.Attachment(b.PV("static"), b.Node("node", ""))
	b.Update(va, func() {
		va.Finalizers = []string{wellknown.AttacherFinalizer(b.DriverName)}
		va.Annotations = map[string]string{
			wellknown.AnnAttachmentUID: string(va.UID), wellknown.AnnNodeID: harness.NodeID(b.NewNode("node", "")),
			wellknown.AnnVolumeHandle: b.Driver.AddVolume(testdriver.Volume{}), wellknown.AnnPublishSecret: b.Namespace + "/old-key",
		}
	})
	b.sidecar.Start()
	b.WaitEvent(va, wellknown.ReasonAttachFailed, "must be detached first", "old-key")
	b.key("old-key", right)
	b.WaitAttached(va)
}
