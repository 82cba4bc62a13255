package faults_test

import (
	"net/http"
	"slices"
	"syscall"
	"testing"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// patientElection returns flags under which neither expiry nor polling can explain a hand-over, followed by more.
func patientElection(more ...string) []string {
	return append([]string{"--leader-election", "--leader-election-lease-duration=1h",
		"--leader-election-renew-deadline=30m", "--leader-election-retry-period=10m"}, more...)
}

// alertElection is patientElection for a replica that looks at its Leases often.
func alertElection(more ...string) []string {
	return append(patientElection("--leader-election-retry-period=300ms"), more...)
}

func leaseOf(s *harness.Scenario, role string) *coordinationv1.Lease {
	return &coordinationv1.Lease{ObjectMeta: s.Meta(wellknown.LeaseName(role, s.DriverName))}
}

func bothRoles() []string { return []string{wellknown.RoleProvisioner, wellknown.RoleAttacher} }

func holderOf(s *harness.Scenario, role string) string {
	s.T.Helper()
	lease := leaseOf(s, role)
	s.Get(lease)
	return ptr.Deref(lease.Spec.HolderIdentity, "")
}

// seize gives a Lease to another holder for an hour, as client-go's elector would, or with no holder releases it.
func seize(s *harness.Scenario, role, holder string) {
	s.T.Helper()
	lease := leaseOf(s, role)
	s.Update(lease, func() {
		if holder != "" {
			*lease.Spec.LeaseTransitions++
		}
		lease.Spec.HolderIdentity, lease.Spec.RenewTime, lease.Spec.LeaseDurationSeconds = &holder, new(metav1.NowMicro()), new(int32(3600))
	})
}

// replica is a sidecar with its own driver socket and its own way to the API server, as in a pod.
type replica struct {
	*harness.Sidecar
	s      *harness.Scenario
	socket *testdriver.Socket
	api    *proxy.Proxy
}

func newReplica(s *harness.Scenario, args ...string) replica {
	s.T.Helper()
	r := replica{s: s, socket: s.NewSocket(testdriver.Endpoint{}), api: s.NewProxy()}
	r.Sidecar = s.NewSidecar(harness.SidecarOptions{Args: args, Socket: r.socket, Proxy: r.api})
	return r
}

func startLeader(s *harness.Scenario, args ...string) replica {
	s.T.Helper()
	r := newReplica(s, args...)
	r.Start()
	r.waitLeases(2)
	return r
}

func startStandby(s *harness.Scenario, args ...string) replica {
	s.T.Helper()
	r := newReplica(s, args...)
	r.Start()
	for _, role := range bothRoles() {
		r.WaitLog("Standing by", role)
	}
	return r
}

func (r replica) waitLeases(n float64) {
	r.s.T.Helper()
	r.WaitMetric("leader_election_master_status", n)
}

// calls returns the mutating calls that reached the replica's driver.
func (r replica) calls() []testdriver.Call {
	return slices.DeleteFunc(r.s.Driver.Calls(testdriver.Mutating()...), func(c testdriver.Call) bool { return c.Socket != r.socket.Path })
}

// waitDeposed waits until the replica holds no Lease, and the last tries of its terms are over.
func (r replica) waitDeposed() {
	r.s.T.Helper()
	r.waitLeases(0)
	r.WaitStopped(harness.QueueClaims, harness.QueueVolumes, harness.QueueAttach, harness.QueueDetach)
}

func (r replica) expectCalls(n int) {
	r.s.T.Helper()
	if calls := r.calls(); len(calls) != n {
		r.s.T.Fatalf("want %d calls from the replica, got %v", n, calls)
	}
}

func TestAfterSIGTERMTheStandbyServesWithoutWaitingForAnExpiryOrAPoll(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	leader, standby := startLeader(s, patientElection()...), startStandby(s, patientElection()...)
	standby.WaitStatus("/readyz", http.StatusOK)
	standby.waitLeases(0)
	class, node := s.Class("fast"), s.Node("n1", "")
	s.Lifecycle(class, node)
	if calls := standby.calls(); len(calls) > 0 {
		t.Fatalf("the standby made calls: %v", calls)
	}

	if code := leader.Terminate(); code != 0 {
		t.Errorf("the exit code is %d", code)
	}
	s.Lifecycle(class, node)
	expectSettled(s)
}

func TestSIGTERMCutsOffAHungCallAndLeavesItsRecordToTheStandby(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	flags := patientElection(quick("--timeout=1h")...)
	leader := startLeader(s, flags...)
	startStandby(s, flags...)
	claim := s.NewClaim("data", s.Class("fast"))
	claimInDoubt(s, claim).Remove()
	remove(s, claim)
	if code := leader.Terminate(); code != 0 {
		t.Errorf("the exit code is %d", code)
	}
	expectSettled(s)
}

func TestAfterSIGKILLTheStandbyTakesOverAtTheExpiryWithoutPolling(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	// A Lease that is slow to be renewed, on a busy machine, must not change hands before the kill.
	leader := startLeader(s, harness.FastElection("--leader-election-lease-duration=10s", "--leader-election-renew-deadline=9s")...)
	startStandby(s, patientElection()...)
	leader.Kill()
	before, after := leaseOf(s, wellknown.RoleProvisioner), leaseOf(s, wellknown.RoleProvisioner)
	s.WaitExists(before)
	s.Lifecycle(s.Class("fast"), s.Node("n1", ""))
	s.WaitExists(after)
	if waited := after.Spec.AcquireTime.Sub(before.Spec.RenewTime.Time); waited < 10*time.Second {
		t.Errorf("the Lease was taken %s after its last renewal, before it had expired", waited)
	}
}

// The times depend on the machine, so they are only logged: run this alone, with -v.
func TestHandOverWithDefaultLeaseFlags(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(replica){
		"SIGTERM": func(r replica) { r.Process().Signal(syscall.SIGTERM) },
		"SIGKILL": func(r replica) { r.Kill() },
	} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, publishing())
			leader, standby := startLeader(s, "--leader-election"), startStandby(s, "--leader-election")
			class, node, pv := s.Class("fast"), s.Node("n1", ""), s.PV("static")
			// Just after a renewal is the worst case.
			renewals := len(leader.api.Requests("update", "leases"))
			s.Until("a renewal", func() bool { return len(leader.api.Requests("update", "leases")) >= renewals+2 })

			start := time.Now()
			end(leader)
			leader.WaitExit()
			claim, va := s.Claim("data", class), s.Attachment(pv, node)
			s.WaitBound(claim)
			s.WaitAttached(va)
			t.Logf("the next volume was bound and the next attachment attached %s after %s", time.Since(start).Round(10*time.Millisecond), name)
			if calls := standby.calls(); len(calls) != 2 {
				t.Errorf("the standby made %v, want one create and one publish", calls)
			}
		})
	}
}

