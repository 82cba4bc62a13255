package app

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/pprof"
	"os"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	dto "github.com/prometheus/client_model/go"
	"k8s.io/klog/v2"

	"github.com/csi-outrigger/outrigger/pkg/internal/driver"
	"github.com/csi-outrigger/outrigger/pkg/internal/role"
)

const (
	pathLive     = "/healthz"
	pathReady    = "/readyz"
	pathElection = "/healthz/leader-election"
	pathProfiles = "/debug/pprof/"
)

// serveHTTP serves metrics and health checks until the services stop, if there is an endpoint.
func (p *process) serveHTTP() error {
	mux := http.NewServeMux()
	// Live means only that: a restart mends neither the API server nor the driver.
	mux.Handle(pathLive, check(func() error { return nil }))
	mux.HandleFunc(pathReady, p.serveReady)
	mux.Handle(pathElection, check(p.checkElection))
	if p.options.http.pprof {
		mux.HandleFunc(pathProfiles, pprof.Index)
		mux.HandleFunc(pathProfiles+"profile", pprof.Profile)
		mux.HandleFunc(pathProfiles+"symbol", pprof.Symbol)
		mux.HandleFunc(pathProfiles+"trace", pprof.Trace)
		mux.HandleFunc(pathProfiles+"cmdline", pprof.Cmdline)
	}
	return p.serve("--http-endpoint", cmp.Or(p.options.http.endpoint, p.options.http.metricsAddress), mux)
}

// serve adds the metrics to mux. It does nothing without an address. No volume waits for a port: on the host's
// network the last pod may still have it, so it is bound again in the background.
func (p *process) serve(flag, address string, mux *http.ServeMux) error {
	if address == "" {
		return nil
	}
	listener, err := net.Listen("tcp", address)
	if cannotBind := errors.As(err, new(*os.SyscallError)); err != nil && !cannotBind {
		return fmt.Errorf("%s: %w", flag, err)
	}
	mux.Handle(p.options.http.metricsPath, promhttp.HandlerFor(prometheus.GathererFunc(p.gather), promhttp.HandlerOpts{}))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(p.services.ctx, func() { _ = server.Close() })
	bindAndServe := func() (err error) {
		if listener == nil {
			if listener, err = net.Listen("tcp", address); err != nil {
				return err
			}
		}
		err, listener = server.Serve(listener), nil
		return err
	}
	// Serve returns only with an error, so this ends with the services.
	p.services.run(func(ctx context.Context) { _ = persist(ctx, "Cannot listen on "+flag, bindAndServe) })
	return nil
}

// gather returns the process's metrics and those of the present roles. `make generate` copies client-go's to docs/metrics.md:
//
//   - `rest_client_*` (`host`, and `method` and `code` or `verb`): Requests to the API server: their number, time and size.
func (p *process) gather() ([]*dto.MetricFamily, error) {
	registries := prometheus.Gatherers{p.metrics, prometheus.GathererFunc(gatherClientMetrics)}
	if s := p.current.Load(); s != nil {
		registries = append(registries, s.registry)
	}
	return registries.Gather()
}

// serveReady follows its verdict with a line for each role that is off while others run.
func (p *process) serveReady(w http.ResponseWriter, r *http.Request) {
	check(p.checkReady).ServeHTTP(w, r)
	if s := p.current.Load(); s != nil && s.leaders.Load() != nil && len(s.roles) > 0 {
		for _, cause := range s.whyOff() {
			_, _ = fmt.Fprint(w, "\n", cause)
		}
	}
}

func (p *process) checkReady() error {
	if p.options.runsNoRole() {
		return p.checkDriver()
	}
	if s := p.current.Load(); s != nil {
		return s.ready()
	}
	return cmp.Or(p.connection.Ready(), errors.New("starting"))
}

func (p *process) checkElection() error {
	s := p.current.Load()
	if s == nil || s.leaders.Load() == nil {
		return nil
	}
	return s.leaders.Load().Check()
}

func check(healthy func() error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if err := healthy(); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		_, _ = io.WriteString(w, "ok")
	})
}

// livenessOptions are for the listener that stands in for livenessprobe. It is one of its own, because its
// /healthz restarts the driver, and that of --http-endpoint restarts Outrigger.
type livenessOptions struct {
	endpoint string
	port     int
	timeout  time.Duration
}

func (o *livenessOptions) bind(f *role.Flags) {
	f.StringVar(&o.endpoint, "liveness-endpoint", "", "The address whose /healthz probes the driver, such as :9808. None by default.")
	f.IntVar(&o.port, "health-port", 0, "The same as --liveness-endpoint with this port on all addresses.")
	f.DurationVar(&o.timeout, "probe-timeout", 3*time.Second, "Time limit of that probe.")
	f.Positive("probe-timeout")
	f.Check(o.check)
}

func (o *livenessOptions) check() error {
	switch {
	case o.port > 65535:
		return fmt.Errorf("--health-port is %d; it must be a port", o.port)
	case o.port != 0 && o.endpoint != "":
		return errors.New("--health-port and --liveness-endpoint are both set; keep --liveness-endpoint")
	case o.port != 0:
		o.endpoint = ":" + strconv.Itoa(o.port)
	}
	if _, _, err := net.SplitHostPort(cmp.Or(o.endpoint, ":0")); err != nil {
		return fmt.Errorf("--liveness-endpoint is %q; it must be host:port or :port", o.endpoint)
	}
	return nil
}

// serveLiveness needs neither the API server nor a Lease.
func (p *process) serveLiveness() error {
	mux := http.NewServeMux()
	mux.Handle(pathLive, check(p.checkDriver))
	return p.serve("--liveness-endpoint", p.options.liveness.endpoint, mux)
}

func (p *process) checkDriver() error {
	ctx, cancel := context.WithTimeout(p.services.ctx, p.options.liveness.timeout)
	defer cancel()
	err := driver.CheckLive(ctx, p.options.driver.socket)
	if err != nil {
		klog.FromContext(ctx).Error(err, "The liveness probe failed")
	}
	return err
}
