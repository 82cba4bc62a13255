package faults_test

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc/codes"
	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func TestAMissingEssentialPermissionTurnsOffJustItsRolesAndPrintsTheRule(t *testing.T) {
	t.Parallel()
	for resource, c := range map[string]struct {
		flags []string
		off   string
		// seesClaims says that the provisioner may list the claims that wait for it.
		seesClaims bool
	}{
		"persistentvolumes":        {off: "provisioner attacher", seesClaims: true},
		"persistentvolumeclaims":   {off: "provisioner"},
		"storageclasses":           {off: "provisioner", seesClaims: true},
		"volumeattachments":        {off: "provisioner attacher", seesClaims: true},
		"volumeattachments/status": {off: "attacher"},
		"csinodes":                 {off: "attacher"},
		"leases":                   {flags: []string{"--leader-election"}, off: "provisioner attacher", seesClaims: true},
		"configmaps":               {flags: []string{"--journal=required"}, off: "provisioner", seesClaims: true},
	} {
		t.Run(resource, func(t *testing.T) {
			s := cluster.Scenario(t, publishing())
			claim, rule := s.Claim("data", s.Class("fast")), "resources: ["+resource+"]"
			sidecar := s.NewSidecar(harness.SidecarOptions{Args: c.flags, Account: s.Account(harness.OutriggerRBAC().Without(resource))}).Start()
			sidecar.WaitLog("apiGroups", rule, "verbs")
			status, body := sidecar.Get("/readyz")
			if allAreOff := c.off == "provisioner attacher"; (status != http.StatusOK) != allAreOff {
				t.Errorf("/readyz answers %d: %s", status, body)
			}
			for _, role := range []string{wellknown.RoleProvisioner, wellknown.RoleAttacher} {
				if strings.Contains(body, "the "+role+" is off") != strings.Contains(c.off, role) {
					t.Errorf("want only these to be off: %s. /readyz answers: %s", c.off, body)
				}
			}
			if c.off == wellknown.RoleAttacher {
				s.Attachment(s.WaitBound(claim), s.Node("n1", ""))
				s.WaitEvent(claim, wellknown.ReasonAttachFailed, "attacher is off", rule)
				expectCalls(s, testdriver.Publish, 0)
				return
			}
			if c.seesClaims {
				s.WaitEvent(claim, wellknown.ReasonProvisioningFailed, "provisioner is off", rule)
			}
			expectCalls(s, testdriver.Create, 0)
		})
	}
}

func TestUpstreamsRBACIsEnoughAndOneWarningNamesWhatToAdd(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	api := s.NewProxy()
	sidecar := s.NewSidecar(harness.SidecarOptions{Args: patientElection(quick()...), Account: s.Account(harness.UpstreamRBAC()), Proxy: api}).
		Start()
	// A failure has something to report, which must not be tried without the permission.
	failing := failCalls(s, testdriver.Publish, codes.Internal)
	claim := s.Claim("data", s.Class("fast"))
	va := s.Attachment(s.WaitBound(claim), s.Node("n1", ""))
	s.WaitEvent(claim, wellknown.ReasonAttachFailed, driverWords)
	failing.Remove()
	s.WaitAttached(va)
	deleteEverything(s)

	sidecar.WaitMetric("outrigger_journal_enabled", 1)
	warnings := sidecar.LogLines("WARNING")
	if len(warnings) != 1 {
		t.Errorf("want one warning, got %q", warnings)
	}
	sidecar.WaitLog("kept in a Lease", "resources: [configmaps]")
	sidecar.WaitLog("resources: [persistentvolumes/status]")
	for _, r := range api.Requests("", "") {
		if r.Status == http.StatusForbidden {
			t.Errorf("a request was forbidden: %s", r)
		}
	}
}

