// Package volume has the steps that any record can need, whether a claim waits for it or not: asking the driver for
// its volume, and giving that a PV. Their caller holds the volume's lock.
package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/reclaim"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/turn"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// slowCall is how long a call takes before a person would look for an event.
const slowCall = 2 * time.Second

// Reply is how the last step for a record ended.
type Reply struct {
	Kind ReplyKind
	Err  error
}

// ReplyKind is as much of a Reply as a decision goes by.
type ReplyKind int

const (
	// NoError: nothing has been tried yet, or it worked.
	NoError ReplyKind = iota
	// Refused: InvalidArgument, OutOfRange or NotFound.
	Refused
	// NoRoom: ResourceExhausted, which is a refusal too.
	NoRoom
	// Failed: any other error that the driver sent, Aborted and Unavailable too.
	Failed
	// Unanswered: the call timed out, or its connection broke.
	Unanswered
	// NoSecret: the call could not be made, because its Secret cannot be used.
	NoSecret
	// PVRefused: the volume exists, and the API server has turned its PV down.
	PVRefused
)

// IsRefusal reports whether the driver has turned the request down before doing anything.
func (k ReplyKind) IsRefusal() bool { return k == Refused || k == NoRoom }

func kindOf(err error) ReplyKind {
	switch {
	case err == nil:
		return NoError
	case !driver.Answered(err):
		return Unanswered
	case driver.CodeOf(err) == codes.ResourceExhausted:
		return NoRoom
	case call.OutcomeOf(err) == call.Refused:
		return Refused
	default:
		return Failed
	}
}

// Driver makes a term's calls.
type Driver interface {
	CreateVolume(ctx context.Context, request *csi.CreateVolumeRequest, migrated bool) (*csi.Volume, error)
}

// Creator asks the driver for volumes, in turns with the deletions of their places, and gives them PVs.
type Creator struct {
	Driver     Driver
	Cluster    *cluster.Cluster
	Defaults   translate.PVDefaults
	Calls      call.Caller
	Records    *records.Book
	Turns      *turn.Gate
	Sources    *turn.Sources
	Successors reclaim.Successors
	Events     *report.Events
	// OnNoRoom hears of each class whose backend is out of space.
	OnNoRoom func(class string)
}

// Create sends a record's frozen request, and notes the reply in it. It returns an error only if there is no reply to decide on.
func (c *Creator) Create(ctx context.Context, r *records.Record, claimWaits bool) (Reply, error) {
	prepared, err := c.Calls.Prepare(ctx, planOf(r, claimWaits))
	if err != nil {
		return Reply{NoSecret, err}, ctx.Err()
	}
	if err := c.AwaitTurn(ctx, r.Intent, r.Claim, claimWaits); err != nil {
		return Reply{}, err
	}
	if r.Intent.Source == nil {
		return c.createInSlot(ctx, r, prepared, claimWaits)
	}

	copying, err := c.Sources.Begin(r.Intent.Source.Handle)
	if err != nil {
		return Reply{}, err
	}
	defer copying.End()
	reply, err := c.createInSlot(ctx, r, prepared, claimWaits)
	// After a call without an answer, Aborted tells of that one and not of the source.
	if !r.Unanswered && copying.Collided(reply.Err) {
		return Reply{}, queue.Racef("the data source is busy, so its copies take turns").After(-1)
	}
	return reply, err
}

func planOf(r *records.Record, claimWaits bool) call.Plan {
	plan := call.Plan{Op: driver.OpCreate, Tenant: r.Claim.Namespace, Class: r.Intent.Class, Subject: r.Name, Secret: r.Intent.Secret}
	if preferred := r.Intent.Preferred(); preferred != nil {
		plan.Place = fmt.Sprint(preferred)
	}
	if !claimWaits {
		plan.Purpose = call.CleanUp
	}
	return plan
}

func (c *Creator) createInSlot(ctx context.Context, r *records.Record, prepared *call.Call, claimWaits bool) (Reply, error) {
	request, err := r.Intent.CSI(prepared.Secrets)
	if err != nil {
		return Reply{}, err
	}
	release, err := prepared.AwaitSlot(ctx)
	if err != nil {
		return Reply{}, err
	}
	defer release()
	if err := c.Records.Ensure(ctx, r); err != nil || r.IsClosed() {
		return Reply{}, err
	}

	if err := c.Turns.BeginCreate(c.turnOf(r.Intent, r.Claim, claimWaits)); err != nil {
		return Reply{}, err
	}
	volume, err := c.send(ctx, r, prepared, request)
	c.Turns.EndCreate(r.Name, c.placeOf(r, volume), err)
	if err != nil && call.OutcomeOf(err) == call.NotSent {
		return Reply{}, err
	}
	r.NoteReply(volume, kindOf(err).IsRefusal())
	switch {
	case err == nil:
		return Reply{}, nil
	case driver.CodeOf(err) == codes.AlreadyExists && r.HasEarlierRequest():
		return Reply{}, c.Records.KeepEarlierRequest(ctx, r)
	default:
		// A call that a stop cut off decides nothing.
		return Reply{kindOf(err), queue.Retry(prepared.Failure(err)).WithHint(leftoverHint(r, err))}, ctx.Err()
	}
}

