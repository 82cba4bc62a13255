package migrate_test

import (
	"strings"
	"testing"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/migrate"
)

const monitor = "name: health, image: 'registry.k8s.io/sig-storage/csi-external-health-monitor-controller:v0.18.0', "

func TestAllFoldsTheHealthMonitorWithItsOwnValues(t *testing.T) {
	input := pod("name: driver, image: d", provisioner+"args: [--leader-election, --worker-threads=100]",
		monitor+"command: [/csi-external-health-monitor-controller], "+
			"args: [-leader-election, -monitor-interval, 60s, --timeout=3m, --resync=1h, --enable-node-watcher=false]")
	output, got, _ := fold(t, input, "all")
	same(t, []string{"outrigger --controllers=provisioner,healthmonitor --leader-election --provisioner-worker-threads=100 " +
		"--monitor-interval=60s --healthmonitor-timeout=3m --healthmonitor-resync=1h --enable-node-watcher=false"}, got)
	contains(t, rulesOf(t, output), " persistentvolumeclaims/status patch\n")

	_, got, notes := fold(t, input)
	same(t, 2, len(got))
	contains(t, notes, "--controllers=all would also fold health")
}

func TestAMonitorThatWatchesNodesStaysAndSoDoesTheAgent(t *testing.T) {
	for _, container := range []string{
		monitor + "args: [--enable-node-watcher]",
		monitor + "args: [-enable-node-watcher=true, --a-vendors-flag]",
		monitor + "args: ['--enable-node-watcher=$(WATCH)']",
		"name: health, image: 'csi-external-health-monitor-agent:v0.2.0', args: [--csi-address=/s]",
		"name: health, image: 'example.com/health-monitor-controller:v1'",
	} {
		output, _, notes := fold(t, pod("name: driver, image: d", provisioner, container), "all")
		contains(t, output, container)
		lacks(t, notes, "would also fold")
		same(t, strings.HasPrefix(container, monitor), strings.Contains(notes, "kept health, because"))

		nodePlugin := daemonSet(container, probe)
		output, _ = rewrite(t, nodePlugin, withAll(nil))
		same(t, nodePlugin, output)
	}
}

func TestTheAuditGetsTheHealthMonitorsRulesAndFlags(t *testing.T) {
	opts := options()
	opts.Args = []string{"--audit-interval=1h", "--list-volumes-interval=1m"}
	output, _ := rewrite(t, pod(provisioner), opts)
	contains(t, output, "--list-volumes-interval=1m")
	contains(t, rulesOf(t, output), " persistentvolumeclaims/status patch\n")

	opts.Args = opts.Args[1:]
	_, err := migrate.Rewrite([]byte(pod(provisioner)), opts)
	contains(t, err.Error(), "no Outrigger here runs the healthmonitor")
}

func TestTheAuditLeavesHealthToAMonitorThatStays(t *testing.T) {
	const off = "--check-health=false"
	kept, audit := monitor+"args: [--enable-node-watcher]", options()
	audit.Args = []string{"--audit-interval=1h"}
	output, notes := rewrite(t, pod(provisioner, kept), audit)
	contains(t, output, off)
	contains(t, notes, off)

	earlier := "name: outrigger, image: '" + options().Image + "', args: [--audit-interval=1h]"
	upgraded, _ := rewrite(t, pod(earlier, kept), options())
	contains(t, upgraded, off)

	folded, _ := rewrite(t, strings.Replace(output, "--enable-node-watcher", "--enable-node-watcher=false", 1), withAll(nil))
	contains(t, folded, "--controllers=provisioner,healthmonitor")
	lacks(t, folded, off)

	output, _ = rewrite(t, pod(provisioner, kept), options())
	lacks(t, output, off)
	output, _ = rewrite(t, pod(provisioner), audit)
	lacks(t, output, off)
	audit.Args = append(audit.Args, "--check-health=true")
	output, _ = rewrite(t, pod(provisioner, kept), audit)
	lacks(t, output, off)
}
