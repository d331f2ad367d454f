package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/api/services/tasks/v1"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/opencontainers/runtime-spec/specs-go/features"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestShortRunsGiveTheirOutputAndExitCode(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		inParallel(scaled(200, 4), scaled(8, 2), func(i int) {
			got := h.ctrRun(fmt.Sprint("short", i), fmt.Sprintf("echo out %d; echo err %[1]d >&2; exit %[1]d", i), "--rm")
			assert.Equal(t, result{fmt.Sprintf("out %d\n", i), fmt.Sprintf("err %d\n", i), i}, got)
		})
		for i := range scaled(200, 4) {
			assert.Equal(t, i, *h.exitRecord(fmt.Sprint("short", i)).ExitCode)
		}
	})
}

func TestAWorkloadRunsOnTheBackendOfItsProfile(t *testing.T) {
	kernel := runCommand(nil, "uname", "-r").stdout
	onEachBackend(t, "", func(t *testing.T, h *host) {
		got := h.run("uname -r").stdout
		assert.Equal(t, h.usesHostKernel(), got == kernel, got) // A guest's kernel is another build.
		assert.Equal(t, h.backend == "gvisor", strings.Contains(got, "gvisor"), got)
	})
}

func TestAProcessGetsItsUserDirectoryAndLimits(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		got := h.run("id -u; pwd; echo $GREETING; ulimit -n; hostname",
			oci.WithUIDGID(1000, 1000), oci.WithProcessCwd("/tmp"), oci.WithEnv([]string{"GREETING=hello"}),
			oci.WithHostname("box"),
			editSpec(func(s *specs.Spec) {
				s.Process.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 900, Hard: 900}}
			}))
		assert.Equal(t, result{stdout: "1000\n/tmp\nhello\n900\nbox\n"}, got)
		assert.Equal(t, result{stdout: "by name\n"}, h.run("echo by name >/dev/stdout"))
	})
}

// watchEvents collects a container's task events until its delete event.
func watchEvents(h *host, id string) func() []string {
	envelopes, _ := h.client.Subscribe(h.ctx, fmt.Sprintf(`topic~="^/tasks/",event.container_id==%q`, id))
	// The subscription is live once containerd has answered a later call.
	_, err := h.client.Version(h.ctx)
	require.NoError(h, err)
	return func() (topics []string) {
		for len(topics) == 0 || topics[len(topics)-1] != "delete" {
			select {
			case e := <-envelopes:
				topic := strings.TrimPrefix(e.Topic, "/tasks/")
				event, err := typeurl.UnmarshalAny(e.Event)
				require.NoError(h, err)
				if exit, ok := event.(*eventtypes.TaskExit); ok && exit.GetID() != id {
					topic = "exec-exit"
				}
				topics = append(topics, topic)
			case <-time.After(waitTimeout):
				require.FailNow(h, "no delete event", "after %v", topics)
			}
		}
		return topics
	}
}

func TestEveryEventComesInOrder(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.newContainer(newID(), runForever)
		events := watchEvents(h, c.meta.ID())
		require.NoError(t, c.create(nil))
		assert.Equal(t, containerd.Created, c.status())
		require.NoError(t, c.Start(h.ctx))
		assert.Equal(t, containerd.Running, c.status())
		assert.Equal(t, 3, c.exec("exit 3").code)
		require.NoError(t, c.task.Pause(h.ctx))
		assert.Equal(t, containerd.Paused, c.status())
		require.NoError(t, c.task.Resume(h.ctx))
		lingering := c.startExec(runForever, nil, nil)
		lingering.awaitOutput("ready")
		c.signal(syscall.SIGKILL)
		assert.Equal(t, 137, lingering.wait())
		assert.Equal(t, 137, c.finish().code)
		assert.Equal(t, []string{
			"create", "start", "exec-added", "exec-started", "exec-exit", "paused", "resumed",
			"exec-added", "exec-started", "exec-exit", "exit", "delete",
		}, events())
	})
}

