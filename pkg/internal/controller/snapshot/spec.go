package snapshot

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// The snapshotter's own conditions.
const (
	whenDriverSnapshots role.Condition = "driverSnapshots"
	whenGroups          role.Condition = "snapshotter.groups"
)

func gateGroups() role.Gate { return role.Gate{Name: "CSIVolumeGroupSnapshot", Default: true} }

// Spec describes the snapshotter.
func Spec() role.Spec {
	return role.Spec{
		Name:     wellknown.RoleSnapshotter,
		NeededIf: whenDriverSnapshots,
		OnNode:   role.AlsoOnNode,
		Lease:    func(driver string) string { return wellknown.LeaseName(wellknown.RoleSnapshotter, driver) },
		Permissions: append([]role.Permission{
			{Group: snapshotv1.GroupName, Resource: "volumesnapshotcontents", Verbs: "get list watch patch"},
			{Group: snapshotv1.GroupName, Resource: "volumesnapshotcontents/status", Verbs: "patch"},
			{Group: snapshotv1.GroupName, Resource: "volumesnapshotclasses", Verbs: "get list watch"},
			{
				Group: snapshotv1.GroupName, Resource: "volumesnapshots", Verbs: "get", Need: role.OnDemand,
				Without: "a copy of a retained content holds up its snapshot's deletion even after its VolumeSnapshot is gone",
			},
			{
				Group: snapshotv1.GroupName, Resource: "volumesnapshotcontents", Verbs: "create delete", Need: role.OnDemand,
				Without: "a deleted VolumeSnapshot and its namespace stay until its delete-after period ends",
			},
			role.ReadSecrets(),
		}, groupPermissions()...),
		Guard: &role.Guard{New: newGuard},
		Upstream: &role.Upstream{
			Flags: `extra-create-metadata? groupsnapshot-name-prefix groupsnapshot-name-uuid-length node-deployment?
				resync-period snapshot-name-prefix snapshot-name-uuid-length`,
			Aliases:     map[string]string{"resync-period": "resync"},
			StopsAtWord: true,
			OldDefaults: []role.OldDefault{{Flag: "feature-gates", Value: "CSIVolumeGroupSnapshot=false", Before: 8, BeforeMinor: 7}},
		},
		Tuning: &role.Tuning{
			Timeout: time.Minute, Resync: 15 * time.Minute, Workers: 10, Backoff: role.DefaultBackoff(), Lacks: "default-fstype",
		},
		Gates:           []role.Gate{gateGroups()},
		StrictFlags:     true,
		NoVolumeMessage: true,
		New:             newRole,
	}
}

func groupPermissions() []role.Permission {
	rule := func(resource, verbs string) role.Permission {
		return role.Permission{
			Group: groupv1.GroupName, Resource: resource, Verbs: verbs, When: []role.Condition{whenGroups},
			Need: role.Optional, Without: "no group snapshots",
		}
	}
	return []role.Permission{
		rule("volumegroupsnapshotcontents", "get list watch patch"),
		rule("volumegroupsnapshotcontents/status", "patch"),
		rule("volumegroupsnapshotclasses", "get"),
	}
}

// naming is how the name that the driver gets is made from a UID.
type naming struct {
	prefix string
	length int
}

// maxPrefix keeps a name within CSI's 128 bytes.
const maxPrefix = 128 - len("-00000000-0000-0000-0000-000000000000")

func (n *naming) nameOf(c *content) string {
	return translate.VolumeName(n.prefix, n.length, c.snapshot.UID, 0)
}

func (n *naming) bind(f *role.Flags, word, what string) {
	prefix, length := word+"-name-prefix", word+"-name-uuid-length"
	f.StringVar(&n.prefix, prefix, word, "Start of the name of each "+what+" in the backend.")
	f.IntVar(&n.length, length, -1, "Characters of its UID in that name. -1 is all of it.")
	f.MayBeNegative(length)
	f.Check(func() error {
		if n.prefix == "" || len(n.prefix) > maxPrefix {
			return fmt.Errorf("--%s has %d bytes; it must have from 1 to %d", prefix, len(n.prefix), maxPrefix)
		}
		if n.length != -1 && (n.length < 1 || n.length > 32) {
			return fmt.Errorf("--%s is %d; it must be -1, or from 1 to 32", length, n.length)
		}
		return nil
	})
}

// options are the snapshotter's own flags.
type options struct{ single, group naming }

func newRole(f *role.Flags) role.Role {
	o := &options{}
	o.single.bind(f, "snapshot", "snapshot")
	o.group.bind(f, "groupsnapshot", "group snapshot")
	return o
}

func (*options) Needs(facts role.Facts) role.Needs {
	return role.Needs{Conditions: map[role.Condition]bool{
		whenDriverSnapshots: facts.Driver.Capabilities.Snapshot,
		whenGroups:          facts.Gates.Enabled(gateGroups()),
	}}
}

