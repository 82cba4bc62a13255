package proxy_test

import (
	"net/http"
	"os"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	typedcorev1 "k8s.io/client-go/kubernetes/typed/core/v1"
	"k8s.io/client-go/rest"

	"github.com/csi-outrigger/outrigger/test/internal/harness"
	"github.com/csi-outrigger/outrigger/test/internal/proxy"
)

var cluster = harness.Share(harness.Options{})

func TestMain(m *testing.M) { os.Exit(cluster.Main(m)) }

func proxied(t *testing.T) (*harness.Scenario, *proxy.Proxy, typedcorev1.ConfigMapInterface) {
	s := cluster.Scenario(t, harness.Setup{})
	p := s.NewProxy()
	config := rest.CopyConfig(s.Cluster.Config)
	config.Host, config.CAData = p.URL, p.CA
	return s, p, kubernetes.NewForConfigOrDie(config).CoreV1().ConfigMaps(s.Namespace)
}

func TestAFailedRequestIsCarriedOutOnlyIfItsFaultComesAfterTheServer(t *testing.T) {
	s, p, client := proxied(t)
	for name, c := range map[string]struct {
		fault proxy.Fault
		done  bool
	}{
		"drop":         {proxy.Fault{Drop: true}, false},
		"status":       {proxy.Fault{Status: http.StatusInternalServerError}, false},
		"reply-lost":   {proxy.Fault{LoseReply: true}, true},
		"status-after": {proxy.Fault{StatusAfter: http.StatusGatewayTimeout}, true},
	} {
		c.fault.Verb, c.fault.Resource = "create", "configmaps"
		c.fault.Match = func(r proxy.Request) bool { return r.Name == name && r.Namespace == s.Namespace }
		p.Inject(c.fault)
		object := &corev1.ConfigMap{ObjectMeta: s.Meta(name)}
		if _, err := client.Create(s.Ctx, object, metav1.CreateOptions{}); err == nil || s.Get(object) != c.done {
			t.Errorf("%s: error %v, exists %t", name, err, s.Get(object))
		}
	}
	if got := p.Requests("create", "configmaps"); len(got) != 4 {
		t.Errorf("recorded %v, want four requests", got)
	}
}

func TestAPausedWatchLosesNoEvent(t *testing.T) {
	s, p, client := proxied(t)
	watch, err := client.Watch(s.Ctx, metav1.ListOptions{ResourceVersion: "0"})
	s.Must(err)
	defer watch.Stop()
	resume := p.PauseWatch("configmaps")
	s.Create(&corev1.ConfigMap{ObjectMeta: s.Meta("held")})
	select {
	case event := <-watch.ResultChan():
		t.Fatalf("got %v during the pause", event)
	case <-time.After(500 * time.Millisecond):
	}
	resume()
	if got, ok := (<-watch.ResultChan()).Object.(*corev1.ConfigMap); !ok || got.Name != "held" {
		t.Fatalf("got %v, want the held event", got)
	}
}

func TestNothingPassesDuringAnOutage(t *testing.T) {
	s, p, client := proxied(t)
	end := p.Outage()
	if err := client.Delete(s.Ctx, "absent", metav1.DeleteOptions{}); err == nil || apierrors.IsNotFound(err) {
		t.Fatalf("got %v, want a broken connection", err)
	}
	end()
	if err := client.Delete(s.Ctx, "absent", metav1.DeleteOptions{}); !apierrors.IsNotFound(err) {
		t.Fatalf("got %v, want the API server's answer", err)
	}
}
