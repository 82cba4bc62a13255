package snapshottrash

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/csi-outrigger/outrigger/pkg/internal/mark"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func monday() Target { return Target{Namespace: "shop", Snapshot: "monday"} }

func annotate(c *Content, change mark.Change) {
	for key, value := range change {
		delete(c.Annotations, key)
		if value != nil {
			c.Annotations[key] = *value
		}
	}
}

func retained(*Content)  {}
func trashed(c *Content) { annotate(c, marksOf(c).Until(time.Now().Add(7*24*time.Hour))) }

func due(c *Content) {
	c.Spec.DeletionPolicy, c.DeletionTimestamp = snapshotv1.VolumeSnapshotContentDelete, new(metav1.Now())
}

func dueWithAPeriod(c *Content) {
	due(c)
	c.Labels[wellknown.LabelClassDeleteAfter] = "168h0m0s"
}

func expired(c *Content) {
	due(c)
	annotate(c, marksOf(c).Expire())
}

// with runs a test on the content "old", whose VolumeSnapshot monday is gone.
func with(t *testing.T, state func(*Content), run func(*server)) {
	synctest.Test(t, func(t *testing.T) {
		s := &server{t: t, contents: map[string]*Content{}, snapshots: map[string]*snapshotv1.VolumeSnapshot{}}
		old := &Content{
			ObjectMeta: metav1.ObjectMeta{
				Name: "old", UID: "old", Labels: map[string]string{}, Annotations: map[string]string{},
				Finalizers: []string{wellknown.FinalizerSnapshotContent},
			},
			Spec: snapshotv1.VolumeSnapshotContentSpec{
				Driver: "d", DeletionPolicy: snapshotv1.VolumeSnapshotContentRetain,
				Source:            snapshotv1.VolumeSnapshotContentSource{SnapshotHandle: new("snap")},
				VolumeSnapshotRef: corev1.ObjectReference{Namespace: "shop", Name: "monday", UID: "monday"},
			},
			Status: &snapshotv1.VolumeSnapshotContentStatus{
				SnapshotHandle: new("snap"), ReadyToUse: new(true), RestoreSize: new(int64(5)), CreationTime: new(int64(7)),
			},
		}
		state(old)
		s.store(old)
		run(s)
	})
}

func (s *server) try(req Request) (Result, error) {
	ctx, cancel := context.WithTimeout(s.t.Context(), time.Minute)
	defer cancel()
	return Trash{s}.Restore(ctx, req)
}

func (s *server) restore(req Request) Result {
	s.t.Helper()
	result, err := s.try(req)
	if err != nil {
		s.t.Fatal(err)
	}
	return result
}

// interrupt restores monday up to the failure that is set, and returns the new content.
func (s *server) interrupt(as string) *Content {
	s.t.Helper()
	result, err := s.try(Request{Target: monday(), Name: as})
	if err == nil {
		s.t.Fatal("the restore was not interrupted")
	}
	s.afterCreate, s.snapshotErr = nil, nil
	return s.contents[result.Content]
}

func lostAnswer(*Content) error { return errors.New("no answer") }

func (s *server) wantDoubt(r Result) {
	s.t.Helper()
	if isReady := ptr.Deref(statusOf(s.contents[r.Content]).ReadyToUse, false); isReady || !r.DeletionHadBegun {
		s.t.Errorf("the new content is called ready: %t, and the result is %+v", isReady, r)
	}
}

// listed returns the only content in the list.
func (s *server) listed() *Content {
	s.t.Helper()
	all, err := Trash{s}.List(s.t.Context(), "shop")
	if err != nil || len(all) != 1 {
		s.t.Fatalf("the list has %d contents: %v", len(all), err)
	}
	return all[0]
}

func TestARestoreFromTheTrashLeavesNoDoubtAndKeepsSizeAndTime(t *testing.T) {
	with(t, trashed, func(s *server) {
		s.afterCreate = func(made *Content) error {
			made.Status = &snapshotv1.VolumeSnapshotContentStatus{SnapshotHandle: new("snap"), ReadyToUse: new(true), CreationTime: new(int64(9))}
			s.store(made) // the sidecar's lookup is first
			return nil
		}
		r := s.restore(Request{Target: monday()})
		status := statusOf(s.contents[r.Content])
		if r.DeletionHadBegun || len(s.contents) != 1 || ptr.Deref(status.RestoreSize, 0) != 5 || *status.CreationTime != 7 {
			s.t.Errorf("%d contents, the result %+v and the entry %+v", len(s.contents), r, Describe(s.contents[r.Content]))
		}
	})
}

func TestAPurgeThatRacesARestoreLeavesADoubt(t *testing.T) {
	for name, purge := range map[string]func(*server){
		"under way": func(s *server) { expired(s.contents["old"]); s.store(s.contents["old"]) },
		"done":      func(s *server) { delete(s.contents, "old") },
	} {
		t.Run(name, func(t *testing.T) {
			with(t, trashed, func(s *server) {
				s.afterCreate = func(*Content) error { purge(s); return nil }
				s.wantDoubt(s.restore(Request{Target: monday()}))
			})
		})
	}
}

// Upstream's sidecar heeds neither a period nor a deadline.
func TestADeletedContentLeavesADoubtThatOutlastsTheRun(t *testing.T) {
	for name, state := range map[string]func(*Content){
		"no period": due, "a period": dueWithAPeriod, "held": func(c *Content) { due(c); trashed(c) }, "expired": expired,
	} {
		t.Run(name, func(t *testing.T) {
			with(t, state, func(s *server) {
				s.snapshotErr = errors.New("no answer")
				s.interrupt("")
				s.wantDoubt(s.restore(Request{Target: monday()}))
				s.wantDoubt(s.restore(Request{Target: monday()}))
			})
		})
	}
}

