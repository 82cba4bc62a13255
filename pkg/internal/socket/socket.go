// Package socket makes the connections to the API server and the driver cheaper in CPU.
package socket

import (
	"context"
	"net"
	"time"
)

// Dial connects as client-go does by default.
func Dial(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: 30 * time.Second, KeepAlive: 30 * time.Second}
	conn, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return withRawCalls(conn), nil
}
