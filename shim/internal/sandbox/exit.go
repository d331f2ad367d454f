package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// StatusNeverRan is the exit status that is recorded for a process that was admitted, but never ran.
const StatusNeverRan = 128

// The reasons that the audit log gives for an exit.
const (
	ReasonStartFailed  = "start failed"
	ReasonNeverStarted = "never started"
	reasonCreateFailed = "create failed"
	reasonOutOfMemory  = "out of memory"
	reasonGatewayEnded = "its network gateway ended"
	reasonChangeFailed = "its egress rules could not be changed"
	reasonLimitsLost   = "its limits no longer hold"
	reasonShimLost     = "shim lost"
)

// errKilled marks the error of a request that has itself killed the container.
var errKilled = errors.New("the container was killed")

// exitProbeTimeout is the deadline for asking a backend whether init still exists.
const exitProbeTimeout = 5 * time.Second

// Kill sends SIGKILL to every process in the container. reason goes into its exit record, unless an earlier one does.
func (c *Container) Kill(ctx context.Context, reason string) {
	c.setKillReason(reason)
	ctx, cancel := context.WithTimeout(ctx, CallTimeout)
	defer cancel()
	warn(ctx, "kill the container", c.handle.SignalAll(ctx, syscall.SIGKILL))
}

// killWithMembers kills the container. If it is the root container, it kills the whole sandbox.
func (c *Container) killWithMembers(ctx context.Context, reason string) {
	if c.isRoot() {
		c.sandbox.Kill(ctx, reason)
		return
	}
	c.Kill(ctx, reason)
}

func (c *Container) setKillReason(reason string) {
	if reason != "" {
		// This must follow the reason, or the save could resume a sandbox that is about to be killed.
		defer c.InterruptSave()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.initExited && c.killReason == "" {
		c.killReason = reason
	}
}

// isEnding reports whether init has exited, or bulkhead has decided to kill it.
func (c *Container) isEnding() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.initExited || c.killReason != ""
}

// InitExited must be called as soon as the backend's Wait has returned. It kills the processes that outlive init.
func (c *Container) InitExited(ctx context.Context) {
	c.mu.Lock()
	c.initExited = true
	c.mu.Unlock()

	// In a PID namespace of the container's own, the kernel has killed them already.
	if !c.hasOwnPIDNamespace() {
		c.Kill(ctx, "")
	}
}

func (c *Container) hasOwnPIDNamespace() bool {
	return slices.Contains(c.plan.Spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.PIDNamespace})
}

// RecordExit stops the monitor, and writes init's exit to the audit log and the record. oomKilled is true if the OOM
// killer ended init.
func (c *Container) RecordExit(ctx context.Context, exit backends.Exit, oomKilled bool) {
	reason := c.exitReason(exit, oomKilled)
	c.releaseMountsAtExit(ctx)
	usage := c.monitor.Close(c.handle.Spent)
	err := c.updateRecord(func(r *state.Record) {
		c.manager.audit.recordExit(ctx, r, exit, reason, usage)
	})
	warn(ctx, "save the container's record", err)
	close(c.stopped)
}

// exitReason returns the most specific reason that is known for an exit.
func (c *Container) exitReason(exit backends.Exit, oomKilled bool) string {
	c.mu.Lock()
	killReason := c.killReason
	c.mu.Unlock()

	switch {
	case killReason == ReasonStartFailed:
		// The backend may know why the start failed.
		return cmp.Or(exit.Reason, killReason)
	case killReason != "":
		return killReason
	case oomKilled:
		return reasonOutOfMemory
	default:
		return exit.Reason
	}
}

// StoppedError returns the error for a request to a container that has stopped. request is a verb, such as "pause".
func StoppedError(request string) error {
	return fmt.Errorf("cannot %s a stopped process: %w", request, errdefs.ErrFailedPrecondition)
}

// ExplainError returns StoppedError if a request failed because init has exited. Otherwise it returns err.
//
// A container's status follows init's exit by a moment. A request in between must get the same error as a later one,
// and not whatever the runtime makes of a process that is half gone.
func (c *Container) ExplainError(ctx context.Context, request string, err error) error {
	// A refusal is in the audit log already, so it stands.
	if err == nil || errdefs.IsPermissionDenied(err) {
		return err
	}
	// If the request has killed the container, its error is the cause of the exit, and not a result of it.
	if !errors.Is(err, errKilled) && c.HasExited(ctx) {
		return StoppedError(request)
	}
	return err
}

// HasExited asks the backend whether init has exited, or has begun to.
func (c *Container) HasExited(ctx context.Context) bool {
	if c.initIsExiting() {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, exitProbeTimeout)
	defer cancel()
	return errors.Is(c.handle.Signal(ctx, 0), os.ErrProcessDone)
}

// initIsExiting reports whether init is a host process that has entered do_exit. The kernel drops the process's root
// directory first. It then kills the rest of the PID namespace, and only after that can the process be reaped.
func (c *Container) initIsExiting() bool {
	if c.plan.Backend.Isolation != policy.IsolationContainer || c.handle.Pid() <= 0 {
		return false
	}
	_, err := os.Stat(fmt.Sprintf("/proc/%d/root", c.handle.Pid()))
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESRCH)
}
