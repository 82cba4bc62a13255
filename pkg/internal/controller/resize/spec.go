package resize

import (
	"time"

	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// whenResizable holds for a driver whose controller expands or modifies volumes.
const whenResizable role.Condition = "driverResizes"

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
			role.ReadSecrets(),
		},
		Upstream: &role.Upstream{
			Flags:       "extra-modify-metadata? handle-volume-inuse-error? master resync-period workers",
			Aliases:     map[string]string{"workers": "worker-threads", "resync-period": "resync"},
			StopsAtWord: true,
		},
		Tuning: &role.Tuning{
			Timeout: 10 * time.Second, Resync: 10 * time.Minute, Workers: 10, Backoff: role.DefaultBackoff(),
			Lacks: "default-fstype extra-create-metadata",
		},
		Gates:       []role.Gate{gateRecovery(), gateAnnotate(), gateAttributes()},
		StrictFlags: true,
		New:         newRole,
	}
}

// options are the resizer's own flags.
type options struct {
	awaitDetach, extraMetadata bool
}

func newRole(f *role.Flags) role.Role {
	o := &options{}
	f.BoolVar(&o.awaitDetach, "handle-volume-inuse-error", true,
		"When a driver that expands only offline refuses an attached volume, wait for its detach and do not call again.")
	f.BoolVar(&o.extraMetadata, "extra-modify-metadata", false, "Send the claim's name and namespace and the PV's name with each change.")
	return o
}

func (*options) Needs(facts role.Facts) role.Needs {
	able := facts.Driver.Capabilities
	return role.Needs{Conditions: map[role.Condition]bool{whenResizable: able.Expand || able.Modify}}
}

func (o *options) Start(env *role.Env) (func(*role.Term), error) {
	cached := env.Cluster.AddClaimCache(hasWork)
	env.Waiting = (&claims{cluster: env.Cluster, cache: cached}).waiting
	return func(term *role.Term) { newResizer(env, o, cached, term.Driver).run(term) }, nil
}
