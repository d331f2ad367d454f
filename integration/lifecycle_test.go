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

// inParallel calls do for 0 to total-1, a few at a time.
func inParallel(total, width int, do func(i int)) {
	var workers sync.WaitGroup
	for first := range width {
		workers.Go(func() {
			for i := first; i < total; i += width {
				do(i)
			}
		})
	}
	workers.Wait()
}

func TestShortRunsGiveTheirOutputAndExitCode(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		inParallel(count(200, 4), count(8, 2), func(i int) {
			got := n.ctrRun(fmt.Sprint("short", i), fmt.Sprintf("echo out %d; echo err %[1]d >&2; exit %[1]d", i), "--rm")
			assert.Equal(t, result{fmt.Sprintf("out %d\n", i), fmt.Sprintf("err %d\n", i), i}, got)
		})
		for i := range count(200, 4) {
			assert.Equal(t, i, *n.exitRecord(fmt.Sprint("short", i)).ExitCode)
		}
	})
}

func TestAWorkloadRunsOnTheBackendOfItsProfile(t *testing.T) {
	kernel := command(nil, "uname", "-r").stdout
	onEachBackend(t, "", func(t *testing.T, n *node) {
		got := n.run("uname -r").stdout
		assert.Equal(t, n.onRunc(), got == kernel, got) // the guest's kernel is another flavour
		assert.Equal(t, n.backend == "gvisor", strings.Contains(got, "gvisor"), got)
	})
}

func TestAProcessGetsItsUserFolderAndLimits(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		got := n.run("id -u; pwd; echo $GREETING; ulimit -n; hostname",
			oci.WithUIDGID(1000, 1000), oci.WithProcessCwd("/tmp"), oci.WithEnv([]string{"GREETING=hello"}), oci.WithHostname("box"),
			edit(func(s *specs.Spec) {
				s.Process.Rlimits = []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: 900, Hard: 900}}
			}))
		assert.Equal(t, result{stdout: "1000\n/tmp\nhello\n900\nbox\n"}, got)
		assert.Equal(t, result{stdout: "by name\n"}, n.run("echo by name >/dev/stdout"))
	})
}

// watchEvents collects a container's task events until its delete event.
func watchEvents(n *node, id string) func() []string {
	envelopes, _ := n.client.Subscribe(n.ctx, fmt.Sprintf(`topic~="^/tasks/",event.container_id==%q`, id))
	// The subscription is live once containerd has answered a later call.
	_, err := n.client.Version(n.ctx)
	require.NoError(n, err)
	return func() (topics []string) {
		for len(topics) == 0 || topics[len(topics)-1] != "delete" {
			select {
			case e := <-envelopes:
				topic := strings.TrimPrefix(e.Topic, "/tasks/")
				event, err := typeurl.UnmarshalAny(e.Event)
				require.NoError(n, err)
				if exit, ok := event.(*eventtypes.TaskExit); ok && exit.GetID() != id {
					topic = "exec-exit"
				}
				topics = append(topics, topic)
			case <-time.After(patience):
				require.FailNow(n, "no delete event", "after %v", topics)
			}
		}
		return topics
	}
}

func TestEveryEventComesInOrder(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.define(newID(), forever)
		events := watchEvents(n, b.container.ID())
		require.NoError(t, b.create(nil))
		assert.Equal(t, containerd.Created, b.status())
		require.NoError(t, b.Start(n.ctx))
		assert.Equal(t, containerd.Running, b.status())
		assert.Equal(t, 3, b.exec("exit 3").code)
		require.NoError(t, b.task.Pause(n.ctx))
		assert.Equal(t, containerd.Paused, b.status())
		require.NoError(t, b.task.Resume(n.ctx))
		lingering := b.startExec(forever, nil, nil)
		lingering.await("ready")
		b.signal(syscall.SIGKILL)
		assert.Equal(t, 137, lingering.wait())
		assert.Equal(t, 137, b.finish().code)
		assert.Equal(t, []string{
			"create", "start", "exec-added", "exec-started", "exec-exit", "paused", "resumed",
			"exec-added", "exec-started", "exec-exit", "exit", "delete",
		}, events())
	})
}

