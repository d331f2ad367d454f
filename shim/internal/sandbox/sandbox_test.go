package sandbox_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox/sandboxtest"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

func TestOneCallKillsAWholePodAndNothingElse(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		f.run(pod, sandboxtest.Pause(pod))
		first := f.run("first", sandboxtest.MemberOf(pod))
		f.create("unstarted", sandboxtest.MemberOf(pod))
		f.run("stranger")

		first.Sandbox().Kill(t.Context(), "a reason")

		assert.Equal(t, map[string]string{pod: "a reason", "first": "a reason", "unstarted": "a reason"}, f.exitReasons())
	})
}

func TestAMemberThatJoinsADyingPodCannotStart(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		pause := f.run(pod, sandboxtest.Pause(pod))
		release := f.Backend.Block("SignalAll")
		defer release()
		pause.Sandbox().Kill(t.Context(), "a reason")

		late := f.create("late", sandboxtest.MemberOf(pod))
		require.ErrorContains(t, late.CheckCanStart(), "the pod pod has stopped")
	})
}

func TestAStoppedPodTakesNoMember(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		f.run(pod, sandboxtest.Pause(pod))
		f.exit(pod)

		_, err := f.Manager.Admit(t.Context(), f.Request("late", sandboxtest.MemberOf(pod)))
		require.ErrorContains(t, err, "[pod.missing]")
	})
}

func TestALoneContainerIsNoPodToJoin(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		f.run("lone")

		_, err := f.Manager.Admit(t.Context(), f.Request("intruder", sandboxtest.MemberOf("lone")))
		require.ErrorContains(t, err, "[pod.missing]")
	})
}

func TestAPodKeepsThePolicyThatItStartedWith(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		f.run(pod, sandboxtest.Pause(pod))
		f.WritePolicy(`capabilities.allow = ["CAP_SYS_ADMIN"]`)

		_, err := f.Manager.Admit(t.Context(), f.Request("member", sandboxtest.MemberOf(pod), sandboxtest.WithSysAdmin))
		require.ErrorIs(t, err, errdefs.ErrPermissionDenied)
		f.run("newcomer", sandboxtest.WithSysAdmin)
	})
}

func TestNothingRunsInASandboxThatHasNotBooted(t *testing.T) {
	withManager(t, filtered, func(t *testing.T, f *fixture) {
		f.Backend.OwnNetworkStack = true
		pause := f.create(pod, sandboxtest.Pause(pod))
		member := f.create("member", sandboxtest.MemberOf(pod))

		require.ErrorIs(t, member.CheckCanStart(), errdefs.ErrFailedPrecondition)
		_, err := pause.Exec(t.Context(), sandboxtest.Process(), backends.Stdio{})
		require.ErrorIs(t, err, errdefs.ErrFailedPrecondition)
		assert.Empty(t, f.Host.Gateways())

		f.start(pause)
		f.start(member)
	})
}

func TestAFailedStartEndsThePodOnlyIfItIsThePauseContainers(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		pause := f.create(pod, sandboxtest.Pause(pod))
		first := f.create("first", sandboxtest.MemberOf(pod))
		f.create("second", sandboxtest.MemberOf(pod))
		f.Backend.Fail("Start", errInjected)

		require.ErrorIs(t, first.Start(t.Context()), errInjected)
		assert.Equal(t, map[string]string{"first": "start failed"}, f.exitReasons())

		require.ErrorIs(t, pause.Start(t.Context()), errInjected)
		assert.Len(t, f.exitReasons(), 3)
	})
}

