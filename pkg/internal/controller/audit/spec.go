package audit

import (
	"cmp"
	"context"
	"time"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const intervalFlag = "audit-interval"

// Spec describes the auditor.
func Spec() role.Spec {
	const noSnapshots = "no audit of snapshots"
	return role.Spec{
		Name:       wellknown.RoleAuditor,
		OptIn:      true,
		TurnedOnBy: intervalFlag,
		OnNode:     role.AlsoOnNode,
		Lease:      func(driver string) string { return wellknown.LeaseName(wellknown.RoleAuditor, driver) },
		Permissions: []role.Permission{
			{Resource: "persistentvolumes", Verbs: "list watch", Cached: true},
			{Resource: "persistentvolumeclaims", Verbs: "get"},
			{
				Group: storagev1.GroupName, Resource: "volumeattachments", Verbs: "list watch",
				When: []role.Condition{role.DriverPublishes}, Cached: true,
			},
			{Resource: "configmaps", Verbs: "create", In: role.InOwnNamespace},
			{Resource: "configmaps", Verbs: "get update", In: role.InOwnNamespace, Object: wellknown.AuditName},
			readJournal(wellknown.JournalName),
			readJournal(wellknown.AttacherJournalName),
			{Resource: "events", Verbs: "list", Need: role.OnDemand, Without: "the report lacks what Outrigger gave up"},
			{Group: snapshotv1.GroupName, Resource: "volumesnapshotcontents", Verbs: "list", Need: role.OnDemand, Without: noSnapshots},
			{Group: groupv1.GroupName, Resource: "volumegroupsnapshotcontents", Verbs: "list", Need: role.OnDemand, Without: noSnapshots},
		},
		NoVolumeMessage: true,
		Tuning: &role.Tuning{
			Timeout: time.Minute,
			Lacks:   "worker-threads retry-interval-start retry-interval-max resync default-fstype extra-create-metadata",
		},
		New: newRole,
	}
}

func readJournal(name func(driver, node string) string) role.Permission {
	return role.Permission{
		Resource: "configmaps", Verbs: "get", In: role.InOwnNamespace, Object: name, When: []role.Condition{role.Journaled},
		Need: role.Optional, Without: "the audit can report slow work as a finding", OrLease: true,
	}
}

// options are the auditor's own flags.
type options struct {
	interval time.Duration
	pageSize int32
}

func newRole(f *role.Flags) role.Role {
	o := &options{}
	f.DurationVar(&o.interval, intervalFlag, 0,
		"How often to compare the backend with the cluster. It turns the auditor on. With the auditor in --controllers, 0 means an hour.")
	f.Int32Var(&o.pageSize, "audit-page-size", 500, "Entries to ask for in each page of the audit's lists. 0 leaves it to the driver.")
	return o
}

func (*options) Needs(role.Facts) role.Needs { return role.Needs{} }

func (o *options) Start(env *role.Env) (func(*role.Term), error) {
	chosen := options{interval: cmp.Or(o.interval, time.Hour), pageSize: o.pageSize}
	m := newMetrics(env.Registry)
	return func(term *role.Term) {
		defer m.reset()
		term.Run(role.Plan{Loops: []func(context.Context){newAuditor(env, term, chosen, m).run}})
	}, nil
}
