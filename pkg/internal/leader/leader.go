// Package leader elects each role on a Lease of its own, in the format of
// client-go's elector so that upstream's sidecars and Outrigger exclude each
// other. Unlike that elector it watches the Lease, drains before it releases,
// and stands by again after a loss.
package leader

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcoordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// ErrNotLeader refuses a call that would start past the renew deadline.
var ErrNotLeader = errors.New("this replica no longer holds the Lease")

// drainTime is how long running calls may take to finish after a stop. It is
// short because the journal makes cutting one off safe, and a standby is waiting.
const drainTime = time.Second

// Role is one job that is elected.
type Role struct {
	Name, Lease string
	// Combined, if set, is the Lease of upstream's csi-sidecars. The role does not lead while that is held.
	Combined string
	// Journaled says that it keeps a durable journal.
	Journaled bool
	// Lead does the job. It must return soon after the term's CallCtx ends.
	Lead func(Leadership)
	// NewOutage, if set, is for a driver that is down. Its result is called now and then, for as long as nobody else takes the Lease.
	NewOutage func() (tell func())
}

// Leadership is what a role has won for one term.
type Leadership struct {
	// AcceptCtx ends when no new work may start, CallCtx when running calls must be cut
	// off, and LeaseCtx when the Lease is gone. On a loss all three end at once.
	AcceptCtx, CallCtx, LeaseCtx context.Context
	// Check returns ErrNotLeader past the renew deadline. It reads the clock, so it
	// is right even when the process was frozen and no timer has fired yet.
	Check func() error
	// NoLeaderSince is a time since which no other process has led the role. Caches that
	// were listed after it have missed nothing. It is zero without election.
	NoLeaderSince time.Time
	// Lease is empty without election. Since is the first of the unbroken run of
	// terms, up to Transitions, that were held by an Outrigger with a journal.
	Lease              types.UID
	Transitions, Since int32
	// Journal, Commits and Spare are what the Lease showed of the role's journal when the term began.
	Journal types.UID
	Commits int64
	Spare   []byte
	// Holder is nil without election.
	Holder *Holder
}

// Config describes a Set.
type Config struct {
	// Leases is nil without election: every role then leads from the start.
	Leases   typedcoordinationv1.LeaseInterface
	Identity string
	Labels   map[string]string
	Roles    []Role

	LeaseDuration, RenewDeadline, RetryPeriod time.Duration
	// KeepOnExit lets the Leases expire when the process ends, instead of releasing them.
	KeepOnExit bool
	// DriverDown returns for how long the driver has been away. No Lease is taken
	// while it is, and none is kept beyond DriverGrace.
	DriverDown  func() time.Duration
	DriverGrace time.Duration
	Registry    prometheus.Registerer
}

// Set runs the election of every role of one process.
type Set struct {
	cfg      Config
	leading  *prometheus.GaugeVec
	slowpath *prometheus.CounterVec
	// deadlines holds, by role, when the running term must end.
	deadlines syncx.Map[string, time.Time]
	renewals  syncx.Map[string, observedRenewal]
	vacancies syncx.Map[string, vacancy]
}

// New returns a Set that has not started.
func New(cfg Config) *Set {
	s := &Set{
		cfg: cfg,
		leading: prometheus.NewGaugeVec(
			prometheus.GaugeOpts{Name: "leader_election_master_status", Help: "1 while this replica holds the Lease."},
			[]string{"name"},
		),
		slowpath: prometheus.NewCounterVec(
			prometheus.CounterOpts{Name: "leader_election_slowpath_total", Help: "Renewals that had to read the Lease again."},
			[]string{"name"},
		),
	}
	cfg.Registry.MustRegister(s.leading, s.slowpath)
	if cfg.Leases != nil {
		for _, role := range cfg.Roles {
			s.leading.WithLabelValues(role.Lease)
			s.slowpath.WithLabelValues(role.Lease)
		}
	}
	return s
}

