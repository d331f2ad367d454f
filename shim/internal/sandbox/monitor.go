package sandbox

import (
	"context"

	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/ledger"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/monitor"
)

// criContainerName is the annotation with a container's name in its pod. Unlike the ID, it survives a restart.
const criContainerName = "io.kubernetes.cri.container-name"

// newMonitor returns the container's monitor, or nil if its profile monitors nothing. A rule with the action "kill"
// kills the whole sandbox.
func (c *Container) newMonitor(ctx context.Context, result *admission.Result) *monitor.Monitor {
	if !c.plan.Monitor.On() {
		return nil
	}
	ctx = context.WithoutCancel(ctx)
	logged, saveLogged := c.logBudget(ctx, result)

	return monitor.New(&c.plan.Monitor, c.plan.Spec.Process.Env, monitor.Callbacks{
		Logged:     logged,
		SaveLogged: saveLogged,
		// The monitor itself counts the events that it cannot log.
		Log: func(entry audit.Record) (int, error) {
			record := c.Record()
			return audit.AppendSized(record.AuditPath, withContainer(c.withName(entry), record))
		},
		Keep: func(entry audit.Record) { c.appendAudit(ctx, c.withName(entry)) },
		Kill: func(reason string) { c.sandbox.Kill(ctx, reason) },
	})
}

// withName gives a connect record the name that last resolved to its address.
func (c *Container) withName(entry audit.Record) audit.Record {
	if entry.Event == policy.EventConnect {
		entry.Name = c.sandbox.resolved.nameOf(entry.Address)
	}
	return entry
}

// logBudget returns how many bytes of monitor.max_log the container's earlier runs have used, and a function that
// stores the count for its next run.
func (c *Container) logBudget(ctx context.Context, result *admission.Result) (logged int64, save func(int64)) {
	// The kubelet restarts a container with a new ID and a new root, but in the same sandbox.
	if name := c.plan.Spec.Annotations[criContainerName]; !c.isRoot() && name != "" {
		return c.sandbox.logBudget(name)
	}

	// Other clients restart it under a new shim, but with the same root.
	const action = "keep the count for monitor.max_log across restarts"
	stored, err := result.Ledger()
	if err != nil {
		warn(ctx, action, err)
		return 0, nil
	}
	entry, err := stored.Read()
	warn(ctx, action, err)
	return entry.Logged, func(logged int64) {
		err := stored.Update(func(entry *ledger.Entry) { entry.Logged = logged })
		warn(ctx, action, err)
	}
}

func (s *Sandbox) logBudget(name string) (logged int64, save func(int64)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.loggedBytes[name], func(logged int64) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.loggedBytes[name] = logged
	}
}
