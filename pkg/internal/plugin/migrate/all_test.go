package migrate_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/migrate"
)

const fiveSidecars = `kind: Pod
metadata: {name: p, namespace: storage}
spec:
  containers:
  - name: driver
    image: example.com/driver
    livenessProbe: {httpGet: {path: /healthz, port: 9909}}
  - name: prov
    image: registry.k8s.io/sig-storage/csi-provisioner:v6.3.0
    args: [--leader-election, --timeout=1m, --extra-create-metadata, '--http-endpoint=:1']
  - name: att
    image: registry.k8s.io/sig-storage/csi-attacher:v4.12.0
    args: [--leader-election, --timeout=1m]
  - name: grow
    image: registry.k8s.io/sig-storage/csi-resizer:v2.2.0
    args: [--leader-election, --workers=7, --resync-period=1h, '--http-endpoint=:2']
  - name: snap
    image: registry.k8s.io/sig-storage/csi-snapshotter:v8.6.0
    args: [--leader-election, --timeout=5m]
  - name: live
    image: registry.k8s.io/sig-storage/livenessprobe:v2.19.0
    args: [--health-port=9909, --probe-timeout=5s]
`

// fold returns the result, each container but the first as its name and arguments, and the notes.
func fold(t *testing.T, input string, controllers ...string) (output string, containers []string, notes string) {
	t.Helper()
	opts := options()
	opts.Controllers = controllers
	output, notes = rewrite(t, input, opts)
	var p corev1.Pod
	if err := yaml.UnmarshalStrict([]byte(strings.Split(output, "\n---\n")[0]), &p); err != nil {
		t.Fatal(err)
	}
	for _, c := range p.Spec.Containers[1:] {
		containers = append(containers, c.Name+" "+strings.Join(c.Args, " "))
	}
	return output, containers, notes
}

const newRoles = "--resizer-worker-threads=7 --resizer-resync=1h --snapshotter-timeout=5m " +
	"--feature-gates=CSIVolumeGroupSnapshot=false --health-port=9909 --probe-timeout=5s"

func TestAllFoldsFiveContainersIntoOneWithTheirEffectiveValues(t *testing.T) {
	output, got, _ := fold(t, fiveSidecars, "all")
	same(t, []string{"outrigger --controllers=provisioner,attacher,resizer,snapshotter --leader-election --provisioner-timeout=1m " +
		"--provisioner-extra-create-metadata --http-endpoint=:1 --attacher-timeout=1m " + newRoles}, got)
	contains(t, output, "livenessProbe: {httpGet: {path: /healthz, port: 9909}}")
	contains(t, output, "resources: [volumeattachments]")
}

func TestWithoutTheFlagTheOtherSidecarsStayAndANoteNamesThem(t *testing.T) {
	_, got, notes := fold(t, fiveSidecars)
	same(t, 4, len(got))
	same(t, "outrigger --controllers=provisioner,attacher --leader-election --timeout=1m --extra-create-metadata --http-endpoint=:1", got[0])
	contains(t, notes, "--controllers=all would also fold grow and snap and live")
}

func TestTheOtherSidecarsJoinAnEarlierMigrationWithoutTakingItsValues(t *testing.T) {
	earlier, _, _ := fold(t, fiveSidecars)
	_, got, _ := fold(t, earlier, "all")
	same(t, []string{"outrigger --controllers=provisioner,attacher,resizer,snapshotter --leader-election --http-endpoint=:1 " +
		"--provisioner-timeout=1m --attacher-timeout=1m --provisioner-extra-create-metadata " + newRoles}, got)
}

func TestAListFoldsOnlyThoseSidecars(t *testing.T) {
	_, got, _ := fold(t, fiveSidecars, "resizer")
	same(t, 5, len(got))
	same(t, "outrigger-resizer --controllers=resizer --leader-election --worker-threads=7 --resync=1h --http-endpoint=:2", got[2])

	_, err := migrate.Rewrite([]byte(fiveSidecars), migrate.Options{Controllers: []string{"sizer"}})
	contains(t, err.Error(), "resizer, snapshotter, healthmonitor, livenessprobe")
}

func TestALivenessProbeAloneKeepsItsAddressAndGetsNoPermission(t *testing.T) {
	for args, want := range map[string]string{"[]": "--health-port=9808",
		"['--http-endpoint=localhost:7']": "--liveness-endpoint=localhost:7"} {
		input := "kind: Pod\nspec:\n  containers:\n  - {name: driver, image: d}\n  - name: live\n    image: x/livenessprobe:v2\n    args: " +
			args + "\n"
		output, got, _ := fold(t, input, "all")
		same(t, []string{"outrigger-livenessprobe --controllers=none " + want}, got)
		same(t, false, strings.Contains(output, "Role"))
	}
}

func TestAContainerThatDependsOnAFoldedOnesLeaseOrPortIsNoticed(t *testing.T) {
	_, got, notes := fold(t, fiveSidecars+"  - {name: modifier, image: example.com/volume-modifier-for-k8s:v1}\n", "all")
	contains(t, got[1], "grow ")
	contains(t, notes, "kept csi-resizer, because container modifier")

	_, _, notes = fold(t, fiveSidecars+"  - {name: proxy, image: proxy, args: ['--upstream=http://127.0.0.1:2/']}\n", "all")
	contains(t, notes, "container proxy names port 2, which is gone")
}
