package plugin_test

import (
	"testing"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestThePluginReadsAJournalThatIsKeptInALease(t *testing.T) {
	s := newScenario(t)
	args := harness.FastRetry(harness.FastElection("--timeout=1s")...)
	sidecar := s.NewSidecar(harness.SidecarOptions{Args: args, Account: s.Account(harness.UpstreamRBAC())}).Start()
	s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, LoseReply: true})
	claim := s.Claim("doubtful", s.Class("fast"))
	journal := &coordinationv1.Lease{ObjectMeta: s.Meta(wellknown.JournalLeaseName(wellknown.JournalName(s.DriverName, ""), s.DriverName, ""))}
	status, volume := "status --rollback "+s.DriverName, "pvc-"+string(claim.UID)
	s.says(status, stuck, "provisioner held by", "journal 1 open", "rollback NOT clean", volume)
	s.says("explain pvc/doubtful", stuck, journal.Name, "record "+volume)

	sidecar.Terminate()
	s.Update(journal, func() { journal.Annotations[wellknown.AnnJournalRecords] = "not base64" })
	s.says(status, stuck, "JournalUnreadable Lease "+s.Namespace+"/"+journal.Name, "Unreadable journals")
}
