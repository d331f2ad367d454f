package tap

import (
	"fmt"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// calls are the system calls behind each event. A runtime skips a name that the machine lacks.
var calls = map[string][]string{
	policy.EventExec:    {"execve", "execveat"},
	policy.EventConnect: {"connect"},
	policy.EventWrite:   {"open", "openat", "openat2", "creat"},
}

// flagsArgument lets the kernel pass a file that is opened for reading without asking.
var flagsArgument = map[string]uint{"open": 1, "openat": 2}

func allows(action specs.LinuxSeccompAction) bool {
	return action == specs.ActAllow || action == specs.ActLog
}

// filter returns a profile that refuses all that the given one does, and tells
// a listener of the calls that it allows for the events.
func filter(profile *specs.LinuxSeccomp, events []string, listener string) (*specs.LinuxSeccomp, error) {
	f := specs.LinuxSeccomp{DefaultAction: specs.ActAllow}
	if profile != nil {
		f = *profile
	}
	if f.ListenerPath != "" {
		return nil, fmt.Errorf("the seccomp profile has the listener %s, and monitoring needs that place; remove it", f.ListenerPath)
	}
	// Another architecture has other calls, and io_uring needs none.
	f.ListenerPath, f.Architectures, f.Syscalls = listener, nil, slices.Clone(f.Syscalls)
	if err := redirect(&f, "io_uring_setup", specs.ActErrno); err != nil {
		return nil, err
	}
	for _, event := range events {
		for _, name := range calls[event] {
			if err := redirect(&f, name, specs.ActNotify); err != nil {
				return nil, err
			}
		}
	}
	f.Syscalls = slices.DeleteFunc(f.Syscalls, func(rule specs.LinuxSyscall) bool { return len(rule.Names) == 0 })
	return &f, nil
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
		index, hasFlags := flagsArgument[name]
		if !hasFlags || len(args) > 0 {
			add(action, args...)
			continue
		}
		for mode, action := range []specs.LinuxSeccompAction{unix.O_RDONLY: specs.ActAllow, unix.O_WRONLY: action, unix.O_RDWR: action, unix.O_ACCMODE: action} {
			add(action, specs.LinuxSeccompArg{Index: index, Op: specs.OpMaskedEqual, Value: unix.O_ACCMODE, ValueTwo: uint64(mode)})
		}
	}
	return nil
}
