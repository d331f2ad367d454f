package watch

import (
	"fmt"
	"strings"

	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/bpfwatch"
)

// Shortfall returns what monitoring cannot do on this kernel, and after a semicolon the remedy. It is empty if nothing
// is missing.
func Shortfall(sharedDir string) string {
	programs, err := bpfwatch.Open(sharedDir)
	if err != nil {
		// The caller splits the message at its only semicolon.
		cause := strings.ReplaceAll(err.Error(), ";", ",")
		return fmt.Sprintf("this kernel cannot run the eBPF programs (%s), so seccomp notifications are used: "+
			"a signal can make a watched call fail with EINTR, a second thread can falsify an event, "+
			"and io_uring, TCP Fast Open and 32-bit programs do not work; "+
			"use Linux 5.17 or later with CONFIG_DEBUG_INFO_BTF, CONFIG_BPF_EVENTS and CONFIG_FTRACE_SYSCALLS", cause)
	}
	defer programs.Close()

	if programs.OnLSM() {
		return ""
	}
	return "this kernel does not run eBPF programs on its security hooks, so tracepoints are used: " +
		"a second thread can falsify an event, and io_uring and 32-bit programs do not work; " +
		"use a kernel with CONFIG_BPF_LSM and CONFIG_SECURITY_PATH, and add bpf to lsm= on its command line"
}
