package recycle

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"path"
	"testing"
	"time"

	"go.uber.org/goleak"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/wellknown"
)

func TestADeposedRecyclerWritesNothingAndLeavesNoGoroutine(t *testing.T) {
	defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
	// The API server holds one pod whose PV is gone, which a leader would delete.
	lists := map[string]string{
		"persistentvolumeclaims": `"kind": "PersistentVolumeClaimList"`,
		"pods": fmt.Sprintf(`"kind": "PodList", "items": [{"metadata": {"namespace": %q, "name": %q, "resourceVersion": "1", "annotations": {%q: "gone"}}}]`,
			namespace, scratchName("gone"), wellknown.AnnRecycledVolume),
	}
	api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch w.Header().Set("Content-Type", "application/json"); {
		case r.Method != http.MethodGet:
			t.Errorf("it sent %s %s", r.Method, r.URL)
		case r.URL.Query().Has("watch"):
			<-r.Context().Done()
		default:
			fmt.Fprintf(w, `{"apiVersion": "v1", %s}`, lists[path.Base(r.URL.Path)])
		}
	}))
	defer api.Close()

	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	cfg, client := config(), kubernetes.NewForConfigOrDie(&rest.Config{Host: api.URL})
	cfg.Cluster = cluster.New(client, nil, cfg.Cluster.Scope, cluster.Needs{})
	cfg.Report = report.Config{Cluster: cfg.Cluster, Events: report.NewEvents(client.CoreV1(), "test", "test"), WriteStatus: true}
	cfg.Backoff = queue.Backoff{Start: time.Millisecond, Max: time.Millisecond}
	asked := 0
	cfg.Fence = func() error {
		if asked++; asked == 2 {
			stop()
		}
		return errors.New("deposed")
	}
	Run(ctx, ctx, cfg)
	if asked < 2 {
		t.Errorf("the fence was asked %d times", asked)
	}
}
