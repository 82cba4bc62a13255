package migrate_test

import (
	"strings"
	"testing"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/migrate"
)

func labeled(pod string) string {
	return strings.Replace(pod, "{name: p}", "{name: p, labels: {app: p}}", 1)
}

func monitored() migrate.Options { return withAll(func(o *migrate.Options) { o.Monitoring = true }) }

func TestMonitoringScrapesThePortThatOutriggerHasOrAFreeOne(t *testing.T) {
	for name, tc := range map[string]struct {
		input string
		want  []string
	}{
		"none": {pod(provisioner), []string{"--http-endpoint=:9811", "containerPort: 9811", "- port: outrigger-9811\n"}},
		"the first is taken": {pod(provisioner, "image: d, args: ['--listen=:9811']"),
			[]string{"--http-endpoint=:9812", "- port: outrigger-9812\n"}},
		"two Outriggers": {pod(provisioner, attacher+"args: [--leader-election]"),
			[]string{"- port: outrigger-9811\n", "- port: outrigger-9812\n"}},
		"its own": {pod(provisioner + "args: ['--http-endpoint=:80', --metrics-path=/m], ports: [{name: web, containerPort: 80}]"),
			[]string{"- port: web\n      path: /m\n"}},
		"its own without a name": {pod(provisioner + "args: ['--metrics-address=:80'], ports: [{containerPort: 80}]"),
			[]string{"replacement: ${1}:80\n"}},
	} {
		t.Run(name, func(t *testing.T) {
			got, _ := rewrite(t, labeled(tc.input), monitored())
			for _, want := range append(tc.want, "replacement: given/outrigger-p\n", `{job="given/outrigger-p"}`) {
				contains(t, got, want)
			}
		})
	}
}

func TestMonitoringClaimsNoPortOfTheHost(t *testing.T) {
	got, _ := rewrite(t, labeled(pod(provisioner))+"  hostNetwork: true\n", monitored())
	lacks(t, got, "containerPort")
	contains(t, got, "--http-endpoint=:2")
	contains(t, got, "targetLabel: __address__")
}

func TestMonitoringCanComeLaterAndHasOnlyTheAlertsOfItsRoles(t *testing.T) {
	earlier, _ := rewrite(t, labeled(pod(provisioner)), withAll(nil))
	opts := monitored()
	opts.MonitoringLabels = map[string]string{"release": "prometheus"}
	got, _ := rewrite(t, earlier, opts)
	same(t, 2, strings.Count(got, "release: prometheus"))
	contains(t, got, "outrigger_journal_enabled")
	for _, metric := range []string{"outrigger_audit_", "leader_election_", "outrigger_unmount_"} {
		lacks(t, got, metric)
	}
}

func TestMonitoringThatCouldNotWorkIsRefused(t *testing.T) {
	for input, want := range map[string]string{
		pod(provisioner): "give them a label",
		labeled(pod(provisioner + "args: ['--http-endpoint=localhost:80']")): "--arg=--http-endpoint=:PORT",
	} {
		if _, err := migrate.Rewrite([]byte(input), monitored()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestAFunctionTakesTheSameOptions(t *testing.T) {
	got, _ := rewrite(t, "kind: ResourceList\nfunctionConfig:\n  data: {arg: --timeout=1m -v=3, monitoring: 'true', monitoring-labels: a=b, "+
		"node-plugins: 'true', controllers: all}\nitems:\n"+
		"- {kind: Pod, metadata: {labels: {app: p}}, spec: {containers: [{"+provisioner+"}]}}\n"+
		"- {kind: DaemonSet, spec: {template: {spec: {containers: [{"+probe+"}]}}}}\n", options())
	for _, want := range []string{`"--timeout=1m","--v=3"`, "kind: PodMonitor", "a: b", "--controllers=none"} {
		contains(t, got, want)
	}
}
