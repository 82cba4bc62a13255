// Package records is the provisioner's side of the journal. A record is opened before the first CreateVolume under
// a name, and closed when that volume has a PV or is known not to exist. So no crash can make a volume forgotten.
package records

import (
	"cmp"
	"context"
	"errors"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// TopicJournal is signalled when a broken journal works again.
const TopicJournal = "journal"

// TopicRoom is signalled when a full journal has room again for a share.
func TopicRoom(share journal.Share) string {
	return TopicJournal + "/" + share.Class + "/" + share.Namespace
}

// Config describes a Book.
type Config struct {
	Cluster      *cluster.Cluster
	Journal      journal.Config
	Naming       Naming
	LateCallWait time.Duration
	// OnOrphan hears of a record that its claim may not be waiting for, or of a claim's AttemptKey.
	OnOrphan func(name string)
	// OnClose hears of a record that has ended, and OnSourceFreed of one that no longer holds its data source.
	OnClose, OnSourceFreed func(*Record)
}

// Book holds the open records, for one term.
type Book struct {
	Journal  *journal.Journal
	Attempts *Attempts
	// LateCreates and LateDeletes go by the volume's name.
	LateCreates, LateDeletes *call.Late
	// GotPV marks the claims whose PV was created, until the cache shows that they no longer wait.
	GotPV syncx.Map[types.UID, bool]

	cfg     Config
	index   index
	started time.Time
	locks   syncx.Locks
}

// New returns a Book whose Journal has not started.
func New(cfg Config) *Book {
	b := &Book{cfg: cfg, started: time.Now(), LateCreates: call.NewLate(cfg.LateCallWait), LateDeletes: call.NewLate(cfg.LateCallWait)}
	cfg.Journal.OnAdopt, cfg.Journal.Validate = b.adopt, validateRecord
	b.Journal = journal.New(cfg.Journal)
	b.Attempts = &Attempts{naming: cfg.Naming, cluster: cfg.Cluster, journal: b.Journal, index: &b.index, durable: cfg.Journal.Store != nil}
	return b
}

// LockVolume keeps all work on one volume name apart: its creation, its recovery and its deletion.
func (b *Book) LockVolume(ctx context.Context, name string) (unlock func(), err error) {
	return b.locks.Lock(ctx, name)
}

// WaitRead returns nil once this term has adopted the records that it found.
func (b *Book) WaitRead(ctx context.Context) error {
	return explainJournal(b.Journal.Refresh(ctx, b.started))
}

// Named returns the open record of a volume name, or nil.
func (b *Book) Named(name string) *Record { return b.index.named(name) }

// OfClaim returns a claim's open records.
func (b *Book) OfClaim(claim types.UID) []*Record { return b.index.ofClaim(claim) }

// IsWanted reports whether the cache shows a claim that waits for a record's volume.
func (b *Book) IsWanted(r *Record) bool {
	return claimWaits(b.cfg.Cluster, r.Claim) && !b.Attempts.IsAbandoned(r)
}

func claimWaits(c *cluster.Cluster, claim journal.Claim) bool {
	return c.NeedsVolume(c.CachedClaim(refTo(claim)))
}

// Open commits a record. No call may precede it.
func (b *Book) Open(ctx context.Context, claim journal.Claim, attempt int, intent translate.VolumeIntent) (*Record, error) {
	wanted, err := encodeRecord(claim, intent)
	if err != nil {
		return nil, err
	}
	wanted.State = state{Attempt: attempt}.encode()
	stored, err := b.Journal.Open(ctx, wanted, "")
	if err != nil {
		return nil, explainJournal(err)
	}
	// If the record is another writer's, the journal has had it adopted already.
	r := Read(stored)
	if r.Claim != claim || r.Attempt != attempt {
		return nil, NameTaken(intent.Name)
	}
	return b.track(r), nil
}

// NameTaken is the error for a name that two claims have got.
func NameTaken(name string) error {
	return queue.Retryf("the name %s is taken by the volume of another claim", name).
		WithHint("Raise --volume-name-uuid-length, or recreate the claim so that it gets another name")
}

// track indexes a record that was just committed.
func (b *Book) track(r *Record) *Record {
	r = b.index.put(r)
	// The claim may have left while the commit was under way, too early to find the record.
	if !b.IsWanted(r) {
		b.cfg.OnOrphan(r.Name)
	}
	return r
}

// adopt takes on a record that another process opened.
func (b *Book) adopt(found journal.Record) {
	defer b.cfg.OnOrphan(found.Name)
	if found.Closed {
		b.index.putAttemptEntry(found)
		return
	}
	r := Read(found)
	r.Adopted, r.MayExist, r.Unanswered = true, true, !found.Answered
	r = b.index.put(r)
	for _, name := range []string{r.Name, r.SpareName()} {
		if pv := b.cfg.Cluster.Volumes.Get(name); pv != nil {
			b.CloseFinished(pv)
		}
	}
	if !found.Answered {
		// The call that the other process made can be no later than now.
		b.LateCreates.Expect(r.Name)
	}
}

// Ensure comes just before a call. Without election, another writer may have closed the record or replaced it.
// In the second case it is closed here too.
func (b *Book) Ensure(ctx context.Context, r *Record) error {
	stored, err := b.Journal.Ensure(ctx, r.stored())
	if err != nil {
		return explainJournal(err)
	}
	if stored.ID != r.opened.ID || r.IsClosed() {
		b.Close(r)
	}
	return nil
}

// NoteCall takes the result of a CreateVolume.
func (b *Book) NoteCall(r *Record, err error) {
	r.Unanswered = r.Unanswered || call.MayLandLate(err)
	r.Failed = r.Failed || call.OutcomeOf(err) == call.Unproven && driver.CodeOf(err) != codes.AlreadyExists
	if driver.CodeOf(err) != codes.Aborted {
		r.AbortedSince = time.Time{}
	} else if r.AbortedSince.IsZero() {
		r.AbortedSince = time.Now()
	}
	b.LateCreates.Note(r.Name, err)
}

// Answered lists the IDs of the records whose every call was answered. No worker may be running.
func (b *Book) Answered() (ids []string) {
	for _, r := range b.index.filter(func(r *Record) bool { return !r.Unanswered }) {
		ids = append(ids, r.opened.ID)
	}
	return ids
}

// NoteUsed stores a sign that someone has finished the volume, since the sign will not last.
func (b *Book) NoteUsed(ctx context.Context, r *Record) {
	r.MaybeUsed = true
	b.amend(ctx, r)
}

// NoteUnwanted starts the clock that ends in giving up.
func (b *Book) NoteUnwanted(ctx context.Context, r *Record, now time.Time) {
	if r.UnwantedSince.IsZero() {
		r.UnwantedSince, r.unsaved = now.UTC(), true
	}
	if r.unsaved {
		b.amend(ctx, r)
	}
}

// FreeSource lets a record's data source be deleted.
func (b *Book) FreeSource(ctx context.Context, r *Record) {
	r.sourceFreed.Store(true)
	b.amend(ctx, r)
	b.cfg.OnSourceFreed(r)
}

// amend stores what has been learnt of a record. If that fails, the next leader has to learn it again.
func (b *Book) amend(ctx context.Context, r *Record) {
	err := b.changeState(ctx, r, r.stored)
	r.unsaved = err != nil
	if err != nil {
		klog.FromContext(ctx).V(2).Info("Cannot update a record", "volume", r.Name, "err", err)
	}
}

// changeState stores a record as change returns it. It has a lock of its own, because the volume's is held during calls.
func (b *Book) changeState(ctx context.Context, r *Record, change func() journal.Record) error {
	unlock, err := b.locks.Lock(ctx, "state/"+r.Name)
	if err != nil {
		return err
	}
	defer unlock()
	r.amended = change()
	return b.Journal.Amend(ctx, r.amended)
}

// Close ends a record.
func (b *Book) Close(r *Record) {
	b.Journal.Close(r.opened)
	if wasClosed := r.closed.Swap(true); !wasClosed {
		b.index.remove(r)
		b.cfg.OnClose(r)
		if r.HoldsSource() {
			b.cfg.OnSourceFreed(r)
		}
	}
}

// CloseFinished closes the record that a PV fulfils. The cache holds only this driver's PVs.
func (b *Book) CloseFinished(pv *corev1.PersistentVolume) {
	r := cmp.Or(b.Named(pv.Name), b.Named(withoutSpare(pv.Name)))
	if r == nil || pv.Spec.ClaimRef == nil {
		return
	}
	switch uid := pv.Spec.ClaimRef.UID; {
	case uid == translate.UnbindableUID(r.Claim.UID):
		b.Close(r)
	// Whoever gave the claim a name that it had left may have got another volume for it.
	case uid == r.Claim.UID && !b.Attempts.IsAbandoned(r):
		b.GotPV.Set(uid, true)
		// In this order, so that the mark cannot outlive a claim that leaves the cache just now.
		if !claimWaits(b.cfg.Cluster, r.Claim) {
			b.GotPV.Delete(uid)
		}
		b.Close(r)
	}
}

func explainJournal(err error) error {
	var full *journal.FullError
	switch {
	case err == nil:
		return nil
	case errors.As(err, &full):
		return queue.Retry(err).WithHint("Nothing is lost: this volume is created when others have finished").WakeOn(TopicRoom(full.Share))
	case errors.Is(err, journal.ErrUnreadable):
		return queue.Retryf("provisioning is stopped: %w", err).
			WithHint("Run the release that wrote the journal or restore it; deleting it starts a new one, and may leak the volumes that it named").
			WakeOn(TopicJournal)
	case errors.Is(err, journal.ErrDeposed):
		return queue.Race(err)
	default:
		// Without the wrapping: a conflict that outlasts the journal's own retries is worth a Warning.
		return queue.Retry(errors.New("cannot write the journal: " + err.Error())).
			WithHint("Check the API server, and Outrigger's permissions and quota for that object").
			WakeOn(TopicJournal)
	}
}
