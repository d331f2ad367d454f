package resident

import (
	"context"
	"net"
	"sync"

	"github.com/containerd/ttrpc"
)

// countingListener calls addClients with 1 when a connection is accepted, and with -1 when it is closed.
type countingListener struct {
	net.Listener
	addClients func(change int)
}

func (l *countingListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.addClients(1)
	return &countedConn{Conn: conn, onClose: sync.OnceFunc(func() { l.addClients(-1) })}, nil
}

type countedConn struct {
	net.Conn
	onClose func()
}

func (c *countedConn) Close() error {
	c.onClose()
	return c.Conn.Close()
}

// sameUserHandshaker accepts only clients of the shim's own user. It unwraps a countedConn first, because ttrpc can
// read SO_PEERCRED only from a *net.UnixConn.
type sameUserHandshaker struct{}

func (sameUserHandshaker) Handshake(ctx context.Context, conn net.Conn) (net.Conn, any, error) {
	unixConn := conn
	if counted, ok := conn.(*countedConn); ok {
		unixConn = counted.Conn
	}
	_, credentials, err := ttrpc.UnixSocketRequireSameUser().Handshake(ctx, unixConn)
	return conn, credentials, err
}
