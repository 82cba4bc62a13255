package harness

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"

	"github.com/csi-outrigger/outrigger/test/internal/flock"
	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

// Build returns a static binary of a package such as "./cmd/outrigger", building it at most once.
// OUTRIGGER_BIN names a sidecar to take instead, and OUTRIGGER_RACE=1 builds the sidecar with the race detector.
func (c *Cluster) Build(pkg string) (string, error) {
	if path := os.Getenv("OUTRIGGER_BIN"); path != "" && pkg == sidecarPackage {
		return filepath.Abs(path)
	}
	once, _ := c.builds.LoadOrStore(pkg, sync.OnceValues(func() (string, error) { return build(pkg) }))
	return once.(func() (string, error))()
}

// build writes to a lasting directory, where the go command need not link an unchanged binary again.
func build(pkg string) (string, error) {
	root, err := tools.Root()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(root, "bin", "test")
	// Test packages run side by side.
	unlock, err := flock.Dir(dir)
	if err != nil {
		return "", err
	}
	defer unlock()
	path := filepath.Join(dir, filepath.Base(pkg))
	// The tag is the Dockerfile's, so that what is tested and measured is what ships.
	variant, cgo := "-tags=grpcnotrace", "CGO_ENABLED=0"
	if pkg == sidecarPackage && os.Getenv("OUTRIGGER_RACE") == "1" {
		// These are the unit tests' settings, which have compiled the packages already.
		path, variant, cgo = path+"-race", "-race", "CGO_ENABLED=1"
	}
	cmd := exec.Command("go", "build", "-buildvcs=false", variant, "-ldflags=-w", "-o", path, pkg)
	cmd.Dir, cmd.Env = root, append(os.Environ(), cgo)
	if out, err := cmd.CombinedOutput(); err != nil {
		return "", fmt.Errorf("build %s: %w\n%s", pkg, err, out)
	}
	return path, nil
}

// Peer returns the path of one of upstream's binaries, such as "csi-provisioner", in PEER_BIN.
func Peer(name string) (string, error) {
	dir := os.Getenv("PEER_BIN")
	if dir == "" {
		return "", fmt.Errorf("set PEER_BIN to a folder that holds upstream's %s", name)
	}
	path, err := exec.LookPath(filepath.Join(dir, name))
	if err != nil {
		return "", fmt.Errorf("PEER_BIN lacks %s: %w", name, err)
	}
	return filepath.Abs(path)
}
