package leader

import (
	"context"
	"encoding/json"
	"maps"
	"math"
	"slices"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

// recheckInterval is how soon to look again at something that is about to change.
const recheckInterval = 200 * time.Millisecond

// note is the Lease's wellknown.AnnTerm. Upstream leaves the annotation in place
// but counts a transition, which is how its terms are recognised.
type note struct {
	Holder      string   `json:"holder"`
	Roles       []string `json:"roles"`
	Transitions int32    `json:"transitions"`
	Journaled   bool     `json:"journaled"`
	Since       int32    `json:"since"`
	// Journal and Commits are the role's journal as its holder last wrote it.
	Journal types.UID `json:"journal,omitempty"`
	Commits int64     `json:"commits,omitempty"`
	// Spare is that journal's own copy of its open records.
	Spare []byte `json:"spare,omitempty"`
	// Lease is the object that the note was written on. One from a backup has another UID.
	Lease types.UID `json:"lease,omitempty"`
	// Combined is the version that the Lease of csi-sidecars had when the term began. Another one means that it has led since.
	Combined string `json:"combined,omitempty"`
}

// noteOf returns the note on a Lease if it describes the latest term, else the zero note.
func noteOf(lease *coordinationv1.Lease) note {
	var n note
	if json.Unmarshal([]byte(lease.Annotations[wellknown.AnnTerm]), &n) != nil ||
		n.Transitions != ptr.Deref(lease.Spec.LeaseTransitions, 0) || holder(lease) != "" && holder(lease) != n.Holder {
		return note{}
	}
	if n.Lease != lease.UID {
		n.Lease, n.Spare = lease.UID, nil // those records belong to the original cluster
	}
	return n
}

func (n note) putOn(lease *coordinationv1.Lease) {
	encoded, _ := json.Marshal(n) // strings and numbers always encode
	metav1.SetMetaDataAnnotation(&lease.ObjectMeta, wellknown.AnnTerm, string(encoded))
}

func holder(lease *coordinationv1.Lease) string { return ptr.Deref(lease.Spec.HolderIdentity, "") }

// observedRenewal is when this process first saw a Lease's latest renewal. Expiry counts
// from then and not from the time in the Lease, so clocks need not agree.
type observedRenewal struct {
	holder  string
	renewed time.Time
	expires time.Time
}

// observe returns how long a Lease is still taken by someone else. A Lease that
// was deleted runs out like any other: its holder may not have noticed yet.
func (s *Set) observe(name string, lease *coordinationv1.Lease) time.Duration {
	seen := s.renewals.Get(name)
	if lease != nil {
		renewed := ptr.Deref(lease.Spec.RenewTime, metav1.MicroTime{}).Time
		if seen.holder != holder(lease) || !seen.renewed.Equal(renewed) {
			duration := time.Duration(ptr.Deref(lease.Spec.LeaseDurationSeconds, 0)) * time.Second
			seen = observedRenewal{holder(lease), renewed, time.Now().Add(duration)}
			s.renewals.Set(name, seen)
		}
	}
	if seen.holder == "" || seen.holder == s.cfg.Identity {
		return 0
	}
	return max(0, time.Until(seen.expires))
}

// read returns a Lease, or nil if there is none, and how long it is still taken.
func (s *Set) read(ctx context.Context, name string) (*coordinationv1.Lease, time.Duration, error) {
	ctx, cancel := context.WithTimeout(ctx, s.cfg.RenewDeadline)
	defer cancel()
	lease, err := s.cfg.Leases.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		lease, err = nil, nil
	}
	if err != nil {
		return nil, 0, err
	}
	return lease, s.observe(name, lease), nil
}

// vacancy is a version of a Lease that nobody held, and when it was seen.
type vacancy struct {
	version string
	at      time.Time
}

func versionOf(lease *coordinationv1.Lease) string {
	if lease == nil {
		return ""
	}
	return lease.ResourceVersion
}

