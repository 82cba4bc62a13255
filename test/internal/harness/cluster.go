package harness

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"
	"k8s.io/client-go/util/cert"
	"k8s.io/client-go/util/keyutil"

	"github.com/csi-outrigger/outrigger/test/internal/proxy"
	"github.com/csi-outrigger/outrigger/test/internal/tools"
)

// Options describe a control plane. The zero value suits most tests.
type Options struct {
	// Workloads also runs the controllers of Deployments, StatefulSets and DaemonSets.
	Workloads bool
	// Audit logs the requests of service accounts outside kube-system to Cluster.AuditLog.
	Audit bool
	// BinderSync is how often the PV binder looks at every claim again. The default is 1 s.
	BinderSync time.Duration
	// NoCollectors leaves out the namespace controller and the garbage collector, which watches everything.
	NoCollectors bool
	// NoControllers leaves kube-controller-manager to a later [Cluster.StartControllers].
	NoControllers bool
	// PeerSnapshots has upstream's snapshot-controller from PEER_BIN serve snapshots and groups.
	PeerSnapshots bool
	// Relayed are the resources that reach etcd through a relay, for [Scenario.StallEtcdWatch].
	// Each is a group and a resource, such as "/persistentvolumes" or "storage.k8s.io/volumeattachments".
	Relayed []string
	// APIServerArgs, ControllerManagerArgs and SnapshotControllerArgs come last on the command lines.
	APIServerArgs, ControllerManagerArgs, SnapshotControllerArgs []string
}

// Cluster is a running control plane.
type Cluster struct {
	// Dir holds its state and logs, and is removed by Stop.
	Dir string
	// Kubeconfig, Config, Client and Dynamic are an administrator's, with no rate limit.
	Kubeconfig string
	Config     *rest.Config
	Client     kubernetes.Interface
	Dynamic    dynamic.Interface
	// AuditLog is the audit log's path, under Options.Audit.
	AuditLog string

	etcd         string                      // its address
	relays       map[string]*proxy.EtcdRelay // by resource, without its group
	removeDir    func()
	scenarios    atomic.Int64
	builds       sync.Map
	snapshotCRDs sync.Once
	options      Options

	mu        sync.Mutex
	processes []*Process
}

const auditPolicy = `{"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [
  {"level": "None", "userGroups": ["system:serviceaccounts:kube-system"]},
  {"level": "Metadata", "userGroups": ["system:serviceaccounts"]},
  {"level": "None"}]}`

// Start runs a control plane until Stop, or until this process dies.
func Start(ctx context.Context, o Options) (*Cluster, error) {
	dir, removeDir, err := tempDir()
	if err != nil {
		return nil, fmt.Errorf("create the control plane's directory: %w", err)
	}
	c := &Cluster{Dir: dir, removeDir: removeDir, options: o}
	if err := c.start(ctx, o); err != nil {
		c.Stop()
		return nil, fmt.Errorf("start the control plane: %w", err)
	}
	return c, nil
}

// Stop ends the control plane and removes its files.
func (c *Cluster) Stop() {
	for _, p := range slices.Backward(c.running()) {
		p.Kill()
	}
	for _, relay := range c.relays {
		relay.Close()
	}
	c.removeDir()
}

// Daemon runs one more program of the control plane, such as kube-scheduler, until Stop.
func (c *Cluster) Daemon(ctx context.Context, name string, args ...string) (*Process, error) {
	path, err := findProgram(ctx, name)
	if err != nil {
		return nil, err
	}
	cmd := exec.Command(path, args...)
	// The control plane takes most of a test's CPU, and memory is cheaper.
	cmd.Env = append(os.Environ(), "GOGC=300")
	p, err := StartProcess(cmd, c.path(filepath.Base(name)+".log"))
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.processes = append(c.processes, p)
	return p, nil
}

func (c *Cluster) running() []*Process {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.Clone(c.processes)
}

func (c *Cluster) path(name string) string { return filepath.Join(c.Dir, name) }

