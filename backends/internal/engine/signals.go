package engine

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
)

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