// ObserveLeases takes a first look at the Leases, before the caches are listed. A role whose
// Lease is free now and untouched until it is taken can then trust that list.
func (s *Set) ObserveLeases(ctx context.Context) {
	if s.cfg.Leases == nil {
		return
	}
	for _, role := range s.cfg.Roles {
		if lease, taken, err := s.read(ctx, role.Lease); err == nil && taken == 0 {
			s.vacancies.Set(role.Lease, vacancy{versionOf(lease), time.Now()})
		}
	}
}

// acquire stands by until it holds the role's Lease, and returns it with the time from
// which the hold counts and the time since which it was vacant. It returns nil when ctx ends.
func (s *Set) acquire(ctx context.Context, role Role) (_ *coordinationv1.Lease, at, noLeaderSince time.Time) {
	c := candidate{observed: s.vacancies.Get(role.Lease), logger: klog.FromContext(ctx).WithValues("lease", role.Lease)}
	s.vacancies.Delete(role.Lease)
	for ctx.Err() == nil {
		lease, taken, err := s.read(ctx, role.Lease)
		var combined *coordinationv1.Lease
		var combinedTaken time.Duration
		if err == nil && taken == 0 {
			combined, combinedTaken, err = s.readCombined(ctx, role, lease)
		}
		switch {
		case err == nil && taken > 0:
			c.sawHolder(s.renewals.Get(role.Lease).holder)
			s.awaitVacancy(ctx, role.Lease, lease, taken)
		case err == nil && combinedTaken > 0:
			c.sawHolder(s.renewals.Get(role.Combined).holder + " of " + role.Combined)
			c.sawCombined = true
			s.awaitVacancy(ctx, role.Combined, combined, combinedTaken)
		case s.cfg.DriverDown() > 0:
			c.freeSince = time.Time{}
			s.awaitDriver(ctx, role)
		case err != nil:
			s.pauseAfter(ctx, &c, err)
		// Bounded, in case the replica that should take it never does.
		case c.freeFor() < s.cfg.LeaseDuration && s.belongsElsewhere(ctx, role):
			syncx.Sleep(ctx, recheckInterval)
		default:
			at = time.Now()
			noLeaderSince = c.noLeaderSince(lease, combined, at)
			lease, err = s.take(ctx, role, lease, combinedState{versionOf(combined), c.sawCombined})
			if err == nil {
				return lease, at, noLeaderSince
			}
			s.pauseAfter(ctx, &c, err)
		}
	}
	return nil, at, noLeaderSince
}

// candidate is what acquire remembers from one look at the Lease to the next.
type candidate struct {
	logger                klog.Logger
	observed              vacancy
	lastHolder, lastError string
	freeSince             time.Time
	sawCombined           bool
}

func (c *candidate) sawHolder(holder string) {
	if holder != c.lastHolder {
		c.logger.Info("Standing by", "holder", holder)
	}
	c.lastHolder, c.freeSince = holder, time.Time{}
}

// freeFor notes that the Lease is free, and returns for how long it has been.
func (c *candidate) freeFor() time.Duration {
	if c.freeSince.IsZero() {
		c.freeSince = time.Now()
	}
	return time.Since(c.freeSince)
}

func (c *candidate) noLeaderSince(lease, combined *coordinationv1.Lease, now time.Time) time.Time {
	untouched := !c.observed.at.IsZero() && c.observed.version == versionOf(lease) && c.lastHolder == "" && combined == nil
	if untouched {
		return c.observed.at
	}
	return now
}

// awaitDriver returns when the driver is back, or another replica has taken the Lease.
func (s *Set) awaitDriver(ctx context.Context, role Role) {
	tell := func() {}
	if role.NewOutage != nil {
		tell = role.NewOutage()
	}
	for looked := time.Now(); s.cfg.DriverDown() > 0 && syncx.Sleep(ctx, recheckInterval); {
		if time.Since(looked) < s.cfg.RetryPeriod {
			continue
		}
		looked = time.Now()
		_, taken, err := s.read(ctx, role.Lease)
		if taken > 0 {
			return
		}
		if err == nil {
			tell()
		}
	}
}

