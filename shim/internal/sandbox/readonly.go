package sandbox

import (
	"context"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts/readonly"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// protectMounts enforces mounts.readonly, or refuses the container.
func (c *Container) protectMounts(ctx context.Context, result *admission.Result) error {
	var violations []policy.Violation
	c.guard, violations = result.Protect(c.record.Dir())
	if len(violations) > 0 {
		return c.refuse(ctx, audit.Record{Request: "create"}, violations...)
	}
	return nil
}

// keepMountsProtected follows the host's changes to the protected paths, and kills the container if it cannot.
func (c *Container) keepMountsProtected(ctx context.Context) {
	ctx = context.WithoutCancel(ctx)
	covered := func(cover readonly.Cover) {
		c.appendAudit(ctx, audit.Record{Event: audit.ReadOnly, Path: cover.Path, Attempt: network.Attempt{Detail: cover.Reason}})
	}
	failed := func(err error) {
		reason := "mounts.readonly no longer holds: " + err.Error()
		c.setKillReason(reason)
		// The container's exit closes the guard, which waits for this function to return.
		go c.Kill(ctx, reason)
	}
	c.guard.Watch(covered, failed)
}

// releaseMountsAtExit removes the placeholders ahead of Destroy, since some clients keep a stopped container for long.
func (c *Container) releaseMountsAtExit(ctx context.Context) {
	// The pins of a container that never started keep its placeholders busy.
	isUnpinned := c.status() != state.Created
	// A pod's sandbox runs on, and so may a process that was not in init's own PID namespace.
	hasNoProcess := c.isRoot() && c.hasOwnPIDNamespace()
	if isUnpinned && hasNoProcess {
		warn(ctx, "release the protected mounts", c.guard.Close())
	}
}

// releaseMounts removes the placeholders of mounts.readonly. No process of the container may be left.
func releaseMounts(ctx context.Context, guard *readonly.Guard, containerDir string) {
	warn(ctx, "release the protected mounts", guard.Close())
	// This finds what a shim that crashed has left.
	warn(ctx, "remove the placeholders", readonly.Sweep(containerDir))
}
