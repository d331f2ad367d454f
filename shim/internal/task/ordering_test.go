package task

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
)

func TestAnExitDuringStartIsPublishedAfterTheStart(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustCreate()
		release := f.Backend.Block("Start")
		started := inBackground(func() error { return f.start("") })

		c.Exit(7)
		assert.Equal(t, []string{"create"}, f.events())

		release()
		require.NoError(t, <-started)
		assert.Equal(t, []string{"create", "start", "exit app"}, f.events())
		assert.Equal(t, stopped, f.status(""))
		assert.EqualValues(t, 7, f.state("").GetExitStatus())
	})
}

func TestAnOOMKillDuringStartIsPublishedBetweenTheStartAndTheExit(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustCreate()
		release := f.Backend.Block("Start")
		started := inBackground(func() error { return f.start("") })

		c.ReportOOM()
		c.Exit(backends.Killed)
		synctest.Wait()
		release()

		require.NoError(t, <-started)
		assert.Equal(t, []string{"create", "start", "oom", "exit app"}, f.events())
		assert.Equal(t, []string{"admit app", "exit app: out of memory"}, f.Audit())
	})
}

func TestAnOOMKillOfAnotherProcessIsNotTheReasonForAnExit(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustRun()
		c.ReportOOM()
		c.Exit(0)

		assert.Equal(t, []string{"create", "start", "oom", "exit app"}, f.events())
		assert.Equal(t, []string{"admit app", "exit app"}, f.Audit())
	})
}

func TestAContainerWhoseStartHangsCanBeKilledAndDeleted(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.mustCreate()
		f.Backend.Block("Start")
		started := inBackground(func() error { return f.start("") })
		assert.Equal(t, created, f.status(""))

		began := time.Now()
		require.NoError(t, f.kill(""))
		require.NoError(t, f.delete(""))

		assert.Equal(t, exitGracePeriod, time.Since(began))
		require.Error(t, <-started)
		assert.Equal(t, []string{"create", "exit app", "delete"}, f.events())
	})
}

func TestAFailedStartKillsTheContainer(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.mustCreate()
		f.Backend.Fail("Start", errInjected)

		require.ErrorIs(t, f.start(""), errInjected)
		assert.Equal(t, []string{"create", "exit app"}, f.events())
		assert.Equal(t, []string{"admit app", "exit app: start failed"}, f.Audit())
	})
}

func TestAKillDuringDeleteFindsTheProcessFinished(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.mustCreate()
		release := f.Backend.Block("Destroy")
		deleted := inBackground(func() error { return f.delete("") })

		require.ErrorIs(t, f.kill(""), errFinished)
		assert.NotContains(t, f.Backend.Calls(), "Signal app")

		release()
		require.NoError(t, <-deleted)
		require.ErrorIs(t, f.kill(""), errdefs.ErrNotFound)
		assert.Equal(t, []string{"admit app", "exit app: never started"}, f.Audit())
	})
}

func TestADeleteDuringKillLeavesTheKillNothingToDo(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustRun()
		release := f.Backend.Block("Signal")
		killed := inBackground(func() error { return f.kill("") })
		require.ErrorIs(t, f.delete(""), errdefs.ErrFailedPrecondition)

		c.Exit(0)
		synctest.Wait()
		require.NoError(t, f.delete(""))

		release()
		require.ErrorIs(t, <-killed, errFinished)
		assert.Equal(t, []string{"create", "start", "exit app", "delete"}, f.events())
	})
}

func TestOnlyOneOfTwoDeletesDestroysTheContainer(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.mustRun().Exit(0)
		synctest.Wait()
		release := f.Backend.Block("Destroy")
		first := inBackground(func() error { return f.delete("") })
		second := inBackground(func() error { return f.delete("") })

		release()
		require.NoError(t, <-first)
		require.ErrorIs(t, <-second, errdefs.ErrNotFound)
		assert.Equal(t, []string{"Create app", "EnforceLimits app", "Start app", "Destroy app"}, f.Backend.Calls())
	})
}

