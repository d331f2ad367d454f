package firecracker

import (
	"context"
	"time"

	"github.com/containerd/log"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
)

// supervise runs from Create until the container has finished. If the container owns the machine, it then kills that.
func (c *container) supervise(ctx context.Context) {
	defer close(c.finished)
	select {
	case <-c.startDecided:
	case <-c.machine.Done():
		c.preventStart()
	}

	if c.running.Load() {
		c.superviseRunning(ctx)
	} else {
		c.exit = backends.Exit{Status: backends.Killed, At: time.Now()}
		close(c.exited)
		c.closeStdio()
	}

	// After a failed Start, a pod's guest could otherwise keep its access to the container's files.
	c.files.stop()
	if c.ownsMachine() {
		c.machine.kill()
		c.machine.Wait()
	}
	c.releaseVolumes(ctx)
}

// superviseRunning waits for init to exit, and has the guest write the container's layer back.
func (c *container) superviseRunning(ctx context.Context) {
	if c.ownsMachine() {
		go c.disconnectAfterExit(ctx)
	}
	oomRelayed := make(chan bool, 1)
	go func() { oomRelayed <- c.relayOOMs(ctx) }()

	exit, reported := c.awaitExit(ctx)
	if !reported {
		c.exit.Reason = "the VM ended"
		log.G(ctx).WithField("console", c.machine.console.String()).Warn("the VM ended under container " + c.req.ID)
		return
	}

	// The waits below cannot hang: limitWriteBack kills a guest that takes too long, and that ends all of them.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go c.limitWriteBack(ctx)
	// A write-back keeps the container's volumes no longer than its other bind mounts.
	revoke := time.AfterFunc(c.writeBackLimits().binds, func() { c.releaseVolumes(ctx) })
	defer revoke.Stop()

	relayed := <-oomRelayed
	if exit.OOM && !relayed {
		c.notifyOOM()
	}
	if _, err := protocol.Finish.Call(ctx, c.machine.agent, c.key); err != nil {
		c.exit.Reason = "its files were not all saved"
		log.G(ctx).WithError(err).Error("could not finish container " + c.req.ID)
	}
	c.execs.Wait()
	c.awaitEvents()
	c.files.awaitExit(c.machine)
}

// relayOOMs passes on the guest's OOM kills until init exits, and reports whether there were any.
func (c *container) relayOOMs(ctx context.Context) (relayed bool) {
	for {
		oomKilled, err := protocol.WaitOOM.Call(ctx, c.machine.agent, c.key)
		if err != nil || !oomKilled {
			return relayed
		}
		c.notifyOOM()
		relayed = true

		// The pause keeps a guest from flooding containerd with events.
		select {
		case <-c.exited:
			return relayed
		case <-time.After(time.Second):
		}
	}
}

func (c *container) notifyOOM() {
	select {
	case c.oom <- struct{}{}:
	default:
	}
}

// networkLinger is how long a guest keeps its network after its sandbox has ended, so that it can close its connections.
const networkLinger = time.Second

// disconnectAfterExit cuts the network of a VM that is still running after its owner has exited or been sent SIGKILL.
func (c *container) disconnectAfterExit(ctx context.Context) {
	select {
	case <-c.exited:
	case <-c.killed:
	}
	select {
	case <-c.machine.Done():
		return
	case <-time.After(networkLinger):
	}

	err := c.machine.disconnect(ctx)
	if err != nil && !c.machine.Ended() {
		log.G(ctx).WithError(err).Error("killing the VM, whose network could not be cut")
		c.machine.kill()
	}
}
