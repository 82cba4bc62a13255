//go:build !linux

package socket

import "net"

// withRawCalls is here for the plugin, which imports the roles and is built for other systems too.
func withRawCalls(conn net.Conn) net.Conn { return conn }
