package harness

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

// Setup describes a scenario. The zero value has a driver that only creates and deletes.
type Setup struct {
	// Capabilities are the driver's optional features.
	Capabilities testdriver.Capability
	// Habits are the driver's departures from the spec. The class edit [Habits] adds more for one class.
	Habits testdriver.Habit
	// PageSize caps a page of the driver's ListVolumes.
	PageSize int
	// ID and DriverName replace the generated names, which are unique.
	ID, DriverName string
	// NoSweep leaves the scenario's objects behind, for a control plane that ends with it.
	NoSweep bool
	// Quiet leaves out the logs, events and calls that a failure prints.
	Quiet bool
}

// Scenario is one test's share of a control plane.
type Scenario struct {
	T       T
	Cluster *Cluster
	// Ctx lasts until the scenario is cleaned up.
	Ctx context.Context
	// Client is an administrator's.
	Client kubernetes.Interface
	// Namespace holds its claims, and its sidecars' Leases and journal.
	Namespace string
	// Dir is its own temporary directory.
	Dir string
	// Driver is its backend, and Socket where sidecars reach that by default.
	Driver     *testdriver.Driver
	DriverName string
	Socket     *testdriver.Socket
	// ZoneKey is the topology key of its nodes.
	ZoneKey string
	// Timeout bounds each wait. It is generous, since only a failing test uses it up.
	Timeout time.Duration

	serial   int
	sidecars []*Sidecar
}

// Scenario starts a scenario, which t's clean-up ends.
func (c *Cluster) Scenario(t T, setup Setup) *Scenario {
	t.Helper()
	id := cmp.Or(setup.ID, fmt.Sprintf("s%03d", c.scenarios.Add(1)))
	ctx, cancel := context.WithCancel(context.WithoutCancel(t.Context()))
	t.Cleanup(cancel)
	s := &Scenario{
		T: t, Cluster: c, Ctx: ctx, Client: c.Client, Namespace: id, Dir: c.path(id), Timeout: time.Minute,
		DriverName: cmp.Or(setup.DriverName, id+".csi.test"), ZoneKey: id + ".csi.test/zone",
	}
	var err error
	s.Driver, err = testdriver.New(testdriver.Config{
		Name: s.DriverName, Dir: s.Dir, Capabilities: setup.Capabilities, Habits: setup.Habits, PageSize: setup.PageSize,
	})
	s.Must(err)
	s.Socket = s.NewSocket(testdriver.Endpoint{NodeID: "controller"})
	s.createNamespace(id)
	t.Cleanup(func() {
		if t.Failed() && !setup.Quiet {
			t.Logf("%s", s.Dump())
		}
		s.Driver.Heal()
		if !setup.NoSweep {
			s.sweep()
		}
	})
	return s
}

// Must fails the test on an error.
func (s *Scenario) Must(err error) {
	s.T.Helper()
	if err != nil {
		s.T.Fatalf("%v", err)
	}
}

// Name makes a cluster-wide name the scenario's own.
func (s *Scenario) Name(name string) string { return s.Namespace + "-" + name }

func (s *Scenario) owns(name string) bool {
	return name == s.Namespace || strings.HasPrefix(name, s.Namespace+"-")
}

// unique returns a name that the scenario has not used.
func (s *Scenario) unique(kind string) string {
	s.serial++
	return fmt.Sprintf("%s-%d", kind, s.serial)
}

// ExtraNamespace creates another namespace for the scenario and returns its full name.
func (s *Scenario) ExtraNamespace(name string) string {
	s.T.Helper()
	s.createNamespace(s.Name(name))
	return s.Name(name)
}

func (s *Scenario) createNamespace(name string) {
	s.T.Helper()
	s.Create(&corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}})
	// No pod is admitted before this account exists, so do not wait for its controller.
	err := s.TryCreate(&corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: name, Name: "default"}})
	if !apierrors.IsAlreadyExists(err) {
		s.Must(err)
	}
}

// NewSocket serves the driver on one more socket, for a replica or a node of its own.
// An empty path is made up.
func (s *Scenario) NewSocket(e testdriver.Endpoint) *testdriver.Socket {
	s.T.Helper()
	e.Path = cmp.Or(e.Path, filepath.Join(s.Dir, s.unique("csi")+".sock"))
	socket, err := s.Driver.Listen(e)
	s.Must(err)
	s.T.Cleanup(socket.Stop)
	return socket
}

// NewProxy starts a proxy in front of the API server, for SidecarOptions.Proxy.
func (s *Scenario) NewProxy() *proxy.Proxy {
	s.T.Helper()
	p, err := proxy.Start(s.Cluster.Config)
	s.Must(err)
	s.T.Cleanup(p.Close)
	return p
}

