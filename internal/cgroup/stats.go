package cgroup

import (
	"time"

	"github.com/containerd/cgroups/v3/cgroup1"
	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	"github.com/containerd/cgroups/v3/cgroup2"
	v2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	"github.com/opencontainers/cgroups/fscommon"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

const nanosPerMicro = 1000

// Stats returns the cgroup's metrics, as containerd's message for the host's cgroup version.
func (g *Group) Stats() (proto.Message, error) {
	if Unified() {
		group, err := cgroup2.Load(g.paths[""])
		if err != nil {
			return nil, err
		}
		return group.Stat()
	}

	group, err := cgroup1.Load(func(controller cgroup1.Name) (string, error) {
		if path, ok := g.paths[string(controller)]; ok {
			return path, nil
		}
		return "", cgroup1.ErrControllerNotActive
	})
	if err != nil {
		return nil, err
	}
	return group.Stat(cgroup1.IgnoreNotExist)
}

// ResourceUsage returns the cgroup's peak memory and its CPU time. A value that cannot be read is zero.
func (g *Group) ResourceUsage() backends.ResourceUsage {
	var peakMemory, cpuNanos uint64
	if Unified() {
		peakMemory, _ = fscommon.GetCgroupParamUint(g.dir(""), "memory.peak")
		cpuMicros, _ := fscommon.GetValueByKey(g.dir(""), "cpu.stat", "usage_usec")
		cpuNanos = cpuMicros * nanosPerMicro
	} else {
		peakMemory, _ = fscommon.GetCgroupParamUint(g.dir("memory"), "memory.max_usage_in_bytes")
		cpuNanos, _ = fscommon.GetCgroupParamUint(g.dir("cpuacct"), "cpuacct.usage")
	}

	cpu := time.Duration(cpuNanos) //nolint:gosec // An overflow would take centuries.
	return backends.ResourceUsage{PeakMemory: peakMemory, CPU: cpu}
}

// Usage is what a sandbox's own kernel accounts to one of its containers. Memory is in bytes, and CPU time in
// nanoseconds.
type Usage struct {
	Memory, MemoryLimit, Cache, InactiveCache uint64
	CPU, UserCPU, KernelCPU                   uint64
	Pids, PidsLimit                           uint64
}

// Metrics returns u as the message that clients expect for the host's cgroup version. The task service fills in the
// submessages that are missing.
func (u Usage) Metrics() proto.Message {
	if Unified() {
		return u.metricsV2()
	}
	return u.metricsV1()
}

func (u Usage) metricsV1() *v1.Metrics {
	return &v1.Metrics{
		Pids: &v1.PidsStat{Current: u.Pids, Limit: u.PidsLimit},
		CPU:  &v1.CPUStat{Usage: &v1.CPUUsage{Total: u.CPU, User: u.UserCPU, Kernel: u.KernelCPU}},
		Memory: &v1.MemoryStat{
			Usage: &v1.MemoryEntry{Usage: u.Memory, Limit: u.MemoryLimit},
			// Docker reads a cgroup's own counters, while CRI and ctr read the hierarchical totals.
			Cache:             u.Cache,
			TotalCache:        u.Cache,
			InactiveFile:      u.InactiveCache,
			TotalInactiveFile: u.InactiveCache,
		},
	}
}

func (u Usage) metricsV2() *v2.Metrics {
	return &v2.Metrics{
		Pids: &v2.PidsStat{Current: u.Pids, Limit: u.PidsLimit},
		CPU: &v2.CPUStat{
			UsageUsec:  u.CPU / nanosPerMicro,
			UserUsec:   u.UserCPU / nanosPerMicro,
			SystemUsec: u.KernelCPU / nanosPerMicro,
		},
		Memory: &v2.MemoryStat{Usage: u.Memory, UsageLimit: u.MemoryLimit, File: u.Cache, InactiveFile: u.InactiveCache},
	}
}
