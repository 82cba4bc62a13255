package chart

import (
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	rbacv1 "k8s.io/api/rbac/v1"
)

// expand turns lines such as "get,list pods in x" into sorted grants of one verb each.
func expand(lines ...string) []string {
	var grants []string
	for _, line := range lines {
		verbs, rest, _ := strings.Cut(line, " ")
		for verb := range strings.SplitSeq(verbs, ",") {
			grants = append(grants, verb+" "+rest)
		}
	}
	slices.Sort(grants)
	return grants
}

func without(list, others []string) []string {
	var rest []string
	for _, item := range list {
		if !slices.Contains(others, item) {
			rest = append(rest, item)
		}
	}
	return rest
}

func defaultGrants() []string {
	return expand("get,list,watch,create,patch,delete persistentvolumes", "patch persistentvolumes/status",
		"get,list,watch,update persistentvolumeclaims", "list,watch storageclasses",
		"get,list,watch,patch volumeattachments", "patch volumeattachments/status",
		"get,list,watch nodes", "get,list,watch csinodes", "create,patch,list events",
		"get secrets", "get,list,watch namespaces", "get volumeattributesclasses",
		"get,list,update volumesnapshots", "get,list volumesnapshotcontents",
		"get,list,watch,create,update leases in storage",
		"create configmaps in storage", "get,update configmaps/outrigger-csi.example.com in storage",
		"get,update configmaps/outrigger.attacher.csi.example.com in storage",
		"patch persistentvolumeclaims/status",
		"watch,create,patch,delete volumesnapshotcontents", "patch volumesnapshotcontents/status", "get,list,watch volumesnapshotclasses",
		"get,list,watch,patch volumegroupsnapshotcontents", "patch volumegroupsnapshotcontents/status", "get volumegroupsnapshotclasses")
}

