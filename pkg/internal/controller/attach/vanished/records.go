package vanished

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// TopicJournal is signalled when the journal may work again.
const TopicJournal = "journal"

const (
	// deleteRaceWindow is how long after it got its finalizer an attachment can vanish:
	// the API server gives up on a delete after 34 s.
	deleteRaceWindow = 35 * time.Second
	// journalPatience is how long attaches wait for a journal that fails. Pods that cannot
	// start are worse than the rare volume that the journal would have saved.
	journalPatience = 10 * time.Second
	// lastTry is how long a commit may take once the patience has run out.
	lastTry = time.Second
	// exposedRoom bounds the records of exposed attachments, beside the room for the others.
	exposedRoom = 500
	// sweepPeriod is how often records are looked at to be closed.
	sweepPeriod = time.Second
)

type openRecord struct {
	payload
	record journal.Record
	// since is the latest time at which its attachment can have got the finalizer.
	since time.Time
	// inherited says that another process opened it.
	inherited bool
	// pinned keeps it open while its finalizer is on its way.
	pinned bool
	// exposed says that Kubernetes may have been deleting its attachment when that got the finalizer.
	exposed bool
	// dismissed says that an administrator has asked to give up its detach.
	dismissed bool
	// closesAt is set once its volume is detached, and is when no unpublish can land any more.
	closesAt time.Time
}

// openRecords holds the open records of the attacher's journal, by their attachments' UIDs.
// Without a journal it stays empty.
type openRecords struct {
	journal *journal.Journal
	// room bounds the records of live attachments, and so the size of each commit of a burst.
	room int
	// crowded hears when there are more.
	crowded chan struct{}

	mu      sync.Mutex
	entries map[types.UID]openRecord
	// failing is when the journal began to refuse records.
	failing time.Time
}

func (rs *openRecords) get(uid types.UID) (e openRecord, open bool) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	e, open = rs.entries[uid]
	return e, open
}

func (rs *openRecords) put(e openRecord) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	e.since = time.Now()
	rs.entries[types.UID(e.record.Name)] = e
	if len(rs.entries) > rs.room {
		select {
		case rs.crowded <- struct{}{}:
		default:
		}
	}
}

// pin holds a record open, or with false lets it go and starts its window anew.
func (rs *openRecords) pin(uid types.UID, pinned bool) {
	rs.change(uid, func(e *openRecord) { e.since, e.pinned = time.Now(), pinned })
}

// change edits a record, if it is open.
func (rs *openRecords) change(uid types.UID, edit func(*openRecord)) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if e, open := rs.entries[uid]; open {
		edit(&e)
		rs.entries[uid] = e
	}
}

// open returns nil once a pinned record of p is durable, or when it is better to go on without one.
func (rs *openRecords) open(ctx context.Context, uid types.UID, p payload) error {
	rs.pin(uid, true)
	old, open := rs.get(uid)
	if rs.journal == nil || open && old.payload == p {
		return nil
	}
	record, err := p.record(uid)
	if err != nil {
		return err
	}
	start := time.Now()
	// A broken journal tries again by itself, and tells when it works.
	if err = rs.journal.Stats().Err; err == nil {
		bounded, cancel := context.WithTimeout(ctx, max(rs.patienceLeft(), lastTry))
		defer cancel()
		record, err = rs.journal.Open(bounded, record, old.record.ID)
	}
	rs.noteOutcome(start, err)
	if err == nil {
		rs.put(openRecord{payload: p, record: record, pinned: true})
		return nil
	}
	left := rs.patienceLeft()
	if left == 0 || errors.Is(err, journal.ErrUnreadable) || errors.Is(err, journal.ErrFull) {
		klog.FromContext(ctx).V(2).Info("Going on without a record", "attachment", p.Attachment, "reason", err.Error())
		return nil
	}
	return queue.Waitf("waiting up to %s for the attacher's journal: %w", journalPatience, err).
		WithHint("Then attaching goes on without it; check the API server, and Outrigger's permissions and quota for that object").
		WakeOn(TopicJournal).
		After(left)
}

