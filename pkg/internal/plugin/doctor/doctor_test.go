package doctor_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/doctor"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

type edit func(*doctor.Installation)

// pod has a container for each line, which is an image and its arguments.
func pod(namespace, name string, lines ...string) edit {
	return func(in *doctor.Installation) {
		p := corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
		for _, line := range lines {
			words := strings.Fields(line)
			p.Spec.Containers = append(p.Spec.Containers, corev1.Container{Name: words[0], Image: words[0], Args: words[1:]})
		}
		in.Pods = append(in.Pods, p)
	}
}

func class(driver string, parameters, annotations map[string]string) edit {
	return func(in *doctor.Installation) {
		meta := metav1.ObjectMeta{Name: "class", Annotations: annotations}
		in.Classes = append(in.Classes, storagev1.StorageClass{ObjectMeta: meta, Provisioner: driver, Parameters: parameters})
	}
}

func lease(namespace, holder string, age time.Duration) edit {
	return func(in *doctor.Installation) {
		in.Leases = append(in.Leases, coordinationv1.Lease{
			ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "x-io"},
			Spec: coordinationv1.LeaseSpec{
				HolderIdentity: &holder, LeaseDurationSeconds: new(int32(15)), RenewTime: &metav1.MicroTime{Time: in.Now.Add(-age)},
			},
		})
	}
}

// installation has the driver x.io, and lets every service account do anything.
func installation(edits []edit) *doctor.Installation {
	all := []string{"*"}
	in := &doctor.Installation{
		ClusterState: &diagnose.ClusterState{Now: time.Now(), CSIDrivers: []storagev1.CSIDriver{{ObjectMeta: metav1.ObjectMeta{Name: "x.io"}}}},
		ClusterRoles: []rbacv1.ClusterRole{
			{ObjectMeta: metav1.ObjectMeta{Name: "all"}, Rules: []rbacv1.PolicyRule{{APIGroups: all, Resources: all, Verbs: all}}},
		},
		ClusterRoleBindings: []rbacv1.ClusterRoleBinding{
			{RoleRef: rbacv1.RoleRef{Kind: "ClusterRole", Name: "all"}, Subjects: []rbacv1.Subject{{Kind: "Group", Name: "system:serviceaccounts"}}},
		},
	}
	for _, edit := range edits {
		edit(in)
	}
	return in
}

