package task

import (
	"context"
	"sync"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox"
)

// The topics of containerd's task events. Importing the package that defines them would link much of the daemon.
const (
	topicCreate      = "/tasks/create"
	topicStart       = "/tasks/start"
	topicOOM         = "/tasks/oom"
	topicExit        = "/tasks/exit"
	topicDelete      = "/tasks/delete"
	topicExecAdded   = "/tasks/exec-added"
	topicExecStarted = "/tasks/exec-started"
	topicPaused      = "/tasks/paused"
	topicResumed     = "/tasks/resumed"
)

// exitGracePeriod is how long init's exit waits for the exits of the execs, and for a Start that has not returned.
const exitGracePeriod = 10 * time.Second

// container is the task API's view of a sandbox.Container.
type container struct {
	id string
	// bundle is the path as containerd gave it.
	bundle    string
	sandboxed *sandbox.Container
	events    Publisher
	init      *process
	// exitCtx is cancelled exitGracePeriod after init exits.
	exitCtx    context.Context
	cancelExit context.CancelFunc

	// mu guards the fields below.
	mu    sync.Mutex
	execs map[string]*process
	// initExited is set once the backend's Wait has returned. No exec starts after that.
	initExited bool
	// liveExecs counts the execs that are starting, or whose exit event has not been published.
	liveExecs sync.WaitGroup
}

func (c *container) startInit(ctx context.Context) error {
	if err := c.init.lockFor(ctx, opStart); err != nil {
		return err
	}
	defer c.init.unlock()

	if err := c.sandboxed.CheckCanStart(); err != nil {
		return err
	}
	err := c.sandboxed.Start(ctx)
	// The backend has passed the pipes on to init by now, or it never will.
	c.init.state().io.CloseProcessEnds()
	if err != nil {
		return err
	}

	c.init.setStatus(running)
	c.events.Publish(topicStart, &eventtypes.TaskStart{ContainerID: c.id, Pid: c.init.state().pid()})
	return nil
}

// watchInit publishes an event for each OOM kill in the container, and then handles init's exit.
func (c *container) watchInit(ctx context.Context) {
	handle := c.sandboxed.Handle()
	exited := make(chan backends.Exit, 1)
	go func() {
		exit := handle.Wait()
		// This cannot be left to the loop below, which may be waiting for a Start that hangs.
		time.AfterFunc(exitGracePeriod, c.cancelExit)
		exited <- exit
	}()

	sawOOM := false
	for {
		select {
		case <-handle.OOM():
			sawOOM = true
			c.publishOOM()
		case exit := <-exited:
			// CRI reads OOMKilled when it handles the exit event, so a pending OOM event must go first.
			select {
			case <-handle.OOM():
				sawOOM = true
				c.publishOOM()
			default:
			}
			c.handleInitExit(ctx, exit, sawOOM && exit.Status == backends.Killed)
			return
		}
	}
}

// publishOOM takes init's transition lock, so that the event follows the start event.
func (c *container) publishOOM() {
	c.init.lock()
	defer c.init.unlock()
	c.events.Publish(topicOOM, &eventtypes.TaskOOM{ContainerID: c.id})
}

func (c *container) handleInitExit(ctx context.Context, exit backends.Exit, oomKilled bool) {
	c.mu.Lock()
	c.initExited = true
	c.mu.Unlock()
	c.sandboxed.InitExited(ctx)
	c.init.state().io.Flush(ctx)

	// Clients stop listening to a container at its exit event, so the exit events of its execs must go first.
	c.waitForExecs()

	c.init.lock()
	defer c.init.unlock()
	// They are still open if init was never started.
	c.init.state().io.CloseProcessEnds()
	c.sandboxed.RecordExit(ctx, exit, oomKilled)
	c.init.setStopped(exit)
	c.publishExit(c.id, c.init.state())
}

// waitForExecs waits up to exitGracePeriod for the exit events of the execs.
func (c *container) waitForExecs() {
	done := make(chan struct{})
	go func() {
		c.liveExecs.Wait()
		close(done)
	}()
	select {
	case <-done:
	case <-time.After(exitGracePeriod):
	}
}

// publishExit must follow setStopped. Docker answers the event with a Delete, and gives up for good if the process
// still seems to be running.
func (c *container) publishExit(processID string, last processState) {
	c.events.Publish(topicExit, &eventtypes.TaskExit{
		ContainerID: c.id,
		ID:          processID,
		Pid:         last.pid(),
		ExitStatus:  last.exitStatus(),
		ExitedAt:    last.exitedAt(),
	})
}