func TestSignalsReachOneProcessOrAll(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		const trapping = "trap 'echo usr1' USR1; trap 'exit 42' TERM; echo ready; while :; do sleep 0.1; done 2>/dev/null"
		c := h.newContainer(newID(), trapping).start(nil)
		other := c.startExec(trapping, nil, nil)
		c.awaitOutput("ready")
		other.awaitOutput("ready")

		c.signal(syscall.SIGUSR1)
		c.awaitOutput("usr1")
		assert.NotContains(t, other.stdout.String(), "usr1")
		if h.backend != "external" { // The stock shim sends only SIGKILL to all processes.
			c.signal(syscall.SIGUSR1, containerd.WithKillAll)
			other.awaitOutput("usr1")
		}

		other.signal(syscall.SIGTERM)
		assert.Equal(t, 42, other.finish().code)
		assert.Equal(t, containerd.Running, c.status())
		c.signal(syscall.SIGTERM)
		assert.Equal(t, 42, c.finish().code)
	})
}

func TestKillingTwiceThenDeletingIsPrompt(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.startIdle()
		_, err := c.Delete(h.ctx)
		require.ErrorIs(t, err, errdefs.ErrFailedPrecondition)
		c.signal(syscall.SIGKILL)
		if err := c.Kill(h.ctx, syscall.SIGKILL); err != nil {
			require.ErrorIs(t, err, errdefs.ErrNotFound)
		}
		assert.Equal(t, 137, c.wait())
		require.ErrorIs(t, c.Kill(h.ctx, syscall.SIGKILL), errdefs.ErrNotFound)
		assert.Equal(t, 137, c.finish().code)
	})
}

func TestAContainerThatNeverStartedCanBeKilled(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.newContainer(newID(), "echo ran", bind(t.TempDir(), "/data"))
		require.NoError(t, c.create(nil))
		c.signal(syscall.SIGKILL)
		assert.Equal(t, result{code: 137}, c.finish())
	})
}

func TestAPausedContainerIsFrozen(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.newContainer(newID(), "trap 'echo usr1' USR1; while :; do echo tick; sleep 0.02; done").start(nil)
		c.awaitOutput("tick")
		require.NoError(t, c.task.Pause(h.ctx))
		_, err := c.addExec("true", nil, nil)
		require.ErrorIs(t, err, errdefs.ErrFailedPrecondition)
		c.signal(syscall.SIGUSR1)
		var frozen string
		eventually(t, "the output to stop", func() bool {
			frozen = c.stdout.String()
			time.Sleep(500 * time.Millisecond)
			return c.stdout.String() == frozen
		})
		assert.NotContains(t, frozen, "usr1")

		require.NoError(t, c.task.Resume(h.ctx))
		c.awaitOutput("usr1")
		require.NoError(t, c.task.Pause(h.ctx))
		c.signal(syscall.SIGKILL)
		assert.Equal(t, 137, c.finish().code)
	})
}

func TestAMissingProgramIsAnErrorThatLeavesNothing(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.newContainer(newID(), "", oci.WithProcessArgs("no-such-program"), bind(t.TempDir(), "/data"))
		err := c.create(nil)
		if err == nil {
			err = c.Start(h.ctx)
			assert.NotZero(t, c.finish().code)
		}
		require.ErrorContains(t, err, "no-such-program")

		p, err := h.startIdle().addExec("", nil, func(p *specs.Process) { p.Args = []string{"no-such-program"} })
		require.NoError(t, err)
		require.ErrorContains(t, p.Start(h.ctx), "no-such-program")
		_, err = p.Delete(h.ctx)
		require.NoError(t, err)
	})
}

func TestShortExecsGiveTheirExitCode(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.startIdle()
		for _, code := range []int{0, 1, 2, 128, 255} {
			assert.Equal(t, result{stdout: "hi\n", code: code}, c.exec(fmt.Sprint("echo hi; exit ", code)))
		}
		assert.Equal(t, 128+int(syscall.SIGTERM), c.exec("kill -TERM $$").code)
	})
}

func TestWritesReachTheSnapshotUnlessEphemeral(t *testing.T) {
	for rootfs, second := range map[string]string{"persistent": "run\nrun\n", "ephemeral": "run\n"} {
		t.Run(rootfs, func(t *testing.T) {
			onEachBackend(t, "rootfs = '"+rootfs+"'", func(t *testing.T, h *host) {
				c := h.newContainer(newID(), "echo run >>/runs; cat /runs").start(nil)
				assert.Equal(t, result{stdout: "run\n"}, c.finish())
				assert.Equal(t, result{stdout: "run\n" + second}, c.start(nil).finish())
			})
		})
	}
}