func (rs *openRecords) noteOutcome(start time.Time, err error) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if err == nil {
		rs.failing = time.Time{}
	} else if rs.failing.IsZero() {
		rs.failing = start
	}
}

func (rs *openRecords) patienceLeft() time.Duration {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if rs.failing.IsZero() {
		return journalPatience
	}
	return max(0, journalPatience-time.Since(rs.failing))
}

func (rs *openRecords) close(uid types.UID) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if e, open := rs.entries[uid]; open && !time.Now().Before(e.closesAt) {
		rs.journal.Close(e.record)
		delete(rs.entries, uid)
	}
}

// expired lists the records that have served their time, but for those to keep.
func (rs *openRecords) expired(now time.Time, keep func(types.UID) bool) []types.UID {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	var over, plain, exposed []types.UID
	for uid, e := range rs.entries {
		switch {
		case e.pinned || now.Before(e.closesAt) || keep(uid):
		case !e.closesAt.IsZero() || now.Sub(e.since) >= deleteRaceWindow:
			over = append(over, uid)
		case e.exposed:
			exposed = append(exposed, uid)
		default:
			plain = append(plain, uid)
		}
	}
	return slices.Concat(over, rs.oldestBeyond(plain, rs.room), rs.oldestBeyond(exposed, max(rs.room, exposedRoom)))
}

// oldestBeyond returns the records for which there is no room. The caller holds rs.mu.
// An attachment that vanishes after that is detached only if this term lasts.
func (rs *openRecords) oldestBeyond(uids []types.UID, room int) []types.UID {
	if len(uids) <= room {
		return nil
	}
	slices.SortFunc(uids, func(a, b types.UID) int { return rs.entries[a].since.Compare(rs.entries[b].since) })
	return uids[:len(uids)-room]
}

// Record keeps an attachment in the journal while patch gives it the finalizer and these annotations. The two writes
// share one wait. IsNew says that the finalizer is, and needed that the attachment should have a record in any case.
func (t *Tracker) Record(
	ctx context.Context, va *storagev1.VolumeAttachment, annotations map[string]*string, needed, isNew bool, patch func(),
) error {
	p := payloadOf(va)
	p.NodeID, p.Handle = *annotations[wellknown.AnnNodeID], *annotations[wellknown.AnnVolumeHandle]
	p.Secret = ptr.Deref(annotations[wellknown.AnnPublishSecret], "")
	record, open := t.records.get(va.UID)
	changed := open && record.payload != p
	if !isNew && !changed && (open || !needed) {
		patch()
		return nil
	}
	var commit errgroup.Group
	commit.Go(func() error { return t.records.open(ctx, va.UID, p) })
	patch()
	err := commit.Wait()
	t.records.pin(va.UID, false)
	if isNew && kubernetesMayGiveUp(va) {
		t.records.change(va.UID, func(e *openRecord) { e.exposed = true }) // so that a burst does not push its record out
	}
	return err
}

// kubernetesMayGiveUp reports whether Kubernetes could be deleting an attachment that is not attached yet.
// It does not while it waits for one, which it does for two minutes or until it sees an error.
func kubernetesMayGiveUp(va *storagev1.VolumeAttachment) bool {
	const nearlyTwoMinutes = 100 * time.Second
	return va.Status.AttachError != nil || time.Since(va.CreationTimestamp.Time) > nearlyTwoMinutes
}

// RecordDetached keeps a record open for as long as an unpublish may land. A journal that fails does not hold up the detach.
func (t *Tracker) RecordDetached(ctx context.Context, va *storagev1.VolumeAttachment, nodeID, handle string, until time.Time) {
	p := payloadOf(va)
	p.NodeID, p.Handle, p.Detached = nodeID, handle, true
	_ = t.records.open(ctx, va.UID, p)
	t.records.change(va.UID, func(e *openRecord) { e.closesAt, e.pinned = until, false })
}

