// Package seccompprofile adds to a container's seccomp profile what a monitoring mechanism needs.
//
// No function changes the profile that it is given, and none allows a system call that the profile refuses.
package seccompprofile

import (
	"fmt"
	"runtime"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// eventSyscalls lists the system calls behind each kind of event. A runtime skips a name that the architecture lacks.
var eventSyscalls = map[string][]string{
	policy.EventExec:    {"execve", "execveat"},
	policy.EventConnect: {"connect", "sendto", "sendmsg", "sendmmsg"},
	policy.EventWrite:   {"open", "openat", "openat2", "creat", "truncate"},
}

// compatArchitectures lists the system call ABIs that each GOARCH's kernel can run.
var compatArchitectures = map[string][]specs.Arch{
	"amd64": {specs.ArchX86_64, specs.ArchX86, specs.ArchX32},
	"arm64": {specs.ArchAARCH64, specs.ArchARM},
}

// OrAllowAll returns profile, or one that allows everything if the spec has none. Either way the runtime loads a
// filter.
func OrAllowAll(profile *specs.LinuxSeccomp) *specs.LinuxSeccomp {
	if profile != nil && profile.DefaultAction != "" {
		return profile
	}
	// A filter kills a process that uses an architecture which the filter does not list.
	return &specs.LinuxSeccomp{DefaultAction: specs.ActAllow, Architectures: compatArchitectures[runtime.GOARCH]}
}

// NativeOnly returns a profile under which the workload can act only through native system calls. It blocks the other
// architectures, whose calls have other numbers, and io_uring, which does I/O without a system call for each operation.
func NativeOnly(original *specs.LinuxSeccomp) (*specs.LinuxSeccomp, error) {
	profile := new(*OrAllowAll(original))
	profile.Architectures = nil
	profile.Syscalls = slices.Clone(profile.Syscalls)

	failDelegatedCalls(profile)
	if err := replaceAllow(profile, "io_uring_setup", specs.ActErrno); err != nil {
		return nil, err
	}
	dropEmptyRules(profile)
	return profile, nil
}

// Notifying returns a NativeOnly profile that raises a seccomp user notification for the system calls behind the
// events. The runtime sends the filter's notification descriptor to the Unix socket at listenerPath.
func Notifying(original *specs.LinuxSeccomp, events []string, listenerPath string) (*specs.LinuxSeccomp, error) {
	if original != nil && original.ListenerPath != "" {
		return nil, fmt.Errorf("the seccomp profile has the listener %s, and monitoring needs that place; remove it",
			original.ListenerPath)
	}
	profile, err := NativeOnly(original)
	if err != nil {
		return nil, err
	}

	profile.ListenerPath = listenerPath
	for _, event := range events {
		for _, name := range eventSyscalls[event] {
			if err := replaceAllow(profile, name, specs.ActNotify); err != nil {
				return nil, err
			}
		}
	}
	dropEmptyRules(profile)
	return profile, nil
}

// failDelegatedCalls replaces SCMP_ACT_TRACE, and SCMP_ACT_NOTIFY without a listener, with ENOSYS. The kernel returns
// that when there is no tracer or listener. But a workload could attach a tracer of its own, and the call would then
// run unseen.
func failDelegatedCalls(profile *specs.LinuxSeccomp) {
	delegates := func(action specs.LinuxSeccompAction) bool {
		return action == specs.ActTrace || (action == specs.ActNotify && profile.ListenerPath == "")
	}

	if delegates(profile.DefaultAction) {
		profile.DefaultAction = specs.ActErrno
		profile.DefaultErrnoRet = new(uint(unix.ENOSYS))
	}
	for i := range profile.Syscalls {
		if rule := &profile.Syscalls[i]; delegates(rule.Action) {
			rule.Action = specs.ActErrno
			rule.ErrnoRet = new(uint(unix.ENOSYS))
		}
	}
}
