package datasource

import (
	"net/http"
	"sync/atomic"
	"testing"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
	"github.com/csi-outrigger/outrigger/test/fakeapi"
)

func TestImportsShareAListOfContentsThatHasThem(t *testing.T) {
	w := newWorld(translate.KindSnapshot)
	api := w.serve(t)
	var lists atomic.Int32
	api.Intercept(func(r fakeapi.Request) *apierrors.StatusError {
		if r.Method == http.MethodGet && r.Resource == "volumesnapshotcontents" && r.Name == "" {
			lists.Add(1)
		}
		return nil
	})
	w.resolver.Cluster = cluster.New(api.Client, nil, cluster.Scope{})
	expectPlace := func(content, handle, want string, wantLists int32) {
		t.Helper()
		source := Resolved{Source: translate.Source{Kind: translate.KindSnapshot, Handle: handle}, Content: content, isImport: true}
		place, err := w.resolver.FindPlace(t.Context(), source, false)
		if err != nil || place.String() != want || lists.Load() != wantLists {
			t.Errorf("%s: got %q, %v after %d lists, want %q after %d", content, place, err, lists.Load(), want, wantLists)
		}
	}
	for range 3 {
		expectPlace("content", "snapshot-handle", "", 1)
	}

	original := w.content.DeepCopy()
	set(original, "status", "snapshotHandle", "later")
	imported := original.DeepCopy()
	imported.SetName("imported")
	original.SetName("original")
	original.SetAnnotations(map[string]string{wellknown.AnnTopology: "zone=a"})
	api.Put(original, imported)
	expectPlace("imported", "later", "zone=a", 2)
	expectPlace("content", "snapshot-handle", "", 2)
}
