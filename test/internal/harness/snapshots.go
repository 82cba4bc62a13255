package harness

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	snapshotclient "github.com/kubernetes-csi/external-snapshotter/client/v8/clientset/versioned/typed/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"

	"github.com/csi-outrigger/outrigger/test/internal/snapshotcontroller"
)

// SnapshotClass is short for its long name.
type SnapshotClass = snapshotv1.VolumeSnapshotClass

func init() {
	utilruntime.Must(snapshotv1.AddToScheme(scheme.Scheme))
	utilruntime.Must(groupv1.AddToScheme(scheme.Scheme))
}

// SnapshotCRDs returns upstream's definitions, from the Go module that has the types.
func (s *Scenario) SnapshotCRDs() (crds []*unstructured.Unstructured) {
	s.T.Helper()
	dir := s.Output(exec.Command("go", "list", "-m", "-f", "{{.Dir}}", "github.com/kubernetes-csi/external-snapshotter/client/v8"))
	paths, err := filepath.Glob(filepath.Join(strings.TrimSpace(dir), "config/crd/*snapshot*.yaml"))
	s.Must(err)
	for _, path := range paths {
		text, err := os.ReadFile(path)
		s.Must(err)
		crd := &unstructured.Unstructured{}
		s.Must(yaml.Unmarshal(text, crd))
		crds = append(crds, crd)
	}
	return crds
}

// InstallSnapshotCRDs may be called by any number of scenarios. Under Options.PeerSnapshots or
// OUTRIGGER_SNAPSHOT_CONTROLLER=peer, it also starts upstream's snapshot-controller.
func (s *Scenario) InstallSnapshotCRDs() {
	s.T.Helper()
	s.Cluster.snapshotCRDs.Do(func() {
		crds := s.SnapshotCRDs()
		for _, crd := range crds {
			if err := s.TryCreate(crd); !apierrors.IsAlreadyExists(err) {
				s.Must(err)
			}
		}
		for _, crd := range crds {
			resource, group, _ := strings.Cut(crd.GetName(), ".")
			served := s.Cluster.Dynamic.Resource(schema.GroupVersionResource{Group: group, Version: "v1", Resource: resource})
			s.Eventually(resource+" to be served", func() error {
				_, err := served.List(s.Ctx, metav1.ListOptions{})
				return err
			})
		}
		if s.usesPeerController() {
			path, err := Peer("snapshot-controller")
			s.Must(err)
			// Other scenarios play the controller's part for groups themselves.
			groups := fmt.Sprint("--feature-gates=CSIVolumeGroupSnapshot=", s.Cluster.options.PeerSnapshots)
			args := FastRetry("--kubeconfig="+s.Cluster.Kubeconfig, "--kube-api-qps=1000", "--kube-api-burst=2000", groups)
			_, err = s.Cluster.Daemon(s.Ctx, path, append(args, s.Cluster.options.SnapshotControllerArgs...)...)
			s.Must(err)
		}
	})
}

func (s *Scenario) usesPeerController() bool {
	return s.Cluster.options.PeerSnapshots || os.Getenv("OUTRIGGER_SNAPSHOT_CONTROLLER") == "peer"
}

// RunSnapshotController installs the CRDs, and serves the VolumeSnapshots in the scenario's namespace.
func (s *Scenario) RunSnapshotController() {
	s.T.Helper()
	s.InstallSnapshotCRDs()
	if !s.usesPeerController() {
		s.Must(snapshotcontroller.Start(s.Ctx, s.Cluster.Config, s.Namespace))
	}
}

// SnapshotClass creates a VolumeSnapshotClass of the driver, named s.Name(name), with policy Delete.
func (s *Scenario) SnapshotClass(name string, edits ...func(*snapshotv1.VolumeSnapshotClass)) *snapshotv1.VolumeSnapshotClass {
	s.T.Helper()
	return created(s, edited(&snapshotv1.VolumeSnapshotClass{
		ObjectMeta: s.clusterMeta(s.Name(name)), Driver: s.DriverName, DeletionPolicy: snapshotv1.VolumeSnapshotContentDelete,
		Parameters: map[string]string{},
	}, edits))
}

// Snapshot creates a VolumeSnapshot of a claim.
func (s *Scenario) Snapshot(name string, of *corev1.PersistentVolumeClaim, class *SnapshotClass) *snapshotv1.VolumeSnapshot {
	s.T.Helper()
	return created(s, s.NewSnapshot(name, of, class))
}

// NewSnapshot builds one and does not create it.
func (s *Scenario) NewSnapshot(name string, of *corev1.PersistentVolumeClaim, in *SnapshotClass) *snapshotv1.VolumeSnapshot {
	return &snapshotv1.VolumeSnapshot{ObjectMeta: s.Meta(name), Spec: snapshotv1.VolumeSnapshotSpec{
		Source: snapshotv1.VolumeSnapshotSource{PersistentVolumeClaimName: new(of.Name)}, VolumeSnapshotClassName: new(in.Name),
	}}
}

// SnapshotClient is an administrator's.
func (s *Scenario) SnapshotClient() *snapshotclient.SnapshotV1Client {
	return snapshotclient.NewForConfigOrDie(s.Cluster.Config)
}

// WatchSnapshots follows the VolumeSnapshots in the scenario's namespace.
func (s *Scenario) WatchSnapshots() *Watched[*snapshotv1.VolumeSnapshot] {
	return watch(s, s.SnapshotClient().RESTClient(), "volumesnapshots", s.Namespace, &snapshotv1.VolumeSnapshot{})
}

// WatchContents follows all VolumeSnapshotContents.
func (s *Scenario) WatchContents() *Watched[*snapshotv1.VolumeSnapshotContent] {
	return watch(s, s.SnapshotClient().RESTClient(), "volumesnapshotcontents", "", &snapshotv1.VolumeSnapshotContent{})
}

// IsReady is a condition for Await.
func IsReady(snapshot *snapshotv1.VolumeSnapshot) bool {
	return snapshot.Status != nil && ptr.Deref(snapshot.Status.ReadyToUse, false)
}

// ContentOf names the content that a VolumeSnapshot of a claim gets.
func ContentOf(snapshot *snapshotv1.VolumeSnapshot) *snapshotv1.VolumeSnapshotContent {
	return &snapshotv1.VolumeSnapshotContent{ObjectMeta: metav1.ObjectMeta{Name: "snapcontent-" + string(snapshot.UID)}}
}

// WaitReady waits for a VolumeSnapshot to be ready.
func (s *Scenario) WaitReady(snapshot *snapshotv1.VolumeSnapshot) {
	s.T.Helper()
	s.WaitFor(snapshot, "to be ready", func() bool { return IsReady(snapshot) })
}

// RestoreOf fills a claim from a VolumeSnapshot.
func RestoreOf(snapshot *snapshotv1.VolumeSnapshot) func(*corev1.PersistentVolumeClaim) {
	return func(c *corev1.PersistentVolumeClaim) {
		c.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: new(snapshotv1.GroupName), Kind: "VolumeSnapshot", Name: snapshot.Name}
	}
}
