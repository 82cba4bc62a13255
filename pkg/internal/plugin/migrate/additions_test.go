package migrate_test

import (
	"slices"
	"strings"
	"testing"

	rbacv1 "k8s.io/api/rbac/v1"
	"sigs.k8s.io/yaml"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/migrate"
)

const probe = "name: live, image: livenessprobe, "

func daemonSet(containers ...string) string {
	return "kind: DaemonSet\nmetadata: {name: node}\nspec:\n template:\n  spec:\n   containers:\n   - {" +
		strings.Join(containers, "}\n   - {") + "}\n"
}

func withAll(edit func(*migrate.Options)) migrate.Options {
	opts := options()
	opts.Controllers, opts.Driver = []string{"all"}, "a.io"
	if edit != nil {
		edit(&opts)
	}
	return opts
}

func lacks(t *testing.T, text, unwanted string) {
	t.Helper()
	if strings.Contains(text, unwanted) {
		t.Errorf("%q in:\n%s", unwanted, text)
	}
}

func TestANodePluginStaysAsItIs(t *testing.T) {
	for name, node := range map[string]string{
		"a DaemonSet":            daemonSet("name: fuse, image: d", probe),
		"a pod with a registrar": pod("image: registrar, args: [--kubelet-registration-path=/s]", probe),
	} {
		t.Run(name, func(t *testing.T) {
			opts := withAll(func(o *migrate.Options) { o.Args = []string{"-v=3"} })
			got, notes := rewrite(t, node+"---\n"+pod(provisioner), opts)
			contains(t, got, node)
			contains(t, notes, "--node-plugins")

			got, _ = rewrite(t, node, withAll(nil))
			same(t, node, got)

			_, notes = rewrite(t, node, options())
			lacks(t, notes, "would also fold")
		})
	}
}

func TestANodePluginChangesForAControllerRoleOrOnRequestAndANoteSaysSo(t *testing.T) {
	got, notes := rewrite(t, daemonSet(provisioner+"args: [--node-deployment]", probe), withAll(nil))
	contains(t, got, "--controllers=provisioner")
	contains(t, notes, "restarts on every node")

	got, notes = rewrite(t, daemonSet(probe), withAll(func(o *migrate.Options) { o.NodePlugins = true }))
	contains(t, got, "--controllers=none")
	contains(t, notes, "restarts on every node")
}

// rulesOf has a line for each rule that a result adds, as "namespace resource names verbs".
func rulesOf(t *testing.T, output string) string {
	t.Helper()
	var lines []string
	for doc := range strings.SplitSeq(output, "---\n") {
		var role rbacv1.Role
		if err := yaml.Unmarshal([]byte(doc), &role); err != nil {
			t.Fatal(err)
		}
		for _, r := range role.Rules {
			if strings.HasPrefix(role.Name, "outrigger-") {
				lines = append(lines, strings.Join(slices.Concat([]string{role.Namespace}, r.Resources, r.ResourceNames, r.Verbs), " "))
			}
		}
	}
	return "\n" + strings.Join(lines, "\n") + "\n"
}

func TestOutriggersOwnFlagsPassThroughWithTheirPermissions(t *testing.T) {
	got, notes := rewrite(t, pod(provisioner+"args: [--audit-interval, 1h, --adaptive-concurrency, --journal=required]",
		attacher+"args: [--journal=auto]"), withAll(nil))
	contains(t, got, "--audit-interval=1h, --adaptive-concurrency, --journal=required]")
	contains(t, notes, "dropped --journal=auto")
	contains(t, rulesOf(t, got), "configmaps outrigger.audit.a.io get update\n")

	got, _ = rewrite(t, pod(provisioner+"args: [--provisioner-timeout=2m, --timeout=1m]", attacher), withAll(nil))
	contains(t, got, "--provisioner-timeout=2m]")
}

func TestAnAddedFlagGoesToEachOutriggerThatItIsFor(t *testing.T) {
	opts := withAll(func(o *migrate.Options) {
		o.Args = []string{"--audit-interval=1h", "--timeout=3m", "--attacher-worker-threads=5", "adaptive-concurrency"}
	})
	got, _ := rewrite(t, pod(provisioner+"args: [--timeout=1m]")+"---\n"+pod(attacher+"args: [-v=1]"), opts)
	contains(t, got, "[--controllers=provisioner, --timeout=3m, --audit-interval=1h, --adaptive-concurrency]")
	contains(t, got, "[--controllers=attacher, --v=1, --timeout=3m, --attacher-worker-threads=5, --adaptive-concurrency]")

	opts.Args = []string{"--timeout=3m"}
	got, _ = rewrite(t, pod(provisioner+"args: [--timeout=1m]", attacher), opts)
	contains(t, got, "--timeout=3m")
	lacks(t, got, "=1m")
}

func TestAFlagCanBeAddedAfterTheMigration(t *testing.T) {
	earlier, _ := rewrite(t, pod(provisioner+"args: [--timeout=1m]"), withAll(nil))
	got, _ := rewrite(t, earlier, withAll(func(o *migrate.Options) { o.Image, o.Args = "other", []string{"--audit-interval=1h"} }))
	contains(t, got, options().Image)
	contains(t, got, "[--controllers=provisioner, --timeout=1m, --audit-interval=1h]")
	contains(t, rulesOf(t, got), "outrigger.audit.a.io")
}

