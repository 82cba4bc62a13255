package app

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"

	dto "github.com/prometheus/client_model/go"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // logs in as kubectl does
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/component-base/metrics/legacyregistry"
	_ "k8s.io/component-base/metrics/prometheus/restclient" // counts client-go's requests in legacyregistry

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
)

const serviceAccountNamespace = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"

// api makes clients that share one connection to the API server.
type api struct {
	config *rest.Config
	http   *http.Client
	// updater is part of http.
	updater *cluster.Updater
	// namespace is Outrigger's own. leaseNamespace follows upstream's rule, which ignores the kubeconfig.
	namespace, leaseNamespace string
}

func connectAPI(o *options, version string) (*api, error) {
	config, contextNamespace, err := loadConfig(o)
	if err != nil {
		return nil, err
	}
	config.UserAgent = "outrigger/" + strings.Trim(version, "()")
	config.ContentType = runtime.ContentTypeProtobuf
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	config.QPS, config.Burst = cmp.Or(o.api.qps, unlimited), o.api.burst
	// Unpacking lists would cost more CPU than sending them does inside a cluster.
	config.DisableCompression = true
	updater := &cluster.Updater{}
	config.Wrap(updater.Wrap)
	client, err := rest.HTTPClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("--kubeconfig: %w", err)
	}
	mounted, _ := os.ReadFile(serviceAccountNamespace)
	pod := cmp.Or(os.Getenv("POD_NAMESPACE"), strings.TrimSpace(string(mounted)))
	a := &api{
		config: config, http: client, updater: updater,
		namespace:      cmp.Or(o.journal.namespace, pod, contextNamespace, metav1.NamespaceDefault),
		leaseNamespace: cmp.Or(o.election.namespace, pod, metav1.NamespaceDefault),
	}
	if _, err := kubernetes.NewForConfigAndClient(config, client); err != nil {
		return nil, fmt.Errorf("--kubeconfig: %w", err)
	}
	return a, nil
}

func loadConfig(o *options) (config *rest.Config, namespace string, err error) {
	rules, origin := &clientcmd.ClientConfigLoadingRules{ExplicitPath: o.api.kubeconfig}, "--kubeconfig"
	if list := os.Getenv("KUBECONFIG"); list != "" {
		rules, origin = &clientcmd.ClientConfigLoadingRules{Precedence: filepath.SplitList(list)}, "KUBECONFIG"
	} else if o.api.kubeconfig == "" && o.api.master == "" {
		if config, err = rest.InClusterConfig(); errors.Is(err, rest.ErrNotInCluster) {
			err = errors.New("not running in a cluster; pass --kubeconfig")
		}
		return config, "", err
	}
	overrides := &clientcmd.ConfigOverrides{}
	overrides.ClusterInfo.Server = o.api.master
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, overrides)
	if config, err = loader.ClientConfig(); err != nil {
		return nil, "", fmt.Errorf("%s: %w", origin, err)
	}
	namespace, _, _ = loader.Namespace()
	return config, namespace, nil
}

// unlimited is the rate that switches client-go's limiter off.
const unlimited = -1

// client returns a client with a rate limit of its own.
func (a *api) client(qps float32, burst int) kubernetes.Interface {
	config := *a.config
	config.QPS, config.Burst = qps, burst
	client, _ := kubernetes.NewForConfigAndClient(&config, a.http) // connectAPI has tried this configuration
	return client
}

// limited returns a client with a budget of --kube-api-qps to itself.
func (a *api) limited() kubernetes.Interface { return a.client(a.config.QPS, a.config.Burst) }

// gatherClientMetrics leaves out the rest of Kubernetes' registry, which repeats the process's own metrics.
func gatherClientMetrics() ([]*dto.MetricFamily, error) {
	families, err := legacyregistry.DefaultGatherer.Gather()
	isOther := func(family *dto.MetricFamily) bool { return !strings.HasPrefix(family.GetName(), "rest_client_") }
	return slices.DeleteFunc(families, isOther), err
}
