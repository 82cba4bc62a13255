//go:build node

package node

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/snapshotcontroller"
	"github.com/csi-outrigger/outrigger/test/internal/testdriver"
)

// contender is a driver with its controller sidecars.
type contender struct {
	*harness.Scenario
	topologyKey string
	// hasInlineVolumes and hasGroups turn on more of the suite.
	hasInlineVolumes, hasGroups bool
}

// The suite is the external storage suite of Kubernetes' unmodified e2e.test. This run needs nothing of upstream's sidecars.
func TestStorageSuiteWithTestDriver(t *testing.T) {
	suite := newSuite(t, harness.Options{})
	suite.Must(snapshotcontroller.Start(suite.Ctx, suite.Cluster.Config, metav1.NamespaceAll))
	ours := withTestDriver(t, suite.Cluster)
	ours.startOutrigger(ours.Socket)

	results := suite.run(ours)[ours.DriverName]
	for _, name := range results.named(failed) {
		t.Errorf("%s\n%s", name, results[name].why)
	}
	results.expectEachFeature(t)
	ours.WaitVolumes(0)
	ours.Until("the backend to have no snapshot", func() bool { return len(ours.Driver.Snapshots()) == 0 })
	if violations := ours.Driver.Violations(); len(violations) > 0 {
		t.Errorf("the driver was asked to do what CSI forbids: %q", violations)
	}
}

// This run needs hostpathplugin and upstream's sidecars in PEER_BIN. A spec that fails with upstream too does not count.
func TestStorageSuiteWithHostPath(t *testing.T) {
	plugin, err := harness.Peer("hostpathplugin")
	if err != nil {
		t.Fatalf("%v. Build it from kubernetes-csi/csi-driver-host-path with its Makefile, or leave it out with DRIVERS=TestDriver", err)
	}
	suite := newSuite(t, harness.Options{PeerSnapshots: true})
	ours, ourSocket := withHostPath(t, suite.Cluster, plugin, "outrigger")
	ours.startOutrigger(ourSocket)
	theirs, theirSocket := withHostPath(t, suite.Cluster, plugin, "upstream")
	theirs.startUpstream(theirSocket)

	results := suite.run(ours, theirs)
	outrigger, upstream := results[ours.DriverName], results[theirs.DriverName]
	for _, name := range upstream.named(passed) {
		if result := outrigger[name]; result.state != passed {
			t.Errorf("passed only with upstream: %s\n%s", name, result.why)
		}
	}
	upstream.expectEachFeature(t)
}

func withTestDriver(t *testing.T, cluster *harness.Cluster) contender {
	const capabilities = testdriver.CapAll | testdriver.CapExpand | testdriver.CapNodeExpand | testdriver.CapListSnapshots
	s := cluster.Scenario(t, harness.Setup{ID: "testdriver", Capabilities: capabilities})
	s.Create(&storagev1.CSIDriver{
		ObjectMeta: metav1.ObjectMeta{Name: s.DriverName},
		Spec:       storagev1.CSIDriverSpec{FSGroupPolicy: new(storagev1.FileFSGroupPolicy)},
	})
	register(s, s.NewSocket(testdriver.Endpoint{NodeID: nodeName, Topology: map[string]string{s.ZoneKey: "a"}}).Path)
	return contender{Scenario: s, topologyKey: s.ZoneKey}
}

// withHostPath starts the unmodified host-path driver, with the services that it leaves off by default.
func withHostPath(t *testing.T, cluster *harness.Cluster, plugin, id string) (contender, *testdriver.Socket) {
	s := cluster.Scenario(t, harness.Setup{ID: id})
	socket := &testdriver.Socket{Endpoint: testdriver.Endpoint{Path: filepath.Join(s.Dir, "hostpath.sock")}}
	driver, err := harness.StartProcess(exec.Command(plugin, "--drivername="+s.DriverName, "--endpoint=unix://"+socket.Path,
		"--nodeid="+nodeName, "--statedir="+s.Dir+"/backend", "--enable-attach",
		"--enable-controller-modify-volume", "--accepted-mutable-parameter-names=tier",
	), s.Dir+"/hostpath.log")
	s.Must(err)
	t.Cleanup(driver.Kill)
	s.Until("the driver to listen", func() bool { return exists(socket.Path) })

	s.Create(&storagev1.CSIDriver{ObjectMeta: metav1.ObjectMeta{Name: s.DriverName}, Spec: storagev1.CSIDriverSpec{
		VolumeLifecycleModes: []storagev1.VolumeLifecycleMode{storagev1.VolumeLifecyclePersistent, storagev1.VolumeLifecycleEphemeral},
		PodInfoOnMount:       new(true), FSGroupPolicy: new(storagev1.FileFSGroupPolicy),
	}})
	register(s, socket.Path)
	return contender{Scenario: s, topologyKey: "topology.hostpath.csi/node", hasInlineVolumes: true, hasGroups: true}, socket
}

