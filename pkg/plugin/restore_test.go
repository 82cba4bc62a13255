package plugin

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"

	"github.com/csi-outrigger/outrigger/pkg/internal/plugin/restore"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/canned"
)

// shop is a canned cluster for many requests at once. It notes which PVs are really set to Retain.
type shop struct {
	mu       sync.Mutex
	api      canned.API
	retained []string
}

func newShop(objects ...canned.Object) *shop {
	s := &shop{}
	s.api.Objects = append(objects, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: "shop"}})
	s.api.Fails = map[string]int{"create persistentvolumeclaims": http.StatusConflict}
	return s
}

func (s *shop) RoundTrip(req *http.Request) (*http.Response, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	response, err := s.api.RoundTrip(req)
	if req.Method == http.MethodPatch && !req.URL.Query().Has("dryRun") {
		if write := s.api.Writes[len(s.api.Writes)-1]; strings.Contains(write.Body, `Policy":"Retain"`) {
			s.retained = append(s.retained, strings.TrimPrefix(write.Request, "patch persistentvolumes/"))
		}
	}
	return response, err
}

// expect runs a command that is answered with no, and wants it to retain just those PVs and to say each part.
func (s *shop) expect(t *testing.T, line, retained string, parts ...string) (output string) {
	t.Helper()
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, req *http.Request) {
		response, _ := s.RoundTrip(req)
		defer response.Body.Close()
		w.Header().Set("Content-Type", "application/json")
		w.WriteHeader(response.StatusCode)
		_, _ = io.Copy(w, response.Body)
	}))
	_, stdout, stderr := run(t, "dev", "n\n", strings.Fields("kubectl-outrigger "+line+" -n shop --server "+server.URL)...)
	server.Close()
	output = stdout + stderr
	if got := strings.Join(s.retained, " "); got != retained {
		t.Errorf("%s retained %q, want %q; it said: %s", line, got, retained, output)
	}
	for _, part := range parts {
		if !strings.Contains(output, part) {
			t.Errorf("%s does not say %q: %s", line, part, output)
		}
	}
	if retained != "" && strings.Contains(output, "nothing was changed") {
		t.Errorf("%s denies its writes: %s", line, output)
	}
	s.retained = nil
	return output
}

// releasedVolume has the policy Delete, and had a claim with its own name as the UID.
func releasedVolume(name, claim string) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{}}}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: "x.io", VolumeHandle: name}
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "shop", Name: claim, UID: types.UID(name)}
	pv.Spec.PersistentVolumeReclaimPolicy, pv.Status.Phase = corev1.PersistentVolumeReclaimDelete, corev1.VolumeReleased
	return pv
}

func retainedVolume(name, claim, key, value string) *corev1.PersistentVolume {
	pv := releasedVolume(name, claim)
	pv.Spec.PersistentVolumeReclaimPolicy, pv.Annotations[key] = corev1.PersistentVolumeReclaimRetain, value
	return pv
}

func trashedVolume(name, claim string) *corev1.PersistentVolume {
	return retainedVolume(name, claim, wellknown.AnnDeleteAt, "2100-01-01T00:00:00Z")
}

func claimNamed(name string) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: name, UID: types.UID(name)}}
}

// heldByAPod returns a deleted claim and its PV.
func heldByAPod(name string) []canned.Object {
	pv, claim := releasedVolume(name, name), claimNamed(name)
	pv.Status.Phase, claim.DeletionTimestamp = corev1.VolumeBound, new(metav1.Now())
	return []canned.Object{pv, claim}
}

func TestEveryVolumeIsSavedBeforeARestoreWaitsForAPod(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newShop()
		for i := range restoresAtOnce + 1 {
			s.api.Objects = append(s.api.Objects, heldByAPod(fmt.Sprint("data-", i))...)
		}
		config := s.api.Config()
		config.Transport = s
		plans, err := (&restore.Cluster{Client: kubernetes.NewForConfigOrDie(config)}).PlanNamespace(t.Context(), "shop", restore.Request{})
		if err != nil {
			t.Fatal(err)
		}
		ctx, interrupt := context.WithCancel(t.Context())
		defer interrupt()
		go func() { _, _ = (&restoreOptions{timeout: time.Minute}).carryOut(ctx, plans) }()
		synctest.Wait()
		if len(s.retained) != restoresAtOnce+1 {
			t.Errorf("%d of %d volumes are saved", len(s.retained), restoresAtOnce+1)
		}
	})
}

func TestVolumesInDangerAreSavedBeforeTheQuestion(t *testing.T) {
	s := newShop(append(heldByAPod("held"), releasedVolume("due", "data"), claimNamed("data"))...)
	s.expect(t, "restore --all --replace --dry-run", "")
	s.expect(t, "restore --all --replace", "due held", "pv/due", "pv/held")
}

func TestARefusedRestoreStopsTheDeletion(t *testing.T) {
	forbidden := newShop(releasedVolume("due", "data"))
	forbidden.api.Fails["create persistentvolumeclaims"] = http.StatusForbidden
	for why, s := range map[string]*shop{
		"cannot be created": forbidden,
		"already exists":    newShop(releasedVolume("due", "data"), claimNamed("data")),
	} {
		s.expect(t, "restore pvc/data --dry-run", "", why)
		s.expect(t, "restore pvc/data", "due", why, "pv/due has the policy Retain now")
		s.expect(t, "restore --all", "due", why)
	}
}

func TestARestoreNamesTheRestoreThatItWouldUndo(t *testing.T) {
	s := newShop(trashedVolume("old", "data"), retainedVolume("rival", "data", wellknown.AnnRestoring, "rival"), claimNamed("data"))
	s.expect(t, "restore old --replace", "", "restore of pv/rival")
	s.expect(t, "restore pvc/data --cancel --dry-run", "", "pv/rival", "would be cancelled")
	s.api.Objects = append(s.api.Objects[:2], s.api.Objects[3])
	s.expect(t, "restore old --dry-run", "", "restore of pv/rival")
}

func TestARestoreUnderAnotherNameIsFoundByTheOldOne(t *testing.T) {
	pv := retainedVolume("old", "tmp", wellknown.AnnRestoring, "old")
	pv.Annotations[wellknown.AnnRestoringFrom] = `{"namespace": "shop", "claim": "data"}`
	s := newShop(pv)
	s.expect(t, "restore pvc/data", "", "already being restored as claim shop/tmp")
	s.expect(t, "restore pvc/data --cancel --dry-run", "", "would be cancelled")
}

func TestTheListPromisesNoDeadlineForAVolumeThatIsStillDelete(t *testing.T) {
	pv := releasedVolume("old", "data")
	pv.Annotations[wellknown.AnnDeleteAfter] = "7d"
	s := newShop(pv)
	s.expect(t, "trash list -o json", "", `"unprotected": true`)
	output := s.expect(t, "trash list", "", "not protected yet")
	_, hint, _ := strings.Cut(output, "kubectl outrigger ")
	s.expect(t, hint, "old")
}
