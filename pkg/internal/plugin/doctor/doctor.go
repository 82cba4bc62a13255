// Package doctor checks how a driver is installed, before a migration or after. It is pure.
package doctor

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/grants"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// RBAC stands for the four kinds of roles and bindings.
const RBAC diagnose.Kind = "roles and their bindings"

// Installation is the part of a cluster that a check-up reads. Its pods are those with a sidecar.
type Installation struct {
	*diagnose.ClusterState
	Roles               []rbacv1.Role
	ClusterRoles        []rbacv1.ClusterRole
	RoleBindings        []rbacv1.RoleBinding
	ClusterRoleBindings []rbacv1.ClusterRoleBinding
	LacksSnapshotCRDs   bool
	// HasOnlyOldGroups says that group snapshots are served only as v1beta1.
	HasOnlyOldGroups bool
	// PolicyVersion is the version in which MutatingAdmissionPolicies are served, if any.
	PolicyVersion string
	// Policies has, by name, the sidecars that each policy with a binding swaps.
	Policies        map[string][]string
	SnapshotClasses []snapshotv1.VolumeSnapshotClass
	workloads       []*workload
	nodePlugins     []corev1.PodSpec
}

// Report is the result of a check-up.
type Report struct {
	Drivers []*Driver `json:"drivers"`
	Unread  []string  `json:"unread,omitempty"`
}

// Driver is what was found for one driver.
type Driver struct {
	Name     string    `json:"name"`
	Sidecars []Sidecar `json:"sidecars"`
	Findings []Finding `json:"findings"`
	// Notes are worth knowing, and are no fault of the installation.
	Notes []string `json:"notes,omitempty"`
}

// Finding is one thing to mend.
type Finding struct {
	// Code is stable, for scripts.
	Code string `json:"code"`
	Why  string `json:"why"`
	Fix  string `json:"fix"`
}

// HasFindings reports whether there is anything to mend.
func (r Report) HasFindings() bool {
	return slices.ContainsFunc(r.Drivers, func(d *Driver) bool { return len(d.Findings) > 0 })
}

// checkUp is one driver's report in the making.
type checkUp struct {
	*Installation
	*Driver
	grants *grants.Index
	// isKnown is false for a controller whose driver's name could not be found.
	isKnown bool
}

// Check examines one driver or, with "", all of them.
func Check(in *Installation, only string) (Report, error) {
	known := in.knownDrivers()
	if only != "" && !slices.Contains(known, only) {
		return Report{}, fmt.Errorf("found no driver %q; leave the name out to see them all", only)
	}
	report, index := Report{Drivers: []*Driver{}, Unread: in.UnreadKinds()}, in.readGrants()
	byDriver := in.sidecarsByDriver(known, index)
	for _, name := range slices.Sorted(maps.Keys(byDriver)) {
		if only != "" && name != only {
			continue
		}
		c := checkUp{in, &Driver{Name: name, Sidecars: byDriver[name], Findings: []Finding{}}, index, slices.Contains(known, name)}
		c.noteWorkloads(byDriver, known)
		for _, spec := range roles.All() {
			c.checkWriters(spec)
		}
		c.checkCombined()
		c.checkRival()
		c.checkPermissions()
		c.checkClasses()
		c.checkSnapshotCRDs()
		c.checkPolicy()
		report.Drivers = append(report.Drivers, c.Driver)
	}
	return report, nil
}

func (c checkUp) find(code, why, fix string) {
	if finding := (Finding{code, why, fix}); !slices.Contains(c.Findings, finding) {
		c.Findings = append(c.Findings, finding)
	}
}

func (c checkUp) note(text string) {
	if !slices.Contains(c.Notes, text) {
		c.Notes = append(c.Notes, text)
	}
}

