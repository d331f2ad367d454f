package task

import (
	"context"
	"sync/atomic"

	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// failedToRun is the exit code recorded for a process that never ran.
const failedToRun = 128

// missedRecords counts those that this shim, which serves one sandbox, has failed to append since its last success.
var missedRecords atomic.Int64

// appendAudit writes an entry about r's container. One that cannot be written goes to containerd's log instead.
// That log drops what containerd does not read in time, so the next entry also counts it.
func appendAudit(ctx context.Context, r *state.Record, entry audit.Record) error {
	missed := missedRecords.Swap(0)
	entry.Missed = int(missed)
	_, err := logEvent(r, entry)
	if err != nil {
		missedRecords.Add(missed + 1)
		text, _ := audit.Encode(about(r, entry))
		log.G(ctx).WithError(err).WithField("record", string(text)).Error("could not write to the audit log")
	}
	return err
}

func logEvent(r *state.Record, entry audit.Record) (int, error) {
	return audit.AppendSized(r.AuditPath, about(r, entry))
}

func about(r *state.Record, entry audit.Record) audit.Record {
	entry.Namespace, entry.ID, entry.Pod, entry.Profile, entry.Backend = r.Namespace, r.ID, r.Pod, r.Profile, r.Backend
	return entry
}

// judge records a verdict, and returns the error for a refusal. What cannot be
// recorded is refused, so the log is never missing something that ran.
func (c *container) judge(ctx context.Context, entry audit.Record, verdict policy.Verdict) error {
	record := c.currentRecord()
	entry.Event, entry.Violations, entry.Waived = audit.Refuse, verdict.Violations, verdict.Waived
	if verdict.Admitted() {
		entry.Event, entry.Changes = audit.Admit, verdict.Changes
	}
	if err := appendAudit(ctx, &record, entry); err != nil && verdict.Admitted() {
		verdict.Violations = []policy.Violation{policy.Violationf("audit.unwritable",
			"the audit log cannot be written (%s); free some space, or change audit.path", err.Error())}
	}
	logger := log.G(ctx).WithFields(log.Fields{"id": c.id, "request": entry.Request, "profile": record.Profile, "backend": record.Backend})
	if verdict.Admitted() {
		if entry.Request == "create" {
			logger.Info("admitted")
		}
		return nil
	}
	logger.Warn(verdict.Refusal())
	return errdefs.ErrPermissionDenied.WithMessage(verdict.Refusal())
}

// checkSize refuses a request whose JSON would take too much memory to decode.
func (c *container) checkSize(ctx context.Context, entry audit.Record, data []byte) error {
	err := admission.CheckValueCount(data)
	if err == nil {
		return nil
	}
	return c.judge(ctx, entry, policy.Verdict{Violations: []policy.Violation{policy.Violationf("spec.limit", "%s", err.Error())}})
}

// recordExit puts a container's exit in the audit log, and notes in r that it is there.
func recordExit(ctx context.Context, r *state.Record, exit backends.Exit, reason string, spent backends.ResourceUsage) {
	_ = appendAudit(ctx, r, audit.Record{Event: audit.Exit, ExitCode: &exit.Status, Reason: reason, PeakMemory: spent.PeakMemory, CPUSeconds: spent.CPU.Seconds()})
	r.Status, r.Exit = statusName(stopped), &state.Exit{Status: exit.Status, At: exit.At}
}
