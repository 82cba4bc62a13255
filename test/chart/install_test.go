package chart

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

var cluster = harness.Share(harness.Options{Workloads: true})

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

// install installs a chart for the scenario's driver. Each values file may say {driver} and {namespace}.
func install(s *harness.Scenario, chart string, values ...string) {
	s.T.Helper()
	args := []string{"install", s.Namespace, chart}
	for i, content := range values {
		file := filepath.Join(s.Dir, fmt.Sprintf("values-%d.yaml", i))
		content = strings.NewReplacer("{driver}", s.DriverName, "{namespace}", s.Namespace).Replace(content)
		s.Must(os.WriteFile(file, []byte(content), 0o600))
		args = append(args, "--values", file)
	}
	s.Helm(args...)
}

// running is the built sidecar in the place of a pod's container.
type running struct {
	*harness.Sidecar
	s        *harness.Scenario
	pod      corev1.Pod
	requests *proxy.Proxy
}

// installAndRun installs this chart with a name, an image and more values, and runs its sidecar.
func installAndRun(s *harness.Scenario, node *corev1.Node, values string) running {
	s.T.Helper()
	install(s, "charts/outrigger", `driver: {name: "{driver}", image: driver}`, values)
	return run(s, node)
}

// run does a kubelet's job for the sidecar of the scenario's first pod: the same
// account, arguments and environment, with this machine's paths and port.
func run(s *harness.Scenario, node *corev1.Node) running {
	s.T.Helper()
	r := running{s: s, requests: s.NewProxy()}
	s.Until("the workload to make a pod", func() bool {
		pods, err := s.Client.CoreV1().Pods(s.Namespace).List(s.Ctx, metav1.ListOptions{})
		s.Must(err)
		if len(pods.Items) > 0 {
			r.pod = pods.Items[0]
		}
		return r.pod.Name != ""
	})
	container := r.pod.Spec.Containers[slices.IndexFunc(r.pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == "outrigger" })]
	socket := s.NewSocket(testdriver.Endpoint{NodeID: harness.NodeID(node), Topology: map[string]string{s.ZoneKey: node.Labels[s.ZoneKey]}})
	r.Sidecar = s.NewSidecar(harness.SidecarOptions{Account: r.pod.Spec.ServiceAccountName, Proxy: r.requests})

	local := strings.NewReplacer("=/csi/csi.sock", "="+socket.Path, "=:9890", "="+r.Address)
	r.Args = []string{"--kubeconfig=" + r.Kubeconfig}
	for _, arg := range container.Args {
		r.Args = append(r.Args, local.Replace(arg))
	}
	fields := map[string]string{"metadata.name": r.pod.Name, "metadata.namespace": r.pod.Namespace, "spec.nodeName": node.Name}
	r.Env = slices.DeleteFunc(r.Env, func(v string) bool { return strings.HasPrefix(v, "POD_NAMESPACE=") })
	for _, v := range container.Env {
		r.Env = append(r.Env, v.Name+"="+fields[v.ValueFrom.FieldRef.FieldPath])
	}
	r.Start()
	r.WaitStatus(container.LivenessProbe.HTTPGet.Path, 200)
	r.WaitStatus(container.ReadinessProbe.HTTPGet.Path, 200)
	return r
}

// expectAllowed fails if the sidecar logged a warning or an error, or was refused any request.
func (r running) expectAllowed() {
	r.s.T.Helper()
	if loud := regexp.MustCompile(`(?m)^[EW]\d{4} .*|WARNING.*`).FindAllString(r.Log(), -1); loud != nil {
		r.s.T.Errorf("the sidecar logged:\n%s", strings.Join(loud, "\n"))
	}
	for _, request := range r.requests.Requests("", "") {
		if request.Status == 403 {
			r.s.T.Errorf("the API server refused %v", request)
		}
	}
}

func (r running) expectCleanAndAllowed() {
	r.s.T.Helper()
	r.s.ExpectClean()
	r.s.ExpectNoWarnings()
	r.expectAllowed()
}

func secretIn(namespace string) func(*storagev1.StorageClass) {
	return func(class *storagev1.StorageClass) {
		class.Parameters["csi.storage.k8s.io/secret-name"] = "backend"
		class.Parameters["csi.storage.k8s.io/secret-namespace"] = namespace
	}
}

