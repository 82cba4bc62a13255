package socket

import (
	"bytes"
	"errors"
	"io"
	"net"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/net/nettest"
	utilnet "k8s.io/apimachinery/pkg/util/net"
)

// connect returns a connection from Dial, and its other end.
func connect(t *testing.T, network string) (ours, theirs net.Conn) {
	t.Helper()
	address := "127.0.0.1:0"
	if network == "unix" {
		address = filepath.Join(t.TempDir(), "s")
	}
	listener, err := new(net.ListenConfig).Listen(t.Context(), network, address)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = listener.Close() }()
	if ours, err = Dial(t.Context(), network, listener.Addr().String()); err != nil {
		t.Fatal(err)
	}
	if theirs, err = listener.Accept(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = ours.Close(), theirs.Close() })
	return ours, theirs
}

func TestItBehavesAsAnyConnection(t *testing.T) {
	for _, network := range []string{"tcp", "unix"} {
		t.Run(network, func(sub *testing.T) {
			nettest.TestConn(sub, func() (c1, c2 net.Conn, stop func(), err error) {
				ours, theirs := connect(t, network)
				return ours, theirs, func() { _, _ = ours.Close(), theirs.Close() }, nil
			})
		})
	}
}

func TestAMessageLargerThanTheSocketsBufferArrivesWholeInBothDirections(t *testing.T) {
	ours, theirs := connect(t, "unix")
	sent := bytes.Repeat([]byte("0123456"), 1<<20)
	go func() {
		_, _ = io.CopyN(theirs, theirs, int64(len(sent)))
		_ = theirs.Close()
	}()
	written := make(chan int)
	go func() {
		n, _ := ours.Write(sent)
		written <- n
	}()
	echoed, err := io.ReadAll(ours)
	if n := <-written; err != nil || n != len(sent) || !bytes.Equal(echoed, sent) {
		t.Errorf("wrote %d of %d bytes, and read %d with the error %v", n, len(sent), len(echoed), err)
	}
}

func TestClientGoRecognizesABrokenConnection(t *testing.T) {
	ours, theirs := connect(t, "tcp")
	// This makes Close send a reset.
	if err := errors.Join(theirs.(*net.TCPConn).SetLinger(0), theirs.Close()); err != nil {
		t.Fatal(err)
	}
	if _, err := ours.Read(make([]byte, 1)); !utilnet.IsConnectionReset(err) || !utilnet.IsProbableEOF(err) {
		t.Errorf("a read got %v, want a reset", err)
	}
	if _, err := ours.Write([]byte{0}); !errors.Is(err, syscall.EPIPE) {
		t.Errorf("a write got %v, want a broken pipe", err)
	}
	_ = ours.Close()
	if _, err := ours.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) || !utilnet.IsProbableEOF(err) {
		t.Errorf("a read after Close got %v, want it to say so", err)
	}
}
