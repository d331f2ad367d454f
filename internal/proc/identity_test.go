package proc

import (
	"os/exec"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// startSleeper starts a process in the given process group. With 0, it leads a new one.
func startSleeper(t *testing.T, group int) Identity {
	t.Helper()
	cmd := exec.Command("sleep", "60")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pgid: group}
	require.NoError(t, cmd.Start())
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	return Identify(cmd.Process.Pid)
}

func TestKillSparesAProcessThatReusedThePID(t *testing.T) {
	process := startSleeper(t, 0)
	earlier := Identity{Pid: process.Pid, Started: process.Started - 1}
	require.False(t, earlier.Alive())
	earlier.Kill()
	require.True(t, process.Alive())

	process.Kill()
	require.False(t, process.Alive(), "a zombie is not alive")
}

func TestKillGroupKillsOnlyTheGroupInItsSession(t *testing.T) {
	leader := startSleeper(t, 0)
	member := startSleeper(t, leader.Pid)
	spared := startSleeper(t, leader.Pid)
	outsider := startSleeper(t, 0)
	session, err := unix.Getsid(leader.Pid)
	require.NoError(t, err)
	leader.Kill()

	leader.KillGroup(session+1, spared)
	require.True(t, member.Alive(), "the session differs")
	Identity{Pid: leader.Pid, Started: leader.Started - 1}.KillGroup(session, spared)
	require.True(t, member.Alive(), "the leader's PID was reused")

	leader.KillGroup(session, spared)
	require.False(t, member.Alive())
	require.True(t, spared.Alive())
	require.True(t, outsider.Alive())
}
