package doctor_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/doctor"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func TestAControllerIsNotTakenForItsNeighboursDriver(t *testing.T) {
	nodePlugin := func(in *doctor.Installation) {
		spec := corev1.PodSpec{Containers: []corev1.Container{
			{Image: "y-driver"}, {Image: "registrar", Args: []string{"--kubelet-registration-path=/plugins/y.io/csi.sock"}},
		}}
		in.AddWorkload("DaemonSet", metav1.ObjectMeta{Namespace: "a", Name: "node"}, nil, corev1.PodTemplateSpec{Spec: spec}, 1)
	}
	sharedAccount := func(in *doctor.Installation) {
		journal := rule("", "configmaps", "update")
		journal.ResourceNames = []string{wellknown.JournalName("x.io", "")}
		in.ClusterRoles[0].Rules = append(in.ClusterRoles[0].Rules, journal)
	}
	for name, edits := range map[string][]edit{
		"a Lease in its namespace":                {lease("a", "p", 0)},
		"the same, and its own node plugin":       {lease("a", "p", 0), nodePlugin},
		"an account that has the other's journal": {sharedAccount, nodePlugin},
	} {
		both := []edit{class("y.io", nil, nil), pod("a", "p", "outrigger", "x-driver x.io"), pod("a", "q", "csi-provisioner", "y-driver")}
		report, err := doctor.Check(installation(append(both, edits...)), "x.io")
		if err != nil {
			t.Fatal(err)
		}
		if got := report.Drivers[0]; len(got.Sidecars) != 1 || len(got.Findings) > 0 {
			t.Errorf("%s: got %v and %v", name, got.Sidecars, got.Findings)
		}
	}
}

func rule(group, resources, verbs string) rbacv1.PolicyRule {
	return rbacv1.PolicyRule{APIGroups: []string{group}, Resources: strings.Fields(resources), Verbs: strings.Fields(verbs)}
}
