package resident

import (
	"context"
	"net"
	"os"
	"sync"
	"time"

	"github.com/containerd/ttrpc"
)

const (
	// firstCall is how long containerd has to connect to a shim that it has started.
	firstCall = 30 * time.Second
	// nextCall is how often a shim with no client checks whether it still has work.
	nextCall = 3 * time.Second
)

// watchedListener notices when the shim has no client, as when containerd died before or during Create.
type watchedListener struct {
	net.Listener
	mu    sync.Mutex
	open  int
	timer *time.Timer
}

// whenDeserted calls deserted again and again while no connection is open.
func whenDeserted(listener net.Listener, deserted func()) net.Listener {
	l := &watchedListener{Listener: listener}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.timer = time.AfterFunc(firstCall, func() {
		deserted()
		l.count(0)
	})
	return l
}

// whenDropped calls dropped if the bundle goes soon after the start, as when
// containerd cannot note the shim's address. It then tells the shim nothing.
func whenDropped(bundle string, dropped func()) {
	for range firstCall / nextCall {
		time.Sleep(nextCall)
		if _, err := os.Stat(bundle); err != nil {
			dropped()
		}
	}
}

func (l *watchedListener) count(change int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.open += change; l.open == 0 {
		l.timer.Reset(nextCall)
	} else {
		l.timer.Stop()
	}
}

func (l *watchedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	l.count(1)
	return &watchedConn{conn, sync.OnceFunc(func() { l.count(-1) })}, nil
}

// sameUser checks a client's credentials, which ttrpc can read only from a bare Unix connection.
type sameUser struct{}

func (sameUser) Handshake(ctx context.Context, conn net.Conn) (net.Conn, any, error) {
	bare := conn
	if watched, ok := conn.(*watchedConn); ok {
		bare = watched.Conn
	}
	_, credentials, err := ttrpc.UnixSocketRequireSameUser().Handshake(ctx, bare)
	return conn, credentials, err
}

type watchedConn struct {
	net.Conn
	closed func()
}

func (c *watchedConn) Close() error {
	c.closed()
	return c.Conn.Close()
}
