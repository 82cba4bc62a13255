package attach

import (
	"sync/atomic"
	"time"

	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/controller/attach/vanished"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func gateErrorCodes() role.Gate {
	return role.Gate{Name: "MutableCSINodeAllocatableCount", Default: true, Stage: "AllBeta"}
}

// Spec describes the attacher.
func Spec() role.Spec {
	return role.Spec{
		Name:     wellknown.RoleAttacher,
		Default:  true,
		NeededIf: role.DriverPublishes,
		OnNode:   role.OnNodeIfNamed,
		Lease:    func(driver string) string { return wellknown.LeaseName(wellknown.RoleAttacher, driver) },
		// It is not Required, because manifests that set --journal=required can lack its rules.
		Journal: &role.Journal{
			Kind: journal.Kind{
				ConfigMap: wellknown.AttacherJournalName,
				Label:     wellknown.RoleAttacher,
				// Its few workers each wait for a commit, so a longer gap would bound the rate of attaches.
				MaxCommitGap: 20 * time.Millisecond,
				FailureMessage: "Cannot use the attacher's journal; " +
					"if that lasts, attaching goes on without it and a crash can leave a volume attached",
			},
			Without: "no journal for the attacher, so a crash can leave a volume attached",
		},
		Permissions: permissions(),
		Guard: &role.Guard{
			New: vanished.NewReader,
			Permissions: []role.Permission{{
				Resource: "configmaps", Verbs: "get", In: role.InOwnNamespace, Object: wellknown.AttacherJournalName,
				When: []role.Condition{role.Journaled, role.DriverPublishes}, BeyondUpstream: true, OrLease: true,
				Need: role.Optional, Without: "a deletion cannot wait for a detach that only the attacher's journal knows of",
			}},
		},
		Upstream: &role.Upstream{
			Flags:       "max-entries max-grpc-log-length reconcile-sync resync",
			StopsAtWord: true,
			OldDefaults: []role.OldDefault{{Flag: "default-fstype", Value: "ext4", Before: 4}},
		},
		Tuning: &role.Tuning{
			Timeout: 15 * time.Second, Resync: 10 * time.Minute, Workers: 10, Backoff: role.DefaultBackoff(),
			Lacks: "extra-create-metadata",
		},
		Gates: []role.Gate{gateErrorCodes()},
		New:   newRole,
	}
}

func permissions() []role.Permission {
	const storage = storagev1.GroupName
	publishes := []role.Condition{role.DriverPublishes}
	return []role.Permission{
		{Group: storage, Resource: "volumeattachments", Verbs: "get list watch patch", Cached: true},
		{Group: storage, Resource: "volumeattachments/status", Verbs: "patch"},
		{Resource: "persistentvolumes", Verbs: "get list watch patch", When: publishes, Cached: true},
		{Group: storage, Resource: "csinodes", Verbs: "list watch", When: publishes, Cached: true},
		{
			Group: storage, Resource: "csinodes", Verbs: "get", When: publishes,
			Need: role.OnDemand, Without: "an attach to a new node can fail until the cache shows its CSINode",
		},
		{
			Resource: "nodes", Verbs: "list watch", When: publishes, Cached: true, BeyondUpstream: true,
			Need: role.Optional, Without: "a mounted volume can be detached",
		},
		{
			Resource: "nodes", Verbs: "get", When: publishes, BeyondUpstream: true,
			Need: role.Optional, Without: "the check for a mount can go by a cache that is behind",
		},
		role.ReadSecrets(),
	}
}

// options are the attacher's own flags.
type options struct {
	publishesPerNode, maxRepairs int
	reconcileSync                time.Duration
	maxEntries                   int32
}

func newRole(f *role.Flags) role.Role {
	o := &options{}
	f.IntVar(&o.publishesPerNode, "max-publishes-per-node", 0, "Most publishes at once to one node. 0 is no limit.")
	f.DurationVar(&o.reconcileSync, "reconcile-sync", time.Minute, "How often to compare the attachments with ListVolumes. 0 is never.")
	f.Int32Var(&o.maxEntries, "max-entries", 0, "Page size of ListVolumes. 0 leaves it to the driver.")
	f.IntVar(&o.maxRepairs, "reconcile-max-repairs", 100, "Most lost attachments to repair in one pass. 0 is no limit.")
	return o
}

func (*options) Needs(role.Facts) role.Needs { return role.Needs{} }

func (o *options) Start(env *role.Env) (func(*role.Term), error) {
	var running atomic.Pointer[attacher]
	registerMetrics(env, &running)
	keepSecrets(env.Cluster, settingOf(env))
	env.Waiting = func() []report.Subject { return waiting(env.Cluster, settingOf(env)) }
	return func(term *role.Term) {
		a := newAttacher(env, o, term.Journal, term.Driver)
		running.Store(a)
		defer running.Store(nil)
		a.run(env, term)
	}, nil
}