// noteWorkloads names the driver's workloads that have no pod or, if it has none, those that could be its own.
func (c checkUp) noteWorkloads(byDriver map[string][]Sidecar, known []string) {
	for _, s := range c.Sidecars {
		if len(s.of.pods) == 0 {
			c.note(s.Workload + " has no pod, so its template was checked.")
		}
	}
	if len(c.Sidecars) > 0 {
		return
	}
	for _, name := range slices.Sorted(maps.Keys(byDriver)) {
		if !slices.Contains(known, name) {
			c.note(byDriver[name][0].Workload + " does not tell its driver, and may be this one's. Run doctor without a name to check it.")
		}
	}
}

func (in *Installation) knownDrivers() []string {
	drivers := in.NamedDrivers()
	for _, class := range in.Classes {
		// No CSI driver has a slash in its name.
		if !strings.Contains(class.Provisioner, "/") {
			drivers.Insert(class.Provisioner)
		}
	}
	return sets.List(drivers)
}

// checkCombined looks for an Outrigger that never leads, whichever roles the two have.
func (c checkUp) checkCombined() {
	competes := func(s Sidecar) bool { return s.Replicas > 0 && s.enabled("leader-election") }
	theirs := slices.IndexFunc(c.Sidecars, func(s Sidecar) bool { return s.isCombined && competes(s) })
	ours := slices.IndexFunc(c.Sidecars, func(s Sidecar) bool { return s.Sidecar == diagnose.Outrigger && competes(s) })
	if theirs >= 0 && ours >= 0 {
		c.find("BesideCSISidecars",
			fmt.Sprintf("Outrigger, in %s, stands by for as long as upstream's csi-sidecars, in %s, holds its Lease.",
				c.Sidecars[ours], c.Sidecars[theirs]),
			"If an update is rolling, let it finish. Otherwise remove one of the two, and give the other all the roles.")
	}
}

func (c checkUp) checkRival() {
	if e := diagnose.Rival(c.Events, c.Name); e != nil {
		why, _, _ := strings.Cut(e.Message, " Find the other")
		c.find("Rival", why, "Stop the other sidecar. If none is listed here, it runs outside the cluster or under an image of another name. "+
			"This finding stays until its event expires.")
	}
}

// with returns the sidecars of one kind, or with "" of both, that have a role and are not scaled to zero.
func (c checkUp) with(name, kind string) []Sidecar {
	return slices.DeleteFunc(slices.Clone(c.Sidecars), func(s Sidecar) bool {
		return s.Replicas == 0 || !slices.Contains(s.Roles, name) || kind != "" && s.Sidecar != kind
	})
}

// checkWriters looks for two processes that can do one role's work.
func (c checkUp) checkWriters(spec role.Spec) {
	if theirs, ours := c.with(spec.Name, diagnose.Upstream), c.with(spec.Name, diagnose.Outrigger); len(theirs) > 0 && len(ours) > 0 {
		why := fmt.Sprintf("The %s runs both as upstream's, in %s, and as Outrigger, in %s.", spec.Name, theirs[0], ours[0])
		if spec.Destroys {
			why += " Upstream's ignores delete-after, and deletes such a volume at once."
		}
		c.find("BothSidecars", why,
			"If an update is rolling, let it finish. Otherwise remove upstream's container: `kubectl apply` leaves one that it did not add itself.")
	}

	writers := slices.DeleteFunc(c.with(spec.Name, ""), func(s Sidecar) bool { return s.isPerNode(spec.Name) })
	replicas, namespaces := 0, sets.New[string]()
	for _, l := range c.Leaders(spec.Name, c.Name) {
		if l.Live {
			namespaces.Insert(l.Namespace)
		}
	}
	for _, s := range writers {
		replicas += s.Replicas
		if s.enabled("leader-election") {
			namespaces.Insert(s.leaseNamespace())
		}
	}
	if i := slices.IndexFunc(writers, func(s Sidecar) bool { return !s.enabled("leader-election") }); i >= 0 && replicas > 1 {
		c.find("NoElection", fmt.Sprintf("%d processes run the %s at once, because %s has no leader election.", replicas, spec.Name, writers[i]),
			"Give each --leader-election, or run only one.")
	}
	if len(namespaces) > 1 {
		c.find("LeasesInTwoNamespaces",
			fmt.Sprintf("The %s has a Lease in each of %s, and so a leader in each.", spec.Name, strings.Join(sets.List(namespaces), " and ")),
			"Remove one of the controllers, or give both the same --leader-election-namespace.")
	}
}

