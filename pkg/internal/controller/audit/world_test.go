package audit

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster/clustertest"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/findings"
	"github.com/csi-outrigger/outrigger/pkg/internal/journal"
	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/fakeapi"
)

var listsNodes = driver.Capabilities{List: true, Publish: true, ListPublished: true}

// backend is a driver that only lists.
type backend struct {
	csi.UnimplementedIdentityServer
	csi.UnimplementedControllerServer
	name string

	mu sync.Mutex
	// entries are each a handle, or "handle@node".
	entries []string
	// refusesItsToken ends each list with a token that gets Aborted.
	refusesItsToken bool
	// byID is what a list for one snapshot has.
	byID []string
}

func (b *backend) change(change func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	change()
}

func (b *backend) lists(entries ...string) { b.change(func() { b.entries = entries }) }

func (b *backend) GetPluginInfo(context.Context, *csi.GetPluginInfoRequest) (*csi.GetPluginInfoResponse, error) {
	return &csi.GetPluginInfoResponse{Name: b.name}, nil
}

func (*backend) GetPluginCapabilities(context.Context, *csi.GetPluginCapabilitiesRequest) (*csi.GetPluginCapabilitiesResponse, error) {
	return &csi.GetPluginCapabilitiesResponse{}, nil
}

func (b *backend) ListVolumes(_ context.Context, request *csi.ListVolumesRequest) (*csi.ListVolumesResponse, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if request.GetStartingToken() != "" {
		return nil, status.Error(codes.Aborted, "no such token")
	}
	reply := &csi.ListVolumesResponse{}
	for _, entry := range b.entries {
		handle, node, _ := strings.Cut(entry, "@")
		reply.Entries = append(reply.Entries, &csi.ListVolumesResponse_Entry{
			Volume: &csi.Volume{VolumeId: handle}, Status: &csi.ListVolumesResponse_VolumeStatus{PublishedNodeIds: []string{node}},
		})
	}
	if b.refusesItsToken {
		reply.NextToken = "next"
	}
	return reply, nil
}

func (b *backend) ListSnapshots(_ context.Context, request *csi.ListSnapshotsRequest) (*csi.ListSnapshotsResponse, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	reply := &csi.ListSnapshotsResponse{}
	if request.GetSnapshotId() == "" {
		return reply, nil
	}
	for _, id := range b.byID {
		reply.Entries = append(reply.Entries, &csi.ListSnapshotsResponse_Entry{Snapshot: &csi.Snapshot{SnapshotId: id}})
	}
	return reply, nil
}

// ControllerListVolumeHealth has no unhealthy volume on its first page.
func (b *backend) ControllerListVolumeHealth(
	_ context.Context, request *csi.ControllerListVolumeHealthRequest,
) (*csi.ControllerListVolumeHealthResponse, error) {
	if request.GetStartingToken() != "" {
		return nil, status.Error(codes.Aborted, "no such token")
	}
	return &csi.ControllerListVolumeHealthResponse{NextToken: "next"}, nil
}

// world is a backend, an API server and an auditor whose passes the test makes.
type world struct {
	*backend
	t       *testing.T
	api     *fakeapi.Server
	auditor *auditor
}

func newWorld(t *testing.T, name string, able driver.Capabilities) *world {
	t.Parallel()
	w := &world{backend: &backend{name: name}, t: t, api: fakeapi.New(t)}
	c := clustertest.New(t, w.api, name, "persistentvolumes", "volumeattachments")
	noJournal := journal.NewReader(journal.Config{}, time.Hour)
	w.auditor = &auditor{
		options: options{interval: time.Millisecond}, cluster: c, driver: w.connect(able), keys: newKeys(name), lists: place.ListsOf(name),
		events: report.NewEvents(c.Client.CoreV1(), "test", "test"), metrics: newMetrics(prometheus.NewRegistry()),
		store: store{c.Client.CoreV1().ConfigMaps("storage"), "audit"}, creating: noJournal, publishing: noJournal,
	}
	w.restart()
	return w
}

