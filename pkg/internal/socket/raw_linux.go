package socket

import (
	"io"
	"net"
	"os"
	"syscall"
	"unsafe"
)

// rawConn reads and writes without telling Go's scheduler. An ordinary system call in a process that was idle wakes
// the runtime's monitor thread, which then looks every 20 µs whether the call blocks. A call on a socket never does,
// and with one short message after the other that thread took a tenth of the sidecar's CPU.
type rawConn struct {
	net.Conn
	// poller runs a function until it returns true, and waits in between. It honours deadlines and Close.
	poller syscall.RawConn
}

func withRawCalls(conn net.Conn) net.Conn {
	// This fails only for a connection that was never opened.
	poller, _ := conn.(syscall.Conn).SyscallConn()
	return rawConn{conn, poller}
}

func (c rawConn) Read(buffer []byte) (int, error) {
	if len(buffer) == 0 {
		return 0, nil
	}
	n, err := c.call("read", syscall.SYS_READ, c.poller.Read, buffer)
	if n == 0 && err == nil {
		return 0, io.EOF
	}
	return n, err
}

func (c rawConn) Write(data []byte) (written int, err error) {
	for written < len(data) && err == nil {
		var n int
		n, err = c.call("write", syscall.SYS_WRITE, c.poller.Write, data[written:])
		written += n
	}
	return written, err
}

// call makes one system call once the socket is ready. Its errors are those of package net, which client-go looks into.
func (c rawConn) call(name string, number uintptr, whenReady func(func(fd uintptr) bool) error, data []byte) (int, error) {
	var n uintptr
	var errno syscall.Errno
	err := whenReady(func(fd uintptr) (done bool) {
		for {
			n, _, errno = syscall.RawSyscall(number, fd, uintptr(unsafe.Pointer(&data[0])), uintptr(len(data)))
			if errno != syscall.EINTR {
				return errno != syscall.EAGAIN
			}
		}
	})
	if err != nil {
		return 0, err
	}
	if errno != 0 {
		local := c.LocalAddr()
		return 0, &net.OpError{Op: name, Net: local.Network(), Source: local, Addr: c.RemoteAddr(), Err: os.NewSyscallError(name, errno)}
	}
	return int(n), nil
}