func TestARestoreSaysThatASnapshotWasNeverReady(t *testing.T) {
	with(t, func(c *Content) { trashed(c); c.Status.ReadyToUse = new(false) }, func(s *server) {
		for range 2 {
			text, err := json.Marshal(s.restore(Request{Target: monday()}))
			if err != nil || !strings.Contains(string(text), `"wasNeverReady":true`) {
				s.t.Errorf("the result is %s: %v", text, err)
			}
		}
	})
}

func TestABackupsCopyDoesNotPassForTheRestoresOwnContent(t *testing.T) {
	for name, isBound := range map[string]bool{"bound": true, "unbound": false} {
		t.Run(name, func(t *testing.T) {
			with(t, trashed, func(s *server) {
				old := s.contents["old"].DeepCopy()
				first := s.restore(Request{Target: monday()}).Content
				copied := s.contents[first].DeepCopy()
				copied.Name, copied.UID = "backup", "backup"
				copied.Spec.VolumeSnapshotRef = corev1.ObjectReference{Namespace: "staging", Name: "monday"}
				if isBound {
					copied.Spec.VolumeSnapshotRef.UID = s.snapshots["shop/monday"].UID
					s.snapshots["staging/monday"] = s.snapshots["shop/monday"]
				}
				s.store(copied)
				delete(s.contents, first)
				delete(s.snapshots, "shop/monday")
				s.store(old)
				if r := s.restore(Request{Target: monday()}); r.Namespace != "shop" || r.Content == "backup" {
					s.t.Errorf("the result is %+v", r)
				}
			})
		})
	}
}

func TestARestoredContentStandsOnlyForTheOneThatItReplaced(t *testing.T) {
	with(t, trashed, func(s *server) {
		other := s.contents["old"].DeepCopy()
		first := s.restore(Request{Target: monday(), Name: "x"})
		other.Name, other.UID = "other", "other"
		trashed(other)
		s.store(other)
		if r := s.restore(Request{Target: monday()}); r.Snapshot != "monday" || r.Content == first.Content {
			s.t.Errorf("the result is %+v", r)
		}
	})
}

func TestAnUnfinishedRestoreIsListedAndHasTheFinalizer(t *testing.T) {
	with(t, trashed, func(s *server) {
		s.snapshotErr = errors.New("no answer")
		made := s.interrupt("")
		if !slices.Contains(made.Finalizers, wellknown.FinalizerSnapshotContent) {
			s.t.Error("it has no finalizer")
		}
		if got := s.listed().Name; got != made.Name {
			s.t.Errorf("the list has %s", got)
		}
	})
}

func TestAnUnfinishedRestoreCanBeFinishedByItsContentUnderAnotherName(t *testing.T) {
	with(t, trashed, func(s *server) {
		s.afterCreate = lostAnswer
		target := Target{Content: s.interrupt("x").Name}
		for range 2 {
			if r := s.restore(Request{Target: target, Name: "y"}); r.Snapshot != "y" || r.DeletionHadBegun || len(s.contents) != 1 {
				s.t.Fatalf("%d contents, and the result %+v", len(s.contents), r)
			}
			target = monday()
		}
	})
}

func TestARetainedSnapshotCanBeRestoredAgainAndAgain(t *testing.T) {
	for _, name := range []string{"a", "monday", "x"} {
		with(t, retained, func(s *server) {
			for range 3 {
				if r := s.restore(Request{Target: monday(), Name: name}); r.Snapshot != name || !r.Ready {
					s.t.Errorf("the result is %+v", r)
				}
				delete(s.snapshots, "shop/"+name)
			}
		})
	}
}

func TestACopyThatNeverGotItsStatusCanBeRestored(t *testing.T) {
	with(t, func(c *Content) { c.Annotations[wellknown.AnnMarkedFor], c.Status = c.Name, nil }, func(s *server) {
		if r := s.restore(Request{Target: monday()}); handleOf(s.contents[r.Content]) != "snap" || r.Policy != "Retain" {
			s.t.Errorf("the result is %+v", r)
		}
	})
}

func TestADeletedContentIsListedAndItsDeadlineCannotBeChanged(t *testing.T) {
	for name, state := range map[string]func(*Content){"not marked yet": dueWithAPeriod, "expired": expired} {
		t.Run(name, func(t *testing.T) {
			with(t, state, func(s *server) {
				for _, change := range []Change{Keep, Extend(time.Hour)} {
					_, err := Trash{s}.Apply(s.t.Context(), s.listed(), change)
					if err == nil || !strings.HasSuffix(err.Error(), "kubectl outrigger restore volumesnapshotcontent/old") {
						s.t.Errorf("the error is %v", err)
					}
				}
				s.restore(Request{Target: Target{Content: "old"}})
			})
		})
	}
}

func TestAMemberThatItsGroupHoldsIsNotRestored(t *testing.T) {
	with(t, func(c *Content) { c.Spec.DeletionPolicy = snapshotv1.VolumeSnapshotContentDelete }, func(s *server) {
		s.snapshots["shop/monday"] = &snapshotv1.VolumeSnapshot{
			ObjectMeta: metav1.ObjectMeta{UID: "monday", DeletionTimestamp: new(metav1.Now())},
			Status:     &snapshotv1.VolumeSnapshotStatus{VolumeGroupSnapshotName: new("week")},
		}
		version := s.version
		if _, err := s.try(Request{Target: monday()}); err == nil || !strings.Contains(err.Error(), "week") || s.version != version {
			s.t.Errorf("after %d writes the error is %v", s.version-version, err)
		}
	})
}
