package leader

import (
	"context"
	"errors"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"
	"github.com/prometheus/client_golang/prometheus"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	typedcoordinationv1 "k8s.io/client-go/kubernetes/typed/coordination/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// server holds Leases with compare-and-swap and watches.
type server struct {
	mu       sync.Mutex
	leases   map[string]*coordinationv1.Lease
	watchers map[*watch.RaceFreeFakeWatcher]string
	version  int
}

func newServer() *server {
	return &server{leases: map[string]*coordinationv1.Lease{}, watchers: map[*watch.RaceFreeFakeWatcher]string{}}
}

// replica is one process and its connection to the server.
type replica struct {
	typedcoordinationv1.LeaseInterface
	server          *server
	cutOff, driving atomic.Bool
	terms           syncx.Map[string, *Leadership]
	stop            func()
}

func (r *replica) Get(_ context.Context, name string, _ metav1.GetOptions) (*coordinationv1.Lease, error) {
	r.server.mu.Lock()
	defer r.server.mu.Unlock()
	if r.cutOff.Load() {
		return nil, errors.New("cut off")
	}
	if r.server.leases[name] == nil {
		return nil, apierrors.NewNotFound(coordinationv1.Resource("leases"), name)
	}
	return r.server.leases[name].DeepCopy(), nil
}

func (r *replica) Create(ctx context.Context, lease *coordinationv1.Lease, _ metav1.CreateOptions) (*coordinationv1.Lease, error) {
	return r.Update(ctx, lease, metav1.UpdateOptions{})
}

func (r *replica) Update(_ context.Context, lease *coordinationv1.Lease, _ metav1.UpdateOptions) (*coordinationv1.Lease, error) {
	s := r.server
	s.mu.Lock()
	defer s.mu.Unlock()
	if r.cutOff.Load() {
		return nil, errors.New("cut off")
	}
	if old := s.leases[lease.Name]; old != nil && old.ResourceVersion != lease.ResourceVersion {
		return nil, apierrors.NewConflict(coordinationv1.Resource("leases"), lease.Name, errors.New("changed"))
	}
	s.version++
	lease = lease.DeepCopy()
	lease.UID, lease.ResourceVersion = "uid", strconv.Itoa(s.version)
	s.leases[lease.Name] = lease
	for w, selector := range s.watchers {
		if selector == "metadata.name="+lease.Name {
			w.Modify(lease.DeepCopy())
		}
	}
	return lease.DeepCopy(), nil
}

func (r *replica) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	r.server.mu.Lock()
	defer r.server.mu.Unlock()
	w := watch.NewRaceFreeFake()
	r.server.watchers[w] = options.FieldSelector
	context.AfterFunc(ctx, w.Stop)
	return w, nil
}

// listing is how long a replica takes to load its caches.
const listing = time.Millisecond

func (s *server) start(t *testing.T, identity string) *replica {
	r := &replica{server: s}
	r.driving.Store(true)
	cfg := Config{
		Leases: r, Identity: identity, Registry: prometheus.NewRegistry(),
		LeaseDuration: 15 * time.Second, RenewDeadline: 10 * time.Second, RetryPeriod: 5 * time.Second, DriverGrace: time.Minute,
		DriverDown: func() time.Duration { return map[bool]time.Duration{false: time.Hour}[r.driving.Load()] },
	}
	for _, role := range []string{"provisioner", "attacher"} {
		cfg.Roles = append(cfg.Roles, Role{Name: role, Lease: role, Combined: "combined", Journaled: true, Lead: func(term Leadership) {
			r.terms.Set(role, &term)
			<-term.CallCtx.Done()
			r.terms.Delete(role)
		}})
	}
	ctx, cancel := context.WithCancel(klog.NewContext(context.Background(), logr.Discard()))
	var running sync.WaitGroup
	set := New(cfg)
	set.ObserveLeases(ctx)
	running.Go(func() {
		time.Sleep(listing)
		set.Run(ctx)
	})
	r.stop = func() { cancel(); running.Wait() }
	t.Cleanup(r.stop)
	return r
}

func (r *replica) leads() int {
	synctest.Wait()
	return len(r.terms.Snapshot())
}

// pair starts a leader and a standby.
func pair(t *testing.T) (s *server, leader, standby *replica) {
	s = newServer()
	leader, standby = s.start(t, "a"), s.start(t, "b")
	if time.Sleep(21 * time.Second); standby.leads() > 0 {
		leader, standby = standby, leader
	}
	if leader.leads() != 2 || standby.leads() != 0 {
		t.Fatalf("the roles are split %d to %d", leader.leads(), standby.leads())
	}
	return s, leader, standby
}

func TestAStandbyTakesBothRolesAsSoonAsTheyAreReleased(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, leader, standby := pair(t)
		go leader.stop()
		if time.Sleep(drainTime - time.Millisecond); standby.leads() != 0 {
			t.Fatal("the standby started while the leader was draining")
		}
		// Each of the two roles may look once more before it takes its Lease.
		if time.Sleep(time.Millisecond + 2*recheckInterval); standby.leads() != 2 {
			t.Fatalf("the standby leads %d roles", standby.leads())
		}
		if term := standby.terms.Get("provisioner"); term.Transitions != 1 || term.Since != 0 {
			t.Errorf("term %d since %d, want 1 since 0", term.Transitions, term.Since)
		}
	})
}

func TestACutOffLeaderStopsBeforeTheStandbyStartsAndLaterLeadsAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, leader, standby := pair(t)
		term := leader.terms.Get("attacher")
		leader.cutOff.Store(true)
		if time.Sleep(10 * time.Second); leader.leads()+standby.leads() != 0 || !errors.Is(term.Check(), ErrNotLeader) {
			t.Fatal("someone leads at the renew deadline")
		}
		if time.Sleep(5 * time.Second); standby.leads() != 2 {
			t.Fatalf("after the lease duration the standby leads %d roles", standby.leads())
		}
		leader.cutOff.Store(false)
		standby.driving.Store(false)
		if time.Sleep(8 * time.Second); leader.leads() != 2 || standby.leads() != 0 {
			t.Errorf("the replica without a driver leads %d roles and the other %d", standby.leads(), leader.leads())
		}
	})
}

func TestATermOfUpstreamBreaksTheRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer()
		first := s.start(t, "a")
		started := time.Now()
		if time.Sleep(time.Second); !first.terms.Get("provisioner").NoLeaderSince.Equal(started) {
			t.Error("a Lease that was free from the start does not count as free since then")
		}
		first.stop()
		lease, _ := first.Get(t.Context(), "provisioner", metav1.GetOptions{})
		lease.Spec.HolderIdentity, lease.Spec.LeaseDurationSeconds = ptr.To("upstream"), ptr.To[int32](15)
		*lease.Spec.LeaseTransitions++
		if _, err := first.Update(t.Context(), lease, metav1.UpdateOptions{}); err != nil {
			t.Fatal(err)
		}
		second := s.start(t, "b")
		if time.Sleep(time.Second); second.leads() != 1 {
			t.Fatalf("leads %d roles, want just the free one", second.leads())
		}
		time.Sleep(15 * time.Second)
		term := second.terms.Get("provisioner")
		if term == nil || term.Transitions != 2 || term.Since != 2 ||
			time.Since(term.NoLeaderSince) > time.Second {
			t.Errorf("term %+v, want 2 since 2, free only since it expired", term)
		}
	})
}
