package integration

import (
	"os"
	"slices"
	"strings"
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
