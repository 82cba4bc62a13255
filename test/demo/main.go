// Command demo takes claims through their lives on a real control plane, and shows each step
// with kubectl. It exits 0 only if every step happened. With -keep it sets up the same
// cluster and leaves it to you until Ctrl-C.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/snapshotcontroller"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

const manifests = "test/demo/manifests/"

func main() {
	keep := flag.Bool("keep", false, "tell no story; keep the cluster running until Ctrl-C")
	flag.Parse()
	os.Exit(harness.Program(func(ctx context.Context) error { return run(ctx, os.Stdout, *keep) }))
}

// demo is the cluster, and the terminal that the story is told on.
type demo struct {
	*harness.Scenario
	out     io.Writer
	node    *corev1.Node
	sidecar *harness.Sidecar
	plugins string
	chapter int
}

func run(ctx context.Context, out io.Writer, keep bool) error {
	fmt.Fprintln(out, "Starting etcd, kube-apiserver and kube-controller-manager on loopback...")
	return harness.RunAlone(ctx, harness.Options{}, func(t harness.T, c *harness.Cluster) {
		d := setUp(t, c, out)
		if keep {
			d.handOver()
			<-ctx.Done()
		} else {
			d.tell()
		}
	})
}

func setUp(t harness.T, c *harness.Cluster, out io.Writer) *demo {
	d := &demo{out: out, Scenario: c.Scenario(t, harness.Setup{
		ID: "demo", DriverName: "demo.csi-outrigger.io",
		Capabilities: testdriver.CapPublish | testdriver.CapList | testdriver.CapClone | testdriver.CapExpand | testdriver.CapSnapshot |
			testdriver.CapListSnapshots | testdriver.CapModify,
	})}
	d.say("Building Outrigger and its kubectl plugin (the first build takes a few minutes)...")
	d.plugins = filepath.Dir(d.Build("./cmd/kubectl-outrigger"))
	d.InstallSnapshotCRDs()
	d.Must(snapshotcontroller.Start(d.Ctx, c.Config, corev1.NamespaceAll))
	d.node = d.Node("node", "", harness.Managed, harness.Schedulable)
	rights := harness.OutriggerRBAC("resizer", "snapshotter").With(
		harness.Rule("", "secrets", "get"),
		harness.Rule("", "namespaces", "get list watch"),
		harness.Rule(snapshotv1.GroupName, "volumesnapshotcontents", "create delete"))
	d.sidecar = d.NewSidecar(harness.SidecarOptions{
		Args:    harness.FastElection("--controllers=all", "--journal=required", "--extra-create-metadata"),
		Account: d.Account(rights),
	}).Start()
	d.say("Outrigger runs beside the test CSI driver %s, whose volumes are directories.", d.DriverName)
	return d
}

func (d *demo) handOver() {
	_, err := d.Cluster.Daemon(d.Ctx, "kube-scheduler", "--kubeconfig="+d.Cluster.Kubeconfig, "--leader-elect=false", "--secure-port=0")
	d.Must(err)
	d.kubectl("apply", "-f", manifests+"classes.yaml")
	d.say(
		`
Paste these two lines into another terminal, and follow docs/getting-started.md:

  export KUBECONFIG=%s
  export PATH=%s:%s:$PATH

Outrigger's log: %s
Its metrics:     http://%s/metrics
The volumes:     %s

No kubelet runs, so pods get their volumes attached but stay Pending.
Ctrl-C stops the cluster and removes everything.`,
		d.Kubeconfig(),
		d.plugins,
		filepath.Dir(d.Command("kubectl").Path),
		d.sidecar.Process().LogPath(),
		d.sidecar.Address,
		d.Driver.Path(""),
	)
}

func (d *demo) say(format string, args ...any) { fmt.Fprintf(d.out, format+"\n", args...) }

func (d *demo) heading(title string) {
	d.chapter++
	d.say("\n=== %d. %s", d.chapter, title)
}

// kubectl shows a command that must succeed, and returns its output.
func (d *demo) kubectl(args ...string) string { return d.kubectlExiting(0, args...) }

func (d *demo) kubectlExiting(code int, args ...string) string {
	shown := slices.Clone(args)
	for i, arg := range shown {
		if strings.ContainsAny(arg, `{" `) {
			shown[i] = "'" + arg + "'"
		}
	}
	d.say("\n$ kubectl %s", strings.Join(shown, " "))
	cmd := d.Command("kubectl", args...)
	cmd.Env = append(cmd.Env, "PATH="+d.plugins+string(filepath.ListSeparator)+os.Getenv("PATH"))
	out, err := cmd.CombinedOutput()
	fmt.Fprint(d.out, string(out))
	if cmd.ProcessState.ExitCode() != code {
		d.T.Fatalf("%s should exit with %d: %v", cmd, code, err)
	}
	return string(out)
}

// shows fails unless kubectl's output tells what the story says it does.
func (d *demo) shows(output, want string) {
	if !strings.Contains(output, want) {
		d.T.Fatalf("kubectl did not show %q", want)
	}
}

func (d *demo) showBackend() {
	volumes := d.Driver.Volumes()
	d.say("\nVolumes in the backend: %d", len(volumes))
	for _, v := range volumes {
		d.say("  %s, made for %s, attached to %v", v.ID, v.Name, v.Nodes())
	}
}
