// Package vanished detaches the volumes of attachments that were removed without a detach.
//
// The API server looks for finalizers before it deletes, not in the same transaction. So a delete
// that races with the attacher's first patch removes the attachment although it has the finalizer,
// while its publish is under way. The Tracker keeps a stand-in for such an attachment and detaches
// that. The attacher's journal carries it over a change of leader, and the Reader tells other roles.
//
// A note on the PV in place of that journal would cost a request for every volume, and an inline volume has no PV.
package vanished

import (
	"context"
	"sync/atomic"
	"time"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const (
	// minTries is how often a detach fails before it can be given up, however old its record.
	minTries = 8
	// closeLag is how long another live writer may take to close the record of an attachment that it has detached.
	closeLag = 3 * time.Second
)

// Attacher is what the Tracker needs of the ordinary path.
type Attacher struct {
	// Detach returns nil once a stand-in's volume is off the node. Inherited says that another process's publish may still land.
	Detach func(ctx context.Context, va *storagev1.VolumeAttachment, due time.Time, inherited bool) error
	// NamesItsNode reports whether a stand-in's node is of this cluster, and has the recorded ID.
	NamesItsNode func(va *storagev1.VolumeAttachment) bool
	// ExpectLateUnpublish hears of a call that another process may have left without an answer.
	ExpectLateUnpublish func(node, handle string)
	// Report shows an error that will be retried, and Warn one that will not.
	Report func(ctx context.Context, va *storagev1.VolumeAttachment, err error, retry time.Duration)
	Warn   func(va *storagev1.VolumeAttachment, reason, message string)
	// End wakes what waited for a stand-in. Forget also drops what is known of its attachment.
	End, Forget func(va *storagev1.VolumeAttachment)
	// JournalChanged hears that the journal may work again.
	JournalChanged func()
}

// Tracker works for one term.
type Tracker struct {
	Queue *queue.Queue[types.UID]
	// Journal is nil if the attacher keeps none.
	Journal *journal.Journal

	env      *role.Env
	attacher Attacher
	reader   *Reader
	started  time.Time
	records  openRecords
	failures syncx.Map[types.UID, int]
}

// NewTracker returns a Tracker that has not started.
func NewTracker(env *role.Env, stored journal.Config, attacher Attacher) *Tracker {
	t := &Tracker{env: env, attacher: attacher, reader: env.Guard.(*Reader), started: time.Now()}
	t.Queue = role.NewQueue(env, queue.Config[types.UID]{
		Name: "outrigger-vanished", Reconcile: t.detach, OnError: t.report, RetryOn: env.Driver.OnChange,
	})
	if stored.Store == nil {
		return t
	}
	stored.OnAdopt, stored.OnChange, stored.Validate = t.adopt, attacher.JournalChanged, validateRecord
	stored.Vouch, stored.OnDiscard = t.vouch, t.warnDiscarded
	t.Journal = journal.New(stored)
	// A delete outlives its record only if five rounds of later attaches pass it, and a busy API server slows those too.
	room := 5 * max(env.Tuning.Workers, 10)
	t.records = openRecords{journal: t.Journal, room: room, crowded: make(chan struct{}, 1), entries: map[types.UID]openRecord{}}
	return t
}

// Has reports whether an attachment has a stand-in.
func (t *Tracker) Has(uid types.UID) bool { return t.reader.standIns.Get(uid) != nil }

// KeepIfVanished takes the last state of an attachment that is gone, and reports whether it must still be
// detached. One whose finalizer was removed by hand is not: that is an administrator's decision.
// Published says that it has the finalizer and annotations of its own, and begunHere that this term added those.
func (t *Tracker) KeepIfVanished(last *storagev1.VolumeAttachment, published, begunHere bool) bool {
	record, open := t.records.get(last.UID)
	switch {
	case last.DeletionTimestamp != nil:
		return false
	case published && (open || begunHere):
		t.keep(last.UID, payloadOf(last), time.Now())
	case record.inherited: // the cache may never have seen the last leader's patch
		t.keep(last.UID, record.payload, time.Now())
	default:
		return false
	}
	return true
}

func (t *Tracker) keep(uid types.UID, p payload, since time.Time) {
	t.reader.standIns.Set(uid, p.standIn(uid, wellknown.AttacherFinalizer(t.env.Driver.Name), since))
	t.Queue.Add(uid)
}

// adopt takes over a record that another process opened.
func (t *Tracker) adopt(record journal.Record) {
	p, _ := decodeRecord(record) // the journal has validated it
	uid := types.UID(record.Name)
	if p.Detached {
		t.attacher.ExpectLateUnpublish(p.Node, p.Handle)
		t.records.put(openRecord{payload: p, record: record, closesAt: time.Now().Add(t.env.LateCallWait)})
		return
	}
	// In this order: an attachment that vanishes either is seen to be gone here, or is seen to have a record.
	t.records.put(openRecord{payload: p, record: record, inherited: true})
	if !t.env.Cluster.HasAttachment(p.Attachment, uid) {
		t.attacher.ExpectLateUnpublish(p.Node, p.Handle)
		t.keep(uid, p, record.Opened)
	}
}

// AwaitDetached holds a publish while the volume may still be on a node that Kubernetes takes for free.
func (t *Tracker) AwaitDetached(node, nodeID, handle string) error {
	for uid, va := range t.reader.standIns.Snapshot() {
		switch other := payloadOf(va); {
		case other.Handle != handle:
		case other.Node == node && other.NodeID == nodeID:
			t.Queue.Wake(uid) // it will find that the volume is wanted there
		default:
			return queue.Waitf("the volume is still being detached from node %s", other.Node).
				WithHint("That ends at the latest after --journal-give-up-after. " + call.DismissHint(string(uid))).
				WakeOn(inuse.Topic(handle))
		}
	}
	return nil
}

// Stop ends a term's stand-ins.
func (t *Tracker) Stop(ctx context.Context) {
	for uid, va := range t.reader.standIns.Snapshot() {
		if _, open := t.records.get(uid); !open {
			p := payloadOf(va)
			klog.FromContext(ctx).Error(nil, "Stopping before a vanished attachment is detached; check the backend",
				"handle", p.Handle, "node", p.Node)
		}
		t.reader.standIns.Delete(uid)
	}
}

const readGap = 250 * time.Millisecond

// Reader is the attacher's reason to keep a volume: it may be published with no attachment to show
// it. It knows this process's stand-ins, and reads the journal if another process is the attacher.
type Reader struct {
	// stored is nil if this process cannot read the journal.
	stored *journal.Reader
	read   *syncx.Batch

	standIns syncx.Map[types.UID, *storagev1.VolumeAttachment]
	// complete says that this process leads and has read the journal, so that the stand-ins are all there is.
	complete atomic.Bool
	// nodes holds, by handle, the node of each record as last read.
	nodes atomic.Pointer[map[string]string]
}

// NewReader returns a Reader, which outlives the attacher's terms.
func NewReader(env role.GuardEnv) inuse.Reason {
	r := &Reader{}
	if env.Journal.Store != nil {
		r.stored = journal.NewReader(env.Journal, env.GiveUpAfter)
	}
	r.read = syncx.NewBatch(readGap, r.load)
	env.Go(r.read.Serve)
	return r
}

// Known implements inuse.Reason.
func (r *Reader) Known(handle string) *inuse.Use {
	for _, va := range r.standIns.Snapshot() {
		if p := payloadOf(va); p.Handle == handle {
			ended := func(context.Context) bool { return r.Known(handle) == nil }
			until := "it is detached. " + call.DismissHint(string(va.UID))
			return &inuse.Use{Because: "it is still attached to node " + p.Node, Until: until, Ended: ended}
		}
	}
	return nil
}

// Confirm implements inuse.Reason.
func (r *Reader) Confirm(ctx context.Context, handle string, since time.Time) (*inuse.Use, error) {
	// On both sides of the look, since a term can begin or end meanwhile.
	wasComplete := r.complete.Load()
	use := r.Known(handle)
	if use != nil || wasComplete && r.complete.Load() || r.stored == nil {
		return use, nil
	}
	if err := r.read.Since(ctx, since); err != nil {
		return nil, queue.Retryf("the volume is kept until the attacher's journal can be read: %w", err).
			ShowAs(queue.Busy).
			WithHint("Check the API server, and Outrigger's permissions for that object")
	}
	node := (*r.nodes.Load())[handle]
	if node == "" {
		return nil, nil
	}
	return &inuse.Use{
		Because: "it may still be attached to node " + node,
		Until: "the attacher has detached it. If this lasts, check that an Outrigger runs as the attacher; " +
			"the wait also ends once none has written its journal for --journal-give-up-after",
		Ended: func(ctx context.Context) bool {
			// The polls of one round share a read.
			use, err := r.Confirm(ctx, handle, time.Now().Add(-time.Second/2))
			return use == nil && err == nil
		},
	}, nil
}

func (r *Reader) load(ctx context.Context) error {
	records, err := r.stored.Records(ctx)
	if err != nil {
		return err
	}
	nodes := map[string]string{}
	for _, record := range records {
		if p, err := decodeRecord(record); err == nil && !p.Detached {
			nodes[p.Handle] = p.Node
		}
	}
	r.nodes.Store(&nodes)
	return nil
}
