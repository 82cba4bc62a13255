package reclaim

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"

	"github.com/csi-outrigger/outrigger/pkg/internal/call"
	"github.com/csi-outrigger/outrigger/pkg/internal/cluster/clustertest"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/library"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/provision/turn"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/fakeapi"
)

const (
	driverName   = "csi.example.com"
	lateCallWait = 5 * time.Minute
	// aWhile is long enough for many retries, and shorter than any wait that a test is about.
	aWhile = time.Minute

	workers = 2
)

// fakeDriver records its calls. It answers with its errors first, and then with success.
type fakeDriver struct {
	mu      sync.Mutex
	errs    []error
	handles []string
	secrets map[string]string
}

func (*fakeDriver) Ready() error { return nil }

func (d *fakeDriver) DeleteVolume(_ context.Context, handle string, secrets map[string]string, _ bool) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.handles, d.secrets = append(d.handles, handle), secrets
	if len(d.errs) > 0 {
		err, d.errs = d.errs[0], d.errs[1:]
	}
	return err
}

// fakeRecords has no open record. It only remembers late creates, and locks volumes.
type fakeRecords struct {
	lateCreates *call.Late
	volumes     *syncx.Locks
}

func (r fakeRecords) LockVolume(ctx context.Context, name string) (func(), error) {
	return r.volumes.Lock(ctx, name)
}

func (fakeRecords) CloseDurably(context.Context, *corev1.PersistentVolume, time.Time) error {
	return nil
}

func (r fakeRecords) AwaitLateCreate(pv *corev1.PersistentVolume) error {
	return r.lateCreates.Await(pv.Name, "a create may land")
}

// bed is a running Reclaimer, with the real queue, caches, gate and library.
type bed struct {
	t         *testing.T
	api       *fakeapi.Server
	driver    *fakeDriver
	records   fakeRecords
	turns     *turn.Gate
	reclaimer *Reclaimer
}

// inBed runs a test in a bubble, where time passes only while everything waits.
func inBed(t *testing.T, test func(b *bed)) {
	synctest.Test(t, func(t *testing.T) {
		b := &bed{t: t, api: fakeapi.New(t), driver: &fakeDriver{}, records: fakeRecords{call.NewLate(lateCallWait), &syncx.Locks{}}}
		// The library comes before any cache runs.
		adapter := library.New(library.Config{Driver: driverName, Workers: workers})
		env := newEnv(t, b.api)
		uncounted := prometheus.NewCounter(prometheus.CounterOpts{Name: "uncounted"})
		b.turns = turn.NewGate(lateCallWait, func(topic string) { b.reclaimer.Queue.Signal(topic) })
		reporter := report.New(env.Report, func(pv *corev1.PersistentVolume) bool { return b.reclaimer.HasWork(pv) })
		b.reclaimer = New(Config{
			Env: env, Driver: b.driver, Library: adapter, Records: b.records, Turns: b.turns, Reporter: reporter,
			OnTurn: func(string) {}, OnDelete: func(*corev1.PersistentVolume) {},
			Metrics: library.NewMetrics(prometheus.NewRegistry()), Retained: uncounted, GivenUp: uncounted,
		})
		b.reclaimer.Handlers()
		var running sync.WaitGroup
		t.Cleanup(running.Wait)
		running.Go(func() { adapter.Run(t.Context()) })
		running.Go(func() { reporter.Run(t.Context(), t.Context()) })
		running.Go(func() { b.reclaimer.Run(t.Context(), t.Context()) })
		time.Sleep(time.Second)
		test(b)
	})
}

