package advice_test

import (
	"context"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	rbacv1 "k8s.io/api/rbac/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

type (
	claim  = corev1.PersistentVolumeClaim
	volume = corev1.PersistentVolume
	class  = storagev1.StorageClass
)

const thesis = "thesis"

// bed is a scenario in which the test is the user, the scheduler, the kubelet and the backend's administrator.
type bed struct {
	*harness.Scenario
	// fix is the whole advice, and commands are those of the row's step that have yet to be run.
	fix      string
	commands []string
	// written are the volumes with data. It must be there at the end or, with erases, be gone.
	written []string
	erases  bool
}

func newBed(t *testing.T, r row) *bed {
	t.Parallel()
	plane := cluster.Cluster(t)
	if r.alone {
		var err error
		if plane, err = harness.Start(context.WithoutCancel(t.Context()), harness.Options{NoControllers: true}); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(plane.Stop)
	}
	const usual = testdriver.CapPublish | testdriver.CapClone | testdriver.CapExpand | testdriver.CapSnapshot
	b := &bed{Scenario: plane.Scenario(t, harness.Setup{Capabilities: usual | r.able, NoSweep: r.alone})}
	plugin, err := cluster.Cluster(t).Build("./cmd/kubectl-outrigger")
	b.Must(err)
	b.Must(os.Symlink(plugin, filepath.Join(b.Dir, "kubectl-outrigger")))
	b.Must(os.Symlink(b.Command("kubectl").Path, filepath.Join(b.Dir, "kubectl")))
	return b
}

func (b *bed) run(program string, args ...string) (output string, code int) {
	cmd := b.Command(program, args...)
	cmd.Env = append(cmd.Env, "PATH="+b.Dir)
	out, err := cmd.CombinedOutput()
	if cmd.ProcessState == nil {
		b.Must(err)
	}
	return string(out), cmd.ProcessState.ExitCode()
}

// plugin explains a target, or runs a line that starts with status.
func (b *bed) plugin(target string) (output string, code int) {
	if !strings.HasPrefix(target, "status") {
		target = "explain " + target
	}
	return b.run(filepath.Join(b.Dir, "kubectl-outrigger"), strings.Fields(target)...)
}

// paste runs the step's next command in a shell, and wants some words in its output.
func (b *bed) paste(shows ...string) {
	b.T.Helper()
	if len(b.commands) == 0 {
		b.T.Fatalf("no command is left in: %s", b.fix)
	}
	command := b.commands[0]
	b.commands = b.commands[1:]
	output, code := b.run("/bin/sh", "-c", command)
	onlyLooks := strings.Contains(command, "outrigger explain") || strings.Contains(command, "outrigger doctor")
	if code == 1 || code != 0 && !onlyLooks {
		b.T.Fatalf("%s ended with %d: %s", command, code, output)
	}
	for _, words := range shows {
		if !strings.Contains(output, words) {
			b.T.Errorf("%s does not show %q: %s", command, words, output)
		}
	}
}

func (b *bed) pastes(shows ...string) func() { return func() { b.paste(shows...) } }

// keeps runs the command with which the whole advice begins.
func (b *bed) keeps() {
	b.commands = append(commandsIn(b.fix)[:1], b.commands...)
	b.paste()
}

// then makes one step of several.
func then(steps ...func()) func() {
	return func() {
		for _, step := range steps {
			step()
		}
	}
}

func (b *bed) sidecar(flags ...string) *harness.Sidecar {
	return b.StartSidecar(harness.FastRetry(append([]string{"--late-call-wait=200ms"}, flags...)...)...)
}

func (b *bed) startsSidecar(flags ...string) func() { return func() { b.sidecar(flags...) } }

func (b *bed) deletes(objects ...harness.Object) func() { return func() { b.Delete(objects...) } }

func (b *bed) write(pv *volume) *volume {
	b.Must(b.Driver.Write(pv.Spec.CSI.VolumeHandle, thesis))
	b.written = append(b.written, pv.Spec.CSI.VolumeHandle)
	return pv
}

// filled returns the claim "data", bound to a volume with data.
func (b *bed) filled(edits ...func(*class)) (*claim, *volume) {
	c := b.Claim("data", b.Class("fast", append(edits, harness.Expandable)...))
	return c, b.write(b.WaitBound(c))
}

// static is filled without a sidecar.
func (b *bed) static(edits ...func(*volume)) (*claim, *volume) {
	manual := b.Class("manual", func(c *class) { c.Provisioner = "kubernetes.io/no-provisioner" })
	pv := b.write(b.PV("static", append(edits, func(pv *volume) { pv.Spec.StorageClassName = manual.Name })...))
	c := b.Claim("data", manual)
	b.WaitBound(c)
	return c, pv
}

// recreate deletes a claim that has no volume, and makes it again.
func (b *bed) recreate(c *claim, of *class, edits ...func(*claim)) func() {
	return func() {
		b.Delete(c)
		b.WaitGone(c)
		b.WaitBound(b.Claim(c.Name, of, edits...))
	}
}

func (b *bed) refuse(method testdriver.Method, code codes.Code) *testdriver.Injected {
	return b.Driver.Inject(testdriver.Fault{Method: method, Err: status.Error(code, "the backend says no")})
}

func (b *bed) managedNode(name string) *corev1.Node { return b.Node(name, "", harness.Managed) }

// start is the kubelet's part, once a pod's volumes are attached.
func (b *bed) start(pod *corev1.Pod) {
	for _, v := range pod.Spec.Volumes {
		pv := b.WaitBound(b.NewClaim(v.PersistentVolumeClaim.ClaimName, nil))
		b.WaitAttached(b.NewAttachment(pv, &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: pod.Spec.NodeName}}))
	}
	b.UpdateStatus(pod, func() { pod.Status.Phase = corev1.PodRunning })
}

