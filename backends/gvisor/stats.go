package gvisor

import (
	"context"

	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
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
	return cgroup.Usage{
		Memory: s.Memory.Usage.Usage, MemoryLimit: s.Memory.Usage.Limit, Cache: s.Memory.Cache,
		CPU: s.Cpu.Usage.Total, UserCPU: s.Cpu.Usage.User, KernelCPU: s.Cpu.Usage.Kernel,
		Pids: s.Pids.Current, PidsLimit: s.Pids.Limit,
	}.Metrics(), nil
}