func TestSignalsReachOneProcessOrAll(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		const trapping = "trap 'echo usr1' USR1; trap 'exit 42' TERM; echo ready; while :; do sleep 0.1; done 2>/dev/null"
		b := n.define(newID(), trapping).start(nil)
		other := b.startExec(trapping, nil, nil)
		b.await("ready")
		other.await("ready")

		b.signal(syscall.SIGUSR1)
		b.await("usr1")
		assert.NotContains(t, other.stdout.String(), "usr1")
		if n.backend != "external" { // the stock shim sends nothing but SIGKILL to all
			b.signal(syscall.SIGUSR1, containerd.WithKillAll)
			other.await("usr1")
		}

		other.signal(syscall.SIGTERM)
		assert.Equal(t, 42, other.finish().code)
		assert.Equal(t, containerd.Running, b.status())
		b.signal(syscall.SIGTERM)
		assert.Equal(t, 42, b.finish().code)
	})
}

func TestKillingTwiceThenDeletingIsPrompt(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.serve()
		_, err := b.Delete(n.ctx)
		require.ErrorIs(t, err, errdefs.ErrFailedPrecondition)
		b.signal(syscall.SIGKILL)
		if err := b.Kill(n.ctx, syscall.SIGKILL); err != nil {
			require.ErrorIs(t, err, errdefs.ErrNotFound)
		}
		assert.Equal(t, 137, b.wait())
		require.ErrorIs(t, b.Kill(n.ctx, syscall.SIGKILL), errdefs.ErrNotFound)
		assert.Equal(t, 137, b.finish().code)
	})
}

func TestAContainerThatNeverStartedCanBeKilled(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.define(newID(), "echo ran", bind(t.TempDir(), "/data"))
		require.NoError(t, b.create(nil))
		b.signal(syscall.SIGKILL)
		assert.Equal(t, result{code: 137}, b.finish())
	})
}

func TestAPausedContainerStandsStill(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.define(newID(), "trap 'echo usr1' USR1; while :; do echo tick; sleep 0.02; done").start(nil)
		b.await("tick")
		require.NoError(t, b.task.Pause(n.ctx))
		_, err := b.addExec("true", nil, nil)
		require.ErrorIs(t, err, errdefs.ErrFailedPrecondition)
		b.signal(syscall.SIGUSR1)
		var frozen string
		eventually(t, "the output to stop", func() bool {
			frozen = b.stdout.String()
			time.Sleep(500 * time.Millisecond)
			return b.stdout.String() == frozen
		})
		assert.NotContains(t, frozen, "usr1")

		require.NoError(t, b.task.Resume(n.ctx))
		b.await("usr1")
		require.NoError(t, b.task.Pause(n.ctx))
		b.signal(syscall.SIGKILL)
		assert.Equal(t, 137, b.finish().code)
	})
}

func TestAMissingProgramIsAnErrorThatLeavesNothing(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.define(newID(), "", oci.WithProcessArgs("no-such-program"), bind(t.TempDir(), "/data"))
		err := b.create(nil)
		if err == nil {
			err = b.Start(n.ctx)
			assert.NotZero(t, b.finish().code)
		}
		require.ErrorContains(t, err, "no-such-program")

		p, err := n.serve().addExec("", nil, func(p *specs.Process) { p.Args = []string{"no-such-program"} })
		require.NoError(t, err)
		require.ErrorContains(t, p.Start(n.ctx), "no-such-program")
		_, err = p.Delete(n.ctx)
		require.NoError(t, err)
	})
}

func TestShortExecsGiveTheirExitCode(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.serve()
		for _, code := range []int{0, 1, 2, 128, 255} {
			assert.Equal(t, result{stdout: "hi\n", code: code}, b.exec(fmt.Sprint("echo hi; exit ", code)))
		}
		assert.Equal(t, 128+int(syscall.SIGTERM), b.exec("kill -TERM $$").code)
	})
}

