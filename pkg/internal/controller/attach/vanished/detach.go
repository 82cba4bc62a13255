package vanished

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// detach is the reconciler of a stand-in.
func (t *Tracker) detach(ctx context.Context, uid types.UID) error {
	va := t.reader.standIns.Get(uid)
	if va == nil {
		return nil
	}
	record, open := t.records.get(va.UID)
	if record.dismissed {
		t.warnGivenUp(ctx, va, errors.New("an administrator has dismissed it"))
		t.drop(va)
		return nil
	}
	if !open {
		_ = t.records.open(ctx, va.UID, payloadOf(va)) // the detach matters more than its record
	}
	if record.inherited {
		if over, err := t.checkInherited(ctx, va, record); over || err != nil {
			return err
		}
		if why := t.doubtAbout(va, record.record.Continuity); why != "" {
			t.warnDiscarded(record.record, why)
			t.drop(va)
			return nil
		}
	}
	err := t.attacher.Detach(ctx, va, t.Queue.Due(va.UID), record.inherited)
	if err != nil && !t.giveUp(ctx, va, err) {
		return err
	}
	t.drop(va)
	return nil
}

func (t *Tracker) report(ctx context.Context, uid types.UID, err error, retry time.Duration) {
	if va := t.reader.standIns.Get(uid); va != nil {
		t.attacher.Report(ctx, va, err, retry)
	}
}

// checkInherited makes sure that the attachment of another process's record is gone, and that nobody else is at work on it.
func (t *Tracker) checkInherited(ctx context.Context, va *storagev1.VolumeAttachment, record openRecord) (over bool, err error) {
	// This also shows any newer attachment that needs the volume where it is.
	if err := t.env.Cluster.Attachments.WaitCurrent(ctx, t.Queue.Due(va.UID)); err != nil {
		return false, queue.Retryf("waiting until it is certain that nothing uses the volume there: %w", err).
			ShowAs(queue.Busy).
			WithHint("Check the API server if this lasts")
	}
	if t.env.Cluster.HasAttachment(va.Name, va.UID) {
		// In this order, so that a stand-in that the watch makes meanwhile is not lost.
		t.reader.standIns.Delete(va.UID)
		if !t.env.Cluster.HasAttachment(va.Name, va.UID) {
			t.keep(va.UID, record.payload, time.Now())
		}
		t.attacher.End(va)
		return true, nil
	}
	if t.Journal.IsElected() {
		return false, nil
	}
	if left := closeLag - time.Since(record.since); left > 0 {
		return false, queue.Racef("its writer may be about to close the record").After(left)
	}
	closedByWriter := t.Journal.Refresh(ctx, time.Now()) == nil && !t.Journal.Holds(record.record)
	if closedByWriter {
		t.drop(va)
	}
	return closedByWriter, nil
}

// giveUp reports whether a stand-in has failed for so long that it must stop holding up its volume.
func (t *Tracker) giveUp(ctx context.Context, va *storagev1.VolumeAttachment, err error) bool {
	failed := queue.IsFailure(err) || driver.CodeOf(err) == codes.Aborted // some drivers give Aborted for any error
	if !failed || ctx.Err() != nil || t.env.Driver.Ready() != nil {
		return false
	}
	tries := t.failures.Get(va.UID) + 1
	t.failures.Set(va.UID, tries)
	patience := call.Patience{Since: va.DeletionTimestamp.Time, Limit: t.env.GiveUpAfter, HoldsUpOthers: true}
	if tries < minTries || !patience.GivesUp(time.Now(), false) {
		return false
	}
	t.warnGivenUp(ctx, va, err)
	return true
}

func (t *Tracker) warnGivenUp(ctx context.Context, va *storagev1.VolumeAttachment, err error) {
	p := payloadOf(va)
	klog.FromContext(ctx).Error(err, "Gave up detaching a vanished attachment; check the backend",
		"handle", p.Handle, "node", p.Node, "nodeID", p.NodeID)
	t.attacher.Warn(va, wellknown.ReasonDetachFailed, fmt.Sprintf(
		"Gave up detaching volume %s from node %s, whose attachment is gone. %s Detach it in the backend if it is still there.",
		report.Clean(p.Handle, 128), report.Clean(p.Node, 128), report.Sentence(err)))
}

// WatchDismissals returns when ctx ends.
func (t *Tracker) WatchDismissals(ctx context.Context) {
	t.Journal.WatchDismissals(ctx, t.Queue.Empty, func(record journal.Record) {
		if uid := types.UID(record.Name); t.Has(uid) {
			t.records.change(uid, func(e *openRecord) { e.dismissed = true })
			t.Queue.Wake(uid)
		}
	})
}

func (t *Tracker) drop(va *storagev1.VolumeAttachment) {
	t.reader.standIns.Delete(va.UID)
	t.failures.Delete(va.UID)
	t.attacher.Forget(va)
	t.attacher.End(va)
}

// What follows is for records that may be stale, come from a backup, or have been made up by any writer of Leases.

// doubtAbout returns, as a sentence, why an inherited record is not safe to detach by, or "". The attachments must be current.
func (t *Tracker) doubtAbout(standIn *storagev1.VolumeAttachment, continuity journal.Continuity) string {
	switch {
	case continuity == journal.Unbroken:
		return ""
	case !t.attacher.NamesItsNode(standIn):
		return "The journal's note of it may come from a backup, and no node of this cluster has that name and ID."
	case t.isElsewhere(payloadOf(standIn)):
		return "The journal's note of it may be out of date, and the volume is attached to another node now."
	}
	return ""
}

// isElsewhere matters because some drivers detach a volume from wherever it is, whatever node they are told.
func (t *Tracker) isElsewhere(p payload) bool {
	return slices.ContainsFunc(t.env.Cluster.AttachmentsOf(p.Handle), func(va *storagev1.VolumeAttachment) bool {
		return va.Status.Attached && va.Spec.NodeName != p.Node
	})
}

// vouch reports whether a record has the very handle and Secret of its PV, and the very ID of its node.
// Spelt in another way, they could get past the check for a live attachment.
func (t *Tracker) vouch(_ context.Context, record journal.Record) bool {
	p, _ := decodeRecord(record) // the journal has validated it
	pv, node := t.env.Cluster.Volumes.Get(p.Volume), t.env.Cluster.CSINodes.Get(p.Node)
	if record.Closed || pv == nil || node == nil || node.Spec.Drivers[0].NodeID != p.NodeID {
		return false
	}
	spec, _, err := translate.CSISpec(pv, t.env.Driver.Name)
	if err != nil || t.isElsewhere(p) {
		return false
	}
	secret := ""
	if ref := spec.CSI.ControllerPublishSecretRef; ref != nil {
		secret = cache.Key(ref.Namespace, ref.Name)
	}
	return p.Handle == spec.CSI.VolumeHandle && p.Secret == secret
}

// warnDiscarded tells of a record that is dropped without a detach.
func (t *Tracker) warnDiscarded(record journal.Record, why string) {
	p, err := decodeRecord(record)
	if err != nil || p.Detached || t.env.Cluster.HasAttachment(p.Attachment, types.UID(record.Name)) {
		return
	}
	message := fmt.Sprintf("Gave up detaching volume %s from node %s, whose attachment is gone. %s "+
		"Detach it in the backend only if nothing on that node uses it.", report.Clean(p.Handle, 128), report.Clean(p.Node, 128), why)
	klog.ErrorS(nil, "Gave up detaching a vanished attachment; check the backend", "message", message)
	t.env.Report.Events.Warning(t.env.Journal.Ref(), wellknown.ReasonDetachFailed, message)
}
