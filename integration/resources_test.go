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
	// memoryHog doubles a string until it is killed.
	memoryHog = "s=0123456789abcdef; while :; do s=$s$s; done"
)

func cgroupV2() bool {
	_, err := os.Stat("/sys/fs/cgroup/cgroup.controllers")
	return err == nil
}

// usage is the part of a container's metrics that is the same on v1 and v2.
type usage struct{ memory, memoryLimit, cpu, pids, pidsLimit uint64 }

func (c *container) usage() usage {
	metric, err := c.task.Metrics(c.host.ctx)
	require.NoError(c.host, err)
	if cgroupV2() {
		var m v2.Metrics
		require.NoError(c.host, typeurl.UnmarshalTo(metric.GetData(), &m))
		require.NotNil(c.host, m.GetIo(), "nerdctl stats crashes without it")
		return usage{
			m.GetMemory().GetUsage(), m.GetMemory().GetUsageLimit(), m.GetCPU().GetUsageUsec(), m.GetPids().GetCurrent(),
			m.GetPids().GetLimit(),
		}
	}
	var m v1.Metrics
	require.NoError(c.host, typeurl.UnmarshalTo(metric.GetData(), &m))
	memory := m.GetMemory().GetUsage()
	return usage{
		memory.GetUsage(), memory.GetLimit(), m.GetCPU().GetUsage().GetTotal(), m.GetPids().GetCurrent(),
		m.GetPids().GetLimit(),
	}
}

func memoryResources(bytes int64) *specs.LinuxResources {
	return &specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: &bytes, Swap: &bytes}}
}

func withMemory(bytes int64) oci.SpecOpts {
	return editSpec(func(s *specs.Spec) { s.Linux.Resources.Memory = memoryResources(bytes).Memory })
}

func TestRunningOutOfMemoryIs137AndAnEventBeforeTheExit(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		for range scaled(5, 1) {
			c := h.newContainer(newID(), memoryHog, withMemory(96*mib))
			events := watchEvents(h, c.meta.ID())
			assert.Equal(t, 137, c.start(nil).finish().code)
			assert.Equal(t, []string{"create", "start", "oom", "exit", "delete"}, slices.Compact(events()))
			assert.Equal(t, "out of memory", h.exitRecord(c.ID()).Reason)
		}
	})
}

func TestAnExecThatRunsOutOfMemoryIsReportedAtOnce(t *testing.T) {
	h := newHost(t, sharedDaemon(t), "default").withProfile("runc", "")
	c := h.startIdle(withMemory(64 * mib))
	ooms, _ := h.client.Subscribe(h.ctx, `topic=="/tasks/oom"`)
	assert.Equal(t, 137, c.exec(memoryHog).code)
	eventually(t, "an OOM event", func() bool { return received(ooms) })
	assert.Equal(t, containerd.Running, c.status())
}

func TestStatsPidsAndUpdate(t *testing.T) {
	onEachBackend(t, "", func(t *testing.T, h *host) {
		c := h.startIdle(withMemory(256 * mib))
		used := c.usage()
		assert.EqualValues(t, 256*mib, used.memoryLimit)
		assert.Positive(t, used.memory)
		assert.Positive(t, used.cpu)
		assert.Positive(t, used.pids)

		require.NoError(t, c.task.Update(h.ctx, containerd.WithResources(memoryResources(192*mib))))
		assert.EqualValues(t, 192*mib, c.usage().memoryLimit)

		other := c.startExec(runForever, nil, nil)
		pids, err := c.task.Pids(h.ctx)
		require.NoError(t, err)
		execs := map[uint32]string{}
		for _, p := range pids {
			var details runcoptions.ProcessDetails
			if p.Info != nil && len(p.Info.GetValue()) > 0 {
				require.NoError(t, typeurl.UnmarshalTo(p.Info, &details))
			}
			execs[p.Pid] = details.GetExecID()
		}
		assert.Contains(t, execs, c.Pid())
		assert.Equal(t, other.ID(), execs[other.Pid()])
	})
}

