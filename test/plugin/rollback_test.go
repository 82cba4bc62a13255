package plugin_test

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestARollbackIsNotCleanWithADeletedPVInTheTrash(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar()
	pv, line := s.trash("old"), "status --rollback "+s.DriverName
	s.says(line, fine, "rollback clean")
	s.Delete(pv)
	s.says(line, fine, "rollback NOT clean", "whose volumes would leak: "+pv.Name)
	s.Annotate(pv, wellknown.AnnDeleteAt, longAgo)
	s.ExpectClean()
	s.says(line, fine, "rollback clean")
}

func TestARollbackIsNotCleanUntilAPVWithALaterNameIsBound(t *testing.T) {
	s := newScenario(t)
	class := s.Class("fast")
	claim := s.Claim("data", class)
	// Kubernetes binds a PV within a second, unless it is too small.
	pv := s.PV("second", func(pv *corev1.PersistentVolume) {
		pv.Annotations = map[string]string{wellknown.AnnAttempt: "1"}
		pv.Spec.StorageClassName = class.Name
		pv.Spec.Capacity[corev1.ResourceStorage] = resource.MustParse("1Mi")
		pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
	})
	// Another namespace is asked about, so the claim must be looked up, and is not counted as stuck.
	line := "status --rollback -n default " + s.DriverName
	s.Create(&storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: s.DriverName}})
	s.says(line, fine, "rollback NOT clean", "a second volume: "+pv.Name)
	s.Patch(pv, `{"spec":{"capacity":{"storage":"1Gi"}}}`)
	s.WaitBound(claim)
	s.says(line, fine, "rollback clean")
}

func TestARollbackIsNotCleanWhileOnlyTheAttachersJournalKnowsOfAnAttachment(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar(harness.FastRetry()...)
	pv, node := s.WaitBound(s.Claim("data", s.Class("fast"))), s.Node("n1", "")
	va, line := s.Attachment(pv, node), "status --rollback "+s.DriverName
	s.WaitAttached(va)
	// Its record is still open, but upstream would detach it by its finalizer.
	s.says(line, fine, "rollback clean")

	busy := s.Driver.Inject(testdriver.Fault{Method: testdriver.Unpublish, Err: status.Error(codes.Internal, "busy")})
	s.Erase("volumeattachments/" + va.Name)
	s.WaitHit(busy)
	s.says(line+" -n default", fine, "rollback NOT clean", "is gone: "+pv.Spec.CSI.VolumeHandle+" on "+node.Name)
	busy.Remove()
	s.says(line, fine, "rollback clean")
}