// Run leads or stands by until ctx ends, and returns when every role has stopped and every Lease is released.
func (s *Set) Run(ctx context.Context) {
	var roles sync.WaitGroup
	for _, role := range s.cfg.Roles {
		ctx := klog.NewContext(ctx, klog.FromContext(ctx).WithValues("role", role.Name))
		roles.Go(func() {
			if s.cfg.Leases == nil {
				serve(ctx, context.WithoutCancel(ctx), role, Leadership{Check: func() error { return nil }})
				return
			}
			for ctx.Err() == nil {
				if lease, at, noLeaderSince := s.acquire(ctx, role); lease != nil {
					s.hold(ctx, role, lease, at, noLeaderSince)
				}
			}
		})
	}
	roles.Wait()
}

// Check fails if a role is still at work long after its Lease ran out, which only a deadlock explains.
func (s *Set) Check() error {
	const tolerance = 20 * time.Second
	for role, deadline := range s.deadlines.Snapshot() {
		if time.Since(deadline) > s.cfg.LeaseDuration-s.cfg.RenewDeadline+tolerance {
			return errors.New("the " + role + " has not stopped although its Lease has expired")
		}
	}
	return nil
}

// serve runs a role until stop or held ends, and returns once it has stopped.
func serve(stop, leaseCtx context.Context, role Role, term Leadership) {
	acceptCtx, stopAccepting := context.WithCancel(leaseCtx)
	defer stopAccepting()
	callCtx, cutOffCalls := context.WithCancel(leaseCtx)
	defer cutOffCalls()
	defer context.AfterFunc(stop, func() {
		stopAccepting()
		time.AfterFunc(drainTime, cutOffCalls)
	})()
	term.AcceptCtx, term.CallCtx, term.LeaseCtx = acceptCtx, callCtx, leaseCtx
	klog.FromContext(leaseCtx).Info("Role started")
	role.Lead(term)
	klog.FromContext(leaseCtx).Info("Role stopped")
}

func (s *Set) hold(ctx context.Context, role Role, lease *coordinationv1.Lease, acquired, noLeaderSince time.Time) {
	leaseCtx, lose := context.WithCancel(context.WithoutCancel(ctx))
	defer lose()
	stop, resign := context.WithCancel(ctx)
	defer resign()
	s.deadlines.Set(role.Name, acquired.Add(s.cfg.RenewDeadline))
	defer s.deadlines.Delete(role.Name)
	s.leading.WithLabelValues(role.Lease).Set(1)
	defer s.leading.WithLabelValues(role.Lease).Set(0)

	n := noteOf(lease)
	h := &Holder{leaseCtx: leaseCtx, resign: resign, requests: make(chan chan<- error), note: n}
	term := Leadership{
		NoLeaderSince: noLeaderSince,
		Lease:         lease.UID,
		Transitions:   n.Transitions,
		Since:         n.Since,
		Journal:       n.Journal,
		Commits:       n.Commits,
		Spare:         n.Spare,
		Holder:        h,
	}
	term.Check = func() error {
		if leaseCtx.Err() != nil || !time.Now().Before(s.deadlines.Get(role.Name)) {
			return ErrNotLeader
		}
		return nil
	}
	var lost atomic.Bool
	var renewing sync.WaitGroup
	renewing.Go(func() {
		if err := s.renew(leaseCtx, role, lease, h); err != nil {
			lost.Store(true)
			lose()
			klog.FromContext(ctx).Error(err, "Lost the Lease; standing by", "lease", role.Lease)
		}
	})
	renewing.Go(func() { s.yieldToCombined(leaseCtx, role, n.Combined, h) })
	serve(stop, leaseCtx, role, term)
	lose()
	renewing.Wait()
	if !lost.Load() && (ctx.Err() == nil || !s.cfg.KeepOnExit) {
		s.release(context.WithoutCancel(ctx), role, lease, h)
	}
}

