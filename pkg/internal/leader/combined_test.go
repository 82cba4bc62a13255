package leader

import (
	"testing"
	"testing/synctest"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// renewCombined plays csi-sidecars. With no holder it releases the Lease.
func (s *server) renewCombined(t *testing.T, holder string) {
	client := &replica{server: s}
	lease, err := client.Get(t.Context(), "combined", metav1.GetOptions{})
	if err != nil {
		lease = &coordinationv1.Lease{ObjectMeta: metav1.ObjectMeta{Name: "combined"}}
	}
	lease.Spec = coordinationv1.LeaseSpec{HolderIdentity: &holder, LeaseDurationSeconds: new(int32(15)), RenewTime: new(metav1.NowMicro())}
	if _, err := client.Update(t.Context(), lease, metav1.UpdateOptions{}); err != nil {
		t.Fatal(err)
	}
}

func TestNobodyLeadsWhileTheCombinedLeaseIsHeldAndItsTermBreaksTheRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, first, second := pair(t)
		for range 10 {
			s.renewCombined(t, "upstream")
			if time.Sleep(5 * time.Second); first.leads()+second.leads() != 0 {
				t.Fatal("a replica leads beside csi-sidecars")
			}
		}
		second.stop()
		s.renewCombined(t, "")
		time.Sleep(time.Second)
		if term := first.terms.Get("provisioner"); term == nil || term.Transitions != 1 || term.Since != 1 {
			t.Errorf("term %+v, want 1 since 1", term)
		}
	})
}

func TestATermOfCSISidecarsThatNoReplicaSawBreaksTheRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer()
		first := s.start(t, "a")
		time.Sleep(time.Second)
		first.stop()
		s.renewCombined(t, "upstream")
		s.renewCombined(t, "")
		second := s.start(t, "b")
		time.Sleep(time.Second)
		if term := second.terms.Get("provisioner"); term == nil || term.Since != term.Transitions {
			t.Errorf("term %+v, want the first of a new run", term)
		}
	})
}

func TestAnAbandonedCombinedLeaseIsWaitedForOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newServer()
		s.renewCombined(t, "upstream")
		first := s.start(t, "a")
		if time.Sleep(14 * time.Second); first.leads() != 0 {
			t.Fatal("it leads before that Lease has run out")
		}
		if time.Sleep(2 * time.Second); first.leads() != 2 {
			t.Fatalf("it leads %d roles after that Lease has run out", first.leads())
		}
		first.stop()
		second := s.start(t, "b")
		time.Sleep(time.Second)
		if term := second.terms.Get("provisioner"); term == nil || term.Transitions != 1 || term.Since != 0 {
			t.Errorf("term %+v, want 1 since 0", term)
		}
	})
}

func TestATermOfCSISidecarsCountsThoughItsLeaseIsDeleted(t *testing.T) {
	for name, wasLeading := range map[string]bool{"a leader gave way": true, "a new replica stood by": false} {
		synctest.Test(t, func(t *testing.T) {
			s := newServer()
			first := s.start(t, "a")
			time.Sleep(time.Second)
			if wasLeading {
				s.renewCombined(t, "upstream")
				time.Sleep(2 * time.Second)
			}
			first.stop()
			s.renewCombined(t, "upstream")
			var second *replica
			if !wasLeading {
				second = s.start(t, "b")
				time.Sleep(time.Second)
			}
			s.mu.Lock()
			delete(s.leases, "combined")
			s.mu.Unlock()
			if wasLeading {
				second = s.start(t, "b")
			}
			time.Sleep(20 * time.Second)
			if term := second.terms.Get("provisioner"); term == nil || term.Since != term.Transitions {
				t.Errorf("%s: term %+v, want the first of a new run", name, term)
			}
		})
	}
}