func newEnv(t *testing.T, api *fakeapi.Server) *role.Env {
	unconnected, err := driver.New(driver.Config{Registry: prometheus.NewRegistry()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { unconnected.Close() })
	c := clustertest.New(t, api, driverName, "persistentvolumes", "volumeattachments", "storageclasses")
	env := &role.Env{Cluster: c, InUse: inuse.NewChecker(c)}
	env.Driver = &driver.Driver{Connection: unconnected, Name: driverName}
	env.Driver.Capabilities = driver.Capabilities{CreateDelete: true, Publish: true}
	env.Tuning = role.Tuning{Workers: workers, Backoff: queue.Backoff{Start: time.Second, Max: 10 * time.Second}}
	events := report.NewEvents(api.Client.CoreV1(), "test", "test")
	env.Report = report.Config{Role: "provisioner", WriteStatus: true, Cluster: c, Events: events}
	return env
}

// put stores objects, and lets the Reclaimer work for a while.
func (b *bed) put(objects ...runtime.Object) {
	b.api.Put(objects...)
	time.Sleep(aWhile)
}

// expectCalls takes the handles of all calls of DeleteVolume so far.
func (b *bed) expectCalls(handles ...string) {
	b.t.Helper()
	synctest.Wait()
	b.driver.mu.Lock()
	defer b.driver.mu.Unlock()
	if !slices.Equal(b.driver.handles, handles) {
		b.t.Fatalf("DeleteVolume was called for %q, want %q", b.driver.handles, handles)
	}
}

func (b *bed) expectGone(pvs ...*corev1.PersistentVolume) {
	b.t.Helper()
	for _, pv := range pvs {
		if b.api.Get(pv) {
			b.t.Errorf("the PV is still there: %v", pv)
		}
	}
}

func (b *bed) expectRetained(pv *corev1.PersistentVolume, waitsFor ...string) {
	b.t.Helper()
	isThere := b.api.Get(pv)
	retains := pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
	if !isThere || !retains || !slices.Equal(mark.Of(pv).SupersededBy, waitsFor) {
		b.t.Fatalf("want a retained PV that waits for %q; it is there: %t, %v", waitsFor, isThere, pv)
	}
}

// bound returns a provisioned PV with the policy Delete. Annotations are keys and values in turn.
func bound(name, handle string, annotations ...string) *corev1.PersistentVolume {
	pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{
		Name: name, Finalizers: []string{wellknown.FinalizerProvisioner},
		Annotations: map[string]string{wellknown.AnnProvisionedBy: driverName},
	}}
	for pair := range slices.Chunk(annotations, 2) {
		pv.Annotations[pair[0]] = pair[1]
	}
	pv.Spec.CSI = &corev1.CSIPersistentVolumeSource{Driver: driverName, VolumeHandle: handle}
	pv.Spec.ClaimRef = &corev1.ObjectReference{Namespace: "shop", Name: "data", UID: types.UID("claim-of-" + name)}
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
	pv.Status.Phase = corev1.VolumeBound
	return pv
}

func released(pv *corev1.PersistentVolume) *corev1.PersistentVolume {
	pv.Status.Phase = corev1.VolumeReleased
	return pv
}

func TestAReleasedVolumeIsDeletedOnce(t *testing.T) {
	inBed(t, func(b *bed) {
		pv := bound("old", "disk")
		b.put(pv)
		b.expectCalls()
		b.put(released(pv))
		b.expectCalls("disk")
		b.expectGone(pv)
	})
}

func TestAVolumeIsNotDeletedAgainWhileItsPVCannotBeRemoved(t *testing.T) {
	inBed(t, func(b *bed) {
		b.api.Intercept(func(r fakeapi.Request) *apierrors.StatusError {
			if r.Method == http.MethodDelete {
				return apierrors.NewServiceUnavailable("etcd is away")
			}
			return nil
		})
		pv := released(bound("old", "disk"))
		b.put(pv)
		if !b.api.Get(pv) {
			b.t.Fatal("the PV is gone")
		}
		b.api.Intercept(nil)
		time.Sleep(aWhile)
		b.expectCalls("disk")
		b.expectGone(pv)
	})
}

func TestAFailedDeletionIsRepeated(t *testing.T) {
	inBed(t, func(b *bed) {
		b.driver.errs = []error{&driver.Error{Code: codes.Internal}}
		pv := released(bound("old", "disk"))
		b.put(pv)
		b.expectCalls("disk", "disk")
		b.expectGone(pv)
	})
}

func TestADeletionHasItsSecretOrDoesWithout(t *testing.T) {
	for name, want := range map[string]string{"key": "sesame", "missing": ""} {
		inBed(t, func(b *bed) {
			b.put(
				&corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: "shop", Name: "key"}, Data: map[string][]byte{"password": []byte("sesame")}},
				released(bound("old", "disk", wellknown.AnnDeletionSecretNamespace, "shop", wellknown.AnnDeletionSecretName, name)))
			b.expectCalls("disk")
			if got := b.driver.secrets["password"]; got != want {
				b.t.Errorf("Secret %s: the password is %q", name, got)
			}
		})
	}
}

func TestAnAttachedVolumeIsDeletedOnceItIsDetached(t *testing.T) {
	inBed(t, func(b *bed) {
		attachment := &storagev1.VolumeAttachment{ObjectMeta: metav1.ObjectMeta{Name: "attachment"}}
		attachment.Spec.Attacher, attachment.Spec.Source.PersistentVolumeName = driverName, new("old")
		b.put(attachment, released(bound("old", "disk")))
		b.expectCalls()
		b.api.Remove(attachment)
		time.Sleep(aWhile)
		b.expectCalls("disk")
	})
}

func TestAPVThatIsRetainedAtTheLastMomentKeepsItsVolume(t *testing.T) {
	inBed(t, func(b *bed) {
		pv := released(bound("old", "disk"))
		retained := pv.DeepCopy()
		retained.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
		b.api.Intercept(func(r fakeapi.Request) *apierrors.StatusError {
			if r.Method == http.MethodGet && r.Name == pv.Name {
				b.api.Put(retained)
			}
			return nil
		})
		b.put(pv)
		b.expectCalls()
		b.expectRetained(pv)
	})
}

