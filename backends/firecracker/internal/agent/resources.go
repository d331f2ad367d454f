package agent

import (
	"cmp"
	"context"
	"time"

	"github.com/opencontainers/runc/libcontainer/specconv"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
)

// update changes the limits that the request sets, and keeps the others.
func (a *Agent) update(_ context.Context, r protocol.UpdateRequest) error {
	c, err := a.container(r.Container)
	if err != nil {
		return err
	}
	spec := &specs.Spec{Linux: &specs.Linux{Resources: r.Limits}}
	requested, err := specconv.CreateCgroupConfig(&specconv.CreateOpts{Spec: spec}, nil)
	if err != nil {
		return err
	}

	c.limitsLock.Lock()
	defer c.limitsLock.Unlock()
	// Config returns a shallow copy, and Set rolls back to the old limits if it fails, so those must not be changed.
	config := c.Config()
	config.Cgroups = new(*config.Cgroups)
	config.Cgroups.Resources = new(*config.Cgroups.Resources)

	limits := config.Cgroups.Resources
	limits.Memory = cmp.Or(requested.Memory, limits.Memory)
	limits.MemoryReservation = cmp.Or(requested.MemoryReservation, limits.MemoryReservation)
	limits.CpuShares = cmp.Or(requested.CpuShares, limits.CpuShares)
	limits.CpuWeight = cmp.Or(requested.CpuWeight, limits.CpuWeight)
	limits.CpuQuota = cmp.Or(requested.CpuQuota, limits.CpuQuota)
	limits.CpuPeriod = cmp.Or(requested.CpuPeriod, limits.CpuPeriod)
	limits.PidsLimit = cmp.Or(requested.PidsLimit, limits.PidsLimit)
	return c.Set(config)
}

func (a *Agent) stats(_ context.Context, key protocol.Key) (protocol.Usage, error) {
	c, err := a.container(key)
	if err != nil {
		return protocol.Usage{}, err
	}
	stats, err := c.Stats()
	if err != nil {
		return protocol.Usage{}, err
	}

	memory := stats.CgroupStats.MemoryStats
	cpu := stats.CgroupStats.CpuStats.CpuUsage
	pids := stats.CgroupStats.PidsStats
	return protocol.Usage{
		Memory:        memory.Usage.Usage,
		MemoryLimit:   memory.Usage.Limit,
		Cache:         memory.Cache,
		InactiveCache: memory.Stats["inactive_file"],
		CPU:           cpu.TotalUsage,
		UserCPU:       cpu.UsageInUsermode,
		KernelCPU:     cpu.UsageInKernelmode,
		Pids:          pids.Current,
		PidsLimit:     pids.Limit,
	}, nil
}

func (a *Agent) waitOOM(ctx context.Context, key protocol.Key) (bool, error) {
	c, err := a.container(key)
	if err != nil {
		return false, err
	}
	select {
	case <-c.oom.Kills():
		return true, nil
	case <-c.init.exited:
	case <-ctx.Done():
	}
	return false, nil
}

// watchThrashing triggers the OOM killer in a container that has been thrashing at its memory limit for five seconds.
//
// The kernel invokes the OOM killer only when it can reclaim no page. Until then, it evicts the workload's own code from
// the page cache and reads it again. Through the file server, that can go on indefinitely.
func (c *container) watchThrashing() {
	const maxSeconds = 5
	var previous cgroup.Pressure
	seconds := 0
	for {
		select {
		case <-c.init.exited:
			return
		case <-time.After(time.Second):
		}

		c.limitsLock.Lock()
		current := c.cgroup.Pressure()
		if current.ThrashedSince(previous) {
			seconds++
		} else {
			seconds = 0
		}
		if seconds == maxSeconds {
			_ = c.cgroup.TriggerOOM(current)
			seconds = 0
		}
		previous = current
		c.limitsLock.Unlock()
	}
}
