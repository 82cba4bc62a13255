package proxy

import (
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes/scheme"
)

// Request is one API request, in the terms of RBAC.
type Request struct {
	Time time.Time
	// Verb is get, list, watch, create, update, patch, delete or deletecollection.
	Verb string
	// Resource is such as "persistentvolumes" or "persistentvolumes/status". It is empty for discovery.
	Resource string
	// API is the group and version of anything outside the core group.
	API             string
	Namespace, Name string
	Query           url.Values
	Body            []byte
	// Status is the API server's answer. It is zero if the request has not reached it.
	Status int
}

// IsWrite says whether the request asks to change something. Access reviews do not.
func (r Request) IsWrite() bool {
	return r.Verb != "get" && r.Verb != "list" && r.Verb != "watch" && !strings.HasSuffix(r.Resource, "reviews")
}

// Object decodes the body of a create or an update. It is nil for other bodies.
func (r Request) Object() runtime.Object {
	object, _, err := scheme.Codecs.UniversalDeserializer().Decode(r.Body, nil, nil)
	if err != nil {
		return nil
	}
	return object
}

func (r Request) String() string {
	return fmt.Sprintf("%s %s %s %s: %d", r.Time.Format("15:04:05.000"), r.Verb, r.Resource, strings.Trim(r.Namespace+"/"+r.Name, "/"),
		r.Status)
}

func parse(h *http.Request, body []byte) Request {
	r := Request{Time: time.Now(), Verb: strings.ToLower(h.Method), Query: h.URL.Query(), Body: body}
	parts := strings.Split(strings.Trim(h.URL.Path, "/"), "/")
	switch {
	case parts[0] == "api" && len(parts) > 2:
		parts = parts[2:]
	case parts[0] == "apis" && len(parts) == 3:
		r.API = parts[1] + "/" + parts[2]
		return r
	case parts[0] == "apis" && len(parts) > 3:
		r.API, parts = parts[1]+"/"+parts[2], parts[3:]
	default:
		return r
	}
	if parts[0] == "namespaces" && len(parts) > 2 && parts[2] != "status" && parts[2] != "finalize" {
		r.Namespace, parts = parts[1], parts[2:]
	}
	r.Resource = parts[0]
	if len(parts) > 1 {
		r.Name = parts[1]
	}
	if len(parts) > 2 {
		r.Resource += "/" + parts[2]
	}

	r.setVerb(h.Method)
	return r
}

func (r *Request) setVerb(method string) {
	switch {
	case method == http.MethodPost:
		r.Verb = "create"
		if object, err := meta.Accessor(r.Object()); err == nil && r.Name == "" {
			r.Name = object.GetName()
		}
	case method == http.MethodPut:
		r.Verb = "update"
	case method == http.MethodDelete && r.Name == "":
		r.Verb = "deletecollection"
	case r.Query.Get("watch") == "true" || r.Query.Get("watch") == "1":
		r.Verb = "watch"
	case method == http.MethodGet && r.Name == "":
		r.Verb = "list"
	}
}
