package integration

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	v2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	mib = 1 << 20
	// hog doubles a string until something stops it.
	hog = "s=0123456789abcdef; while :; do s=$s$s; done"
)

func cgroupV2() bool {
	_, err := os.Stat("/sys/fs/cgroup/cgroup.controllers")
	return err == nil
}

// usage is the part of a container's metrics that is the same on v1 and v2.
type usage struct{ memory, memoryLimit, cpu, pids, pidsLimit uint64 }

func (b *box) usage() usage {
	metric, err := b.task.Metrics(b.n.ctx)
	require.NoError(b.n, err)
	if cgroupV2() {
		var m v2.Metrics
		require.NoError(b.n, typeurl.UnmarshalTo(metric.GetData(), &m))
		require.NotNil(b.n, m.GetIo(), "nerdctl stats crashes without it")
		return usage{m.GetMemory().GetUsage(), m.GetMemory().GetUsageLimit(), m.GetCPU().GetUsageUsec(), m.GetPids().GetCurrent(), m.GetPids().GetLimit()}
	}
	var m v1.Metrics
	require.NoError(b.n, typeurl.UnmarshalTo(metric.GetData(), &m))
	memory := m.GetMemory().GetUsage()
	return usage{memory.GetUsage(), memory.GetLimit(), m.GetCPU().GetUsage().GetTotal(), m.GetPids().GetCurrent(), m.GetPids().GetLimit()}
}

func memory(bytes int64) *specs.LinuxResources {
	return &specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: &bytes, Swap: &bytes}}
}

func withMemory(bytes int64) oci.SpecOpts {
	return edit(func(s *specs.Spec) { s.Linux.Resources.Memory = memory(bytes).Memory })
}

func TestRunningOutOfMemoryIs137AndAnEventBeforeTheExit(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		for range count(5, 1) {
			b := n.define(newID(), hog, withMemory(96*mib))
			events := watchEvents(n, b.container.ID())
			assert.Equal(t, 137, b.start(nil).finish().code)
			assert.Equal(t, []string{"create", "start", "oom", "exit", "delete"}, slices.Compact(events()))
			assert.Equal(t, "out of memory", n.exitRecord(b.ID()).Reason)
		}
	})
}

func TestAnExecThatRunsOutOfMemoryIsReportedAtOnce(t *testing.T) {
	n := newNode(t, sharedDaemon(t), "default").withProfile("runc", "")
	b := n.serve(withMemory(64 * mib))
	ooms, _ := n.client.Subscribe(n.ctx, `topic=="/tasks/oom"`)
	assert.Equal(t, 137, b.exec(hog).code)
	eventually(t, "an OOM event", func() bool { return received(ooms) })
	assert.Equal(t, containerd.Running, b.status())
}

func received[T any](c <-chan T) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestStatsPidsAndUpdate(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, n *node) {
		b := n.serve(withMemory(256 * mib))
		used := b.usage()
		assert.EqualValues(t, 256*mib, used.memoryLimit)
		assert.Positive(t, used.memory)
		assert.Positive(t, used.cpu)
		assert.Positive(t, used.pids)

		require.NoError(t, b.task.Update(n.ctx, containerd.WithResources(memory(192*mib))))
		assert.EqualValues(t, 192*mib, b.usage().memoryLimit)

		other := b.startExec(forever, nil, nil)
		pids, err := b.task.Pids(n.ctx)
		require.NoError(t, err)
		execs := map[uint32]string{}
		for _, p := range pids {
			var details runcoptions.ProcessDetails
			if p.Info != nil && len(p.Info.GetValue()) > 0 {
				require.NoError(t, typeurl.UnmarshalTo(p.Info, &details))
			}
			execs[p.Pid] = details.GetExecID()
		}
		assert.Contains(t, execs, b.Pid())
		assert.Equal(t, other.ID(), execs[other.Pid()])
	})
}