func TestCheckpointAndRestoreAreRefused(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.startIdle()
		_, err := h.client.TaskService().Checkpoint(h.ctx, &tasks.CheckpointTaskRequest{ContainerID: c.ID()})
		h.requireRefused("checkpoint", errgrpc.ToNative(err))
		assert.Equal(t, containerd.Running, c.status())

		options, err := typeurl.MarshalAnyToProto(&runcoptions.Options{CriuImagePath: t.TempDir()})
		require.NoError(t, err)
		_, err = h.client.TaskService().Create(h.ctx, &tasks.CreateTaskRequest{
			ContainerID: h.newContainer(newID(), "true").meta.ID(),
			Options:     options,
		})
		h.requireRefused("checkpoint", errgrpc.ToNative(err))
	})
}

func TestAKilledShimLeavesNothingAndItsExitIsRecorded(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.startIdle()
		c.startExec(runForever, nil, nil).awaitOutput("ready")
		// Clean-up does not depend on the policy.
		writeFile(t, h.policy, "broken")
		c.killShim()
		exit := h.exitRecord(c.ID())
		assert.Equal(t, 137, *exit.ExitCode)
		assert.Equal(t, "shim lost", exit.Reason)
	})
}

func TestAContainerOutlivesARestartOfContainerd(t *testing.T) {
	d := ownDaemon(t, &daemon{program: "containerd"})
	onBackends(t, func(t *testing.T, backend string) {
		h := newHost(t, d, "default").withProfile(backend, "")
		id := newID()
		require.Zero(t, h.ctrRun(id, "trap 'exit 7' TERM; while :; do echo tick; sleep 0.05; done", "--detach").code)
		d.stop(syscall.SIGKILL)
		d.start(t)

		c := &container{process: process{host: h}}
		var err error
		c.meta, err = d.client.LoadContainer(h.ctx, id)
		require.NoError(t, err)
		defer c.remove()
		c.Process, err = c.meta.Task(h.ctx, cio.NewAttach(cio.WithStreams(nil, &c.stdout, &c.stderr)))
		require.NoError(t, err)
		c.awaitOutput("tick")
		seen := len(c.stdout.String())
		eventually(t, "more output", func() bool { return len(c.stdout.String()) > seen })
		events := watchEvents(h, id)
		c.signal(syscall.SIGTERM)
		assert.Equal(t, 7, c.finish().code)
		assert.Equal(t, []string{"exit", "delete"}, events())
	})
}

func TestOlderContainerdsRunTheSameBinary(t *testing.T) {
	for _, program := range []string{"containerd-debian", "containerd-1.7"} {
		t.Run(program, func(t *testing.T) {
			if testing.Short() {
				t.Skip("containerd's version makes no difference to a backend, so make test alone runs this")
			}
			d := ownDaemon(t, &daemon{program: program})
			version, err := d.client.Version(t.Context())
			require.NoError(t, err)
			t.Log("containerd", version.Version)
			onBackends(t, func(t *testing.T, backend string) {
				h := newHost(t, d, "default").withProfile(backend, "")
				assert.Equal(t, result{stdout: "hi\n", code: 5}, h.run("echo hi; exit 5"))
				h.requireCreateRefused("annotation.unknown", annotate("io.bulkhead.trait", "x"))
				c := h.startIdle()
				assert.Equal(t, result{stdout: "inside\n"}, c.exec("echo inside"))
				c.killShim()
			})
		})
	}
}

func TestInfoHasWhatTheKubeletLooksFor(t *testing.T) {
	got := newHost(t, sharedDaemon(t), "default").ctr(nil, "plugins", "inspect-runtime", "--runtime", runtimeName)
	require.Zero(t, got.code, got.stderr)
	var info struct {
		Name     string
		Features features.Features
	}
	require.NoError(t, json.Unmarshal([]byte(got.stdout), &info), got.stdout)
	assert.Equal(t, runtimeName, info.Name)
	assert.Contains(t, info.Features.MountOptions, "rro")
	assert.Contains(t, info.Features.Linux.Namespaces, "user")
	assert.True(t, *info.Features.Linux.MountExtensions.IDMap.Enabled)
}

