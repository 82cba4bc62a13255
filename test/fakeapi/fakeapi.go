// Package fakeapi is an API server in memory, for unit tests. It opens no socket, so it works inside a synctest bubble.
//
// It knows resource versions, watches, patches, preconditions and finalizers, for any resource. It has no controllers,
// validation or pages, its only selector is that of a list's fields, and a subresource is the whole object.
package fakeapi

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
)

// Server holds the objects.
type Server struct {
	Client kubernetes.Interface
	t      testing.TB

	mu        sync.Mutex
	intercept func(Request) *apierrors.StatusError
	objects   map[key]*unstructured.Unstructured
	// history has every change. That at index i has the version i+2, so that an empty list has one too.
	history []change
	changed chan struct{}
}

type key struct{ resource, namespace, name string }

func (k key) contains(other key) bool {
	return k.resource == other.resource && (k.namespace == "" || k.namespace == other.namespace)
}

type change struct {
	key    key
	Type   watch.EventType            `json:"type"`
	Object *unstructured.Unstructured `json:"object"`
}

// Request is what Intercept sees. A list, a watch and a create have no Name.
type Request struct {
	Method, Resource, Namespace, Name, Subresource string
	Body                                           []byte

	api       schema.GroupVersion
	patchType types.PatchType
	selector  fields.Selector
}

// New returns a Server that holds the given objects.
func New(t testing.TB, objects ...runtime.Object) *Server {
	s := &Server{t: t, objects: map[key]*unstructured.Unstructured{}, changed: make(chan struct{})}
	s.Client = kubernetes.NewForConfigOrDie(&rest.Config{
		Host: "http://fakeapi.invalid", Transport: s, QPS: -1, ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeJSON},
	})
	s.Put(objects...)
	return s
}

// Intercept has f called before each request is served. It may block, or use the Server. An error is the request's answer.
func (s *Server) Intercept(f func(Request) *apierrors.StatusError) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.intercept = f
}

// Put creates or replaces objects, status and all. That of a custom resource is an Unstructured.
func (s *Server) Put(objects ...runtime.Object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, obj := range objects {
		s.store(s.convert(obj))
	}
}

// Remove takes an object away, whatever its finalizers.
func (s *Server) Remove(obj runtime.Object) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if k, _ := s.convert(obj); s.objects[k] != nil {
		s.publish(k, watch.Deleted, s.objects[k].DeepCopy())
	}
}

// Get replaces obj with the stored object of its kind and name, and reports whether there is one.
func (s *Server) Get(obj runtime.Object) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	k, _ := s.convert(obj)
	stored := s.objects[k]
	if stored != nil {
		s.must(runtime.DefaultUnstructuredConverter.FromUnstructured(stored.DeepCopy().Object, obj))
	}
	return stored != nil
}

// Names returns those of a resource's objects, in order.
func (s *Server) Names(resource string) (names []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for k := range s.objects {
		if k.resource == resource {
			names = append(names, k.name)
		}
	}
	slices.Sort(names)
	return names
}

func (s *Server) must(err error) {
	if err != nil {
		s.t.Fatal(err)
	}
}

func (s *Server) convert(obj runtime.Object) (key, *unstructured.Unstructured) {
	kinds, _, err := scheme.Scheme.ObjectKinds(obj)
	s.must(err)
	content, err := runtime.DefaultUnstructuredConverter.ToUnstructured(obj.DeepCopyObject())
	s.must(err)
	converted := &unstructured.Unstructured{Object: content}
	converted.SetGroupVersionKind(kinds[0])
	plural, _ := meta.UnsafeGuessKindToResource(kinds[0])
	return key{plural.Resource, converted.GetNamespace(), converted.GetName()}, converted
}

func (s *Server) version() int { return len(s.history) + 1 }

// store keeps an object's UID, or else makes one up.
func (s *Server) store(k key, obj *unstructured.Unstructured) *unstructured.Unstructured {
	event, uid := watch.Added, types.UID("uid-"+strconv.Itoa(s.version()))
	if old := s.objects[k]; old != nil {
		event, uid = watch.Modified, old.GetUID()
	}
	if obj.GetUID() == "" {
		obj.SetUID(uid)
	}
	if obj.GetDeletionTimestamp() != nil && len(obj.GetFinalizers()) == 0 {
		event = watch.Deleted
	}
	s.publish(k, event, obj)
	return obj
}

