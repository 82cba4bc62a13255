// Package attach is the attacher. It turns VolumeAttachments into ControllerPublishVolume and
// ControllerUnpublishVolume, and repairs those that the backend lost. decide.go says which step an
// attachment needs, and attach.go and detach.go take it. Package vanished has the one rare case.
//
// Locks are taken in this order: a volume on a node (attacher.locks), then a slot for a call.
package attach

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/flowcontrol"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/attach/vanished"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// backend is the driver, as the steps need it.
type backend interface {
	Ready() error
	Publish(ctx context.Context, request *csi.ControllerPublishVolumeRequest, migrated bool) (map[string]string, error)
	Unpublish(ctx context.Context, request *csi.ControllerUnpublishVolumeRequest, migrated bool) error
	Published(ctx context.Context, pageSize int32) (map[string][]string, error)
}

// tracker is vanished.Tracker, as the steps need it.
type tracker interface {
	AwaitDetached(node, nodeID, handle string) error
	Record(ctx context.Context, va *storagev1.VolumeAttachment, annotations map[string]*string, needed, isNew bool, patch func()) error
	Has(uid types.UID) bool
	RecordDetached(ctx context.Context, va *storagev1.VolumeAttachment, nodeID, handle string, until time.Time)
	Close(uid types.UID)
}

// parts is what both attaching and detaching need.
type parts struct {
	cluster  *cluster.Cluster
	driver   backend
	calls    call.Caller
	setting  setting
	progress *progress
	late     *lateCalls
	room     *room
	events   *events
	tracker  tracker
}

// attacher works for one term. It turns changes into work, and hands the work to the steps.
type attacher struct {
	parts
	// vanished is the whole of the tracker.
	vanished *vanished.Tracker

	publisher *publisher
	detacher  *detacher
	repairer  *repairer
	adopter   adopter

	attaching, detaching, adopting, volumes *queue.Queue[string]
	// locks keeps the calls for one volume on one node apart. Its keys are from pairOf.
	locks syncx.Locks
	// inherit runs inheritUnpublishes once, when the caches have caught up.
	inherit func()
}

func newAttacher(env *role.Env, o *options, stored journal.Config, driver backend) *attacher {
	c, in := env.Cluster, settingOf(env)
	a := &attacher{parts: parts{cluster: c, driver: driver, calls: env.Calls(), setting: in}}
	a.progress, a.late = &progress{setting: in}, newLateCalls(env)
	a.inherit = sync.OnceFunc(a.inheritUnpublishes)
	a.events = &events{cluster: c, reporter: report.New(env.Report, a.hasWorkOn), errorCodes: env.Gates.Enabled(gateErrorCodes())}
	a.attaching = a.newQueue(env, "csi-attacher-va", attaching)
	a.detaching = a.newQueue(env, "outrigger-detach", detaching)
	a.room = &room{cluster: c, progress: a.progress, attaching: a.attaching, perNode: o.publishesPerNode, nodes: map[string]nodeLine{}}
	a.vanished = vanished.NewTracker(env, stored, a.forStandIns())
	a.tracker = a.vanished

	a.detacher = &detacher{parts: a.parts, nodeReads: flowcontrol.NewTokenBucketPassiveRateLimiter(nodeReadRate, nodeReadRate)}
	able := env.Driver.Capabilities
	requests := translate.Settings{DefaultFSType: env.Tuning.FSType, ReadOnly: able.PublishReadOnly, MultiWriter: able.SingleNodeMultiWriter}
	a.publisher = &publisher{parts: a.parts, requests: requests, inUse: env.InUse, unpublish: a.detacher.unpublish, forget: a.forget}
	a.repairer = &repairer{cluster: c, driver: driver, options: o, setting: in, progress: a.progress, events: a.events, attaching: a.attaching}
	a.adopter = adopter{cluster: c, setting: in}

	// One worker, because a migration brings every attachment at once, and nothing waits for this.
	a.adopting = role.NewQueue(env, queue.Config[string]{
		Name: "outrigger-adopt", Workers: 1,
		Reconcile: a.adopter.adopt, OnError: logFailure("Cannot record an attachment's UID on it", "attachment"),
	})
	a.volumes = role.NewQueue(env, queue.Config[string]{
		Name: "csi-attacher-pv", Reconcile: a.detacher.releaseVolume, OnError: logFailure("Cannot remove the attacher's finalizer", "pv"),
	})
	return a
}

