package health

import (
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/fakeapi"
)

func withEachDriver(t *testing.T, body func(*world)) {
	for name, able := range map[string]driver.Capabilities{
		"lists health": listsHealth, "gets health": getsHealth, "lists conditions": listsCondition, "lists and gets conditions": hasCondition,
	} {
		t.Run(name, func(t *testing.T) { inWorld(t, able, 3, body) })
	}
}

func TestOneWarningLastsForHoursAndAcrossLeadersUntilOneRecovery(t *testing.T) {
	withEachDriver(t, func(w *world) {
		w.set("v1", degraded)
		w.lead()
		first := w.events()
		for range 8 {
			w.pass(25 * time.Minute)
			w.stop()
			w.lead()
			w.expectEvents("v1 Warning")
			w.expectShown("v1", driver.Degraded)
		}
		if now := w.events()[0]; now.UID != first[0].UID {
			w.t.Errorf("the Warning expired in between: %v, then %v", first[0], now)
		}
		if got, want := w.requestsDuring(time.Hour), []string{"PATCH events", "PATCH events"}; !slices.Equal(got, want) {
			w.t.Errorf("an hour cost %q, want %q", got, want)
		}

		w.set("v1")
		w.pass(2 * interval)
		w.stop()
		w.lead()
		w.expectEvents("v1 Warning", "v1 Normal")
		w.expectShown("v1", "")
		w.pass(2 * time.Hour)
		w.expectEvents()
	})
}

func TestARecoveryIsToldThoughNobodyRan(t *testing.T) {
	t.Run("from events alone", func(t *testing.T) {
		withEachDriver(t, func(w *world) {
			w.marks = false
			w.set("v1", degraded)
			w.lead()
			w.stop()
			w.set("v1")
			w.lead()
			w.expectEvents("v1 Warning", "v1 Normal")
		})
	})
	t.Run("after the Warning has expired", func(t *testing.T) {
		withEachDriver(t, func(w *world) {
			w.set("v1", degraded)
			w.lead()
			w.stop()
			w.set("v1")
			w.pass(2 * time.Hour)
			w.lead()
			w.pass(3 * interval)
			w.expectEvents("v1 Normal")
			w.expectShown("v1", "")
		})
	})
}

func TestAFailedCallIsNoRecovery(t *testing.T) {
	for _, code := range []codes.Code{codes.Internal, codes.NotFound, codes.Unimplemented, codes.DeadlineExceeded} {
		withEachDriver(t, func(w *world) {
			w.set("v1", degraded)
			w.lead()
			w.locked(func() { w.failure, w.backend["v1"] = &driver.Error{Code: code}, nil })
			w.pass(2 * time.Hour)
			w.stop()
			w.lead()
			w.pass(2 * time.Hour)
			w.expectEvents("v1 Warning")
			w.expectShown("v1", driver.Degraded)
			if isFailing := w.gauges.leading.Load().failing.Load(); !isFailing && code != codes.NotFound {
				w.t.Errorf("%s does not count as failing", code)
			}
		})
	}
}

func TestAbsenceFromAListIsNoRecovery(t *testing.T) {
	withEachDriver(t, func(w *world) {
		w.set("v1", degraded)
		w.lead()
		w.locked(func() { w.unlisted["v1"] = true })
		w.pass(3 * interval)
		w.expectEvents("v1 Warning")
		w.expectShown("v1", driver.Degraded)
	})
}

func TestAVolumeThatListVolumesLeavesOutIsAskedAbout(t *testing.T) {
	inWorld(t, hasCondition, 3, func(w *world) {
		w.backend["v1"], w.unlisted["v1"] = []driver.Problem{degraded}, true
		w.lead()
		w.expectEvents("v1 Warning")
		if len(w.gets) != 1 {
			w.t.Errorf("%d volumes were asked about", len(w.gets))
		}
	})
}

func TestADriverThatCannotPageIsAskedForAllAtOnce(t *testing.T) {
	inWorld(t, listsCondition, 3, func(w *world) {
		w.backend["v1"], w.pagingFailure = []driver.Problem{degraded}, &driver.Error{Code: codes.InvalidArgument}
		w.lead()
		w.expectEvents("v1 Warning")
	})
}

func TestAListThatEndsAfterOneFullPageIsAskedForAllAtOnce(t *testing.T) {
	inWorld(t, listsCondition, pageSize+1, func(w *world) {
		w.backend["v99"], w.sendsOnePage = []driver.Problem{degraded}, true
		w.lead()
		w.expectEvents("v99 Warning")
	})
}

func TestAfterAListWithoutAMarkedEndTheOtherVolumesAreAskedAbout(t *testing.T) {
	for _, able := range []driver.Capabilities{listsHealth, hasCondition, listsCondition} {
		inWorld(t, able, 2, func(w *world) {
			w.backend["v1"], w.unlisted["v1"], w.end = []driver.Problem{degraded}, able.GetsHealth(), driver.ErrUnmarkedEnd
			w.lead()
			w.expectEvents("v1 Warning")
			if w.gauges.leading.Load().failing.Load() {
				t.Errorf("with %+v the check counts as failing", able)
			}
		})
	}
}

func TestAListThatMayBeCutFailsIfNothingElseTellsOfAVolume(t *testing.T) {
	inWorld(t, listsCondition, 2, func(w *world) {
		w.unlisted["v1"], w.end = true, driver.ErrUnmarkedEnd
		w.lead()
		if !w.gauges.leading.Load().failing.Load() {
			t.Error("the check does not count as failing")
		}
	})
}