func TestEachMistakeIsFoundAndItsNeighbourIsNot(t *testing.T) {
	const ours, theirs = "outrigger --leader-election", "csi-provisioner --leader-election"
	type keys = map[string]string
	tagged := class("x.io", nil, keys{"csi-outrigger.io/mutable.team": "red"})
	careful := class("x.io", nil, keys{"csi-outrigger.io/delete-after": "1h"})
	noRights := func(in *doctor.Installation) { in.ClusterRoles = nil }
	noCRDs := func(in *doctor.Installation) { in.LacksSnapshotCRDs = true }
	oldGroups := func(in *doctor.Installation) { in.HasOnlyOldGroups = true }
	const combined = "csi-sidecars --leader-election --controllers=attacher,resizer"
	const perNode = "csi-sidecars --controllers=provisioner --provisioner-node-deployment"
	unreadable := func(in *doctor.Installation) { in.Unread = map[diagnose.Kind]string{doctor.RBAC: "forbidden"} }
	for name, tc := range map[string]struct {
		edits []edit
		want  string
	}{
		"two replicas that elect":       {[]edit{pod("a", "p", ours), pod("a", "q", ours)}, ""},
		"both in one pod":               {[]edit{pod("a", "p", ours, theirs)}, "BothSidecars"},
		"each with its own role":        {[]edit{pod("a", "p", ours+" --controllers attacher", theirs)}, ""},
		"stand-ins":                     {[]edit{pod("a", "p", "outrigger-csi-provisioner", "outrigger-csi-attacher")}, ""},
		"the plain image for each":      {[]edit{pod("a", "p", "outrigger", "outrigger:v1")}, "NoElection"},
		"another driver's upstream":     {[]edit{class("y.io", nil, nil), pod("a", "p", ours, "d x.io"), pod("a", "q", theirs, "d y.io")}, ""},
		"told apart by a Lease":         {[]edit{class("y.io", nil, nil), pod("a", "p", ours, theirs), lease("a", "p", 0)}, "BothSidecars"},
		"one replica without election":  {[]edit{pod("a", "p", "outrigger")}, ""},
		"two":                           {[]edit{pod("a", "p", ours), pod("a", "q", "outrigger --leader-election=false")}, "NoElection"},
		"one on each node":              {[]edit{pod("a", "p", "outrigger --node-deployment"), pod("a", "q", "outrigger --node-deployment")}, ""},
		"two namespaces":                {[]edit{pod("a", "p", ours), pod("b", "q", ours)}, "LeasesInTwoNamespaces"},
		"two that share their Leases":   {[]edit{pod("a", "p", ours), pod("b", "q", ours+" --leader-election-namespace=a")}, ""},
		"a live Lease elsewhere":        {[]edit{pod("a", "p", ours), lease("b", "h-outrigger-1", 0)}, "LeasesInTwoNamespaces"},
		"an expired one":                {[]edit{pod("a", "p", ours), lease("b", "h", time.Hour)}, ""},
		"no permissions":                {[]edit{pod("a", "p", ours), noRights}, "MissingPermission"},
		"permissions that are unread":   {[]edit{pod("a", "p", ours), noRights, unreadable}, ""},
		"no journal":                    {[]edit{pod("a", "p", ours+" --journal=off")}, "JournalOff"},
		"a mistyped key":                {[]edit{class("x.io", keys{"csi-outrigger.io/delete-afer": "1h"}, nil)}, "ClassKeyMistyped"},
		"a mistyped prefix":             {[]edit{class("x.io", nil, keys{"csi-outriger.io/delete-after": "1h"})}, "ClassKeyMistyped"},
		"a mistyped key of upstream's":  {[]edit{class("x.io", keys{"csi.storage.k8s.io/fstyp": "xfs"}, nil)}, "ClassKeyMistyped"},
		"a good key":                    {[]edit{pod("a", "p", ours), careful}, ""},
		"the same under upstream":       {[]edit{lease("a", "h", 0), careful}, "ClassKeyIgnored"},
		"a mutable key and no resizer":  {[]edit{pod("a", "p", ours), tagged}, "ClassKeyIgnored"},
		"the same with one":             {[]edit{pod("a", "p", ours+" --controllers=provisioner,resizer"), tagged}, ""},
		"a directory for each name":     {[]edit{class("x.io", keys{"subDir": "${pvc.metadata.name}"}, nil)}, ""},
		"a placeholder in a tag":        {[]edit{class("x.io", keys{"tags": "${pvc.metadata.name}"}, nil)}, ""},
		"a sign without a path":         {[]edit{class("x.io", keys{"pool": "${pvc.metadata.namespace}"}, nil)}, "SharedStorage"},
		"storage that is reused":        {[]edit{class("x.io", keys{"reuseAccessPoint": "true"}, nil)}, "SharedStorage"},
		"the same, acknowledged":        {[]edit{class("x.io", keys{"reuseAccessPoint": "true"}, keys{wellknown.ClassRecover: "retain"})}, ""},
		"no CRDs for a snapshotter":     {[]edit{pod("a", "p", ours+" --controllers=all"), noCRDs}, "SnapshotCRDsMissing"},
		"groups as v1beta1":             {[]edit{pod("a", "p", ours+" --controllers=all"), oldGroups}, "GroupCRDsTooOld"},
		"the same with no snapshotter":  {[]edit{pod("a", "p", ours), oldGroups}, ""},
		"csi-sidecars alone":            {[]edit{pod("a", "p", combined), pod("a", "q", combined)}, ""},
		"csi-sidecars on each node":     {[]edit{pod("a", "p", perNode), pod("a", "q", perNode)}, ""},
		"csi-sidecars beside Outrigger": {[]edit{pod("a", "p", combined, ours)}, "BothSidecars BesideCSISidecars"},
		"the same with other roles":     {[]edit{pod("a", "p", combined, ours+" --controllers=provisioner")}, "BesideCSISidecars"},
		"no CRDs and no snapshotter":    {[]edit{pod("a", "p", ours), noCRDs}, ""},
	} {
		report, err := doctor.Check(installation(tc.edits), "x.io")
		if err != nil {
			t.Fatal(err)
		}
		var codes []string
		for _, finding := range report.Drivers[0].Findings {
			codes = append(codes, finding.Code)
		}
		if got := strings.Join(slices.Compact(codes), " "); got != tc.want {
			t.Errorf("%s: got %+v, want %q", name, report.Drivers[0].Findings, tc.want)
		}
	}
}