// publish takes obj over. Nothing changes it afterwards.
func (s *Server) publish(k key, event watch.EventType, obj *unstructured.Unstructured) {
	obj.SetResourceVersion(strconv.Itoa(s.version() + 1))
	s.history = append(s.history, change{k, event, obj})
	s.objects[k] = obj
	if event == watch.Deleted {
		delete(s.objects, k)
	}
	close(s.changed)
	s.changed = make(chan struct{})
}

// RoundTrip serves a request.
func (s *Server) RoundTrip(raw *http.Request) (*http.Response, error) {
	if err := raw.Context().Err(); err != nil {
		return nil, err
	}
	request, err := parse(raw)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	intercept := s.intercept
	s.mu.Unlock()
	if intercept != nil {
		if refusal := intercept(request); refusal != nil {
			return respond(nil, refusal)
		}
	}
	if raw.URL.Query().Get("watch") == "true" {
		return s.watch(raw, key{request.Resource, request.Namespace, ""}), nil
	}
	return respond(s.serve(request))
}

func parse(raw *http.Request) (r Request, err error) {
	r = Request{Method: raw.Method, patchType: types.PatchType(raw.Header.Get("Content-Type"))}
	parts := strings.Split(strings.Trim(raw.URL.Path, "/"), "/")
	if parts[0] == "api" {
		parts = slices.Insert(parts, 1, "") // the core group
	}
	r.api, parts = schema.GroupVersion{Group: parts[1], Version: parts[2]}, parts[3:]
	if parts[0] == "namespaces" && len(parts) > 2 {
		r.Namespace, parts = parts[1], parts[2:]
	}
	parts = append(parts, "", "")
	r.Resource, r.Name, r.Subresource = parts[0], parts[1], parts[2]
	if r.selector, err = fields.ParseSelector(raw.URL.Query().Get("fieldSelector")); err != nil {
		return r, err
	}
	if raw.Body != nil {
		defer raw.Body.Close()
		r.Body, err = io.ReadAll(raw.Body)
	}
	return r, err
}

func respond(obj runtime.Object, err error) (*http.Response, error) {
	reply := httptest.NewRecorder()
	reply.Header().Set("Content-Type", runtime.ContentTypeJSON)
	if refusal := new(apierrors.StatusError); errors.As(err, &refusal) {
		status := refusal.Status()
		status.APIVersion, status.Kind = "v1", "Status"
		reply.WriteHeader(int(status.Code))
		obj, err = &status, nil
	}
	if err == nil {
		err = json.NewEncoder(reply).Encode(obj)
	}
	if err != nil {
		return nil, err
	}
	return reply.Result(), nil
}

func (s *Server) serve(r Request) (runtime.Object, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	k := key{r.Resource, r.Namespace, r.Name}
	switch old := s.objects[k]; {
	case r.Method == http.MethodPost:
		return s.create(r)
	case r.Name == "":
		return s.list(r), nil
	case old == nil:
		return nil, apierrors.NewNotFound(r.groupResource(), r.Name)
	case r.Method == http.MethodGet:
		return old, nil
	case r.Method == http.MethodDelete:
		return s.delete(r, k, old)
	default:
		return s.update(r, k, old)
	}
}

func (r Request) groupResource() schema.GroupResource {
	return schema.GroupResource{Group: r.api.Group, Resource: r.Resource}
}

// checkPreconditions ignores those that are empty.
func (r Request) checkPreconditions(old *unstructured.Unstructured, uid types.UID, version string) error {
	if uid != "" && uid != old.GetUID() || version != "" && version != old.GetResourceVersion() {
		return apierrors.NewConflict(r.groupResource(), r.Name, errors.New("the object has been modified"))
	}
	return nil
}

func (s *Server) create(r Request) (runtime.Object, error) {
	obj := new(unstructured.Unstructured)
	if err := obj.UnmarshalJSON(r.Body); err != nil {
		return nil, err
	}
	obj.SetNamespace(r.Namespace)
	if obj.GetName() == "" {
		obj.SetName(obj.GetGenerateName() + strconv.Itoa(s.version()))
	}
	k := key{r.Resource, r.Namespace, obj.GetName()}
	if s.objects[k] != nil {
		return nil, apierrors.NewAlreadyExists(r.groupResource(), k.name)
	}
	return s.store(k, obj), nil
}

