package snapshot

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/codes"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/inuse"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

const lateWait, giveUpAfter = time.Minute, 10 * time.Minute

func failure(code codes.Code) error { return &driver.Error{Call: "CreateSnapshot", Code: code} }

func noAnswer() error {
	return &driver.Error{Call: "CreateSnapshot", Code: codes.DeadlineExceeded, Unanswered: true}
}

// fakeDriver has room for one snapshot, which is ready at once.
type fakeDriver struct {
	backend
	// createErr is what each create returns.
	createErr error
	creates   int
	exists    bool
}

func (*fakeDriver) Ready() error { return nil }

func (d *fakeDriver) Create(context.Context, *content, *request, map[string]string) (snapshot, error) {
	d.creates++
	if d.createErr != nil {
		return snapshot{}, d.createErr
	}
	d.exists = true
	return snapshot{handle: "snap", ready: true}, nil
}

func (d *fakeDriver) Delete(context.Context, snapshot, map[string]string) error {
	d.exists = false
	return nil
}

// oneContent is an API server with at most one content, and a cache that never lags.
type oneContent struct {
	store
	content *content
}

func (*oneContent) IsServed() bool                               { return true }
func (*oneContent) WaitCurrent(context.Context, time.Time) error { return nil }

func (*oneContent) LiveClass(context.Context, string) (*class, error) {
	return &class{Driver: "d"}, nil
}

func (s *oneContent) Live(_ context.Context, name string) (*content, error) { return s.Get(name), nil }

func (s *oneContent) Get(string) *content {
	if s.content.DeletionTimestamp != nil && len(s.content.Finalizers) == 0 {
		return nil
	}
	return s.copy()
}

func (s *oneContent) copy() *content {
	c := *s.content
	c.ObjectMeta = *c.DeepCopy()
	return &c
}

func (s *oneContent) ByIndex(value string) []*content {
	if c := s.Get(""); c != nil && slices.Contains(indexValues(c), value) {
		return []*content{c}
	}
	return nil
}

func (s *oneContent) PatchMetadata(_ context.Context, c *content, patch metadataPatch) error {
	apply := func(to map[string]string, changes map[string]*string) {
		for key, value := range changes {
			delete(to, key)
			if value != nil {
				to[key] = *value
			}
		}
	}
	apply(s.content.Annotations, patch.Annotations)
	apply(s.content.Labels, patch.Labels)
	if patch.Finalizers != nil {
		s.content.Finalizers = *patch.Finalizers
	}
	*c = *s.copy()
	return nil
}

func (s *oneContent) PatchStatus(_ context.Context, c *content, known *snapshot, _ *statusError) error {
	s.content.stored = *known
	*c = *s.copy()
	return nil
}

// storedEvents has the messages by their reason.
type storedEvents struct {
	typedcorev1.EventInterface
	messages map[string]string
	givenUp  report.GivenUp
}

func (e *storedEvents) Events(string) typedcorev1.EventInterface { return e }

func (e *storedEvents) Create(_ context.Context, event *corev1.Event, _ metav1.CreateOptions) (*corev1.Event, error) {
	e.messages[event.Reason] = event.Message
	if what, found := report.GivenUpIn(event); found {
		e.givenUp = what
	}
	return event, nil
}

type allRoles struct{ role.Host }

func (allRoles) Runs(string) bool { return true }

// story is the life of one content, under any number of leaders.
type story struct {
	t      *testing.T
	api    *oneContent
	driver *fakeDriver
	events *storedEvents
	leader *snapshotter
}

func tell(t *testing.T, run func(*story)) {
	synctest.Test(t, func(t *testing.T) {
		s := &story{t: t, api: &oneContent{content: newContent(nil)}, driver: &fakeDriver{}}
		s.events = &storedEvents{messages: map[string]string{}}
		s.api.content.Name, s.api.content.class = "content", "class"
		s.newTerm()
		run(s)
	})
}

func (s *story) newTerm() {
	env := &role.Env{LateCallWait: lateWait, GiveUpAfter: giveUpAfter, Host: allRoles{}}
	env.Driver = &driver.Driver{Connection: &driver.Connection{}, Name: "d"}
	env.Cluster = &cluster.Cluster{Secrets: cluster.NewSecrets(s.t.Context(), nil, 0)}
	env.InUse = inuse.NewChecker(env.Cluster)
	env.Report = report.Config{Cluster: env.Cluster, Events: report.NewEvents(s.events, "test", "test")}
	k := &kind{names: s.api.content.names, naming: naming{prefix: "snapshot", length: -1}, stores: []store{s.api}}
	k.singles = k
	s.leader = newSnapshotter(env, k, s.driver)
}

// try reconciles the content once, while each create returns err.
func (s *story) try(err error) {
	s.driver.createErr = err
	_ = s.leader.reconcile(s.t.Context(), "content") // the tests go by what it does
}

// tryFor tries once a second.
func (s *story) tryFor(d time.Duration, err error) {
	for range d / time.Second {
		s.try(err)
		time.Sleep(time.Second)
	}
}

func (s *story) edit(changes ...func(*content)) {
	for _, change := range changes {
		change(s.api.content)
	}
}

func (s *story) isGone() bool { return s.api.Get("content") == nil }

// wantDeletedAfter checks that the snapshot and its content last for just that long.
func (s *story) wantDeletedAfter(d time.Duration) {
	s.t.Helper()
	s.tryFor(d, nil)
	if !s.driver.exists || s.isGone() {
		s.t.Fatalf("within %s: the snapshot exists: %t, the content is gone: %t", d, s.driver.exists, s.isGone())
	}
	s.try(nil)
	if s.driver.exists || !s.isGone() {
		s.t.Fatalf("after %s: the snapshot exists: %t, the content is gone: %t", d, s.driver.exists, s.isGone())
	}
}