func TestALifecycleWorksWithoutAnyOptionalPermission(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	rights := harness.RBAC{Cluster: []rbacv1.PolicyRule{
		harness.Rule("", "persistentvolumes", "get list watch create patch delete"),
		harness.Rule("", "persistentvolumeclaims", "get list watch"),
		harness.Rule("storage.k8s.io", "storageclasses", "list watch"),
		harness.Rule("storage.k8s.io", "csinodes", "get list watch"),
		harness.Rule("storage.k8s.io", "volumeattachments", "get list watch patch"),
		harness.Rule("storage.k8s.io", "volumeattachments/status", "patch"),
	}}
	sidecar := s.NewSidecar(harness.SidecarOptions{Account: s.Account(rights)}).Start()
	s.Lifecycle(s.Class("fast"), s.Node("n1", ""))
	s.ExpectClean()
	for _, resource := range []string{"events", "nodes", "persistentvolumeclaims", "persistentvolumes/status", "configmaps"} {
		sidecar.WaitLog("resources: [" + resource + "]")
	}
	sidecar.WaitLog("NO JOURNAL", "no journal for the attacher")
	sidecar.WaitMetric("outrigger_journal_enabled", 0)
	sidecar.WaitMetric(attacherJournalUsable, 0)
	if errors := sidecar.ErrorLines(); len(errors) > 0 {
		t.Errorf("errors were logged:\n%s", strings.Join(errors, ""))
	}
}

func TestTheJournalsNeedAccessToTheirOwnConfigMapsOnly(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	rights := harness.OutriggerRBAC().Without("configmaps")
	named := harness.Rule("", "configmaps", "get update")
	named.ResourceNames = []string{journalOf(s).Name, attacherJournalOf(s).Name}
	rights.Namespace = append(rights.Namespace, harness.Rule("", "configmaps", "create"), named)
	sidecar := s.NewSidecar(harness.SidecarOptions{Args: quick(), Account: s.Account(rights)}).Start()
	sidecar.WaitMetric("outrigger_journal_enabled", 1)
	sidecar.WaitMetric(attacherJournalUsable, 1)
	if warnings := sidecar.LogLines("WARNING"); len(warnings) > 0 {
		t.Errorf("want no warning, got %q", warnings)
	}
	claim := s.NewClaim("data", s.Class("fast"))
	crashInDoubt(s, sidecar, claim)
	remove(s, claim)
	sidecar.Start()
	expectSettled(s)
}

func TestRulesForTheProvisionersJournalAloneAreEnoughToRequireIt(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	rights := harness.OutriggerRBAC().Without("configmaps")
	named := harness.Rule("", "configmaps", "get update")
	named.ResourceNames = []string{journalOf(s).Name}
	rights.Namespace = append(rights.Namespace, harness.Rule("", "configmaps", "create"), named)
	sidecar := s.NewSidecar(harness.SidecarOptions{Args: []string{"--journal=required"}, Account: s.Account(rights)}).Start()
	s.Lifecycle(s.Class("fast"), s.Node("n1", ""))
	sidecar.WaitLog("WARNING", "kept in a Lease", attacherJournalOf(s).Name)
	sidecar.WaitMetric(attacherJournalUsable, 1)
	sidecar.WaitMetric("outrigger_journal_enabled", 1)
	if errors := sidecar.ErrorLines(); len(errors) > 0 {
		t.Errorf("errors were logged:\n%s", strings.Join(errors, ""))
	}
}

func TestTheStartGetsThroughAnAPIServerThatFailsSomeRequests(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	api := s.NewProxy()
	var reviews atomic.Int32
	everyTenth := func(proxy.Request) bool { return reviews.Add(1)%10 == 0 }
	api.Inject(proxy.Fault{Resource: "selfsubjectaccessreviews", Match: everyTenth, Status: http.StatusInternalServerError})
	s.NewSidecar(harness.SidecarOptions{Proxy: api}).Start()
	s.WaitBound(s.Claim("data", s.Class("fast")))
}
