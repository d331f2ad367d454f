// Package seccompnotify reports a container's execs, connections and writes through seccomp user notification (see
// seccomp_unotify(2)). It is the fallback for a kernel that cannot run the eBPF programs.
//
// The kernel blocks each monitored system call until the shim has answered. A signal that arrives meanwhile makes the
// call fail with EINTR.
package seccompnotify

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/pace"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/seccompprofile"
)

const (
	// acceptRetryDelay is the pause after a failed accept(2), which means that the shim is out of descriptors.
	acceptRetryDelay = 10 * time.Millisecond
	// closeTimeout ends Close's wait if a process has outlived init and still has the filter.
	closeTimeout = time.Second
)

// Listener is the seccomp agent of one container. It serves the filter of init and that of each exec.
type Listener struct {
	// dir stays open because the socket's path leads through its descriptor.
	dir     *os.File
	socket  *net.UnixListener
	budget  *pace.Budget
	report  func(backends.Event)
	serving sync.WaitGroup
}

// Listen starts a Listener whose socket is in dir, and sets spec.Linux.Seccomp to a profile that notifies it.
func Listen(
	spec *specs.Spec, dir string, events []string, budget *pace.Budget, report func(backends.Event),
) (*Listener, error) {
	dirFile, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	// The directory's own path may be too long for a Unix socket's address.
	path := fmt.Sprintf("/proc/%d/fd/%d/monitor.sock", os.Getpid(), dirFile.Fd())

	spec.Linux.Seccomp, err = seccompprofile.Notifying(spec.Linux.Seccomp, events, path)
	if err != nil {
		return nil, errors.Join(err, dirFile.Close())
	}
	socket, err := net.ListenUnix("unix", &net.UnixAddr{Name: path})
	if err != nil {
		return nil, errors.Join(err, dirFile.Close())
	}

	l := &Listener{dir: dirFile, socket: socket, budget: budget, report: report}
	l.serving.Go(l.accept)
	return l, nil
}

// accept takes a connection from the runtime for init and for each exec, until the socket is closed.
func (l *Listener) accept() {
	for {
		conn, err := l.socket.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(acceptRetryDelay)
			continue
		}

		l.serving.Go(func() {
			for _, fd := range receiveFDs(conn) {
				l.serve(fd)
			}
		})
	}
}

// receiveFDs returns the notification descriptor that the runtime sends with SCM_RIGHTS, and closes conn. It discards
// the container's state, which comes with it.
func receiveFDs(conn *net.UnixConn) []int {
	defer conn.Close()

	control := make([]byte, unix.CmsgSpace(4))
	_, controlSize, _, _, _ := conn.ReadMsgUnix(make([]byte, 1), control)
	_, _ = io.Copy(io.Discard, conn)

	var fds []int
	messages, _ := unix.ParseSocketControlMessage(control[:max(controlSize, 0)])
	for _, message := range messages {
		rights, _ := unix.ParseUnixRights(&message)
		fds = append(fds, rights...)
	}
	return fds
}

// Close stops listening, and waits for the container's last events.
func (l *Listener) Close() {
	l.budget.Lift()
	// Closing the socket unlinks its path, which needs the directory's descriptor.
	_ = l.socket.Close()
	_ = l.dir.Close()

	done := make(chan struct{})
	go func() {
		l.serving.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(closeTimeout):
	}
}