func TestDeleteGivesUpOnAContainerThatCannotBeKilled(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.mustCreate()
		f.Backend.FailOnce("SignalAll", errInjected)

		require.ErrorIs(t, f.delete(""), errdefs.ErrUnavailable)
		require.NoError(t, f.delete(""))
	})
}

func TestTheExitsOfExecsArePublishedBeforeInits(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustRun()
		job := f.mustRunExec("job")

		c.Exit(0)
		assert.Equal(t, running, f.status(""))

		job.Exit(backends.Killed)
		assert.Equal(t, []string{"create", "start", "exec-added", "exec-started", "exit job", "exit app"}, f.events())
		assert.Equal(t, []string{"admit app", "admit app/job", "exec-exit app/job", "exit app"}, f.Audit())
	})
}

func TestAnExecThatNeverExitsDelaysInitsExitOnlyForTheGracePeriod(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustRun()
		f.mustRunExec("job")

		c.Exit(0)
		time.Sleep(exitGracePeriod)
		assert.Equal(t, stopped, f.status(""))
	})
}

func TestExecsAreKilledWithInitIfTheyShareAPIDNamespaceWithOthers(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.WritePolicy(`mode = "audit"`)
		f.Backend.Capabilities.HostNamespaces = true
		c := f.mustRun(func(spec *specs.Spec) {
			isPID := func(ns specs.LinuxNamespace) bool { return ns.Type == specs.PIDNamespace }
			spec.Linux.Namespaces = slices.DeleteFunc(spec.Linux.Namespaces, isPID)
		})
		f.mustRunExec("job")

		c.Exit(0)
		assert.Equal(t, []string{"create", "start", "exec-added", "exec-started", "exit job", "exit app"}, f.events())
	})
}

func TestAnExecThatInitsExitOvertakesFailsAsStopped(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustRun()
		require.NoError(t, f.exec("job", sandboxtest.Process()))
		release := f.Backend.Block("Exec")
		started := inBackground(func() error { return f.start("job") })

		c.Exit(0)
		assert.Equal(t, []string{"create", "start", "exec-added"}, f.events())

		release()
		require.ErrorContains(t, <-started, "cannot exec in a stopped process")
		assert.Equal(t, []string{"create", "start", "exec-added", "exit app"}, f.events())
		assert.Equal(t, stopped, f.status("job"))
	})
}

func TestInitsExitDoesNotWaitForTheNetworkOfAnExec(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		f.WritePolicy(`network.egress = "public"`)
		f.Host.GatewayDelay = time.Second
		c := f.mustCreate()
		require.NoError(t, f.exec("job", sandboxtest.Process()))
		started := inBackground(func() error { return f.start("job") })

		c.Exit(0)
		assert.Equal(t, stopped, f.status(""))

		require.ErrorIs(t, <-started, errdefs.ErrFailedPrecondition)
		assert.NotContains(t, f.Backend.Calls(), "Exec app")
	})
}

func TestNoExecStartsWhileInitsExitWaitsForAnother(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustRun()
		f.mustRunExec("slow")
		require.NoError(t, f.exec("late", sandboxtest.Process()))

		c.Exit(0)
		require.Equal(t, running, f.status(""))
		callsBefore := f.Backend.Calls()

		require.ErrorIs(t, f.start("late"), errdefs.ErrFailedPrecondition)
		assert.Equal(t, callsBefore, f.Backend.Calls())
	})
}

func TestAPauseThatInitsExitOvertakesFailsAsStopped(t *testing.T) {
	withService(t, func(t *testing.T, f *fixture) {
		c := f.mustRun()
		f.Backend.Intercept("Pause", func(context.Context) error {
			c.Exit(0)
			return errInjected
		})

		require.ErrorContains(t, f.pause(), "cannot pause a stopped process")
		assert.Equal(t, []string{"create", "start", "exit app"}, f.events())
	})
}