// installedBy adds a Deployment without pods, with those labels on it and on its template.
func installedBy(kind string, labels map[string]string, line string) edit {
	return func(in *doctor.Installation) {
		words, meta := strings.Fields(line), metav1.ObjectMeta{Namespace: "a", Name: "controller", Labels: labels}
		spec := corev1.PodSpec{Containers: []corev1.Container{{Name: "c", Image: words[0], Args: words[1:]}}}
		in.AddWorkload(kind, meta, &metav1.LabelSelector{MatchLabels: labels}, corev1.PodTemplateSpec{ObjectMeta: meta, Spec: spec}, 1)
	}
}

func TestThePolicyIsAskedForOnlyWhereItWouldKeepSomething(t *testing.T) {
	type keys = map[string]string
	byHelm := keys{"app.kubernetes.io/managed-by": "Helm"}
	ownChart := keys{"app.kubernetes.io/managed-by": "Helm", "app.kubernetes.io/name": "outrigger"}
	migrated := installedBy("Deployment", byHelm, "outrigger")
	upstream := installedBy("Deployment", byHelm, "csi-provisioner")
	careful := class("x.io", nil, keys{wellknown.ClassDeleteAfter: "1h"})
	carefulVolume := func(in *doctor.Installation) {
		pv := corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Annotations: keys{wellknown.AnnDeleteAfter: "1h"}}}
		pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "x.io"}
		in.Volumes = append(in.Volumes, pv)
	}
	policy := func(account string, swaps ...string) edit {
		return func(in *doctor.Installation) {
			in.Policies = map[string][]string{wellknown.PolicyName("a", account): swaps}
		}
	}
	unserved := func(in *doctor.Installation) { in.PolicyVersion = "" }
	unreadable := func(in *doctor.Installation) { in.Unread = map[diagnose.Kind]string{doctor.Policies: "forbidden"} }
	for name, tc := range map[string]struct {
		edits []edit
		want  string
	}{
		"a Helm release":              {[]edit{migrated, careful}, "PolicyMissing"},
		"one PV with a period":        {[]edit{migrated, carefulVolume}, "PolicyMissing"},
		"an operator's stand-in":      {[]edit{installedBy("Deployment", nil, "outrigger-csi-provisioner"), careful}, "PolicyMissing"},
		"no delete-after":             {[]edit{migrated}, ""},
		"Outrigger's own chart":       {[]edit{installedBy("Deployment", ownChart, "outrigger"), careful}, ""},
		"plain manifests":             {[]edit{installedBy("Deployment", nil, "outrigger"), careful}, ""},
		"a policy":                    {[]edit{migrated, careful, policy("default", "provisioner")}, ""},
		"one for the attacher alone":  {[]edit{migrated, careful, policy("default", "attacher")}, "PolicyMissing"},
		"one for another account":     {[]edit{migrated, careful, policy("other", "provisioner")}, "PolicyMissing"},
		"a template that it swaps":    {[]edit{upstream, careful, policy("default", "provisioner")}, ""},
		"a pod that is older than it": {[]edit{pod("a", "p", "csi-provisioner"), policy("default", "provisioner")}, "PolicyNotInEffect"},
		"policies that are unread":    {[]edit{migrated, careful, unreadable}, ""},
		"a cluster without policies":  {[]edit{migrated, careful, unserved}, "note"},
		"a DaemonSet":                 {[]edit{installedBy("DaemonSet", byHelm, "outrigger"), careful}, "note"},
	} {
		served := func(in *doctor.Installation) { in.PolicyVersion = "v1" }
		report, err := doctor.Check(installation(append([]edit{served}, tc.edits...)), "x.io")
		if err != nil {
			t.Fatal(err)
		}
		var got string
		for _, finding := range report.Drivers[0].Findings {
			got += finding.Code
		}
		if strings.Contains(strings.Join(report.Drivers[0].Notes, " "), "delete-after") {
			got += "note"
		}
		if got != tc.want {
			t.Errorf("%s: got %+v, want %q", name, report.Drivers[0], tc.want)
		}
	}
}

func TestAControllerOfAnUnknownDriverIsStillChecked(t *testing.T) {
	report, err := doctor.Check(installation([]edit{class("y.io", nil, nil), pod("a", "p", "outrigger", "csi-attacher")}), "")
	if err != nil || report.Drivers[0].Name != "(the driver of Pod/p in a)" || len(report.Drivers[0].Findings) != 2 {
		t.Errorf("got %+v, %v", report.Drivers[0], err)
	}
}