func TestAProfilesLimitsAreADefaultAndACeiling(t *testing.T) {
	onEachBackend(t, "limits = { memory = '256MiB', cpus = 1.5, pids = 400 }", func(t *testing.T, n *node) {
		b := n.serve()
		assert.EqualValues(t, 256*mib, b.usage().memoryLimit)
		assert.EqualValues(t, 400, b.usage().pidsLimit)
		quota := read("/sys/fs/cgroup/cpu"+cgroupRoot+"/"+b.ID()+"/cpu.cfs_quota_us") + read("/sys/fs/cgroup"+cgroupRoot+"/"+b.ID()+"/cpu.max")
		assert.True(t, strings.HasPrefix(quota, "150000"), quota)
		assert.Subset(t, n.records(b.ID())[0].Changes, []string{"limited memory to 256MiB", "limited cpus to 1.5", "limited pids to 400"})

		n.requireRefused("limits.ceiling", b.task.Update(n.ctx, containerd.WithResources(memory(512*mib))))
		require.NoError(t, b.task.Update(n.ctx, containerd.WithResources(memory(200*mib))))
		assert.EqualValues(t, 200*mib, b.usage().memoryLimit)

		assert.EqualValues(t, 256*mib, n.serve(withMemory(1024*mib)).usage().memoryLimit)
		assert.EqualValues(t, 200*mib, n.serve(withMemory(200*mib)).usage().memoryLimit)
	})
}

func TestAContainerIsKilledAtTheEndOfItsLifetime(t *testing.T) {
	onEachBackend(t, "limits.lifetime = '1s'", func(t *testing.T, n *node) {
		b := n.define(newID(), "trap '' TERM; sleep 1000").start(nil)
		assert.Equal(t, 137, b.finish().code)
		assert.Equal(t, "lifetime of 1s exceeded", n.exitRecord(b.ID()).Reason)
	})
}

func TestADiskLimitHoldsOrRulesTheBackendOut(t *testing.T) {
	onEachBackend(t, "rootfs = 'ephemeral'\nlimits.disk = '16MiB'", func(t *testing.T, n *node) {
		if n.onRunc() {
			assert.Contains(t, n.refusal("backend.none"), "limits.disk")
			return
		}
		assert.Zero(t, n.run("head -c 4000000 /dev/zero >/file").code)
		got := n.run("dd if=/dev/zero of=/file bs=1M count=40")
		assert.NotZero(t, got.code)
		assert.Contains(t, got.stderr, "No space left")
	})
}

// cgroupDirs returns a container's directories for the controllers that limits need.
func cgroupDirs(id string) (dirs []string) {
	if cgroupV2() {
		return []string{"/sys/fs/cgroup" + cgroupRoot + "/" + id}
	}
	for _, controller := range []string{"memory", "cpu", "pids"} {
		dirs = append(dirs, "/sys/fs/cgroup/"+controller+cgroupRoot+"/"+id)
	}
	return dirs
}

// kernelLimits are what a cgroup's files say. swap includes memory.
type kernelLimits struct{ memory, swap, quota, pids int64 }

func limitsIn(dirs ...string) kernelLimits {
	number := func(file string) (n int64) {
		for _, dir := range dirs {
			_, _ = fmt.Sscan(read(dir+"/"+file), &n)
		}
		return n
	}
	if !cgroupV2() {
		return kernelLimits{number("memory.limit_in_bytes"), number("memory.memsw.limit_in_bytes"), number("cpu.cfs_quota_us"), number("pids.max")}
	}
	found := kernelLimits{memory: number("memory.max"), quota: number("cpu.max"), pids: number("pids.max")}
	if read(dirs[0]+"/memory.swap.max") != "max\n" {
		found.swap = found.memory + number("memory.swap.max")
	}
	return found
}

func (l kernelLimits) update() containerd.UpdateTaskOpts {
	return containerd.WithResources(&specs.LinuxResources{
		Memory: &specs.LinuxMemory{Limit: &l.memory, Swap: &l.swap}, Pids: &specs.LinuxPids{Limit: &l.pids},
		CPU: &specs.LinuxCPU{Quota: &l.quota, Period: new(uint64(100_000))},
	})
}

const limitsProfile = "limits = { memory = '256MiB', cpus = 1.5, pids = 400 }"

