package gvisor

import (
	"context"

	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	v2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/backends/internal/cgroup"
)

// Stats returns the sandbox's cgroup for a container that has it to itself.
// In a pod that would count the sandbox once for each container, so there it
// returns the share that gVisor's kernel gives each.
func (c *container) Stats(ctx context.Context) (proto.Message, error) {
	if !c.inPod {
		return c.sandbox.cgroup.Stats()
	}
	s, err := c.runsc.Stats(ctx, c.inst.ID)
	if err != nil {
		return nil, err
	}
	cpu, memory := s.Cpu.Usage, s.Memory.Usage
	if cgroup.Unified() {
		const nanosPerMicro = 1000
		return &v2.Metrics{
			Pids:   &v2.PidsStat{Current: s.Pids.Current, Limit: s.Pids.Limit},
			CPU:    &v2.CPUStat{UsageUsec: cpu.Total / nanosPerMicro, UserUsec: cpu.User / nanosPerMicro, SystemUsec: cpu.Kernel / nanosPerMicro},
			Memory: &v2.MemoryStat{Usage: memory.Usage, UsageLimit: memory.Limit, File: s.Memory.Cache},
		}, nil
	}
	return &v1.Metrics{
		Pids:   &v1.PidsStat{Current: s.Pids.Current, Limit: s.Pids.Limit},
		CPU:    &v1.CPUStat{Usage: &v1.CPUUsage{Total: cpu.Total, User: cpu.User, Kernel: cpu.Kernel, PerCPU: cpu.Percpu}},
		Memory: &v1.MemoryStat{Cache: s.Memory.Cache, Usage: &v1.MemoryEntry{Usage: memory.Usage, Limit: memory.Limit, Max: memory.Max}},
	}, nil
}
