package tools

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// Root returns the directory of the product's module.
func Root() (string, error) {
	out, err := exec.Command("go", "list", "-m", "-f", "{{.Dir}}").Output()
	if err != nil {
		return "", fmt.Errorf("find the module's directory (run this inside the repository, with go on PATH): %w", err)
	}
	return strings.TrimSpace(string(out)), nil
}

// build compiles a program into Bin.
func (f Finder) build(ctx context.Context, tool Tool) error {
	source := tool.Source
	if source.Module == "" {
		return errNotThisWay
	}
	modules, err := f.modules()
	if err != nil {
		return err
	}
	fmt.Fprintf(f.Progress, "No binary of %s %s can be installed, so it is built from source, which takes minutes\n", tool.Name, tool.Version)
	// The go command copies its output into place, and an interrupted copy must not pass for the program.
	scratch := filepath.Join(f.Bin(), ".build")
	defer os.Remove(scratch)
	args := []string{"build"}
	if source.IsTest {
		args = []string{"test", "-c", "-vet=off"}
	}
	args = append(args, "-buildvcs=false", "-gcflags=all=-dwarf=false", "-ldflags=-w "+source.LinkerFlags, "-o", scratch, source.Package)
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir = filepath.Join(modules, source.Module)
	// The compiler is faster with more memory.
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOGC=400")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("build %s in %s: %w\n%s", source.Package, cmd.Dir, err, out)
	}
	return os.Rename(scratch, filepath.Join(f.Bin(), tool.Name))
}

func (f Finder) modules() (string, error) {
	if f.Modules != "" {
		return f.Modules, nil
	}
	root, err := Root()
	return filepath.Join(root, "test", "programs"), err
}
