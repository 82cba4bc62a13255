package doctor

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/diagnose"
	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/grants"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func (in *Installation) readGrants() *grants.Index {
	index := grants.NewIndex()
	for _, r := range in.Roles {
		index.AddRole(grants.Role{Namespace: r.Namespace, Name: r.Name}, r.Rules)
	}
	for _, r := range in.ClusterRoles {
		index.AddRole(grants.Role{Name: r.Name}, r.Rules)
	}
	for _, b := range in.RoleBindings {
		index.AddBinding(b.Namespace, b.RoleRef, b.Subjects)
	}
	for _, b := range in.ClusterRoleBindings {
		index.AddBinding("", b.RoleRef, b.Subjects)
	}
	return index
}

// mayWriteJournal reports whether a sidecar's account has a rule that names a driver's journal.
func (s Sidecar) mayWriteJournal(index *grants.Index, driver string) bool {
	action := grants.Action{Resource: "configmaps", Verb: "update", Name: wellknown.JournalName(driver, "")}
	return len(index.Granting(s.account, s.journalNamespace(), action)) > 0
}

func (c checkUp) checkPermissions() {
	for _, s := range c.Sidecars {
		if s.Sidecar != diagnose.Outrigger {
			continue
		}
		if s.flag("journal") == "off" {
			c.find("JournalOff", fmt.Sprintf("The journal is off in %s, so a crash can leak a volume.", s), "Take --journal=off away.")
		}
		if c.Unread[RBAC] == "" {
			c.checkMissing(s)
			c.checkWideGrant(s)
		}
	}
}

// missing has the rules that a sidecar lacks, by what that costs.
func (c checkUp) missing(s Sidecar) map[string][]string {
	byLoss := map[string][]string{}
	for _, name := range s.Roles {
		spec, _ := roles.All().Named(name)
		for _, p := range roles.All().Permissions(spec) {
			rule, loss := c.lacking(s, p), c.lossOf(s, spec, p)
			if rule != "" && !slices.Contains(byLoss[loss], rule) {
				byLoss[loss] = append(byLoss[loss], rule)
			}
		}
		if c.canDoWithout(s, spec) {
			delete(byLoss, roleIsOff(name))
		}
	}
	return byLoss
}

// lossOf says what the lack of a permission costs.
func (c checkUp) lossOf(s Sidecar, spec role.Spec, p role.Permission) string {
	writesJournal := p.OrLease && p.Verbs != "get"
	isJournalRequired := s.flag("journal") == "required" && spec.Journal != nil && spec.Journal.Required
	switch {
	case p.Need == role.Essential || writesJournal && isJournalRequired:
		return roleIsOff(spec.Name)
	case p.OrLease && c.mayKeepJournalInLease(s):
		return role.WithLease
	}
	return p.Without
}

// canDoWithout reports whether a role has no work, and nobody asked for it by name.
func (c checkUp) canDoWithout(s Sidecar, spec role.Spec) bool {
	isNamed := s.isStandIn || slices.Contains(strings.Split(s.flag("controllers"), ","), spec.Name)
	return spec.NeededIf == role.DriverPublishes && !c.needsAttach() && !isNamed
}

func (c checkUp) checkMissing(s Sidecar) {
	byLoss := c.missing(s)
	fix := fmt.Sprintf("Add those rules. A role that is off then starts by itself; for any other rule, restart the controller's pods. "+
		"This adds all that Outrigger uses: kubectl outrigger rbac --driver %s -n %s --service-account %s",
		c.nameOr("NAME"), s.account.Namespace, s.account.Name)
	if !slices.Equal(s.Roles, roles.All().Names(role.IsDefault)) {
		fix += " --controllers=all"
	}
	fix += " | kubectl apply -f -"
	for _, loss := range slices.Sorted(maps.Keys(byLoss)) {
		why := fmt.Sprintf("The service account %s lacks %s. The cost: %s.", s.account.Name, strings.Join(byLoss[loss], " and "), loss)
		c.find("MissingPermission", why, fix)
	}
}

