package gvisor

import (
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// failUntraceableCalls gives spec a seccomp profile that fails the system calls which would be events but have no trace
// point, on top of its own. It adds the flag without which an older runsc ignores every profile.
func failUntraceableCalls(spec *specs.Spec, flags map[string]string, decision *policy.Decision) {
	rules := untraceableCallRules(decision)
	if len(rules) == 0 {
		return
	}

	profile := specs.LinuxSeccomp{DefaultAction: specs.ActAllow}
	if spec.Linux.Seccomp != nil {
		profile = *spec.Linux.Seccomp
	}
	// In gVisor, the first rule that matches wins.
	profile.Syscalls = slices.Concat(rules, profile.Syscalls)

	spec.Linux = new(*spec.Linux)
	spec.Linux.Seccomp = &profile
	flags["oci-seccomp"] = "true"
}

// untraceableCallRules returns the rules for failUntraceableCalls. Each call fails as it does on a kernel that lacks
// the feature, so that a program falls back to a call that is traced.
func untraceableCallRules(decision *policy.Decision) []specs.LinuxSyscall {
	var rules []specs.LinuxSyscall
	if decision.Monitor.Needs(policy.EventWrite) {
		rules = append(rules, specs.LinuxSyscall{
			Names:    []string{"openat2"},
			Action:   specs.ActErrno,
			ErrnoRet: new(uint(unix.ENOSYS)),
		})
	}
	// Only the host's network stack has TCP Fast Open. gVisor's own does not.
	if decision.Monitor.Needs(policy.EventConnect) && decision.HostNetwork {
		rules = append(rules, fastOpenRule("sendto", 3), fastOpenRule("sendmsg", 2), fastOpenRule("sendmmsg", 3))
	}
	return rules
}

// fastOpenRule fails a system call if the argument at flagsIndex has MSG_FASTOPEN, which connects without connect(2).
func fastOpenRule(name string, flagsIndex uint) specs.LinuxSyscall {
	return specs.LinuxSyscall{
		Names:    []string{name},
		Action:   specs.ActErrno,
		ErrnoRet: new(uint(unix.EOPNOTSUPP)),
		Args: []specs.LinuxSeccompArg{
			{Index: flagsIndex, Op: specs.OpMaskedEqual, Value: unix.MSG_FASTOPEN, ValueTwo: unix.MSG_FASTOPEN},
		},
	}
}
