// Package snapshot is the snapshotter. One state machine (decide.go) serves single snapshots
// (single.go) and groups (group.go). It needs no journal, because the content holds all of its state:
//
//  1. create.go: one conditional patch adds the finalizer, the request and the marks of doubt. No call precedes it.
//  2. The marks go only on proof: the handle is in the status, or every call was refused. Until then doubt.go replays the request.
//     progress.go: the label also stays while a call that got no answer may land.
//  3. create.go: the snapshot is polled until it is ready.
//  4. delete.go: once it is proved that no other content needs the snapshot (others.go), it is deleted, and the
//     finalizer goes last. Some contents, such as an import that was never confirmed, go without a call.
//     trash.go: with a delete-after period, a copy of the content first keeps the snapshot for that long.
//
// Locks are taken in this order: a snapshot's handle (parts.handles), then a slot for a call.
package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// snapshotter serves one kind for one term. It turns changes into work, and hands each content to the step that it needs.
type snapshotter struct {
	env      *role.Env
	kind     *kind
	reporter *report.Reporter
	work     *queue.Queue[string]

	progress *progress
	creator  *creator
	deleter  *deleter
	trash    *trash
}

// parts is what both the creator and the deleter need.
type parts struct {
	kind        *kind
	calls       *caller
	progress    *progress
	events      *report.Events
	giveUpAfter time.Duration
	// handles keeps a snapshot's deletion apart from a poll that would take it again.
	handles syncx.Locks
}

func newSnapshotter(env *role.Env, k *kind, d backend) *snapshotter {
	s := &snapshotter{env: env, kind: k, reporter: report.New(env.Report, func(*corev1.PersistentVolume) bool { return false })}
	s.work = role.NewQueue(env, queue.Config[string]{
		Name: k.queue, Reconcile: s.reconcile, OnError: s.report, Group: s.namespaceOf, Class: s.classOf, RetryOn: env.Driver.OnChange,
	})
	late := call.NewLate(env.LateCallWait)
	calls := &caller{env: env, kind: k, backend: d}
	s.progress = &progress{
		kind: k, cluster: env.Cluster, node: env.Cluster.Scope.Node, backoff: env.Tuning.Backoff, reporter: s.reporter, late: late,
	}
	shared := &parts{kind: k, calls: calls, progress: s.progress, events: env.Report.Events, giveUpAfter: env.GiveUpAfter}
	s.creator = &creator{parts: shared, started: time.Now()}
	s.deleter = &deleter{parts: shared, checks: &checker{env: env, kind: k}, due: s.work.Due}
	s.trash = &trash{parts: shared, cluster: env.Cluster, deleter: s.deleter}
	return s
}

func (s *snapshotter) run(term *role.Term) {
	plan := role.Plan{Handlers: s.handlers, EnqueueAll: s.enqueueAll, Resync: s.env.Tuning.Resync, Queues: []role.Queue{s.work}}
	for _, each := range s.kind.stores {
		plan.CatchUp = append(plan.CatchUp, each)
	}
	term.Run(plan)
}

func (s *snapshotter) namespaceOf(name string) string {
	if c := s.kind.store().Get(name); c != nil {
		return c.snapshot.Namespace
	}
	return ""
}

func (s *snapshotter) classOf(name string) string {
	if c := s.kind.store().Get(name); c != nil {
		return c.class
	}
	return ""
}

func (s *snapshotter) reconcile(ctx context.Context, name string) error {
	c := s.kind.store().Get(name)
	if c != nil {
		s.progress.inherit(c)
		defer s.progress.forgetIfGone(c)
	}
	err := s.trash.notePeriod(ctx, c)
	if err == nil {
		err = s.progress.placeMember(ctx, c)
	}
	if err == nil {
		err = s.take(ctx, s.progress.nextStep(c), c)
	}
	if err != nil && !errors.Is(err, errGone) && c.isHeld() {
		err = s.deleter.endHold(ctx, c, err)
	}
	if err != nil && !errors.Is(err, errGone) {
		return err
	}
	s.reporter.Resolve(name)
	return nil
}