func TestWritesReachTheSnapshotUnlessEphemeral(t *testing.T) {
	for rootfs, second := range map[string]string{"persistent": "run\nrun\n", "ephemeral": "run\n"} {
		t.Run(rootfs, func(t *testing.T) {
			onEachBackend(t, "rootfs = '"+rootfs+"'", func(t *testing.T, n *node) {
				b := n.define(newID(), "echo run >>/runs; cat /runs").start(nil)
				assert.Equal(t, result{stdout: "run\n"}, b.finish())
				assert.Equal(t, result{stdout: "run\n" + second}, b.start(nil).finish())
			})
		})
	}
}

func TestCheckpointAndRestoreAreRefused(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.serve()
		_, err := n.client.TaskService().Checkpoint(n.ctx, &tasks.CheckpointTaskRequest{ContainerID: b.ID()})
		n.requireRefused("checkpoint", errgrpc.ToNative(err))
		assert.Equal(t, containerd.Running, b.status())

		options, err := typeurl.MarshalAnyToProto(&runcoptions.Options{CriuImagePath: t.TempDir()})
		require.NoError(t, err)
		_, err = n.client.TaskService().Create(n.ctx, &tasks.CreateTaskRequest{ContainerID: n.define(newID(), "true").container.ID(), Options: options})
		n.requireRefused("checkpoint", errgrpc.ToNative(err))
	})
}

func TestAKilledShimLeavesNothingAndItsExitIsRecorded(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.serve()
		b.startExec(forever, nil, nil).await("ready")
		// Clean-up does not depend on the policy.
		write(t, n.policy, "broken")
		b.killShim()
		exit := n.exitRecord(b.ID())
		assert.Equal(t, 137, *exit.ExitCode)
		assert.Equal(t, "shim lost", exit.Reason)
	})
}

func TestAContainerOutlivesARestartOfContainerd(t *testing.T) {
	d := ownDaemon(t, &daemon{program: "containerd"})
	onBackends(t, func(t *testing.T, backend string) {
		n := newNode(t, d, "default").withProfile(backend, "")
		id := newID()
		require.Zero(t, n.ctrRun(id, "trap 'exit 7' TERM; while :; do echo tick; sleep 0.05; done", "--detach").code)
		d.stop(syscall.SIGKILL)
		d.start(t)

		b := &box{proc: proc{n: n}}
		var err error
		b.container, err = d.client.LoadContainer(n.ctx, id)
		require.NoError(t, err)
		defer b.remove()
		b.Process, err = b.container.Task(n.ctx, cio.NewAttach(cio.WithStreams(nil, &b.stdout, &b.stderr)))
		require.NoError(t, err)
		b.await("tick")
		seen := len(b.stdout.String())
		eventually(t, "more output", func() bool { return len(b.stdout.String()) > seen })
		events := watchEvents(n, id)
		b.signal(syscall.SIGTERM)
		assert.Equal(t, 7, b.finish().code)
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
				n := newNode(t, d, "default").withProfile(backend, "")
				assert.Equal(t, result{stdout: "hi\n", code: 5}, n.run("echo hi; exit 5"))
				n.refusal("annotation.unknown", annotate("io.bulkhead.trait", "x"))
				b := n.serve()
				assert.Equal(t, result{stdout: "inside\n"}, b.exec("echo inside"))
				b.killShim()
			})
		})
	}
}

func TestInfoHasWhatTheKubeletLooksFor(t *testing.T) {
	got := newNode(t, sharedDaemon(t), "default").ctr(nil, "plugins", "inspect-runtime", "--runtime", runtimeName)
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
	onEachBackend(t, "", func(t *testing.T, n *node) {
		for range count(5, 1) {
			b := n.serve()
			spec := must(b.container.Spec(n.ctx)).Process
			spec.Args = []string{"true"}
			calls := map[string]func() error{
				"exec": func() error {
					p, err := b.task.Exec(n.ctx, "x"+newID(), spec, cio.NullIO)
					if err != nil {
						return err
					}
					return p.Start(n.ctx)
				},
				"add an exec": func() error {
					_, err := b.task.Exec(n.ctx, "x"+newID(), spec, cio.NullIO)
					return err
				},
				"update": func() error { return b.task.Update(n.ctx, containerd.WithResources(memory(512*mib))) },
				"pids": func() error {
					_, err := b.task.Pids(n.ctx)
					return err
				},
			}
			stopped := must(b.Wait(n.ctx))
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
			time.Sleep(20 * time.Millisecond) // for calls to be under way
			b.signal(syscall.SIGKILL)
			<-stopped
			over.Store(true)
			callers.Wait()
			b.remove()
		}
		assert.NotContains(t, read(n.auditLog), `"refuse"`)
	})
}

