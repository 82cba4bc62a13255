// Package journal keeps, in one ConfigMap or Lease, a durable record of each driver call whose
// effect could be forgotten. Commits are compare-and-swap and batched. What a record
// means is its owner's business.
//
// Whoever can write the ConfigMap is as good as a storage administrator. So records are not kept on claims, which tenants
// can edit, and which would need a finalizer that upstream does not remove after a rollback.
package journal

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"k8s.io/apimachinery/pkg/util/rand"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

var (
	// ErrFull means that a record must wait for others to close.
	ErrFull = errors.New("the journal is full")
	// ErrDeposed means that a later leader has taken the journal over.
	ErrDeposed = errors.New("a later leader has taken over the journal")
)

// Kind is what sets one role's journal apart. Each role has its own, because each has its own leader.
type Kind struct {
	// ConfigMap names it. The node is empty except under --node-deployment.
	ConfigMap func(driver, node string) string
	// Label is the value of wellknown.LabelJournal on it.
	Label string
	// MaxCommitGap is how far apart commits can be under load, so that each carries many records.
	MaxCommitGap time.Duration
	// FailureMessage is logged when a commit fails.
	FailureMessage string
}

// Config describes one writer of a journal.
type Config struct {
	Kind Kind
	// Store is nil for a journal that lives in memory only.
	Store *Store
	// Other, if set, is the journal's other form, whose records a writer takes over.
	// OtherDenied says that this process was not allowed to read it when it started.
	Other       *Store
	OtherDenied bool
	// SealKey seals what is kept in a Lease.
	SealKey []byte
	// Namespace is the ConfigMap's.
	Namespace    string
	Driver, Node string
	// Writer is unique to this process.
	Writer string
	// Election is nil without leader election.
	Election *Election
	// Memory, if set, is shared by all terms of this process.
	Memory *Memory
	// OnAdopt hears of each record that this writer finds and did not open.
	OnAdopt func(Record)
	// Validate, if set, vets such a record. An error makes the journal unreadable.
	Validate func(Record) error
	// Vouch reports whether a valid record that anyone may have written is safe to act on. If it is nil, none is.
	Vouch func(context.Context, Record) bool
	// OnDiscard, if set, hears of a record that is dropped while open, with the reason as a sentence. It may not be valid.
	OnDiscard func(record Record, why string)
	// OnChange hears that a broken journal works again.
	OnChange func()
	// OnRoom, if set, hears that a Share which got a FullError has room for some records. It reports whether more than those wait.
	OnRoom func(share Share, records int) (more bool)
}

// Name is the name of the journal's ConfigMap.
func (c Config) Name() string { return c.Kind.ConfigMap(c.Driver, c.Node) }

// Journal is one writer's handle. Run must be running for its methods to return.
type Journal struct {
	cfg  Config
	kick chan struct{}
	read *syncx.Batch

	// Owned by Run.
	object   *object // nil when it must be read again
	version  string  // of the last object seen
	started  bool    // whether this writer's first commit is known to have happened
	epoch    int64
	answered map[string]bool // by record ID, the marks that the first commit cleared
	other    time.Time       // when another writer was last seen
	written  time.Time       // when this writer last wrote
	seen     Mark            // what it wrote then; before that, what the Lease saw
	// unsaved says that doc has corrections which the stored journal lacks.
	unsaved bool
	// fullness is that of the last commit, and refused the last record of each Share that found no room.
	fullness float64
	refused  map[Share]Record
	// resignDue says that the term is to end after the next write.
	resignDue bool
	move      move
	discarded map[string]bool // by record ID

	mu        sync.Mutex
	doc       document // as last read or written
	size      int
	err       error           // of the last commit
	known     map[string]bool // IDs that the owner has heard of
	delivered bool            // whether it has heard of those in the first read
	opens     []*request
	flushes   []*request
	closes    map[string]time.Time // by record ID
}

// request is a caller waiting for the next commit.
type request struct {
	record   Record
	replaces string
	reread   bool
	stop     bool
	answered []string
	err      error
	done     chan struct{}
}

// New returns a journal that has not been read yet.
func New(cfg Config) *Journal {
	j := &Journal{cfg: cfg, kick: make(chan struct{}, 1), known: map[string]bool{}, closes: map[string]time.Time{}}
	j.refused, j.discarded = map[Share]Record{}, map[string]bool{}
	if cfg.Election != nil {
		j.seen = cfg.Election.Seen
	}
	j.read = syncx.NewBatch(readGap, func(ctx context.Context) error { return j.submit(ctx, &j.flushes, &request{reread: true}) })
	return j
}

