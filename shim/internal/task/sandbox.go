package task

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/containerd/errdefs"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// A sandbox is a pod's pause container with its members, or a container that is in no pod.

// first returns the container that the sandbox was created with.
func (c *container) first() *container { return cmp.Or(c.pod, c) }

func (c *container) addMember(member *container) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.members = append(c.members, member)
}

func (c *container) removeMember(member *container) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.members = slices.DeleteFunc(c.members, func(other *container) bool { return other == member })
}

// endSandbox kills every container of c's sandbox, and returns those that had not stopped. It does not wait.
func (c *container) endSandbox(ctx context.Context, reason string) []*container {
	first := c.first()
	first.blame(reason) // from here on, checkOrder lets no member start
	first.mu.Lock()
	all := append([]*container{first}, first.members...)
	first.mu.Unlock()
	all = slices.DeleteFunc(all, func(each *container) bool { return each.init.snapshot().status == stopped })
	// Killing one container can end the others, so each has its reason first.
	for _, each := range all {
		each.blame(reason)
	}
	for _, each := range all {
		go each.kill(ctx, reason)
	}
	return all
}

// end kills c, and with a pod's pause container the whole pod.
func (c *container) end(ctx context.Context, reason string) {
	if c.pod == nil {
		c.endSandbox(ctx, reason)
	} else {
		c.kill(ctx, reason)
	}
}

// checkOrder refuses to start p if the calls have come in an order that would get round a guard.
func (c *container) checkOrder(p *process) error {
	first := c.first()
	// A sandbox with its own network stack takes its interfaces when it boots, at its first container's Start.
	// Nothing can run in it before that, and an attempt must not set up the gateway too early.
	_, bootsAtStart := first.running.(backends.Dialer)
	if bootsAtStart && p != first.init && first.init.snapshot().status == created {
		return fmt.Errorf("on %s, nothing can run before container %s is started: %w",
			c.decision.Backend.Name, first.id, errdefs.ErrFailedPrecondition)
	}
	if c == first || c.init.snapshot().status != created {
		return nil
	}
	first.mu.Lock()
	defer first.mu.Unlock()
	if first.ending || first.reason != "" {
		return fmt.Errorf("the pod %s has stopped: %w", first.id, errdefs.ErrFailedPrecondition)
	}
	return nil
}

// watchRunning starts the lifetime and the rules on CPU use. It is called whenever a process has started, since
// the first may be an exec, or belong to a member of a pod whose pause container is never started.
func (c *container) watchRunning(ctx context.Context) {
	if c.pod != nil {
		c.pod.watchRunning(ctx)
	}
	c.watching.Do(func() {
		c.monitor.WatchCPU(c.running.Spent)
		lifetime := c.decision.Limits.Lifetime
		if lifetime <= 0 {
			return
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.lifetime = time.AfterFunc(lifetime, func() {
			c.end(context.WithoutCancel(ctx), "lifetime of "+lifetime.String()+" exceeded")
		})
	})
}

// leaveSandbox is called when c is deleted. A pod's lifetime runs until then, since members can outlive the
// pause container.
func (c *container) leaveSandbox() {
	if c.pod != nil {
		c.pod.removeMember(c)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.lifetime != nil {
		c.lifetime.Stop()
	}
}
