package seccompprofile

import (
	"fmt"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// flagsArgument is an argument of a system call in which one of bits must be set for the call to be an event.
type flagsArgument struct {
	index uint
	bits  []uint64
}

var (
	modifyingBits = []uint64{unix.O_WRONLY, unix.O_RDWR, unix.O_CREAT, unix.O_TRUNC}
	fastOpenBits  = []uint64{unix.MSG_FASTOPEN}
)

// flagsArguments let the filter allow the common calls, such as an open for reading, without a notification.
var flagsArguments = map[string]flagsArgument{
	"open":     {1, modifyingBits},
	"openat":   {2, modifyingBits},
	"sendto":   {3, fastOpenBits},
	"sendmsg":  {2, fastOpenBits},
	"sendmmsg": {3, fastOpenBits},
}

func allows(action specs.LinuxSeccompAction) bool {
	return action == specs.ActAllow || action == specs.ActLog
}

// replaceAllow gives a system call another action wherever the profile allows it. It may leave rules that name no call.
func replaceAllow(profile *specs.LinuxSeccomp, name string, action specs.LinuxSeccompAction) error {
	conditions, err := removeAllow(profile, name)
	if err != nil {
		return err
	}

	flags, hasFlags := flagsArguments[name]
	for _, args := range conditions {
		if !hasFlags || len(args) > 0 {
			addRule(profile, name, action, args...)
			continue
		}

		// A rule cannot test for any of several bits. So each bit gets its own rule, and a last one allows the call
		// without them.
		var mask uint64
		for _, bit := range flags.bits {
			mask |= bit
			addRule(profile, name, action, maskedEqual(flags.index, bit, bit))
		}
		addRule(profile, name, specs.ActAllow, maskedEqual(flags.index, mask, 0))
	}
	return nil
}

// removeAllow takes a system call out of the rules that allow it, and returns each set of argument conditions under
// which it was allowed. An empty set means that it was allowed unconditionally.
func removeAllow(profile *specs.LinuxSeccomp, name string) ([][]specs.LinuxSeccompArg, error) {
	var conditions [][]specs.LinuxSeccompArg
	hasRule := false
	for i, rule := range profile.Syscalls {
		if !slices.Contains(rule.Names, name) {
			continue
		}
		hasRule = true

		// The call is then allowed wherever the conditions do not hold, and no rule can express that.
		if allows(profile.DefaultAction) && len(rule.Args) > 0 {
			return nil, fmt.Errorf("the seccomp profile has conditions on %s, which monitoring cannot keep; "+
				"allow or refuse that call whole", name)
		}
		if allows(rule.Action) {
			// The names are cloned because the original profile shares them.
			names := slices.Clone(rule.Names)
			profile.Syscalls[i].Names = slices.DeleteFunc(names, func(other string) bool { return other == name })
			conditions = append(conditions, rule.Args)
		}
	}

	if !hasRule && allows(profile.DefaultAction) {
		conditions = append(conditions, nil)
	}
	return conditions, nil
}

// addRule appends a rule, unless its action is the default one, for which no rule is needed.
func addRule(profile *specs.LinuxSeccomp, name string, action specs.LinuxSeccompAction, args ...specs.LinuxSeccompArg) {
	if action != profile.DefaultAction {
		profile.Syscalls = append(profile.Syscalls, specs.LinuxSyscall{Names: []string{name}, Action: action, Args: args})
	}
}

// maskedEqual returns the condition that argument&mask == value.
func maskedEqual(index uint, mask, value uint64) specs.LinuxSeccompArg {
	return specs.LinuxSeccompArg{Index: index, Op: specs.OpMaskedEqual, Value: mask, ValueTwo: value}
}

func dropEmptyRules(profile *specs.LinuxSeccomp) {
	profile.Syscalls = slices.DeleteFunc(profile.Syscalls, func(rule specs.LinuxSyscall) bool {
		return len(rule.Names) == 0
	})
}