func (a *attacher) newQueue(env *role.Env, name string, d direction) *queue.Queue[string] {
	return role.NewQueue(env, queue.Config[string]{
		Name: name, RetryOn: env.Driver.OnChange,
		Reconcile: func(ctx context.Context, name string) error { return a.reconcile(ctx, d, name) },
		OnError: func(ctx context.Context, name string, err error, retry time.Duration) {
			if va := a.cluster.Attachments.Get(name); a.progress.needs(d, va) {
				a.events.failed(ctx, d, va, err, retry)
			}
		},
		Group: func(name string) string {
			return cluster.NamespaceOf(volumeOf(a.cluster, a.cluster.Attachments.Get(name)))
		},
		Class: func(name string) string {
			return cluster.ClassNameOf(volumeOf(a.cluster, a.cluster.Attachments.Get(name)))
		},
	})
}

func (a *attacher) run(env *role.Env, term *role.Term) {
	defer a.vanished.Stop(term.CallCtx)
	loops := []func(context.Context){a.vanished.Sweep, a.vanished.WatchDismissals}
	if able := env.Driver.Capabilities; able.Publish && able.ListPublished {
		loops = append(loops, a.repairer.run)
	}
	term.Run(role.Plan{
		Handlers:   a.handlers,
		Journal:    a.vanished.Journal,
		CatchUp:    []role.CatchUpper{a.cluster.Attachments, a.cluster.Volumes},
		EnqueueAll: a.enqueueAll,
		Resync:     env.Tuning.Resync,
		Queues:     []role.Queue{a.attaching, a.detaching, a.adopting, a.volumes, a.vanished.Queue, a.events.reporter},
		Loops:      loops,
	})
}

func (a *attacher) reconcile(ctx context.Context, d direction, name string) error {
	a.inherit()
	if va := a.cluster.Attachments.Get(name); a.progress.needs(d, va) {
		if err := a.takeStep(ctx, d, va); err != nil {
			return err
		}
	}
	a.events.reporter.Resolve(d.subject(name))
	return nil
}

func (a *attacher) takeStep(ctx context.Context, d direction, before *storagev1.VolumeAttachment) error {
	unlock, err := a.locks.Lock(ctx, pairOf(a.cluster, before))
	if err != nil {
		return err
	}
	defer unlock()
	// It may have changed during the wait; a new one of that name has its own wake-up coming.
	va := a.cluster.Attachments.Get(before.Name)
	next := a.progress.nextStep(va)
	if !next.belongsTo(d) || va.UID != before.UID {
		return nil
	}
	switch next {
	case stepPublish:
		return a.publisher.attach(ctx, va)
	case stepMarkAttached:
		return a.publisher.markAttached(ctx, va, nil)
	case stepUnpublish:
		return a.detacher.detach(ctx, va, a.detaching.Due(va.Name))
	default:
		return a.detacher.release(ctx, va)
	}
}

func (a *attacher) hasWorkOn(pv *corev1.PersistentVolume) bool {
	hasWork := func(va *storagev1.VolumeAttachment) bool { return a.progress.nextStep(va) != stepNone }
	return slices.ContainsFunc(a.cluster.Attachments.ByIndex(cluster.OfVolume(pv.Name)), hasWork)
}

// A stand-in takes the place of an attachment that has vanished, and is detached like one that was deleted.

func (a *attacher) forStandIns() vanished.Attacher {
	return vanished.Attacher{
		Detach:              a.detachStandIn,
		NamesItsNode:        func(va *storagev1.VolumeAttachment) bool { return namesItsNode(a.cluster, va) },
		ExpectLateUnpublish: func(node, handle string) { a.late.unpublishes.Expect(pair(node, handle)) },
		Report: func(ctx context.Context, va *storagev1.VolumeAttachment, err error, retry time.Duration) {
			a.events.show(ctx, detaching, standInSubject(va), va, err, retry)
		},
		Warn: a.events.warn,
		End: func(va *storagev1.VolumeAttachment) {
			a.events.reporter.Resolve(standInSubject(va))
			a.attaching.Signal(inuse.Topic(a.cluster.AttachmentHandle(va)))
		},
		Forget:         a.forget,
		JournalChanged: func() { a.attaching.Signal(vanished.TopicJournal) },
	}
}

func standInSubject(va *storagev1.VolumeAttachment) string { return "vanished/" + string(va.UID) }

func (a *attacher) detachStandIn(ctx context.Context, va *storagev1.VolumeAttachment, due time.Time, inherited bool) error {
	unlock, err := a.locks.Lock(ctx, pairOf(a.cluster, va))
	if err != nil {
		return err
	}
	defer unlock()
	if inherited {
		a.late.inheritPublish(va)
	}
	// A record can be older than a node's name. The driver knows a node by its ID alone.
	if stillWanted := len(a.detacher.othersOn(va, a.cluster.AttachmentHandle(va), nodeIDOf(a.cluster, va))) > 0; stillWanted {
		return nil
	}
	if err := a.detacher.unpublish(ctx, detachment{va: va, due: due, standIn: true}); err != nil {
		return err
	}
	a.events.succeeded(ctx, detaching, standInSubject(va), va, false)
	return nil
}
