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

func actionsFor(f *specs.LinuxSeccomp, name string) (actions []specs.LinuxSeccompAction) {
	for _, rule := range f.Syscalls {
		if slices.Contains(rule.Names, name) {
			actions = append(actions, rule.Action)
		}
	}
	return actions
}

func TestAFilterAllowsNothingThatItsProfileRefuses(t *testing.T) {
	strict := &specs.LinuxSeccomp{DefaultAction: specs.ActErrno, Syscalls: []specs.LinuxSyscall{{Names: []string{"read", "execve", "openat", "io_uring_setup"}, Action: specs.ActAllow}}}
	before := fmt.Sprint(strict)
	f, err := Notifying(strict, backends.AllEvents(), "socket")
	require.NoError(t, err)
	for name, want := range map[string]string{
		"read": "[SCMP_ACT_ALLOW]", "execve": "[SCMP_ACT_NOTIFY]", "connect": "[]", "io_uring_setup": "[]",
		"openat": "[SCMP_ACT_NOTIFY SCMP_ACT_NOTIFY SCMP_ACT_NOTIFY SCMP_ACT_NOTIFY SCMP_ACT_ALLOW]",
	} {
		assert.Equal(t, want, fmt.Sprint(actionsFor(f, name)), name)
	}
	assert.Equal(t, before, fmt.Sprint(strict))

	loose := &specs.LinuxSeccomp{DefaultAction: specs.ActAllow, Syscalls: []specs.LinuxSyscall{{Names: []string{"connect"}, Action: specs.ActKill}}}
	f, err = Notifying(loose, backends.AllEvents(), "socket")
	require.NoError(t, err)
	for name, want := range map[string]string{"connect": "[SCMP_ACT_KILL]", "execveat": "[SCMP_ACT_NOTIFY]", "io_uring_setup": "[SCMP_ACT_ERRNO]"} {
		assert.Equal(t, want, fmt.Sprint(actionsFor(f, name)), name)
	}
	loose.Syscalls[0].Args = []specs.LinuxSeccompArg{{Op: specs.OpEqualTo}}
	_, err = Notifying(loose, backends.AllEvents(), "socket")
	assert.ErrorContains(t, err, "conditions on connect")
}

func TestAFilterLeavesNoCallToATracer(t *testing.T) {
	traced := &specs.LinuxSeccomp{
		DefaultAction: specs.ActTrace,
		Syscalls:      []specs.LinuxSyscall{{Names: []string{"connect"}, Action: specs.ActTrace}},
	}
	f, err := Notifying(traced, backends.AllEvents(), "socket")
	require.NoError(t, err)
	assert.Equal(t, specs.ActErrno, f.DefaultAction)
	assert.Equal(t, []specs.LinuxSeccompAction{specs.ActErrno}, actionsFor(f, "connect"))
	assert.Equal(t, specs.ActTrace, traced.Syscalls[0].Action, "the spec that was admitted stays as it is")
}
