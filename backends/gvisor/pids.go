package gvisor

import (
	"context"

	v1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	v2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

// The host's pids controller counts gVisor's tasks, and not the workload's: a process takes at least two, most threads
// take none, and gVisor panics when it is refused one. So admission sets the limit as RLIMIT_NPROC, which gVisor applies
// to root too, and the host's limit is only a backstop. gVisor's own pids cgroup is of no use: runsc does not set it
// from the spec, and runsc write-control answers "control file not writable".

// maxPids is PID_MAX_LIMIT, the highest pids.max that Linux takes.
const maxPids = 4 << 20

// hostPids returns the limit on the host that goes with a container's pids limit.
func (c *container) hostPids(limit int64) int64 {
	if limit <= 0 {
		return limit
	}
	// A task can need a stub process, a thread in that, and a thread of the sentry that is blocked on its behalf.
	// The sentry and the gofers have threads of their own.
	perTask, spare := int64(4), int64(256)
	if limit != c.firstPidsLimit {
		// RLIMIT_NPROC does not follow an update, so the host's limit must come as close as it can.
		perTask, spare = 2, 64
	}
	return min(perTask*min(limit, maxPids)+spare, maxPids)
}

// withHostPids returns resources as runsc must apply them on the host.
func (c *container) withHostPids(resources *specs.LinuxResources) *specs.LinuxResources {
	limit := limits.Of(resources).Pids
	if limit <= 0 {
		return resources
	}
	resources = new(*resources)
	resources.Pids = &specs.LinuxPids{Limit: new(c.hostPids(limit))}
	return resources
}

// hostStats returns the metrics of the sandbox's cgroup on the host. If the workload has a pids limit, they show that
// limit and the workload's processes, in place of the backstop and gVisor's tasks.
func (c *container) hostStats(ctx context.Context) (proto.Message, error) {
	metrics, err := c.sandbox.cgroup.Stats()
	limit := c.pidsLimit.Load()
	if err != nil || limit <= 0 {
		return metrics, err
	}

	var current uint64
	// This fails before the start and after the exit, when the workload has no processes.
	if stats, err := c.runsc.Stats(ctx, c.inst.ID); err == nil {
		current = stats.Pids.Current
	}
	switch metrics := metrics.(type) {
	case *v1.Metrics:
		metrics.Pids = &v1.PidsStat{Current: current, Limit: uint64(limit)}
	case *v2.Metrics:
		metrics.Pids = &v2.PidsStat{Current: current, Limit: uint64(limit)}
	}
	return metrics, nil
}
