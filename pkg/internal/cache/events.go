package cache

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/klog/v2"
)

// nextEvent returns an event of a watch. The object's bytes are valid until the next call.
type nextEvent func() (kind watch.EventType, object []byte, err error)

// watch starts a watch. client-go's own decoder would copy each object twice before it decodes it.
func (c *Cache[T, P]) watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	options.Watch = true
	body, err := c.source.request(options).SetHeader("Accept", c.codec.MediaType()).Stream(ctx)
	if err != nil {
		return nil, err
	}
	decoder := eventDecoder[T, P]{codec: c.codec, body: body, next: c.codec.Events(body)}
	reporter := apierrors.NewClientErrorReporter(http.StatusInternalServerError, http.MethodGet, "ClientWatchDecoding")
	return watch.NewStreamWatcherWithLogger(klog.FromContext(ctx), decoder, reporter), nil
}

// eventDecoder is a watch.Decoder.
type eventDecoder[T any, P Object[T]] struct {
	codec codec[T]
	body  io.Closer
	next  nextEvent
}

func (d eventDecoder[T, P]) Decode() (watch.EventType, runtime.Object, error) {
	kind, data, err := d.next()
	switch {
	case errors.Is(err, io.ErrUnexpectedEOF):
		// Only this very error makes client-go resume the watch and not list again.
		return "", nil, io.ErrUnexpectedEOF
	case err != nil:
		return "", nil, err
	case kind == watch.Error:
		status := &metav1.Status{}
		return kind, status, d.codec.UnmarshalStatus(data, status)
	case kind == watch.Added, kind == watch.Modified, kind == watch.Deleted, kind == watch.Bookmark:
		obj := new(T)
		return kind, P(obj), d.codec.Unmarshal(data, obj)
	}
	return "", nil, fmt.Errorf("the watch has an event of type %q", kind)
}

func (d eventDecoder[T, P]) Close() { _ = d.body.Close() }

// A protobuf event is a length and a WatchEvent, whose RawExtension holds the same envelope as a list has.
const (
	fieldEventType   = 1
	fieldEventObject = 2
	fieldRaw         = 1
)

func (protobufCodec[T, P]) Events(body io.Reader) nextEvent {
	in := bufio.NewReaderSize(body, 16<<10)
	var frame []byte
	return func() (watch.EventType, []byte, error) {
		var size uint32
		if err := binary.Read(in, binary.BigEndian, &size); err != nil {
			return "", nil, err
		}
		if size > maxField {
			return "", nil, fmt.Errorf("the watch has an event of %d bytes", size)
		}
		frame = slices.Grow(frame[:0], int(size))[:size]
		if _, err := io.ReadFull(in, frame); err != nil {
			return "", nil, err
		}
		envelope, isProtobuf := bytes.CutPrefix(fieldOf(fieldOf(frame, fieldEventObject), fieldRaw), []byte(protobufMagic))
		object := fieldOf(envelope, fieldContent)
		if !isProtobuf || object == nil {
			return "", nil, errors.New("the watch has an event without a protobuf object")
		}
		return watch.EventType(fieldOf(frame, fieldEventType)), object, nil
	}
}

// fieldOf returns the bytes of a message's field without copying them, or nil.
func fieldOf(message []byte, wanted protowire.Number) []byte {
	for len(message) > 0 {
		field, kind, size := protowire.ConsumeField(message)
		if size < 0 {
			return nil
		}
		if field == wanted && kind == protowire.BytesType {
			value, _ := protowire.ConsumeBytes(message[protowire.SizeTag(field):])
			return value
		}
		message = message[size:]
	}
	return nil
}
