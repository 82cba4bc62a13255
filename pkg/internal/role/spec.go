// Package role says what a role is, and how one is run. A role is one job that is elected on a
// Lease of its own, such as the provisioner. Its package exports a Spec, and package roles lists it.
package role

import (
	"fmt"
	"slices"
	"strings"

	coordinationv1 "k8s.io/api/coordination/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
)

// Spec is all that the rest of the project knows of a role. The sidecar's flags and start-up
// check, the chart's rules, the plugin, the test harness and the docs' tables derive from it.
type Spec struct {
	// Name is the role's word in --controllers, and the key of its values in the chart.
	Name string
	// Default says that it runs unless --controllers is given.
	Default bool
	// OptIn keeps it out of --controllers=all.
	OptIn bool
	// TurnedOnBy, if set, is a flag of its own that runs it whatever --controllers says, unless that flag has its default.
	TurnedOnBy string
	// RunsWith, if set, is a role that brings this one along. It is then left out if it lacks a permission, unless it was named too.
	RunsWith string
	// NeededIf, if set, lets it be left out when the condition fails and its permissions are missing, unless it was asked for by name.
	NeededIf Condition
	// OnNode says what becomes of it under --node-deployment.
	OnNode NodePolicy

	// Lease names its Lease. With an Upstream it must be that sidecar's, or the two would work at once.
	Lease func(driver string) string
	// Journal is nil for a role that keeps none.
	Journal *Journal
	// Permissions are its own, and say which caches it needs. List.Permissions adds those that every role has.
	Permissions []Permission

	// NoVolumeMessage says that it has no line in a PV's message, and so needs no permission for that.
	NoVolumeMessage bool

	// Destroys says that it deletes or wipes volumes, and so must ask Env.InUse first.
	Destroys bool
	// Guard, if set, is this role's reason for others not to destroy a volume.
	Guard *Guard
	// Upstream is the sidecar that it replaces, if any.
	Upstream *Upstream

	// Tuning, if set, gives it defaults of its own for the shared flags, and a flag --<name>-<flag> for each.
	Tuning *Tuning
	Gates  []Gate
	// StrictFlags makes it an error to give one of its flags without the role.
	StrictFlags bool
	// New binds the role's flags. It is called once in a process, whether or not the role runs.
	New func(flags *Flags) Role
}

// Role is a role with its flags. Both methods are called again whenever the driver's capabilities change.
type Role interface {
	// Needs says which of the Spec's permissions apply.
	Needs(facts Facts) Needs
	// Start prepares what outlives the role's terms, before the caches run. It returns what to do in each term.
	// It is also called for a role that is off for lack of a permission, which gets no term, and whose forbidden caches stay empty.
	Start(env *Env) (lead func(*Term), err error)
}

// Retuner is a Role whose own flags bear on its Tuning. Retune is called once, after the shared flags have been read.
type Retuner interface {
	Retune(tuning *Tuning)
}

// Needs is what a role's permissions depend on.
type Needs struct {
	// Conditions holds those of the role's own that are checked at the start.
	Conditions map[Condition]bool
	// WorkNamespace is where its permissions InWorkNamespace apply.
	WorkNamespace string
	// Idle, if set, is why the role has nothing to do. It then takes no Lease, and needs no permission.
	Idle string
}

// NodePolicy is what becomes of a role under --node-deployment.
type NodePolicy int

const (
	// NeverOnNode makes it an error to ask for the role.
	NeverOnNode NodePolicy = iota
	// OnNodeIfNamed runs it only if --controllers names it.
	OnNodeIfNamed
	// AlsoOnNode makes no difference.
	AlsoOnNode
)

// Journal describes a role's journal. Its permissions follow from this.
type Journal struct {
	journal.Kind
	// Without is what is lost without those permissions.
	Without string
	// Required makes them essential under --journal=required.
	Required bool
}

// Guard is asked before any role destroys a volume, also in a process where its own role does not run.
type Guard struct {
	// Permissions go to each role that Destroys.
	Permissions []Permission
	// New returns the reason. If the role runs, its Start finds the result in Env.Guard.
	New func(env GuardEnv) inuse.Reason
}