func TestCallsThatMeetAContainersExitAreFailedPreconditions(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		for range scaled(5, 1) {
			c := h.startIdle()
			spec := must(c.meta.Spec(h.ctx)).Process
			spec.Args = []string{"true"}
			calls := map[string]func() error{
				"exec": func() error {
					p, err := c.task.Exec(h.ctx, "x"+newID(), spec, cio.NullIO)
					if err != nil {
						return err
					}
					return p.Start(h.ctx)
				},
				"add an exec": func() error {
					_, err := c.task.Exec(h.ctx, "x"+newID(), spec, cio.NullIO)
					return err
				},
				"update": func() error { return c.task.Update(h.ctx, containerd.WithResources(memoryResources(512*mib))) },
				"pids": func() error {
					_, err := c.task.Pids(h.ctx)
					return err
				},
			}
			stopped := must(c.Wait(h.ctx))
			var callers sync.WaitGroup
			var over atomic.Bool
			for name, call := range calls {
				callers.Go(func() {
					for !over.Load() {
						if err := call(); err != nil {
							assert.ErrorIs(t, err, errdefs.ErrFailedPrecondition, name)
							return
						}
					}
				})
			}
			time.Sleep(20 * time.Millisecond) // Let the calls get under way.
			c.signal(syscall.SIGKILL)
			<-stopped
			over.Store(true)
			callers.Wait()
			c.remove()
		}
		assert.NotContains(t, readFile(h.auditLog), `"refuse"`)
	})
}

// The kernel does not let init be reaped while an exec's exit has not been collected. An exec whose parent is
// stopped therefore holds the container in the moment of its exit.
func TestAContainerThatIsStillExitingRefusesNothing(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		if !h.usesHostKernel() {
			t.Skip("only a container that shares the host's kernel can be held in its exit")
		}
		c := h.startIdle()
		added, err := c.addExec("true", nil, nil)
		require.NoError(t, err)
		parent := exec.Command("nsenter", "--pid", "--target", fmt.Sprint(c.Pid()), "sh", "-c", "echo in; exec sleep 1000")
		output := must(parent.StdoutPipe())
		require.NoError(t, parent.Start())
		defer func() {
			_ = parent.Process.Signal(syscall.SIGCONT)
			_ = parent.Wait()
		}()
		must(output.Read(make([]byte, 1)))
		require.NoError(t, parent.Process.Signal(syscall.SIGSTOP))
		eventually(t, "the parent to stop", func() bool {
			return strings.Contains(readFile(fmt.Sprintf("/proc/%d/status", parent.Process.Pid)), "(stopped)")
		})
		require.NoError(t, syscall.Kill(int(c.Pid()), syscall.SIGKILL))
		eventually(t, "init to drop its root", func() bool {
			_, err := os.Stat(fmt.Sprintf("/proc/%d/root", c.Pid()))
			return err != nil
		})
		require.Equal(t, containerd.Running, c.status())

		_, err = c.addExec("true", nil, nil)
		assert.ErrorIs(t, err, errdefs.ErrFailedPrecondition)
		assert.ErrorIs(t, added.Start(h.ctx), errdefs.ErrFailedPrecondition)
		// The container's cgroup is still there, so these may work.
		_, pidsErr := c.task.Pids(h.ctx)
		_, statsErr := c.task.Metrics(h.ctx)
		updateErr := c.task.Update(h.ctx, containerd.WithResources(memoryResources(512*mib)))
		pauseErr := c.task.Pause(h.ctx)
		if pauseErr == nil {
			pauseErr = c.task.Resume(h.ctx)
		}
		for _, err := range []error{pidsErr, statsErr, updateErr, pauseErr} {
			assert.True(t, err == nil || errdefs.IsFailedPrecondition(err), err)
		}
		assert.NotContains(t, readFile(h.auditLog), `"refuse"`)
	})
}

func TestAnExecInAContainerThatIsNeverStartedIsHeldToItsProfile(t *testing.T) {
	for reason, profile := range map[string]string{
		"lifetime of 1s exceeded": "limits.lifetime = '1s'",
		"killed by the rule": "monitor.rules = [{ name = 'busy', event = 'cpu', cpus = 0.05, " +
			"within = '1s', action = 'kill' }]",
	} {
		t.Run(reason, func(t *testing.T) {
			onEachBackend(t, profile, func(t *testing.T, h *host) {
				c := h.newContainer(newID(), "true")
				require.NoError(t, c.create(nil))
				p, err := c.addExec("while :; do :; done", nil, nil)
				require.NoError(t, err)
				if !h.usesHostKernel() {
					assert.ErrorIs(t, p.Start(h.ctx), errdefs.ErrFailedPrecondition)
					return
				}
				require.NoError(t, p.Start(h.ctx))
				assert.Equal(t, 137, p.wait())
				assert.Equal(t, 137, c.wait())
				assert.Contains(t, h.exitRecord(c.ID()).Reason, reason)
			})
		})
	}
}