// requireLimitsFollowUpdates creates and starts a container under limitsProfile, whose cgroup has the given directories.
func (b *box) requireLimitsFollowUpdates(dirs ...string) {
	n := b.n
	expect := func(when string, want kernelLimits) {
		got := limitsIn(dirs...)
		switch n.backend {
		case "firecracker": // the rest are in the guest
			assert.Equal(n, want.quota, got.quota, when)
			assert.InDelta(n, 512*mib, got.memory, 256*mib, when)
		case "wasm": // a module has one thread
			got.pids = want.pids
			fallthrough
		default:
			assert.Equal(n, want, got, when)
		}
	}
	ceiling := kernelLimits{256 * mib, 256 * mib, 150_000, 400}
	require.NoError(n, b.create(nil))
	expect("after Create", ceiling)
	require.NoError(n, b.Start(n.ctx))
	b.await("ready")
	expect("after Start", ceiling)
	for _, want := range []kernelLimits{{160 * mib, 192 * mib, 80_000, 300}, ceiling} {
		require.NoError(n, b.task.Update(n.ctx, want.update()))
		if underSystemd {
			shell(n, "systemctl daemon-reload")
		}
		expect("after Update", want)
	}
}

// existingCgroup returns the ID of a container whose cgroup has been made for it.
func existingCgroup(t *testing.T) string {
	id := newID()
	for _, dir := range cgroupDirs(id) {
		require.NoError(t, os.MkdirAll(dir, 0o755))
	}
	if cgroupV2() {
		for _, parent := range []string{"", cgroupRoot} {
			write(t, "/sys/fs/cgroup"+parent+"/cgroup.subtree_control", "+memory +cpu +pids")
		}
	}
	return id
}

func TestLimitsHoldWhoeverMadeTheCgroup(t *testing.T) {
	onEachBackend(t, limitsProfile, func(t *testing.T, n *node) {
		for _, id := range []string{existingCgroup(t), newID()}[:count(2, 1)] {
			n.define(id, forever).requireLimitsFollowUpdates(cgroupDirs(id)...)
		}
	})
	t.Run("a pod", func(t *testing.T) {
		needBackend(t, "gvisor")
		n, id := newNode(t, sharedDaemon(t), "k8s.io").withProfile("gvisor", limitsProfile), existingCgroup(t)
		pause := n.define(id, "exec sleep 1000", podAnnotations("sandbox", id)).start(nil)
		require.Equal(t, kernelLimits{256 * mib, 256 * mib, 150_000, 400}, limitsIn(cgroupDirs(id)...))
		if !testing.Short() { // filling that much memory takes minutes under emulation
			assert.Equal(t, 137, n.define(newID(), hog, inPod(pause)).start(nil).wait())
		}
	})
}

func TestLimitsHoldUnderTheSystemdDriver(t *testing.T) {
	if !underSystemd {
		t.Skip("it needs a systemd of its own, which make test-vm gives it")
	}
	onEachBackend(t, limitsProfile, func(_ *testing.T, n *node) {
		id := newID()
		b := n.define(id, forever, oci.WithCgroup("bulkhead.slice:test:"+id))
		b.requireLimitsFollowUpdates("/sys/fs/cgroup/bulkhead.slice/test-" + id + ".scope")
	})
}

