//go:build peer

// Package peer_test runs Outrigger against upstream's sidecars,
// which it takes from the folder in PEER_BIN: in their place, beside them, and after them.
//
// It needs csi-provisioner, csi-attacher, csi-resizer, csi-snapshotter and snapshot-controller there. Only this package may
// watch for a fixed time, since those give no sign of being idle.
//
// The stories ask whether a step is served at all, not which of the two is faster. Of the in-tree plugins, only AWS EBS is compared.
package peer_test

import (
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

var cluster = harness.Share(harness.Options{APIServerArgs: []string{"--feature-gates=CrossNamespaceVolumeDataSource=true"}})

// snapshotCluster has the real CRDs and snapshot-controller, which would undo the snapshots that other tests make by hand.
var snapshotCluster = harness.Share(harness.Options{PeerSnapshots: true})

func TestMain(m *testing.M) {
	for _, name := range []string{"csi-provisioner", "csi-attacher", "csi-resizer", "csi-snapshotter", "snapshot-controller"} {
		if _, err := harness.Peer(name); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
	}
	code := cluster.Main(m)
	snapshotCluster.Stop()
	os.Exit(code)
}

// watchful is how long a test looks for something that must not happen. Upstream's binaries give no marker to wait for.
const watchful = 3 * time.Second

// keepWatch fails if a condition does not hold at any time during that period.
func keepWatch(s *harness.Scenario, what string, holds func() bool) {
	s.T.Helper()
	start := time.Now()
	s.Until("the end of the watch", func() bool {
		if !holds() {
			s.T.Fatalf("expected %s, but after %s it did not hold", what, time.Since(start).Round(time.Millisecond))
		}
		return time.Since(start) >= watchful
	})
}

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

// makersOf returns upstream's sidecar for one role, and Outrigger with only that role.
func makersOf(role string) (theirs, ours teamMaker) {
	theirs = func(s *harness.Scenario, f flags) *team {
		socket := s.NewSocket(f.endpoint)
		o := options(socket, f)
		o.Peer = "csi-" + role
		return &team{"upstream", socket, []*harness.Sidecar{s.NewSidecar(o)}}
	}
	ours = func(s *harness.Scenario, f flags) *team {
		socket := s.NewSocket(f.endpoint)
		o := options(socket, f, []string{"--controllers=" + role, "--late-call-wait=200ms"})
		return &team{"Outrigger", socket, []*harness.Sidecar{s.NewSidecar(o)}}
	}
	return theirs, ours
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

func (t *team) hasCalled(s *harness.Scenario) bool {
	isOwn := func(call testdriver.Call) bool { return call.Socket == t.socket.Path }
	return slices.ContainsFunc(s.Driver.Calls(testdriver.Changing()...), isOwn)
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
