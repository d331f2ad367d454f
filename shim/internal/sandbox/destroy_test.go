package sandbox_test

import (
	"os"
	"os/exec"
	"testing"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

func TestTheRecordStaysUntilAllElseIsGone(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		request := f.Request("app")
		c := f.start(f.createFrom(request))
		f.exit("app")

		for _, step := range []string{"Unpin", "UnmountRootfs"} {
			f.Host.Fail(step, errInjected)
			require.ErrorIs(t, c.Destroy(t.Context()), errInjected)
			_, err := f.Store.Load(request.GetBundle())
			require.NoError(t, err)
			f.Host.Fail(step, nil)
		}

		require.NoError(t, c.Destroy(t.Context()))
		f.AssertNothingLeft(request)
	})
}

func TestAClashOfNamesLeavesTheOtherContainerAlone(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		first := f.run("app")

		_, err := f.Manager.Admit(t.Context(), f.Request("app"))

		require.ErrorIs(t, err, errdefs.ErrAlreadyExists)
		assert.NotContains(t, f.Backend.Calls(), "Destroy app")
		assert.True(t, first.Record().Claimed())
	})
}

// newOrphan creates a container whose record names another process as its shim.
func newOrphan(t *testing.T, env *sandboxtest.Env) (*taskapi.CreateTaskRequest, *state.Record) {
	shim := exec.CommandContext(t.Context(), "sleep", "1000")
	require.NoError(t, shim.Start())
	t.Cleanup(func() { _ = shim.Wait() })

	env.Host.RealSockets = true
	request := env.Request("app")
	c, err := env.Manager.Admit(t.Context(), request)
	require.NoError(t, err)
	require.NoError(t, c.Create(t.Context(), backends.Stdio{}))

	record := c.Record()
	record.Shim = proc.Identify(shim.Process.Pid)
	require.NoError(t, record.Save())
	return request, record
}

func TestAnOrphanIsRemovedWithoutItsPolicyOrItsBundle(t *testing.T) {
	env := sandboxtest.New(t)
	request, record := newOrphan(t, env)
	require.NoError(t, os.Remove(env.PolicyPath))
	require.NoError(t, os.RemoveAll(request.GetBundle()))

	require.NoError(t, env.Manager.RemoveOrphan(t.Context(), record))

	assert.False(t, record.Shim.Alive())
	assert.Equal(t, []string{"admit app", "exit app: shim lost"}, env.Audit())
	env.AssertNothingLeft(request)
}

func TestAnOrphansExitIsLoggedOnlyOnce(t *testing.T) {
	env := sandboxtest.New(t)
	request, record := newOrphan(t, env)
	env.Backend.FailOnce("Destroy", errInjected)
	require.ErrorIs(t, env.Manager.RemoveOrphan(t.Context(), record), errInjected)

	record, err := env.Store.Load(request.GetBundle())
	require.NoError(t, err)
	require.NoError(t, env.Manager.RemoveOrphan(t.Context(), record))

	assert.Equal(t, []string{"admit app", "exit app: shim lost"}, env.Audit())
}

func TestAnOrphanOfAnUnknownBackendKeepsItsRecord(t *testing.T) {
	env := sandboxtest.New(t)
	_, record := newOrphan(t, env)
	record.Backend = "future"
	require.NoError(t, record.Save())

	require.ErrorContains(t, env.Manager.RemoveOrphan(t.Context(), record), "has no backend future")
	assert.True(t, record.Claimed())
}