func (c *Cluster) start(ctx context.Context, o Options) error {
	etcd, err1 := FreeAddress()
	peer, err2 := FreeAddress()
	api, err3 := FreeAddress()
	if err := errors.Join(err1, err2, err3); err != nil {
		return err
	}
	c.etcd = etcd
	etcdArgs := []string{
		"--data-dir=" + c.path("etcd"), "--unsafe-no-fsync", "--logger=zap", "--log-level=warn",
		"--listen-client-urls=http://" + etcd, "--advertise-client-urls=http://" + etcd, "--listen-peer-urls=http://" + peer,
		"--initial-advertise-peer-urls=http://" + peer, "--initial-cluster=default=http://" + peer, "--quota-backend-bytes=8000000000",
	}
	if _, err := c.Daemon(ctx, "etcd", etcdArgs...); err != nil {
		return err
	}
	if err := c.writeCredentials("https://" + api); err != nil {
		return err
	}
	if err := c.startAPIServer(ctx, o, etcd, api); err != nil {
		return err
	}
	if err := c.checkRelease(); err != nil || o.NoControllers {
		return err
	}
	return c.startControllerManager(ctx, o)
}

func (c *Cluster) writeCredentials(host string) error {
	servingCert, servingKey, err := cert.GenerateSelfSignedCertKey("localhost", []net.IP{net.IPv4(127, 0, 0, 1)}, nil)
	if err != nil {
		return fmt.Errorf("generate a certificate: %w", err)
	}
	signingKey, err := keyutil.MakeEllipticPrivateKeyPEM()
	if err != nil {
		return fmt.Errorf("generate a key: %w", err)
	}
	token := rand.Text()
	for name, content := range map[string][]byte{
		"serving.crt": servingCert, "serving.key": servingKey, "signing.key": signingKey,
		"tokens.csv": []byte(token + ",admin,admin,system:masters\n"), "audit-policy.json": []byte(auditPolicy),
	} {
		if err := os.WriteFile(c.path(name), content, 0o600); err != nil {
			return err
		}
	}

	c.Config = &rest.Config{
		Host: host, BearerToken: token, TLSClientConfig: rest.TLSClientConfig{CAData: servingCert},
		QPS: -1, WarningHandler: rest.NoWarnings{},
	}
	if c.Dynamic, err = dynamic.NewForConfig(c.Config); err != nil {
		return err
	}
	protobuf := rest.CopyConfig(c.Config)
	protobuf.ContentType = runtime.ContentTypeProtobuf
	if c.Client, err = kubernetes.NewForConfig(protobuf); err != nil {
		return err
	}
	c.Kubeconfig = c.path("kubeconfig")
	return WriteKubeconfig(c.Kubeconfig, c.Config, metav1.NamespaceDefault)
}

// WriteKubeconfig saves a config's host, CA and token.
func WriteKubeconfig(path string, config *rest.Config, namespace string) error {
	const name = "outrigger-test"
	return clientcmd.WriteToFile(clientcmdapi.Config{
		Clusters:       map[string]*clientcmdapi.Cluster{name: {Server: config.Host, CertificateAuthorityData: config.CAData}},
		AuthInfos:      map[string]*clientcmdapi.AuthInfo{name: {Token: config.BearerToken}},
		Contexts:       map[string]*clientcmdapi.Context{name: {Cluster: name, AuthInfo: name, Namespace: namespace}},
		CurrentContext: name,
	}, path)
}

func (c *Cluster) startAPIServer(ctx context.Context, o Options, etcd, address string) error {
	host, port, _ := strings.Cut(address, ":")
	args := []string{
		"--etcd-servers=http://" + etcd, "--bind-address=" + host, "--secure-port=" + port,
		"--advertise-address=" + host, "--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24",
		"--tls-cert-file=" + c.path("serving.crt"), "--tls-private-key-file=" + c.path("serving.key"),
		"--token-auth-file=" + c.path("tokens.csv"), "--authorization-mode=RBAC", "--allow-privileged",
		"--service-account-issuer=https://kubernetes.default.svc", "--service-account-key-file=" + c.path("signing.key"),
		"--service-account-signing-key-file=" + c.path("signing.key"),
		// No node lifecycle controller would take the not-ready taint off again.
		"--disable-admission-plugins=TaintNodesByCondition",
	}
	if o.Audit {
		c.AuditLog = c.path("audit.log")
		args = append(args, "--audit-policy-file="+c.path("audit-policy.json"), "--audit-log-path="+c.AuditLog, "--audit-log-maxsize=100000")
	}
	args = append(args, c.startRelays(o.Relayed)...)
	if _, err := c.Daemon(ctx, "kube-apiserver", append(args, o.APIServerArgs...)...); err != nil {
		return err
	}
	return c.await(ctx, "kube-apiserver", func(ctx context.Context) error {
		return c.Client.Discovery().RESTClient().Get().AbsPath("/readyz").MaxRetries(0).Do(ctx).Error()
	})
}