// startOutrigger runs the sidecar as a process, with the chart's arguments and permissions.
func (c contender) startOutrigger(socket *testdriver.Socket) {
	render := func(template string) string {
		return c.Helm("template", "x", "charts/outrigger", "--show-only=templates/"+template,
			"--set=driver.name="+c.DriverName, "--set=driver.image=unused", "--set=http.enabled=false")
	}
	c.Kubectl("create", "--filename="+write(c.Scenario, "rbac.yaml", render("serviceaccount.yaml")+render("rbac.yaml")))
	var workload appsv1.Deployment
	c.Must(yaml.Unmarshal([]byte(render("workload.yaml")), &workload))
	pod := workload.Spec.Template.Spec
	sidecar := pod.Containers[slices.IndexFunc(pod.Containers, func(c corev1.Container) bool { return c.Name == "outrigger" })]
	args := append(sidecar.Args, "--csi-address="+socket.Path)

	// The harness would build into the checkout, which is read-only here.
	binary := filepath.Join(c.Dir, "outrigger")
	c.Output(exec.CommandContext(c.Ctx, "go", "build", "-buildvcs=false", "-tags=grpcnotrace", "-o", binary, repository+"/cmd/outrigger"))
	c.NewSidecar(harness.SidecarOptions{Binary: binary, Socket: socket, Account: pod.ServiceAccountName, Args: args}).Start()
}

func (c contender) startUpstream(socket *testdriver.Socket) {
	for peer, args := range map[string][]string{
		"csi-provisioner": nil,
		"csi-attacher":    nil,
		"csi-resizer":     nil,
		"csi-snapshotter": {"--feature-gates=CSIVolumeGroupSnapshot=true"},
	} {
		c.NewSidecar(harness.SidecarOptions{Socket: socket, Peer: peer, Args: args}).Start()
	}
}

const definition = `
StorageClass: {FromExistingClassName: %[1]s}
SnapshotClass: {FromName: true}
VolumeAttributesClass: {FromExistingClassName: %[1]s}
Timeouts: {ClaimProvision: %[5]s, PodStart: %[5]s, PodStartSlow: %[5]s}
DriverInfo:
  Name: %[2]s
  TopologyKeys: [%[3]s]
  SupportedSizeRange: {Min: 1Mi}
  StressTestOptions: {NumPods: 5, NumRestarts: 2}
  VolumeSnapshotStressTestOptions: {NumPods: 3, NumSnapshots: 3}
  VolumeModifyStressTestOptions: {NumPods: 5}
  Capabilities:
    persistence: true
    exec: true
    fsGroup: true
    multipods: true
    singleNodeVolume: true
    readWriteOncePod: true
    capReadOnlyMany: true
    multiplePVsSameID: true
    topology: true
    pvcDataSource: true
    snapshotDataSource: true
    groupSnapshot: %[4]t
    controllerExpansion: true
    nodeExpansion: true
    FSResizeFromSourceNotSupported: true
`

// define creates the classes that the suite copies, and returns the file that describes the driver to it.
func (c contender) define() string {
	class := metav1.ObjectMeta{Name: c.Namespace}
	c.Create(&storagev1.StorageClass{ObjectMeta: class, Provisioner: c.DriverName, AllowVolumeExpansion: new(true)})
	c.Create(&storagev1.VolumeAttributesClass{ObjectMeta: class, DriverName: c.DriverName, Parameters: map[string]string{"tier": "fast"}})
	text := fmt.Sprintf(definition, class.Name, c.DriverName, c.topologyKey, c.hasGroups, 3*time.Minute)
	if c.hasInlineVolumes {
		text += "InlineVolumes: [{Shared: true}]\n"
	}
	if c.hasGroups {
		text += "GroupSnapshotClass: {FromName: true}\n"
	}
	return write(c.Scenario, "driver.yaml", text)
}
