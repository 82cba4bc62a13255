package faults_test

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

func waitMetricAbove(s *harness.Scenario, sidecar *harness.Sidecar, name string, least float64, labels ...string) {
	s.T.Helper()
	s.Until(fmt.Sprintf("%s%s to pass %v", name, labels, least), func() bool {
		got, _ := sidecar.Metric(name, labels...)
		return got > least
	})
}

func TestASidecarIsAliveButNotReadyUntilItsCachesAreLoaded(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	r := newReplica(s, patientElection()...)
	slow := r.api.Inject(proxy.Fault{Resource: "persistentvolumes", Hang: true})
	r.Launch()
	s.WaitHit(slow)
	r.WaitStatus("/healthz", http.StatusOK)
	r.WaitStatus("/readyz", http.StatusInternalServerError)
	if holder := holderOf(s, wellknown.RoleProvisioner); holder != "" {
		t.Errorf("%s took the Lease before it could work", holder)
	}
	slow.Remove()
	r.WaitStatus("/readyz", http.StatusOK)
	r.waitLeases(2)
	if status, body := r.Get("/healthz/leader-election"); status != http.StatusOK || strings.TrimSpace(body) != "ok" {
		t.Errorf("/healthz/leader-election answers %d %q, want upstream's 200 ok", status, body)
	}
}

func TestMetricsShowOpenRecordsWithTheirAgeAcrossARestart(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{})
	sidecar := s.StartSidecar(quick("--timeout=1h")...)
	claim := s.NewClaim("data", s.Class("fast"))
	crashInDoubt(s, sidecar, claim)
	ageRecords(s, 10*time.Minute)
	hung := s.Driver.Inject(testdriver.Fault{Method: testdriver.Create, Hang: true})
	sidecar.Start()
	sidecar.WaitMetric("outrigger_journal_open_records", 1)
	waitMetricAbove(s, sidecar, "outrigger_journal_oldest_record_age_seconds", 599)

	hung.Remove()
	s.WaitBound(claim)
	sidecar.WaitMetric("outrigger_journal_open_records", 0)
	sidecar.WaitMetric("outrigger_journal_oldest_record_age_seconds", 0)
	sidecar.WaitMetric("outrigger_volumes_recovered_total", 1)
}

func TestMetricsShowEachQueuesDepthAndOldestAge(t *testing.T) {
	s := cluster.Scenario(t, publishing())
	sidecar := s.StartSidecar("--worker-threads=1", "--timeout=1h")
	class := s.Class("fast")
	volumes := attachVolumes(s, class, 6)
	for _, v := range volumes[2:] {
		remove(s, v.va)
	}

	// Two keys for each queue's one worker.
	hung := s.Driver.Inject(testdriver.Fault{Hang: true})
	for i := range 2 {
		s.Claim(fmt.Sprint("new-", i), class)
		s.Delete(volumes[i].va, volumes[2+i].claim)
		s.Attachment(volumes[4+i].pv, volumes[4+i].node)
	}
	queues := []string{`name="claims"`, `name="volumes"`, `name="csi-attacher-va"`, `name="outrigger-detach"`}
	for _, queue := range queues {
		waitMetricAbove(s, sidecar, "workqueue_depth", 0, queue)
		waitMetricAbove(s, sidecar, "outrigger_queue_oldest_age_seconds", 1, queue)
	}
	hung.Remove()
	for _, queue := range queues {
		sidecar.WaitMetric("workqueue_depth", 0, queue)
		sidecar.WaitMetric("outrigger_queue_oldest_age_seconds", 0, queue)
	}
	deleteEverything(s)
}

func TestAKeyInBackoffCountsAsFailingAndKeepsAgeing(t *testing.T) {
	const queue = `name="claims"`
	s := cluster.Scenario(t, harness.Setup{})
	sidecar := s.StartSidecar(quick()...)
	failing := failCalls(s, testdriver.Create, codes.InvalidArgument)
	s.Claim("data", s.Class("fast"))
	sidecar.WaitMetric("outrigger_queue_failing", 1, queue)
	waitMetricAbove(s, sidecar, "outrigger_queue_oldest_age_seconds", 2, queue)
	failing.Remove()
	sidecar.WaitMetric("outrigger_queue_failing", 0, queue)
}

// spellings lists how pieces of a secret would look as text, base64, hex or a hex dump, wherever a line breaks.
func spellings(secret string) (all []string) {
	const window = 6
	for i := range len(secret) - window + 1 {
		piece := []byte(secret[i : i+window])
		all = append(all, string(piece), base64.StdEncoding.EncodeToString(piece), fmt.Sprintf("%x", piece), fmt.Sprintf("% x", piece))
	}
	return all
}

func TestNoSecretReachesTheLogAnEventOrTheJournalAtAnyVerbosity(t *testing.T) {
	const password = "Zq7xWv3KpJ9mRt5YhB2nLc8G"
	s := cluster.Scenario(t, publishing())
	sidecar, api := startProxied(s, quick("-v=10")...)
	secret := s.Secret("backend", map[string]string{"password": password})
	// A careless driver repeats the password in its errors.
	for _, method := range testdriver.Mutating() {
		s.Driver.Inject(testdriver.Fault{Method: method, Times: 1, Err: status.Error(codes.Internal, "cannot log in with "+password)})
	}
	attachVolumes(s, s.Class("fast", withSecret("provisioner", secret), withSecret("controller-publish", secret)), 1)
	deleteEverything(s)
	sidecar.Terminate()

	if got := testdriver.Requests[*csi.DeleteVolumeRequest](s.Driver)[0].GetSecrets()["password"]; got != password {
		t.Fatalf("the driver got the password %q", got)
	}
	places := map[string]string{"the log": sidecar.Log()}
	for _, r := range api.Requests("", "") {
		places["a write of "+r.Resource] += string(r.Body)
		if journal, ok := r.Object().(*corev1.ConfigMap); ok {
			plain, err := unzip(journal)
			s.Must(err)
			places["the journal"] += string(plain)
		}
	}
	for place, text := range places {
		for _, spelling := range append(spellings(password), s.Cluster.Config.BearerToken) {
			if strings.Contains(text, spelling) {
				t.Errorf("%s holds %q", place, spelling)
				break
			}
		}
	}
}