func TestBothLeasesLandOnOneReplicaEveryTime(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	replicas := make([]replica, 3)
	for i := range replicas {
		replicas[i] = newReplica(s, patientElection()...)
		// Each replica is slow to write one of the Leases, so a plain race would split them.
		slow := leaseOf(s, bothRoles()[i%2]).Name
		replicas[i].api.Inject(
			proxy.Fault{Delay: 300 * time.Millisecond, Match: func(r proxy.Request) bool { return r.IsWrite() && r.Name == slow }},
		)
	}
	for _, r := range replicas {
		r.Launch()
	}
	for range 4 {
		var leader replica
		s.Until("both Leases to be held", func() bool {
			total := 0.0
			for _, r := range replicas {
				held, _ := r.Metric("leader_election_master_status")
				if total += held; held > 0 {
					leader = r
				}
			}
			return total == 2
		})
		if provisioner, attacher := holderOf(s, wellknown.RoleProvisioner), holderOf(s, wellknown.RoleAttacher); provisioner != attacher {
			t.Fatalf("%s provisions and %s attaches", provisioner, attacher)
		}
		leader.Terminate()
		leader.Start()
	}
}

func TestReplicasWithOneRoleEachShareTheLeases(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	for _, role := range bothRoles() {
		r := newReplica(s, patientElection("--controllers="+role)...)
		r.Start()
		r.waitLeases(1)
	}
	s.Lifecycle(s.Class("fast"), s.Node("n1", ""))
	expectSettled(s)
}

