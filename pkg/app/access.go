package app

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	authenticationv1 "k8s.io/api/authentication/v1"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// grantedRole is a role, and the answer on its permissions.
type grantedRole struct {
	*configuredRole
	// grants has the permissions that apply and are checked.
	grants []grant
}

type grant struct {
	role.Permission
	rule cluster.Rule
	// missing is the part of the rule that is not granted, if any.
	missing []cluster.Rule
}

func (r *grantedRole) missingEssentials() (rules []cluster.Rule) {
	for _, g := range r.grants {
		if g.Need == role.Essential {
			rules = append(rules, g.missing...)
		}
	}
	return rules
}

// holds reports whether a condition that every role can use holds in this process.
func (s *sidecar) holds(condition role.Condition) bool {
	return map[role.Condition]bool{
		role.DriverPublishes: s.driver.Capabilities.Publish,
		role.Elected:         s.options.election.enabled,
		role.Journaled:       s.options.journal.mode != journalOff,
		role.NotOnNode:       !s.options.nodeDeployment,
	}[condition]
}

// grantsFor picks the permissions that apply to a role here, and places them.
func (s *sidecar) grantsFor(r *configuredRole, permissions []role.Permission) []grant {
	needs := r.role.Needs(s.facts())
	namespaces := map[role.Place]string{
		role.InOwnNamespace:   s.api.namespace,
		role.InLeaseNamespace: s.api.leaseNamespace,
		role.InWorkNamespace:  needs.WorkNamespace,
	}
	var grants []grant
	for _, p := range permissions {
		if p.Need == role.OnDemand || !p.Applies(func(c role.Condition) bool { return s.holds(c) || needs.Conditions[c] }) {
			continue
		}
		rule := cluster.Rule{Group: p.Group, Resource: p.Resource, Verbs: strings.Fields(p.Verbs), Namespace: namespaces[p.In]}
		if p.Object != nil {
			rule.Name = p.Object(s.scope.Driver, s.scope.Node)
		}
		grants = append(grants, grant{Permission: p, rule: rule, missing: s.access.Missing(rule)})
	}
	return grants
}

// has reports whether some permissions apply to a role, and are all granted.
func (s *sidecar) has(r *configuredRole, permissions []role.Permission) bool {
	grants := s.grantsFor(r, permissions)
	return len(grants) > 0 && !slices.ContainsFunc(grants, func(g grant) bool { return len(g.missing) > 0 })
}

// checkAccess asks the API server what this process may do, and sets the roles that run.
// A missing essential permission turns its role off; the missing optional ones make one warning.
func (s *sidecar) checkAccess(ctx context.Context) error {
	chosen := s.withoutIdle(ctx, s.options.chosenRoles())
	var rules []cluster.Rule
	for _, r := range chosen {
		for _, g := range s.grantsFor(r, s.options.specs.Permissions(r.spec)) {
			rules = append(rules, g.rule)
			if g.OrLease {
				rules = append(rules, s.leaseRule(g.rule))
			}
		}
	}
	err := persist(ctx, "Cannot reach the API server", func() (err error) {
		s.access, err = cluster.Review(ctx, s.api.client(unlimited, 0), rules)
		return err
	})
	if err != nil {
		return err
	}
	s.api.updater.Use(s.access)
	for _, r := range chosen {
		s.admit(ctx, &grantedRole{r, s.grantsFor(r, s.options.specs.Permissions(r.spec))})
	}
	s.announceOff(ctx)
	s.warnOfLosses()
	return nil
}

// withoutIdle leaves out the roles that have nothing to do, and says so.
func (s *sidecar) withoutIdle(ctx context.Context, roles []*configuredRole) []*configuredRole {
	return slices.DeleteFunc(roles, func(r *configuredRole) bool {
		why := r.role.Needs(s.facts()).Idle
		if why != "" {
			klog.FromContext(ctx).Info("A role has nothing to do", "role", r.spec.Name, "reason", why)
		}
		return why != ""
	})
}

// admit adds a role to those that run, or to those that are off.
func (s *sidecar) admit(ctx context.Context, r *grantedRole) {
	missing := append(r.missingEssentials(), s.missingForRequiredJournal(r)...)
	needed := r.spec.NeededIf == "" || s.holds(r.spec.NeededIf) || r.role.Needs(s.facts()).Conditions[r.spec.NeededIf]
	switch {
	case len(missing) == 0:
		s.roles = append(s.roles, r)
	case s.options.comesAlong(r.spec):
		klog.FromContext(ctx).Info("A role is left out: nobody named it, and its permissions are missing",
			"role", r.spec.Name, "rules", listRules(missing))
	case needed || s.options.isNamed(r.spec):
		s.off = append(s.off, offRole{r, missing})
	default:
		klog.FromContext(ctx).Info("A role is off: the driver has no use for it, and its permissions are missing", "role", r.spec.Name)
	}
}

func (s *sidecar) missingForRequiredJournal(r *grantedRole) (missing []cluster.Rule) {
	if s.options.journal.mode != journalRequired || r.spec.Journal == nil || !r.spec.Journal.Required {
		return nil
	}
	for _, g := range s.grantsFor(r.configuredRole, r.spec.JournalPermissions()) {
		missing = append(missing, g.missing...)
	}
	return missing
}