// StartControllers runs kube-controller-manager with those controllers, and does not wait for it.
func (c *Cluster) StartControllers(ctx context.Context, o Options, controllers string) (*Process, error) {
	return c.Daemon(ctx, "kube-controller-manager", append([]string{
		"--kubeconfig=" + c.Kubeconfig, "--controllers=" + controllers, "--leader-elect=false", "--secure-port=0",
		"--kube-api-qps=5000", "--kube-api-burst=10000", "--root-ca-file=" + c.path("serving.crt"),
		"--pvclaimbinder-sync-period=" + cmp.Or(o.BinderSync, time.Second).String(),
		"--flex-volume-plugin-dir=" + c.path("flex"),
	}, o.ControllerManagerArgs...)...)
}

// VolumeControllers are the controllers that bind and protect claims and PVs.
const VolumeControllers = "persistentvolume-binder,pv-protection,pvc-protection"

func (c *Cluster) startControllerManager(ctx context.Context, o Options) error {
	controllers := VolumeControllers + ",attachdetach,serviceaccount"
	if !o.NoCollectors {
		controllers += ",namespace,garbagecollector"
	}
	if o.Workloads {
		controllers += ",deployment,replicaset,statefulset,daemonset,root-ca-cert-publisher"
	}
	// The attach-detach controller deletes the attachments without a pod that it finds when it starts, and never
	// later: so no test may make one before. It tells that it has looked by complaining of one whose PV is missing.
	const name = "start-marker"
	attachments := c.Client.StorageV1().VolumeAttachments()
	marker := &storagev1.VolumeAttachment{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: storagev1.VolumeAttachmentSpec{
		Attacher: name, NodeName: name, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: new(name)},
	}}
	if _, err := attachments.Create(ctx, marker, metav1.CreateOptions{}); err != nil {
		return err
	}
	manager, err := c.StartControllers(ctx, o, controllers)
	if err != nil {
		return err
	}
	return c.await(ctx, "kube-controller-manager", func(ctx context.Context) error {
		if !strings.Contains(manager.Log(), name) {
			return errors.New("the attach-detach controller has not started")
		}
		if _, err := c.Client.CoreV1().ServiceAccounts(metav1.NamespaceDefault).Get(ctx, "default", metav1.GetOptions{}); err != nil {
			return err
		}
		return attachments.Delete(ctx, name, metav1.DeleteOptions{})
	})
}

// await polls until a part is ready, and gives up at once if any process ends.
func (c *Cluster) await(ctx context.Context, name string, ready func(context.Context) error) error {
	var last error
	err := wait.PollUntilContextTimeout(ctx, 100*time.Millisecond, 3*time.Minute, true, func(ctx context.Context) (bool, error) {
		last = ready(ctx)
		return last == nil, c.Err()
	})
	if err != nil {
		return fmt.Errorf("wait for %s: %w", name, errors.Join(last, err))
	}
	return nil
}

// Err reports a process of the control plane that has ended, with the end of its log.
func (c *Cluster) Err() error {
	for _, p := range c.running() {
		if !p.Running() {
			return fmt.Errorf("%s ended (%s):\n%s", p.cmd.Path, p.cmd.ProcessState, tail(p.Log(), 20))
		}
	}
	return nil
}

// findProgram takes a tool's name, or a path.
func findProgram(ctx context.Context, name string) (string, error) {
	if filepath.IsAbs(name) {
		return name, nil
	}
	return tools.Find(ctx, name)
}