func (o *options) Start(env *role.Env) (func(*role.Term), error) {
	singles := newSingles(scope{cluster: env.Cluster}, o.single)
	singles.canLookUp = env.Driver.Capabilities.ListSnapshots
	if !env.Driver.Capabilities.Snapshot {
		singles.unable = fmt.Errorf("driver %s has no snapshots: it lacks the capability CREATE_DELETE_SNAPSHOT", env.Driver.Name)
		klog.Background().Info("The snapshotter is off: the driver lacks the capability CREATE_DELETE_SNAPSHOT")
	}
	singles.classes = cluster.AddCache(env.Cluster, cache.Source[class]{
		Client: env.Cluster.Client.CoreV1().RESTClient(), CustomAPI: snapshotv1.SchemeGroupVersion.String(), Resource: "volumesnapshotclasses",
	})
	all := []*kind{singles}
	var groups *kind
	if env.Granted(groupPermissions()...) {
		groups = newGroups(scope{cluster: env.Cluster}, o.group)
		all = append(all, groups)
	}
	// These go by the caches, so that they also hold before the term begins.
	for _, k := range all {
		k.singles, k.groups = singles, groups
		env.InUse.Add(inuse.LocalReason(k.needsSource))
		for _, each := range k.stores {
			cluster.KeepSecrets(env.Cluster, each, (*content).secret)
		}
	}
	env.Waiting = func() []report.Subject { return waiting(all, env.Cluster.Scope.Node) }
	env.InUse.Dependents.Add(inuse.LocalReason(singles.snapshotsOf))
	var leads atomic.Bool
	env.Registry.MustRegister(trashGauge(singles, env.Cluster.Scope.Node, &leads))
	return func(term *role.Term) {
		leads.Store(true)
		defer leads.Store(false)
		var running sync.WaitGroup
		defer running.Wait()
		for _, k := range all {
			running.Go(func() { newSnapshotter(env, k, k.backend(term.Driver)).run(term) })
		}
	}, nil
}

// guard keeps the source of a snapshot in doubt, for a provisioner whose snapshotter is another process. It watches just the
// contents with the label, so a deletion costs no request. The sidecars of a pod share their permissions, so it asks for none:
// it watches what it may.
type guard struct {
	cluster *cluster.Cluster
	// reasons is filled just before loaded is closed.
	reasons inuse.Reasons
	loaded  chan struct{}
}

func newGuard(env role.GuardEnv) inuse.Reason {
	g := &guard{cluster: env.Cluster, loaded: make(chan struct{})}
	if env.Driver.Capabilities.Snapshot && env.Host.Runs(wellknown.RoleProvisioner) && !env.Host.Runs(wellknown.RoleSnapshotter) {
		env.Go(g.run)
	} else {
		close(g.loaded)
	}
	return g
}

func (g *guard) run(ctx context.Context) {
	var watches sync.WaitGroup
	defer watches.Wait()
	permitted, err := g.permittedKinds(ctx)
	for err != nil && syncx.Sleep(ctx, time.Second) {
		permitted, err = g.permittedKinds(ctx)
	}
	var stores []store
	for _, k := range permitted {
		for _, each := range k.stores {
			stores = append(stores, each)
			watches.Go(func() { each.Run(ctx) })
		}
	}
	if err != nil || awaitLists(ctx, stores) != nil {
		return
	}
	for _, k := range permitted {
		g.reasons.Add(inuse.LocalReason(k.needsSource))
	}
	close(g.loaded)
}

// listPatience is limited, because a broken CRD must not stop the deletion of volumes.
const listPatience = 30 * time.Second

// awaitLists does not stop at Loaded, since a cache of a CRD counts as loaded once its first list has failed.
func awaitLists(ctx context.Context, stores []store) error {
	patient, cancel := context.WithTimeout(ctx, listPatience)
	defer cancel()
	started := time.Now()
	for _, each := range stores {
		if err := cache.WaitLoaded(ctx, each); err != nil {
			return err
		}
		each.CatchUp(patient, started)
	}
	return ctx.Err()
}

func (g *guard) permittedKinds(ctx context.Context) (permitted []*kind, _ error) {
	verbs := []string{"list", "watch"}
	singles := cluster.Rule{Group: snapshotv1.GroupName, Resource: "volumesnapshotcontents", Verbs: verbs}
	groups := cluster.Rule{Group: groupv1.GroupName, Resource: "volumegroupsnapshotcontents", Verbs: verbs}
	access, err := cluster.Review(ctx, g.cluster.Client, []cluster.Rule{singles, groups})
	if err != nil {
		return nil, err
	}
	inDoubt := scope{cluster: g.cluster, onlyInDoubt: true}
	if access.Has(singles) {
		permitted = append(permitted, newSingles(inDoubt, naming{}))
	}
	if access.Has(groups) {
		permitted = append(permitted, newGroups(inDoubt, naming{}))
	}
	return permitted, nil
}

// Known implements inuse.Reason.
func (g *guard) Known(volume string) *inuse.Use { return g.reasons.Known(volume) }

// Confirm implements inuse.Reason.
func (g *guard) Confirm(ctx context.Context, volume string, _ time.Time) (*inuse.Use, error) {
	select {
	case <-g.loaded:
		return g.Known(volume), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}
