package testdriver

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path"
	"sync"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// Endpoint describes one socket of a driver.
type Endpoint struct {
	// Path is the Unix socket.
	Path string
	// NodeID and Topology are what NodeGetInfo answers there. Topology is also where a
	// volume goes when its request does not say.
	NodeID   string
	Topology map[string]string
}

// Socket serves a driver on one Unix socket.
type Socket struct {
	Endpoint
	driver *Driver

	mu     sync.Mutex
	server *grpc.Server
}

// Listen serves the driver on a socket until [Socket.Stop].
func (d *Driver) Listen(e Endpoint) (*Socket, error) {
	s := &Socket{Endpoint: e, driver: d}
	return s, s.Start()
}

// Start listens again after Stop. The backend and the ledger are kept.
func (s *Socket) Start() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.server != nil {
		return nil
	}
	// A killed driver leaves its socket behind.
	if info, err := os.Lstat(s.Path); err == nil && info.Mode().Type() == fs.ModeSocket {
		if err := os.Remove(s.Path); err != nil {
			return fmt.Errorf("remove the stale socket: %w", err)
		}
	}
	listener, err := net.Listen("unix", s.Path)
	if err != nil {
		return fmt.Errorf("serve the test driver: %w", err)
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(s.intercept))
	csi.RegisterIdentityServer(server, identity{d: s.driver})
	csi.RegisterControllerServer(server, withHealth{controller{d: s.driver, home: s.Topology}})
	csi.RegisterGroupControllerServer(server, groupController{d: s.driver})
	csi.RegisterNodeServer(server, node{d: s.driver, endpoint: s.Endpoint})
	s.server = server
	go server.Serve(listener) //nolint:errcheck // It only ends through Stop.
	return nil
}

// Stop drops the socket and its connections, as a crash of the driver would.
func (s *Socket) Stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.server != nil {
		s.server.Stop()
		s.server = nil
	}
}

// intercept keeps the ledger and applies faults.
func (s *Socket) intercept(ctx context.Context, req any, info *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	d := s.driver
	c := &Call{Method: Method(path.Base(info.FullMethod)), Socket: s.Path, Request: req.(proto.Message), Start: time.Now()}
	c.Deadline, _ = ctx.Deadline()
	d.begin(c)
	arrived := *c
	// A late call outlives its caller, who is then free to make the next.
	stop := context.AfterFunc(ctx, func() { d.record(c, func() { delete(d.active, c) }) })
	defer stop()

	work := func() Call {
		var reply any
		err := d.checkSecret(arrived)
		if err == nil {
			reply, err = handle(ctx, req)
		}
		applied := err == nil || errors.As(err, new(appliedError))
		done := d.record(c, func() { c.Applied = applied })
		if done.Err = err; err == nil {
			done.Response = reply.(proto.Message)
		}
		return done
	}
	fault := &Injected{}
	for _, in := range d.injected() {
		if in.takes(arrived) {
			fault = in
			break
		}
	}
	reply, err := fault.run(ctx, arrived, work)
	err = d.reword(arrived, err)
	done := d.record(c, func() {
		c.Response, c.Err, c.End = reply, err, time.Now()
		if d.forgetsRequests.Load() {
			c.Request = nil
		}
		delete(d.active, c)
	})
	if d.cfg.OnCall != nil {
		d.cfg.OnCall(done)
	}
	return reply, err
}
