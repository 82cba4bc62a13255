// Package app is the sidecar: its flags, its HTTP endpoint, and the order in which it starts and stops. It names no role.
package app

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/KimMachineGun/automemlimit/memlimit"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/spf13/pflag"
	"k8s.io/apimachinery/pkg/util/rand"
	"k8s.io/component-base/featuregate"
	logsapi "k8s.io/component-base/logs/api/v1"
	_ "k8s.io/component-base/logs/json/register" // --logging-format=json
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/queue"
	"github.com/csi-outrigger/outrigger/pkg/internal/roles"
	"github.com/csi-outrigger/outrigger/pkg/internal/syncx"
	"github.com/csi-outrigger/outrigger/pkg/internal/translate"
)

// Run is the sidecar with the given arguments. It returns nil after ctx has ended
// and it has stopped in good order, and an error only for a mistake that a restart
// would not mend: outages of the API server or the driver are waited out. Help and
// the version go to stdout; an empty version is taken from the build.
//
// In a program with the name of one of upstream's sidecars, --controllers defaults to that one's job.
//
// Run sets up the process's logging, so it can be called only once.
func Run(ctx context.Context, args []string, version string, stdout io.Writer) error {
	if info, ok := debug.ReadBuildInfo(); ok {
		version = cmp.Or(version, info.Main.Version)
	}
	specs := roles.All()
	if err := specs.Validate(); err != nil {
		return err
	}
	o, err := parseOptions(specs, filepath.Base(os.Args[0]), args)
	switch {
	case errors.Is(err, pflag.ErrHelp):
		_, err = fmt.Fprint(stdout, usage, o.flags.FlagUsagesWrapped(120))
		return err
	case err != nil:
		return err
	case o.version:
		_, err = fmt.Fprintln(stdout, "outrigger", version)
		return err
	}
	if err := setUpLogging(o); err != nil {
		return err
	}
	defer klog.Flush()
	setUpRuntime(o)

	p, err := newProcess(o, version)
	if err != nil {
		return err
	}
	if p.connection != nil {
		defer p.connection.Close()
	}
	if err := p.run(ctx); ctx.Err() == nil {
		return err
	}
	return nil
}

// setUpLogging puts the logging flags into effect, and logs the warnings about the command line.
func setUpLogging(o *options) error {
	logGates := featuregate.NewFeatureGate()
	if err := logsapi.AddFeatureGates(logGates); err != nil {
		return err
	}
	// Never off: a context's logger is what keeps Secrets out of client-go's log.
	values := map[string]bool{string(logsapi.ContextualLogging): true}
	for _, gate := range loggingGates() {
		values[gate.Name] = o.gates.given.Enabled(gate)
	}
	if err := logGates.SetFromMap(values); err != nil {
		return err
	}
	if err := logsapi.ValidateAndApply(o.logging, logGates); err != nil {
		// Its errors name fields of a configuration file.
		asFlags := strings.NewReplacer("format:", "--logging-format:", "vmodule", "--vmodule", "verbosity:", "-v:", "\n", " ")
		return errors.New(asFlags.Replace(err.Error()))
	}
	for _, warning := range o.flags.Warnings() {
		klog.Warning("WARNING: " + warning) // the word is for JSON logs, which have no such level
	}
	return nil
}

// setUpRuntime sets what the variables GOGC, GOMEMLIMIT and GOMAXPROCS have not.
func setUpRuntime(o *options) {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(50) // a large heap is mostly encoded objects, so a collection is cheap
	}
	// The rest of the container's limit is for the binary and the stacks.
	if _, err := memlimit.Set(memlimit.WithRatio(0.8), memlimit.WithLogger(slog.New(slog.DiscardHandler))); err != nil {
		klog.Background().V(2).Info("Found no memory limit", "reason", err.Error())
	}
	switch {
	case o.automaxprocs:
		runtime.SetDefaultGOMAXPROCS()
	case os.Getenv("GOMAXPROCS") == "":
		// The work is thousands of short waits, and a second thread spends more CPU looking
		// for some than doing it. One can serve more volumes a second than an API server can.
		runtime.GOMAXPROCS(1)
	}
}

// process serves the HTTP endpoints, and runs one sidecar after the other.
type process struct {
	lasting
	metrics *prometheus.Registry
	// current is nil until the driver has answered.
	current atomic.Pointer[sidecar]
}

// lasting is what a sidecar needs that outlives a restart of the roles.
type lasting struct {
	options           *options
	version, identity string
	queues            *queue.Metrics
	// api and connection are nil if no role runs.
	api        *api
	connection *driver.Connection
	services   *services
}

func newProcess(o *options, version string) (p *process, err error) {
	host, _ := os.Hostname()
	// Two hostNetwork replicas on one node share a host name.
	identity := strings.ReplaceAll(host, ".", "-") + "-outrigger-" + rand.String(8)
	p = &process{lasting: lasting{options: o, version: version, identity: identity}, metrics: prometheus.NewRegistry()}
	p.queues = queue.NewMetrics(p.metrics)
	build := prometheus.GaugeOpts{Name: "outrigger_build_info", Help: "Always 1.", ConstLabels: prometheus.Labels{"version": version}}
	p.metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}),
		prometheus.NewGaugeFunc(build, func() float64 { return 1 }))
	if o.runsNoRole() {
		return p, nil
	}
	if p.api, err = connectAPI(o, version); err != nil {
		return nil, err
	}
	p.connection, err = driver.New(driver.Config{
		Socket: o.driver.socket, Limits: o.driver.limits, MaxLogLength: o.driver.maxLogLength, Registry: p.metrics,
		Timeout: o.longestTimeout(), HangGrace: o.election.driverGrace,
		Migratable: func(name string) bool { return translate.InTreePlugin(name) != "" },
	})
	return p, err
}

func (p *process) run(ctx context.Context) error {
	p.services = newServices(ctx)
	defer p.services.stop()
	if err := cmp.Or(p.serveHTTP(), p.serveLiveness()); err != nil {
		return err
	}
	if p.options.runsNoRole() {
		klog.FromContext(ctx).Info("Ready", "version", p.version, "liveness", p.options.liveness.endpoint)
		<-ctx.Done()
		return nil
	}
	if err := p.connection.Connect(ctx); err != nil {
		return err
	}
	p.services.run(p.connection.Watch)
	p.services.run(p.connection.ProbeRegularly)
	for restarted := false; ctx.Err() == nil; restarted = true {
		s := &sidecar{lasting: p.lasting, driver: p.connection.Latest(), registry: prometheus.NewRegistry(), restarted: restarted}
		p.current.Store(s)
		if err := s.runUntilOutdated(ctx); err != nil {
			return err
		}
	}
	return nil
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
		syncx.Sleep(ctx, queue.Backoff{Start: 200 * time.Millisecond, Max: 2 * time.Second}.Delay(failures))
	}
}

// services are goroutines that serve the roles, and so stop after them.
type services struct {
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	// held counts the reasons for which new services must wait.
	held sync.WaitGroup
}

// newServices takes the values of ctx, and not its end.
func newServices(ctx context.Context) *services {
	s := &services{}
	s.ctx, s.cancel = context.WithCancel(context.WithoutCancel(ctx))
	return s
}

func (s *services) run(service func(context.Context)) {
	s.running.Go(func() {
		s.held.Wait()
		service(s.ctx)
	})
}

// hold has the services that are run from now on wait for release.
func (s *services) hold() (release func()) {
	s.held.Add(1)
	return s.held.Done
}

func (s *services) stop() {
	s.cancel()
	s.running.Wait()
}
