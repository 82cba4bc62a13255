package snapshot

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// progress keeps track of how far each content has come: in its marks and its status, and in this term's memory.
type progress struct {
	kind    *kind
	cluster *cluster.Cluster
	// node is empty except under --node-deployment.
	node     string
	backoff  queue.Backoff
	reporter *report.Reporter
	// late has the creates, by the content's UID.
	late  *call.Late
	notes syncx.Map[types.UID, notes]
}

// notes is what a term knows of a content and the API server does not. Losing it costs a call or a wait, no more.
type notes struct {
	// awaitedFinalizer says that snapshot-controller has had its turn to add one.
	awaitedFinalizer bool
	// provedAbsent says that this term marked it, and that every call since was refused.
	provedAbsent bool
	// inherited says that progress.late has the last leader's call for it, if there may be one.
	inherited bool
	// deleted says that its snapshot is.
	deleted bool
	// answers is what is known of its calls so far.
	answers answers
	// classSecret is the Secret that its class named when a call first failed, if sawClass.
	classSecret corev1.SecretReference
	sawClass    bool
	// place is a value of wellknown.AnnTopology that the driver has given, or that snapshot-controller has erased.
	place string
}

type answers int

const (
	answersUnknown answers = iota
	allAnswered
	someUnanswered
)

// wasUnanswered reports whether a call for a content got no answer, or was cut off with its process. The first
// question must come before this term's first call: an error in the status shows that the last leader's ended.
func (p *progress) wasUnanswered(c *content) (unanswered bool) {
	p.notes.Update(c.UID, func(n *notes) {
		if n.answers == answersUnknown {
			n.answers = allAnswered
			if frozen := c.frozen(); c.isMarked() && (frozen == nil || frozen.Unanswered || c.failure == "") {
				n.answers = someUnanswered
			}
		}
		unanswered = n.answers == someUnanswered
	})
	return unanswered
}

// noteClassSecret returns the Secret that a content's class named at first, or when it was last followed. Named may be nil.
func (p *progress) noteClassSecret(c *content, named *corev1.SecretReference) (before corev1.SecretReference) {
	p.notes.Update(c.UID, func(n *notes) {
		if !n.sawClass {
			n.classSecret, n.sawClass = ptr.Deref(named, corev1.SecretReference{}), true
		}
		before = n.classSecret
	})
	return before
}

// noteCall takes the result of a create.
func (p *progress) noteCall(c *content, err error) {
	p.late.Note(string(c.UID), err)
	if call.MayLandLate(err) {
		p.notes.Update(c.UID, func(n *notes) { n.answers = someUnanswered })
	}
}

func (p *progress) nextStep(c *content) step {
	next := decide(c, p.node, c != nil && p.lateLeft(c) > 0)
	if next == stepNone && showsGroup(c) && isOnNode(c, p.node) && !p.kind.hasGroup(c.stored.group) {
		return stepHideGroup
	}
	return next
}

// forgetIfGone ends a worker's turn, so that a note cannot outlive a content that has left the cache meanwhile.
func (p *progress) forgetIfGone(c *content) {
	if cached := p.kind.store().Get(c.Name); cached == nil || cached.UID != c.UID {
		p.notes.Delete(c.UID)
	}
}

// mark fails with a Conflict if the content has changed, so no first call is made for one that was deleted meanwhile.
func (p *progress) mark(ctx context.Context, c *content, r *request) error {
	r.Unanswered = p.wasUnanswered(c)
	frozen, err := json.Marshal(r)
	if err != nil {
		return err
	}
	patch := metadataPatch{
		Annotations: map[string]*string{c.names.beingCreated: new("yes"), wellknown.AnnSnapshotRequest: new(string(frozen))},
		Labels:      map[string]*string{wellknown.LabelInDoubt: new(string(c.UID))},
	}
	if !c.hasFinalizer() && c.DeletionTimestamp == nil {
		patch.Finalizers = new(append(slices.Clone(c.Finalizers), c.names.finalizer))
	}
	p.addPlace(c, patch)
	return p.kind.store().PatchMetadata(ctx, c, patch)
}

// unmark leaves the request for as long as a poll needs it, and the label while the next leader would have to wait for a late call.
func (p *progress) unmark(ctx context.Context, c *content) error {
	patch := metadataPatch{
		Annotations: map[string]*string{c.names.beingCreated: nil},
		Labels:      map[string]*string{wellknown.LabelInDoubt: nil},
	}
	if c.stored.handle != "" && p.lateLeft(c) > 0 {
		patch.Labels[wellknown.LabelInDoubt] = new(string(c.UID))
	}
	if c.stored.handle == "" || c.stored.ready {
		patch.Annotations[wellknown.AnnSnapshotRequest] = nil
	}
	p.addPlace(c, patch)
	return p.kind.storeResult(ctx, c, func() error { return p.kind.store().PatchMetadata(ctx, c, patch) })
}

func (p *progress) unmarkAndGoOn(ctx context.Context, c *content) error {
	if err := p.unmark(ctx, c); err != nil || p.nextStep(c) == stepNone {
		return err
	}
	return changed()
}