func TestALimitThatDoesNotHoldFailsTheCall(t *testing.T) {
	wrapped := func(t *testing.T, backend, body string) *node {
		needBackend(t, backend)
		wrapper := script(t, t.TempDir()+"/runtime", body)
		return newNode(t, sharedDaemon(t), "default").withProfile(backend, fmt.Sprintf("%s\n[backends.%s]\npath = %q", limitsProfile, backend, wrapper))
	}
	t.Run("a runsc that ignores cgroups", func(t *testing.T) {
		n := wrapped(t, "gvisor", `exec runsc --ignore-cgroups "$@"`)
		b := n.define(newID(), "true")
		assert.ErrorContains(t, b.create(nil), "the limit of 256MiB on memory does not hold")
		assert.Equal(t, "create failed", n.exitRecord(b.container.ID()).Reason)
	})
	t.Run("a runc that drops a limit", func(t *testing.T) {
		n := wrapped(t, "runc", `for arg; do [ "$last" != --bundle ] || sed -i 's/"limit":400/"limit":-1/' "$arg/config.json"; last=$arg; done; exec runc "$@"`)
		assert.ErrorContains(t, n.define(newID(), "true").create(nil), "the limit of 400 on pids does not hold")
	})
	t.Run("a runc that ignores updates", func(t *testing.T) {
		n := wrapped(t, "runc", `case " $* " in *" update "*) exec cat >/dev/null; esac; exec runc "$@"`)
		b := n.serve()
		assert.ErrorContains(t, b.task.Update(n.ctx, containerd.WithResources(memory(128*mib))), "the limit of 128MiB on memory does not hold")
		assert.Equal(t, containerd.Running, b.status())

		write(t, cgroupDirs(b.ID())[len(cgroupDirs(b.ID()))-1]+"/pids.max", "max")
		assert.ErrorContains(t, b.task.Update(n.ctx, containerd.WithResources(memory(256*mib))), "the container was killed")
		assert.Equal(t, 137, b.wait())
		assert.Equal(t, "its limits no longer hold", n.exitRecord(b.ID()).Reason)
	})
	t.Run("another shim whose runc drops a limit", func(t *testing.T) {
		needBackend(t, "external")
		dir := t.TempDir()
		script(t, dir+"/runc", `for arg; do [ "$last" != --bundle ] || sed -i 's/"limit":400/"limit":-1/' "$arg/config.json"; last=$arg; done; exec `+toolsDir+`/runc "$@"`)
		shim := script(t, dir+"/shim", "PATH="+dir+`:$PATH exec containerd-shim-runc-v2 "$@"`)
		n := newNode(t, sharedDaemon(t), "default").withProfile("other", fmt.Sprintf("%s\n[backends.other]\nisolation = 'container'\nshim = %q", limitsProfile, shim))
		assert.EqualValues(t, 400, n.serve().usage().pidsLimit, "bulkhead sets it")
	})
}

func TestWhatEndsAGVisorSandboxIsRecorded(t *testing.T) {
	needBackend(t, "gvisor")
	const manyProcesses = "for i in $(seq 300); do sleep 1000 & done; wait"
	t.Run("pids", func(t *testing.T) {
		n := newNode(t, sharedDaemon(t), "k8s.io").withProfile("gvisor", "limits.pids = 100")
		b := n.define(newID(), manyProcesses).start(nil)
		assert.NotZero(t, b.wait())
		assert.Equal(t, "pids limit reached", n.exitRecord(b.ID()).Reason)

		pause := n.startPod()
		neighbour := n.serve(inPod(pause))
		greedy := n.define(newID(), "sleep 0.5; "+manyProcesses, inPod(pause)).start(nil)
		for _, b := range []*box{pause, neighbour, greedy} {
			assert.NotZero(t, b.wait())
			assert.Equal(t, "pids limit reached", n.exitRecord(b.ID()).Reason)
		}

		b = n.define(newID(), "exit 2").start(nil)
		assert.Equal(t, 2, b.wait())
		assert.Empty(t, n.exitRecord(b.ID()).Reason)
	})
	t.Run("a crash", func(t *testing.T) {
		wrapper := script(t, t.TempDir()+"/runsc", `exec runsc --panic-signal=12 "$@"`)
		n := newNode(t, sharedDaemon(t), "default").withProfile("gvisor", fmt.Sprintf("[backends.gvisor]\npath = %q", wrapper))
		b := n.serve()
		require.NoError(t, syscall.Kill(int(b.Pid()), syscall.Signal(12)))
		assert.Equal(t, 2, b.wait())
		assert.Equal(t, "gVisor crashed", n.exitRecord(b.ID()).Reason)
	})
	t.Run("the pause container's exit", func(t *testing.T) {
		n := newNode(t, sharedDaemon(t), "k8s.io").withProfile("gvisor", "")
		pause := n.startPod()
		app := n.serve(inPod(pause))
		pause.signal(syscall.SIGKILL)
		assert.Equal(t, 137, app.wait())
		assert.Equal(t, "its sandbox ended", n.exitRecord(app.ID()).Reason)
	})
}
