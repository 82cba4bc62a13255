//go:build peer

// Package peer_test runs Outrigger against upstream's csi-provisioner and csi-attacher,
// which it takes from the folder in PEER_BIN: in their place, beside them, and after them.
package peer_test

import (
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

var cluster = harness.Share(harness.Options{APIServerArgs: []string{"--feature-gates=CrossNamespaceVolumeDataSource=true"}})

func TestMain(m *testing.M) {
	for _, name := range []string{"csi-provisioner", "csi-attacher"} {
		if _, err := harness.Peer(name); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
	}
	os.Exit(cluster.Main(m))
}

// watchful is how long a test looks for something that must not happen.
const watchful = 3 * time.Second

// team is one implementation's processes, with a socket of its own so that the ledger tells who called.
type team struct {
	name      string
	socket    *testdriver.Socket
	processes []*harness.Sidecar
}

// flags describe how a team runs.
type flags struct {
	// both, provisioner and attacher are for upstream's sidecars. Outrigger gets them all.
	both, provisioner, attacher []string
	env                         []string
	endpoint                    testdriver.Endpoint
}

type teamMaker func(*harness.Scenario, flags) *team

func options(socket *testdriver.Socket, f flags, own ...[]string) harness.SidecarOptions {
	args := harness.FastRetry("--kube-api-qps=500", "--kube-api-burst=1000")
	for _, more := range append(own, f.both) {
		args = append(args, more...)
	}
	return harness.SidecarOptions{Args: args, Env: f.env, Socket: socket}
}

func upstream(s *harness.Scenario, f flags) *team {
	socket := s.NewSocket(f.endpoint)
	provisioner, attacher := options(socket, f, f.provisioner), options(socket, f, f.attacher)
	provisioner.Peer, attacher.Peer = "csi-provisioner", "csi-attacher"
	return &team{"upstream", socket, []*harness.Sidecar{s.NewSidecar(provisioner), s.NewSidecar(attacher)}}
}

func outrigger(s *harness.Scenario, f flags) *team {
	socket := s.NewSocket(f.endpoint)
	own := []string{"--controllers=provisioner,attacher", "--late-call-wait=200ms"}
	return &team{"Outrigger", socket, []*harness.Sidecar{s.NewSidecar(options(socket, f, f.provisioner, f.attacher, own))}}
}

// elected has a Lease long enough that a busy machine does not end upstream, which exits when it loses one.
func elected() flags {
	return flags{both: harness.FastElection("--leader-election-lease-duration=8s", "--leader-election-renew-deadline=7s")}
}

func (t *team) start() *team {
	for _, process := range t.processes {
		process.Start()
	}
	return t
}

func (t *team) kill() {
	for _, process := range t.processes {
		process.Kill()
	}
}

func (t *team) terminate() {
	for _, process := range t.processes {
		process.Terminate()
	}
}

func deleteEverything(s *harness.Scenario) {
	s.T.Helper()
	for _, va := range s.Attachments() {
		s.Delete(&va)
	}
	for _, claim := range s.Claims() {
		s.Delete(&claim)
	}
	s.ExpectClean()
}
