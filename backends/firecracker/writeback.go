package firecracker

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/containerd/log"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
)

// After it has reported a container's exit, the guest copies the container's writable layer to its rootfs on the
// host. The host cannot tell a large layer from a guest that only pretends to have one. So it limits what the guest can
// do in that time, and measures progress by the file server's count of the changes that have reached the rootfs.

// writeBackLimits say when a guest that is writing a layer back is killed.
type writeBackLimits struct {
	// stall is how long the guest may go without changing the rootfs.
	stall time.Duration
	// stallAfterKill replaces stall once the container has been sent SIGKILL.
	stallAfterKill time.Duration
	// totalAfterKill is how long the guest may go on after SIGKILL, even if it makes progress.
	totalAfterKill time.Duration
	// cleanUp, if longer, replaces stall once the guest has closed the file server and is deleting the layer.
	cleanUp time.Duration
	// binds is how long the guest keeps the container's bind mounts, for processes that it has yet to kill.
	binds time.Duration
}

// writeBackLimits returns the limits, which are longer on a host that has proved slow.
func (c *container) writeBackLimits() writeBackLimits {
	short := max(15*time.Second, c.machine.killGrace)
	limits := writeBackLimits{
		stall:          max(time.Minute, c.machine.agentTimeout),
		stallAfterKill: short,
		totalAfterKill: 5 * time.Minute,
		binds:          short,
	}
	if !c.ownsMachine() {
		// Killing the VM would end the pod's other containers. Killing the pod still ends it quickly.
		limits.stallAfterKill = limits.stall
		limits.cleanUp = limits.totalAfterKill
	}
	return limits
}

// controlSocket is the shim's end of a file server's control socket.
type controlSocket interface {
	io.ReadWriter
	SetDeadline(time.Time) error
}

// watchWriteBack returns nil when ctx is cancelled, or an error as soon as the guest exceeds a limit.
// killed is closed when the container is sent SIGKILL.
func watchWriteBack(ctx context.Context, control controlSocket, killed <-chan struct{}, limits writeBackLimits) error {
	ticker := time.NewTicker(time.Second)
	defer ticker.Stop()

	var (
		started      = time.Now()
		progressedAt = started
		progress     uint64
		stall        = limits.stall
		killDeadline <-chan time.Time
	)
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-killDeadline:
			return fmt.Errorf("it was still saving files %s after SIGKILL", limits.totalAfterKill)
		case <-killed:
			killed = nil
			stall = limits.stallAfterKill
			killDeadline = time.After(limits.totalAfterKill)
			continue
		case <-ticker.C:
		}

		request := protocol.ControlProgress
		if time.Since(started) > limits.binds {
			request = protocol.ControlRevokeBinds
		}
		latest, err := askFileServer(control, request, limits.stallAfterKill)
		switch {
		case errors.Is(err, os.ErrDeadlineExceeded):
			// A server that does not answer has made no progress.
		case err != nil:
			// The server has exited.
			stall = max(stall, limits.cleanUp)
		case latest > progress:
			progress = latest
			progressedAt = time.Now()
		}
		if time.Since(progressedAt) > stall {
			return fmt.Errorf("it saved no file for %s", stall.Round(time.Second))
		}
	}
}

// askFileServer sends a request on a file server's control socket, and returns the server's progress.
func askFileServer(control controlSocket, request byte, timeout time.Duration) (uint64, error) {
	if err := control.SetDeadline(time.Now().Add(timeout)); err != nil {
		return 0, err
	}
	if _, err := control.Write([]byte{request}); err != nil {
		return 0, err
	}
	var progress uint64
	err := binary.Read(control, binary.LittleEndian, &progress)
	return progress, err
}

// limitWriteBack kills the VM if the guest exceeds a limit before ctx is cancelled.
func (c *container) limitWriteBack(ctx context.Context) {
	err := watchWriteBack(ctx, c.files.control, c.killed, c.writeBackLimits())
	if err != nil {
		log.G(ctx).WithError(err).Error("killing the VM, whose guest did not finish container " + c.req.ID)
		c.machine.kill()
	}
}
