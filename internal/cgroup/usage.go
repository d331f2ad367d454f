package cgroup

import (
	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	v2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	"google.golang.org/protobuf/proto"
)

// Usage is what a sandbox's kernel says that one of its containers uses.
// Memory is in bytes, and CPU in nanoseconds.
type Usage struct {
	Memory, MemoryLimit, Cache, InactiveCache uint64
	CPU, UserCPU, KernelCPU                   uint64
	Pids, PidsLimit                           uint64
}

// Metrics returns u in the form that clients expect of this node's cgroups.
// The task service adds the messages that it leaves out.
func (u Usage) Metrics() proto.Message {
	if Unified() {
		const nanosPerMicro = 1000
		return &v2.Metrics{
			Pids:   &v2.PidsStat{Current: u.Pids, Limit: u.PidsLimit},
			CPU:    &v2.CPUStat{UsageUsec: u.CPU / nanosPerMicro, UserUsec: u.UserCPU / nanosPerMicro, SystemUsec: u.KernelCPU / nanosPerMicro},
			Memory: &v2.MemoryStat{Usage: u.Memory, UsageLimit: u.MemoryLimit, File: u.Cache, InactiveFile: u.InactiveCache},
		}
	}
	return &v1.Metrics{
		Pids: &v1.PidsStat{Current: u.Pids, Limit: u.PidsLimit},
		CPU:  &v1.CPUStat{Usage: &v1.CPUUsage{Total: u.CPU, User: u.UserCPU, Kernel: u.KernelCPU}},
		Memory: &v1.MemoryStat{
			// Docker reads a cgroup's own counters, and CRI and ctr the hierarchy's totals.
			Cache: u.Cache, TotalCache: u.Cache, InactiveFile: u.InactiveCache, TotalInactiveFile: u.InactiveCache,
			Usage: &v1.MemoryEntry{Usage: u.Memory, Limit: u.MemoryLimit},
		},
	}
}
