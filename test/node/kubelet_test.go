//go:build node

package node

import (
	"context"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/types/known/emptypb"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
)

// These default paths are in folders that the confinement covers.
const (
	kubeletDir       = "/var/lib/kubelet"
	containerdSocket = "/run/containerd/containerd.sock"
)

const containerdConfig = `version = 2
[plugins."io.containerd.internal.v1.opt"]
  path = "/var/lib/containerd-opt"
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = %q
  restrict_oom_score_adj = true
  disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
  conf_dir = %q
  bin_dir = %q
`

// podNetwork is a bridge that leads nowhere: it has no address, so a pod reaches only other pods.
const podNetwork = `{"cniVersion": "0.3.1", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "pods", "ipam": {"type": "host-local", "subnet": "198.51.100.0/24"}}]}`

// kubeletConfig has a server without authentication, for exec and logs. Only the confined network reaches it.
const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://` + containerdSocket + `
address: ` + nodeIP + `
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
maxPods: 250
healthzPort: 0
cgroupsPerQOS: false
enforceNodeAllocatable: []
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
resolvConf: ""
volumePluginDir: /var/lib/flex
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
nodeStatusUpdateFrequency: 1s
`

// startNode runs containerd with the image archives, a kubelet and the scheduler, and waits until the node is Ready.
func startNode(s *harness.Scenario, archives ...string) {
	var daemons []*harness.Process
	start := func(name string, args ...string) {
		p, err := s.Cluster.Daemon(s.Ctx, name, args...)
		s.Must(err)
		daemons = append(daemons, p)
	}
	s.T.Cleanup(func() {
		for _, p := range daemons {
			if log := p.Log(); s.T.Failed() {
				s.T.Logf("the end of a daemon's log:\n%s", log[max(0, len(log)-6000):])
			}
		}
	})

	network := write(s, "cni/pods.conflist", podNetwork)
	plugins, err := cniPlugins()
	s.Must(err)
	containerd, err := exec.LookPath("containerd")
	s.Must(err)
	start(containerd, "--config="+write(s, "containerd.toml", fmt.Sprintf(containerdConfig, pauseImage, filepath.Dir(network), plugins)))
	s.Eventually("containerd to answer", func() error { return ctr(s, "version").Run() })
	for _, archive := range archives {
		s.Output(ctr(s, "images", "import", archive))
	}

	kubeconfig := "--kubeconfig=" + s.Cluster.Kubeconfig
	start("kube-scheduler", kubeconfig, "--leader-elect=false", "--secure-port=0")
	address, err := harness.FreeAddress()
	s.Must(err)
	_, port, _ := strings.Cut(address, ":")
	start("kubelet", kubeconfig, "--config="+write(s, "kubelet.yaml", kubeletConfig+"port: "+port), "--node-ip="+nodeIP)
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: nodeName}}
	s.WaitFor(node, "to be Ready", func() bool {
		s.Must(s.Cluster.Err())
		return slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		})
	})
}

func ctr(s *harness.Scenario, args ...string) *exec.Cmd {
	return exec.CommandContext(s.Ctx, "ctr", append([]string{"--address=" + containerdSocket, "--namespace=k8s.io"}, args...)...)
}

// register tells the kubelet of a node plugin, as node-driver-registrar does. The
// two messages are encoded by hand, to spare the module a dependency on the kubelet's.
func register(s *harness.Scenario, socket string) {
	var fields []byte
	for i, value := range []string{"CSIPlugin", s.DriverName, socket, "1.0.0"} { // type, name, endpoint, supported_versions
		fields = protowire.AppendString(protowire.AppendTag(fields, protowire.Number(i+1), protowire.BytesType), value)
	}
	info := &emptypb.Empty{}
	info.ProtoReflect().SetUnknown(fields)
	answer := func(reply *emptypb.Empty) grpc.MethodHandler {
		return func(any, context.Context, func(any) error, grpc.UnaryServerInterceptor) (any, error) {
			return reply, nil
		}
	}
	server := grpc.NewServer()
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "pluginregistration.Registration", Methods: []grpc.MethodDesc{
		{MethodName: "GetInfo", Handler: answer(info)},
		{MethodName: "NotifyRegistrationStatus", Handler: answer(&emptypb.Empty{})},
	}}, nil)
	listener, err := net.Listen("unix", filepath.Join(kubeletDir, "plugins_registry", s.DriverName+".sock"))
	s.Must(err)
	go func() { _ = server.Serve(listener) }()
	s.T.Cleanup(server.Stop)

	node := &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: nodeName}}
	s.WaitFor(node, "to list the driver", func() bool {
		return slices.ContainsFunc(node.Spec.Drivers, func(d storagev1.CSINodeDriver) bool { return d.Name == s.DriverName })
	})
}

// containerLog reads a container's output from the node's disk, without the runtime's prefix on each line.
func containerLog(s *harness.Scenario, pod *corev1.Pod, container string) string {
	files, err := filepath.Glob(fmt.Sprintf("/var/log/pods/*_%s/%s/*.log", pod.UID, container))
	s.Must(err)
	var log strings.Builder
	for _, file := range files {
		// The kubelet may remove a file at any time.
		content, _ := os.ReadFile(file)
		for line := range strings.Lines(string(content)) {
			if fields := strings.SplitN(line, " ", 4); len(fields) == 4 {
				log.WriteString(fields[3])
			}
		}
	}
	return log.String()
}
