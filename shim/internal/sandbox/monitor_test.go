package sandbox_test

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
)

// reportExec reports that a program was run in a container.
func (f *fixture) reportExec(id string, args ...string) {
	f.Backend.Container(id).Request.Report(backends.Event{Kind: policy.EventExec, Pid: 2, File: args[0], Args: args})
}

func TestAKillRuleInOneMemberKillsThePod(t *testing.T) {
	const settings = `monitor.rules = [{ name = "no ssh", event = "exec", program = "/usr/bin/ssh", action = "kill" }]`
	withManager(t, settings, func(t *testing.T, f *fixture) {
		f.run(pod, sandboxtest.Pause(pod))
		f.run("member", sandboxtest.MemberOf(pod))

		f.reportExec("member", "/usr/bin/git")
		assert.Empty(t, f.exitReasons())

		f.reportExec("member", "/usr/bin/ssh")
		assert.Contains(t, f.exitReasons()["member"], "no ssh")
		assert.Contains(t, f.exitReasons()[pod], "no ssh")
	})
}

func TestARestartedMemberGetsNoNewLogBudget(t *testing.T) {
	withManager(t, `monitor = { events = ["exec"], max_log = "1MiB" }`, func(t *testing.T, f *fixture) {
		f.run(pod, sandboxtest.Pause(pod))
		first := f.run("first-run", sandboxtest.MemberOf(pod))
		for range 1000 {
			f.reportExec("first-run", "/bin/echo", strings.Repeat("long ", 400))
		}
		f.exit("first-run")
		require.NoError(t, first.Destroy(t.Context()))

		f.run("second-run", sandboxtest.MemberOf(pod))
		f.reportExec("second-run", "/bin/echo")
		f.exit("second-run")

		assert.Contains(t, f.Audit(), "exec first-run")
		assert.NotContains(t, f.Audit(), "exec second-run")
	})
}