// Open makes a record durable and returns it. If another writer has one of that
// name open, Open returns that one instead. Replaces, if set, is the ID of a
// record of the same name that this one supersedes in the same commit.
func (j *Journal) Open(ctx context.Context, record Record, replaces string) (Record, error) {
	record.ID, record.Opened = rand.String(10), time.Now().UTC().Truncate(time.Second)
	r := &request{record: record, replaces: replaces}
	if err := j.submit(ctx, &j.opens, r); err != nil {
		// The commit may have happened all the same, but no call will follow it. A
		// replacement stays: it may be all that is left of the record that it replaced.
		if replaces == "" && !errors.Is(err, ErrFull) {
			j.Close(record)
		}
		return Record{}, err
	}
	return r.record, nil
}

// Ensure returns once a record that this writer holds is durable. It costs nothing
// unless another writer has closed it.
func (j *Journal) Ensure(ctx context.Context, record Record) (Record, error) {
	j.mu.Lock()
	held, err := j.doc.records[record.Name].ID == record.ID, j.err
	j.mu.Unlock()
	if held && !errors.Is(err, ErrDeposed) && !errors.Is(err, ErrUnreadable) {
		return record, nil
	}
	r := &request{record: record}
	if err := j.submit(ctx, &j.opens, r); err != nil {
		return Record{}, err
	}
	return r.record, nil
}

// Amend makes a new State and Continuity of an open record durable. It needs no room.
func (j *Journal) Amend(ctx context.Context, record Record) error {
	return j.submit(ctx, &j.flushes, &request{record: record})
}

// Stores reads the journal and reports whether any open record matches. It is for
// a caller that has to go on while the journal cannot be written.
func (j *Journal) Stores(ctx context.Context, matches func(Record) bool) (bool, error) {
	records, _, err := j.cfg.stored(ctx)
	return slices.ContainsFunc(records, matches), err
}

// IsElected reports whether this writer holds a Lease.
func (j *Journal) IsElected() bool { return j.cfg.Election != nil }

// Holds reports whether a record was open when the journal was last read or written.
func (j *Journal) Holds(record Record) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.doc.records[record.Name].ID == record.ID
}

// Close ends a record. It becomes durable with the next commit, within about a second.
func (j *Journal) Close(record Record) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if _, pending := j.closes[record.ID]; !pending {
		j.closes[record.ID] = time.Now()
	}
	if len(j.closes) == 1 {
		j.wake()
	}
}

// Refresh returns once the records that any writer opened before t have been
// passed to OnAdopt. Under election there is no other writer, so it reads only
// if the journal has not been read yet.
func (j *Journal) Refresh(ctx context.Context, t time.Time) error {
	if j.IsCurrent() {
		return nil
	}
	return j.read.Since(ctx, t)
}

// IsCurrent reports whether every stored record is known, with no need to read again.
func (j *Journal) IsCurrent() bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	onlyWriter := j.cfg.Election != nil || j.cfg.Store == nil
	return onlyWriter && j.delivered && !errors.Is(j.err, ErrUnreadable)
}

// FlushCloses returns once the closes of the records that match are durable.
func (j *Journal) FlushCloses(ctx context.Context, matches func(Record) bool) error {
	j.mu.Lock()
	pending := false
	for _, record := range j.doc.records {
		_, closing := j.closes[record.ID]
		pending = pending || closing && matches(record)
	}
	j.mu.Unlock()
	if !pending {
		return nil
	}
	return j.submit(ctx, &j.flushes, &request{})
}

// Stop commits the pending closes and marks the records with the given IDs as answered.
// If any are open it writes in any case, which brings back a journal that was deleted.
func (j *Journal) Stop(ctx context.Context, answered []string) error {
	return j.submit(ctx, &j.flushes, &request{stop: true, answered: answered})
}

// Stats describes a journal for metrics.
type Stats struct {
	Open int
	// Bytes is the compressed size, and Limit the most that its form allows.
	Bytes, Limit int
	Oldest       time.Time
	Err          error
}

// Stats returns the state as of the last commit.
func (j *Journal) Stats() Stats {
	j.mu.Lock()
	defer j.mu.Unlock()
	stats := Stats{Bytes: j.size, Limit: j.cfg.form().maxSize(), Err: j.err}
	for _, record := range j.doc.records {
		if record.Closed {
			continue
		}
		stats.Open++
		if stats.Oldest.IsZero() || record.Opened.Before(stats.Oldest) {
			stats.Oldest = record.Opened
		}
	}
	return stats
}

func (j *Journal) submit(ctx context.Context, list *[]*request, r *request) error {
	r.done = make(chan struct{})
	j.mu.Lock()
	*list = append(*list, r)
	j.wake()
	j.mu.Unlock()
	select {
	case <-r.done:
		return r.err
	case <-ctx.Done():
		j.mu.Lock()
		defer j.mu.Unlock()
		*list = slices.DeleteFunc(*list, func(queued *request) bool { return queued == r })
		return ctx.Err()
	}
}

func (j *Journal) wake() {
	select {
	case j.kick <- struct{}{}:
	default:
	}
}
