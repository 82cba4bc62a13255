package records

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/datasource"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// Guard answers those who must not go on while a record is open: the deletion of a volume, and the release of a data source.
type Guard struct{ book *Book }

// Guard returns the Book's side that faces them.
func (b *Book) Guard() Guard { return Guard{b} }

// LockVolume implements reclaim.Records.
func (g Guard) LockVolume(ctx context.Context, name string) (unlock func(), err error) {
	return g.book.LockVolume(ctx, name)
}

// CloseDurably implements reclaim.Records. The caller holds the volume's lock.
func (g Guard) CloseDurably(ctx context.Context, pv *corev1.PersistentVolume, since time.Time) error {
	readErr := g.book.Journal.Refresh(ctx, since)
	g.book.CloseFinished(pv)
	handle := g.book.cfg.Cluster.Scope.Handle(pv)
	// The claimRef may have been changed since; the name says that it is the same volume.
	if r := g.book.Named(pv.Name); r != nil {
		provisioned := pv.Annotations[wellknown.AnnProvisionedBy] != ""
		claimGone := g.book.cfg.Cluster.CachedClaim(r.ClaimRef()) == nil
		sameVolume := r.Volume == nil || r.Volume.GetVolumeId() == handle
		if provisioned && claimGone && sameVolume {
			g.book.Close(r)
		}
	}
	isThisVolume := func(source translate.Source) bool { return source.Handle == handle }
	return explainJournal(g.awaitNotStored(ctx, readErr, func(r journal.Record) bool {
		// In a journal that was not read, no open record holds its clone's source.
		return r.Name == pv.Name || r.Name == withoutSpare(pv.Name) || readErr != nil && copiesFrom(r, isThisVolume)
	}))
}

// AwaitLateCreate implements reclaim.Records. It takes over the wait that an earlier leader has written on the PV.
func (g Guard) AwaitLateCreate(pv *corev1.PersistentVolume) error {
	if until, err := time.Parse(time.RFC3339, pv.Annotations[wellknown.AnnLateCallUntil]); err == nil {
		g.book.LateCreates.InheritUntil(pv.Name, until)
	}
	return g.AwaitLateCreateOf(pv.Name)
}

// AwaitLateCreateOf returns nil unless a CreateVolume under a name could still land.
func (g Guard) AwaitLateCreateOf(name string) error {
	const why = "a CreateVolume for %s went unanswered and could still take effect after a delete, so deleting waits for --late-call-wait"
	return g.book.LateCreates.Await(name, fmt.Sprintf(why, name))
}

// OpenClone is the provisioner's reason to keep a volume: a replay would need it as its source.
func (g Guard) OpenClone(handle string) *inuse.Use {
	r := g.fromSource(hasHandle(translate.KindClaim, handle))
	if r == nil {
		return nil
	}
	return &inuse.Use{Because: r.Name + ", a clone of it, may be unfinished", Until: "that clone is finished or given up. " + g.wayOut(r)}
}

// wayOut says how to end a record that holds its source.
func (g Guard) wayOut(r *Record) string {
	if g.book.IsWanted(r) {
		return "To end that, delete claim " + r.ClaimKey()
	}
	return call.DismissHint(r.Name)
}

// CopyOf implements datasource.Records.
func (g Guard) CopyOf(source translate.Source) (volume string) {
	if r := g.fromSource(sameAs(source)); r != nil {
		return r.Name
	}
	return ""
}

// ConfirmNoCopy implements datasource.Records.
func (g Guard) ConfirmNoCopy(ctx context.Context, source translate.Source) (none bool, err error) {
	readErr := g.book.Journal.Refresh(ctx, time.Now())
	if g.CopyOf(source) != "" {
		return false, nil
	}
	err = g.awaitNotStored(ctx, readErr, func(r journal.Record) bool { return copiesFrom(r, sameAs(source)) })
	return err == nil, err
}

func sameAs(source translate.Source) func(translate.Source) bool {
	return func(other translate.Source) bool { return datasource.Key(other) == datasource.Key(source) }
}

func hasHandle(kind, handle string) func(translate.Source) bool {
	return func(source translate.Source) bool { return source.Kind == kind && source.Handle == handle }
}

// fromSource returns an open record that holds a data source which matches, or nil.
func (g Guard) fromSource(matches func(translate.Source) bool) *Record {
	return cmp.Or(g.book.index.filter(func(r *Record) bool { return r.HoldsSource() && matches(*r.Intent.Source) })...)
}

