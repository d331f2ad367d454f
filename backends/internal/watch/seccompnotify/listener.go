// Package seccompnotify sees a container's execs, connections and writes through seccomp's user
// notifications, on a kernel that cannot run the eBPF programs. The kernel holds each call until it
// has been looked at, and a signal that comes meanwhile makes it fail with EINTR.
package seccompnotify

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"sync"
	"time"
	"unsafe"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/pace"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/seccompprofile"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Listener serves the seccomp filters of one container.
type Listener struct {
	dir      *os.File
	listener *net.UnixListener
	budget   *pace.Budget
	report   func(backends.Event)
	serving  sync.WaitGroup
}

// Listen sets spec.Linux.Seccomp to a profile that leads to a new Listener, whose socket is in dir.
func Listen(spec *specs.Spec, dir string, events []string, budget *pace.Budget, report func(backends.Event)) (_ *Listener, err error) {
	l := &Listener{budget: budget, report: report}
	if l.dir, err = os.Open(dir); err != nil {
		return nil, err
	}
	// The folder's own path may be too long for a socket.
	socket := fmt.Sprintf("/proc/%d/fd/%d/monitor.sock", os.Getpid(), l.dir.Fd())
	if spec.Linux.Seccomp, err = seccompprofile.Notifying(spec.Linux.Seccomp, events, socket); err == nil {
		l.listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	}
	if err != nil {
		return nil, errors.Join(err, l.dir.Close())
	}
	l.serving.Go(l.accept)
	return l, nil
}

// accept takes a filter's descriptor from the runtime, for the first process and for each exec.
func (l *Listener) accept() {
	for {
		conn, err := l.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(10 * time.Millisecond) // out of descriptors
			continue
		}
		l.serving.Go(func() {
			control := make([]byte, unix.CmsgSpace(4))
			_, n, _, _, _ := conn.ReadMsgUnix(make([]byte, 1), control)
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
			messages, _ := unix.ParseSocketControlMessage(control[:max(n, 0)])
			for _, message := range messages {
				fds, _ := unix.ParseUnixRights(&message)
				for _, fd := range fds {
					l.serve(fd)
				}
			}
		})
	}
}

// notification and response are the kernel's seccomp_notif and seccomp_notif_resp.
type notification struct {
	id     uint64
	pid, _ uint32
	number int32
	_      uint32
	_      uint64
	args   [6]uint64
}

type response struct {
	id    uint64
	_     int64
	errno int32
	flags uint32
}

func ioctl[T notification | response](fd int, request uintptr, argument *T) error {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(argument))); errno != 0 { //nolint:gosec // T is the kernel's layout.
		return errno
	}
	return nil
}

// serve returns when no process has the filter any more.
func (l *Listener) serve(fd int) {
	defer unix.Close(fd)
	// From Linux 6.6 on, this hands the processor straight back and forth.
	_ = unix.IoctlSetInt(fd, unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
	meter := l.budget.Meter()
	defer meter.Stop()
	for first := true; ; {
		meter.Charge()
		ready := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}} //nolint:gosec // It is a descriptor.
		if _, err := unix.Poll(ready, -1); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil || ready[0].Revents&(unix.POLLHUP|unix.POLLNVAL) != 0 {
			return
		}
		var call notification
		if ioctl(fd, unix.SECCOMP_IOCTL_NOTIF_RECV, &call) != nil {
			continue // the caller got a signal
		}
		event, errno := describe(&call)
		answer := response{id: call.id, errno: -int32(errno)} //nolint:gosec // It is small.
		if errno == 0 {
			answer.flags = unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE
		}
		err := ioctl(fd, unix.SECCOMP_IOCTL_NOTIF_SEND, &answer)
		for errors.Is(err, unix.EINTR) {
			err = ioctl(fd, unix.SECCOMP_IOCTL_NOTIF_SEND, &answer)
		}
		// If that failed, the call never went on, and its PID may have been another's by then.
		if err == nil && event.Kind != "" {
			if !first || !startFIFO(event) {
				l.report(event)
			}
			first = false
		}
	}
}

// startFIFO reports whether e looks like runc's opening, through /proc, the FIFO that it waits on.
func startFIFO(e backends.Event) bool {
	var pid, thread, fd int
	n, _ := fmt.Sscanf(strings.TrimPrefix(e.File, "/proc"), "/%d/task/%d/fd/%d", &pid, &thread, &fd)
	return e.Kind == policy.EventWrite && (n == 3 || strings.HasPrefix(e.File, "/proc/self/fd/") || strings.HasPrefix(e.File, "/proc/thread-self/fd/"))
}

// Close waits a moment for the container's last events.
func (l *Listener) Close() {
	l.budget.Lift()
	_, _ = l.listener.Close(), l.dir.Close()
	done := make(chan struct{})
	go func() {
		l.serving.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(time.Second): // a process outlives the first
	}
}
