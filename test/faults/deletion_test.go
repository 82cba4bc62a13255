package faults_test

import (
	"fmt"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// hiddenUse gives a volume that is about to be deleted a reason to be kept, which a paused watch hides.
type hiddenUse struct {
	watch string
	// begin returns how the use ends again.
	begin func(*harness.Scenario, attachedVolume) (end func())
}

func hiddenUses() map[string]hiddenUse {
	return map[string]hiddenUse{
		"attached": {"volumeattachments", func(s *harness.Scenario, v attachedVolume) func() {
			va := s.Attachment(v.pv, v.node)
			return func() { s.Delete(va) }
		}},
		"retained": {"persistentvolumes", func(s *harness.Scenario, v attachedVolume) func() {
			setPolicy(s, v.pv, corev1.PersistentVolumeReclaimRetain)
			return func() { setPolicy(s, v.pv, corev1.PersistentVolumeReclaimDelete) }
		}},
		"rebound": {"persistentvolumes", func(s *harness.Scenario, v attachedVolume) func() {
			heir := s.Claim("heir", nil, func(c *corev1.PersistentVolumeClaim) {
				c.Spec.VolumeName, c.Spec.StorageClassName = v.pv.Name, &v.pv.Spec.StorageClassName
			})
			s.Patch(v.pv, fmt.Sprintf(`{"spec":{"claimRef":{"name":%q,"uid":%q}}}`, heir.Name, heir.UID))
			s.WaitBound(heir)
			return func() { s.Delete(heir) }
		}},
		"named by a twin": {"persistentvolumes", func(s *harness.Scenario, v attachedVolume) func() {
			twin := s.NewPV("twin", v.handle())
			s.Create(twin)
			return func() {
				// Whoever removes a PV may mean to keep its data, so the deletion has to be asked for again.
				s.WaitFor(v.pv, "to be superseded", func() bool { return v.pv.Annotations[wellknown.AnnSupersededBy] == twin.Name })
				remove(s, twin)
				setPolicy(s, v.pv, corev1.PersistentVolumeReclaimDelete)
			}
		}},
	}
}

// tempt makes a volume look deletable to the sidecar's caches, although it is in use. Pause holds a resource's watch back.
func (use hiddenUse) tempt(s *harness.Scenario, pause func(resource string) (resume func()), v attachedVolume) (resume, end func()) {
	s.T.Helper()
	// The deletion is set off through the watch that still runs.
	var trigger harness.Object = v.claim
	if use.watch == "persistentvolumes" {
		s.Delete(v.claim)
		s.WaitEvent(v.pv, wellknown.ReasonVolumeDelete, v.node.Name)
		trigger = v.va
	} else {
		remove(s, v.va)
		awaitAttachmentWatch(s, v.node)
	}
	resume = pause(use.watch)
	end = use.begin(s, v)
	remove(s, trigger)
	s.WaitFor(v.pv, "to be released or bound anew", func() bool {
		return v.pv.Status.Phase == corev1.VolumeReleased || v.pv.Spec.ClaimRef.UID != v.claim.UID
	})
	return resume, end
}

// awaitAttachmentWatch returns once the sidecar has seen every earlier change to attachments. A watch
// keeps its order, so the sidecar's answer to a new attachment shows that.
func awaitAttachmentWatch(s *harness.Scenario, node *corev1.Node) {
	s.T.Helper()
	marker := s.Attachment(s.NewPV("missing", "missing"), node)
	s.WaitFor(marker, "to be refused", func() bool { return marker.Status.AttachError != nil })
	remove(s, marker)
}

// listsFromNow counts the requests to list a resource. A check that a cache is current begins with one.
func listsFromNow(api *proxy.Proxy, resource string) func() int {
	before := len(api.Requests("list", resource))
	return func() int { return len(api.Requests("list", resource)) - before }
}

// expectDeletesAfterCheck waits until the sidecar lists to check a lagging cache, and then for the end of that try.
// It fails unless DeleteVolume has had that many calls all along.
func expectDeletesAfterCheck(s *harness.Scenario, sidecar *harness.Sidecar, lists func() int, deletes int) {
	s.T.Helper()
	s.Until("the sidecar to check its cache", func() bool {
		expectCalls(s, testdriver.Delete, deletes)
		return lists() > 0
	})
	sidecar.WaitTriesEnd()
	expectCalls(s, testdriver.Delete, deletes)
}

func testHiddenUses(t *testing.T, c *harness.Cluster) {
	for name, use := range hiddenUses() {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := c.Scenario(t, publishing())
			sidecar, api := startProxied(s, quick()...)
			var lists func() int
			resume, end := use.tempt(s, func(resource string) func() {
				lists = listsFromNow(api, resource)
				return api.PauseWatch(resource)
			}, attachVolume(s))
			expectDeletesAfterCheck(s, sidecar, lists, 0)
			// The next check gets its proof, and with it the use.
			sidecar.WaitRunning(harness.QueueVolumes, 0)
			resume()
			holdCalls(s, testdriver.Delete, 0)
			end()
			expectSettled(s)
		})
	}
}

func TestAVolumeInUseIsNotDeletedHoweverStaleTheCaches(t *testing.T) {
	t.Parallel()
	testHiddenUses(t, cluster.Cluster(t))
}

func TestAWatchThatStaysBehindHoldsADeletionAndThePVSaysWhy(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	_, api := startProxied(s, quick()...)
	v := attachVolume(s)
	resume, end := hiddenUses()["attached"].tempt(s, api.PauseWatch, v)
	s.WaitMessage(v.pv, "watch is behind")
	expectCalls(s, testdriver.Delete, 0)
	resume()
	end()
	expectSettled(s)
}

// The retry comes so soon that the first attempt's check of the caches still looks recent.
func TestAFailedDeleteIsNotRepeatedOnceTheVolumeIsInUse(t *testing.T) {
	t.Parallel()
	for name, use := range hiddenUses() {
		t.Run(name, func(t *testing.T) {
			s := cluster.Scenario(t, publishing())
			sidecar, api := startProxied(s, quick("--timeout=5m")...)
			// After any other error the sidecar notes its doubt on the PV, and that write's reply would end the cache's lag.
			refusal := status.Error(codes.FailedPrecondition, driverWords)
			first := s.Driver.Inject(testdriver.Fault{Method: testdriver.Delete, Times: 1, Hang: true, Err: refusal})
			v := attachVolume(s)
			s.Delete(v.va, v.claim)
			s.WaitHit(first)
			api.PauseWatch(use.watch)
			use.begin(s, v)
			lists := listsFromNow(api, use.watch)
			first.Remove()
			expectDeletesAfterCheck(s, sidecar, lists, 1)
		})
	}
}

func TestHungDeletesDoNotHoldUpACreate(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{})
	s.StartSidecar("--worker-threads=2", "--timeout=1h")
	hung := s.Driver.Inject(testdriver.Fault{Method: testdriver.Delete, Hang: true})
	class := s.Class("fast")
	var claims []harness.Object
	for i := range 3 {
		claim := s.Claim(fmt.Sprint("old-", i), class)
		s.WaitBound(claim)
		claims = append(claims, claim)
	}
	s.Delete(claims...)
	waitHits(s, hung, 2)
	s.WaitBound(s.Claim("new", class))
	hung.Remove()
	deleteEverything(s)
}