func TestAPodsLifetimeCountsFromItsFirstProcess(t *testing.T) {
	const reason = "lifetime of 1h0m0s exceeded"
	for name, firstProcess := range map[string]func(t *testing.T, f *fixture){
		"the pause container": func(_ *testing.T, f *fixture) {
			f.run(pod, sandboxtest.Pause(pod))
		},
		"a member": func(_ *testing.T, f *fixture) {
			f.create(pod, sandboxtest.Pause(pod))
			f.run("early", sandboxtest.MemberOf(pod))
		},
		"an exec": func(t *testing.T, f *fixture) {
			_, err := f.create(pod, sandboxtest.Pause(pod)).Exec(t.Context(), sandboxtest.Process(), backends.Stdio{})
			require.NoError(t, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			withManager(t, `limits.lifetime = "1h"`, func(t *testing.T, f *fixture) {
				firstProcess(t, f)
				time.Sleep(59 * time.Minute)
				f.run("late", sandboxtest.MemberOf(pod))
				assert.Empty(t, f.exitReasons())

				time.Sleep(time.Minute)
				assert.Equal(t, reason, f.exitReasons()[pod])
				assert.Equal(t, reason, f.exitReasons()["late"])
			})
		})
	}
}

func TestGraceWarnsEachRunningContainerOfAPodButItsPauseContainer(t *testing.T) {
	withManager(t, `limits = { lifetime = "1h", grace = "10m" }`, func(t *testing.T, f *fixture) {
		f.run(pod, sandboxtest.Pause(pod))
		f.run("early", sandboxtest.MemberOf(pod))
		f.run("finished", sandboxtest.MemberOf(pod))
		f.exit("finished")
		time.Sleep(49 * time.Minute)
		f.run("late", sandboxtest.MemberOf(pod))
		unstarted := f.create("unstarted", sandboxtest.MemberOf(pod))
		assert.Len(t, f.exitReasons(), 1)

		time.Sleep(time.Minute)
		assert.Equal(t, map[string]string{"finished": "", "early": "", "late": ""}, f.exitReasons())
		assert.Equal(t, 128+int(syscall.SIGTERM), f.Backend.Container("late").Wait().Status)
		require.ErrorContains(t, unstarted.CheckCanStart(), "is about to end")

		time.Sleep(10 * time.Minute)
		assert.Equal(t, "lifetime of 1h0m0s exceeded", f.exitReasons()[pod])
		var warned []string
		for _, record := range f.AuditRecords() {
			if record.Event == "grace" {
				warned = append(warned, record.ID)
			}
		}
		assert.ElementsMatch(t, []string{"early", "late"}, warned)
	})
}

func TestAContainerThatOutlastsItsGraceIsKilledEvenIfPaused(t *testing.T) {
	withManager(t, `limits = { lifetime = "1h", grace = "10m" }`, func(t *testing.T, f *fixture) {
		c := f.run("app")
		require.NoError(t, c.Pause(t.Context()))
		f.Backend.Fail("Signal", errInjected)
		time.Sleep(59 * time.Minute)
		assert.Empty(t, f.exitReasons())
		assert.Equal(t, state.Paused, c.Record().Status)

		time.Sleep(time.Minute)
		assert.Equal(t, map[string]string{"app": "lifetime of 1h0m0s exceeded"}, f.exitReasons())
	})
}

func TestTheRecordOnDiskFollowsTheContainer(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		stored := func() *state.Record {
			record, err := f.Store.Find(sandboxtest.Namespace, "app")
			require.NoError(t, err)
			return record
		}
		c := f.create("app", func(spec *specs.Spec) { spec.Linux.CgroupsPath = "test.slice:bulkhead:app" })
		assert.Equal(t, state.Created, stored().Status)
		assert.True(t, stored().SystemdCgroup)

		f.start(c)
		require.NoError(t, c.Pause(t.Context()))
		assert.Equal(t, state.Paused, stored().Status)

		require.NoError(t, c.Resume(t.Context()))
		assert.Equal(t, state.Running, stored().Status)

		f.exit("app")
		assert.Equal(t, state.Stopped, stored().Status)
		assert.NotNil(t, stored().Exit)
	})
}

func TestTheNextAuditRecordCountsThoseThatWereMissed(t *testing.T) {
	withManager(t, "", func(t *testing.T, f *fixture) {
		c := f.run("app")
		repair := f.BreakAuditLog()
		c.RecordExecExit(t.Context(), "first", backends.Exit{}, "")
		c.RecordExecExit(t.Context(), "second", backends.Exit{}, "")

		repair()
		f.exit("app")
		assert.Equal(t, 2, f.AuditRecords()[0].Missed)
	})
}