func TestARoleStartsWhileSomeoneElseHoldsTheOtherLease(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	startLeader(s, patientElection()...).Terminate()
	seize(s, wellknown.RoleProvisioner, "someone-else")
	r := newReplica(s, patientElection()...)
	r.Start()
	r.WaitLog("Standing by", wellknown.RoleProvisioner)
	claim := s.Claim("data", s.Class("fast"))
	s.WaitFor(claim, "to name its provisioner", func() bool { return claim.Annotations[wellknown.AnnStorageProvisioner] != "" })
	s.WaitAttached(s.Attachment(s.PV("static"), s.Node("n1", "")))
	r.WaitStopped(harness.QueueClaims)
	r.expectCalls(1)
}

func TestTwoSidecarsWithoutElectionLoseNothingAndEitherCarriesOn(t *testing.T) {
	t.Parallel()
	for victim, name := range []string{"the first is killed", "the second is killed"} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, publishing())
			both := []*harness.Sidecar{s.StartSidecar(quick()...), s.StartSidecar(quick()...)}
			attachVolumes(s, s.Class("fast"), 20)
			deleteEverything(s)
			s.Until("a warning of the other writer", func() bool {
				return len(both[0].LogLines("another writer"))+len(both[1].LogLines("another writer")) > 0
			})

			// Whichever of the two opened this record, the survivor has to settle it.
			claim := s.NewClaim("abandoned", s.Class("slow"))
			fault := claimInDoubt(s, claim)
			both[victim].Kill()
			remove(s, claim)
			fault.Remove()
			s.Socket.Stop() // ends the survivor's own call sooner than its timeout would
			s.Must(s.Socket.Start())
			attachVolume(s)
			// If the record was the victim's, it appeared under the survivor, which then has no proof.
			waitRecords(s, 0)
			if pv := pvFor(claim); s.Get(pv) && pv.Annotations[wellknown.AnnRetained] == wellknown.RetainedMaybeUsed {
				setPolicy(s, pv, corev1.PersistentVolumeReclaimDelete)
			}
			deleteEverything(s)
		})
	}
}

func TestNoCallIsMadeWhileCSISidecarsHoldsItsLease(t *testing.T) {
	for name, mayWatch := range map[string]bool{"by a watch": true, "by polling": false} {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, publishing())
			r := newReplica(s, alertElection()...)
			if !mayWatch {
				r.api.Inject(proxy.Fault{Verb: "watch", Resource: "leases", Status: http.StatusForbidden})
			}
			r.Start()
			r.waitLeases(2)

			combined := &coordinationv1.Lease{ObjectMeta: s.Meta(wellknown.CombinedLeaseName(s.DriverName)), Spec: coordinationv1.LeaseSpec{
				HolderIdentity: new("upstream"), LeaseDurationSeconds: new(int32(3600)), RenewTime: new(metav1.NowMicro()),
			}}
			s.Create(combined)
			r.waitDeposed()
			claim := s.Claim("data", s.Class("fast"))
			r.Restart()
			for _, role := range bothRoles() {
				r.WaitLog("Standing by", role, combined.Name)
			}
			r.expectCalls(0)

			s.Update(combined, func() { combined.Spec.HolderIdentity = new("") })
			s.WaitBound(claim)
		})
	}
}
