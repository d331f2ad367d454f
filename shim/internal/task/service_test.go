package task

import (
	"context"
	"os"
	"syscall"
	"testing"
	"testing/synctest"

	cgroupstats "github.com/containerd/cgroups/v3/cgroup2/stats"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/fakebackend"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
)

func TestAContainersWholeLife(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		request := f.Request(app)
		_, err := f.service.Create(t.Context(), request)
		require.NoError(t, err)
		require.NoError(t, f.start(""))
		assert.True(t, f.busy.Load())

		f.Backend.Container(app).Exit(3)
		exit, err := f.service.Wait(t.Context(), &taskapi.WaitRequest{ID: app})
		require.NoError(t, err)
		assert.EqualValues(t, 3, exit.GetExitStatus())

		deleted, err := f.service.Delete(t.Context(), &taskapi.DeleteRequest{ID: app})
		require.NoError(t, err)
		assert.EqualValues(t, 3, deleted.GetExitStatus())
		assert.Equal(t, []string{"create", "start", "exit app", "delete"}, f.events())
		assert.False(t, f.busy.Load())
		f.AssertNothingLeft(request)
	})
}

func TestShutdownStopsTheShimOnceAndOnlyWithoutContainers(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		shutDown := func() {
			_, err := f.service.Shutdown(t.Context(), &taskapi.ShutdownRequest{})
			require.NoError(t, err)
		}
		f.mustCreate()
		shutDown()
		assert.Zero(t, f.stops.Load())

		require.NoError(t, f.delete(""))
		shutDown()
		shutDown()
		assert.EqualValues(t, 1, f.stops.Load())

		_, err := f.service.Create(t.Context(), f.Request(app))
		require.ErrorIs(t, err, errdefs.ErrUnavailable)
	})
}

func TestRequestsAreLegalOnlyInTheirStatuses(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustCreate()
		require.ErrorContains(t, f.pause(), "cannot pause a created process")

		require.NoError(t, f.start(""))
		require.ErrorContains(t, f.start(""), "cannot start a running process")
		require.ErrorContains(t, f.resume(), "cannot resume a running process")

		require.NoError(t, f.pause())
		require.ErrorContains(t, f.exec("job", sandboxtest.Process()), "cannot exec in a paused process")
		require.ErrorContains(t, f.delete(""), "cannot delete a paused process")

		require.NoError(t, f.resume())
		c.Exit(0)
		assert.Equal(t, []string{"create", "start", "paused", "resumed", "exit app"}, f.events())
		require.ErrorIs(t, f.start(""), errdefs.ErrFailedPrecondition)
	})
}

func TestPausingAContainerPausesItsExecs(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.mustRun()
		f.mustRunExec("job")

		require.NoError(t, f.pause())
		assert.Equal(t, paused, f.status("job"))

		f.Backend.FailOnce("Resume", errInjected)
		require.ErrorIs(t, f.resume(), errInjected)
		assert.Equal(t, paused, f.status("job"))

		require.NoError(t, f.resume())
		assert.Equal(t, running, f.status("job"))
	})
}

func TestAnExecNeedsAFreeIDAndAnAdmittedProcess(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.mustRun()
		privileged := sandboxtest.Process()
		privileged.Capabilities.Bounding = []string{"CAP_SYS_ADMIN"}

		require.ErrorIs(t, f.exec("", sandboxtest.Process()), errdefs.ErrInvalidArgument)
		require.ErrorIs(t, f.exec(app, sandboxtest.Process()), errdefs.ErrAlreadyExists)
		require.ErrorIs(t, f.exec("job", privileged), errdefs.ErrPermissionDenied)
		require.ErrorIs(t, f.start("job"), errdefs.ErrNotFound)

		require.NoError(t, f.exec("job", sandboxtest.Process()))
		require.ErrorIs(t, f.exec("job", sandboxtest.Process()), errdefs.ErrAlreadyExists)
		assert.Equal(t, []string{"admit app", "refuse app/job", "admit app/job"}, f.Audit())
	})
}

func TestEveryAdmittedExecGetsAnExitRecord(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustRun()
		require.NoError(t, f.exec("unstarted", sandboxtest.Process()))
		require.ErrorIs(t, f.kill("unstarted"), errdefs.ErrFailedPrecondition)

		require.NoError(t, f.exec("broken", sandboxtest.Process()))
		f.Backend.FailOnce("Exec", errInjected)
		require.ErrorIs(t, f.start("broken"), errInjected)

		c.Exit(0)
		synctest.Wait()
		require.NoError(t, f.delete(""))
		assert.Subset(t, f.Audit(), []string{"exec-exit app/broken: start failed", "exec-exit app/unstarted: never started"})
	})
}