func TestAProfilesLimitsAreADefaultAndACeiling(t *testing.T) {
	onEachBackend(t, "limits = { memory = '256MiB', cpus = 1.5, pids = 400 }", func(t *testing.T, h *host) {
		c := h.startIdle()
		assert.EqualValues(t, 256*mib, c.usage().memoryLimit)
		assert.EqualValues(t, 400, c.usage().pidsLimit)
		quota := readFile("/sys/fs/cgroup/cpu"+cgroupRoot+"/"+c.ID()+"/cpu.cfs_quota_us") +
			readFile("/sys/fs/cgroup"+cgroupRoot+"/"+c.ID()+"/cpu.max")
		assert.True(t, strings.HasPrefix(quota, "150000"), quota)
		assert.Subset(t, h.auditRecords(c.ID())[0].Changes, []string{
			"limited memory to 256MiB", "limited cpus to 1.5", "limited pids to 400",
		})

		h.requireRefused("limits.ceiling", c.task.Update(h.ctx, containerd.WithResources(memoryResources(512*mib))))
		require.NoError(t, c.task.Update(h.ctx, containerd.WithResources(memoryResources(200*mib))))
		assert.EqualValues(t, 200*mib, c.usage().memoryLimit)

		assert.EqualValues(t, 256*mib, h.startIdle(withMemory(1024*mib)).usage().memoryLimit)
		assert.EqualValues(t, 200*mib, h.startIdle(withMemory(200*mib)).usage().memoryLimit)
	})
}

func TestAContainerIsKilledAtTheEndOfItsLifetime(t *testing.T) {
	onEachBackend(t, "limits.lifetime = '1s'", func(t *testing.T, h *host) {
		c := h.newContainer(newID(), "trap '' TERM; sleep 1000").start(nil)
		assert.Equal(t, 137, c.finish().code)
		assert.Equal(t, "lifetime of 1s exceeded", h.exitRecord(c.ID()).Reason)
	})
}

