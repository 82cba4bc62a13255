//go:build node

package node

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// A kubelet sets kernel parameters and makes mounts and cgroups, and none of
// that may reach the machine. So the test binary runs three times: outside, as
// the first process of new namespaces, and as that one's child, which tests.
const (
	envStage   = "OUTRIGGER_NODE_STAGE"
	stageInit  = "init"
	stageTests = "tests"

	// envOutside holds the namespaces of the outside process, which the tests must not share.
	envOutside = "OUTRIGGER_NODE_OUTSIDE"

	nodeName = "node"
	// nodeIP is a second address of the loopback interface: the kubelet refuses 127.0.0.1 as a node's.
	nodeIP = "192.0.2.1"
)

// coveredFolders are where the kubelet, containerd and buildah write whatever they are told.
func coveredFolders() []string { return []string{"/run", "/var/lib", "/var/log", "/var/tmp"} }

// kubeletSysctls are the values that a kubelet sets unless it finds them.
func kubeletSysctls() map[string]string {
	return map[string]string{
		"vm/overcommit_memory": "1", "vm/panic_on_oom": "0",
		"kernel/panic": "10", "kernel/panic_on_oops": "1",
		"kernel/keys/root_maxkeys": "1000000", "kernel/keys/root_maxbytes": "25000000",
	}
}

func namespaces() ([]string, error) {
	var ids []string
	for _, kind := range []string{"mnt", "net", "pid", "uts", "ipc", "cgroup"} {
		id, err := os.Readlink("/proc/self/ns/" + kind)
		if err != nil {
			return nil, err
		}
		ids = append(ids, id)
	}
	return ids, nil
}

// runConfined starts the init stage with these variables, and removes every trace of it afterwards.
func runConfined(env []string) (code int, err error) {
	outside, err := namespaces()
	if err != nil {
		return 1, err
	}
	state, err := os.MkdirTemp("", "node")
	if err != nil {
		return 1, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(state)) }()
	groups, err := newCgroups("outrigger-" + filepath.Base(state))
	defer func() { err = errors.Join(err, groups.remove()) }()
	if err != nil {
		return 1, refused(err)
	}

	// The parent-death signal follows the thread that started the child.
	runtime.LockOSThread()
	cmd := again(stageInit)
	cmd.Env = append(append(cmd.Env, env...), "TMPDIR="+state, "HOME="+state, envOutside+"="+strings.Join(outside, " "))
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWUTS | unix.CLONE_NEWIPC,
		Pdeathsig:  unix.SIGKILL,
	}
	goAhead, err := cmd.StdinPipe()
	if err != nil {
		return 1, err
	}
	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt, unix.SIGTERM, unix.SIGQUIT, unix.SIGHUP, unix.SIGPIPE)
	if err := cmd.Start(); err != nil {
		return 1, refused(err)
	}
	// When the first process of a PID namespace ends, the kernel ends all the others.
	go func() {
		<-interrupted
		_ = cmd.Process.Kill()
	}()
	if err := groups.add(cmd.Process.Pid); err != nil {
		return 1, errors.Join(refused(err), cmd.Process.Kill(), cmd.Wait())
	}
	if _, err := goAhead.Write([]byte{1}); err != nil {
		return 1, errors.Join(err, cmd.Wait())
	}
	if cmd.Wait() != nil {
		return 1, nil
	}
	return 0, nil
}

func again(stage string) *exec.Cmd {
	// That log is for go test's result cache, and its folder is read-only inside.
	args := slices.DeleteFunc(slices.Clone(os.Args[1:]), func(arg string) bool { return strings.HasPrefix(arg, "-test.testlogfile=") })
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Env = append(os.Environ(), envStage+"="+stage)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd
}

func refused(err error) error {
	return fmt.Errorf("this machine refuses to confine a kubelet, and the test never runs one unconfined: %w", err)
}

// runInit finishes the confinement, starts the tests, and reaps the orphans of containers until they end.
func runInit() (int, error) {
	if os.Getpid() != 1 {
		return 1, fmt.Errorf("%s is for the test's own use: unset it", envStage)
	}
	// The cgroup namespace is rooted where the process is, so wait until it has been moved.
	if _, err := io.ReadFull(os.Stdin, make([]byte, 1)); err != nil {
		return 1, fmt.Errorf("waiting to be put in a cgroup: %w", err)
	}
	// That namespace belongs to this thread, and the tests inherit it from there.
	runtime.LockOSThread()
	if err := confine(os.TempDir()); err != nil {
		return 1, refused(err)
	}
	tests := again(stageTests)
	if err := tests.Start(); err != nil {
		return 1, err
	}
	for {
		var status unix.WaitStatus
		pid, err := unix.Wait4(-1, &status, 0, nil)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return 1, err
		}
		if pid == tests.Process.Pid {
			return status.ExitStatus(), nil
		}
	}
}

func confine(state string) error {
	// First of all, or the mounts below would reach the machine.
	if err := mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	all, err := hierarchies()
	if err != nil {
		return err
	}
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("making a cgroup namespace: %w", err)
	}
	if err := unix.Sethostname([]byte(nodeName)); err != nil {
		return fmt.Errorf("setting the host name: %w", err)
	}
	if err := raiseLoopback(); err != nil {
		return fmt.Errorf("setting up the loopback interface: %w", err)
	}
	if err := remountCgroups(all); err != nil {
		return err
	}
	if err := shieldFiles(state); err != nil {
		return err
	}
	return shieldKernel(state)
}

// shieldFiles makes the root file system read-only, but for the state folder and Go's build cache.
func shieldFiles(state string) error {
	for _, dir := range []string{state, os.Getenv("GOCACHE")} {
		if err := mount(dir, dir, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	for _, dir := range coveredFolders() {
		cover := filepath.Join(state, "cover", dir)
		if err := os.MkdirAll(cover, 0o755); err != nil {
			return err
		}
		if err := mount(cover, dir, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	// A node plugin's mounts must propagate to the kubelet. This peer group is new, so it ends here.
	if err := mount("", "/var/lib", "", unix.MS_SHARED, ""); err != nil {
		return err
	}
	return makeReadOnly("/")
}

func shieldKernel(state string) error {
	if err := mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return err
	}
	if err := mount("/proc/sys", "/proc/sys", "", unix.MS_BIND, ""); err != nil {
		return err
	}
	if err := errors.Join(makeReadOnly("/proc/sys"), makeReadOnly("/sys")); err != nil {
		return err
	}
	for key, value := range kubeletSysctls() {
		cover := filepath.Join(state, "cover", filepath.Base(key))
		if err := os.WriteFile(cover, []byte(value+"\n"), 0o644); err != nil {
			return err
		}
		if err := mount(cover, "/proc/sys/"+key, "", unix.MS_BIND, ""); err != nil {
			return err
		}
	}
	return nil
}

// makeReadOnly changes this namespace's mount alone. Without MS_BIND it would change the file system for everyone.
func makeReadOnly(target string) error {
	return mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, "")
}

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mounting %s: %w", target, err)
	}
	return nil
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(socket) }()
	up, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	up.SetUint16(unix.IFF_UP)
	if err := unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, up); err != nil {
		return err
	}
	alias, err := unix.NewIfreq("lo:node")
	if err != nil {
		return err
	}
	if err := alias.SetInet4Addr(net.ParseIP(nodeIP).To4()); err != nil {
		return err
	}
	return unix.IoctlIfreq(socket, unix.SIOCSIFADDR, alias)
}