// Upstream is one of upstream's sidecars, as `kubectl outrigger migrate` reads it.
// Its image and its program are named as Program says, or external-<role>.
type Upstream struct {
	// Flags are those that it has beyond UpstreamFlags.
	Flags FlagNames
	// Aliases maps its own names of the flags in Tuning to theirs.
	Aliases map[string]string
	// StopsAtWord says that its parser ignores all that follows an argument which is no flag.
	StopsAtWord bool
	// ReadsKubeconfigVariable says that KUBECONFIG beats its --kubeconfig.
	ReadsKubeconfigVariable bool
	// OldDefaults are those that its releases have changed.
	OldDefaults []OldDefault
	// NotCombined says that upstream's csi-sidecars does not have it.
	NotCombined bool
	// KeptFor, if set, is a boolean flag for work that the role does not do. A migration leaves a container alone that has it on.
	KeptFor string
}

// OldDefault is the value that a flag had by default before a release. For feature-gates it is one gate.
type OldDefault struct {
	Flag, Value         string
	Before, BeforeMinor int
}

// Aliases returns those of the role's upstream twin, if it has one.
func (s Spec) Aliases() map[string]string {
	if s.Upstream == nil {
		return nil
	}
	return s.Upstream.Aliases
}

// List is every role that a binary has. Its order is that of the flags, the docs and the election.
type List []Spec

// Names returns the names of the roles that match.
func (l List) Names(match func(Spec) bool) []string {
	var names []string
	for _, spec := range l {
		if match(spec) {
			names = append(names, spec.Name)
		}
	}
	return names
}

// Any matches every role.
func Any(Spec) bool { return true }

// IsDefault reports whether a role runs unless --controllers is given.
func IsDefault(spec Spec) bool { return spec.Default }

// HasUpstream reports whether a role replaces one of upstream's sidecars.
func HasUpstream(spec Spec) bool { return spec.Upstream != nil }

// IsCombinable reports whether upstream's csi-sidecars can do a role's work, on its own Lease.
func IsCombinable(spec Spec) bool { return spec.Upstream != nil && !spec.Upstream.NotCombined }

// IsInAll reports whether --controllers=all means a role too.
func IsInAll(spec Spec) bool { return !spec.OptIn }

// Named returns a role's Spec, if there is one of that name.
func (l List) Named(name string) (Spec, bool) {
	for _, spec := range l {
		if spec.Name == name {
			return spec, true
		}
	}
	return Spec{}, false
}

// Permissions returns all that a role may ask for: its own, its journal's, every role's, and those of the others' guards.
func (l List) Permissions(spec Spec) []Permission {
	all := slices.Concat([]Permission{writeEvents()}, spec.Permissions, spec.JournalPermissions(), holdLease())
	if !spec.NoVolumeMessage {
		all = slices.Insert(all, 0, WriteVolumeStatus())
	}
	for _, other := range l {
		if spec.Destroys && other.Guard != nil {
			all = append(all, other.Guard.Permissions...)
		}
	}
	return all
}

// Validate finds what would let two roles, or a role and its upstream twin, get in each other's way.
func (l List) Validate() error {
	const driver = "csi.example.com"
	owners := map[string]string{}
	for _, spec := range l {
		if spec.Name == "" || spec.Lease == nil || spec.New == nil {
			return fmt.Errorf("role %q needs a Name, a Lease and New", spec.Name)
		}
		if spec.Upstream != nil && strings.HasPrefix(spec.Lease(driver), "outrigger-") {
			return fmt.Errorf("role %s needs upstream's Lease, or the two would work at once", spec.Name)
		}
		owned := []string{"the name " + spec.Name, "the Lease " + spec.Lease(driver)}
		if spec.Journal != nil {
			owned = append(owned, "the journal "+spec.Journal.ConfigMap(driver, ""))
		}
		for _, thing := range owned {
			if other, taken := owners[thing]; taken {
				return fmt.Errorf("roles %s and %s both have %s", other, spec.Name, thing)
			}
			owners[thing] = spec.Name
		}
	}
	return nil
}

