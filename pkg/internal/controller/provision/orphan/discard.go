package orphan

import (
	"context"
	"time"

	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/reclaim"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/turn"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
)

// Discarder deletes volumes that have no PV.
type Discarder struct {
	Driver  reclaim.Driver
	Calls   call.Caller
	Records *records.Book
	Turns   *turn.Gate
}

// Discard deletes a record's volume and closes the record, if Facts.MayDiscard still holds just before the call.
// With retireName, a claim that still exists is never offered that name again.
func (d *Discarder) Discard(ctx context.Context, inspection *Inspection, retireName bool) error {
	r := inspection.record
	if err := d.Records.Guard().AwaitLateCreateOf(r.Name); err != nil {
		return err
	}
	plan := call.Plan{
		Op: driver.OpDelete, Tenant: r.Claim.Namespace, Class: r.Intent.Class, Subject: r.Name, Secret: r.Intent.Secret, Purpose: call.CleanUp,
	}
	prepared, release, err := d.Calls.PrepareInSlot(ctx, plan)
	if err != nil {
		return err
	}
	defer release()
	if err := inspection.confirmUnused(ctx); err != nil {
		return err
	}

	// No claim can move in between the last look and the end of the call.
	if err := d.Turns.BeginDelete(turn.Deletion{Party: turn.Party{Volume: r.Name, Place: inspection.creator.PlaceOf(r)}}); err != nil {
		return err
	}
	err = d.deleteVolume(ctx, inspection, prepared, retireName)
	d.Turns.EndDelete(r.Name, err)
	if err != nil {
		return err
	}
	klog.FromContext(ctx).Info("Deleted a volume that its claim cannot use", "volume", r.Name, "claim", r.ClaimKey())
	return inspection.creator.CloseWithoutPV(ctx, r)
}

// confirmUnused verifies all anew, since the wait for a slot may have been long.
func (i *Inspection) confirmUnused(ctx context.Context) error {
	i.due = time.Now()
	if err := i.Verify(ctx); err != nil {
		return err
	}
	uses, err := i.inUse.Confirm(ctx, i.erased(), i.due)
	if err == nil && len(uses) > 0 {
		return queue.Racef("the volume is kept because %s", uses[0].Because)
	}
	return err
}

func (d *Discarder) deleteVolume(ctx context.Context, inspection *Inspection, prepared *call.Call, retireName bool) error {
	r := inspection.record
	claimHasChanged := d.Records.IsWanted(r) != inspection.claimWaits
	if r.IsClosed() || claimHasChanged || !inspection.Facts().MayDiscard() {
		return queue.Racef("the volume may be needed after all")
	}
	// Before the call: it can time out and land later, when another leader has found the volume again.
	r.Discarding = true
	r.BlocksClaim.Store(inspection.claimWaits)
	if retireName && inspection.claim != nil {
		if err := d.Records.Attempts.Retire(ctx, r); err != nil {
			return err
		}
	}
	err := prepared.Send(func() error {
		return d.Driver.DeleteVolume(ctx, r.Volume.GetVolumeId(), prepared.Secrets, r.Intent.Migrated)
	})
	d.Records.LateDeletes.Note(r.Name, err)
	if err != nil {
		return prepared.Failure(err)
	}
	return nil
}
