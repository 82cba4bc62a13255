package plugin_test

import (
	"strings"
	"testing"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestStatusSaysWhenARollbackIsClean(t *testing.T) {
	s := newScenario(t)
	s.StartSidecar(harness.FastRetry(harness.FastElection("--timeout=1s")...)...)
	trashed := s.trash("old")
	class := s.Class("fast")
	s.WaitAttached(s.Attachment(s.WaitBound(s.Claim("good", class)), s.Node("n1", "")))
	fault := s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, LoseReply: true})
	doubtful := s.Claim("doubtful", class)
	status := "status --rollback " + s.DriverName
	s.says(status, stuck,
		"provisioner held by", "attacher held by", "(Outrigger)",
		"claims 1 Bound, 1 Pending", "volumes 1 Bound, 1 Trashed", "attachments 1 Attached",
		"journal 1 open", "rollback NOT clean", "pvc-"+string(doubtful.UID)+" "+s.Namespace+"/doubtful",
		"pvc/doubtful in "+s.Namespace+" ProvisioningFailed", trashed.Name+" "+s.Namespace+"/old 1Gi")
	s.says(status+" -n default", fine, "claims none", "rollback NOT clean")

	if r := s.says("status "+s.DriverName, stuck, "journal 1 open"); strings.Contains(r.stdout, "rollback") {
		t.Errorf("nobody asked about a rollback:\n%s", r.stdout)
	}

	fault.Remove()
	s.says(status, fine, "claims 2 Bound", "journal 0 open", "rollback clean")
	got := decode[struct {
		Drivers []struct {
			Claims   map[string]int
			Trash    []struct{ Volume string }
			Rollback struct{ Clean bool }
		}
	}](s, s.says("status -A -o json "+s.DriverName, fine))
	if d := got.Drivers[0]; d.Claims["Bound"] != 2 || d.Trash[0].Volume != trashed.Name || !d.Rollback.Clean {
		t.Errorf("got %+v", got)
	}
	s.says("status absent.example.com", failed, "found no driver")
}
