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
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/klog/v2"
)

const (
	pathLive     = "/healthz"
	pathReady    = "/readyz"
	pathElection = "/healthz/leader-election"
	pathProfiles = "/debug/pprof/"
)

func healthPaths() []string { return []string{pathLive, pathReady, pathElection, pathProfiles} }

// serveHTTP serves metrics and health checks until ctx ends, if there is an endpoint.
func (s *sidecar) serveHTTP(ctx context.Context, services *sync.WaitGroup) error {
	address := cmp.Or(s.endpoint, s.metricsAddress)
	if address == "" {
		return nil
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return fmt.Errorf("--http-endpoint: %w", err)
	}
	mux := http.NewServeMux()
	mux.Handle(s.metricsPath, promhttp.HandlerFor(s.registry, promhttp.HandlerOpts{}))
	// Live means only that: a restart mends neither the API server nor the driver.
	mux.Handle(pathLive, check(func() error { return nil }))
	mux.Handle(pathReady, check(func() error {
		if err := s.driver.Ready(); err != nil || s.leaders.Load() != nil {
			return err
		}
		return errors.New("waiting for the API server")
	}))
	mux.Handle(pathElection, check(func() error {
		if leaders := s.leaders.Load(); leaders != nil {
			return leaders.Check()
		}
		return nil
	}))
	if s.pprof {
		mux.HandleFunc(pathProfiles, pprof.Index)
		mux.HandleFunc(pathProfiles+"profile", pprof.Profile)
		mux.HandleFunc(pathProfiles+"symbol", pprof.Symbol)
		mux.HandleFunc(pathProfiles+"trace", pprof.Trace)
		mux.HandleFunc(pathProfiles+"cmdline", pprof.Cmdline)
	}
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	services.Go(func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			klog.FromContext(ctx).Error(err, "The HTTP endpoint has stopped")
		}
	})
	return nil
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
