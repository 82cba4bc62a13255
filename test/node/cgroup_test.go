//go:build node

package node

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const cgroupRoot = "/sys/fs/cgroup"

// hierarchy is one mounted cgroup hierarchy.
type hierarchy struct {
	controllers string // as /proc/self/cgroup lists them; empty for version 2
	mount       string
	own         string // this process's cgroup in it
}

// unified reports whether the machine has only cgroups of version 2.
func (h hierarchy) unified() bool { return h.mount == cgroupRoot }

func hierarchies() ([]hierarchy, error) {
	list, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	var found []hierarchy
	for line := range strings.Lines(string(list)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		h := hierarchy{controllers: fields[1], own: fields[2]}
		h.mount = filepath.Join(cgroupRoot, strings.TrimPrefix(h.controllers, "name="))
		if h.controllers == "" && !exists(cgroupRoot+"/cgroup.procs") {
			h.mount += "/unified"
		}
		if exists(h.mount + "/cgroup.procs") {
			found = append(found, h)
		}
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("no cgroup hierarchy is mounted under %s", cgroupRoot)
	}
	return found, nil
}

// cgroups is a new cgroup in each hierarchy, by folder.
type cgroups []string

// newCgroups returns what it has made even when it fails, for the caller to remove.
func newCgroups(name string) (cgroups, error) {
	all, err := hierarchies()
	if err != nil {
		return nil, err
	}
	var made cgroups
	for _, h := range all {
		parent := filepath.Join(h.mount, h.own)
		if h.unified() {
			// In version 2 a cgroup that has processes cannot give controllers to a child.
			parent = filepath.Join(h.mount, filepath.Dir(h.own))
		}
		dir := filepath.Join(parent, name)
		if err := os.Mkdir(dir, 0o755); err != nil {
			return made, err
		}
		made = append(made, dir)
		if slices.Contains(strings.Split(h.controllers, ","), "cpuset") {
			// A new cpuset of version 1 is empty, and so takes no process.
			for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
				if err := copyFile(filepath.Join(parent, file), filepath.Join(dir, file), 0o644); err != nil {
					return made, err
				}
			}
		}
	}
	return made, nil
}

func (c cgroups) add(pid int) error {
	for _, dir := range c {
		if err := os.WriteFile(dir+"/cgroup.procs", []byte(strconv.Itoa(pid)), 0o644); err != nil {
			return err
		}
	}
	return nil
}

// remove deletes the cgroups with those that containers made in them, deepest first.
func (c cgroups) remove() error {
	var dirs []string
	var errs []error
	for _, top := range c {
		errs = append(errs, filepath.WalkDir(top, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return err
		}))
	}
	for _, dir := range slices.Backward(dirs) {
		errs = append(errs, os.Remove(dir))
	}
	return errors.Join(errs...)
}

// remountCgroups replaces the machine's cgroup mounts with ones whose root is
// that of the calling thread's cgroup namespace.
func remountCgroups(all []hierarchy) error {
	if err := unix.Unmount(cgroupRoot, unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmounting %s: %w", cgroupRoot, err)
	}
	if all[0].unified() {
		if err := mount("cgroup2", cgroupRoot, "cgroup2", 0, ""); err != nil {
			return err
		}
		return delegateControllers()
	}
	if err := mount("tmpfs", cgroupRoot, "tmpfs", 0, "mode=755"); err != nil {
		return err
	}
	for _, h := range all {
		kind, options := "cgroup", h.controllers
		if h.controllers == "" {
			kind = "cgroup2"
		} else if strings.HasPrefix(options, "name=") {
			options = "none," + options
		}
		if err := os.Mkdir(h.mount, 0o755); err != nil {
			return err
		}
		if err := mount(kind, h.mount, kind, 0, options); err != nil {
			return err
		}
	}
	return nil
}

// delegateControllers empties the namespace's root cgroup, so that its children can have controllers.
func delegateControllers() error {
	leaf := cgroups{cgroupRoot + "/init"}
	if err := os.Mkdir(leaf[0], 0o755); err != nil {
		return err
	}
	if err := leaf.add(os.Getpid()); err != nil {
		return err
	}
	controllers, err := os.ReadFile(cgroupRoot + "/cgroup.controllers")
	if err != nil {
		return err
	}
	return os.WriteFile(cgroupRoot+"/cgroup.subtree_control", []byte("+"+strings.Join(strings.Fields(string(controllers)), " +")), 0o644)
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func copyFile(from, to string, mode fs.FileMode) error {
	content, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	return os.WriteFile(to, content, mode)
}
