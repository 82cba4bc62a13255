package resize

import (
	"context"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const (
	// whenResizable holds for a driver whose controller expands or modifies volumes, and whenModifiable for the second kind.
	whenResizable  role.Condition = "driverResizes"
	whenModifiable role.Condition = "driverModifies"
	whenNamespaces role.Condition = "provisioner.namespaceTokens"
)

const defaultTimeout = 10 * time.Second

func gateRecovery() role.Gate { return role.Gate{Name: "RecoverVolumeExpansionFailure", Default: true} }
func gateAnnotate() role.Gate {
	return role.Gate{Name: "AnnotateFsResize", Default: true, Stage: "AllBeta"}
}
func gateAttributes() role.Gate { return role.Gate{Name: "VolumeAttributesClass", Default: true} }

// Spec describes the resizer.
func Spec() role.Spec {
	return role.Spec{
		Name:     wellknown.RoleResizer,
		NeededIf: whenResizable,
		Lease:    func(driver string) string { return wellknown.LeaseName(wellknown.RoleResizer, driver) },
		Permissions: []role.Permission{
			{Resource: "persistentvolumes", Verbs: "get list watch patch", Cached: true},
			{Resource: "persistentvolumeclaims", Verbs: "get list watch"},
			{Resource: "persistentvolumeclaims/status", Verbs: "patch"},
			{
				Group: storagev1.GroupName, Resource: "volumeattachments", Verbs: "list watch", When: []role.Condition{role.DriverPublishes},
				Need: role.Optional, Without: "an offline expansion does not notice the detach", Cached: true, BeyondUpstream: true,
			},
			{
				Group: storagev1.GroupName, Resource: "volumeattributesclasses", Verbs: "get",
				Need: role.OnDemand, Without: "no claim can change its VolumeAttributesClass", BeyondUpstream: true,
			},
			{
				Group: storagev1.GroupName, Resource: "storageclasses", Verbs: "list watch", When: []role.Condition{whenModifiable},
				Need: role.Optional, Without: "mutable class keys are set once, and do not follow their labels", Cached: true, BeyondUpstream: true,
			},
			{
				Resource: "namespaces", Verbs: "list watch", When: []role.Condition{whenNamespaces},
				Need: role.OnDemand, Without: "mutable class keys do not follow a namespace's labels", BeyondUpstream: true,
			},
			role.ReadSecrets(),
		},
		Upstream: &role.Upstream{
			Flags:       "extra-modify-metadata? handle-volume-inuse-error? master modify-timeout resize-timeout resync-period workers",
			Aliases:     map[string]string{"workers": "worker-threads", "resync-period": "resync"},
			StopsAtWord: true,
		},
		Tuning: &role.Tuning{
			Timeout: defaultTimeout, Resync: 10 * time.Minute, Workers: 10, Backoff: role.DefaultBackoff(),
			Lacks: "default-fstype extra-create-metadata",
		},
		Gates:       []role.Gate{gateRecovery(), gateAnnotate(), gateAttributes()},
		StrictFlags: true,
		New:         newRole,
	}
}

// options are the resizer's own flags.
type options struct {
	awaitDetach, extraMetadata   bool
	expandTimeout, modifyTimeout time.Duration
	flags                        *role.Flags
}

func newRole(f *role.Flags) role.Role {
	o := &options{flags: f}
	f.BoolVar(&o.awaitDetach, "handle-volume-inuse-error", true,
		"When a driver that expands only offline refuses an attached volume, wait for its detach and do not call again.")
	f.BoolVar(&o.extraMetadata, "extra-modify-metadata", false, "Send the claim's name and namespace and the PV's name with each change.")
	f.DurationVar(&o.expandTimeout, "resize-timeout", defaultTimeout, "Time limit of one expansion. A --timeout for the resizer beats it.")
	f.DurationVar(&o.modifyTimeout, "modify-timeout", defaultTimeout, "The same for one change of attributes class.")
	f.Positive("resize-timeout", "modify-timeout")
	return o
}

// Retune gives the role the longer of its two time limits, by which its waits for a late call go.
func (o *options) Retune(tuning *role.Tuning) {
	if o.flags.Changed("timeout") || o.flags.Changed(wellknown.RoleResizer+"-timeout") {
		o.expandTimeout, o.modifyTimeout = tuning.Timeout, tuning.Timeout
	}
	tuning.Timeout = max(o.expandTimeout, o.modifyTimeout)
}

func (*options) Needs(facts role.Facts) role.Needs {
	able := facts.Driver.Capabilities
	return role.Needs{Conditions: map[role.Condition]bool{whenResizable: able.Expand || able.Modify, whenModifiable: able.Modify}}
}

func (o *options) Start(env *role.Env) (func(*role.Term), error) {
	cached := env.Cluster.AddClaimCache(hasWork)
	env.Waiting = (&claims{cluster: env.Cluster, cache: cached}).waiting
	return func(term *role.Term) { newResizer(env, o, cached, o.timed(term.Driver)).run(term) }, nil
}

// timedClient has one time limit for changes of class, and another for all other calls.
type timedClient struct {
	driver.Client
	modifying driver.Client
}

func (o *options) timed(client driver.Client) timedClient {
	timed := timedClient{client, client}
	timed.Timeout, timed.modifying.Timeout = o.expandTimeout, o.modifyTimeout
	return timed
}

func (c timedClient) Modify(ctx context.Context, request *csi.ControllerModifyVolumeRequest) error {
	return c.modifying.Modify(ctx, request)
}
