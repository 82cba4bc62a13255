package policy_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/migrate"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/policy"
)

func workload(kind, container string) string {
	const text = "kind: %s\nmetadata: {name: csi}\nspec: {template: {spec: {serviceAccountName: csi, containers: [{name: a, %s}]}}}\n"
	return fmt.Sprintf(text, kind, container)
}

func TestWhatAPolicyCannotDoIsRefusedWithItsCause(t *testing.T) {
	controller := workload("Deployment", "image: csi-provisioner")
	for want, tc := range map[string]struct{ input, image, driver string }{
		"pass --driver":              {controller, "r/outrigger:v1", ""},
		"with no digest":             {controller, "r/outrigger@sha256:abc", "x.io"},
		"REGISTRY/outrigger:TAG":     {controller, "r/sidecar:v1", "x.io"},
		"never changes a DaemonSet":  {workload("DaemonSet", "image: csi-provisioner"), "outrigger", "x.io"},
		"no controller pod":          {workload("Deployment", "image: livenessprobe"), "outrigger", "x.io"},
		"stands in for csi-sidecars": {workload("Deployment", "image: csi-sidecars, args: [--controllers=attacher]"), "outrigger", "x.io"},
		"start the sidecar directly": {workload("Deployment", "image: csi-provisioner, command: [sh]"), "outrigger", "x.io"},
		"refuse the argument":        {workload("Deployment", "image: csi-provisioner, args: [stray]"), "outrigger", "x.io"},
	} {
		_, err := policy.Print([]byte(tc.input), migrate.Options{Image: tc.image, Driver: tc.driver, Namespace: "storage"})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

// Helm deletes the migration's roles in the very upgrade that the policy is for.
func TestThePolicyIsTheSameAfterAMigrationAndSharesNoRoleWithIt(t *testing.T) {
	opts := migrate.Options{Image: "r/outrigger:v1", Driver: "x.io", Namespace: "storage"}
	input := []byte(workload("Deployment", "image: csi-provisioner"))
	migrated, err := migrate.Rewrite(input, opts)
	if err != nil {
		t.Fatal(err)
	}
	before, beforeErr := policy.Print(input, opts)
	after, afterErr := policy.Print(migrated.Output, opts)
	if beforeErr != nil || afterErr != nil || string(before.Output) != string(after.Output) {
		t.Fatalf("got %v and %v, with\n%s\nand\n%s", beforeErr, afterErr, before.Output, after.Output)
	}
	for _, name := range []string{"name: outrigger-csi\n", "name: outrigger-storage-csi\n"} {
		if !strings.Contains(string(migrated.Output), name) || strings.Contains(string(after.Output), name) {
			t.Errorf("only the migration should have %q", name)
		}
	}
}
