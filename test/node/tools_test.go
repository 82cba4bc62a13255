//go:build node

package node

import (
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

// envTools names a folder with the container tools: the programs, or unpacked packages.
const envTools = "NODE_TOOLS"

const howToGetTools = `Install Debian's containerd, runc, buildah, busybox-static and containernetworking-plugins,
or unpack them and name the folder:
  apt-get download containerd runc buildah busybox-static containernetworking-plugins libgpgme11 libdevmapper1.02.1
  for deb in *.deb; do dpkg -x "$deb" tools; done
  export ` + envTools + `=$PWD/tools`

// findTools puts the container tools on this process's PATH, and checks that they run.
func findTools() error {
	if dir := os.Getenv(envTools); dir != "" {
		dir, err := filepath.Abs(dir)
		if err != nil {
			return err
		}
		libraries, err := filepath.Glob(dir + "/usr/lib/*-linux-*")
		if err != nil {
			return err
		}
		err = errors.Join(os.Setenv(envTools, dir),
			prepend("PATH", dir, dir+"/bin", dir+"/usr/bin", dir+"/usr/sbin"), prepend("LD_LIBRARY_PATH", libraries...))
		if err != nil {
			return err
		}
	}
	for _, probe := range []string{"containerd --version", "containerd-shim-runc-v2 -v", "ctr --version", "runc --version",
		"buildah --version", "busybox true"} {
		words := strings.Fields(probe)
		if out, err := exec.Command(words[0], words[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s%s", probe, err, out, howToGetTools)
		}
	}
	if _, err := cniPlugins(); err != nil {
		return fmt.Errorf("%w\n%s", err, howToGetTools)
	}
	busybox, err := exec.LookPath("busybox")
	if err != nil {
		return err
	}
	if err := checkStatic(busybox); err != nil {
		return fmt.Errorf("%w\n%s", err, howToGetTools)
	}
	return nil
}

// cniPlugins returns the folder of the network's plugins, which are never on PATH.
func cniPlugins() (string, error) {
	dirs := []string{filepath.Join("/", os.Getenv(envTools), "usr/lib/cni"), "/usr/lib/cni", "/opt/cni/bin"}
	for _, dir := range dirs {
		if exists(dir + "/bridge") {
			return dir, nil
		}
	}
	return "", fmt.Errorf("the CNI plugin bridge is in none of %q", dirs)
}

// findKubernetes installs what is missing, since there is no network later, and pins the cache folder.
func findKubernetes() error {
	finder := tools.NewFinder()
	for _, name := range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl", "helm"} {
		path, err := finder.Find(context.Background(), name)
		if err != nil {
			return err
		}
		if err := checkVisible(path); err != nil {
			return err
		}
	}
	return os.Setenv("OUTRIGGER_CACHE", finder.Cache)
}

func prepend(variable string, dirs ...string) error {
	return os.Setenv(variable, strings.Join(append(dirs, filepath.SplitList(os.Getenv(variable))...), ":"))
}

func checkStatic(path string) error {
	program, err := elf.Open(path)
	if err != nil {
		return fmt.Errorf("reading %s: %w", path, err)
	}
	defer program.Close()
	if slices.ContainsFunc(program.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }) {
		return fmt.Errorf("%s is not statically linked", path)
	}
	return nil
}

// goEnvironment fetches the modules, since there is no network later, and
// returns the variables that keep Go's folders in place under another HOME.
func goEnvironment() ([]string, error) {
	if out, err := exec.Command("go", "mod", "download").CombinedOutput(); err != nil {
		return nil, fmt.Errorf("go mod download: %w\n%s", err, out)
	}
	env := []string{"GOPROXY=off", "GOTOOLCHAIN=local", "CGO_ENABLED=0"}
	for _, name := range []string{"GOROOT", "GOCACHE", "GOMODCACHE"} {
		out, err := exec.Command("go", "env", name).Output()
		if err != nil {
			return nil, fmt.Errorf("go env %s: %w", name, err)
		}
		dir := strings.TrimSpace(string(out))
		if name == "GOROOT" {
			if err := prepend("PATH", dir+"/bin"); err != nil {
				return nil, err
			}
		}
		if err := checkVisible(dir); err != nil {
			return nil, err
		}
		env = append(env, name+"="+dir)
	}
	return env, nil
}

// checkVisible refuses a folder that the confinement would hide.
func checkVisible(dir string) error {
	for _, covered := range coveredFolders() {
		if strings.HasPrefix(dir+"/", covered+"/") {
			return fmt.Errorf("the test needs %s, but covers %s with an empty folder: move it elsewhere", dir, covered)
		}
	}
	return nil
}