func (c checkUp) checkSnapshotCRDs() {
	snapshotters := c.with(wellknown.RoleSnapshotter, "")
	switch {
	case len(snapshotters) == 0:
	case c.LacksSnapshotCRDs:
		c.find("SnapshotCRDsMissing", fmt.Sprintf("The snapshot CRDs are not installed, so the snapshotter in %s has no work.", snapshotters[0]),
			"Install the CRDs and snapshot-controller of kubernetes-csi/external-snapshotter, or turn the snapshotter off.")
	case c.HasOnlyOldGroups:
		c.find("GroupCRDsTooOld",
			"The cluster serves group snapshots only as v1beta1, so Outrigger neither takes nor deletes them. Single snapshots work.",
			"If you use groups, upgrade the CRDs and snapshot-controller of kubernetes-csi/external-snapshotter to 8.4 or later, "+
				"and keep upstream's csi-snapshotter until then.")
	}
}

func (c checkUp) serves(class *storagev1.StorageClass) bool {
	return class.Provisioner == c.Name || class.Provisioner == translate.InTreePlugin(c.Name)
}

func (c checkUp) checkClasses() {
	for i := range c.Classes {
		class := &c.Classes[i]
		if !c.serves(class) {
			continue
		}
		if err := translate.CheckKeys(class); err != nil {
			c.find("ClassKeyMistyped", err.Error(),
				"Correct the class. An annotation can be edited; to change a parameter, create the class again.")
		}
		if keys := translate.OwnKeys(class); len(keys) > 0 && c.upstreamProvisions() {
			c.find("ClassKeyIgnored",
				fmt.Sprintf("StorageClass %s has %s, which upstream's provisioner ignores or hands to the driver.",
					class.Name, strings.Join(keys, ", ")),
				"Do not rely on them until Outrigger is the only provisioner.")
		}
		if len(translate.MutableKeys(class)) > 0 && c.provisionsWithoutResizer() {
			c.find("ClassKeyIgnored",
				fmt.Sprintf("The mutable keys of StorageClass %s are set once and do not follow their labels, "+
					"because Outrigger is not the resizer.", class.Name),
				"Add resizer to Outrigger's --controllers, in place of upstream's.")
		}
		if sign := translate.SignOfSharing(class); sign != "" {
			c.find("SharedStorage",
				fmt.Sprintf("The volumes of StorageClass %s may share their storage, because %s. Outrigger cannot tell which of them do, "+
					"unless their handles are the same, so deleting a claim could erase another's data.", class.Name, sign),
				fmt.Sprintf("Look in the driver's documentation whether two volumes of this class can have the same storage. "+
					"If they can, give their PVs and the class the reclaim policy Retain, and record it: "+
					"kubectl annotate storageclass %s %s=retain", class.Name, wellknown.ClassRecover))
		}
	}
}

func (c checkUp) provisionsWithoutResizer() bool {
	return len(c.with(wellknown.RoleProvisioner, diagnose.Outrigger)) > 0 && len(c.with(wellknown.RoleResizer, diagnose.Outrigger)) == 0
}

// upstreamProvisions goes by the pods, and by the Lease for a sidecar that was not recognised.
func (c checkUp) upstreamProvisions() bool {
	isUpstream := func(l diagnose.Leader) bool { return l.Live && l.Sidecar == diagnose.Upstream }
	leads := slices.ContainsFunc(c.Leaders(wellknown.RoleProvisioner, c.Name), isUpstream)
	return leads || len(c.with(wellknown.RoleProvisioner, diagnose.Upstream)) > 0
}
