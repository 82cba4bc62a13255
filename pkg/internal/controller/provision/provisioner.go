// Package provision is the provisioner. This package takes a waiting claim to its PV:
//
//  1. watch.go queues the claim, and claim.go reconciles it.
//  2. Package plan works out the request, and package records commits it to the journal. No call precedes this.
//  3. pass.go describes the situation, asks decide.go for the next step and takes it:
//     package volume calls the driver, and bind.go makes the PV.
//
// A first try, a retry and a recovery after a crash are all such passes. Package orphan ends the records
// that no claim waits for, and package reclaim takes a PV to its end.
//
// Locks are taken in this order, and none of the third kind while another is held:
//
//  1. A volume's name (records.Book.LockVolume).
//  2. A slot for a call (call.Call.AwaitSlot).
//  3. The marks on PVs (reclaim), a data source (datasource.Protector) or a namespace's events (orphan).
package provision

import (
	"context"
	"strings"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/claimcopy"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/datasource"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/library"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/orphan"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/plan"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/reclaim"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/rival"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/trash"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/turn"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/volume"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// Driver makes a term's calls.
type Driver interface {
	volume.Driver
	reclaim.Driver
	GetCapacity(ctx context.Context, request *csi.GetCapacityRequest) (*csi.GetCapacityResponse, error)
}

// config outlives the provisioner's terms.
type config struct {
	env        *role.Env
	options    *options
	library    *library.Adapter
	metrics    *metrics
	pvDefaults translate.PVDefaults
	restores   *records.Restores
}

// provisioner connects the parts of one term.
type provisioner struct {
	config
	cluster  *cluster.Cluster
	reporter *report.Reporter

	claims    *queue.Queue[string]
	planner   *plan.Planner
	nodes     *nodeSelector
	records   *records.Book
	orphans   *orphan.Controller
	sources   *datasource.Protector
	turns     *turn.Gate
	reclaimer *reclaim.Reclaimer
	rivals    *rival.Watcher
	trash     *trash.Tally
	copies    *claimcopy.Keeper
}

// newProvisioner tells onNoRoom of each class whose backend is out of space.
func newProvisioner(cfg config, stored journal.Config, driver Driver, onNoRoom func(class string)) *provisioner {
	env := cfg.env
	p := &provisioner{config: cfg, cluster: env.Cluster, planner: plan.NewPlanner(env, cfg.options.plan)}
	p.reporter = report.New(env.Report, func(pv *corev1.PersistentVolume) bool { return p.reclaimer.HasWork(pv) })
	claims := &claimReconciler{
		driver: driver, calls: env.Calls(), planner: p.planner, library: cfg.library,
		reporter: p.reporter, metrics: cfg.metrics, enabled: cfg.options.plan.Enabled,
	}
	p.claims = role.NewQueue(env, queue.Config[string]{
		Name: "claims", Reconcile: claims.reconcile, OnError: claims.report, RetryOn: env.Driver.OnChange,
		Group: namespaceOfKey, Class: p.classOfKey,
	})
	warner := &orphan.Warner{Cluster: env.Cluster, Events: p.reporter.Events, Journal: env.Journal.Ref(), GivenUp: cfg.metrics.givenUp}
	p.records = p.newRecords(stored, warner)
	p.nodes = &nodeSelector{config: cfg, driver: driver, events: p.reporter.Events, planner: p.planner}
	p.nodes.full.backoff = env.Tuning.Backoff
	p.sources = datasource.NewProtector(env, p.records.Guard(), cfg.options.sourceWorkers)
	p.turns = turn.NewGate(env.LateCallWait, p.signal)
	p.rivals = rival.NewWatcher(env.Cluster, cfg.pvDefaults.Identity, p.reporter.Events, cfg.metrics.rivals)
	p.trash = trash.NewTally(env.Cluster, cfg.metrics.trash, p.claims.Signal)
	p.copies = claimcopy.NewKeeper(env, p.reporter, p.planner.Settings)
	p.reclaimer = reclaim.New(reclaim.Config{
		Env: env, Driver: driver, Library: cfg.library, Records: p.records.Guard(), Turns: p.turns, OnTurn: p.claims.Signal,
		Reporter: p.reporter, Settings: p.planner.Settings, OnDelete: p.rivals.NoteOwnDeletion,
		Metrics: cfg.metrics.library, Retained: cfg.metrics.retained, GivenUp: cfg.metrics.givenUp,
	})
	claims.steps, claims.trash, claims.sources = p.newSteps(driver, warner, onNoRoom), p.trash, p.sources
	p.orphans = claims.orphans
	return p
}

func (p *provisioner) newRecords(stored journal.Config, warner *orphan.Warner) *records.Book {
	stored.Vouch = p.vouch
	stored.OnDiscard = warner.GiveUpDropped
	stored.OnChange = func() { p.signal(records.TopicJournal) }
	stored.OnRoom = p.offerRoom
	return records.New(records.Config{
		Cluster: p.cluster, Journal: stored, Naming: p.options.naming, LateCallWait: p.env.LateCallWait,
		OnOrphan: func(name string) { p.orphans.Queue.Add(name) }, OnClose: p.recordClosed, OnSourceFreed: p.sourceFreed,
	})
}

func (p *provisioner) newSteps(driver Driver, warner *orphan.Warner, onNoRoom func(class string)) steps {
	env, events := p.env, p.reporter.Events
	creator := &volume.Creator{
		Driver: driver, Calls: env.Calls(), Records: p.records, Turns: p.turns, Sources: turn.NewSources(p.wakeOne),
		Successors: p.reclaimer.Successors(), Cluster: p.cluster, Defaults: p.pvDefaults, Events: events, OnNoRoom: onNoRoom,
	}
	orphans := orphan.New(orphan.Config{
		Env: env, Records: p.records, Creator: creator, Reporter: p.reporter, Warner: warner, Claims: p.claims,
		Inspector: orphan.NewInspector(env, p.records, creator, p.reclaimer),
		Discarder: &orphan.Discarder{Driver: driver, Calls: env.Calls(), Records: p.records, Turns: p.turns},
		Recoverer: &orphan.Recoverer{
			Cluster: p.cluster, Records: p.records, Creator: creator, Events: events,
			WarnRetained: p.reclaimer.WarnRetained, Recovered: p.metrics.recovered,
		},
	})
	return steps{cluster: p.cluster, hasTopology: env.Topology, records: p.records, creator: creator, nodes: p.nodes, orphans: orphans}
}

func (p *provisioner) run(term *role.Term) {
	defer p.metrics.watch(p.records.Journal)()
	defer p.env.InUse.Add(inuse.LocalReason(p.records.Guard().OpenClone))()
	defer p.restores.Follow(p.records)()
	sweepSources := func(ctx context.Context) { p.sources.Sweep(ctx, p.options.snapshotSweep) }
	term.Run(role.Plan{
		Handlers:   p.handlers,
		Journal:    p.records.Journal,
		Answered:   p.records.Answered,
		CatchUp:    []role.CatchUpper{p.cluster.Claims, p.cluster.Volumes},
		EnqueueAll: p.enqueueAll,
		Resync:     p.env.Tuning.Resync,
		Queues:     []role.Queue{p.claims, p.orphans.Queue, p.reclaimer, p.sources.Queue, p.copies.Queue, p.reporter},
		Loops:      []func(context.Context){sweepSources, p.rivals.Run, p.copies.WatchClaims, p.orphans.WatchDismissals},
	})
}

func namespaceOfKey(key string) string {
	namespace, _, _ := strings.Cut(key, "/")
	return namespace
}

func (p *provisioner) classOfKey(key string) string {
	if claim := p.cluster.Claims.Get(key); claim != nil {
		return translate.ClassOf(claim)
	}
	return ""
}

// vouch is for a record that any writer of Leases may have made up. It reports whether that asks for no more than a claim could:
// an empty volume under that claim's own name, with the parameters and Secrets that its class gives now.
func (p *provisioner) vouch(ctx context.Context, stored journal.Record) bool {
	if stored.Closed {
		return stored.Name == records.AttemptKey(stored.Claim.UID)
	}
	r := records.Read(stored)
	class := p.cluster.Classes.Get(stored.Class)
	hasOwnName := r.Name == p.options.naming.Name(r.Claim.UID, r.Attempt)
	if class == nil || !p.cluster.Scope.Names(class.Provisioner) || !hasOwnName || r.HasEarlierRequest() {
		return false
	}
	claim := p.cluster.CachedClaim(r.ClaimRef())
	if claim == nil {
		claim = claimLike(r)
	}
	var plain plan.Plan
	_, err := p.planner.Begin(ctx, &plain, claim, class, r.Name)
	want := plain.Intent
	// Nodes come and go, and a tenant chooses among them anyway.
	want.Node, want.Segments, want.FirstSegment = r.Intent.Node, r.Intent.Segments, r.Intent.FirstSegment
	return err == nil && equality.Semantic.DeepEqual(want, r.Intent)
}

// claimLike returns the plainest claim that a record can have been opened for.
func claimLike(r *records.Record) *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: r.Claim.Namespace, Name: r.Claim.Name, UID: r.Claim.UID}}
	claim.Spec.AccessModes = r.Intent.AccessModes
	claim.Spec.Resources.Requests = corev1.ResourceList{corev1.ResourceStorage: *resource.NewQuantity(r.Intent.Bytes, resource.BinarySI)}
	if r.Intent.Block {
		claim.Spec.VolumeMode = new(corev1.PersistentVolumeBlock)
	}
	return claim
}
