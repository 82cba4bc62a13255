package plugin_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
)

// expectFindings wants exactly those codes, in any order.
func (s scenario) expectFindings(want ...string) {
	s.T.Helper()
	type checkUp struct {
		Drivers []struct{ Findings []struct{ Code string } }
	}
	var codes []string
	for _, finding := range decode[checkUp](s, s.run("doctor", s.DriverName, "-o", "json")).Drivers[0].Findings {
		codes = append(codes, finding.Code)
	}
	slices.Sort(codes)
	if slices.Sort(want); !slices.Equal(slices.Compact(codes), want) {
		s.T.Errorf("the findings are %q, want %q:\n%s", codes, want, s.run("doctor", s.DriverName).stdout)
	}
}

func TestDoctorFollowsAMigrationThatGoesWrongAndIsMended(t *testing.T) {
	s := newScenario(t)
	s.Class("careful", func(c *storagev1.StorageClass) { c.Annotations = map[string]string{wellknown.ClassDeleteAfter: "72h"} })
	text := fmt.Sprintf(driverPod, s.Account(harness.UpstreamRBAC()), "1m")
	text = strings.Replace(text, `driver:1"`, `driver:1", args: [`+s.DriverName+"]", 1)
	old := s.write("controller.yaml", text)
	s.Kubectl("create", "-f", old)
	s.expectFindings("ClassKeyIgnored")

	wide := s.run("migrate", "-f", old)
	s.Must(wide.check(fine, "WARNING:", "EVERY ConfigMap", "--driver"))
	s.Must(s.run("migrate", "-f", old, "--output=patch").check(failed, "pass --driver"))
	s.Kubectl("apply", "-f", s.write("wide.yaml", wide.stdout))
	s.expectFindings("BothSidecars", "ClassKeyIgnored", "WideGrant")
	api, throughProxy := s.proxied()
	s.says("doctor "+s.DriverName+" "+throughProxy, stuck, "upstream's, in container csi-provisioner", "deletes such a volume at once")
	if writes := slices.DeleteFunc(api.Requests("", ""), func(r proxy.Request) bool { return !r.IsWrite() }); len(writes) > 0 {
		t.Errorf("doctor wrote: %v", writes)
	}

	narrow := s.write("narrow.yaml", s.Output(s.command("migrate", "--driver", s.DriverName, "-f", old)))
	s.followDoctor("WideGrant", "again with --driver "+s.DriverName, func(string) { s.Kubectl("apply", "-f", narrow) })
	s.followDoctor("ClassKeyIgnored", "until Outrigger is the only provisioner", func(string) { s.Kubectl("replace", "-f", narrow) })
	s.says("doctor "+s.DriverName, fine, "outrigger Outrigger provisioner,attacher", "csi-resizer upstream resizer", "Nothing is wrong")
	s.Kubectl("delete", "role", "outrigger-controller.v1")
	s.says("doctor "+s.DriverName, stuck, "lacks create on configmaps", "kept in a Lease", "kubectl outrigger rbac --driver "+s.DriverName)
	s.says("doctor no.such.driver", failed, "found no driver")
}

func TestAnotherProcessThatProvisionsOrDeletesIsNamedOnce(t *testing.T) {
	t.Parallel()
	for deed, operation := range map[string]string{"provisioned": "create", "deleted": "delete"} {
		t.Run(deed, func(t *testing.T) {
			s := newScenario(t)
			// After its first call of this kind it makes no other, and so leaves that work to the rival.
			leader := s.StartSidecar(harness.FastElection("--max-calls-per-second=" + operation + "=0.001")...)
			class, node := s.Class("fast"), s.Node("n1", "")
			s.Lifecycle(class, node)
			leader.WaitMetric("outrigger_rival_volumes_total", 0)
			first, second := s.Claim("first", class), s.Claim("second", class)
			if operation == "delete" {
				s.WaitBound(first)
				s.WaitBound(second)
				s.Delete(first, second)
			}
			rival := s.StartSidecar("--controllers=provisioner", "--journal=off")
			leader.WaitMetric("outrigger_rival_volumes_total", 2)
			s.says("status "+s.DriverName, stuck, "controller Rival", "another process "+deed)
			s.says("doctor "+s.DriverName, stuck, "another process "+deed)
			if lines := leader.LogLines("another process"); len(lines) != 1 {
				t.Errorf("the leader logged %q", lines)
			}
			s.followDoctor("Rival", "Stop the other sidecar", func(string) {
				rival.Terminate()
				// The API server does this after an hour.
				s.Kubectl("delete", "events", "--all-namespaces",
					"--field-selector=reason="+wellknown.ReasonRivalDetected+",source="+s.DriverName+"_outrigger")
			})
			s.WaitVolumes(map[string]int{"create": 2, "delete": 0}[operation])
		})
	}
}

func TestBothProgramsLogInThroughOIDC(t *testing.T) {
	s := newScenario(t)
	// A service account's token is an ID token, and one that has not expired needs no visit to its issuer.
	account := s.Account(harness.OutriggerRBAC())
	sidecar := s.NewSidecar(harness.SidecarOptions{})
	config, err := clientcmd.LoadFromFile(sidecar.Kubeconfig)
	s.Must(err)
	for _, user := range config.AuthInfos {
		user.Token, user.AuthProvider = "", &clientcmdapi.AuthProviderConfig{Name: "oidc", Config: map[string]string{
			"idp-issuer-url": s.Cluster.Config.Host, "client-id": "kubectl", "id-token": s.Token(account),
		}}
	}
	s.Must(clientcmd.WriteToFile(*config, sidecar.Kubeconfig))
	sidecar.Start()
	s.WaitBound(s.Claim("data", s.Class("fast")))
	s.says("explain pvc/data --kubeconfig="+sidecar.Kubeconfig, fine, "Bound")
}
