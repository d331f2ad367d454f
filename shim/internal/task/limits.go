package task

import (
	"context"
	"fmt"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

// enforcing is a backend whose Create fails unless the container's limits hold.
type enforcing struct{ backends.Backend }

func withEnforcedLimits(all []backends.Backend) (wrapped []backends.Backend) {
	for _, backend := range all {
		wrapped = append(wrapped, enforcing{backend})
	}
	return wrapped
}

func (b enforcing) Create(ctx context.Context, req *backends.CreateRequest) (backends.Container, error) {
	created, err := b.Backend.Create(ctx, req)
	if err != nil {
		return nil, err
	}
	if err := enforceLimits(created, limits.Of(req.Decision.Spec.Linux.Resources)); err != nil {
		// The caller destroys the container. Wait releases what the backend keeps open for it in this process.
		warn(ctx, "kill the container", created.Signal(ctx, syscall.SIGKILL))
		_ = created.Console().Close()
		go created.Wait()
		return nil, err
	}
	return created, nil
}

func enforceLimits(c backends.Container, want limits.Limits) error {
	if enforcer, ok := c.(limits.Enforcer); ok {
		return enforcer.EnforceLimits(want)
	}
	// A backend from outside the project cannot implement an internal interface, and is trusted as another shim is.
	return nil
}

// update applies admitted resources, and reads the limits back. The caller must hold init's turn.
func (c *container) update(ctx context.Context, resources *specs.LinuxResources) error {
	if c.limits == nil {
		c.limits = new(limits.Of(c.decision.Spec.Linux.Resources))
	}
	want := c.limits.Updated(resources)
	err := c.running.Update(ctx, resources)
	if err == nil {
		err = enforceLimits(c.running, want)
	}
	if err == nil {
		c.limits = &want
		return nil
	}
	if c.hasExited(ctx) {
		return err
	}
	// Part of the update may have been applied. Whether this undoes it shows in what is read back.
	_ = c.running.Update(ctx, resourcesOf(*c.limits))
	if lost := enforceLimits(c.running, *c.limits); lost != nil {
		c.endSandbox(context.WithoutCancel(ctx), "its limits no longer hold")
		return fmt.Errorf("%w; the container was killed, since its earlier limits could not be restored", err)
	}
	return err
}

// resourcesOf returns an update that sets the limits, and leaves all else alone.
func resourcesOf(l limits.Limits) *specs.LinuxResources {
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
