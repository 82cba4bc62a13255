package attach

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/attach/vanished"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/leader"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
)

const (
	driverName   = "disk.example.com"
	lateCallWait = time.Minute
	backoff      = 10 * time.Second
)

// world is the driver and the API server of a real attacher, in a bubble of synctest. It has one node, one PV, and at most one attachment.
type world struct {
	t       *testing.T
	env     *role.Env
	began   time.Time
	endTerm func()
	changes chan metav1.WatchEvent

	mu      sync.Mutex
	version int
	pv      *corev1.PersistentVolume
	va      *storagev1.VolumeAttachment
	// timeouts holds how many of the next calls of each kind get no answer.
	timeouts map[string]int
	// history has each call and each write.
	history []string
}

func inWorld(t *testing.T, story func(w *world)) {
	// The steps never call it. It has the slots.
	unconnected, err := driver.New(driver.Config{Socket: filepath.Join(t.TempDir(), "csi.sock"), Registry: prometheus.NewRegistry()})
	if err != nil {
		t.Fatal(err)
	}
	defer unconnected.Close()
	synctest.Test(t, func(t *testing.T) {
		w := &world{t: t, began: time.Now(), changes: make(chan metav1.WatchEvent, 100), version: 1, timeouts: map[string]int{}}
		w.pv = &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "pv", UID: "pv", ResourceVersion: "1"}}
		w.pv.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
		w.pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: "disk"}

		client := kubernetes.NewForConfigOrDie(&rest.Config{Host: "http://localhost", Transport: w, QPS: -1})
		scope := cluster.Scope{Driver: driverName, Handle: func(pv *corev1.PersistentVolume) string { return pv.Spec.CSI.VolumeHandle }}
		c := cluster.New(client, cluster.NewSecrets(t.Context(), client.CoreV1(), 0), scope, "volumeattachments", "persistentvolumes", "csinodes")
		w.env = &role.Env{Cluster: c, InUse: inuse.NewChecker(c), Guard: &vanished.Reader{}, LateCallWait: lateCallWait}
		w.env.Driver = &driver.Driver{Connection: unconnected, Name: driverName, Capabilities: driver.Capabilities{Publish: true}}
		w.env.Tuning = role.Tuning{Workers: 2, Backoff: queue.Backoff{Start: backoff, Max: time.Hour}}
		w.env.Report = report.Config{Cluster: c, Events: report.NewEvents(client.CoreV1(), "test", "test")}
		go c.Run(t.Context())
		if err := c.WaitLoaded(t.Context()); err != nil {
			t.Fatal(err)
		}
		w.beginTerm()
		defer func() { w.endTerm() }()
		story(w)
	})
}

func (w *world) beginTerm() {
	ctx, cancel := context.WithCancel(w.t.Context())
	term := role.NewTerm(w.env, leader.Leadership{AcceptCtx: ctx, CallCtx: ctx, LeaseCtx: ctx})
	var running sync.WaitGroup
	running.Go(func() { newAttacher(w.env, &options{}, term.Journal, w).run(w.env, term) })
	w.endTerm = func() {
		cancel()
		running.Wait()
	}
	synctest.Wait()
}

// change is a write by Kubernetes, or a change in the driver. It returns when the attacher has done all that it does at once.
func (w *world) change(edit func()) {
	w.mu.Lock()
	edit()
	w.mu.Unlock()
	synctest.Wait()
}

func (w *world) timeOutNext(call string) { w.change(func() { w.timeouts[call]++ }) }

func (w *world) createAttachment() {
	w.change(func() {
		if w.va != nil {
			w.t.Errorf("the last attachment is still there, after %q", w.history)
		}
		uid := types.UID(strconv.Itoa(w.version))
		w.va = &storagev1.VolumeAttachment{ObjectMeta: metav1.ObjectMeta{Name: "va", UID: uid, CreationTimestamp: metav1.Now()}}
		w.va.Spec = storagev1.VolumeAttachmentSpec{Attacher: driverName, NodeName: "node"}
		w.va.Spec.Source.PersistentVolumeName = &w.pv.Name
		w.announce(watch.Added)
	})
}

func (w *world) deleteAttachment() {
	w.change(func() {
		w.va.DeletionTimestamp = new(metav1.Now())
		w.announce(watch.Modified)
	})
}

// pass lets time pass.
func (w *world) pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

// expect checks what has happened since it was last called.
func (w *world) expect(want ...string) {
	w.t.Helper()
	w.mu.Lock()
	defer w.mu.Unlock()
	if !slices.Equal(w.history, want) {
		w.t.Fatalf("after %s:\n got %q\nwant %q", time.Since(w.began), w.history, want)
	}
	w.history = nil
}

// The driver.

func (w *world) Ready() error { return nil }

func (w *world) Published(context.Context, int32) (map[string][]string, error) { return nil, nil }

func (w *world) Publish(_ context.Context, request *csi.ControllerPublishVolumeRequest, _ bool) (map[string]string, error) {
	return nil, w.answer("publish", request.VolumeId, request.NodeId)
}

func (w *world) Unpublish(_ context.Context, request *csi.ControllerUnpublishVolumeRequest, _ bool) error {
	handle, nodeID := request.VolumeId, request.NodeId
	return w.answer("unpublish", handle, nodeID)
}