func TestADiskLimitIsEnforcedOrTheBackendIsNotChosen(t *testing.T) {
	onEachBackend(t, "rootfs = 'ephemeral'\nlimits.disk = '16MiB'", func(t *testing.T, h *host) {
		if h.usesHostKernel() {
			assert.Contains(t, h.requireCreateRefused("backend.none"), "limits.disk")
			return
		}
		assert.Zero(t, h.run("head -c 4000000 /dev/zero >/file").code)
		for _, file := range []string{"/file", "/tmp/file"} {
			got := h.run("dd if=/dev/zero bs=1M count=40 of=" + file)
			assert.NotZero(t, got.code, file)
			assert.Contains(t, got.stderr, "No space left", file)
		}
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
			_, _ = fmt.Sscan(readFile(dir+"/"+file), &n)
		}
		return n
	}
	if !cgroupV2() {
		return kernelLimits{
			number("memory.limit_in_bytes"), number("memory.memsw.limit_in_bytes"), number("cpu.cfs_quota_us"),
			number("pids.max"),
		}
	}
	found := kernelLimits{memory: number("memory.max"), quota: number("cpu.max"), pids: number("pids.max")}
	if readFile(dirs[0]+"/memory.swap.max") != "max\n" {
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

// gvisorHostPids has the limits on gVisor's own tasks that go with a workload's first pids limit, and with a lowered one.
var gvisorHostPids = map[int64]int64{400: 4*400 + 256, 300: 2*300 + 64}

const limitsProfile = "limits = { memory = '256MiB', cpus = 1.5, pids = 400 }"

// requireLimitsFollowUpdates creates and starts a container under limitsProfile, whose cgroup has the given directories.
func (c *container) requireLimitsFollowUpdates(dirs ...string) {
	h := c.host
	expect := func(when string, want kernelLimits) {
		if underSystemd {
			// systemd then writes the unit's own values to the cgroup.
			shell(h, "systemctl daemon-reload")
		}
		got := limitsIn(dirs...)
		switch h.backend {
		case "firecracker": // The other limits are set inside the guest.
			assert.Equal(h, want.quota, got.quota, when)
			assert.InDelta(h, 512*mib, got.memory, 256*mib, when)
		case "wasm", "component": // WebAssembly has one thread, so it gets no pids limit.
			got.pids = want.pids
			assert.Equal(h, want, got, when)
		case "gvisor":
			want.pids = gvisorHostPids[want.pids]
			fallthrough
		default:
			assert.Equal(h, want, got, when)
		}
	}
	ceiling := kernelLimits{256 * mib, 256 * mib, 150_000, 400}
	require.NoError(h, c.create(nil))
	expect("after Create", ceiling)
	require.NoError(h, c.Start(h.ctx))
	c.awaitOutput("ready")
	expect("after Start", ceiling)
	for _, want := range []kernelLimits{{160 * mib, 192 * mib, 80_000, 300}, ceiling} {
		require.NoError(h, c.task.Update(h.ctx, want.update()))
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
			writeFile(t, "/sys/fs/cgroup"+parent+"/cgroup.subtree_control", "+memory +cpu +pids")
		}
	}
	return id
}

func TestLimitsHoldWhoeverMadeTheCgroup(t *testing.T) {
	onEachBackend(t, limitsProfile, func(t *testing.T, h *host) {
		for _, id := range []string{existingCgroup(t), newID()}[:scaled(2, 1)] {
			h.newContainer(id, runForever).requireLimitsFollowUpdates(cgroupDirs(id)...)
		}
	})
	t.Run("a pod", func(t *testing.T) {
		needBackend(t, "gvisor")
		h := newHost(t, sharedDaemon(t), "k8s.io").withProfile("gvisor", limitsProfile)
		id := existingCgroup(t)
		pause := h.newContainer(id, "exec sleep 1000", podAnnotations("sandbox", id)).start(nil)
		require.Equal(t, kernelLimits{256 * mib, 256 * mib, 150_000, gvisorHostPids[400]}, limitsIn(cgroupDirs(id)...))
		if !testing.Short() { // Filling that much memory takes minutes under emulation.
			assert.Equal(t, 137, h.newContainer(newID(), memoryHog, inPod(pause)).start(nil).wait())
		}
	})
}

func TestLimitsHoldUnderTheSystemdDriver(t *testing.T) {
	needSystemd(t)
	onEachBackend(t, limitsProfile, func(_ *testing.T, h *host) {
		id := newID()
		c := h.newContainer(id, runForever, oci.WithCgroup("bulkhead.slice:test:"+id))
		c.requireLimitsFollowUpdates("/sys/fs/cgroup/bulkhead.slice/test-" + id + ".scope")
	})
}

// dropPidsLimit starts a wrapper for runc, which takes the pids limit out of the bundle's spec.
const dropPidsLimit = `for arg; do
	[ "$last" != --bundle ] || sed -i 's/"limit":400/"limit":-1/' "$arg/config.json"
	last=$arg
done
`

func TestALimitThatDoesNotHoldFailsTheCall(t *testing.T) {
	wrapped := func(t *testing.T, backend, body string) *host {
		needBackend(t, backend)
		wrapper := writeScript(t, t.TempDir()+"/runtime", body)
		return newHost(t, sharedDaemon(t), "default").
			withProfile(backend, fmt.Sprintf("%s\n[backends.%s]\npath = %q", limitsProfile, backend, wrapper))
	}
	t.Run("a runsc that ignores cgroups", func(t *testing.T) {
		h := wrapped(t, "gvisor", `exec runsc --ignore-cgroups "$@"`)
		c := h.newContainer(newID(), "true")
		assert.ErrorContains(t, c.create(nil), "the limit of 256MiB on memory does not hold")
		assert.Equal(t, "create failed", h.exitRecord(c.meta.ID()).Reason)
	})
	t.Run("a runc that drops a limit", func(t *testing.T) {
		h := wrapped(t, "runc",
			dropPidsLimit+`exec runc "$@"`)
		assert.ErrorContains(t, h.newContainer(newID(), "true").create(nil), "the limit of 400 on pids does not hold")
	})
	t.Run("a runc that ignores updates", func(t *testing.T) {
		h := wrapped(t, "runc", `case " $* " in *" update "*) exec cat >/dev/null; esac; exec runc "$@"`)
		c := h.startIdle()
		assert.ErrorContains(t, c.task.Update(h.ctx, containerd.WithResources(memoryResources(128*mib))),
			"the limit of 128MiB on memory does not hold")
		assert.Equal(t, containerd.Running, c.status())

		writeFile(t, cgroupDirs(c.ID())[len(cgroupDirs(c.ID()))-1]+"/pids.max", "max")
		assert.ErrorContains(t, c.task.Update(h.ctx, containerd.WithResources(memoryResources(256*mib))),
			"the container was killed")
		assert.Equal(t, 137, c.wait())
		assert.Equal(t, "its limits no longer hold", h.exitRecord(c.ID()).Reason)
	})
	t.Run("another shim whose runc drops a limit", func(t *testing.T) {
		needBackend(t, "external")
		dir := t.TempDir()
		writeScript(t, dir+"/runc",
			dropPidsLimit+`exec `+toolsDir+`/runc "$@"`)
		shim := writeScript(t, dir+"/shim", "PATH="+dir+`:$PATH exec containerd-shim-runc-v2 "$@"`)
		h := newHost(t, sharedDaemon(t), "default").withProfile("other",
			fmt.Sprintf("%s\n[backends.other]\nisolation = 'container'\nshim = %q", limitsProfile, shim))
		assert.EqualValues(t, 400, h.startIdle().usage().pidsLimit, "bulkhead sets it")
	})
}

func TestWhatEndsAGVisorSandboxIsRecorded(t *testing.T) {
	needBackend(t, "gvisor")
	const manyProcesses = "for i in $(seq 300); do sleep 1000 & done; wait"
	t.Run("a pids limit on the host, as the kubelet sets for a pod", func(t *testing.T) {
		h := newHost(t, sharedDaemon(t), "k8s.io").withProfile("gvisor", "")
		limitOnHost := func(c *container) {
			dirs := cgroupDirs(c.ID())
			writeFile(t, dirs[len(dirs)-1]+"/pids.max", "100")
		}
		c := h.newContainer(newID(), manyProcesses)
		require.NoError(t, c.create(nil))
		limitOnHost(c)
		require.NoError(t, c.Start(h.ctx))
		assert.NotZero(t, c.wait())
		assert.Equal(t, "pids limit reached", h.exitRecord(c.ID()).Reason)

		pause := h.startPod()
		limitOnHost(pause)
		neighbour := h.startIdle(inPod(pause))
		greedy := h.newContainer(newID(), "sleep 0.5; "+manyProcesses, inPod(pause)).start(nil)
		for _, c := range []*container{pause, neighbour, greedy} {
			assert.NotZero(t, c.wait())
			assert.Equal(t, "pids limit reached", h.exitRecord(c.ID()).Reason)
		}

		c = h.newContainer(newID(), "exit 2").start(nil)
		assert.Equal(t, 2, c.wait())
		assert.Empty(t, h.exitRecord(c.ID()).Reason)
	})
	t.Run("a crash", func(t *testing.T) {
		wrapper := writeScript(t, t.TempDir()+"/runsc", `exec runsc --panic-signal=12 "$@"`)
		h := newHost(t, sharedDaemon(t), "default").
			withProfile("gvisor", fmt.Sprintf("[backends.gvisor]\npath = %q", wrapper))
		c := h.startIdle()
		require.NoError(t, syscall.Kill(int(c.Pid()), syscall.Signal(12)))
		assert.Equal(t, 2, c.wait())
		assert.Equal(t, "gVisor crashed", h.exitRecord(c.ID()).Reason)
	})
	t.Run("the pause container's exit", func(t *testing.T) {
		h := newHost(t, sharedDaemon(t), "k8s.io").withProfile("gvisor", "")
		pause := h.startPod()
		app := h.startIdle(inPod(pause))
		pause.signal(syscall.SIGKILL)
		assert.Equal(t, 137, app.wait())
		assert.Equal(t, "its sandbox ended", h.exitRecord(app.ID()).Reason)
	})
}