func (s *sidecar) warnOfLosses() {
	missing := map[string][]cluster.Rule{}
	for _, r := range s.roles {
		for _, g := range r.grants {
			if len(g.missing) > 0 {
				loss := s.lossOf(r, g)
				missing[loss] = append(missing[loss], g.missing...)
			}
		}
	}
	var losses []string
	for _, loss := range slices.Sorted(maps.Keys(missing)) {
		losses = append(losses, fmt.Sprintf("%s (add %s)", loss, listRules(missing[loss])))
	}
	if len(losses) > 0 {
		klog.Warning("WARNING: permissions are missing: " + strings.Join(losses, "; "))
	}
}

// cachedResources returns those whose shared caches the roles need and may have.
func (s *sidecar) cachedResources() (resources []string) {
	for _, r := range s.startedRoles() {
		for _, g := range r.grants {
			if g.Cached && len(g.missing) == 0 {
				resources = append(resources, g.Resource)
			}
		}
	}
	return resources
}

func listRules(rules []cluster.Rule) string {
	var texts []string
	for _, rule := range rules {
		if !slices.Contains(texts, rule.String()) {
			texts = append(texts, rule.String())
		}
	}
	return strings.Join(texts, " and ")
}

// What follows chooses each journal's form: a ConfigMap if that is allowed, else a Lease, else memory.

// leaseRule is a rule for a journal's ConfigMap as it would be for its Lease. That is beside the
// election's Leases, where upstream's manifests give the rights.
func (s *sidecar) leaseRule(configMap cluster.Rule) cluster.Rule {
	rule := cluster.Rule{Group: coordinationv1.GroupName, Resource: "leases", Verbs: configMap.Verbs, Namespace: s.api.leaseNamespace}
	if configMap.Name != "" {
		rule.Name = wellknown.JournalLeaseName(configMap.Name, s.scope.Driver, s.scope.Node)
	}
	return rule
}

// hasOnLease is has for the Lease that stands in for a journal's ConfigMap.
func (s *sidecar) hasOnLease(r *configuredRole, permissions []role.Permission) bool {
	grants := s.grantsFor(r, permissions)
	return len(grants) > 0 && !slices.ContainsFunc(grants, func(g grant) bool { return !g.OrLease || !s.access.Has(s.leaseRule(g.rule)) })
}

// lossOf says what a missing permission costs.
func (s *sidecar) lossOf(r *grantedRole, g grant) string {
	needed := []role.Permission{g.Permission}
	if writes := g.OrLease && g.Verbs != "get"; writes {
		needed = r.spec.JournalPermissions()
	}
	if s.hasOnLease(r.configuredRole, needed) {
		return role.WithLease
	}
	return g.Without
}

// journalToWrite describes a role's own journal.
func (s *sidecar) journalToWrite(r *configuredRole, client kubernetes.Interface) journal.Config {
	needed := r.spec.JournalPermissions()
	return s.journalOf(r.spec, client, s.has(r, needed), s.hasOnLease(r, needed))
}

// journalToRead describes a role's journal for the roles of this process that match, and that have asked for those permissions.
func (s *sidecar) journalToRead(spec role.Spec, needed []role.Permission, matches func(role.Spec) bool) journal.Config {
	var inConfigMap, inLease bool
	for _, r := range s.roles {
		if matches(r.spec) {
			inConfigMap = inConfigMap || s.has(r.configuredRole, needed)
			inLease = inLease || s.hasOnLease(r.configuredRole, needed)
		}
	}
	return s.journalOf(spec, s.cluster.Client, inConfigMap, inLease)
}

func (s *sidecar) journalOf(spec role.Spec, client kubernetes.Interface, inConfigMap, inLease bool) journal.Config {
	if spec.Journal == nil {
		return journal.Config{}
	}
	cfg := journal.Config{
		Kind: spec.Journal.Kind, Namespace: s.api.namespace, Driver: s.scope.Driver, Node: s.scope.Node, Writer: s.identity, SealKey: s.sealKey,
	}
	configMap := cfg.InConfigMap(client.CoreV1().ConfigMaps(s.api.namespace))
	lease := cfg.InLease(client.CoordinationV1().Leases(s.api.leaseNamespace), s.api.leaseNamespace)
	read := cluster.Rule{Resource: "configmaps", Verbs: []string{"get"}, Namespace: configMap.Namespace, Name: configMap.Name}
	switch {
	case inConfigMap:
		cfg.Store, cfg.Other, cfg.OtherDenied = configMap, lease, !s.access.Has(s.leaseRule(read))
	case inLease:
		cfg.Store, cfg.Other, cfg.OtherDenied = lease, configMap, !s.access.Has(read)
	default:
		return cfg
	}
	cfg.Memory = &journal.Memory{}
	return cfg
}

// findSealKey takes the UID of the service account. Every replica knows it, after any restart and with no permission of its
// own, and a right to Leases does not reveal it. Other kinds of user may have none, and then anyone can make a seal.
func (s *sidecar) findSealKey(ctx context.Context) error {
	keepsJournal := func(r *grantedRole) bool { return r.spec.Journal != nil }
	if !s.holds(role.Journaled) || !slices.ContainsFunc(s.startedRoles(), keepsJournal) {
		return nil
	}
	reviews := s.api.client(unlimited, 0).AuthenticationV1().SelfSubjectReviews()
	return persist(ctx, "Cannot reach the API server", func() error {
		review, err := reviews.Create(ctx, &authenticationv1.SelfSubjectReview{}, metav1.CreateOptions{})
		if err == nil {
			s.sealKey = []byte(review.Status.UserInfo.UID)
		}
		if apierrors.IsForbidden(err) {
			return nil
		}
		return cluster.IgnoreNotFound(err)
	})
}
