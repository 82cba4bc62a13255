package provision

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/capacity"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/library"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/plan"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/reclaim"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// The provisioner's own conditions.
const (
	whenTopology       role.Condition = "provisioner.topology"
	whenSnapshots      role.Condition = "provisioner.snapshots"
	whenCrossNamespace role.Condition = "provisioner.crossNamespaceSources"
	whenAttributes     role.Condition = "provisioner.volumeAttributesClasses"
	whenNamespaces     role.Condition = "provisioner.namespaceTokens"
)

func gateCrossNamespace() role.Gate {
	return role.Gate{Name: "CrossNamespaceVolumeDataSource", Stage: "AllAlpha"}
}
func gateAttributes() role.Gate { return role.Gate{Name: "VolumeAttributesClass", Default: true} }

// Spec describes the provisioner.
func Spec() role.Spec {
	return role.Spec{
		Name:    wellknown.RoleProvisioner,
		Default: true,
		OnNode:  role.AlsoOnNode,
		Lease:   func(driver string) string { return wellknown.LeaseName(wellknown.RoleProvisioner, driver) },
		Journal: &role.Journal{
			Kind: journal.Kind{
				ConfigMap:      wellknown.JournalName,
				Label:          "true",
				MaxCommitGap:   160 * time.Millisecond,
				FailureMessage: "Cannot use the journal; no volume is created until that is over",
			},
			Without:  "NO JOURNAL, so a crash can leak a volume",
			Required: true,
		},
		Permissions: slices.Concat(permissions(), permissionsOnDemand(), capacity.Permissions()),
		Destroys:    true,
		Upstream: &role.Upstream{
			Flags: `capacity-for-immediate-binding? capacity-ownerref-level capacity-poll-interval capacity-threads
				cloning-protection-threads controller-publish-readonly? enable-capacity? enable-pprof? extra-create-metadata?
				immediate-topology? kube-api-capacity-burst kube-api-capacity-qps master node-deployment?
				node-deployment-base-delay node-deployment-immediate-binding? node-deployment-max-delay
				prevent-volume-mode-conversion? snapshot-orphan-sweep-interval strict-topology? volume-name-prefix
				volume-name-uuid-length`,
			ReadsKubeconfigVariable: true,
			OldDefaults: []role.OldDefault{
				{Flag: "default-fstype", Value: "ext4", Before: 2},
				{Flag: "feature-gates", Value: "Topology=false", Before: 5},
			},
		},
		Tuning: &role.Tuning{Timeout: 10 * time.Second, Resync: 15 * time.Minute, Workers: 100, Backoff: role.DefaultBackoff()},
		Gates:  []role.Gate{gateCrossNamespace(), gateAttributes()},
		New:    newRole,
	}
}

func permissions() []role.Permission {
	const storage = storagev1.GroupName
	// Under --node-deployment the topology comes from the driver.
	watchesNodes := []role.Condition{whenTopology, role.NotOnNode}
	return []role.Permission{
		{Resource: "persistentvolumes", Verbs: "get list watch create delete", Cached: true},
		{Resource: "persistentvolumes", Verbs: "patch", BeyondUpstream: true},
		{Resource: "persistentvolumeclaims", Verbs: "get list watch", Cached: true},
		{
			Resource: "persistentvolumeclaims", Verbs: "update",
			Need: role.Optional, Without: "no cloning, and no handing a claim back to the scheduler",
		},
		{Group: storage, Resource: "storageclasses", Verbs: "list watch", Cached: true},
		{Group: storage, Resource: "volumeattachments", Verbs: "list watch", When: []role.Condition{role.DriverPublishes}, Cached: true},
		{Group: storage, Resource: "csinodes", Verbs: "list watch", When: watchesNodes, Cached: true},
		{Resource: "nodes", Verbs: "list watch", When: watchesNodes, Cached: true},
		{
			Resource: "nodes", Verbs: "get", When: watchesNodes,
			Need: role.Optional, Without: "a selected node that is gone is noticed late",
		},
		{
			Resource: "events", Verbs: "list", BeyondUpstream: true,
			Need: role.Optional, Without: "without election, recovered volumes are retained",
		},
	}
}

