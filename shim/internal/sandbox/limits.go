package sandbox

import (
	"context"
	"fmt"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

// enforceLimits reads the cgroup limits back, and returns an error if one of them does not hold.
func (c *Container) enforceLimits(want limits.Limits) error {
	enforcer, ok := c.handle.(limits.Enforcer)
	if !ok {
		// A backend from outside the project cannot implement an internal interface. Its declaration is trusted.
		return nil
	}
	return enforcer.EnforceLimits(want)
}

// applyResources applies admitted resources, and reads the limits back. If that fails, it restores the earlier limits.
// If those do not hold either, it kills the sandbox.
func (c *Container) applyResources(ctx context.Context, resources *specs.LinuxResources) error {
	c.limitsMu.Lock()
	defer c.limitsMu.Unlock()

	want := c.limits.Updated(resources)
	err := c.handle.Update(ctx, resources)
	if err == nil {
		err = c.enforceLimits(want)
	}
	if err == nil {
		c.limits = want
		return c.limitProxy()
	}
	if c.HasExited(ctx) {
		return err
	}

	// Part of the update may have been applied. What is read back shows whether this call undid it.
	_ = c.handle.Update(ctx, resourcesFor(c.limits))
	if c.enforceLimits(c.limits) != nil {
		c.sandbox.Kill(context.WithoutCancel(ctx), reasonLimitsLost)
		return fmt.Errorf("%w; %w, since its earlier limits could not be restored", err, errKilled)
	}
	return err
}

// resourcesFor returns an update that sets the given limits, and changes nothing else.
func resourcesFor(l limits.Limits) *specs.LinuxResources {
	resources := &specs.LinuxResources{
		Memory: &specs.LinuxMemory{Limit: nilIfZero(l.Memory), Swap: nilIfZero(l.MemoryAndSwap)},
		CPU:    &specs.LinuxCPU{Quota: nilIfZero(l.CPUQuota), Period: nilIfZero(l.CPUPeriod)},
	}
	if l.Pids != 0 {
		resources.Pids = &specs.LinuxPids{Limit: &l.Pids}
	}
	return resources
}

func nilIfZero[T int64 | uint64](value T) *T {
	if value == 0 {
		return nil
	}
	return &value
}