func (p *progress) unmarkAndAwaitReady(ctx context.Context, c *content) error {
	if err := p.unmark(ctx, c); err != nil {
		return err
	}
	if c.stored.ready && c.hasMarks() {
		return p.keepLabel(c)
	}
	return p.awaitReady(c)
}

// awaitReady schedules the next poll. It is no failure, so it has its own pace.
func (p *progress) awaitReady(c *content) error {
	if c.stored.ready {
		return nil
	}
	return queue.Waitf("the driver has taken snapshot %s, and is still making it ready", c.stored.handle).
		WithHint("If this lasts longer than the backend needs, check the driver's log. " +
			"The snapshot is given up if you delete the " + c.names.kind).
		After(min(pollGap(time.Since(c.CreationTimestamp.Time), p.backoff.Start), p.backoff.Max))
}

// storeSnapshot writes nothing if nothing has changed.
func (p *progress) storeSnapshot(ctx context.Context, c *content, found snapshot) error {
	next := merge(c.stored, found)
	if !c.isDynamic() {
		next.members = nil
	}
	if next.created.IsZero() {
		next.created = time.Now() // tools wait for a time, which tells that the snapshot is cut
	}
	if c.failure == "" && isSame(c.stored, next) {
		return nil
	}
	err := p.kind.storeResult(ctx, c, func() error { return p.kind.store().PatchStatus(ctx, c, &next, nil) })
	if err == nil && next.ready {
		klog.FromContext(ctx).Info("The snapshot is ready", "snapshot", c.describe(), "handle", next.handle)
	}
	return err
}

// rewriteStatus stores what is known of a content's snapshot, and no error.
func (p *progress) rewriteStatus(ctx context.Context, c *content) error {
	return p.kind.storeResult(ctx, c, func() error { return p.kind.store().PatchStatus(ctx, c, &c.stored, nil) })
}

// groupGrace is how long an import waits for the content of its group. Only while its status
// names the group does snapshot-controller make it a member, and the two are often applied together.
const groupGrace = 5 * time.Second

// hideGroup moves the group into an annotation, so that the snapshot still counts as a member.
func (p *progress) hideGroup(ctx context.Context, c *content) error {
	if left := groupGrace - time.Since(c.CreationTimestamp.Time); left > 0 {
		return queue.Racef("the content of its group may be about to come").After(min(left, groupGrace))
	}
	patch := metadataPatch{Annotations: map[string]*string{wellknown.AnnSnapshotMemberOf: new(string(c.UID) + "/" + c.stored.group)}}
	if err := p.kind.store().PatchMetadata(ctx, c, patch); err != nil {
		return err
	}
	return p.rewriteStatus(ctx, c)
}

// merge keeps what is stored. Only readiness follows later replies, that of the members too.
func merge(stored, found snapshot) snapshot {
	found.size, found.group = cmp.Or(stored.size, found.size), cmp.Or(stored.group, found.group)
	if !stored.created.IsZero() {
		found.created = stored.created
	}
	if len(found.members) == 0 {
		found.members = stored.members
	}
	return found
}

func isSame(a, b snapshot) bool {
	same := a.handle == b.handle && a.ready == b.ready && a.size == b.size && a.group == b.group && a.created.Equal(b.created)
	return same && slices.EqualFunc(a.members, b.members, func(a, b snapshot) bool { return a.handle == b.handle && a.ready == b.ready })
}

// CSI cannot fence a create that got no answer. If it landed after the deletion it would take the snapshot again, so the
// deletion waits for --late-call-wait. The content keeps its label meanwhile, which tells the next leader to wait too.

// inherit notes that the last leader may have a call under way. It must come before this term's first write to the content.
func (p *progress) inherit(c *content) {
	if p.late.LeftOfLastTerm() == 0 || p.notes.Get(c.UID).inherited {
		return
	}
	if c.mayBeCalledFor() {
		p.late.Inherit(string(c.UID))
	}
	p.notes.Update(c.UID, func(n *notes) { n.inherited = true })
}

// lateLeft also holds for a content that no worker has taken yet.
func (p *progress) lateLeft(c *content) time.Duration {
	if !p.notes.Get(c.UID).inherited && c.mayBeCalledFor() {
		return max(p.late.LeftOfLastTerm(), p.late.Left(string(c.UID)))
	}
	return p.late.Left(string(c.UID))
}

// awaitLateCreate also waits for the calls of the other contents, which would take the same snapshot again.
func (p *progress) awaitLateCreate(c *content) error {
	left := p.lateLeft(c)
	for _, other := range p.kind.store().ByIndex(ofSnapshot(c.target().handle)) {
		left = max(left, p.lateLeft(other))
	}
	if left == 0 {
		return nil
	}
	cause := errors.New("a call that got no answer could still make the snapshot again, so its deletion waits for --late-call-wait")
	return queue.Wait(cause).WithHint(call.LateHint).After(left)
}

// keepLabel shows nothing, since the snapshot is ready.
func (p *progress) keepLabel(c *content) error {
	p.reporter.Resolve(c.Name)
	return queue.Retryf("a call may still take effect").ShowAs(queue.Deferred).After(max(p.lateLeft(c), time.Millisecond))
}
