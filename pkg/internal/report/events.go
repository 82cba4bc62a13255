package report

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"hash/maphash"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/util/flowcontrol"
	"k8s.io/klog/v2"
	"k8s.io/utils/lru"

	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
)

// SourceSuffix follows the driver's name in the source of Outrigger's events.
const SourceSuffix = "_outrigger"

const (
	// maxPendingEvents bounds those that wait to be written. Repeats get half of it.
	maxPendingEvents = 20000
	// maxCounted bounds the events whose count is remembered. Past it, a count starts again.
	maxCounted = 32768
	// eventPatience is how long an event is retried through an API outage.
	eventPatience = 5 * time.Minute
	// staleRepeat is how long a repeat has waited when the end of its problem drops it.
	staleRepeat = 5 * time.Second
	// The writes a second, and at once, of all events together and of the repeats among them.
	eventRate, eventBurst   = 100, 500
	repeatRate, repeatBurst = 5, 100
)

// Events writes events in the background, within a budget. client-go's recorder will not do:
// its spam filter drops the success that follows 25 failures, and it would make a
// new event of every retry, because the time of the next try differs.
type Events struct {
	client               typedcorev1.EventsGetter
	source, instance     string
	seed                 maphash.Seed
	budget, repeatBudget flowcontrol.RateLimiter
	firsts, repeats      *queue.Queue[eventID]
	counts               *lru.Cache // eventID to the count that was written

	mu      sync.Mutex
	pending map[eventID]*pendingEvent
}

// eventKey is what the repeats of an event have in common.
type eventKey struct {
	object                  corev1.ObjectReference
	kind, reason, dedupeKey string
	fact                    Fact
}

// eventID stands for an eventKey, and ends the name of its Event.
type eventID uint64

// Fact is an annotation of an event. The zero value is none.
type Fact struct{ Key, Value string }

func (f Fact) annotations() map[string]string {
	if f.Key == "" {
		return nil
	}
	return map[string]string{f.Key: f.Value}
}

type pendingEvent struct {
	key      eventKey
	message  string
	count    int32
	isRepeat bool
	// queued is when it began to wait, and at when it last happened.
	queued, at time.Time
}

// NewEvents returns a writer whose events name source as their component.
func NewEvents(client typedcorev1.EventsGetter, source, instance string) *Events {
	e := &Events{
		client: client, source: source, instance: instance,
		seed: maphash.MakeSeed(), counts: lru.New(maxCounted), pending: map[eventID]*pendingEvent{},
		budget:       flowcontrol.NewTokenBucketRateLimiter(eventRate, eventBurst),
		repeatBudget: flowcontrol.NewTokenBucketRateLimiter(repeatRate, repeatBurst),
	}
	backoff := queue.Backoff{Start: time.Second, Max: 10 * time.Second}
	e.firsts = queue.New(queue.Config[eventID]{Workers: 16, Backoff: backoff, Reconcile: e.write})
	e.repeats = queue.New(queue.Config[eventID]{Workers: 2, Backoff: backoff, Reconcile: e.write})
	return e
}

// Run writes events until ctx ends.
func (e *Events) Run(ctx context.Context) {
	var repeats sync.WaitGroup
	defer repeats.Wait()
	repeats.Go(func() { e.repeats.Run(ctx, ctx) })
	e.firsts.Run(ctx, ctx)
}

// Flush waits until the events so far have been tried, or ctx ends.
func (e *Events) Flush(ctx context.Context) {
	for (!e.firsts.Idle() || !e.repeats.Idle()) && syncx.Sleep(ctx, 10*time.Millisecond) {
	}
}

// Normal records that something went well or is awaited.
func (e *Events) Normal(object corev1.ObjectReference, reason, message string) {
	message = Clean(message, 1024)
	e.emit(eventKey{object, corev1.EventTypeNormal, reason, message, Fact{}}, message)
}

// NormalOnce is Normal for what happens to an object once. The event is named by OnceName.
func (e *Events) NormalOnce(object corev1.ObjectReference, reason, message string, fact Fact) {
	e.emit(eventKey{object, corev1.EventTypeNormal, reason, once, fact}, Clean(message, 1024))
}

