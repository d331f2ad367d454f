package seccompprofile

import (
	"fmt"
	"slices"
	"testing"

	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

type actions = []specs.LinuxSeccompAction

// actionsFor returns the action of each rule that names a system call.
func actionsFor(profile *specs.LinuxSeccomp, name string) actions {
	var found actions
	for _, rule := range profile.Syscalls {
		if slices.Contains(rule.Names, name) {
			found = append(found, rule.Action)
		}
	}
	return found
}

func TestNotifyingAllowsNothingThatAnAllowListRefuses(t *testing.T) {
	original := &specs.LinuxSeccomp{
		DefaultAction: specs.ActErrno,
		Syscalls: []specs.LinuxSyscall{
			{Names: []string{"read", "execve", "openat", "io_uring_setup"}, Action: specs.ActAllow},
		},
	}
	before := fmt.Sprint(original)

	profile, err := Notifying(original, backends.AllEvents(), "socket")
	require.NoError(t, err)
	for name, want := range map[string]actions{
		"read":           {specs.ActAllow},
		"execve":         {specs.ActNotify},
		"openat":         {specs.ActNotify, specs.ActNotify, specs.ActNotify, specs.ActNotify, specs.ActAllow},
		"connect":        nil,
		"io_uring_setup": nil,
	} {
		assert.Equal(t, want, actionsFor(profile, name), name)
	}
	assert.Equal(t, before, fmt.Sprint(original), "the original profile must not change")
}

func TestNotifyingAllowsNothingThatADenyListRefuses(t *testing.T) {
	original := &specs.LinuxSeccomp{
		DefaultAction: specs.ActAllow,
		Syscalls:      []specs.LinuxSyscall{{Names: []string{"connect"}, Action: specs.ActKill}},
	}

	profile, err := Notifying(original, backends.AllEvents(), "socket")
	require.NoError(t, err)
	for name, want := range map[string]actions{
		"connect":        {specs.ActKill},
		"execveat":       {specs.ActNotify},
		"io_uring_setup": {specs.ActErrno},
	} {
		assert.Equal(t, want, actionsFor(profile, name), name)
	}

	original.Syscalls[0].Args = []specs.LinuxSeccompArg{{Op: specs.OpEqualTo}}
	_, err = Notifying(original, backends.AllEvents(), "socket")
	assert.ErrorContains(t, err, "conditions on connect")
}

func TestNotifyingLeavesNoCallToATracer(t *testing.T) {
	original := &specs.LinuxSeccomp{
		DefaultAction: specs.ActTrace,
		Syscalls:      []specs.LinuxSyscall{{Names: []string{"connect"}, Action: specs.ActTrace}},
	}

	profile, err := Notifying(original, backends.AllEvents(), "socket")
	require.NoError(t, err)
	assert.Equal(t, specs.ActErrno, profile.DefaultAction)
	assert.Equal(t, actions{specs.ActErrno}, actionsFor(profile, "connect"))
	assert.Equal(t, specs.ActTrace, original.Syscalls[0].Action, "the original profile must not change")
}