func (s *snapshotter) take(ctx context.Context, next step, c *content) error {
	switch next {
	case stepCreate:
		return s.creator.create(ctx, c)
	case stepReplay:
		return s.creator.replay(ctx, c)
	case stepUnmark:
		return s.progress.unmarkAndGoOn(ctx, c)
	case stepAwaitLateCall:
		return s.progress.keepLabel(c)
	case stepPoll:
		return s.creator.poll(ctx, c)
	case stepLookUp:
		return s.creator.lookUpAfterDeletions(ctx, c)
	case stepDelete:
		return s.trash.deleteOrKeep(ctx, c)
	case stepRelease:
		return s.trash.release(ctx, c)
	case stepAwaitDeadline:
		return s.trash.awaitDeadline(ctx, c)
	case stepCheckImport:
		if err := s.deleter.checkImport(ctx, c); err != nil {
			return err
		}
		return s.take(ctx, s.progress.nextStep(c), c)
	case stepVerifyImport:
		return s.deleter.verifyImport(ctx, c)
	case stepKeepImport:
		return s.deleter.keepAloud(ctx, c, "the driver never confirmed that handle")
	case stepKeepMember:
		return s.deleter.keepMember(ctx, c)
	case stepExplainHeld:
		return heldForOwner(c).KeepBackoff()
	case stepHideGroup:
		return s.progress.hideGroup(ctx, c)
	case stepClearError:
		return s.progress.rewriteStatus(ctx, c)
	default:
		return nil
	}
}

func heldForOwner(c *content) *queue.Requeue {
	return queue.Waitf("the content was deleted, and is held until %s %s is deleted too", c.names.kind, c.describe()).
		WithHint(fmt.Sprintf("To keep the snapshot, first set the content's deletionPolicy to Retain; with Delete, the next step destroys it. "+
			"Then delete that %s, or if it is gone already, annotate the content with %s=yes", c.names.kind, c.names.beingDeleted))
}

func changed() error {
	return queue.Racef("the content has changed")
}

// handlers turns changes into work. Our own writes leave a content's backoff alone.
func (s *snapshotter) handlers() []func() {
	var cancels []func()
	for _, each := range s.kind.stores {
		// A cluster that serves two versions tells of each change twice, and the second would reset a backoff.
		cancels = append(cancels, each.OnChange(func(old, now *content) {
			if each == s.kind.store() || now == nil {
				s.contentChanged(old, now)
			}
		}))
	}
	if s.kind.names.isGroup {
		cancels = append(cancels, s.kind.singles.store().OnChange(s.signalHandle))
	} else {
		cancels = append(cancels, s.kind.classes.OnChange(s.classChanged))
	}
	return cancels
}

func (s *snapshotter) enqueueAll() {
	for c := range s.kind.store().All() {
		s.contentChanged(c, c)
	}
}

// inputs is what others write and the next step depends on.
type inputs struct {
	hasWork, terminating, unwanted, deletes, dismissed bool
	class, period, deadline                            string
	secret                                             corev1.SecretReference
}

func (s *snapshotter) inputsOf(c *content) inputs {
	if s.progress.nextStep(c) == stepNone && s.trash.periodToNote(c) == "" && !s.progress.isUnplacedMember(c) {
		return inputs{}
	}
	return inputs{
		hasWork: true, terminating: c.DeletionTimestamp != nil, unwanted: c.isUnwanted(), deletes: c.deletes,
		dismissed: c.hasOwn(wellknown.AnnDismiss), class: c.class, secret: ptr.Deref(c.secret(), corev1.SecretReference{}),
		period: c.Annotations[wellknown.AnnDeleteAfter], deadline: c.Annotations[wellknown.AnnDeleteAt],
	}
}

func (s *snapshotter) contentChanged(old, now *content) {
	name := cmp.Or(now, old).Name
	if now == nil {
		s.progress.notes.Delete(old.UID)
	}
	s.progress.noteErasedPlace(old, now)
	switch next := s.inputsOf(now); {
	case next != s.inputsOf(old):
		s.work.Wake(name)
	case next.hasWork:
		s.work.Add(name)
	}
	s.signalHandle(old, now)
	if old != nil && now != nil && !old.hasFinalizer() && now.hasFinalizer() {
		s.work.Signal(topicFinalizer(name))
	}
}

// signalHandle wakes the deletions that a content has held up.
func (s *snapshotter) signalHandle(old, now *content) {
	if old != nil && standingOf(old) != standingOf(now) {
		s.work.Signal(topicHandle(old.target().handle))
	}
}
