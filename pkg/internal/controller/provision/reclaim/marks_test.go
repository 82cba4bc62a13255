package reclaim

import (
	"context"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-outrigger/outrigger/pkg/internal/place"
	"github.com/csi-outrigger/outrigger/pkg/internal/sharing"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/fakeapi"
)

// stall holds the patches of one PV, other than those of its status.
type stall struct {
	patches atomic.Int32
	end     context.CancelFunc
}

func (b *bed) stallPatchesOf(name string) *stall {
	stalled, end := context.WithCancel(b.t.Context())
	s := &stall{end: end}
	b.api.Intercept(func(r fakeapi.Request) *apierrors.StatusError {
		if r.Method == http.MethodPatch && r.Name == name && r.Subresource == "" {
			s.patches.Add(1)
			<-stalled.Done()
		}
		return nil
	})
	return s
}

// at returns a bound PV whose handle is its name.
func at(path, name string, annotations ...string) *corev1.PersistentVolume {
	pv := bound(name, name, append(annotations, wellknown.AnnPlace, "dir:nas"+path)...)
	pv.Spec.ClaimRef.Name = strings.ReplaceAll(path, "/", "-")
	return pv
}

func (b *bed) makeWay(pv *corev1.PersistentVolume) error {
	ctx, cancel := context.WithTimeout(b.t.Context(), aWhile)
	defer cancel()
	return b.reclaimer.Successors().MakeWay(ctx, pv)
}

func TestASlowMarkHoldsUpNothingInAnotherPlace(t *testing.T) {
	for name, work := range map[string]func(*bed){
		"a claim that is made again": func(b *bed) {
			b.records.lateCreates.Expect("old")
			old := released(at("/b", "old"))
			b.put(old)
			if err := b.makeWay(at("/b", "later")); err != nil {
				b.t.Fatal(err)
			}
			b.expectRetained(old, "later")
		},
		"the end of a place's last volume": func(b *bed) {
			old, later := released(at("/b", "old")), at("/b", "later")
			b.put(later, old)
			b.put(released(later))
			b.expectCalls("later", "old")
			b.expectGone(old, later)
		},
		"the end of a time in the trash": func(b *bed) {
			old := released(at("/b", "old", wellknown.AnnDeleteAfter, "1s"))
			b.put(old)
			b.expectCalls("old")
			b.expectGone(old)
		},
	} {
		t.Run(name, func(t *testing.T) {
			inBed(t, func(b *bed) {
				slow := b.stallPatchesOf("slow")
				b.put(at("/a", "other"), released(at("/a", "slow")))
				if slow.patches.Load() != 1 {
					b.t.Fatal("no mark is being written")
				}
				work(b)
			})
		})
	}
}

func TestAPVDoesNotGoWhileAMarkWithItsNameIsBeingWritten(t *testing.T) {
	for name, path := range map[string]string{"in the same place": "/a", "further down": "/a/b"} {
		t.Run(name, func(t *testing.T) {
			inBed(t, func(b *bed) {
				slow := b.stallPatchesOf("old")
				old, later := released(at("/a", "old")), at(path, "later")
				b.put(later, old)
				b.put(released(later))
				slow.end()
				time.Sleep(aWhile)
				b.expectCalls("later", "old")
				b.expectGone(old, later)
			})
		})
	}
}

func TestAClaimMarksAPVThatIsJustBeingSetBack(t *testing.T) {
	inBed(t, func(b *bed) {
		old, later := released(at("/a", "old")), at("/a", "later")
		b.put(later, old)
		b.records.lateCreates.Expect("old")
		slow := b.stallPatchesOf("old")
		b.put(released(later))
		b.expectCalls("later")
		result := make(chan error)
		go func() { result <- b.makeWay(at("/a", "latest")) }()
		synctest.Wait()
		slow.end()
		if err := <-result; err != nil {
			b.t.Fatal(err)
		}
		b.expectRetained(old, "latest")
	})
}

func TestClaimsThatAreApartTakeTurnsAtAPVAboveBoth(t *testing.T) {
	inBed(t, func(b *bed) {
		above := released(at("/a", "above", wellknown.AnnDeleteAfter, "1h"))
		b.put(above)
		slow := b.stallPatchesOf("above")
		results := make(chan error)
		go func() { results <- b.makeWay(at("/a/b", "first")) }()
		go func() { results <- b.makeWay(at("/a/c", "second")) }()
		time.Sleep(time.Second)
		if got := slow.patches.Load(); got != 1 {
			b.t.Errorf("%d marks are being written at once", got)
		}
		slow.end()
		for range 2 {
			if err := <-results; err != nil {
				b.t.Error(err)
			}
		}
		b.expectRetained(above, "first", "second")
	})
}

func TestAPVThatJoinsAPlanDuringTheWaitIsLockedToo(t *testing.T) {
	inBed(t, func(b *bed) {
		locks := &b.reclaimer.marks.locks
		hold := func(path place.Path) func() {
			unlock, err := locks.lock(b.t.Context(), inPaths(path))
			if err != nil {
				b.t.Fatal(err)
			}
			return unlock
		}
		freeOwn, freeNeighbour := hold("dir:nas/a/b"), hold("dir:nas/a/c")
		var plans atomic.Int32
		done := make(chan error, 1)
		go func() {
			done <- b.reclaimer.marks.rewrite(b.t.Context(), sharing.Place{Path: "dir:nas/a/b"}, func() ([]*corev1.PersistentVolume, judgeFunc) {
				if plans.Add(1) == 1 {
					return nil, nil
				}
				return []*corev1.PersistentVolume{at("/a", "above")}, nil
			})
		}()
		synctest.Wait()
		freeOwn()
		synctest.Wait()
		if len(done) > 0 {
			b.t.Error("it went on while a part of the PV's place was locked")
		}
		freeNeighbour()
		if err := <-done; err != nil {
			b.t.Error(err)
		}
	})
}