func TestTheDefaultsRunALifecycle(t *testing.T) {
	harness.NeedsAttributesClasses(t)
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapAll})
	node := s.Node("n", "a")
	r := installAndRun(s, node, "{}")

	s.Secret("backend", map[string]string{"key": "value"})
	attributes := &storagev1.VolumeAttributesClass{
		ObjectMeta: metav1.ObjectMeta{Name: s.Name("gold")},
		DriverName: s.DriverName,
		Parameters: map[string]string{"iops": "9"},
	}
	s.Create(attributes)
	class := s.Class("c", secretIn(s.Namespace), harness.Param(wellknown.ClassParamPrefix+"team", "${namespace.labels['team']:-none}"))
	source := s.Claim("source", class, func(c *corev1.PersistentVolumeClaim) { c.Spec.VolumeAttributesClassName = &attributes.Name })
	s.WaitBound(source)
	clone := s.Claim("clone", class, harness.CloneOf(source))
	s.WaitBound(clone)
	s.Delete(source, clone)
	s.Lifecycle(class, node)
	r.expectCleanAndAllowed()

	r.WaitMetric("outrigger_journal_enabled", 1)
}

func TestTheAuditWorksWithTheChartsRulesAndEveryQueriedMetricExists(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapAll | testdriver.CapListSnapshots | testdriver.CapVolumeCondition})
	s.Driver.AddVolume(testdriver.Volume{})
	s.Driver.AddSnapshot(testdriver.Snapshot{})
	node := s.Node("n", "a")
	r := installAndRun(s, node, "auditor: {enabled: true, interval: 1s}")
	r.WaitMetric("outrigger_audit_findings", 2)
	s.Driver.Drop(s.Driver.Volumes()[0].ID)
	s.Lifecycle(s.Class("c"), node)
	r.expectCleanAndAllowed()
	for _, name := range render(t, monitoring).queriedMetrics(t) {
		if _, found := r.Metric(name); !found {
			t.Errorf("an alert or the dashboard reads %s, which the sidecar does not export", name)
		}
	}
}

func TestAParentChartRunsALifecycle(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapAll})
	node := s.Node("n", "a")
	install(s, exampleChart(t), `outrigger: {driver: {name: "{driver}"}}`)
	r := run(s, node)
	s.Lifecycle(s.Class("c"), node)
	r.expectCleanAndAllowed()
}

func TestEachRoleRunsAloneWithItsFewestRules(t *testing.T) {
	t.Run("provisioner", func(t *testing.T) {
		s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapAll})
		r := installAndRun(
			s,
			s.Node("n", "a"),
			`{replicas: 1, leaderElection: {enabled: false}, attacher: {enabled: false}, rbac: {secrets: {enabled: false}},
  provisioner: {topology: false, snapshots: false, volumeAttributesClasses: false, namespaceTokens: false}}`,
		)
		claim := s.Claim("data", s.Class("c"))
		s.WaitBound(claim)
		s.Delete(claim)
		r.expectCleanAndAllowed()
	})
	t.Run("attacher", func(t *testing.T) {
		s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapAll})
		node := s.Node("n", "a")
		r := installAndRun(s, node, "provisioner: {enabled: false}")
		pv := s.PV("static")
		attachment := s.Attachment(pv, node)
		s.WaitAttached(attachment)
		s.Delete(attachment, pv)
		s.WaitGone(attachment, pv)
		r.expectAllowed()
	})
}

func TestSecretsAreReadOnlyInTheNamedNamespaces(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapPublish})
	node := s.Node("n", "a")
	for _, namespace := range []string{s.ExtraNamespace("named"), s.ExtraNamespace("other")} {
		s.Create(
			&corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: "backend"}, StringData: map[string]string{"key": "value"}},
		)
	}
	r := installAndRun(s, node, `rbac: {secrets: {namespaces: ["{namespace}-named"]}}`)
	s.Lifecycle(s.Class("named", secretIn(s.Name("named"))), node)
	r.expectCleanAndAllowed()

	s.WaitEvent(s.Claim("refused", s.Class("other", secretIn(s.Name("other")))), wellknown.ReasonProvisioningFailed, "forbidden")
	if calls := s.Driver.Count(testdriver.Create); calls != 1 {
		t.Errorf("CreateVolume was called %d times, want only the first claim's", calls)
	}
}

