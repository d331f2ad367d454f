package sandbox

import (
	"context"
	"fmt"
	"syscall"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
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

// startLifetime counts wall-clock time, so a pause does not stop it.
func (c *Container) startLifetime(ctx context.Context) {
	lifetime, grace := c.plan.Limits.Lifetime, c.plan.Limits.Grace
	if lifetime <= 0 {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lifetimeTimers = append(c.lifetimeTimers, time.AfterFunc(lifetime, func() {
		c.killWithMembers(ctx, "lifetime of "+lifetime.String()+" exceeded")
	}))
	// A member has the root container's limits and starts after it, so the root container's lifetime ends first.
	if grace > 0 && c.isRoot() {
		c.lifetimeTimers = append(c.lifetimeTimers, time.AfterFunc(lifetime-grace, func() {
			c.sandbox.beginGrace(ctx, fmt.Sprintf("sent SIGTERM, since the lifetime of %s ends in %s", lifetime, grace))
		}))
	}
}

// beginGrace asks each container of the sandbox to exit, and keeps further members from starting.
func (s *Sandbox) beginGrace(ctx context.Context, detail string) {
	s.inGrace.Store(true)
	for _, c := range s.containers() {
		// A pause container exits on SIGTERM, and would take the other containers with it.
		isPause := c.isRoot() && c.Record().Pod != ""
		if status := c.status(); !isPause && (status == state.Running || status == state.Paused) {
			go c.terminate(ctx, detail)
		}
	}
}

// terminate sends SIGTERM to init. A paused container stays paused, and gets the signal if it is resumed.
func (c *Container) terminate(ctx context.Context, detail string) {
	if c.isEnding() {
		return
	}
	c.appendAudit(ctx, audit.Record{Event: audit.Grace, Attempt: network.Attempt{Detail: detail}})

	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	warn(ctx, "send SIGTERM to the container", child.IgnoreDone(c.handle.Signal(ctx, syscall.SIGTERM)))
}

// stopLifetime is called by Destroy, and not when init exits, because a pod's members can outlive its pause container.
func (c *Container) stopLifetime() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, timer := range c.lifetimeTimers {
		timer.Stop()
	}
}
