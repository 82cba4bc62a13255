package doctor_test

import (
	"slices"
	"strings"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/doctor"
)

func TestARoleIsCalledOffWhenTheSidecarWouldSaySo(t *testing.T) {
	const core = "persistentvolumes persistentvolumes/status persistentvolumeclaims nodes events namespaces"
	const storage, status = "storage.k8s.io", "volumeattachments/status"
	const attacherIsOff, provisionerIsOff = "the attacher is off", "the provisioner is off"
	type rules = []rbacv1.PolicyRule
	base := rules{rule("", core, "*"), rule(storage, "storageclasses csinodes", "*"), rule("coordination.k8s.io", "*", "*")}
	attachments, journals := rule(storage, "volumeattachments", "*"), rule("", "configmaps", "*")
	for name, tc := range map[string]struct {
		flags    string
		rules    rules
		noAttach bool
		want     string
	}{
		"patch":                    {rules: rules{attachments, rule(storage, status, "patch")}},
		"update in its place":      {rules: rules{rule(storage, "volumeattachments", "get list watch update"), rule(storage, status, "update")}},
		"neither":                  {rules: rules{attachments, rule(storage, status, "get")}, want: attacherIsOff},
		"an attacher with no work": {rules: rules{journals}, noAttach: true},
		"the same, asked for":      {flags: "--controllers=attacher", rules: rules{journals}, noAttach: true, want: attacherIsOff},
		"a required journal":       {flags: "--journal=required", rules: rules{rule(storage, "*", "*")}, want: provisionerIsOff},
		"the same, granted":        {flags: "--journal=required", rules: rules{rule(storage, "*", "*"), journals}},
	} {
		in := installation([]edit{pod("a", "p", "outrigger "+tc.flags)})
		in.ClusterRoles[0].Rules, in.CSIDrivers[0].Spec.AttachRequired = slices.Concat(base, tc.rules), new(!tc.noAttach)
		report, err := doctor.Check(in, "x.io")
		if err != nil {
			t.Fatal(err)
		}
		var got string
		for _, finding := range report.Drivers[0].Findings {
			for _, off := range []string{attacherIsOff, provisionerIsOff} {
				if strings.Contains(finding.Why, off) {
					got += off
				}
			}
		}
		if got != tc.want {
			t.Errorf("%s: got %+v, want %q", name, report.Drivers[0].Findings, tc.want)
		}
	}
}
