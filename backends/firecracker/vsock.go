package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
)

// openSocket opens a socket in the chroot with O_PATH. It does not follow a symlink, because a compromised Firecracker
// could point one at any socket on the host.
func (m *machine) openSocket(name string) (*os.File, error) {
	socket, err := os.OpenFile(filepath.Join(m.chroot(), name), unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	if info, err := socket.Stat(); err != nil || info.Mode().Type() != fs.ModeSocket {
		_ = socket.Close()
		return nil, fmt.Errorf("%s is not a socket", name)
	}
	return socket, nil
}

// dial connects to a vsock port of the guest, through the Unix socket on which Firecracker forwards connections.
func (m *machine) dial(ctx context.Context, port int) (*net.UnixConn, error) {
	socket, err := m.openSocket(protocol.VsockSocket)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: fmt.Sprint("/proc/self/fd/", socket.Fd())})
	if err != nil {
		return nil, err
	}

	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer stop()
	if err := vsockHandshake(conn, port); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("connect to the guest: %w", err)
	}
	return conn, nil
}

// vsockHandshake asks Firecracker for a port, and reads the one short line that it sends once the guest has accepted.
// It reads a byte at a time, because the guest's data may follow that line.
func vsockHandshake(conn io.ReadWriter, port int) error {
	if _, err := fmt.Fprintln(conn, "CONNECT", port); err != nil {
		return err
	}
	const maxLineSize = 33
	b := make([]byte, 1)
	for range maxLineSize {
		if _, err := io.ReadFull(conn, b); err != nil {
			return err
		}
		if b[0] == '\n' {
			return nil
		}
	}
	return errors.New("firecracker's answer is too long")
}

var errAgentTimeout = errors.New("its agent did not answer")

func (m *machine) withAgentTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	cause := fmt.Errorf("%w within %s", errAgentTimeout, m.agentTimeout.Round(time.Second))
	return context.WithTimeoutCause(ctx, m.agentTimeout, cause)
}

// awaitAgent connects to the agent's ttrpc port as soon as the agent listens on it.
func (m *machine) awaitAgent(ctx context.Context) (conn net.Conn, err error) {
	err = poll(ctx, func() (err error) {
		conn, err = m.dial(ctx, protocol.CallPort)
		return err
	})
	return conn, err
}

// openStream opens a stream to the agent, and returns the key by which a call can refer to it.
func (m *machine) openStream(ctx context.Context) (protocol.Key, *net.UnixConn, error) {
	ctx, cancel := m.withAgentTimeout(ctx)
	defer cancel()
	conn, err := m.dial(ctx, protocol.StreamPort)
	if err != nil {
		return 0, nil, err
	}

	key := m.newKey()
	if err := protocol.WriteKey(conn, key); err != nil {
		_ = conn.Close()
		return 0, nil, err
	}
	return key, conn, nil
}

// call calls the agent, and kills the VM if it does not answer within agentTimeout. That is the only way to end a call,
// because its request may be stuck half written to the connection. If ctx is cancelled, the call goes on unobserved.
func call[Request, Response any](
	ctx context.Context, m *machine, method protocol.Method[Request, Response], request Request,
) (Response, error) {
	type result struct {
		response Response
		err      error
	}
	done := make(chan result, 1)
	watchdog := time.AfterFunc(m.agentTimeout, m.kill)
	go func() {
		defer watchdog.Stop()
		response, err := method.Call(context.WithoutCancel(ctx), m.agent, request)
		done <- result{response, err}
	}()

	select {
	case r := <-done:
		return r.response, r.err
	case <-ctx.Done():
		var none Response
		return none, ctx.Err()
	}
}
