// Package tools finds the programs that the tests need.
package tools

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

// Find returns the path of a program, from KUBE_BIN or PATH.
func Find(_ context.Context, name string) (string, error) {
	if dir := os.Getenv("KUBE_BIN"); dir != "" {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path, nil
		}
	}
	path, err := exec.LookPath(name)
	if err != nil {
		return "", fmt.Errorf("put %s in KUBE_BIN or on PATH: %w", name, err)
	}
	return path, nil
}