// The kernel does not let init be reaped while an exec's exit has not been collected. An exec whose parent is
// stopped therefore holds the container in the moment of its exit.
func TestAContainerThatIsStillExitingRefusesNothing(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		if !n.onRunc() {
			t.Skip("only a container that shares the host's kernel can be held in its exit")
		}
		b := n.serve()
		added, err := b.addExec("true", nil, nil)
		require.NoError(t, err)
		parent := exec.Command("nsenter", "--pid", "--target", fmt.Sprint(b.Pid()), "sh", "-c", "echo in; exec sleep 1000")
		output := must(parent.StdoutPipe())
		require.NoError(t, parent.Start())
		defer func() { _, _ = parent.Process.Signal(syscall.SIGCONT), parent.Wait() }()
		must(output.Read(make([]byte, 1)))
		require.NoError(t, parent.Process.Signal(syscall.SIGSTOP))
		eventually(t, "the parent to stop", func() bool {
			return strings.Contains(read(fmt.Sprintf("/proc/%d/status", parent.Process.Pid)), "(stopped)")
		})
		require.NoError(t, syscall.Kill(int(b.Pid()), syscall.SIGKILL))
		eventually(t, "init to drop its root", func() bool {
			_, err := os.Stat(fmt.Sprintf("/proc/%d/root", b.Pid()))
			return err != nil
		})
		require.Equal(t, containerd.Running, b.status())

		_, err = b.addExec("true", nil, nil)
		assert.ErrorIs(t, err, errdefs.ErrFailedPrecondition)
		assert.ErrorIs(t, added.Start(n.ctx), errdefs.ErrFailedPrecondition)
		// The container's cgroup is still there, so these may work.
		_, pidsErr := b.task.Pids(n.ctx)
		_, statsErr := b.task.Metrics(n.ctx)
		updateErr := b.task.Update(n.ctx, containerd.WithResources(memory(512*mib)))
		pauseErr := b.task.Pause(n.ctx)
		if pauseErr == nil {
			pauseErr = b.task.Resume(n.ctx)
		}
		for _, err := range []error{pidsErr, statsErr, updateErr, pauseErr} {
			assert.True(t, err == nil || errdefs.IsFailedPrecondition(err), err)
		}
		assert.NotContains(t, read(n.auditLog), `"refuse"`)
	})
}

func TestAnExecInAContainerThatIsNeverStartedIsHeldToItsProfile(t *testing.T) {
	for reason, profile := range map[string]string{
		"lifetime of 1s exceeded": "limits.lifetime = '1s'",
		"killed by the rule":      "monitor.rules = [{ name = 'busy', event = 'cpu', cpus = 0.05, within = '1s', action = 'kill' }]",
	} {
		t.Run(reason, func(t *testing.T) {
			onEachBackend(t, profile, func(t *testing.T, n *node) {
				b := n.define(newID(), "true")
				require.NoError(t, b.create(nil))
				p, err := b.addExec("while :; do :; done", nil, nil)
				require.NoError(t, err)
				if !n.onRunc() {
					assert.ErrorIs(t, p.Start(n.ctx), errdefs.ErrFailedPrecondition)
					return
				}
				require.NoError(t, p.Start(n.ctx))
				assert.Equal(t, 137, p.wait())
				assert.Equal(t, 137, b.wait())
				assert.Contains(t, n.exitRecord(b.ID()).Reason, reason)
			})
		})
	}
}
