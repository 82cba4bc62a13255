//go:build drivers

// Package drivers_test runs real drivers on real backends, beside Outrigger and beside upstream's sidecars.
// It judges by what each backend lists: a volume is lost if its claim is bound and the backend lacks it, and has leaked
// if the backend has it at the end and no PV names it.
//
// CEPH_CSI names a checkout of ceph-csi with _output/cephcsi built, DEMOCRATIC_CSI one of democratic-csi after npm install,
// DEMOCRATIC_CSI_CHARTS one of its charts, and PEER_BIN upstream's binaries. It also needs Node.js, rsync, user namespaces,
// and Debian's ceph-mon, ceph-mgr, ceph-osd, ceph-mds and ceph-common. Ceph runs on loopback, with its data in memory.
//
// Each driver has its chart's arguments, and Outrigger the arguments and the RBAC that migrate makes of that chart.
// Upstream's binaries are newer than the charts, so they get every permission. No kubelet runs, so nothing is mounted.
package drivers_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	storagev1 "k8s.io/api/storage/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

var cluster = harness.Share(harness.Options{PeerSnapshots: true, SnapshotControllerArgs: []string{"--enable-distributed-snapshotting"}})

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

// realDriver is a driver with its backend, for one scenario.
type realDriver struct {
	// chart is the folder of its Helm chart, and values what a user would set there.
	chart, values string
	// container is its own among those of the chart's controller pod.
	container string
	// command runs it with that container's arguments.
	command func(args []string) *exec.Cmd
	socket  string

	classParameters, snapshotParameters map[string]string
	// mistake, if set, makes a class ask for storage that does not exist.
	mistake func(*storagev1.StorageClass)
	// topologyKey, if set, says that its volumes are node-local.
	topologyKey string
	// sharesHandles says that claims of one name get the same volume, so that Outrigger may retain one.
	sharesHandles bool

	// list returns the names of the backend's volumes and snapshots.
	list func() []string
	// stall, if set, freezes the backend. Otherwise the driver is frozen.
	stall func() (resume func())
	// timeout is what its chart gives a call.
	timeout time.Duration
}

func TestRealDriversLoseAndLeakNothing(t *testing.T) {
	for name, start := range map[string]func(*harness.Scenario) realDriver{
		"ceph-rbd":               startRBD,
		"cephfs":                 startCephFS,
		"democratic-csi":         democratic(false),
		"democratic-csi-by-name": democratic(true),
	} {
		for _, contender := range []string{upstream, outrigger} {
			t.Run(name+"/"+contender, func(t *testing.T) {
				s := cluster.Scenario(t, harness.Setup{Quiet: true})
				b := newBed(s, start(s), contender)
				for _, story := range stories() {
					t.Run(story.name, func(t *testing.T) { b.play(t, story) })
				}
			})
		}
	}
}

// pathIn returns a file in the folder that a variable names, or fails and says how to get it.
func pathIn(s *harness.Scenario, variable, file, howTo string) string {
	s.T.Helper()
	path, absErr := filepath.Abs(filepath.Join(os.Getenv(variable), file))
	_, statErr := os.Stat(path)
	if err := errors.Join(absErr, statErr); err != nil {
		s.Must(fmt.Errorf("%w\nSet %s to %s", err, variable, howTo))
	}
	return path
}

// needPrograms fails unless all are on PATH.
func needPrograms(s *harness.Scenario, packages string, programs ...string) {
	s.T.Helper()
	for _, program := range programs {
		if _, err := exec.LookPath(program); err != nil {
			s.T.Fatalf("%v\nOn Debian: apt-get install %s", err, packages)
		}
	}
}

// write creates a file in the scenario's folder and returns its path.
func write(s *harness.Scenario, name, content string) string {
	s.T.Helper()
	path := filepath.Join(s.Dir, name)
	s.Must(os.MkdirAll(filepath.Dir(path), 0o755))
	s.Must(os.WriteFile(path, []byte(content), 0o600))
	return path
}

// start runs a command until the test ends.
func start(s *harness.Scenario, name string, cmd *exec.Cmd) *harness.Process {
	s.T.Helper()
	process, err := harness.StartProcess(cmd, filepath.Join(s.Dir, name+".log"))
	s.Must(err)
	s.T.Cleanup(process.Kill)
	return process
}
