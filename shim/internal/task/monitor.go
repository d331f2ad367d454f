package task

import (
	"context"
	"maps"
	"slices"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/monitor"
)

// watch gives an admitted container its monitor, if its profile has one.
func (s *Service) watch(ctx context.Context, c *container) {
	ctx = context.WithoutCancel(ctx)
	c.monitor = monitor.New(&c.decision.Monitor, c.decision.Spec.Process.Env, monitor.Sandbox{
		Log:  func(entry audit.Record) (int, error) { return logEvent(new(c.currentRecord()), entry) },
		Kill: func(reason string) { s.killSandbox(ctx, c.currentRecord().SandboxID, reason) },
	})
}

// killSandbox ends a container together with the rest of its pod.
func (s *Service) killSandbox(ctx context.Context, id, reason string) {
	s.mu.Lock()
	all := slices.Collect(maps.Values(s.containers))
	s.mu.Unlock()
	for _, c := range all {
		if c != nil && c.currentRecord().SandboxID == id && c.init.snapshot().status != stopped {
			c.blame(reason) // before it can end by itself
			go c.kill(ctx, reason)
		}
	}
}
