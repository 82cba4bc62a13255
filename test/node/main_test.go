//go:build node

// Package node runs the image and the chart on a real kubelet and containerd.
// It needs root, and confines everything that it starts.
package node

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const repository = "../.."

func TestMain(m *testing.M) {
	code, err := runStage(m)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		code = 1
	}
	os.Exit(code)
}

func runStage(m *testing.M) (int, error) {
	switch os.Getenv(envStage) {
	case stageInit:
		return runInit()
	case stageTests:
		if err := checkConfined(); err != nil {
			return 1, refused(err)
		}
		return m.Run(), nil
	}
	if os.Geteuid() != 0 {
		return 1, errors.New("a kubelet needs root: run sudo -E env PATH=\"$PATH\" make test-node")
	}
	here, err := os.Getwd()
	if err != nil {
		return 1, err
	}
	if err := errors.Join(checkVisible(here), checkVisible(os.TempDir()), findTools(), findKubernetes()); err != nil {
		return 1, err
	}
	env, err := goEnvironment()
	if err != nil {
		return 1, err
	}
	return runConfined(env)
}

// checkConfined looks at the result, rather than trusting the steps that led to it.
func checkConfined() error {
	outside := strings.Fields(os.Getenv(envOutside))
	inside, err := namespaces()
	if err != nil {
		return err
	}
	for _, id := range inside {
		if len(outside) != len(inside) || slices.Contains(outside, id) {
			return fmt.Errorf("the namespace %s is not new", id)
		}
	}
	for _, path := range []string{"/", "/sys", "/proc/sys"} {
		var stat unix.Statfs_t
		if err := unix.Statfs(path, &stat); err != nil {
			return err
		}
		if stat.Flags&unix.ST_RDONLY == 0 {
			return fmt.Errorf("%s is writable", path)
		}
	}
	interfaces, err := net.Interfaces()
	if err != nil {
		return err
	}
	for _, i := range interfaces {
		if i.Flags&net.FlagUp != 0 && i.Flags&net.FlagLoopback == 0 {
			return fmt.Errorf("the interface %s is up", i.Name)
		}
	}
	return nil
}
