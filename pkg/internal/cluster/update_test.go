package cluster

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
)

// scriptedAPI serves one PV, whose version grows with each read, and answers writes with the given codes in turn.
type scriptedAPI struct {
	codes    []int
	reads    int
	requests []string
}

func volumeJSON(finalizers string, version int, uid string) string {
	const form = `{"apiVersion":"v1","kind":"PersistentVolume","metadata":{"finalizers":[%s],"resourceVersion":"%d","uid":%q},"newField":1}`
	return fmt.Sprintf(form, finalizers, version, uid)
}

func (a *scriptedAPI) RoundTrip(request *http.Request) (*http.Response, error) {
	line := request.Method + " " + strings.TrimPrefix(request.URL.Path, "/api/v1/persistentvolumes/")
	code := http.StatusOK
	if request.Method == http.MethodGet {
		a.reads++
	} else {
		code, a.codes = a.codes[0], a.codes[1:]
	}
	if request.Method == http.MethodPut {
		body, _ := io.ReadAll(request.Body)
		line += " " + string(body)
	}
	a.requests = append(a.requests, line)
	return &http.Response{StatusCode: code, Body: io.NopCloser(strings.NewReader(volumeJSON(`"a","b"`, a.reads, "u")))}, nil
}

func TestAnUpdateInPlaceOfAPatchHasItsConditionsAndKeepsTheRestOfTheObject(t *testing.T) {
	const strategic, release = types.StrategicMergePatchType, `{"metadata":{"$deleteFromPrimitiveList/finalizers":["a"]}}`
	put := func(path, finalizers string, version int, uid string) string {
		return "PUT " + path + " " + volumeJSON(finalizers, version, uid)
	}
	for name, c := range map[string]struct {
		resource, path string
		kind           types.PatchType
		patch          string
		codes          []int
		want           []string
		wantCode       int
	}{
		"a race is tried again": {
			"persistentvolumes", "pv", strategic, release, []int{409, 200},
			[]string{"GET pv", put("pv", `"b"`, 1, "u"), "GET pv", put("pv", `"b"`, 2, "u")}, 200,
		},
		"an older version is not": {
			"persistentvolumes/status", "pv/status", types.MergePatchType, `{"metadata":{"resourceVersion":"0"}}`, []int{409},
			[]string{"GET pv", put("pv/status", `"a","b"`, 0, "u")}, 409,
		},
		"nor is another UID": {
			"persistentvolumes", "pv", strategic, `{"metadata":{"uid":"old"}}`, []int{409},
			[]string{"GET pv", put("pv", `"a","b"`, 1, "old")}, 409,
		},
		"a failed test writes nothing": {
			"persistentvolumes", "pv", types.JSONPatchType, `[{"op":"test","path":"/metadata/uid","value":"old"}]`, nil, []string{"GET pv"}, 422,
		},
		"the rules have changed": {
			"persistentvolumes", "pv", strategic, release, []int{403, 200}, []string{"GET pv", put("pv", `"b"`, 1, "u"), "PATCH pv"}, 200,
		},
		"only the status needs it": {"persistentvolumes/status", "pv", strategic, release, []int{200}, []string{"PATCH pv"}, 200},
		"only the object needs it": {"persistentvolumes", "pv/status", strategic, release, []int{200}, []string{"PATCH pv/status"}, 200},
	} {
		t.Run(name, func(t *testing.T) {
			api, updater := &scriptedAPI{codes: c.codes}, &Updater{}
			updater.Use(Access{updated: sets.New(c.resource)})
			path := "/api/v1/persistentvolumes/" + c.path
			request, _ := http.NewRequestWithContext(t.Context(), http.MethodPatch, path, strings.NewReader(c.patch))
			request.Header.Set("Content-Type", string(c.kind))
			response, err := updater.Wrap(api).RoundTrip(request)
			if err != nil {
				t.Fatal(err)
			}
			defer response.Body.Close()
			if diff := cmp.Diff(c.want, api.requests); diff != "" || response.StatusCode != c.wantCode {
				t.Errorf("got the code %d, want %d; the requests (-want +got):\n%s", response.StatusCode, c.wantCode, diff)
			}
		})
	}
}
