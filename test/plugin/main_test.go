// Package plugin_test runs the built plugin and sidecar on a real control plane.
package plugin_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

var (
	cluster = harness.Share(harness.Options{})
	// withWorkloads is apart, because pods that no kubelet starts would stall the other tests' rolling updates.
	withWorkloads = harness.Share(policyOptions())
)

func TestMain(m *testing.M) {
	code := cluster.Main(m)
	withWorkloads.Stop()
	os.Exit(code)
}

// The plugin's exit codes.
const (
	fine = iota
	failed
	stuck
	waiting
)

type scenario struct{ *harness.Scenario }

func newScenario(t *testing.T) scenario {
	s := scenario{cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapPublish})}
	// Built first, so that the compiler does not run in the middle of a race.
	s.Build("./cmd/kubectl-outrigger")
	return s
}

type result struct {
	code           int
	stdout, stderr string
}

func (s scenario) command(args ...string) *exec.Cmd {
	return s.Command(s.Build("./cmd/kubectl-outrigger"), args...)
}

// start runs a command in the background, and returns a function that waits for it.
func (s scenario) start(cmd *exec.Cmd) func() result {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	s.Must(cmd.Start())
	return func() result {
		if err := cmd.Wait(); !errors.As(err, new(*exec.ExitError)) {
			s.Must(err)
		}
		return result{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
	}
}

func (s scenario) run(args ...string) result { return s.start(s.command(args...))() }

// check wants an exit code and some words, however the lines are wrapped and padded.
func (r result) check(code int, parts ...string) error {
	text := strings.Join(strings.Fields(r.stdout+r.stderr), " ")
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return errors.New("no `" + part + "` in:\n" + r.stdout + r.stderr)
		}
	}
	if r.code != code {
		return fmt.Errorf("exit code %d, want %d:\n%s%s", r.code, code, r.stdout, r.stderr)
	}
	return nil
}

// says repeats a command line until it gives that exit code and those words.
func (s scenario) says(line string, code int, parts ...string) (r result) {
	s.T.Helper()
	s.Eventually("the answer to "+line, func() error {
		r = s.run(strings.Fields(line)...)
		return r.check(code, parts...)
	})
	s.T.Logf("$ kubectl outrigger %s\n%s%s", line, r.stdout, r.stderr)
	return r
}

// decode reads output in JSON or YAML.
func decode[T any](s scenario, r result) (value T) {
	s.Must(yaml.Unmarshal([]byte(r.stdout), &value))
	return value
}

// proxied returns a proxy, and the flag that sends the plugin through it.
func (s scenario) proxied() (*proxy.Proxy, string) {
	p, path := s.NewProxy(), filepath.Join(s.Dir, "proxied")
	config := &rest.Config{Host: p.URL, BearerToken: s.Cluster.Config.BearerToken, TLSClientConfig: rest.TLSClientConfig{CAData: p.CA}}
	s.Must(harness.WriteKubeconfig(path, config, s.Namespace))
	return p, "--kubeconfig=" + path
}