func (s *Server) list(r Request) runtime.Object {
	list := new(unstructured.UnstructuredList)
	list.SetGroupVersionKind(r.api.WithKind("List"))
	for kind := range scheme.Scheme.KnownTypes(r.api) {
		if plural, _ := meta.UnsafeGuessKindToResource(r.api.WithKind(kind)); plural.Resource == r.Resource {
			list.SetKind(kind + "List")
		}
	}
	list.SetResourceVersion(strconv.Itoa(s.version()))
	byName := func(a, b key) int { return strings.Compare(a.namespace+"/"+a.name, b.namespace+"/"+b.name) }
	for _, k := range slices.SortedFunc(maps.Keys(s.objects), byName) {
		if (key{r.Resource, r.Namespace, ""}).contains(k) && r.selects(s.objects[k]) {
			list.Items = append(list.Items, *s.objects[k])
		}
	}
	return list
}

func (r Request) selects(obj *unstructured.Unstructured) bool {
	values := fields.Set{}
	for _, wanted := range r.selector.Requirements() {
		path := strings.Split(wanted.Field, ".")
		if r.Resource == "events" && wanted.Field == "source" {
			path = append(path, "component")
		}
		values[wanted.Field], _, _ = unstructured.NestedString(obj.Object, path...)
	}
	return r.selector.Matches(values)
}

func (s *Server) delete(r Request, k key, old *unstructured.Unstructured) (runtime.Object, error) {
	var options struct {
		Preconditions struct {
			UID             types.UID
			ResourceVersion string
		}
	}
	if len(r.Body) > 0 {
		if err := json.Unmarshal(r.Body, &options); err != nil {
			return nil, err
		}
	}
	if err := r.checkPreconditions(old, options.Preconditions.UID, options.Preconditions.ResourceVersion); err != nil {
		return nil, err
	}
	obj := old.DeepCopy()
	obj.SetDeletionTimestamp(new(metav1.Now()))
	return s.store(k, obj), nil
}

func (s *Server) update(r Request, k key, old *unstructured.Unstructured) (runtime.Object, error) {
	body := r.Body
	if r.Method == http.MethodPatch {
		var err error
		if body, err = r.patch(old); err != nil {
			return nil, apierrors.NewBadRequest(err.Error())
		}
	}
	obj := new(unstructured.Unstructured)
	if err := obj.UnmarshalJSON(body); err != nil {
		return nil, err
	}
	if err := r.checkPreconditions(old, obj.GetUID(), obj.GetResourceVersion()); err != nil {
		return nil, err
	}
	obj.SetUID(old.GetUID())
	obj.SetResourceVersion(old.GetResourceVersion())
	if equality.Semantic.DeepEqual(obj, old) {
		return old, nil
	}
	return s.store(k, obj), nil
}

func (r Request) patch(old *unstructured.Unstructured) ([]byte, error) {
	original, err := old.MarshalJSON()
	if err != nil {
		return nil, err
	}
	switch r.patchType {
	case types.MergePatchType:
		return jsonpatch.MergePatch(original, r.Body)
	case types.JSONPatchType:
		operations, err := jsonpatch.DecodePatch(r.Body)
		if err != nil {
			return nil, err
		}
		return operations.Apply(original)
	default:
		typed, err := scheme.Scheme.New(old.GroupVersionKind())
		if err != nil {
			return nil, err
		}
		return strategicpatch.StrategicMergePatch(original, r.Body, typed)
	}
}

// watch sends the changes after the request's version, until the request is cancelled.
func (s *Server) watch(raw *http.Request, watched key) *http.Response {
	version, _ := strconv.Atoi(raw.URL.Query().Get("resourceVersion"))
	body, out := io.Pipe()
	context.AfterFunc(raw.Context(), func() { out.Close() })
	go func() {
		for sent := max(version-1, 0); raw.Context().Err() == nil; {
			s.mu.Lock()
			news, changed := s.history[sent:], s.changed
			s.mu.Unlock()
			for _, c := range news {
				if watched.contains(c.key) && json.NewEncoder(out).Encode(c) != nil {
					return
				}
			}
			sent += len(news)
			select {
			case <-changed:
			case <-raw.Context().Done():
			}
		}
	}()
	return &http.Response{StatusCode: http.StatusOK, Header: http.Header{"Content-Type": {runtime.ContentTypeJSON}}, Body: body}
}
