package sandbox

import (
	"context"
	"time"
)

// startTimers starts the container's lifetime, and the monitor's rules on CPU use.
//
// It is called after every start of a process. The first one may be an exec, or may belong to a member of a pod whose
// pause container is never started.
func (c *Container) startTimers(ctx context.Context) {
	if !c.isRoot() {
		c.sandbox.root.startTimers(ctx)
	}
	c.timersOnce.Do(func() {
		c.monitor.WatchCPU(c.handle.Spent)
		c.startLifetime(context.WithoutCancel(ctx))
	})
}

func (c *Container) startLifetime(ctx context.Context) {
	lifetime := c.plan.Limits.Lifetime
	if lifetime <= 0 {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lifetimeTimer = time.AfterFunc(lifetime, func() {
		c.killWithMembers(ctx, "lifetime of "+lifetime.String()+" exceeded")
	})
}

// stopLifetime is called by Destroy, and not when init exits, because a pod's members can outlive its pause container.
func (c *Container) stopLifetime() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lifetimeTimer != nil {
		c.lifetimeTimer.Stop()
	}
}
