package task

import (
	"context"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/ledger"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/monitor"
)

// criContainerName is the same for each run of a pod's container, where the ID is not.
const criContainerName = "io.kubernetes.cri.container-name"

// watch gives an admitted container its monitor, if its profile has one.
func (s *Service) watch(ctx context.Context, c *container, ticket *admission.Result) {
	if !c.decision.Monitor.On() {
		return
	}
	ctx = context.WithoutCancel(ctx)
	logged, saveLogged := s.logBudget(ctx, c, ticket)
	c.monitor = monitor.New(&c.decision.Monitor, c.decision.Spec.Process.Env, monitor.Callbacks{
		Logged: logged, SaveLogged: saveLogged,
		Log:  func(entry audit.Record) (int, error) { return logEvent(new(c.currentRecord()), entry) },
		Keep: func(entry audit.Record) { _ = appendAudit(ctx, new(c.currentRecord()), entry) },
		Kill: func(reason string) { c.endSandbox(ctx, reason) },
	})
}

// logBudget returns how much of max_log the container's earlier runs have used, and how to store that for its next.
func (s *Service) logBudget(ctx context.Context, c *container, ticket *admission.Result) (logged int64, save func(int64)) {
	// The kubelet restarts a container with a new ID and a new root, under the same shim.
	if name := c.decision.Spec.Annotations[criContainerName]; c.pod != nil && name != "" {
		s.mu.Lock()
		defer s.mu.Unlock()
		return s.loggedInPod[name], func(logged int64) {
			s.mu.Lock()
			defer s.mu.Unlock()
			s.loggedInPod[name] = logged
		}
	}

	const doing = "keep the count for monitor.max_log across restarts"
	kept, err := ticket.Ledger()
	if err != nil {
		warn(ctx, doing, err)
		return 0, nil
	}
	entry, err := kept.Read()
	warn(ctx, doing, err)
	return entry.Logged, func(logged int64) {
		warn(ctx, doing, kept.Update(func(entry *ledger.Entry) { entry.Logged = logged }))
	}
}