// once is the dedupeKey of such an event. No cleaned text has a line break.
const once = "\n"

// OnceName is the name of the event that NormalOnce writes. Later releases look for it, so it must not change.
func OnceName(object corev1.ObjectReference, reason string) string {
	return strings.ToLower(reason) + "." + string(object.UID)
}

// Warning records something that needs a person's attention and will not be retried.
func (e *Events) Warning(object corev1.ObjectReference, reason, message string) {
	message = Clean(message, 1024)
	e.emit(eventKey{object, corev1.EventTypeWarning, reason, message, Fact{}}, message)
}

// WarnNow is Warning for a caller that must not go on before the event is stored.
func (e *Events) WarnNow(ctx context.Context, object corev1.ObjectReference, reason, message string) error {
	return e.warnNow(ctx, object, reason, message, Fact{})
}

func (e *Events) warnNow(ctx context.Context, object corev1.ObjectReference, reason, message string, fact Fact) error {
	message = Clean(message, 1024)
	key := eventKey{object, corev1.EventTypeWarning, reason, message, fact}
	if err := e.awaitBudget(ctx, false); err != nil {
		return err
	}
	return e.send(ctx, e.idOf(key), pendingEvent{key: key, message: message, count: 1, at: time.Now()})
}

// Refused reports whether the API server has turned a write down, so that repeating it is of no use for now.
func Refused(err error) bool {
	return apierrors.IsForbidden(err) || apierrors.IsNotFound(err) || apierrors.IsInvalid(err) ||
		apierrors.IsBadRequest(err) || apierrors.IsRequestEntityTooLargeError(err)
}

func (e *Events) idOf(key eventKey) eventID { return eventID(maphash.Comparable(e.seed, key)) }

func (e *Events) emit(key eventKey, message string) eventID {
	id, now := e.idOf(key), time.Now()
	e.mu.Lock()
	defer e.mu.Unlock()
	if event := e.pending[id]; event != nil {
		event.message, event.count, event.at = message, event.count+1, now
		return id
	}
	e.enqueue(id, pendingEvent{key: key, message: message, count: 1, at: now})
	return id
}

// enqueue drops an event for which there is no room. The caller holds e.mu.
func (e *Events) enqueue(id eventID, event pendingEvent) {
	_, event.isRepeat = e.counts.Get(id)
	event.queued = time.Now()
	switch {
	case event.isRepeat && len(e.pending) < maxPendingEvents/2:
		e.pending[id] = &event
		e.repeats.Add(id)
	case !event.isRepeat && len(e.pending) < maxPendingEvents:
		e.pending[id] = &event
		e.firsts.Add(id)
	}
}

// dropRepeats spares the budget the repeats of a problem that is over.
func (e *Events) dropRepeats(ids []eventID) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, id := range ids {
		if event := e.pending[id]; event != nil && event.isRepeat && time.Since(event.queued) > staleRepeat {
			delete(e.pending, id)
		}
	}
}

// read returns a pending event and a copy of it, or nil.
func (e *Events) read(id eventID) (*pendingEvent, pendingEvent) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if held := e.pending[id]; held != nil {
		return held, *held
	}
	return nil, pendingEvent{}
}

func (e *Events) write(ctx context.Context, id eventID) error {
	held, event := e.read(id)
	if held == nil {
		return nil
	}
	if err := e.awaitBudget(ctx, event.isRepeat); err != nil {
		return err
	}
	// Again, for what has happened during the wait.
	if held, event = e.read(id); held == nil {
		return nil
	}
	err := e.send(ctx, id, event)
	refused := Refused(err) || apierrors.IsAlreadyExists(err)
	if err != nil && !refused && time.Since(event.at) < eventPatience {
		return err
	}
	if err != nil {
		klog.FromContext(ctx).V(2).Info("Dropped an event", "reason", event.key.reason, "object", event.key.object.Name, "err", err)
	}

	e.mu.Lock()
	defer e.mu.Unlock()
	if e.pending[id] != held {
		return nil
	}
	delete(e.pending, id)
	if held.count -= event.count; held.count > 0 {
		e.enqueue(id, *held)
	}
	return nil
}

