// Package tap reports what a container does on a Linux kernel, the node's or a
// guest's. It adds to the container's seccomp filter, which is in place before
// the first instruction and which no process can shed. The kernel holds each call
// until it has been looked at, so a short life hides nothing.
package tap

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
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Tap listens to one container. A nil one does nothing.
type Tap struct {
	dir      *os.File
	listener *net.UnixListener
	idMap    []specs.LinuxIDMapping
	report   func(backends.Event)
	serving  sync.WaitGroup
}

// Open gives spec a seccomp profile that leads to a new Tap, whose socket is in
// dir. With no events it returns nil, and changes nothing.
func Open(spec *specs.Spec, dir string, events []string, report func(backends.Event)) (_ *Tap, err error) {
	if len(events) == 0 {
		return nil, nil
	}
	t := &Tap{idMap: spec.Linux.UIDMappings, report: report}
	if t.dir, err = os.Open(dir); err != nil {
		return nil, err
	}
	// The folder's own path may be too long for a socket.
	socket := fmt.Sprintf("/proc/%d/fd/%d/monitor.sock", os.Getpid(), t.dir.Fd())
	spec.Linux = new(*spec.Linux)
	if spec.Linux.Seccomp, err = filter(spec.Linux.Seccomp, events, socket); err == nil {
		t.listener, err = net.ListenUnix("unix", &net.UnixAddr{Name: socket})
	}
	if err != nil {
		return nil, errors.Join(err, t.dir.Close())
	}
	t.serving.Go(t.accept)
	return t, nil
}

// accept takes a filter's descriptor from the runtime, for the first process and for each exec.
func (t *Tap) accept() {
	for {
		conn, err := t.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(10 * time.Millisecond) // out of descriptors
			continue
		}
		t.serving.Go(func() {
			control := make([]byte, unix.CmsgSpace(4))
			_, n, _, _, _ := conn.ReadMsgUnix(make([]byte, 1), control)
			_, _ = io.Copy(io.Discard, conn)
			_ = conn.Close()
			messages, _ := unix.ParseSocketControlMessage(control[:max(n, 0)])
			for _, message := range messages {
				fds, _ := unix.ParseUnixRights(&message)
				for _, fd := range fds {
					t.serve(fd)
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
func (t *Tap) serve(fd int) {
	defer unix.Close(fd)
	// From Linux 6.6 on, this hands the processor straight back and forth.
	_ = unix.IoctlSetInt(fd, unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
	for first := true; ; {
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
		event, errno := t.describe(&call)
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
				t.report(event)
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
func (t *Tap) Close() {
	if t == nil {
		return
	}
	_, _ = t.listener.Close(), t.dir.Close()
	done := make(chan struct{})
	go func() {
		t.serving.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(time.Second): // a process outlives the first
	}
}