func TestKillReachesOneProcessUnlessItAsksForAll(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.mustRun()
		f.mustRunExec("first")
		f.mustRunExec("second")

		require.NoError(t, f.kill("first"))
		assert.Equal(t, stopped, f.status("first"))
		assert.Equal(t, running, f.status("second"))
		require.NoError(t, f.delete("first"))

		_, err := f.service.Kill(t.Context(), &taskapi.KillRequest{ID: app, Signal: uint32(syscall.SIGTERM), All: true})
		require.NoError(t, err)
		assert.EqualValues(t, 143, f.state("second").GetExitStatus())
		assert.EqualValues(t, 143, f.state("").GetExitStatus())
	})
}

func TestAFailedDeleteCanBeTriedAgain(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.mustCreate()
		f.Backend.FailOnce("Destroy", errInjected)

		require.ErrorIs(t, f.delete(""), errInjected)
		assert.True(t, f.busy.Load())
		require.NoError(t, f.delete(""))
		assert.Equal(t, []string{"create", "exit app", "delete"}, f.events())
	})
}

func TestWaitEndsWithItsContext(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.mustRun()
		ctx, cancel := context.WithCancel(t.Context())
		cancel()

		_, err := f.service.Wait(ctx, &taskapi.WaitRequest{ID: app})
		require.ErrorIs(t, err, context.Canceled)
	})
}

func TestUpdateIsAdmittedAndCheckpointIsRefused(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustRun()

		resources := &anypb.Any{Value: []byte(`{"pids":{"limit":9}}`)}
		_, err := f.service.Update(t.Context(), &taskapi.UpdateTaskRequest{ID: app, Resources: resources})
		require.NoError(t, err)
		assert.EqualValues(t, 9, c.Limits().Pids)

		_, err = f.service.Checkpoint(t.Context(), &taskapi.CheckpointTaskRequest{ID: app})
		require.ErrorIs(t, err, errdefs.ErrPermissionDenied)
		assert.Equal(t, []string{"admit app", "admit app", "refuse app"}, f.Audit())
	})
}

func TestPidsAndConnectDescribeTheProcesses(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustRun()
		f.mustRunExec("job")

		pids, err := f.service.Pids(t.Context(), &taskapi.PidsRequest{ID: app})
		require.NoError(t, err)
		require.Len(t, pids.GetProcesses(), 2)
		init, job := pids.GetProcesses()[0], pids.GetProcesses()[1]
		assert.EqualValues(t, c.Pid(), init.GetPid())
		assert.Nil(t, init.GetInfo())
		assert.EqualValues(t, fakebackend.FirstExecPid, job.GetPid())
		assert.Contains(t, string(job.GetInfo().GetValue()), "job")

		connected, err := f.service.Connect(t.Context(), &taskapi.ConnectRequest{ID: app})
		require.NoError(t, err)
		assert.EqualValues(t, os.Getpid(), connected.GetShimPid())
		assert.EqualValues(t, c.Pid(), connected.GetTaskPid())
	})
}

func TestStatsFailOnlyWhileTheContainerRuns(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustRun()
		request := &taskapi.StatsRequest{ID: app}

		response, err := f.service.Stats(t.Context(), request)
		require.NoError(t, err)
		var metrics cgroupstats.Metrics
		require.NoError(t, proto.Unmarshal(response.GetStats().GetValue(), &metrics))
		assert.EqualValues(t, 1, metrics.GetPids().GetCurrent())

		f.Backend.Fail("Stats", errInjected)
		_, err = f.service.Stats(t.Context(), request)
		require.ErrorIs(t, err, errInjected)

		c.Exit(0)
		_, err = f.service.Stats(t.Context(), request)
		require.NoError(t, err)
	})
}

func TestOnlyARunningProcessIsResized(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		resize := func() {
			_, err := f.service.ResizePty(t.Context(), &taskapi.ResizePtyRequest{ID: app, ExecID: "job", Width: 80})
			require.NoError(t, err)
		}
		f.mustRun()
		require.NoError(t, f.exec("job", sandboxtest.Process()))
		resize()
		assert.NotContains(t, f.Backend.Calls(), "Resize app")

		require.NoError(t, f.start("job"))
		resize()
		assert.Contains(t, f.Backend.Calls(), "Resize app")
	})
}

func TestDeleteOrphanReportsTheExitThatItRecords(t *testing.T) {
	env := sandboxtest.New(t)
	env.Host.RealSockets = true
	request := env.Request(app)
	c, err := env.Manager.Admit(t.Context(), request)
	require.NoError(t, err)
	require.NoError(t, c.Create(t.Context(), backends.Stdio{}))
	record := c.Record()
	// The record names this process as the shim, which would be killed.
	record.Shim = proc.Identity{}

	response, err := DeleteOrphan(t.Context(), env.Manager, record)

	require.NoError(t, err)
	assert.EqualValues(t, backends.Killed, response.GetExitStatus())
	env.AssertNothingLeft(request)
}
