package faults_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
)

// startLargeCluster starts a control plane with over 2,000 PVs and attachments of another driver. Past
// that number the sidecar first tries to prove its caches current without listing every object.
func startLargeCluster(t *testing.T, o harness.Options) *harness.Cluster {
	t.Helper()
	o.BinderSync, o.NoCollectors = 3*time.Second, true
	large, err := harness.Start(t.Context(), o)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(large.Stop)
	others := large.Scenario(t, harness.Setup{NoSweep: true, Quiet: true})
	pv := others.NewPV("filler-0000", "filler-0000")
	va := others.NewAttachment(pv, others.Node("n1", ""))
	va.Name = pv.Name
	others.Create(pv, va)
	others.WaitPhase(pv, corev1.VolumeAvailable)
	storedPV, err1 := others.ReadStored(t.Context(), "persistentvolumes/"+pv.Name)
	storedVA, err2 := others.ReadStored(t.Context(), "volumeattachments/"+va.Name)
	others.Must(errors.Join(err1, err2))
	for i := 1; i <= 2000; i++ {
		rename := strings.NewReplacer("filler-0000", fmt.Sprintf("filler-%04d", i),
			string(pv.UID), string(uuid.NewUUID()), string(va.UID), string(uuid.NewUUID()))
		others.Must(others.StoreCopies(t.Context(), []harness.Stored{storedPV, storedVA}, rename))
	}
	return large
}

// laterPages counts the requests for a list's second or later page.
func laterPages(api *proxy.Proxy, resource string) int {
	return len(slices.DeleteFunc(api.Requests("list", resource), func(r proxy.Request) bool { return !r.Query.Has("continue") }))
}

// expectKeptAfterPaging waits until the sidecar has found no cheap proof, and fails if that try deletes the volume.
func expectKeptAfterPaging(s *harness.Scenario, sidecar *harness.Sidecar, api *proxy.Proxy, resource string, pagesBefore int) {
	s.T.Helper()
	expectDeletesAfterCheck(s, sidecar, func() int { return laterPages(api, resource) - pagesBefore }, 0)
}

func TestAVolumeInUseIsNotDeletedHoweverStaleTheCachesOfALargeCluster(t *testing.T) {
	t.Parallel()
	large := startLargeCluster(t, harness.Options{Relayed: []string{"/persistentvolumes", "storage.k8s.io/volumeattachments"}})
	// These need the control plane to themselves. The parallel ones start after them.
	t.Run("a quiet cluster is not listed", func(t *testing.T) { testQuietClusterIsNotListed(t, large) })
	for _, name := range []string{"named by a twin", "attached"} {
		t.Run("the watch of etcd stalls, "+name, func(t *testing.T) { testStalledEtcdWatch(t, large, hiddenUses()[name]) })
		t.Run("the connection is cut, "+name, func(t *testing.T) { testCutConnection(t, large, hiddenUses()[name]) })
	}
	testHiddenUses(t, large)
}

func testQuietClusterIsNotListed(t *testing.T, large *harness.Cluster) {
	s := large.Scenario(t, publishing())
	sidecar, api := startProxied(s, quick()...)
	class, tries := s.Class("fast"), 0
	// On a slow machine a bookmark can miss its watch, and that process then does without them for a while.
	s.Eventually("a deletion that lists no second page", func() error {
		tries++
		before := laterPages(api, "")
		claim := s.Claim(fmt.Sprint("data-", tries), class)
		pv := s.WaitBound(claim)
		s.Delete(claim)
		s.WaitGone(pv)
		if pages := laterPages(api, "") - before; pages > 0 {
			sidecar.Restart()
			return fmt.Errorf("it listed %d", pages)
		}
		return nil
	})
	expectSettled(s)
}

func testStalledEtcdWatch(t *testing.T, large *harness.Cluster, use hiddenUse) {
	s := large.Scenario(t, publishing())
	sidecar, api := startProxied(s, quick()...)
	var pages int
	resume, end := use.tempt(s, func(resource string) func() {
		pages = laterPages(api, resource)
		return s.StallEtcdWatch(resource)
	}, attachVolume(s))
	expectKeptAfterPaging(s, sidecar, api, use.watch, pages)
	resume()
	end()
	expectSettled(s)
}

func testCutConnection(t *testing.T, large *harness.Cluster, use hiddenUse) {
	t.Parallel()
	s := large.Scenario(t, publishing())
	sidecar, api := startProxied(s, quick()...)
	var pages int
	resume, end := use.tempt(s, func(resource string) func() {
		pages = laterPages(api, resource)
		// The next watch is the check's. It is cut when it has been silent for longer than the shortest watch lasts.
		api.Inject(proxy.Fault{Verb: "watch", Resource: resource, Times: 1, After: func(proxy.Request) {
			time.AfterFunc(1500*time.Millisecond, func() { api.Outage()() })
		}})
		return api.PauseWatch(resource)
	}, attachVolume(s))
	expectKeptAfterPaging(s, sidecar, api, use.watch, pages)
	resume()
	end()
	expectSettled(s)
}

func TestALargeClusterWithoutAWatchCacheWorksAfterACompaction(t *testing.T) {
	t.Parallel()
	large := startLargeCluster(t, harness.Options{APIServerArgs: []string{"--watch-cache=false"}})
	t.Run("a volume is deleted", func(t *testing.T) {
		s := large.Scenario(t, publishing())
		s.StartSidecar(quick()...)
		claim := s.Claim("data", s.Class("fast"))
		s.WaitBound(claim)
		s.CompactEtcd()
		s.Delete(claim)
		expectSettled(s)
		s.ExpectNoWarnings()
	})
	t.Run("a volume in use is kept", func(t *testing.T) {
		s := large.Scenario(t, publishing())
		sidecar, api := startProxied(s, quick()...)
		var pages int
		resume, end := hiddenUses()["attached"].tempt(s, func(resource string) func() {
			pages = laterPages(api, resource)
			s.CompactEtcd()
			return api.PauseWatch(resource)
		}, attachVolume(s))
		expectKeptAfterPaging(s, sidecar, api, "volumeattachments", pages)
		resume()
		end()
		expectSettled(s)
	})
}
