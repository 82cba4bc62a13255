package cache

import (
	"context"
	"errors"
	"io"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	kjson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/rest"
)

// jsonCodec is for custom resources, which the API server does not send as protobuf. It needs no scheme.
// It reads with encoding/json/v2, which takes half the time of its predecessor, and like Kubernetes matches names exactly.
type jsonCodec[T any, P Object[T]] struct{}

func (jsonCodec[T, P]) Marshal(obj *T) ([]byte, error)      { return kjson.Marshal(obj) }
func (jsonCodec[T, P]) Unmarshal(data []byte, obj *T) error { return json.Unmarshal(data, obj) }

func (jsonCodec[T, P]) MediaType() string { return runtime.ContentTypeJSON }

func (jsonCodec[T, P]) UnmarshalStatus(data []byte, status *metav1.Status) error {
	return json.Unmarshal(data, status)
}

func (jsonCodec[T, P]) List(ctx context.Context, request *rest.Request, each func([]byte) error) (metav1.ListMeta, error) {
	body, err := request.SetHeader("Accept", runtime.ContentTypeJSON).Stream(ctx)
	if err != nil {
		return metav1.ListMeta{}, err
	}
	defer body.Close()
	return readJSONList(body, each)
}

// readJSONList holds one item at a time. A list that was cut off is an error.
func readJSONList(body io.Reader, each func(item []byte) error) (meta metav1.ListMeta, err error) {
	in := jsontext.NewDecoder(body)
	err = readJSONGroup(in, func() error {
		field, err := in.ReadToken()
		switch {
		case err != nil:
			return err
		case field.String() == "metadata":
			return json.UnmarshalDecode(in, &meta)
		case field.String() == "items":
			return readJSONGroup(in, func() error { return readJSONItem(in, each) })
		default:
			return in.SkipValue()
		}
	})
	if err == nil && meta.ResourceVersion == "" {
		err = errors.New("the API server's reply is not a list")
	}
	return meta, err
}

// readJSONGroup calls member for each member of an object or an array.
func readJSONGroup(in *jsontext.Decoder, member func() error) error {
	if _, err := in.ReadToken(); err != nil {
		return err
	}
	for in.PeekKind() != '}' && in.PeekKind() != ']' {
		if err := member(); err != nil {
			return err
		}
	}
	_, err := in.ReadToken()
	return err
}

func readJSONItem(in *jsontext.Decoder, each func(item []byte) error) error {
	item, err := in.ReadValue()
	if err != nil {
		return err
	}
	return each(item)
}

func (jsonCodec[T, P]) Events(body io.Reader) nextEvent {
	in := jsontext.NewDecoder(body)
	var event struct {
		Type   watch.EventType `json:"type"`
		Object jsontext.Value  `json:"object"`
	}
	return func() (watch.EventType, []byte, error) {
		event.Type, event.Object = "", event.Object[:0]
		err := json.UnmarshalDecode(in, &event)
		return event.Type, event.Object, err
	}
}