func TestAFlagWithWhichOutriggerWouldNotStartIsRefused(t *testing.T) {
	for arg, want := range map[string]string{
		"--audit-intervall=1h":   "is not a flag of Outrigger",
		"--audit-interval":       "lacks a value",
		"--audit-interval=daily": "daily",
		"--journal=maybe":        "auto, required or off",
		"--resizer-timeout=1m":   "no Outrigger here runs the resizer",
		"--controllers=resizer":  "migrate's own --controllers",
	} {
		_, err := migrate.Rewrite([]byte(pod(provisioner)), withAll(func(o *migrate.Options) { o.Args = []string{arg} }))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want an error with %q", arg, err, want)
		}
	}
	if _, err := migrate.Rewrite([]byte(pod(provisioner+"args: [--audit-interval=daily]")), options()); err == nil {
		t.Error("a sidecar's own bad value passed")
	}
}

const updatesStatusOnly = `---
kind: ClusterRole
metadata: {name: old}
rules:
- {apiGroups: ["", storage.k8s.io], resources: ["*"], verbs: ["*"]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots, volumesnapshotcontents, volumesnapshotclasses], verbs: ["*"]}
- {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update]}
---
kind: ClusterRoleBinding
roleRef: {kind: ClusterRole, name: old}
subjects: [{kind: ServiceAccount, name: default, namespace: given}]
`

func TestExactlyWhatTheRolesLackIsAdded(t *testing.T) {
	const status = "\n volumesnapshotcontents/status patch\n"
	got, _ := rewrite(t, pod(provisioner, "name: snap, image: 'csi-snapshotter:v6.2.2'")+updatesStatusOnly, withAll(nil))
	same(t, status, rulesOf(t, got))

	printed, err := migrate.Permissions("default", nil, withAll(nil))
	if err != nil {
		t.Fatal(err)
	}
	contains(t, rulesOf(t, string(printed)), status)
	lacks(t, string(printed), "secrets")

	printed, err = migrate.Permissions("default", []byte(updatesStatusOnly), withAll(nil))
	if err != nil {
		t.Fatal(err)
	}
	contains(t, rulesOf(t, string(printed)), status)
	contains(t, rulesOf(t, string(printed)), "\ngiven leases list watch\n")
	lacks(t, string(printed), "persistentvolumes")
}

func TestRBACCoversTheAuditorOnRequest(t *testing.T) {
	printed, err := migrate.Permissions("a", nil, withAll(func(o *migrate.Options) { o.Args = []string{"--audit-interval=1h"} }))
	if err != nil {
		t.Fatal(err)
	}
	contains(t, rulesOf(t, string(printed)), "\ngiven configmaps outrigger.audit.a.io get update\n")
}

func TestARuleForAFeatureFollowsItsFlag(t *testing.T) {
	for args, rule := range map[string]string{
		"args: [--enable-capacity], env: [{name: NAMESPACE, value: far}]": "\nfar csistoragecapacities ",
		"args: [--enable-capacity, --capacity-ownerref-level=2]":          " replicasets get\n",
		"args: [--feature-gates=CrossNamespaceVolumeDataSource=true]":     " referencegrants list\n",
		"args: [--journal-namespace=far]":                                 "\nfar configmaps create\n",
		"args: [--leader-election]":                                       " leases get create update",
	} {
		got, _ := rewrite(t, pod(provisioner+args), withAll(nil))
		contains(t, rulesOf(t, got), rule)
		got, _ = rewrite(t, pod(provisioner), withAll(nil))
		lacks(t, rulesOf(t, got), rule)
	}
	got, _ := rewrite(t, pod(provisioner+"args: [--journal=off]"), withAll(nil))
	lacks(t, got, "configmaps")
}

func TestEachDriverHasItsJournalThoughOnlyOneIsNamed(t *testing.T) {
	const a, b = provisioner + "args: [--csi-address=/a.sock]", "name: b, image: csi-provisioner, args: [--csi-address=/b.sock]"
	const objects = "---\n{kind: CSIDriver, metadata: {name: a.io}}\n---\n{kind: CSIDriver, metadata: {name: b.io}}\n"
	for name, tc := range map[string]struct{ input, driver string }{
		"by CSIDrivers":    {pod(a, b) + objects, "a.io"},
		"in two pods":      {pod(a) + "---\n" + pod(b) + objects, "a.io"},
		"by the arguments": {pod(a, b, "image: d, args: [--drivername=b.io]"), "a.io"},
		"by a variable":    {pod(a, b, "image: d, env: [{name: DRIVER_NAME, value: b.io}]"), "a.io"},
		"by the option":    {pod(a, b), "a.io,b.io"},
	} {
		t.Run(name, func(t *testing.T) {
			got, _ := rewrite(t, tc.input, withAll(func(o *migrate.Options) { o.Driver = tc.driver }))
			contains(t, rulesOf(t, got), "configmaps outrigger-a.io outrigger-b.io get update\n")
		})
	}
	got, notes := rewrite(t, pod(a, b), withAll(nil))
	contains(t, got, "[configmaps]\n    verbs: [get, update]")
	contains(t, notes, "EVERY")
}
