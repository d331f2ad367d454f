package child

import (
	"os"
	"os/exec"
	"os/signal"
	"testing"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

func TestMain(m *testing.M) {
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, unix.SIGCHLD)
	go func() {
		for range exits {
			_ = reaper.Reap()
		}
	}()
	os.Exit(m.Run())
}

func TestAdoptAfterTheProcessWasReaped(t *testing.T) {
	watcher := NewExitWatcher()
	defer watcher.Close()
	reaped, err := Start(exec.Command("sh", "-c", "exit 7"), nil)
	require.NoError(t, err)
	reaped.Wait()

	require.Equal(t, 7, watcher.Adopt(reaped.Pid(), nil).Wait().Status)
}

func TestSignalBeforeAndAfterTheExit(t *testing.T) {
	process, err := Start(exec.Command("sleep", "60"), nil)
	require.NoError(t, err)
	require.False(t, process.Ended())

	require.NoError(t, process.Signal(t.Context(), unix.SIGKILL))
	require.Equal(t, backends.Killed, process.Wait().Status)
	require.True(t, process.Ended())
	require.ErrorIs(t, process.Signal(t.Context(), unix.SIGKILL), os.ErrProcessDone)
}