// copiesFrom reports whether a stored record holds a data source that matches.
func copiesFrom(stored journal.Record, matches func(translate.Source) bool) bool {
	intent, err := decodeRecord(stored)
	s, _ := decodeState(stored) // one that is damaged frees nothing
	return err == nil && intent.Source != nil && !s.SourceFreed && matches(*intent.Source)
}

// awaitNotStored returns once the closes of the matching records are durable. A journal that
// cannot be written is no reason to wait, unless it stores such a record.
func (g Guard) awaitNotStored(ctx context.Context, readErr error, matches func(journal.Record) bool) error {
	err := readErr
	if err == nil {
		err = g.book.Journal.FlushCloses(ctx, matches)
	}
	if err == nil || errors.Is(err, journal.ErrDeposed) {
		return err
	}
	if stored, getErr := g.book.Journal.Stores(ctx, matches); stored || getErr != nil {
		return err
	}
	return nil
}

// closeTimeout is needed because the provisioner's term can end before it has written a close.
const closeTimeout = 10 * time.Second

// Restores is the provisioner's reason to keep a snapshot: the replay of a restore that is in doubt needs it as its source.
// It outlives the terms.
type Restores struct {
	// stored is nil without a stored journal, and leading between terms.
	stored  *journal.Reader
	leading atomic.Pointer[Book]
}

// NewRestores takes the provisioner's journal and --journal-give-up-after.
func NewRestores(stored journal.Config, giveUpAfter time.Duration) *Restores {
	if stored.Store == nil {
		return &Restores{}
	}
	return &Restores{stored: journal.NewReader(stored, giveUpAfter)}
}

// Follow goes by a term's Book until stop is called.
func (r *Restores) Follow(book *Book) (stop func()) {
	r.leading.Store(book)
	return func() { r.leading.Store(nil) }
}

// Known implements inuse.Reason.
func (r *Restores) Known(handle string) *inuse.Use {
	book := r.leading.Load()
	if book == nil {
		return nil
	}
	if open := book.Guard().fromSource(hasHandle(translate.KindSnapshot, handle)); open != nil {
		return r.use(handle, open.Name, book.Guard().wayOut(open))
	}
	return nil
}

// Confirm implements inuse.Reason. After a crash the snapshotter can lead before the provisioner does. It then reads the journal.
func (r *Restores) Confirm(ctx context.Context, handle string, _ time.Time) (*inuse.Use, error) {
	isRestore := func(record journal.Record) bool {
		return !record.Closed && copiesFrom(record, hasHandle(translate.KindSnapshot, handle))
	}
	book := r.leading.Load()
	knowsAll := book != nil && book.Journal.IsCurrent()
	if use := r.Known(handle); use != nil || r.stored == nil {
		return use, nil
	}
	if !knowsAll {
		return r.findStored(ctx, handle, isRestore)
	}
	// A record whose close a crash undid would be replayed without its snapshot.
	ctx, cancel := context.WithTimeout(ctx, closeTimeout)
	defer cancel()
	return nil, explainJournal(book.Guard().awaitNotStored(ctx, nil, isRestore))
}

func (r *Restores) findStored(ctx context.Context, handle string, isRestore func(journal.Record) bool) (*inuse.Use, error) {
	all, err := r.stored.Records(ctx)
	if err != nil {
		return nil, fmt.Errorf("cannot read the journal, to look for a restore from the snapshot: %w", err)
	}
	if i := slices.IndexFunc(all, isRestore); i >= 0 {
		return r.use(handle, all[i].Name, "If its claim is gone, and this lasts, run `kubectl outrigger dismiss "+all[i].Name+"`"), nil
	}
	return nil, nil
}

func (r *Restores) use(handle, volume, wayOut string) *inuse.Use {
	confirmed := queue.Sparse(func(ctx context.Context) bool {
		use, err := r.Confirm(ctx, handle, time.Now())
		return use == nil && err == nil
	})
	ended := func(ctx context.Context) bool { return r.Known(handle) == nil && confirmed(ctx) }
	return &inuse.Use{
		Because: volume + ", a volume restored from it, may be unfinished",
		Until:   "that volume is finished or given up. " + wayOut,
		Ended:   ended,
	}
}