func permissionsOnDemand() []role.Permission {
	snapshots := []role.Condition{whenSnapshots}
	return []role.Permission{
		role.ReadSecrets(),
		{
			Group: cluster.SnapshotGroup, Resource: "volumesnapshots", Verbs: "get list update", When: snapshots,
			Need: role.OnDemand, Without: "no restore from a snapshot",
		},
		{
			Group: cluster.SnapshotGroup, Resource: "volumesnapshotcontents", Verbs: "get", When: snapshots,
			Need: role.OnDemand, Without: "no restore from a snapshot",
		},
		{
			Group: cluster.SnapshotGroup, Resource: "volumesnapshotcontents", Verbs: "list", When: snapshots,
			Need: role.OnDemand, Without: "place-with-source does not find an imported snapshot by its original",
		},
		{
			Group: "gateway.networking.k8s.io", Resource: "referencegrants", Verbs: "list", When: []role.Condition{whenCrossNamespace},
			Need: role.OnDemand, Without: "no data source in another namespace",
		},
		{
			Resource: "namespaces", Verbs: "get", When: []role.Condition{whenNamespaces}, BeyondUpstream: true,
			Need: role.OnDemand, Without: "no namespace tokens in class templates",
		},
		{
			Group: storagev1.GroupName, Resource: "volumeattributesclasses", Verbs: "get", When: []role.Condition{whenAttributes},
			Need: role.OnDemand, Without: "no claim can name a VolumeAttributesClass", BeyondUpstream: true,
		},
	}
}

type provisionerRole struct {
	options  options
	capacity capacity.Options
	// library is made once in a process.
	library *library.Adapter
}

func newRole(flags *role.Flags) role.Role {
	r := &provisionerRole{}
	r.options.bind(flags)
	r.capacity.Bind(flags)
	return r
}

func (r *provisionerRole) Needs(facts role.Facts) role.Needs {
	return role.Needs{
		Conditions:    map[role.Condition]bool{whenTopology: facts.Topology, capacity.WhenEnabled: r.capacity.Enabled(facts)},
		WorkNamespace: capacity.Namespace(facts),
	}
}

func (r *provisionerRole) Start(env *role.Env) (func(*role.Term), error) {
	scope := env.Cluster.Scope
	if r.library == nil {
		r.library = library.New(library.Config{Driver: scope.Driver, InTree: scope.InTree, Workers: env.Tuning.AllWorkers()})
		env.Host.RunForProcess(r.library.Run)
	}
	newPublisher, err := r.capacity.Start(env)
	if err != nil {
		return nil, err
	}
	r.options.plan.CrossNamespace = env.Gates.Enabled(gateCrossNamespace())
	r.options.plan.AttributesClasses = env.Gates.Enabled(gateAttributes())
	reclaim.KeepSecrets(env.Cluster)
	cfg := config{
		env:      env,
		options:  &r.options,
		library:  r.library,
		restores: records.NewRestores(env.Journal, env.GiveUpAfter),
		metrics:  newMetrics(env.Registry, env.Journal.Store != nil),
		pvDefaults: translate.PVDefaults{
			Driver:   scope.Driver,
			Identity: newIdentity(scope),
			Topology: env.Topology,
			Attaches: env.Host.Runs(wellknown.RoleAttacher) && env.Driver.Capabilities.Publish,
		},
	}
	env.InUse.Snapshots.Add(cfg.restores)
	env.Waiting = func() []report.Subject { return waiting(env.Cluster) }
	retained := newRetainedVolumes(env.Cluster, env.Registry)
	return func(term *role.Term) {
		retained.leads.Store(true)
		defer retained.leads.Store(false)
		var parts sync.WaitGroup
		defer parts.Wait()
		onNoRoom := func(string) {}
		if newPublisher != nil {
			publisher := newPublisher(term)
			onNoRoom = publisher.Refresh
			parts.Go(publisher.Run)
		}
		newProvisioner(cfg, term.Journal, term.Driver, onNoRoom).run(term)
	}, nil
}