func (s *Set) pauseAfter(ctx context.Context, c *candidate, err error) {
	lostRace := apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err)
	if lostRace || ctx.Err() != nil {
		return
	}
	if err.Error() != c.lastError {
		c.logger.Error(err, "Cannot reach the Lease; still trying")
		c.lastError = err.Error()
	}
	syncx.Sleep(ctx, min(s.cfg.RetryPeriod, time.Second))
}

// awaitVacancy returns when a taken Lease is worth reading again.
func (s *Set) awaitVacancy(ctx context.Context, name string, lease *coordinationv1.Lease, taken time.Duration) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	expiry := time.AfterFunc(taken, cancel)
	defer expiry.Stop()
	if lease != nil {
		// Without a resource version, a watch through an older etcd ends after 3 s.
		w, err := s.cfg.Leases.Watch(ctx, metav1.ListOptions{FieldSelector: "metadata.name=" + name, ResourceVersion: lease.ResourceVersion})
		if err == nil {
			defer w.Stop()
			for event := range w.ResultChan() {
				renewed, ok := event.Object.(*coordinationv1.Lease)
				if !ok || event.Type == watch.Deleted {
					break
				}
				taken = s.observe(name, renewed)
				if taken == 0 {
					return
				}
				expiry.Reset(taken)
			}
		}
	}
	// No watch to be had: poll instead.
	syncx.Sleep(ctx, min(s.cfg.RetryPeriod, time.Second))
}

// belongsElsewhere reports whether to leave a free Lease to another Outrigger, so
// that one replica's driver gets all calls. When all are free, the first role decides.
func (s *Set) belongsElsewhere(ctx context.Context, role Role) bool {
	for i, other := range s.cfg.Roles {
		if other.Name == role.Name {
			continue
		}
		if !s.deadlines.Get(other.Name).IsZero() {
			return false
		}
		lease, taken, err := s.read(ctx, other.Lease)
		switch {
		case err != nil:
		case taken == 0 && i == 0:
			return true
		case taken > 0 && lease != nil && slices.Contains(noteOf(lease).Roles, role.Name):
			return true
		}
	}
	return false
}

func (s *Set) take(ctx context.Context, role Role, old *coordinationv1.Lease, combined combinedState) (*coordinationv1.Lease, error) {
	ctx, cancel := context.WithTimeout(ctx, s.cfg.RenewDeadline)
	defer cancel()
	lease := &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: role.Lease}}
	n := note{Holder: s.cfg.Identity, Journaled: role.Journaled, Combined: combined.version}
	for _, role := range s.cfg.Roles {
		n.Roles = append(n.Roles, role.Name)
	}
	if old != nil {
		lease = old.DeepCopy()
		n.Transitions = ptr.Deref(old.Spec.LeaseTransitions, 0)
		last := noteOf(old)
		combinedHasLed := combined.wasHeld || last.Combined != combined.version
		if holder(old) != s.cfg.Identity || combinedHasLed {
			n.Transitions++
		}
		n.Since, n.Lease = n.Transitions, old.UID
		if last.Journaled && !combinedHasLed {
			n.Since, n.Journal, n.Commits, n.Spare = last.Since, last.Journal, last.Commits, last.Spare
		}
	}
	n.putOn(lease)
	if lease.Labels == nil {
		lease.Labels = map[string]string{}
	}
	maps.Copy(lease.Labels, s.cfg.Labels)
	now := metav1.NowMicro()
	lease.Spec.HolderIdentity, lease.Spec.LeaseTransitions = &s.cfg.Identity, &n.Transitions
	lease.Spec.AcquireTime, lease.Spec.RenewTime = &now, &now
	lease.Spec.LeaseDurationSeconds = ptr.To(int32(math.Ceil(s.cfg.LeaseDuration.Seconds())))
	if old == nil {
		return s.cfg.Leases.Create(ctx, lease, metav1.CreateOptions{})
	}
	return s.cfg.Leases.Update(ctx, lease, metav1.UpdateOptions{})
}
