package migrate_test

import (
	"testing"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/migrate"
)

func withCombined(args string) string {
	return `kind: Pod
metadata: {name: p, namespace: storage}
spec:
  containers:
  - {name: driver, image: example.com/driver}
  - name: all
    image: example.com/csi-sidecars:v0.1.0
    command: [csi-sidecars]
    args: [` + args + "]\n"
}

func TestCSISidecarsBecomesOneOutriggerWithItsEffectiveValues(t *testing.T) {
	for args, want := range map[string]string{
		"'--controllers=attacher,provisioner,resizer,snapshotter', --leader-election, --resizer-resize-timeout=30s, " +
			"--snapshotter-snapshot-name-prefix=s, --snapshotter-timeout=2m, --provisioner-extra-create-metadata, " +
			"--provisioner-strict-topology": "outrigger --controllers=attacher,provisioner,resizer,snapshotter --leader-election " +
			"--resize-timeout=30s --snapshot-name-prefix=s --snapshotter-timeout=2m --provisioner-extra-create-metadata --strict-topology",
		"--controllers, provisioner, --attacher-timeout=1m, --attacher-default-fstype=xfs, --resizer-extra-modify-metadata": "" +
			"outrigger-provisioner --controllers=provisioner --provisioner-timeout=1m --provisioner-default-fstype=xfs",
		"'--controllers=provisioner,snapshotter', --provisioner-node-deployment, --snapshotter-node-deployment": "" +
			"outrigger --controllers=provisioner,snapshotter --node-deployment",
	} {
		_, got, _ := fold(t, withCombined(args), "all")
		same(t, []string{want}, got)
	}
}

func TestCSISidecarsIsReplacedWholeAndEachOfItsRolesGetsItsRules(t *testing.T) {
	output, got, notes := fold(t, withCombined("'--controllers=provisioner,resizer'"))
	same(t, []string{"outrigger --controllers=provisioner,resizer"}, got)
	contains(t, notes, "its resizer is replaced too")
	contains(t, output, "resources: [volumeattributesclasses]")
}

func TestWhatOutriggerCannotDoForCSISidecarsIsRefusedByName(t *testing.T) {
	for args, want := range map[string]string{
		"'--controllers=provisioner,registrar'":                              `"registrar"`,
		"--controllers=provisioner, --provisioner-ranking=on":                "--provisioner-ranking",
		"'--controllers=provisioner,resizer', --provisioner-node-deployment": "would confine the resizer",
	} {
		_, err := migrate.Rewrite([]byte(withCombined(args)), options())
		if err == nil {
			t.Fatalf("%s: no error", args)
		}
		contains(t, err.Error(), want)
	}
}