func TestASnapshotWhoseCallsWereAnsweredIsDeletedAtOnce(t *testing.T) {
	tell(t, func(s *story) {
		s.try(failure(codes.Aborted))
		s.try(nil)
		s.edit(unwanted, terminating)
		s.wantDeletedAfter(0)
	})
}

func TestACreateWithoutAnAnswerHoldsTheDeletionForTheLateWait(t *testing.T) {
	tell(t, func(s *story) {
		time.Sleep(time.Hour)
		s.try(noAnswer())
		s.try(nil)
		s.edit(unwanted, terminating)
		s.wantDeletedAfter(lateWait)
	})
}

func TestANewTermHoldsTheDeletionForTheLastLeadersCreate(t *testing.T) {
	for name, handleWasStored := range map[string]bool{"in doubt": false, "ready": true} {
		t.Run(name, func(t *testing.T) {
			tell(t, func(s *story) {
				s.try(noAnswer())
				if handleWasStored {
					s.try(nil)
				}
				time.Sleep(lateWait / 2)
				s.newTerm()
				s.try(nil)
				s.edit(unwanted, terminating)
				s.wantDeletedAfter(lateWait)
			})
		})
	}
}

func TestANewTermDoesNotHoldADeletionOnceTheLabelHasGone(t *testing.T) {
	tell(t, func(s *story) {
		s.try(noAnswer())
		s.tryFor(lateWait+time.Second, nil)
		s.newTerm()
		s.edit(unwanted, terminating)
		s.wantDeletedAfter(0)
	})
}

func TestAnUnwantedSnapshotWhoseReplaysFailIsGivenUpAtItsDeadline(t *testing.T) {
	for name, changes := range map[string]edits{"deleted": {unwanted, terminating}, "retained": {unwanted, retained}} {
		t.Run(name, func(t *testing.T) {
			tell(t, func(s *story) {
				s.try(noAnswer())
				s.edit(changes...)
				s.tryFor(giveUpAfter/2, failure(codes.Internal))
				s.newTerm() // which must not start the time anew
				s.tryFor(giveUpAfter/2, failure(codes.Internal))
				if !s.api.content.isInDoubt() || len(s.events.messages) > 0 {
					s.t.Fatalf("it was given up early, with the events %v", s.events.messages)
				}

				s.try(failure(codes.Internal))
				if warning := s.events.messages[wellknown.ReasonSnapshotGivenUp]; !strings.Contains(warning, "Gave up on snapshot snapshot-") {
					s.t.Errorf("the Warning is %q", warning)
				}
				if what := s.events.givenUp; !strings.HasPrefix(what.Name, "snapshot-") || what.Content != s.api.content.Name {
					s.t.Errorf("the Warning gives up %+v", what)
				}
				creates := s.driver.creates
				s.try(failure(codes.Internal))
				if s.api.content.hasMarks() || s.driver.creates != creates || s.isGone() != s.api.content.deletes {
					s.t.Errorf("after %d more calls the content is %+v", s.driver.creates-creates, s.api.content.ObjectMeta)
				}
			})
		})
	}
}

func TestAnUnwantedSnapshotWhoseReplaysGetNoAnswerIsNeverGivenUp(t *testing.T) {
	tell(t, func(s *story) {
		s.try(noAnswer())
		s.edit(unwanted, terminating)
		s.tryFor(3*giveUpAfter, noAnswer())
		if s.isGone() || !s.api.content.isInDoubt() || len(s.events.messages) > 0 {
			s.t.Fatalf("it was given up, with the events %v", s.events.messages)
		}
		s.try(noAnswer())
		s.wantDeletedAfter(lateWait)
	})
}

func TestAnUnwantedSnapshotWhoseCallsWereAllAnsweredIsGivenUpSooner(t *testing.T) {
	for code, limit := range map[codes.Code]time.Duration{codes.Internal: time.Minute, codes.Aborted: giveUpAfter} {
		tell(t, func(s *story) {
			s.try(failure(code))
			s.edit(unwanted, terminating)
			s.tryFor(limit, failure(code))
			if !s.api.content.isInDoubt() {
				s.t.Fatalf("%s: it was given up within %s", code, limit)
			}
			s.tryFor(2*time.Second, failure(code))
			if !s.isGone() || s.events.messages[wellknown.ReasonSnapshotGivenUp] == "" {
				s.t.Errorf("%s: after %s it is gone: %t, with the events %v", code, limit, s.isGone(), s.events.messages)
			}
		})
	}
}

func TestWhatAContentsStatusSaysOfAnError(t *testing.T) {
	atWork := queue.Retry(failure(codes.Aborted)).ShowAs(queue.Busy)
	for name, tc := range map[string]struct {
		err                   error
		wasUnanswered         bool
		isStored, isNoVerdict bool
	}{
		"a failure":                {err: failure(codes.Internal), isStored: true},
		"one after a timeout":      {err: failure(codes.Internal), wasUnanswered: true, isStored: true},
		"a mistake":                {err: mistake{errors.New("no class")}, isStored: true},
		"a timeout":                {err: noAnswer(), wasUnanswered: true},
		"Aborted, at first":        {err: atWork},
		"Aborted that lasts":       {err: failure(codes.Aborted), isStored: true},
		"Aborted after a timeout":  {err: failure(codes.Aborted), wasUnanswered: true},
		"a call that was not sent": {err: errors.New("no Secret"), isNoVerdict: true},
	} {
		message, tells := statusMessage(tc.err, tc.wasUnanswered)
		if (message != "") != tc.isStored || tells == tc.isNoVerdict {
			t.Errorf("%s: got %q and %t", name, message, tells)
		}
	}
}
