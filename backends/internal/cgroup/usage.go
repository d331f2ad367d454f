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
// It lists no block devices, since nerdctl crashes if the list is missing.
func (u Usage) Metrics() proto.Message {
	if Unified() {
		const nanosPerMicro = 1000
		return &v2.Metrics{
			Io:     &v2.IOStat{},
			Pids:   &v2.PidsStat{Current: u.Pids, Limit: u.PidsLimit},
			CPU:    &v2.CPUStat{UsageUsec: u.CPU / nanosPerMicro, UserUsec: u.UserCPU / nanosPerMicro, SystemUsec: u.KernelCPU / nanosPerMicro},
			Memory: &v2.MemoryStat{Usage: u.Memory, UsageLimit: u.MemoryLimit, File: u.Cache, InactiveFile: u.InactiveCache},
		}
	}
	return &v1.Metrics{
		Blkio:  &v1.BlkIOStat{},
		Pids:   &v1.PidsStat{Current: u.Pids, Limit: u.PidsLimit},
		CPU:    &v1.CPUStat{Usage: &v1.CPUUsage{Total: u.CPU, User: u.UserCPU, Kernel: u.KernelCPU}},
		Memory: &v1.MemoryStat{Cache: u.Cache, TotalInactiveFile: u.InactiveCache, Usage: &v1.MemoryEntry{Usage: u.Memory, Limit: u.MemoryLimit}},
	}
}
