package cache

import (
	"bytes"
	"encoding/binary"
	"io"
	"net/http"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	kjson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/watch"
)

func protobufEvent(kind watch.EventType, object message) []byte {
	raw, _ := object.Marshal()
	envelope, _ := (&runtime.Unknown{TypeMeta: runtime.TypeMeta{APIVersion: "v1", Kind: "Any"}, Raw: raw}).Marshal()
	event := metav1.WatchEvent{Type: string(kind), Object: runtime.RawExtension{Raw: append([]byte(protobufMagic), envelope...)}}
	frame, _ := event.Marshal()
	return append(binary.BigEndian.AppendUint32(nil, uint32(len(frame))), frame...)
}

func jsonEvent(kind watch.EventType, object runtime.Object) []byte {
	event, _ := kjson.Marshal(metav1.WatchEvent{Type: string(kind), Object: runtime.RawExtension{Object: object}})
	return event
}

func decodeAll[T any, P Object[T]](c codec[T], stream []byte) (events []watch.Event, end error) {
	decoder := eventDecoder[T, P]{codec: c, next: c.Events(bytes.NewReader(stream))}
	for {
		kind, obj, err := decoder.Decode()
		if err != nil {
			return events, err
		}
		events = append(events, watch.Event{Type: kind, Object: obj})
	}
}

// expectWholeEvents cuts a stream off at every length. Only these two errors resume a watch without a list.
func expectWholeEvents[T any, P Object[T]](t *testing.T, c codec[T], want []watch.Event, encode func(watch.Event) []byte) {
	t.Helper()
	var stream []byte
	for i, event := range want {
		encoded := encode(event)
		for length := range encoded {
			got, end := decodeAll[T, P](c, append(stream, encoded[:length]...))
			if resumes := end == io.EOF || end == io.ErrUnexpectedEOF; len(got) != i || !resumes { //nolint:errorlint // as client-go compares
				t.Fatalf("%d bytes into event %d: got %d events and %v", length, i, len(got), end)
			}
		}
		stream = append(stream, encoded...)
	}
	got, _ := decodeAll[T, P](c, stream)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestAProtobufEventIsReadWholeOrNotAtAll(t *testing.T) {
	events := []watch.Event{
		{Type: watch.Added, Object: pv("a", "1", 1, "first")},
		{Type: watch.Deleted, Object: pv("b", "2", 2, "later")},
		{Type: watch.Error, Object: &metav1.Status{Code: http.StatusGone, Reason: metav1.StatusReasonExpired}},
	}
	expectWholeEvents[corev1.PersistentVolume](t, codecFor(Source[corev1.PersistentVolume]{}), events, func(e watch.Event) []byte {
		return protobufEvent(e.Type, e.Object.(message))
	})
}

func TestAJSONEventIsReadWholeOrNotAtAll(t *testing.T) {
	type content = snapshotv1.VolumeSnapshotContent
	deleted := &content{
		TypeMeta:   metav1.TypeMeta{APIVersion: "snapshot.storage.k8s.io/v1", Kind: "VolumeSnapshotContent"},
		ObjectMeta: metav1.ObjectMeta{Name: "a", DeletionTimestamp: new(metav1.NewTime(time.Unix(1e9, 0)))},
		Spec:       snapshotv1.VolumeSnapshotContentSpec{Source: snapshotv1.VolumeSnapshotContentSource{VolumeHandle: new("")}},
		Status:     &snapshotv1.VolumeSnapshotContentStatus{ReadyToUse: new(false), CreationTime: new(int64(1<<62 + 1))},
	}
	events := []watch.Event{
		{Type: watch.Modified, Object: deleted},
		{Type: watch.Error, Object: &metav1.Status{Status: metav1.StatusFailure, Code: http.StatusGone}},
	}
	expectWholeEvents[content](t, codecFor(Source[content]{CustomAPI: "a/v1"}), events, func(e watch.Event) []byte {
		return jsonEvent(e.Type, e.Object)
	})
}

func TestWhatIsNoProtobufEventEndsAWatchWithAnError(t *testing.T) {
	for name, stream := range map[string][]byte{
		"JSON":            jsonEvent(watch.Added, pv("a", "1", 1, "x")),
		"an unknown type": protobufEvent("MOVED", pv("a", "1", 1, "x")),
		"no object":       {0, 0, 0, 0},
	} {
		got, end := decodeAll[corev1.PersistentVolume](codecFor(Source[corev1.PersistentVolume]{}), stream)
		if len(got) > 0 || end == io.EOF || end == io.ErrUnexpectedEOF { //nolint:errorlint // as client-go compares
			t.Errorf("%s: got %v and %v", name, got, end)
		}
	}
}