func TestCapacityBelongsToTheWorkload(t *testing.T) {
	for _, mode := range []string{"Deployment", "DaemonSet"} {
		t.Run(mode, func(t *testing.T) {
			s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapTopology | testdriver.CapCapacity})
			node := s.Node("n", "a")
			class := s.Class("c", harness.LateBinding)
			r := installAndRun(s, node,
				fmt.Sprintf("{mode: %s, capacity: {enabled: true}, nodeSelector: {kubernetes.io/os: null, %s: a}}", mode, s.ZoneKey))
			s.Until("capacity to be published", func() bool {
				list, err := s.Client.StorageV1().CSIStorageCapacities(s.Namespace).List(s.Ctx, metav1.ListOptions{})
				s.Must(err)
				return slices.ContainsFunc(list.Items, func(c storagev1.CSIStorageCapacity) bool {
					return c.StorageClassName == class.Name && len(c.OwnerReferences) == 1 && c.OwnerReferences[0].Kind == mode
				})
			})
			claim := s.Claim("data", class, harness.OnNode(node))
			s.WaitBound(claim)
			s.Delete(claim)
			r.expectCleanAndAllowed()
		})
	}
}

func TestTheRecyclerRunsAloneInItsOwnNamespace(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{Capabilities: testdriver.CapPublish})
	wipe := s.ExtraNamespace("wipe")
	r := installAndRun(s, s.Node("n", "a"),
		`{provisioner: {enabled: false}, attacher: {enabled: false}, recycler: {enabled: true, namespace: "{namespace}-wipe"}}`)
	pv := s.PV("pool", func(pv *corev1.PersistentVolume) {
		pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRecycle
	})
	claim := s.Claim("data", nil, func(c *corev1.PersistentVolumeClaim) { c.Spec.VolumeName = pv.Name })
	s.WaitBound(claim)
	s.Delete(claim)

	var pods *corev1.PodList
	s.Until("a pod to wipe the volume", func() bool {
		var err error
		pods, err = s.Client.CoreV1().Pods(wipe).List(s.Ctx, metav1.ListOptions{})
		s.Must(err)
		return len(pods.Items) > 0
	})
	pod := &pods.Items[0]
	s.WaitBound(
		&corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: wipe, Name: pod.Spec.Volumes[0].PersistentVolumeClaim.ClaimName}},
	)
	s.UpdateStatus(pod, func() { pod.Status.Phase = corev1.PodSucceeded })
	s.WaitFor(pv, "to be Available", func() bool { return pv.Status.Phase == corev1.VolumeAvailable && pv.Spec.ClaimRef == nil })
	r.expectAllowed()
}

func TestThePodMeetsItsPodSecurityLevel(t *testing.T) {
	const unprivileged = `driver: {securityContext: {runAsUser: 65532, runAsNonRoot: true, allowPrivilegeEscalation: false,
  capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}}}`
	for _, tc := range []struct {
		level, values string
		admitted      bool
	}{{"baseline", "{}", true}, {"restricted", "{}", false}, {"restricted", unprivileged, true}} {
		t.Run(fmt.Sprint(tc.level, " ", tc.admitted), func(t *testing.T) {
			s := cluster.Scenario(t, harness.Setup{})
			namespace := &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{
				Name: s.Name(tc.level), Labels: map[string]string{"pod-security.kubernetes.io/enforce": tc.level},
			}}
			s.Create(namespace)
			s.WaitExists(&corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Namespace: namespace.Name, Name: "default"}})
			spec := one[appsv1.Deployment](t, render(t, tc.values), "Deployment").Spec.Template.Spec
			spec.ServiceAccountName = "default"
			err := s.TryCreate(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Namespace: namespace.Name, Name: "p"}, Spec: spec})
			if tc.admitted != (err == nil) || err != nil && !strings.Contains(err.Error(), "violates PodSecurity") {
				t.Errorf("creating the pod gave %v", err)
			}
		})
	}
}

func TestTheAPIServerAcceptsTheExamplesInTheDocs(t *testing.T) {
	s := cluster.Scenario(t, harness.Setup{})
	s.InstallSnapshotCRDs()
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(readFile(t, "docs/install.md"), -1)
	if len(examples) == 0 {
		t.Fatal("found no example")
	}
	for _, example := range examples {
		// The namespaces that an example names do not exist here.
		values := regexp.MustCompile(`storage-(credentials|recycler)`).ReplaceAllString(example[1], "default")
		manifest, err := helm(t, []string{values}, "template", "docs", chartDir, "--namespace", s.Namespace)
		s.Must(err)
		create := s.Command("kubectl", "create", "--dry-run=server", "--validate=strict", "--filename=-")
		create.Stdin = strings.NewReader(string(manifest))
		s.Output(create)
	}
}