// renew keeps the Lease until ctx ends, or returns why it could not.
func (s *Set) renew(ctx context.Context, role Role, lease *coordinationv1.Lease, h *Holder) error {
	err := errors.New("the process was not running")
	for pause := s.cfg.RetryPeriod; ; {
		deadline := s.deadlines.Get(role.Name)
		caller := h.awaitRenewal(min(pause, time.Until(deadline)))
		if ctx.Err() != nil {
			return nil
		}
		start := time.Now()
		if !start.Before(deadline) {
			return errors.Join(errors.New("the renew deadline has passed"), err)
		}
		if down := s.cfg.DriverDown(); down > s.cfg.DriverGrace {
			klog.FromContext(ctx).
				Info("Giving up the Lease, so that a replica whose driver works can take over", "driverDownFor", down.Round(time.Second))
			h.Resign()
		}
		// Half of what is left, so that one hung request does not cost the Lease.
		attempt, cancel := context.WithTimeout(ctx, max(time.Until(deadline)/2, min(time.Until(deadline), time.Second)))
		err = s.write(attempt, role, lease, func(next *coordinationv1.Lease) {
			h.annotate(next)
			next.Spec.RenewTime = ptr.To(metav1.NewMicroTime(start))
		})
		cancel()
		if caller != nil {
			caller <- err
		}
		switch {
		case ctx.Err() != nil:
			return nil
		case err == nil:
			s.deadlines.Set(role.Name, start.Add(s.cfg.RenewDeadline))
			pause = s.cfg.RetryPeriod - time.Since(start)
		case errors.Is(err, ErrNotLeader) || apierrors.IsNotFound(err):
			return err
		default:
			pause = min(s.cfg.RetryPeriod, time.Second) / 2
		}
	}
}

// write changes a Lease that we hold, and updates lease with the result.
func (s *Set) write(ctx context.Context, role Role, lease *coordinationv1.Lease, change func(*coordinationv1.Lease)) error {
	for current := lease.DeepCopy(); ; {
		change(current)
		written, err := s.cfg.Leases.Update(ctx, current, metav1.UpdateOptions{})
		if err == nil {
			*lease = *written
		}
		if !apierrors.IsConflict(err) {
			return err
		}
		s.slowpath.WithLabelValues(role.Lease).Inc()
		if current, err = s.cfg.Leases.Get(ctx, role.Lease, metav1.GetOptions{}); err != nil {
			return err
		}
		if current.UID != lease.UID || holder(current) != s.cfg.Identity {
			return ErrNotLeader
		}
	}
}

func (s *Set) release(ctx context.Context, role Role, lease *coordinationv1.Lease, h *Holder) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	err := s.write(ctx, role, lease, func(next *coordinationv1.Lease) {
		h.annotate(next)
		next.Spec.HolderIdentity, next.Spec.LeaseDurationSeconds = ptr.To(""), ptr.To[int32](1)
		next.Spec.RenewTime = ptr.To(metav1.NowMicro())
	})
	if err != nil {
		klog.FromContext(ctx).Error(err, "Cannot release the Lease; it will expire instead", "lease", role.Lease)
	}
}

// Holder is a role's way to the Lease of its term.
type Holder struct {
	leaseCtx context.Context
	resign   func()
	// requests takes the callers of Renew, each to be told of the first renewal that begins after it.
	requests chan chan<- error

	mu   sync.Mutex
	note note
	// spare, once set, gives the note its Spare.
	spare func() []byte
}

// NoteJournal has the Lease show a journal's state from its next write on.
func (h *Holder) NoteJournal(uid types.UID, commits int64, spare func() []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.note.Journal, h.note.Commits, h.spare = uid, commits, spare
}

// Renew renews the Lease now. Success proves that no later leader exists yet.
func (h *Holder) Renew(ctx context.Context) error {
	result := make(chan error, 1)
	for requests := h.requests; ; requests = nil {
		select {
		case requests <- result:
		case err := <-result:
			return err
		case <-h.leaseCtx.Done():
			return ErrNotLeader
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Resign ends the term as a stop would, releases the Lease and stands for election again.
func (h *Holder) Resign() { h.resign() }

func (h *Holder) annotate(lease *coordinationv1.Lease) {
	h.mu.Lock()
	n, spare := h.note, h.spare
	h.mu.Unlock()
	if spare != nil {
		n.Spare = spare()
	}
	n.putOn(lease)
}

// awaitRenewal returns after the pause, or earlier with a caller of Renew.
func (h *Holder) awaitRenewal(pause time.Duration) (caller chan<- error) {
	select {
	case caller = <-h.requests:
	case <-time.After(pause):
	case <-h.leaseCtx.Done():
	}
	return caller
}