// send counts an event up, or creates it.
func (e *Events) send(ctx context.Context, id eventID, event pendingEvent) error {
	object := event.key.object
	if event.key.dedupeKey == once {
		return e.create(ctx, OnceName(object, event.key.reason), event)
	}
	name := fmt.Sprintf("%s.%016x", strings.TrimRight(object.Name[:min(len(object.Name), 200)], ".-"), uint64(id))
	before, isWritten := e.counts.Get(id)
	var err error
	if isWritten {
		event.count += before.(int32)
		err = e.patch(ctx, name, event)
	}
	if hasExpired := apierrors.IsNotFound(err); !isWritten || hasExpired {
		err = e.create(ctx, name, event)
	}
	if apierrors.IsAlreadyExists(err) {
		err = e.patch(ctx, name, event)
	}
	if err == nil {
		e.counts.Add(id, event.count)
	}
	return err
}

func (e *Events) eventsFor(event pendingEvent) typedcorev1.EventInterface {
	return e.client.Events(cmp.Or(event.key.object.Namespace, metav1.NamespaceDefault))
}

func (e *Events) patch(ctx context.Context, name string, event pendingEvent) error {
	patch, err := json.Marshal(struct {
		Count         int32       `json:"count"`
		Message       string      `json:"message"`
		LastTimestamp metav1.Time `json:"lastTimestamp"`
	}{event.count, event.message, metav1.NewTime(event.at)})
	if err != nil {
		return err
	}
	_, err = e.eventsFor(event).Patch(ctx, name, types.MergePatchType, patch, metav1.PatchOptions{})
	// Some manifests of upstream's grant only create.
	if apierrors.IsForbidden(err) {
		return e.create(ctx, fmt.Sprintf("%s.%d", name, event.count), event)
	}
	return err
}

func (e *Events) create(ctx context.Context, name string, event pendingEvent) error {
	key, at := event.key, metav1.NewTime(event.at)
	_, err := e.eventsFor(event).Create(ctx, &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Name: name, Annotations: key.fact.annotations()},
		InvolvedObject: key.object,
		Type:           key.kind, Reason: key.reason, Message: event.message,
		Count: event.count, FirstTimestamp: at, LastTimestamp: at,
		Source:              corev1.EventSource{Component: e.source},
		ReportingController: e.source, ReportingInstance: e.instance,
	}, metav1.CreateOptions{})
	return err
}

// awaitBudget spaces the writes of events. A repeat goes only when no new event waits.
func (e *Events) awaitBudget(ctx context.Context, isRepeat bool) error {
	if isRepeat {
		if err := e.repeatBudget.Wait(ctx); err != nil {
			return err
		}
		for !e.firsts.Idle() && syncx.Sleep(ctx, 20*time.Millisecond) {
		}
	}
	return e.budget.Wait(ctx)
}

// Claim refers to a claim.
func Claim(namespace, name string, uid types.UID) corev1.ObjectReference {
	return corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolumeClaim", Namespace: namespace, Name: name, UID: uid}
}

// ClaimOf refers to a claim that is at hand.
func ClaimOf(claim *corev1.PersistentVolumeClaim) corev1.ObjectReference {
	return Claim(claim.Namespace, claim.Name, claim.UID)
}

// Volume refers to a PV.
func Volume(pv *corev1.PersistentVolume) corev1.ObjectReference {
	return corev1.ObjectReference{APIVersion: "v1", Kind: "PersistentVolume", Name: pv.Name, UID: pv.UID}
}

// Attachment refers to a VolumeAttachment.
func Attachment(va *storagev1.VolumeAttachment) corev1.ObjectReference {
	return corev1.ObjectReference{APIVersion: "storage.k8s.io/v1", Kind: "VolumeAttachment", Name: va.Name, UID: va.UID}
}
