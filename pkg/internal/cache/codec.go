package cache

import (
	"context"
	"io"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/rest"
)

// codec is how objects of one type travel and are stored.
type codec[T any] interface {
	MediaType() string
	Marshal(obj *T) ([]byte, error)
	Unmarshal(data []byte, obj *T) error
	UnmarshalStatus(data []byte, status *metav1.Status) error
	// List passes on each item's bytes as they arrive, valid until each returns.
	List(ctx context.Context, request *rest.Request, each func(item []byte) error) (metav1.ListMeta, error)
	// Events reads the body of a watch.
	Events(body io.Reader) nextEvent
}

func codecFor[T any, P Object[T]](source Source[T]) codec[T] {
	if source.isCustom() {
		return jsonCodec[T, P]{}
	}
	return protobufCodec[T, P]{}
}

// message is what every built-in type is.
type message interface {
	Marshal() ([]byte, error)
	Unmarshal([]byte) error
}

type protobufCodec[T any, P Object[T]] struct{}

func (protobufCodec[T, P]) MediaType() string { return protobuf }

func (protobufCodec[T, P]) Marshal(obj *T) ([]byte, error) {
	return runtime.Object(P(obj)).(message).Marshal()
}

func (protobufCodec[T, P]) Unmarshal(data []byte, obj *T) error {
	return runtime.Object(P(obj)).(message).Unmarshal(data)
}

func (protobufCodec[T, P]) UnmarshalStatus(data []byte, status *metav1.Status) error {
	return status.Unmarshal(data)
}

func (protobufCodec[T, P]) List(ctx context.Context, request *rest.Request, each func([]byte) error) (metav1.ListMeta, error) {
	return streamList(ctx, request, protobuf, each)
}