// Close ends an attachment's record, if it has one and no unpublish may still land.
func (t *Tracker) Close(uid types.UID) { t.records.close(uid) }

// Sweep closes the records of attachments that can no longer vanish, until ctx ends.
func (t *Tracker) Sweep(ctx context.Context) {
	if t.Journal == nil {
		return
	}
	for t.Journal.Refresh(ctx, t.started) != nil {
		if !syncx.Sleep(ctx, time.Second) {
			return
		}
	}
	t.reader.complete.Store(true)
	defer t.reader.complete.Store(false)
	for {
		select {
		case <-ctx.Done():
			return
		case <-t.records.crowded:
		case <-time.After(sweepPeriod):
		}
		now := time.Now()
		if len(t.records.expired(now, t.Has)) == 0 || t.env.Cluster.Attachments.WaitCurrent(ctx, now) != nil {
			continue
		}
		for _, uid := range t.records.expired(now, t.Has) {
			t.records.close(uid)
		}
	}
}

// payload is what a record of the attacher's journal holds: all that a detach needs
// once the attachment is gone. Every later release must read it; testdata holds a sample.
type payload struct {
	Attachment string `json:"attachment"`
	Node       string `json:"node"`
	NodeID     string `json:"nodeID"`
	Handle     string `json:"handle"`
	// Volume is the PV's name. An inline volume has none.
	Volume string `json:"pv,omitempty"`
	// Secret is "namespace/name".
	Secret string `json:"secret,omitempty"`
	// Detached says that the volume is off the node, and that only an unpublish without an answer may still land.
	Detached bool `json:"detached,omitempty"`
}

// payloadOf reads what an attachment's annotations say was published.
func payloadOf(va *storagev1.VolumeAttachment) payload {
	return payload{
		Attachment: va.Name,
		Node:       va.Spec.NodeName,
		Volume:     ptr.Deref(va.Spec.Source.PersistentVolumeName, ""),
		NodeID:     va.Annotations[wellknown.AnnNodeID],
		Handle:     va.Annotations[wellknown.AnnVolumeHandle],
		Secret:     va.Annotations[wellknown.AnnPublishSecret],
	}
}

// standIn returns the attachment as it would be had it been deleted in good order.
func (p payload) standIn(uid types.UID, finalizer string, deleted time.Time) *storagev1.VolumeAttachment {
	va := &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{
			Name: p.Attachment, UID: uid, DeletionTimestamp: new(metav1.NewTime(deleted)), Finalizers: []string{finalizer},
			Annotations: map[string]string{
				wellknown.AnnAttachmentUID: string(uid),
				wellknown.AnnNodeID:        p.NodeID,
				wellknown.AnnVolumeHandle:  p.Handle,
				wellknown.AnnPublishSecret: p.Secret,
			},
		},
		Spec: storagev1.VolumeAttachmentSpec{NodeName: p.Node},
	}
	if p.Volume != "" {
		va.Spec.Source.PersistentVolumeName = &p.Volume
	}
	return va
}

func (p payload) record(uid types.UID) (journal.Record, error) {
	data, err := json.Marshal(p)
	return journal.Record{Name: string(uid), Payload: data}, err
}

func decodeRecord(record journal.Record) (p payload, err error) {
	if err := json.Unmarshal(record.Payload, &p); err != nil {
		return p, err
	}
	// To a driver, an unpublish without a node ID means every node.
	if p.Attachment == "" || p.Node == "" || p.NodeID == "" || p.Handle == "" {
		return p, errors.New("it lacks the attachment, the node or the handle")
	}
	if p.Secret != "" && !strings.Contains(p.Secret, "/") {
		return p, errors.New("its Secret has no namespace")
	}
	return p, nil
}

func validateRecord(record journal.Record) error {
	_, err := decodeRecord(record)
	return err
}
