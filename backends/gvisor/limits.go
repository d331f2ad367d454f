package gvisor

import (
	"context"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

// EnforceLimits sets the sandbox's limits, since runsc leaves a cgroup that it did not make as it is.
func (r *root) EnforceLimits(want limits.Limits) error {
	if err := r.sandbox.cgroup.SetLimits(&r.inst, want); err != nil {
		return err
	}
	return r.sandbox.cgroup.VerifyLimits(want)
}

// EnforceLimits has nothing to read: a pod's containers run in the sandbox's cgroup, under its limits.
func (*member) EnforceLimits(limits.Limits) error { return nil }

// Update sets the memory limits first. runsc writes memory before swap, which cgroup v1 rejects when both rise.
func (r *root) Update(ctx context.Context, resources *specs.LinuxResources) error {
	r.mu.Lock()
	paused := r.paused // then runsc refuses the update
	r.mu.Unlock()
	if asked := limits.Of(resources); asked.Memory != 0 && asked.MemoryAndSwap != 0 && !paused {
		memory := limits.Limits{Memory: asked.Memory, MemoryAndSwap: asked.MemoryAndSwap}
		if err := r.sandbox.cgroup.SetLimits(&r.inst, memory); err != nil {
			return err
		}
	}
	return r.container.Update(ctx, resources)
}
