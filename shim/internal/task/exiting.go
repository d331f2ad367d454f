package task

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// A container's status follows init's exit by a moment. A call that fails in between must get the error that
// it would get afterwards, and not whatever the runtime or admission makes of a process that is half gone.

// probeTimeout bounds the question to a backend whether init is still there.
const probeTimeout = 5 * time.Second

func errStopped(request string) error {
	return fmt.Errorf("cannot %s a stopped process: %w", request, errdefs.ErrFailedPrecondition)
}

// stoppedOr returns the error of a request, unless the container's exit explains it.
func (c *container) stoppedOr(ctx context.Context, request string, err error) error {
	// A refusal is in the audit log, and stands.
	if err != nil && !errdefs.IsPermissionDenied(err) && c.hasExited(ctx) {
		return errStopped(request)
	}
	return err
}

// hasExited reports whether init has exited or is exiting.
func (c *container) hasExited(ctx context.Context) bool {
	if c.rootIsGone() {
		return true
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	return errors.Is(c.running.Signal(ctx, 0), os.ErrProcessDone)
}

// rootIsGone reports whether init is a process of the host that has begun to exit. The kernel drops a process's
// root first, and only then ends the rest of its PID namespace and lets it be reaped.
func (c *container) rootIsGone() bool {
	if c.decision.Backend.Isolation != policy.IsolationContainer || c.running.Pid() <= 0 {
		return false
	}
	_, err := os.Stat(fmt.Sprintf("/proc/%d/root", c.running.Pid()))
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ESRCH)
}
