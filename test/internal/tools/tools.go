// Package tools finds the programs that the tests need, and installs those that are missing.
package tools

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/csi-outrigger/outrigger/test/internal/flock"
)

// Find returns a program's absolute path, using [NewFinder].
func Find(ctx context.Context, name string) (string, error) {
	return NewFinder().Find(ctx, name)
}

// Finder looks in KubeBin, on PATH and in its cache. It fills the cache with a conda
// client if PATH has one, or else from the makers' releases, or else from source.
type Finder struct {
	KubeBin, Cache string
	// Modules holds the Go modules that build programs. The default is this repository's test/programs.
	Modules  string
	Catalog  []Tool
	Progress io.Writer
}

// NewFinder takes its folders from KUBE_BIN and OUTRIGGER_CACHE, and reports on standard error.
func NewFinder() Finder {
	f := Finder{KubeBin: os.Getenv("KUBE_BIN"), Cache: os.Getenv("OUTRIGGER_CACHE"), Catalog: Catalog(), Progress: os.Stderr}
	if dir, err := os.UserCacheDir(); f.Cache == "" && err == nil {
		f.Cache = filepath.Join(dir, "outrigger")
	}
	return f
}

// Bin is the folder of installed programs. Its name changes with the catalog, so a new version is noticed.
func (f Finder) Bin() string {
	sum := sha256.Sum256(fmt.Append(nil, f.Catalog))
	return filepath.Join(f.Cache, fmt.Sprintf("bin-%x", sum[:4]))
}

// Find returns a program's absolute path. A name with a slash is taken as a path.
func (f Finder) Find(ctx context.Context, name string) (string, error) {
	i := slices.IndexFunc(f.Catalog, func(t Tool) bool { return t.Name == name })
	tool := Tool{Name: name}
	if i >= 0 {
		tool = f.Catalog[i]
	}
	if path, ok := f.lookUp(tool); ok {
		return filepath.Abs(path)
	}
	if i < 0 {
		return "", fmt.Errorf("%s is neither in KUBE_BIN nor on PATH: install it", name)
	}
	if err := f.install(ctx, tool); err != nil {
		return "", fmt.Errorf("cannot install %s: %w\nTry again, or get %s %s yourself and put it in a folder that KUBE_BIN names",
			name, err, name, tool.Version)
	}
	return filepath.Abs(filepath.Join(f.Bin(), name))
}

func (f Finder) lookUp(tool Tool) (string, bool) {
	var candidates []string
	if f.KubeBin != "" {
		candidates = append(candidates, f.KubeBin+"/"+tool.Name)
	}
	if !tool.Exact {
		candidates = append(candidates, tool.Name)
	}
	candidates = append(candidates, filepath.Join(f.Bin(), tool.Name))
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, true
		}
	}
	return "", false
}

func (f Finder) install(ctx context.Context, tool Tool) error {
	if !filepath.IsAbs(f.Cache) {
		return errors.New("there is no cache folder: set OUTRIGGER_CACHE to an absolute path")
	}
	// Test packages run side by side, and all want the same programs.
	unlock, err := flock.Dir(f.Bin())
	if err != nil {
		return err
	}
	defer unlock()
	if _, ok := f.lookUp(tool); ok {
		return nil
	}

	var failures []error
	for _, way := range []func(context.Context, Tool) error{f.conda, f.download, f.build} {
		err := way(ctx, tool)
		if err == nil {
			return nil
		}
		if !errors.Is(err, errNotThisWay) {
			failures = append(failures, err)
		}
	}
	return errors.Join(failures...)
}

var errNotThisWay = errors.New("the program is not to be had this way")

func condaClient() (string, bool) {
	for _, client := range []string{"micromamba", "mamba", "conda"} {
		if _, err := exec.LookPath(client); err == nil {
			return client, true
		}
	}
	return "", false
}

// conda installs a package into a prefix of its own and links the program into Bin.
func (f Finder) conda(ctx context.Context, tool Tool) error {
	client, found := condaClient()
	if !found || tool.Conda == "" {
		return errNotThisWay
	}
	prefix := filepath.Join(f.Cache, "conda", strings.ReplaceAll(tool.Conda, "=", "-"))
	// A prefix cannot be moved into place, so a marker tells a whole one from an interrupted one.
	marker := filepath.Join(prefix, ".complete")
	if _, err := os.Stat(marker); err != nil {
		fmt.Fprintf(f.Progress, "Installing %s from conda-forge with %s into %s\n", tool.Conda, client, prefix)
		if err := os.RemoveAll(prefix); err != nil {
			return err
		}
		cmd := exec.CommandContext(
			ctx,
			client,
			"create",
			"--yes",
			"--quiet",
			"--prefix",
			prefix,
			"--override-channels",
			"--channel",
			"conda-forge",
			tool.Conda,
		)
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", cmd, err, out)
		}
		if err := os.WriteFile(marker, nil, 0o644); err != nil {
			return err
		}
	}
	path, err := exec.LookPath(filepath.Join(prefix, "bin", tool.program()))
	if err != nil {
		return fmt.Errorf("the package %s lacks the program: %w", tool.Conda, err)
	}
	link := filepath.Join(f.Bin(), tool.Name)
	_ = os.Remove(link) // It may point into a prefix that was deleted.
	return os.Symlink(path, link)
}