func (w *world) answer(call, handle, nodeID string) error {
	w.mu.Lock()
	defer w.mu.Unlock()
	if handle != "disk" || nodeID != "machine" {
		w.t.Errorf("%s of volume %q on node %q", call, handle, nodeID)
	}
	if w.timeouts[call] == 0 {
		w.history = append(w.history, call)
		return nil
	}
	w.timeouts[call]--
	w.history = append(w.history, call+" times out")
	return &driver.Error{Call: call, Code: codes.DeadlineExceeded, Unanswered: true}
}

// The API server.

func (w *world) RoundTrip(request *http.Request) (*http.Response, error) {
	recorder := httptest.NewRecorder()
	recorder.Header().Set("Content-Type", runtime.ContentTypeJSON)
	if request.URL.Query().Has("watch") {
		response := recorder.Result()
		response.Body = w.watch(request)
		return response, nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	object, err := w.serve(request)
	if err != nil {
		w.t.Errorf("%s %s: %v", request.Method, request.URL, err)
		return nil, err
	}
	_, err = recorder.Write(encode(object))
	return recorder.Result(), err
}

func (w *world) serve(request *http.Request) (runtime.Object, error) {
	list := metav1.ListMeta{ResourceVersion: "1"}
	_, resource, _ := strings.Cut(request.URL.Path, "/v1/")
	switch request.Method + " " + resource {
	case "GET volumeattachments":
		return &storagev1.VolumeAttachmentList{ListMeta: list}, nil
	case "GET persistentvolumes":
		return &corev1.PersistentVolumeList{ListMeta: list, Items: []corev1.PersistentVolume{*w.pv}}, nil
	case "GET csinodes":
		node := storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: "node", ResourceVersion: "1"}}
		node.Spec.Drivers = []storagev1.CSINodeDriver{{Name: driverName, NodeID: "machine"}}
		return &storagev1.CSINodeList{ListMeta: list, Items: []storagev1.CSINode{node}}, nil
	case "GET volumeattachments/va":
		return w.va, nil
	case "PATCH persistentvolumes/pv":
		err := mergePatch(w.pv, request.Body)
		w.version++
		w.pv.ResourceVersion = strconv.Itoa(w.version)
		w.history = append(w.history, "PV's finalizer")
		return w.pv, err
	case "PATCH volumeattachments/va":
		return w.patchAttachment(request.Body)
	case "PATCH volumeattachments/va/status":
		return w.patchStatus(request.Body)
	}
	return nil, fmt.Errorf("%s is not served", resource)
}

func (w *world) patchAttachment(patch io.Reader) (runtime.Object, error) {
	va := w.va
	err := mergePatch(va, patch)
	if va.DeletionTimestamp != nil && len(va.Finalizers) == 0 {
		w.history = append(w.history, "released")
		w.announce(watch.Deleted)
		w.va = nil
	} else {
		w.history = append(w.history, "annotated")
		w.announce(watch.Modified)
	}
	return va, err
}

// patchStatus applies the last operation of a JSON patch, which sets the status or one of its errors.
func (w *world) patchStatus(patch io.Reader) (runtime.Object, error) {
	var operations []struct {
		Path  string
		Value json.RawMessage
	}
	if err := json.NewDecoder(patch).Decode(&operations); err != nil {
		return nil, err
	}
	set := operations[len(operations)-1]
	status, field := set.Value, path.Base(set.Path)
	if field == "status" {
		w.va.Status = storagev1.VolumeAttachmentStatus{}
	} else {
		status = fmt.Appendf(nil, "{%q:%s}", field, set.Value)
	}
	err := json.Unmarshal(status, &w.va.Status)
	if field == "status" {
		field = fmt.Sprintf("attached=%t", w.va.Status.Attached)
	}
	w.history = append(w.history, field)
	w.announce(watch.Modified)
	return w.va, err
}

func mergePatch[T any](object *T, body io.Reader) error {
	var patch strategicpatch.JSONMap
	if err := json.NewDecoder(body).Decode(&patch); err != nil {
		return err
	}
	original, err := runtime.DefaultUnstructuredConverter.ToUnstructured(object)
	if err != nil {
		return err
	}
	patched, err := strategicpatch.StrategicMergeMapPatch(original, patch, object)
	if err != nil {
		return err
	}
	*object = *new(T)
	return runtime.DefaultUnstructuredConverter.FromUnstructured(patched, object)
}

// announce gives the attachment a new version, and tells the watch.
func (w *world) announce(change watch.EventType) {
	w.version++
	w.va.ResourceVersion = strconv.Itoa(w.version)
	w.changes <- metav1.WatchEvent{Type: string(change), Object: runtime.RawExtension{Raw: encode(w.va)}}
}

func (w *world) watch(request *http.Request) io.ReadCloser {
	var changes <-chan metav1.WatchEvent
	if path.Base(request.URL.Path) == "volumeattachments" {
		changes = w.changes
	}
	body, stream := io.Pipe()
	go func() {
		defer stream.Close()
		for {
			select {
			case change := <-changes:
				_ = json.NewEncoder(stream).Encode(change) // it fails only once the watch has ended
			case <-request.Context().Done():
				return
			}
		}
	}()
	return body
}

func encode(object runtime.Object) []byte {
	codec := scheme.Codecs.LegacyCodec(corev1.SchemeGroupVersion, storagev1.SchemeGroupVersion)
	return []byte(runtime.EncodeOrDie(codec, object))
}