func (w *world) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *world) connect(able driver.Capabilities) driver.Client {
	dir, err := os.MkdirTemp("", "audit") // a test's own is too long for a socket
	w.must(err)
	w.t.Cleanup(func() { w.must(os.RemoveAll(dir)) })
	socket := filepath.Join(dir, "csi.sock")
	listener, err := new(net.ListenConfig).Listen(w.t.Context(), "unix", socket)
	w.must(err)
	server := grpc.NewServer()
	csi.RegisterIdentityServer(server, w.backend)
	csi.RegisterControllerServer(server, w.backend)
	go func() { _ = server.Serve(listener) }()
	w.t.Cleanup(server.Stop)

	conn, err := driver.New(driver.Config{
		Socket: socket, Timeout: time.Minute, Registry: prometheus.NewRegistry(), Migratable: func(string) bool { return false },
	})
	w.must(err)
	w.t.Cleanup(func() { w.must(conn.Close()) })
	w.must(conn.Connect(w.t.Context()))
	conn.Latest().Capabilities = able
	return driver.Client{Driver: conn.Latest(), Timeout: time.Minute}
}

// restart leaves the auditor only what is stored.
func (w *world) restart() {
	a := w.auditor
	w.auditor = &auditor{
		options: a.options, cluster: a.cluster, driver: a.driver, keys: newKeys(w.name), lists: a.lists,
		events: a.events, metrics: a.metrics, store: a.store, creating: a.creating, publishing: a.publishing,
	}
	w.auditor.resume(w.t.Context())
}

func (w *world) configMap() *corev1.ConfigMap {
	cm := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: "storage", Name: "audit"}}
	w.api.Get(cm)
	return cm
}

func (w *world) ignore(entry string) {
	cm := w.configMap()
	cm.Data[findings.IgnoreKey] = entry
	w.api.Put(cm)
}

// expect makes two passes, and wants the stored findings as "Kind handle". It returns all details and notes.
func (w *world) expect(want ...string) (words string) {
	w.t.Helper()
	w.auditor.pass(w.t.Context())
	w.auditor.pass(w.t.Context())
	stored, err := findings.Read(w.configMap())
	w.must(err)
	var got []string
	for _, s := range []findings.Section{stored.Volumes, stored.Snapshots} {
		if s.Failure != "" {
			w.t.Fatal(s.Failure)
		}
		words += strings.Join(s.Notes, "\n")
		for _, f := range s.Findings {
			got, words = append(got, string(f.Kind)+" "+f.Handle), words+"\n"+f.Detail
		}
	}
	if strings.Join(got, ", ") != strings.Join(want, ", ") {
		w.t.Fatalf("the report has %q, want %q", got, want)
	}
	return words
}

func (w *world) says(words, want string) {
	w.t.Helper()
	if !strings.Contains(words, want) {
		w.t.Errorf("the report says %q, and not %q", words, want)
	}
}

func (w *world) pv(name, handle string) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: w.name, VolumeHandle: handle}
	w.api.Put(pv)
	return pv
}

// attachment is to the node "n1".
func (w *world) attachment(pv string, isAttached bool) *storagev1.VolumeAttachment {
	va := &storagev1.VolumeAttachment{
		ObjectMeta: metav1.ObjectMeta{Name: "va-" + pv, Annotations: map[string]string{wellknown.AnnNodeID: "n1"}},
		Spec:       storagev1.VolumeAttachmentSpec{Attacher: w.name, Source: storagev1.VolumeAttachmentSource{PersistentVolumeName: &pv}},
		Status:     storagev1.VolumeAttachmentStatus{Attached: isAttached},
	}
	w.api.Put(va)
	return va
}

func (w *world) content(name, handle string) runtime.Object {
	content := &unstructured.Unstructured{}
	w.must(content.UnmarshalJSON([]byte(`{"apiVersion": "snapshot.storage.k8s.io/v1", "kind": "VolumeSnapshotContent",
		"metadata": {"name": "` + name + `"}, "spec": {"driver": "` + w.name + `"}, "status": {"snapshotHandle": "` + handle + `"}}`)))
	w.api.Put(content)
	return content
}

func (w *world) warning(name, reason, givenUp string) *corev1.Event {
	e := &corev1.Event{
		ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, Annotations: map[string]string{wellknown.AnnGivenUp: givenUp}},
		Reason:     reason, Source: corev1.EventSource{Component: w.name + report.SourceSuffix},
		Message: "Gave up on volume pvc-1 in words that may change.",
	}
	w.api.Put(e)
	return e
}