// Build returns a binary of a package of this module, such as "./cmd/kubectl-outrigger".
func (s *Scenario) Build(pkg string) string {
	s.T.Helper()
	path, err := s.Cluster.Build(pkg)
	s.Must(err)
	return path
}

// Command prepares kubectl, helm or a program given by its path to run in the module's
// directory, as an administrator whose namespace is the scenario's.
func (s *Scenario) Command(program string, args ...string) *exec.Cmd {
	s.T.Helper()
	root, err := tools.Root()
	s.Must(err)
	program, err = findProgram(s.Ctx, program)
	s.Must(err)
	cmd := exec.CommandContext(s.Ctx, program, args...)
	cmd.Dir = root
	cmd.Env = append(os.Environ(), "KUBECONFIG="+s.Kubeconfig(), "KUBECACHEDIR="+s.Cluster.path("cache"),
		"HELM_CACHE_HOME="+s.Dir, "HELM_CONFIG_HOME="+s.Dir, "HELM_DATA_HOME="+s.Dir)
	return cmd
}

// Kubeconfig returns the path of an administrator's kubeconfig whose namespace is the scenario's.
func (s *Scenario) Kubeconfig() string {
	s.T.Helper()
	path := filepath.Join(s.Dir, "kubeconfig")
	if _, err := os.Stat(path); err != nil {
		s.Must(WriteKubeconfig(path, s.Cluster.Config, s.Namespace))
	}
	return path
}

// Output runs a command that must succeed, and returns its standard output.
func (s *Scenario) Output(cmd *exec.Cmd) string {
	s.T.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		s.T.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return string(out)
}

// Kubectl runs kubectl, which must succeed, and returns its standard output.
func (s *Scenario) Kubectl(args ...string) string {
	s.T.Helper()
	return s.Output(s.Command("kubectl", args...))
}

// Helm runs helm, which must succeed, and returns its standard output.
func (s *Scenario) Helm(args ...string) string {
	s.T.Helper()
	return s.Output(s.Command("helm", args...))
}

// sweep deletes what would keep costing later scenarios time. Deleting the namespace would cost more.
func (s *Scenario) sweep() {
	all, mine := metav1.ListOptions{}, metav1.ListOptions{LabelSelector: labelScenario + "=" + s.Namespace}
	now := *metav1.NewDeleteOptions(0)
	_ = s.Client.CoreV1().Pods(s.Namespace).DeleteCollection(s.Ctx, now, all)
	_ = s.Client.CoreV1().PersistentVolumeClaims(s.Namespace).DeleteCollection(s.Ctx, now, all)
	_ = s.Client.CoreV1().Nodes().DeleteCollection(s.Ctx, now, mine)
	_ = s.Client.StorageV1().CSINodes().DeleteCollection(s.Ctx, now, mine)
	s.sweepVolumes()
}

// sweepVolumes erases what no sidecar is left to release. The binder would read each released PV once a second.
func (s *Scenario) sweepVolumes() {
	cached := metav1.ListOptions{ResourceVersion: "0"}
	if pvs, err := s.Client.CoreV1().PersistentVolumes().List(s.Ctx, cached); err == nil {
		for _, pv := range pvs.Items {
			if s.owns(pv.Name) || pv.Spec.ClaimRef != nil && s.owns(pv.Spec.ClaimRef.Namespace) {
				_ = s.TryErase("persistentvolumes/" + pv.Name)
			}
		}
	}
	if attachments, err := s.Client.StorageV1().VolumeAttachments().List(s.Ctx, cached); err == nil {
		for _, va := range attachments.Items {
			if s.owns(va.Spec.NodeName) {
				_ = s.TryErase("volumeattachments/" + va.Name)
			}
		}
	}
}

// Dump describes the scenario for a reader who is looking for the cause of a failure.
func (s *Scenario) Dump() string {
	var out strings.Builder
	section := func(title, text string) { fmt.Fprintf(&out, "\n===== %s\n%s\n", title, tail(text, 80)) }
	if err := s.Cluster.Err(); err != nil {
		section("control plane", err.Error())
	}
	for _, sidecar := range s.sidecars {
		section(fmt.Sprintf("log of %s (running: %t)", sidecar.name, sidecar.Running()), sidecar.Log())
	}
	section("driver calls", Lines(s.Driver.Calls(testdriver.Changing()...), testdriver.Call.String))
	section("data destroyed", Lines(s.Driver.Destroyed(), testdriver.Destruction.String))
	section("events", Lines(s.AllEvents(), DescribeEvent))
	section("what is left", strings.Join(s.Leftovers(), "\n"))
	return out.String()
}

// Lines describes each item on a line.
func Lines[E any](items []E, describe func(E) string) string {
	var out strings.Builder
	for _, item := range items {
		out.WriteString(describe(item) + "\n")
	}
	return out.String()
}