func TestAnEntryInAnotherSpellingCountsOnlyIfTheVolumeItselfIsUnhealthy(t *testing.T) {
	inWorld(t, listsHealth, 2, func(w *world) {
		w.set("V0", degraded)
		w.set("V1", degraded)
		w.set("v1", degraded)
		w.unlisted["v1"] = true
		w.lead()
		w.expectEvents("v1 Warning")
	})
}

func TestOnlyOtherProblemsAreNewsAndOtherWordsAreNot(t *testing.T) {
	inWorld(t, listsHealth, 1, func(w *world) {
		w.set("v0", degraded)
		w.lead()
		var writes []string
		for percent := range 20 {
			w.set("v0", driver.Problem{Status: degraded.Status, Reason: degraded.Reason, Message: fmt.Sprint("rebuilt to ", percent)})
			writes = append(writes, w.requestsDuring(interval)...)
		}
		w.expectEvents("v0 Warning")
		if message := w.events()[0].Message; len(writes) > 3*4 || !strings.Contains(message, "rebuilt to 1") {
			w.t.Errorf("20 passes cost %q, and left the message %q", writes, message)
		}
		w.set("v0", degraded, lost)
		w.pass(interval)
		w.expectEvents("v0 Warning", "v0 Warning")
		w.expectShown("v0", driver.DataLoss)
		w.set("v0")
		w.pass(interval)
		w.set("v0", degraded)
		w.pass(interval)
		w.expectEvents("v0 Warning", "v0 Warning", "v0 Normal", "v0 Warning")
	})
}

func TestNothingIsToldTwiceOrLostWhileTheAPIServerFails(t *testing.T) {
	for _, resource := range []string{"events", "persistentvolumes", "persistentvolumeclaims"} {
		inWorld(t, listsHealth, 1, func(w *world) {
			outage := func(during func()) {
				w.locked(func() {
					w.refuse = func(r fakeapi.Request) *apierrors.StatusError {
						if r.Resource == resource && (r.Method != http.MethodGet || resource == "events") {
							return apierrors.NewInternalError(errors.New("etcd is away"))
						}
						return nil
					}
				})
				during()
				w.pass(3 * interval)
				w.locked(func() { w.refuse = nil })
				w.pass(6 * interval)
			}
			w.lead()
			outage(func() { w.set("v0", degraded) })
			outage(func() { w.stop(); w.lead() })
			w.expectEvents("v0 Warning")
			w.expectShown("v0", driver.Degraded)
			outage(func() { w.set("v0") })
			w.expectEvents("v0 Warning", "v0 Normal")
			w.expectShown("v0", "")
		})
	}
}

func TestAWarningOfUpstreamsGetsItsRecovery(t *testing.T) {
	inWorld(t, listsCondition, 1, func(w *world) {
		w.api.Put(&corev1.Event{
			ObjectMeta:     metav1.ObjectMeta{Namespace: "team", Name: "v0.1"},
			InvolvedObject: corev1.ObjectReference{Kind: "PersistentVolumeClaim", Namespace: "team", Name: "v0", UID: "uid-of-v0"},
			Type:           corev1.EventTypeWarning, Reason: wellknown.ReasonVolumeAbnormal, Count: 1,
			// Its writer's clock was ahead.
			LastTimestamp: metav1.NewTime(time.Now().Add(time.Minute)),
		})
		w.lead()
		w.expectEvents("v0 Warning", "v0 Normal")
	})
}

func TestAReleasedVolumeIsForgotten(t *testing.T) {
	inWorld(t, listsHealth, 1, func(w *world) {
		w.set("v0", degraded)
		w.lead()
		pv := &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: "v0"}}
		w.api.Get(pv)
		pv.Status = corev1.PersistentVolumeStatus{Phase: corev1.VolumeReleased}
		w.api.Put(pv)
		if requests := w.requestsDuring(2 * time.Hour); len(requests) > 0 || len(w.gauges.leading.Load().volumes) > 0 {
			w.t.Errorf("it cost %q, and these are remembered: %v", requests, w.gauges.leading.Load().volumes)
		}
	})
}

func TestTenThousandHealthyVolumesCostNoRequestAndNoMemory(t *testing.T) {
	const volumes = 10_000
	inWorld(t, hasCondition, volumes, func(w *world) {
		for _, able := range []driver.Capabilities{hasCondition, listsHealth, getsHealth} {
			w.able, w.gets, w.requests = able, nil, nil
			w.lead()
			atStart := slices.DeleteFunc(slices.Clone(w.requests), func(r string) bool { return strings.HasPrefix(r, "GET ") })
			period := 2 * interval
			if !able.ListsHealth() {
				period = volumes * shortestGap
			}
			requests := w.requestsDuring(period)
			c := w.gauges.leading.Load()
			w.stop()
			if len(atStart)+len(requests)+len(c.volumes)+len(slices.Collect(c.claims.cache.All())) > 0 {
				w.t.Errorf("%+v: writes at the start %q, later requests %q, %d volumes remembered", able, atStart, requests, len(c.volumes))
			}
			if want := map[bool]int{false: volumes}[able.ListsHealth()]; len(w.gets) != want {
				w.t.Errorf("%+v: %d volumes were asked about, want %d", able, len(w.gets), want)
			}
		}
	})
}

func TestSingleCallsArePacedAndSlowDownWhileTheyFail(t *testing.T) {
	for failure, most := range map[error]int{nil: 600, &driver.Error{Code: codes.ResourceExhausted}: 12} {
		inWorld(t, getsHealth, 700, func(w *world) {
			w.failure = failure
			w.lead()
			w.pass(54 * time.Second)
			w.stop()
			if len(w.gets) > most || len(w.gets) < most/2 {
				w.t.Errorf("with the answer %v, a minute had %d calls; want nearly %d", failure, len(w.gets), most)
			}
		})
	}
}