func (c *Creator) send(ctx context.Context, r *records.Record, prepared *call.Call, request *csi.CreateVolumeRequest) (*csi.Volume, error) {
	slow := time.AfterFunc(slowCall, func() {
		message := fmt.Sprintf("Waiting for driver %s to create volume %s", c.Calls.Driver.Name, r.Name)
		c.Events.Normal(r.ClaimRef(), wellknown.ReasonProvisioning, message)
	})
	defer slow.Stop()
	var volume *csi.Volume
	err := prepared.Send(func() (err error) {
		volume, err = c.Driver.CreateVolume(ctx, request, r.Intent.Migrated)
		return err
	})
	c.Records.NoteCall(r, err)
	if driver.CodeOf(err) == codes.ResourceExhausted {
		c.OnNoRoom(r.Intent.Class)
	}
	return volume, err
}

// leftoverHint names what a refusal can leave behind, although CSI says that it leaves nothing. Only a reply has a handle to delete.
func leftoverHint(r *records.Record, err error) string {
	if r.Intent.Source == nil || driver.CodeOf(err) != codes.NotFound {
		return ""
	}
	return "Check in the backend that the data source still exists. Some drivers make volume " + r.Name +
		" before they look for its source, and leave it there empty"
}

// AwaitTurn returns nil unless a deletion has to come before a call.
func (c *Creator) AwaitTurn(ctx context.Context, intent translate.VolumeIntent, claim journal.Claim, claimWaits bool) error {
	return c.Successors.AwaitTurn(ctx, c.turnOf(intent, claim, claimWaits), claim.UID)
}

func (c *Creator) turnOf(intent translate.VolumeIntent, claim journal.Claim, claimWaits bool) turn.Create {
	where := sharing.Place{Driver: c.Calls.Driver.Name, Path: intent.Path(claim.Namespace, claim.Name)}
	party := turn.Party{Volume: intent.Name, Place: where, Namespace: claim.Namespace, Claim: claim.Name, Class: intent.Class}
	return turn.Create{Party: party, ClaimWaits: claimWaits}
}

// Hold keeps deletions away from the place of a record's volume until Turns.Release, or until the record closes.
// If one has overlapped the call, the volume may be gone again. Hold then forgets it, and reports false.
func (c *Creator) Hold(r *records.Record) (intact bool) {
	if r.Volume == nil || c.Turns.Hold(r.Name) {
		return true
	}
	r.Volume = nil
	return false
}

// PlaceOf returns the place that the PV of a record's volume will have.
func (c *Creator) PlaceOf(r *records.Record) sharing.Place { return c.placeOf(r, r.Volume) }

func (c *Creator) placeOf(r *records.Record, volume *csi.Volume) sharing.Place {
	path := cmp.Or(r.Intent.Path(r.Claim.Namespace, r.Claim.Name), r.Intent.PathOfContext(volume))
	return sharing.Place{Driver: c.Calls.Driver.Name, Handle: volume.GetVolumeId(), Path: path}
}

// ErrPVRefused marks a PV that is invalid or that a policy forbids, as opposed to an API server that is away.
var ErrPVRefused = errors.New("its PV cannot be saved")

// RefusePV returns an ErrPVRefused for a volume.
func RefusePV(name string, cause error) error {
	return queue.Retryf("volume %s exists, but %w: %w", name, ErrPVRefused, cause).
		WithHint("The volume is kept; lift whatever refuses the PV")
}

// NewPV returns the PV for a record's volume.
func (c *Creator) NewPV(r *records.Record, intent translate.VolumeIntent, claim corev1.ObjectReference) (*corev1.PersistentVolume, error) {
	if r.Attempt > 0 {
		intent = intent.Annotated(wellknown.AnnAttempt, strconv.Itoa(r.Attempt))
	}
	// The record closes with this PV, and the next leader has to know of the wait too.
	if left := c.Records.LateCreates.Left(r.Name); left > 0 {
		intent = intent.Annotated(wellknown.AnnLateCallUntil, time.Now().Add(left).UTC().Format(time.RFC3339Nano))
	}
	pv, err := intent.PV(c.Defaults, r.Volume, claim)
	if err != nil {
		return nil, RefusePV(intent.Name, err)
	}
	return pv, nil
}

// SavePV creates a PV and closes its record. It reports false if the name belongs to another volume's PV.
// If it fails the record stays open.
func (c *Creator) SavePV(ctx context.Context, pv *corev1.PersistentVolume) (bool, error) {
	client := c.Cluster.Client.CoreV1().PersistentVolumes()
	saved, err := client.Create(ctx, pv, metav1.CreateOptions{})
	if report.Refused(err) {
		return false, RefusePV(pv.Name, err)
	}
	if apierrors.IsAlreadyExists(err) {
		saved, err = client.Get(ctx, pv.Name, metav1.GetOptions{})
		if err == nil && c.Cluster.Scope.Handle(saved) != c.Cluster.Scope.Handle(pv) {
			return false, nil
		}
	}
	if err != nil {
		return false, fmt.Errorf("volume %s exists, but its PV cannot be saved yet: %w", pv.Name, err)
	}
	c.Cluster.Volumes.ApplyWrite(saved)
	c.Records.CloseFinished(pv)
	return true, nil
}

// CloseWithoutPV closes a record whose volume gets no PV. Others may have been superseded for one, and must not wait for it.
func (c *Creator) CloseWithoutPV(ctx context.Context, r *records.Record) error {
	if r.MayExist && !r.MaybeUsed && c.Cluster.Volumes.Get(r.Name) == nil {
		if err := c.Successors.Withdraw(ctx, r.Name, c.PlaceOf(r)); err != nil {
			return err
		}
	}
	c.Records.Close(r)
	return nil
}
