// Package canned answers a client's requests from a few objects, with no server. It notes each write and applies none,
// so it suits a test of what one step decides. How steps follow each other is for the tests on a control plane.
package canned

import (
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"reflect"
	"regexp"
	"strings"
	"time"

	groupv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumegroupsnapshot/v1"
	snapshotv1 "github.com/kubernetes-csi/external-snapshotter/client/v8/apis/volumesnapshot/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	utilruntime "k8s.io/apimachinery/pkg/util/runtime"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/rest"
)

// Object is any typed object of Kubernetes or of the snapshot CRDs.
type Object interface {
	metav1.Object
	runtime.Object
}

// API stands in for an API server. It obeys label selectors, and of field selectors only one for a name.
type API struct {
	Objects []Object
	// Fails has the HTTP status for requests such as "list leases" or "patch persistentvolumes".
	Fails map[string]int
	// Now, if set, is the server's time.
	Now time.Time
	// Writes are those received, failed ones included.
	Writes []Write
}

// Write is a request such as "patch persistentvolumes/vol", with its JSON.
type Write struct{ Request, Body string }

// Config returns the config of a client whose requests never leave the process.
func (a *API) Config() *rest.Config {
	return &rest.Config{Host: "localhost", Transport: a, QPS: -1, ContentConfig: rest.ContentConfig{ContentType: runtime.ContentTypeJSON}}
}

// Client returns such a client.
func (a *API) Client() kubernetes.Interface { return kubernetes.NewForConfigOrDie(a.Config()) }

// Requests lists the writes without their bodies.
func (a *API) Requests() string {
	var requests []string
	for _, write := range a.Writes {
		requests = append(requests, write.Request)
	}
	return strings.Join(requests, ", ")
}

var (
	route = regexp.MustCompile(`^/apis?/((?:[\w.]+/)?v\w+)(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+))?$`)
	verbs = map[string]string{http.MethodGet: "get", http.MethodPost: "create", http.MethodPatch: "patch", http.MethodDelete: "delete"}
	kinds = knownKinds()
)

func knownKinds() map[string]schema.GroupVersionKind {
	all := runtime.NewScheme()
	builder := runtime.NewSchemeBuilder(scheme.AddToScheme, snapshotv1.AddToScheme, groupv1.AddToScheme)
	utilruntime.Must(builder.AddToScheme(all))
	byPath := map[string]schema.GroupVersionKind{}
	for kind := range all.AllKnownTypes() {
		resource, _ := meta.UnsafeGuessKindToResource(kind)
		byPath[kind.GroupVersion().String()+"/"+resource.Resource] = kind
	}
	return byPath
}

// RoundTrip answers one request.
func (a *API) RoundTrip(req *http.Request) (*http.Response, error) {
	var body []byte
	if req.Body != nil {
		defer req.Body.Close()
		body, _ = io.ReadAll(req.Body) // it is in memory
	}
	status, answer := a.answer(req, body)
	if status != http.StatusOK {
		refusal := apierrors.NewGenericServerResponse(status, req.Method, schema.GroupResource{}, "", "", 0, false).Status()
		refusal.APIVersion, refusal.Kind = "v1", "Status"
		answer = refusal
	}
	w := httptest.NewRecorder()
	w.Header().Set("Content-Type", runtime.ContentTypeJSON)
	if !a.Now.IsZero() {
		w.Header().Set("Date", a.Now.UTC().Format(http.TimeFormat))
	}
	w.WriteHeader(status)
	err := json.NewEncoder(w).Encode(answer)
	return w.Result(), err
}

func (a *API) answer(req *http.Request, body []byte) (status int, answer any) {
	parts := route.FindStringSubmatch(req.URL.Path)
	if isDiscovery := parts == nil; isDiscovery {
		return http.StatusNotFound, nil
	}
	namespace, resource, name := parts[2], parts[3], parts[4]
	kind, isServed := kinds[parts[1]+"/"+resource]
	verb := verbs[req.Method]
	if verb != "get" {
		a.Writes = append(a.Writes, Write{strings.TrimSuffix(verb+" "+resource+"/"+name, "/"), string(body)})
	} else if name == "" {
		verb = "list"
	}
	found := a.matching(req, kind, namespace, name)
	switch status := a.Fails[verb+" "+resource]; {
	case status != 0:
		return status, nil
	case !isServed, name != "" && len(found) == 0:
		return http.StatusNotFound, nil
	case verb == "create":
		return http.StatusOK, json.RawMessage(body)
	case verb == "list":
		return http.StatusOK, map[string]any{"apiVersion": parts[1], "kind": kind.Kind + "List", "items": found}
	}
	return http.StatusOK, found[0]
}

func (a *API) matching(req *http.Request, kind schema.GroupVersionKind, namespace, name string) []Object {
	selector, err := labels.Parse(req.URL.Query().Get("labelSelector"))
	utilruntime.Must(err)
	if selected, isByName := strings.CutPrefix(req.URL.Query().Get("fieldSelector"), "metadata.name="); isByName {
		name = selected
	}
	found := []Object{}
	for _, o := range a.Objects {
		isNamed := (namespace == "" || o.GetNamespace() == namespace) && (name == "" || o.GetName() == name)
		if reflect.TypeOf(o).Elem().Name() == kind.Kind && isNamed && selector.Matches(labels.Set(o.GetLabels())) {
			o.GetObjectKind().SetGroupVersionKind(kind)
			found = append(found, o)
		}
	}
	return found
}