func TestPermissionsFollowTheFeatures(t *testing.T) {
	const (
		leases  = "get,list,watch,create,update leases in storage"
		journal = "get,update configmaps/outrigger-csi.example.com in storage"
		// The attacher's journal.
		read     = "get configmaps/outrigger.attacher.csi.example.com in storage"
		write    = "update configmaps/outrigger.attacher.csi.example.com in storage"
		capacity = "get,list,watch,create,update,delete csistoragecapacities in storage"
	)
	attacherOnly := []string{"get,patch volumeattachments", "patch volumeattachments/status", "get csinodes", write}
	snapshots := []string{
		"watch,create,patch,delete volumesnapshotcontents", "patch volumesnapshotcontents/status", "get,list,watch volumesnapshotclasses",
	}
	groups := []string{
		"get,list,watch,patch volumegroupsnapshotcontents", "patch volumegroupsnapshotcontents/status", "get volumegroupsnapshotclasses",
	}
	resizerOnly := []string{"patch persistentvolumeclaims/status", "list,watch namespaces"}
	recyclerIn := func(namespace string) []string {
		return []string{
			"get,list,watch,create,delete pods in " + namespace,
			"get,list,watch,create,delete persistentvolumeclaims in " + namespace,
			"list events in " + namespace,
		}
	}
	for _, tc := range []struct {
		values       string
		gained, lost []string
	}{
		{values: "{}"},
		{values: "attacher: {enabled: false}", lost: attacherOnly},
		{
			values: "{attacher: {enabled: false}, provisioner: {topology: false}}",
			lost:   append([]string{"get,list,watch nodes", "list,watch csinodes"}, attacherOnly...),
		},
		{values: "provisioner: {enabled: false}", lost: []string{
			"create,delete persistentvolumes", "update persistentvolumeclaims",
			"list events", "get namespaces", "list,update volumesnapshots", journal,
		}},
		{
			values: "provisioner: {snapshots: false, volumeAttributesClasses: false, namespaceTokens: false, crossNamespaceSources: true}",
			gained: []string{"list referencegrants"},
			lost:   []string{"list,update volumesnapshots", "get,list,watch namespaces"},
		},
		{
			values: "{provisioner: {snapshots: false, volumeAttributesClasses: false}, resizer: {enabled: false}, snapshotter: {enabled: false}}",
			lost: slices.Concat(resizerOnly, snapshots, groups,
				[]string{"get,list,update volumesnapshots", "get,list volumesnapshotcontents", "get volumeattributesclasses"}),
		},
		{values: "rbac: {secrets: {enabled: false, namespaces: [a]}}", lost: []string{"get secrets"}},
		{
			values: "rbac: {secrets: {namespaces: [a, storage]}}",
			gained: []string{"get secrets in a", "get secrets in storage"}, lost: []string{"get secrets"},
		},
		{
			values: `{journal: {mode: "off"}, leaderElection: {enabled: false}, replicas: 1}`,
			lost:   []string{"create configmaps in storage", journal, read, write, leases},
		},
		{values: "driver: {name: CSI.Example.com}"},
		{values: "capacity: {enabled: true}", gained: []string{capacity, "get pods in storage", "get replicasets in storage"}},
		{values: "capacity: {enabled: true, ownerLevel: -1}", gained: []string{capacity}},
		{
			values: "{mode: DaemonSet, capacity: {enabled: true}}",
			gained: []string{capacity, "get pods in storage", "get,update configmaps in storage"},
			lost:   slices.Concat([]string{leases, journal, read, "get,list,watch nodes", "list,watch csinodes"}, attacherOnly, resizerOnly),
		},
		{values: "resizer: {enabled: false}", lost: resizerOnly},
		{values: "snapshotter: {groups: false}", lost: groups},
		{values: "snapshotter: {enabled: false}", lost: slices.Concat(snapshots, groups)},
		{values: "recycler: {enabled: true}", gained: recyclerIn("storage")},
		{values: "recycler: {enabled: true, namespace: wipe}", gained: recyclerIn("wipe")},
		{values: "recycler: {enabled: false, namespace: wipe}"},
		{
			values: `rbac: {extraClusterRules: [{apiGroups: [""], resources: [pods], verbs: [list]}], extraNamespaceRules: [{apiGroups: ` +
				`[""], resources: [services], verbs: [get]}]}`,
			gained: []string{"list pods", "get services in storage"},
		},
	} {
		t.Run(tc.values, func(t *testing.T) {
			t.Parallel()
			got := render(t, tc.values).grants(t)
			if diff := cmp.Diff(expand(tc.gained...), without(got, defaultGrants())); diff != "" {
				t.Errorf("gained (-want +got):\n%s", diff)
			}
			if diff := cmp.Diff(expand(tc.lost...), without(defaultGrants(), got)); diff != "" {
				t.Errorf("lost (-want +got):\n%s", diff)
			}
		})
	}
}

func TestAParentChartGetsTheSameContainerAndRules(t *testing.T) {
	t.Parallel()
	const features = `recycler: {enabled: true, namespace: wipe, podTemplate: {spec: {hostNetwork: true}}}, capacity: {enabled: true},
  serviceAccount: {name: x-controller}, rbac: {secrets: {namespaces: [a]}}, securityContext: {runAsUser: 65532},
  provisioner: {snapshots: false, extraCreateMetadata: true}`
	alone := render(t, "{"+features+"}")
	parent := renderChart(t, exampleChart(t), "outrigger: {"+features+"}")

	if diff := cmp.Diff(alone.container(t, "outrigger"), parent.container(t, "outrigger")); diff != "" {
		t.Errorf("container (-alone +parent):\n%s", diff)
	}
	if diff := cmp.Diff(alone.pod(t).Spec.Volumes, parent.pod(t).Spec.Volumes); diff != "" {
		t.Errorf("volumes (-alone +parent):\n%s", diff)
	}
	if diff := cmp.Diff(alone.grants(t), parent.grants(t)); diff != "" {
		t.Errorf("grants (-alone +parent):\n%s", diff)
	}
	if diff := cmp.Diff(without(alone.kinds(), []string{"PodDisruptionBudget"}), parent.kinds()); diff != "" {
		t.Errorf("objects (-alone +parent):\n%s", diff)
	}
	want := []rbacv1.Subject{{Kind: "ServiceAccount", Name: "x-controller", Namespace: "storage"}}
	for _, binding := range all[rbacv1.RoleBinding](t, parent, "RoleBinding") {
		if !slices.Equal(binding.Subjects, want) {
			t.Errorf("the binding in %s is for %v, want %v", binding.Namespace, binding.Subjects, want)
		}
	}
}
