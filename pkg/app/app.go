// Package app is the sidecar: its options, its wiring, and the order in which it starts and stops.
package app

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/spf13/pflag"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/cluster"
	"github.com/csi-outrigger/outrigger/pkg/internal/controller/recycle"
	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/leader"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/report"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// Run is the sidecar with the given arguments. It returns nil after ctx has ended
// and it has stopped in good order, and an error only for a mistake that a restart
// would not mend: outages of the API server or the driver are waited out. Help and
// the version go to stdout; an empty version is taken from the build.
//
// Run sets up the process's logging, so it can be called only once.
func Run(ctx context.Context, args []string, version string, stdout io.Writer) error {
	if info, ok := debug.ReadBuildInfo(); ok {
		version = cmp.Or(version, info.Main.Version)
	}
	o, err := parseOptions(args)
	switch {
	case errors.Is(err, pflag.ErrHelp):
		_, err = fmt.Fprintf(stdout, "Outrigger provisions, attaches, detaches and deletes the volumes of a CSI driver.\n\nUsage: outrigger [flags]\n\n%s", o.flags.FlagUsagesWrapped(120))
		return err
	case err != nil:
		return err
	case o.version:
		_, err = fmt.Fprintln(stdout, "outrigger", version)
		return err
	}
	if err := setUpProcess(o); err != nil {
		return err
	}
	defer klog.Flush()

	s, err := newSidecar(o, version)
	if err != nil {
		return err
	}
	defer s.driver.Close()
	if err := s.run(ctx); ctx.Err() == nil {
		return err
	}
	return nil
}

// sidecar holds what outlives the roles' terms.
type sidecar struct {
	*options
	version, identity string
	registry          *prometheus.Registry
	queues            *queue.Metrics
	api               *api
	driver            *driver.Driver
	wipeTemplate      *corev1.Pod

	// Set during the start.
	grants  grants
	cluster *cluster.Cluster
	events  *report.Events
	leaders atomic.Pointer[leader.Set] // nil until the caches are loaded
}

func newSidecar(o *options, version string) (s *sidecar, err error) {
	host, _ := os.Hostname()
	// Two hostNetwork replicas on one node share a host name.
	identity := strings.ReplaceAll(host, ".", "-") + "-outrigger-" + rand.String(8)
	s = &sidecar{options: o, version: version, identity: identity, registry: prometheus.NewRegistry()}
	s.queues = queue.NewMetrics(s.registry)
	s.registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		prometheus.NewGaugeFunc(prometheus.GaugeOpts{Name: "outrigger_build_info", Help: "Always 1.", ConstLabels: prometheus.Labels{"version": version}}, func() float64 { return 1 }))
	if o.recycler.template != "" {
		if s.wipeTemplate, err = recycle.LoadTemplate(o.recycler.template); err != nil {
			return nil, fmt.Errorf("--recycler-pod-template: %w", err)
		}
	}
	if s.api, err = connectAPI(o, version); err != nil {
		return nil, err
	}
	s.driver, err = driver.New(driver.Config{
		Socket: o.socket, Limits: o.limits, MaxLogLength: o.maxLogLength, Registry: s.registry,
		Timeout:    max(o.provisioner.timeout, o.attacher.timeout),
		Migratable: func(name string) bool { return translate.InTreePlugin(name) != "" },
	})
	return s, err
}

func (s *sidecar) run(ctx context.Context) error {
	// These serve the roles, so they stop after them.
	background, stop := context.WithCancel(context.WithoutCancel(ctx))
	var services sync.WaitGroup
	defer services.Wait()
	defer stop()

	if err := s.serveHTTP(background, &services); err != nil {
		return err
	}
	if err := s.driver.Connect(ctx); err != nil {
		return err
	}
	services.Go(func() { s.driver.Watch(background) })
	scope, err := s.scope(ctx)
	if err != nil {
		return err
	}
	if err := s.checkAccess(ctx, scope); err != nil {
		return err
	}

	shared := s.api.limited()
	s.cluster = cluster.New(shared, cluster.NewSecrets(shared.CoreV1(), s.secretTTL), scope, s.needs())
	s.events = report.NewEvents(s.api.limited().CoreV1(), s.driver.Name+"_outrigger", s.identity)
	leaders, err := s.elect(ctx)
	if err != nil {
		return err
	}
	leaders.Survey(ctx)
	services.Go(func() { s.cluster.Run(background) })
	services.Go(func() { s.events.Run(background) })
	if err := s.cluster.WaitLoaded(ctx); err != nil {
		return err
	}
	settleRuntime(s.options)
	services.Go(func() { releaseMemory(background) })
	s.leaders.Store(leaders)
	klog.FromContext(ctx).Info("Ready", "version", s.version, "driver", s.driver.Name, "roles", s.controllers, "identity", s.identity)
	leaders.Run(ctx)

	flush, cancel := context.WithTimeout(background, time.Second)
	defer cancel()
	s.events.Flush(flush)
	return nil
}

func (s *sidecar) scope(ctx context.Context) (cluster.Scope, error) {
	name := s.driver.Name
	scope := cluster.Scope{
		Driver: name, InTree: translate.InTreePlugin(name),
		Handle: func(pv *corev1.PersistentVolume) string { return translate.Handle(pv, name) },
	}
	if !s.nodeDeployment {
		return scope, nil
	}
	scope.Node = os.Getenv("NODE_NAME")
	err := persist(ctx, "Cannot ask the driver about its node", func() (err error) {
		scope.Topology, err = driver.Client{Driver: s.driver, Timeout: s.provisioner.timeout}.NodeTopology(ctx)
		return err
	})
	if err == nil && (len(scope.Topology) == 0 || !s.topology()) {
		// Every node would take every PV for its own, and "not found here" for "deleted".
		return scope, errors.New("--node-deployment needs the Topology gate and a driver that reports its node's topology; without them no node can tell its own volumes")
	}
	return scope, err
}

// persist repeats a step of the start until it works or ctx ends.
func persist(ctx context.Context, what string, step func() error) error {
	for failures := 1; ; failures++ {
		err := step()
		if err == nil || ctx.Err() != nil {
			return err
		}
		if failures%10 == 1 {
			klog.FromContext(ctx).Error(err, what+"; still trying")
		}
		queue.Sleep(ctx, queue.Backoff{Start: 200 * time.Millisecond, Max: 2 * time.Second}.Delay(failures))
	}
}
