package orphan

import (
	"context"
	"fmt"

	"github.com/prometheus/client_golang/prometheus"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cache"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/records"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Warner tells of volumes that may exist without a PV, and that are no longer looked for.
type Warner struct {
	Cluster *cluster.Cluster
	Events  *report.Events
	// Journal gets the Warnings that no claim can.
	Journal corev1.ObjectReference
	GivenUp prometheus.Counter
}

// giveUp comes before a record is closed. The Warning is then all that is left of it, so that is stored first.
func (w *Warner) giveUp(ctx context.Context, r *records.Record, s situation, keep KeepReason, lastErr error) error {
	message := givenUpMessage(r, s, keep, lastErr)
	what := report.GivenUp{
		Name: r.Name, Handle: s.Volume.GetVolumeId(), Claim: r.ClaimKey(), MayBeShared: keep.Code == wellknown.RetainedMaybeShared,
	}
	err := w.Events.WarnGivenUpNow(ctx, r.ClaimRef(), wellknown.ReasonVolumeGivenUp, message, what)
	if report.Refused(err) {
		// The claim's namespace is gone, or going.
		err = w.Events.WarnGivenUpNow(ctx, w.Journal, wellknown.ReasonVolumeGivenUp, message, what)
	}
	if err != nil && !report.Refused(err) {
		return fmt.Errorf("cannot announce that volume %s is given up: %w", r.Name, err)
	}
	w.count(r.Name, r.ClaimKey(), message)
	return nil
}

func givenUpMessage(r *records.Record, s situation, keep KeepReason, lastErr error) string {
	what := fmt.Sprintf("volume %s of claim %s, which the backend may hold", r.Name, r.ClaimKey())
	if handle := s.Volume.GetVolumeId(); handle != "" {
		what = fmt.Sprintf("volume %s (handle %s) of claim %s, which the backend holds", r.Name, report.Clean(handle, 128), r.ClaimKey())
	}
	advice := "Look for that name there, and delete it unless a PV names it."
	if keep.Code != "" {
		advice = "Take care with it: " + keep.Text + "."
	}
	var cause string
	switch {
	case s.dismissed:
		cause = "An administrator has dismissed it."
	case lastErr != nil:
		cause = "The last answer: " + lastErr.Error()
	case s.isCrowdedOut():
		cause = fmt.Sprintf("Since then, %d more requests for that claim were left unfinished.", records.MaxAbandoned)
	default:
		cause = "It is a clone or a restore, so asking for it again could overwrite the other's data."
	}
	return fmt.Sprintf("Gave up on %s without a PV. %s %s", what, advice, cause)
}

// GiveUpEarlierRequest is for a name that is sent with a second request. The first cannot be replayed
// any more, since the driver would take it for the later one or overwrite that one's volume.
func (w *Warner) GiveUpEarlierRequest(r *records.Record) {
	message := fmt.Sprintf("Gave up on an earlier request for volume %s of claim %s, which had other parameters or another place. "+
		"If the backend has a volume of that name whose handle no PV names, that request made it.", r.Name, r.ClaimKey())
	w.Events.WarnGivenUp(r.ClaimRef(), wellknown.ReasonVolumeGivenUp, message, report.GivenUp{Name: r.Name, Claim: r.ClaimKey()})
	w.count(r.Name, r.ClaimKey(), message)
}

// GiveUpDropped is for a record that the journal has dropped. The Warning is on the journal, since the claim may be made up too.
func (w *Warner) GiveUpDropped(stored journal.Record, why string) {
	if w.Cluster.Volumes.Get(stored.Name) != nil {
		return
	}
	name, claim := report.Clean(stored.Name, 128), report.Clean(cache.Key(stored.Claim.Namespace, stored.Claim.Name), 320)
	message := fmt.Sprintf("Gave up on volume %s of claim %s, which the backend may hold without a PV. %s "+
		"If it is there, look at it before you delete it: it may hold data.", name, claim, why)
	w.Events.WarnGivenUp(w.Journal, wellknown.ReasonVolumeGivenUp, message, report.GivenUp{Name: name, Claim: claim})
	w.count(name, claim, message)
}

func (w *Warner) count(name, claim, message string) {
	w.GivenUp.Inc()
	klog.ErrorS(nil, "Gave up on a volume", "volume", name, "claim", claim, "message", report.Clean(message, 1024))
}
