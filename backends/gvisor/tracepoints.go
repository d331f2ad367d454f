package gvisor

import (
	"fmt"
	"runtime"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/syscallarg"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// tracePoint is one entry of a seccheck session's configuration.
type tracePoint struct {
	Name     string   `json:"name"`
	Optional []string `json:"optional_fields,omitempty"`
	Context  []string `json:"context_fields"`
}

var (
	// safeContext has no text that the workload chooses.
	safeContext = []string{"container_id", "thread_id", "group_id", "thread_group_start_time", "parent_thread_group_id", "credentials"}
	fullContext = slices.Concat(safeContext, []string{"cwd"})
)

func rawPoint(number int) string { return fmt.Sprintf("syscall/sysno/%d/exit", number) }

// tracePoints returns what the sandbox must report.
//
// The sink drops a message that is larger than its socket's buffer, and, without counting it, one
// with a string that is not UTF-8. So each point that has the workload's text is followed by a raw
// one, which has only numbers and always arrives.
func tracePoints(m *policy.Monitor) (points []tracePoint) {
	detailed := func(name string, optional ...string) {
		points = append(points, tracePoint{name, optional, fullContext})
	}
	raw := func(numbers ...int) {
		for _, number := range numbers {
			points = append(points, tracePoint{Name: rawPoint(number), Context: safeContext})
		}
	}
	if m.Needs(policy.EventExec) {
		detailed("sentry/execve")
		// These have the same text as that. Their exits come before the program is opened.
		detailed("syscall/execve/enter", "envv")
		detailed("syscall/execveat/enter", "envv", "fd_path")
		// A program makes one of these calls as it starts, under glibc, musl and Go. They tell its name if its exec could not.
		for _, number := range []int{unix.SYS_SET_TID_ADDRESS, unix.SYS_SCHED_GETAFFINITY} {
			points = append(points, tracePoint{Name: rawPoint(number), Context: slices.Concat(safeContext, []string{"process_name"})})
		}
	}
	if m.Needs(policy.EventExec) || m.Needs(policy.EventWrite) {
		raw(unix.SYS_EXECVE, unix.SYS_EXECVEAT)
	}
	if m.Needs(policy.EventConnect) {
		points = append(points, tracePoint{Name: "syscall/connect/enter", Context: safeContext})
	}
	if !m.Needs(policy.EventWrite) {
		return points
	}
	detailed("syscall/openat/enter", "fd_path")
	// An open has only the name as it was written. The path of the file itself comes with its close.
	points = append(points, tracePoint{"syscall/close/enter", []string{"fd_path"}, safeContext})
	raw(unix.SYS_OPENAT, unix.SYS_DUP3, unix.SYS_CLOSE_RANGE)
	if runtime.GOARCH == "amd64" {
		detailed("syscall/open/enter")
		detailed("syscall/creat/enter")
		raw(syscallarg.SysOpen, syscallarg.SysCreat, syscallarg.SysDup2)
	}
	return points
}

// untraceableCalls returns seccomp rules that fail the calls which would be events, but have no trace point.
// Each fails as on a kernel that lacks the feature, so a program falls back to a call that is seen.
func untraceableCalls(d *policy.Decision) (rules []specs.LinuxSyscall) {
	if d.Monitor.Needs(policy.EventWrite) {
		rules = append(rules, specs.LinuxSyscall{Names: []string{"openat2"}, Action: specs.ActErrno, ErrnoRet: new(uint(unix.ENOSYS))})
	}
	// gVisor's own network stack has no TCP Fast Open.
	if d.Monitor.Needs(policy.EventConnect) && d.HostNetwork {
		fastOpen := func(name string, flagsIndex uint) specs.LinuxSyscall {
			flag := specs.LinuxSeccompArg{Index: flagsIndex, Op: specs.OpMaskedEqual, Value: unix.MSG_FASTOPEN, ValueTwo: unix.MSG_FASTOPEN}
			return specs.LinuxSyscall{Names: []string{name}, Action: specs.ActErrno, ErrnoRet: new(uint(unix.EOPNOTSUPP)), Args: []specs.LinuxSeccompArg{flag}}
		}
		rules = append(rules, fastOpen("sendto", 3), fastOpen("sendmsg", 2), fastOpen("sendmmsg", 3))
	}
	return rules
}

// failUntraceableCalls gives spec a seccomp profile with those rules, and adds the flag that makes runsc apply it.
func failUntraceableCalls(spec *specs.Spec, flags map[string]string, d *policy.Decision) {
	rules := untraceableCalls(d)
	if len(rules) == 0 {
		return
	}
	// runsc ignores the spec's own profile, unless an annotation turns that on.
	profile := specs.LinuxSeccomp{DefaultAction: specs.ActAllow}
	if spec.Linux.Seccomp != nil && spec.Annotations["dev.gvisor.flag.oci-seccomp"] != "" {
		profile = *spec.Linux.Seccomp
	}
	// In gVisor the first rule that matches wins.
	profile.Syscalls = slices.Concat(rules, profile.Syscalls)
	spec.Linux = new(*spec.Linux)
	spec.Linux.Seccomp = &profile
	flags["oci-seccomp"] = "true"
}
