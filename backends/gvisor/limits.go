package gvisor

import (
	"context"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

// EnforceLimits sets the sandbox's limits before it verifies them, because runsc sets none in a cgroup that already
// existed.
func (r *rootContainer) EnforceLimits(want limits.Limits) error {
	want.Pids = r.hostPids(want.Pids)
	if err := r.sandbox.cgroup.SetLimits(&r.inst, withinParentQuota(&r.inst, want)); err != nil {
		return err
	}
	return r.sandbox.cgroup.VerifyLimits(want)
}

// EnforceLimits has nothing to verify: a subcontainer runs in the sandbox's cgroup, under the sandbox's limits.
func (*subcontainer) EnforceLimits(limits.Limits) error { return nil }

// Update sets the memory limits itself before it calls runsc. runsc writes the memory limit before the limit on memory
// and swap, which cgroup v1 rejects when both rise.
func (r *rootContainer) Update(ctx context.Context, resources *specs.LinuxResources) error {
	requested := limits.Of(resources)
	// runsc refuses to update a paused container, so the limits must not change then either.
	if requested.Memory != 0 && requested.MemoryAndSwap != 0 && !r.isPaused() {
		memory := limits.Limits{Memory: requested.Memory, MemoryAndSwap: requested.MemoryAndSwap}
		if err := r.sandbox.cgroup.SetLimits(&r.inst, memory); err != nil {
			return err
		}
	}
	return r.container.Update(ctx, resources)
}
