// Package seccompprofile adds to a container's seccomp profile what a way of monitoring needs. None of its
// functions changes the profile that it is given, or allows a call that this refuses.
package seccompprofile

import (
	"fmt"
	"runtime"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// calls are the system calls behind each event. A runtime skips a name that the machine lacks.
var calls = map[string][]string{
	policy.EventExec:    {"execve", "execveat"},
	policy.EventConnect: {"connect", "sendto", "sendmsg", "sendmmsg"},
	policy.EventWrite:   {"open", "openat", "openat2", "creat", "truncate"},
}

// flagsArgument is an argument in which one of the given bits must be set for a call to be an event.
type flagsArgument struct {
	index uint
	bits  []uint64
}

var (
	modifyingBits = []uint64{unix.O_WRONLY, unix.O_RDWR, unix.O_CREAT, unix.O_TRUNC}
	fastOpenBits  = []uint64{unix.MSG_FASTOPEN}
)

// flagsArguments let the kernel pass the common calls, such as an open for reading, without asking.
var flagsArguments = map[string]flagsArgument{
	"open":     {1, modifyingBits},
	"openat":   {2, modifyingBits},
	"sendto":   {3, fastOpenBits},
	"sendmsg":  {2, fastOpenBits},
	"sendmmsg": {3, fastOpenBits},
}

// failDelegated makes each call fail that the profile leaves to a tracer, or to a listener that it
// does not name, as the call does where there is none. A workload could bring a tracer of its own, and the call would go unseen.
func failDelegated(f *specs.LinuxSeccomp) {
	delegates := func(action specs.LinuxSeccompAction) bool {
		return action == specs.ActTrace || action == specs.ActNotify && f.ListenerPath == ""
	}
	if delegates(f.DefaultAction) {
		f.DefaultAction, f.DefaultErrnoRet = specs.ActErrno, new(uint(unix.ENOSYS))
	}
	for i, rule := range f.Syscalls {
		if delegates(rule.Action) {
			f.Syscalls[i].Action, f.Syscalls[i].ErrnoRet = specs.ActErrno, new(uint(unix.ENOSYS))
		}
	}
}

func allows(action specs.LinuxSeccompAction) bool {
	return action == specs.ActAllow || action == specs.ActLog
}

// OrAllowAll returns a profile for which the runtime loads a filter, even if the spec has none.
func OrAllowAll(profile *specs.LinuxSeccomp) *specs.LinuxSeccomp {
	if profile != nil && profile.DefaultAction != "" {
		return profile
	}
	// A filter kills the calls of an architecture that it does not name.
	return &specs.LinuxSeccomp{DefaultAction: specs.ActAllow, Architectures: compatArchitectures[runtime.GOARCH]}
}

var compatArchitectures = map[string][]specs.Arch{
	"amd64": {specs.ArchX86_64, specs.ArchX86, specs.ArchX32},
	"arm64": {specs.ArchAARCH64, specs.ArchARM},
}

// NativeOnly returns a profile under which everything is done by a native system call.
// Another architecture has other calls, and io_uring needs none.
func NativeOnly(profile *specs.LinuxSeccomp) (*specs.LinuxSeccomp, error) {
	f := *OrAllowAll(profile)
	f.Architectures, f.Syscalls = nil, slices.Clone(f.Syscalls)
	failDelegated(&f)
	if err := redirect(&f, "io_uring_setup", specs.ActErrno); err != nil {
		return nil, err
	}
	dropEmptyRules(&f)
	return &f, nil
}

func dropEmptyRules(f *specs.LinuxSeccomp) {
	f.Syscalls = slices.DeleteFunc(f.Syscalls, func(rule specs.LinuxSyscall) bool { return len(rule.Names) == 0 })
}

// Notifying returns a native profile that tells a listener of the calls for the events.
func Notifying(profile *specs.LinuxSeccomp, events []string, listener string) (*specs.LinuxSeccomp, error) {
	if profile != nil && profile.ListenerPath != "" {
		return nil, fmt.Errorf("the seccomp profile has the listener %s, and monitoring needs that place; remove it", profile.ListenerPath)
	}
	f, err := NativeOnly(profile)
	if err != nil {
		return nil, err
	}
	f.ListenerPath = listener
	for _, event := range events {
		for _, name := range calls[event] {
			if err := redirect(f, name, specs.ActNotify); err != nil {
				return nil, err
			}
		}
	}
	dropEmptyRules(f)
	return f, nil
}

// redirect gives a call another action wherever the profile allows it.
func redirect(f *specs.LinuxSeccomp, name string, action specs.LinuxSeccompAction) error {
	var conditions [][]specs.LinuxSeccompArg
	named := false
	for i, rule := range f.Syscalls {
		if !slices.Contains(rule.Names, name) {
			continue
		}
		if named = true; allows(f.DefaultAction) && len(rule.Args) > 0 {
			return fmt.Errorf("the seccomp profile has conditions on %s, which monitoring cannot keep; allow or refuse that call whole", name)
		}
		if allows(rule.Action) {
			f.Syscalls[i].Names = slices.DeleteFunc(slices.Clone(rule.Names), func(n string) bool { return n == name })
			conditions = append(conditions, rule.Args)
		}
	}
	if !named && allows(f.DefaultAction) {
		conditions = append(conditions, nil)
	}
	add := func(action specs.LinuxSeccompAction, args ...specs.LinuxSeccompArg) {
		if action != f.DefaultAction {
			f.Syscalls = append(f.Syscalls, specs.LinuxSyscall{Names: []string{name}, Action: action, Args: args})
		}
	}
	for _, args := range conditions {
		flags, hasFlags := flagsArguments[name]
		if !hasFlags || len(args) > 0 {
			add(action, args...)
			continue
		}
		var anyBit uint64
		for _, bit := range flags.bits {
			anyBit |= bit
			add(action, specs.LinuxSeccompArg{Index: flags.index, Op: specs.OpMaskedEqual, Value: bit, ValueTwo: bit})
		}
		add(specs.ActAllow, specs.LinuxSeccompArg{Index: flags.index, Op: specs.OpMaskedEqual, Value: anyBit})
	}
	return nil
}