// newIdentity has upstream's form.
func newIdentity(scope cluster.Scope) string {
	identity := fmt.Sprintf("%d-%d-%s-%s", time.Now().UnixMilli(), rand.N(10000), scope.Driver, scope.Node)
	return strings.TrimSuffix(identity, "-")
}

// options are the provisioner's own flags.
type options struct {
	plan              plan.Options
	naming            records.Naming
	registrationGrace time.Duration
	sourceWorkers     int
	snapshotSweep     time.Duration
	onNode            nodeOptions
}

// nodeOptions are for claims with immediate binding, under --node-deployment.
type nodeOptions struct {
	immediate           bool
	baseDelay, maxDelay time.Duration
}

func (o *options) bind(f *role.Flags) {
	f.BoolVar(&o.plan.Enabled, "enable-dynamic-provisioning", true, "Create volumes for new claims. Attaching and deleting go on without it.")
	f.StringVar(&o.naming.Prefix, "volume-name-prefix", "pvc", "Start of each volume's and PV's name.")
	f.IntVar(&o.naming.Length, "volume-name-uuid-length", -1, "Characters of the claim's UID in that name. -1 is all of it.")
	f.BoolVar(&o.plan.ReadOnly, "controller-publish-readonly", false, "Mark a PV read-only if its only access mode is ReadOnlyMany.")
	f.BoolVar(&o.plan.StrictTopology, "strict-topology", false, "Under late binding, offer the driver only the selected node's topology.")
	f.BoolVar(&o.plan.ImmediateTopology, "immediate-topology", true, "Under immediate binding, offer the driver the topologies of all nodes.")
	f.DurationVar(&o.registrationGrace, "node-registration-grace", 30*time.Second,
		"How long a selected node may take to register the driver, before the claim goes back to the scheduler.")
	f.BoolVar(&o.plan.PreventModeConversion, "prevent-volume-mode-conversion", true,
		"Refuse to restore a snapshot in another volume mode, unless its content allows that.")
	f.IntVar(&o.sourceWorkers, "cloning-protection-threads", 1, "Workers that release data sources.")
	f.DurationVar(&o.snapshotSweep, "snapshot-orphan-sweep-interval", 5*time.Minute,
		"How often to look for snapshots that a crash left held. 0 is never.")
	f.BoolVar(&o.onNode.immediate, "node-deployment-immediate-binding", true,
		"Under --node-deployment, volunteer for claims with immediate binding.")
	f.DurationVar(&o.onNode.baseDelay, "node-deployment-base-delay", 20*time.Second, "Longest random wait before volunteering.")
	f.DurationVar(&o.onNode.maxDelay, "node-deployment-max-delay", time.Minute, "Longest wait before a node without room looks again.")

	f.Positive("cloning-protection-threads", "node-deployment-max-delay")
	f.MayBeNegative("volume-name-uuid-length")
	f.Check(o.checkVolumeName)
}

func (o *options) checkVolumeName() error {
	if n := o.naming.Length; n != -1 && (n < 1 || n > 32) {
		return fmt.Errorf("--volume-name-uuid-length is %d; it must be -1, or from 1 to 32", n)
	}
	if len(validation.IsDNS1123Subdomain(o.naming.Prefix+"-00000000-0000-0000-0000-000000000000")) > 0 {
		return fmt.Errorf("--volume-name-prefix is %q; it must start a PV's name, so use lower-case letters, digits, dashes and dots",
			o.naming.Prefix)
	}
	return nil
}