func roleIsOff(role string) string { return "the " + role + " is off" }

// mayKeepJournalInLease reports whether a sidecar falls back on a Lease where it lacks a journal's ConfigMap.
func (c checkUp) mayKeepJournalInLease(s Sidecar) bool {
	action := grants.Action{Group: coordinationv1.GroupName, Resource: "leases"}
	return !slices.ContainsFunc([]string{"get", "create", "update"}, func(verb string) bool {
		action.Verb = verb
		return !c.grants.Allows(s.account, s.leaseNamespace(), action)
	})
}

func (c checkUp) nameOr(placeholder string) string {
	if c.isKnown {
		return c.Name
	}
	return placeholder
}

// lacking describes the part of a permission that a sidecar needs and does not have, or is "".
func (c checkUp) lacking(s Sidecar, p role.Permission) string {
	// A role's own conditions depend on what the driver tells it, and count as false.
	conditions := map[role.Condition]bool{
		role.DriverPublishes: c.needsAttach(), role.Elected: s.enabled("leader-election"),
		role.Journaled: s.flag("journal") != "off", role.NotOnNode: !s.enabled("node-deployment"),
	}
	isNameless := p.Object != nil && !c.isKnown
	if p.Need == role.OnDemand || isNameless || !p.Applies(func(condition role.Condition) bool { return conditions[condition] }) {
		return ""
	}
	namespace := map[role.Place]string{role.InOwnNamespace: s.journalNamespace(), role.InLeaseNamespace: s.leaseNamespace()}[p.In]
	action := grants.Action{Group: p.Group, Resource: p.Resource}
	if p.Object != nil && conditions[role.NotOnNode] {
		action.Name = p.Object(c.Name, "")
	}
	verbs := slices.DeleteFunc(strings.Fields(p.Verbs), func(verb string) bool {
		action.Verb = verb
		return c.mayDo(s, namespace, action)
	})
	if len(verbs) == 0 {
		return ""
	}
	text := strings.Join(verbs, ", ") + " on " + strings.TrimSuffix(p.Resource+"/"+action.Name, "/")
	if namespace != "" {
		text += " in " + namespace
	}
	return text
}

// mayDo counts get and update as patch, as the sidecar does. It reads the object itself, also to write its status.
func (c checkUp) mayDo(s Sidecar, namespace string, action grants.Action) bool {
	allows := func(a grants.Action) bool { return c.grants.Allows(s.account, namespace, a) }
	get, update := action, action
	get.Resource, _, _ = strings.Cut(action.Resource, "/")
	get.Verb, update.Verb = "get", "update"
	return allows(action) || action.Verb == "patch" && allows(get) && allows(update)
}

// needsAttach goes by Kubernetes' own rule, under which a driver without a CSIDriver does.
func (c checkUp) needsAttach() bool {
	return !slices.ContainsFunc(c.CSIDrivers, func(d storagev1.CSIDriver) bool {
		return d.Name == c.Name && !ptr.Deref(d.Spec.AttachRequired, true)
	})
}

// checkWideGrant looks for what a migration adds when it cannot find the driver's name.
func (c checkUp) checkWideGrant(s Sidecar) {
	if s.enabled("node-deployment") {
		return // each node has a journal of its own
	}
	namespace := s.journalNamespace()
	for _, r := range c.grants.Granting(s.account, namespace, grants.Action{Resource: "configmaps", Verb: "update"}) {
		if strings.Contains(r.Name, "outrigger") {
			c.find("WideGrant", fmt.Sprintf("The role %s lets %s change every ConfigMap in %s, and not only its journals.", r.Name, s, namespace),
				fmt.Sprintf("Migrate the original manifests again with --driver %s, or give that rule the resourceNames %s and %s.",
					c.nameOr("NAME"), wellknown.JournalName(c.nameOr("name"), ""), wellknown.AttacherJournalName(c.nameOr("name"), "")))
		}
	}
}