func TestAVolumeWhosePlaceALaterPVHasIsNotDeleted(t *testing.T) {
	inBed(t, func(b *bed) {
		old := released(bound("old", "first", wellknown.AnnPlace, "dir:/data"))
		later := bound("later", "second", wellknown.AnnPlace, "dir:/data")
		b.put(later, old)
		time.Sleep(time.Hour)
		b.expectCalls()
		b.expectRetained(old, "later")

		b.put(released(later))
		b.expectCalls("second", "first")
		b.expectGone(old, later)
	})
}

func TestAPVWhoseHandleALaterPVHasGoesWithoutACall(t *testing.T) {
	inBed(t, func(b *bed) {
		old := released(bound("old", "disk"))
		b.put(bound("later", "disk"), old)
		b.expectCalls()
		b.expectGone(old)
	})
}

func TestAVolumeIsKeptWhenThePVThatItWaitsForIsRemovedByHand(t *testing.T) {
	inBed(t, func(b *bed) {
		old := released(bound("old", "first", wellknown.AnnPlace, "dir:/data"))
		later := bound("later", "second", wellknown.AnnPlace, "dir:/data")
		b.put(later, old)
		b.api.Remove(later)
		time.Sleep(time.Hour)
		b.expectCalls()
		b.expectRetained(old, "later")
	})
}

func TestAPVThatIsAboutToBeSavedMarksTheEarlierPVsOfItsPlace(t *testing.T) {
	inBed(t, func(b *bed) {
		b.records.lateCreates.Expect("old")
		old := released(bound("old", "first", wellknown.AnnPlace, "dir:/data"))
		b.put(old)
		if err := b.reclaimer.Successors().MakeWay(b.t.Context(), bound("later", "second", wellknown.AnnPlace, "dir:/data")); err != nil {
			b.t.Fatal(err)
		}
		time.Sleep(time.Hour)
		b.expectCalls()
		b.expectRetained(old, "later")
	})
}

func TestAnEarlierLeadersLineGoesWhenItsWorkEndsWithoutAWrite(t *testing.T) {
	inBed(t, func(b *bed) {
		class := &storagev1.StorageClass{ObjectMeta: metav1.ObjectMeta{Name: "shared"}, Provisioner: driverName}
		class.Parameters = map[string]string{"server": "nas", "share": "/srv", "subDir": "data"}
		pv := bound("pathless", "disk")
		pv.Spec.StorageClassName = class.Name
		pv.Status.Message = "Outrigger provisioner: The path cannot be written."
		unlock, err := b.records.LockVolume(b.t.Context(), pv.Name)
		if err != nil {
			b.t.Fatal(err)
		}
		b.put(class)
		b.put(pv)
		if !b.api.Get(pv) || pv.Status.Message == "" {
			b.t.Fatal("the line is gone before its work")
		}

		b.api.Remove(class)
		synctest.Wait()
		unlock()
		time.Sleep(aWhile)
		now := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: pv.Name}}
		if !b.api.Get(now) || now.Status.Message != "" {
			b.t.Errorf("the PV's message is %q", now.Status.Message)
		}
	})
}

func TestALateCreateHoldsTheDeletion(t *testing.T) {
	for name, timeOut := range map[string]func(*bed){
		"of the same volume": func(b *bed) { b.records.lateCreates.Expect("old") },
		"of another volume in its place": func(b *bed) {
			create := turn.Create{Party: turn.Party{Volume: "later", Place: sharing.Place{Path: "dir:/data"}}, ClaimWaits: true}
			if err := b.turns.BeginCreate(create); err != nil {
				b.t.Fatal(err)
			}
			b.turns.EndCreate("later", sharing.Place{}, &driver.Error{Code: codes.DeadlineExceeded, Unanswered: true})
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBed(t, func(b *bed) {
				timeOut(b)
				b.api.Put(released(bound("old", "disk", wellknown.AnnPlace, "dir:/data")))
				time.Sleep(lateCallWait - time.Second)
				b.expectCalls()
				time.Sleep(aWhile)
				b.expectCalls("disk")
			})
		})
	}
}

func TestAVolumeInTheTrashIsDeletedAtItsDeadline(t *testing.T) {
	inBed(t, func(b *bed) {
		pv := released(bound("old", "disk", wellknown.AnnDeleteAfter, "1h"))
		b.api.Put(pv)
		time.Sleep(time.Hour - time.Second)
		b.expectCalls()
		b.expectRetained(pv)
		time.Sleep(aWhile)
		b.expectCalls("disk")
		b.expectGone(pv)
	})
}
