package engine

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/seccompnotify"
)

// serveRaise takes the launcher's descriptor for [protocol.Report.RaiseFD], and sends the signal that the engine raises.
// Without it the engine still ends, but with SIGSEGV, so a host that forbids pidfd_getfd is not refused.
func (c *container) serveRaise(launchersFD int) {
	pidfd, err := unix.PidfdOpen(c.Pid(), 0)
	if err != nil {
		return
	}
	defer unix.Close(pidfd)
	fd, err := unix.PidfdGetfd(pidfd, launchersFD, 0)
	if err != nil {
		return
	}
	go seccompnotify.ServeOnce(fd, func(tgkill [6]uint64) {
		_ = c.Signal(context.Background(), syscall.Signal(uint8(tgkill[2]))) //nolint:gosec // The filter has checked it.
	})
}

// handles reports whether a process catches or ignores a signal.
func handles(pid int, sig syscall.Signal) bool {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	for line := range strings.Lines(string(status)) {
		key, value, _ := strings.Cut(line, ":")
		if key != "SigCgt" && key != "SigIgn" {
			continue
		}
		mask, _ := strconv.ParseUint(strings.TrimSpace(value), 16, 64)
		if sig > 0 && mask&(1<<(sig-1)) != 0 {
			return true
		}
	}
	return false
}
