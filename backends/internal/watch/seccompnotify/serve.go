package seccompnotify

import (
	"errors"
	"fmt"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// notification is the kernel's struct seccomp_notif.
type notification struct {
	id     uint64
	pid    uint32
	_      uint32 // flags
	number int32
	_      uint32 // arch
	_      uint64 // instruction_pointer
	args   [6]uint64
}

// response is the kernel's struct seccomp_notif_resp.
type response struct {
	id    uint64
	_     int64 // val
	errno int32
	flags uint32
}

// serve answers the notifications on fd until no process has the filter any more, and then closes fd.
func (l *Listener) serve(fd int) {
	defer unix.Close(fd)
	// From Linux 6.6 on, this switches directly between the workload and the shim on one CPU. Older kernels refuse it.
	_ = unix.IoctlSetInt(fd, unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)

	meter := l.budget.Meter()
	defer meter.Stop()

	firstEvent := true
	for {
		meter.Charge()
		ready := waitForNotification(fd)
		if !ready {
			return
		}
		event := handleNotification(fd)
		if event.Kind == "" {
			continue
		}

		if !firstEvent || !isExecFIFOOpen(event) {
			l.report(event)
		}
		firstEvent = false
	}
}

// waitForNotification blocks until fd is readable. It returns false once no process has the filter.
func waitForNotification(fd int) bool {
	for {
		fds := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}} //nolint:gosec // A descriptor fits in 32 bits.
		_, err := unix.Poll(fds, -1)
		if !errors.Is(err, unix.EINTR) {
			return err == nil && fds[0].Revents&(unix.POLLHUP|unix.POLLNVAL) == 0
		}
	}
}

// handleNotification receives and answers one notification. It returns an event with no Kind if there is nothing to
// report.
func handleNotification(fd int) backends.Event {
	var call notification
	if err := ioctl(fd, unix.SECCOMP_IOCTL_NOTIF_RECV, &call); err != nil {
		return backends.Event{} // A signal has interrupted the system call.
	}

	event, errno := describe(&call)
	if err := respond(fd, call.id, errno); err != nil {
		// The system call never ran, and its PID may have belonged to another process by the time that it was read.
		return backends.Event{}
	}
	return event
}

// respond fails a system call with errno, or lets it continue if that is 0.
func respond(fd int, id uint64, errno unix.Errno) error {
	resp := response{id: id, errno: -int32(errno)} //nolint:gosec // An errno fits in 32 bits.
	if errno == 0 {
		resp.flags = unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE
	}
	for {
		err := ioctl(fd, unix.SECCOMP_IOCTL_NOTIF_SEND, &resp)
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func ioctl[T notification | response](fd int, request uintptr, arg *T) error {
	//nolint:gosec // T has the kernel's layout.
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(arg)))
	if errno != 0 {
		return errno
	}
	return nil
}

// isExecFIFOOpen reports whether an event looks like runc init reopening exec.fifo through /proc, to wait for Start.
// runc does that after it has loaded the filter, so it would otherwise be reported as the workload's first write.
func isExecFIFOOpen(event backends.Event) bool {
	if event.Kind != policy.EventWrite {
		return false
	}
	if strings.HasPrefix(event.File, "/proc/self/fd/") || strings.HasPrefix(event.File, "/proc/thread-self/fd/") {
		return true
	}

	var pid, tid, fd int
	n, _ := fmt.Sscanf(strings.TrimPrefix(event.File, "/proc"), "/%d/task/%d/fd/%d", &pid, &tid, &fd)
	return n == 3
}