func (b *bed) starts(pod *corev1.Pod) func() { return func() { b.start(pod) } }

// warn sends a Warning as one of Kubernetes' own programs would.
func (b *bed) warn(o harness.Object, kind, reason, message string) {
	b.Create(&corev1.Event{
		ObjectMeta: b.Meta(strings.ToLower(reason)), Type: corev1.EventTypeWarning, Reason: reason, Message: message, LastTimestamp: metav1.Now(),
		InvolvedObject: corev1.ObjectReference{Kind: kind, Namespace: b.Namespace, Name: o.GetName(), UID: o.GetUID()},
	})
}

// expireEvents stands in for the hour after which the API server drops them.
func (b *bed) expireEvents(o harness.Object) {
	for _, e := range b.Events(o) {
		b.Delete(&e)
	}
}

// asTenant returns the flag for a user who sees only the namespace.
func (b *bed) asTenant() string {
	rules := []rbacv1.PolicyRule{harness.Rule("", "pods persistentvolumeclaims events", "get list")}
	return " --as=" + b.User(b.Account(harness.RBAC{Namespace: rules}))
}

// later returns the flag under which the API server seems to answer some minutes from now, when explain has lost its patience.
func (b *bed) later() string {
	target, err := url.Parse(b.Cluster.Config.Host)
	b.Must(err)
	relay := httputil.NewSingleHostReverseProxy(target)
	relay.Transport, err = rest.TransportFor(rest.AnonymousClientConfig(b.Cluster.Config))
	b.Must(err)
	relay.ModifyResponse = func(reply *http.Response) error {
		reply.Header.Set("Date", time.Now().Add(5*time.Minute).UTC().Format(http.TimeFormat))
		return nil
	}
	server := httptest.NewTLSServer(relay)
	b.T.Cleanup(server.Close)
	path, authority := filepath.Join(b.Dir, "later"), pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	config := &rest.Config{Host: server.URL, BearerToken: b.Cluster.Config.BearerToken}
	config.CAData = authority
	b.Must(harness.WriteKubeconfig(path, config, b.Namespace))
	return " --kubeconfig=" + path
}
