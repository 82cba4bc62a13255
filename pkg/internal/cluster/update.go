package cluster

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync/atomic"

	jsonpatch "gopkg.in/evanphx/json-patch.v4"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/apimachinery/pkg/util/strategicpatch"
	"k8s.io/client-go/kubernetes/scheme"
)

// updateTries bounds the updates for one patch, while others keep changing the object.
const updateTries = 5

// Updater makes do with get and update where RBAC allows no patch, as that of upstream's older releases does. It sits below
// the clients, so no role knows of it. It does what the API server does for a patch: it reads the whole object, applies the
// patch, and stores the result unless the object has changed meanwhile. The zero value changes no request.
type Updater struct {
	resources atomic.Pointer[sets.Set[string]]
}

// Use has it serve the resources that need it.
func (u *Updater) Use(access Access) { u.resources.Store(&access.updated) }

// Wrap is for rest.Config.
func (u *Updater) Wrap(next http.RoundTripper) http.RoundTripper { return updatingTransport{u, next} }

// objectPath returns the path from which to read the object of a patch, or "" if the request is to be sent as it is.
func (u *Updater) objectPath(request *http.Request) string {
	resources := u.resources.Load()
	if request.Method != http.MethodPatch || resources == nil {
		return ""
	}
	path := request.URL.Path
	parts := strings.Split(path, "/")
	switch last := len(parts) - 1; {
	case last < 2:
	case resources.Has(parts[last-2] + "/" + parts[last]):
		return strings.Join(parts[:last], "/")
	case resources.Has(parts[last-1]):
		return path
	}
	return ""
}

type updatingTransport struct {
	updater *Updater
	next    http.RoundTripper
}

// WrappedRoundTripper lets client-go reach the connections.
func (t updatingTransport) WrappedRoundTripper() http.RoundTripper { return t.next }

// RoundTrip implements http.RoundTripper.
func (t updatingTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	path := t.updater.objectPath(request)
	if path == "" {
		return t.next.RoundTrip(request)
	}
	patch, err := readAndClose(request.Body)
	if err != nil {
		return nil, err
	}
	for try := 1; ; try++ {
		response, raced, err := t.update(request, path, patch)
		switch {
		case err != nil:
			return nil, err
		case response.StatusCode == http.StatusForbidden:
			// The rules may have been changed to allow the patch instead.
			_ = response.Body.Close()
			return t.next.RoundTrip(reissue(request, http.MethodPatch, patch))
		case !raced || try == updateTries:
			return response, nil
		}
		_ = response.Body.Close()
	}
}

// update makes one try. Raced says that it failed for a change since its own read, and not for a condition of the patch.
func (t updatingTransport) update(request *http.Request, path string, patch []byte) (_ *http.Response, raced bool, _ error) {
	get := reissue(request, http.MethodGet, nil)
	get.URL.Path, get.URL.RawPath, get.URL.RawQuery = path, "", ""
	get.Header.Set("Accept", runtime.ContentTypeJSON)
	response, err := t.next.RoundTrip(get)
	if err != nil || response.StatusCode != http.StatusOK {
		return response, false, err
	}
	stored, err := readAndClose(response.Body)
	if err != nil {
		return nil, false, err
	}
	var before, after metav1.PartialObjectMetadata
	if err := json.Unmarshal(stored, &before); err != nil {
		return nil, false, err
	}
	patched, err := applyPatch(stored, before.TypeMeta, types.PatchType(request.Header.Get("Content-Type")), patch)
	if err == nil {
		err = json.Unmarshal(patched, &after)
	}
	if err != nil {
		return refuse(request, err), false, nil
	}
	// The result has the version and the UID that the patch demands, or else those that were read. The API server checks both.
	put := reissue(request, http.MethodPut, patched)
	put.Header.Set("Content-Type", runtime.ContentTypeJSON)
	if response, err = t.next.RoundTrip(put); err != nil {
		return nil, false, err
	}
	metConditions := after.ResourceVersion == before.ResourceVersion && after.UID == before.UID
	return response, metConditions && response.StatusCode == http.StatusConflict, nil
}

// applyPatch works on JSON, so that it keeps the fields which this release does not know.
func applyPatch(object []byte, of metav1.TypeMeta, kind types.PatchType, patch []byte) ([]byte, error) {
	switch kind {
	case types.MergePatchType:
		return jsonpatch.MergePatch(object, patch)
	case types.JSONPatchType:
		operations, err := jsonpatch.DecodePatch(patch)
		if err != nil {
			return nil, err
		}
		return operations.Apply(object)
	case types.StrategicMergePatchType:
		typed, err := scheme.Scheme.New(of.GroupVersionKind())
		if err != nil {
			return nil, err
		}
		return strategicpatch.StrategicMergePatch(object, patch, typed)
	default:
		return nil, fmt.Errorf("a patch of the type %s needs the verb patch", kind)
	}
}

// reissue returns a request with the same address, credentials and context.
func reissue(request *http.Request, method string, body []byte) *http.Request {
	again := request.Clone(request.Context())
	again.Method, again.ContentLength = method, int64(len(body))
	again.Body, again.GetBody = nil, nil
	if body != nil {
		again.Body = io.NopCloser(bytes.NewReader(body))
		again.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
	}
	return again
}

// refuse answers as the API server does for a patch that does not apply.
func refuse(request *http.Request, cause error) *http.Response {
	return &http.Response{
		Request: request, StatusCode: http.StatusUnprocessableEntity,
		Header: http.Header{"Content-Type": {"text/plain"}}, Body: io.NopCloser(strings.NewReader(cause.Error())),
	}
}

func readAndClose(body io.ReadCloser) ([]byte, error) {
	defer body.Close()
	return io.ReadAll(body)
}
