package harness_test

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

var cluster = harness.Share(harness.Options{})

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

func TestOnlyPodsOnManagedNodesGetAttachmentsAndHandMadeOnesStay(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{})
	managed, plain := s.Node("managed", "", harness.Managed), s.Node("plain", "")
	byHand := s.Attachment(s.PV("spare"), managed)
	pv := s.PV("used")
	claim := s.NewClaim("data", nil)
	claim.Spec.VolumeName = pv.Name
	s.Create(claim)
	s.WaitBound(claim)
	s.Pod("elsewhere", plain, claim)
	s.Pod("app", managed, claim)

	s.WaitExists(s.NewAttachment(pv, managed))
	s.Holds(time.Second, "those two attachments and no other", func() bool { return s.Get(byHand) && len(s.Attachments()) == 2 })
}

func TestExpectCleanNamesWhatIsLeft(t *testing.T) {
	t.Parallel()
	c := cluster.Cluster(t)
	err := harness.Run(t.Context(), t.Name(), func(t harness.T) {
		s := c.Scenario(t, harness.Setup{Quiet: true})
		s.Driver.AddVolume(testdriver.Volume{ID: "forgotten"})
		s.Claim("waiting", nil)
		s.Timeout = 0
		s.ExpectClean()
	})
	if err == nil || !strings.Contains(err.Error(), "forgotten") || !strings.Contains(err.Error(), "waiting") {
		t.Fatalf("got %v, want the volume and the claim to be named", err)
	}
}