// Permission is one RBAC rule that a role may need.
type Permission struct {
	Group, Resource string
	// Verbs are separated by spaces.
	Verbs string
	In    Place
	// Object, if set, limits the rule to one name. The node is empty except under --node-deployment.
	Object func(driver, node string) string
	// When lists the conditions that must all hold for the role to need it.
	When []Condition

	Need Need
	// Without is what is lost without a permission that is not Essential.
	Without string
	// Cached keeps the shared cache of this resource, if the permission is needed and granted.
	Cached bool
	// BeyondUpstream says that the manifests of upstream's sidecar may lack it. It only marks the rule as new in the docs.
	BeyondUpstream bool
	// OrLease marks a rule for a journal's ConfigMap. With the same verbs on the journal's Lease, only WithLease is lost.
	OrLease bool
}

// WithLease takes the place of Without for a permission that a Lease stands in for.
const WithLease = "the journal is kept in a Lease, which holds fewer records"

// Need says what the start does about a missing permission.
type Need int

const (
	// Essential keeps the role off until it is granted.
	Essential Need = iota
	// Optional gives a warning in the log.
	Optional
	// OnDemand is not checked. Only some objects need it, and each of them says so.
	OnDemand
)

// Place is where a permission applies.
type Place string

// The places.
const (
	InCluster Place = ""
	// InOwnNamespace is the journals' namespace.
	InOwnNamespace   Place = "own"
	InLeaseNamespace Place = "leases"
	// InWorkNamespace is Needs.WorkNamespace. In the chart it is the value <role>.namespace, or else the release's.
	InWorkNamespace Place = "work"
	// WhereSecretsAre is the whole cluster, unless the chart's values name namespaces.
	WhereSecretsAre Place = "secrets"
)

// Condition is something that a permission depends on. A role's own is named after the chart's value that turns it on.
type Condition string

// The conditions that every role can use.
const (
	// DriverPublishes is the capability PUBLISH_UNPUBLISH_VOLUME. The chart cannot know, and takes it to hold.
	DriverPublishes Condition = "driverPublishes"
	// Elected is --leader-election.
	Elected Condition = "elected"
	// Journaled is any --journal but off.
	Journaled Condition = "journaled"
	// NotOnNode is the absence of --node-deployment.
	NotOnNode Condition = "notOnNode"
)

// Applies reports whether all of the permission's conditions hold.
func (p Permission) Applies(holds func(Condition) bool) bool {
	return !slices.ContainsFunc(p.When, func(condition Condition) bool { return !holds(condition) })
}

// WriteVolumeStatus is every role's permission for its line of a PV's message.
func WriteVolumeStatus() Permission {
	return Permission{
		Resource: "persistentvolumes/status", Verbs: "patch",
		Need: Optional, Without: "no status message on PVs", BeyondUpstream: true,
	}
}

// ReadSecrets is for a role whose calls carry Secrets.
func ReadSecrets() Permission {
	return Permission{
		Resource: "secrets", Verbs: "get", In: WhereSecretsAre, When: []Condition{"rbac.secrets.enabled"},
		Need: OnDemand, Without: "no class or PV can name a Secret",
	}
}

func writeEvents() Permission {
	return Permission{Resource: "events", Verbs: "create patch", Need: Optional, Without: "no events", BeyondUpstream: true}
}

func holdLease() []Permission {
	hold := Permission{
		Group: coordinationv1.GroupName, Resource: "leases", Verbs: "get create update",
		In: InLeaseNamespace, When: []Condition{Elected}, BeyondUpstream: true,
	}
	watch := hold
	watch.Verbs, watch.Need, watch.Without = "list watch", OnDemand, "a standby polls the Lease"
	return []Permission{hold, watch}
}

// JournalPermissions are those for the role's own journal.
func (s Spec) JournalPermissions() []Permission {
	if s.Journal == nil {
		return nil
	}
	// RBAC cannot limit create by name.
	create := Permission{
		Resource: "configmaps", Verbs: "create", In: InOwnNamespace, When: []Condition{Journaled},
		Need: Optional, Without: s.Journal.Without, BeyondUpstream: true, OrLease: true,
	}
	if s.NeededIf != "" {
		create.When = append(create.When, s.NeededIf)
	}
	write := create
	write.Verbs, write.Object = "get update", s.Journal.ConfigMap
	return []Permission{create, write}
}
