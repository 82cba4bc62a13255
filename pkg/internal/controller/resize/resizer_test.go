package resize

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

const lateWait = time.Minute

// fakeDriver grows any volume at once.
type fakeDriver struct {
	resizeDriver
	expanded syncx.Map[string, bool]
}

func (*fakeDriver) Ready() error                    { return nil }
func (*fakeDriver) OnChange(func()) (cancel func()) { return func() {} }

func (d *fakeDriver) Expand(_ context.Context, r *csi.ControllerExpandVolumeRequest, _ bool) (*csi.ControllerExpandVolumeResponse, error) {
	d.expanded.Set(r.VolumeId, true)
	return &csi.ControllerExpandVolumeResponse{CapacityBytes: r.CapacityRange.RequiredBytes}, nil
}

// world is an API server that takes patches, and the caches that a resizer has of it.
type world struct {
	env    *role.Env
	claims *claimCache

	mu      sync.Mutex
	objects map[string][]byte
	version int
}

func newWorld(t *testing.T) *world {
	w := &world{objects: map[string][]byte{}, version: 1}
	client := kubernetes.NewForConfigOrDie(&rest.Config{Transport: w, QPS: -1})
	scope := cluster.Scope{Driver: "d", Handle: func(pv *corev1.PersistentVolume) string { return pv.Spec.CSI.VolumeHandle }}
	w.env = &role.Env{LateCallWait: lateWait, Tuning: role.Tuning{Workers: 1, Backoff: role.DefaultBackoff()}}
	w.env.Driver = &driver.Driver{Connection: &driver.Connection{}, Name: "d", Capabilities: driver.Capabilities{Expand: true}}
	w.env.Cluster = cluster.New(client, cluster.NewSecrets(t.Context(), nil, 0), scope, "persistentvolumes")
	w.env.Report = report.Config{Cluster: w.env.Cluster, Events: report.NewEvents(client.CoreV1(), "test", "test")}
	w.claims = w.env.Cluster.AddClaimCache(hasWork)
	return w
}

func (w *world) RoundTrip(request *http.Request) (*http.Response, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	patch, err := io.ReadAll(request.Body)
	if err != nil {
		return nil, err
	}
	name := path.Base(strings.TrimSuffix(request.URL.Path, "/status"))
	w.version++
	for _, each := range [][]byte{patch, []byte(`{"metadata":{"resourceVersion":"` + strconv.Itoa(w.version) + `"}}`)} {
		if w.objects[name], err = jsonpatch.MergePatch(w.objects[name], each); err != nil {
			return nil, err
		}
	}
	reply := httptest.NewRecorder()
	reply.Header().Set("Content-Type", runtime.ContentTypeJSON)
	_, err = reply.Write(w.objects[name])
	return reply.Result(), err
}

// add makes a volume with the given handle, and a claim that asks for more and is then edited.
func (w *world) add(t *testing.T, handle string, edit func(*corev1.PersistentVolumeClaim)) {
	claim := boundClaim()
	claim.ObjectMeta = metav1.ObjectMeta{Namespace: "tenant", Name: "claim-" + handle, UID: types.UID(handle), ResourceVersion: "1"}
	claim.Spec.VolumeName = "pv-" + handle
	claim.Spec.Resources.Requests = withStorage(nil, resource.MustParse("5"))
	claim.Status.Capacity = withStorage(nil, resource.MustParse("1"))
	edit(claim)
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: claim.Spec.VolumeName, ResourceVersion: "1"}}
	pv.Spec.ClaimRef, pv.Spec.Capacity = new(report.ClaimOf(claim)), claim.Status.Capacity
	pv.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "d", VolumeHandle: handle}
	for _, object := range []metav1.Object{pv, claim} {
		encoded, err := json.Marshal(object)
		if err != nil {
			t.Fatal(err)
		}
		w.objects[object.GetName()] = encoded
	}
	w.env.Cluster.Volumes.ApplyWrite(pv)
	w.claims.ApplyWrite(claim)
}

func TestANewTermKeepsOnlyTheVolumesWhoseCallsItInherits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, fake := newWorld(t), &fakeDriver{}
		expanding := (&expand{target: resource.MustParse("5"), recovery: true}).markInProgress
		w.add(t, "expanding", expanding)
		w.add(t, "changing", func(claim *corev1.PersistentVolumeClaim) { markModifying(claim, "fast") })
		w.add(t, "not-begun", func(*corev1.PersistentVolumeClaim) {})
		r := newResizer(w.env, &options{}, w.claims, fake)
		w.add(t, "seen-while-catching-up", expanding)
		go r.expanding.Run(t.Context(), t.Context())
		r.enqueueAll()
		synctest.Wait()

		inherited := map[string]bool{"expanding": true, "changing": true, "seen-while-catching-up": true, "not-begun": false}
		for handle := range inherited {
			if !fake.expanded.Get(handle) || mustGrow(w.claims.Get("tenant/claim-"+handle)) {
				t.Errorf("volume %s was not expanded at once", handle)
			}
		}
		time.Sleep(lateWait - time.Second)
		for handle, want := range inherited {
			if kept := r.calls.use(handle) != nil; kept != want {
				t.Errorf("volume %s is kept: %t, want %t", handle, kept, want)
			}
		}
		time.Sleep(time.Second)
		for handle := range inherited {
			if use := r.calls.use(handle); use != nil {
				t.Errorf("after the wait, volume %s is kept because %s", handle, use.Because)
			}
		}
	})
}
