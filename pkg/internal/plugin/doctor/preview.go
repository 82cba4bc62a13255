package doctor

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/objects"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
)

// Preview returns what would keep the sidecars of some manifests from running, or let two of them do one role's work.
func Preview(in *Installation, set *objects.Set) (findings []Finding) {
	after := in.with(set)
	known, index := after.knownDrivers(), after.readGrants()
	byDriver := after.sidecarsByDriver(known, index)
	for _, name := range slices.Sorted(maps.Keys(byDriver)) {
		c := checkUp{after, &Driver{Name: name, Sidecars: byDriver[name]}, index, slices.Contains(known, name)}
		isInSet := false
		for _, s := range c.Sidecars {
			if i := slices.IndexFunc(set.Workloads, func(w objects.Workload) bool { return w.String() == s.Workload }); i >= 0 {
				isInSet = true
				c.checkStart(s)
				c.checkHandOver(in.runningIn(s.Workload), s, set.Workloads[i])
			}
		}
		if !isInSet {
			continue
		}
		for _, spec := range roles.All() {
			c.checkWriters(spec)
		}
		c.checkCombined()
		findings = append(findings, c.Findings...)
	}
	return findings
}

// with returns the installation as it will be once some manifests are applied, and their old pods have gone.
func (in *Installation) with(set *objects.Set) *Installation {
	after, state := *in, *in.ClusterState
	after.ClusterState = &state
	after.Roles, after.ClusterRoles = overlay(in.Roles, set.Roles), overlay(in.ClusterRoles, set.ClusterRoles)
	after.RoleBindings = overlay(in.RoleBindings, set.RoleBindings)
	after.ClusterRoleBindings = overlay(in.ClusterRoleBindings, set.ClusterRoleBindings)
	after.CSIDrivers, after.Classes = overlay(in.CSIDrivers, set.CSIDrivers), overlay(in.Classes, set.Classes)
	after.workloads, after.nodePlugins, after.Pods = nil, slices.Clone(in.nodePlugins), nil
	for _, w := range set.Workloads {
		after.AddWorkload(w.Kind, w.ObjectMeta, w.Spec.Selector, w.Spec.Template, w.Replicas())
	}
	for _, old := range in.allWorkloads() {
		if i := slices.IndexFunc(after.workloads, func(w *workload) bool { return w.String() == old.String() }); i >= 0 {
			// The live object and its pods help to tell the driver.
			after.workloads[i].meta, after.workloads[i].former = old.meta, old.pods
		} else {
			after.workloads = append(after.workloads, old)
		}
	}
	return &after
}

// overlay puts objects in the place of their namesakes.
func overlay[T any, P interface {
	*T
	metav1.Object
}](live, applied []T) []T {
	isReplaced := func(old T) bool {
		return slices.ContainsFunc(applied, func(o T) bool {
			return P(&o).GetName() == P(&old).GetName() && P(&o).GetNamespace() == P(&old).GetNamespace()
		})
	}
	return append(slices.DeleteFunc(slices.Clone(live), isReplaced), applied...)
}

// runningIn returns the sidecars of a workload that is not scaled to zero.
func (in *Installation) runningIn(name string) []Sidecar {
	for _, w := range in.workloads {
		if w.String() == name {
			return slices.DeleteFunc(in.sidecarsOf(w), func(s Sidecar) bool { return s.Replicas == 0 })
		}
	}
	return nil
}

// checkStart looks only for the permissions without which a role is off.
func (c checkUp) checkStart(s Sidecar) {
	if s.Sidecar != diagnose.Outrigger || c.Unread[RBAC] != "" {
		return
	}
	byLoss := c.missing(s)
	for _, name := range s.Roles {
		if rules := byLoss[roleIsOff(name)]; len(rules) > 0 {
			c.find("MissingPermission",
				fmt.Sprintf("The %s of %s would be off: the service account %s lacks %s.",
					name, s.Workload, s.account.Name, strings.Join(rules, " and ")),
				"Add those rules to its roles, or put the driver's RBAC into the input.")
		}
	}
}

// checkHandOver looks for an old pod that no Lease keeps from working beside a new one.
func (c checkUp) checkHandOver(running []Sidecar, next Sidecar, w objects.Workload) {
	if !w.RunsOldAndNewPods() {
		return
	}
	for _, old := range running {
		isRival := func(name string) bool { return slices.Contains(old.Roles, name) && !old.isPerNode(name) }
		staysTheSame := old.Sidecar == next.Sidecar && slices.Equal(old.words, next.words) && next.Sidecar == diagnose.Outrigger
		if staysTheSame || old.socket != next.socket || !slices.ContainsFunc(next.Roles, isRival) || sharesLease(old, next) {
			continue
		}
		c.find("OverlapInRollout",
			fmt.Sprintf("An old and a new pod of %s would both work during the update, because they do not compete for one Lease.", w),
			fmt.Sprintf("Stop the old pods first, and wait until they are gone. Mounted volumes stay mounted. Scale it up again "+
				"after the update: kubectl scale %s/%s -n %s --replicas=0", strings.ToLower(w.Kind), w.Name, w.Namespace))
	}
}

func sharesLease(old, next Sidecar) bool {
	usesLeases := slices.Contains([]string{"", "leases"}, old.flag("leader-election-type"))
	return usesLeases && old.enabled("leader-election") && next.enabled("leader-election") && old.leaseNamespace() == next.leaseNamespace()
}
