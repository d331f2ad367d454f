package task

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"syscall"
	"time"

	eventtypes "github.com/containerd/containerd/api/events"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
	"github.com/bulkhead-runtime/bulkhead/policy"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/events"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/monitor"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// The topics of containerd's task events. The package that has them would link much of the daemon.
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

// execExitTimeout is how long a container's exit waits for those of its execs,
// and for a start that has yet to return.
const execExitTimeout = 10 * time.Second

// startFailed is the reason recorded for a container that could not be started, unless its backend knows why.
const startFailed = "start failed"

// container is an admitted container. The fields above mu do not change after Create.
type container struct {
	id, bundle string
	// root is the root filesystem's path on the node.
	root       string
	shimCgroup string
	events     *events.Publisher
	gate       *admission.Admitter
	decision   *policy.Decision
	backend    backends.Backend
	running    backends.Container
	init       *process
	// pod is the first container of its pod, if this is a later one.
	pod     *container
	network networkState
	monitor *monitor.Monitor
	// over ends a while after the first process does.
	over    context.Context
	setOver func()

	// watching covers the start of the lifetime and of the rules on CPU use.
	watching sync.Once
	// limits is nil until the first update. Init's turn guards it.
	limits *limits.Limits

	// saving is held while the record is written.
	saving sync.Mutex

	mu     sync.Mutex
	record state.Record
	execs  map[string]*process
	// members are the later containers of its pod, until they are deleted.
	members []*container
	// ending is set when the first process has ended. No exec starts after that.
	ending    bool
	liveExecs sync.WaitGroup
	lifetime  *time.Timer
	// reason says what ended the container, if not itself or its client.
	reason string
}

func (c *container) currentRecord() state.Record {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.record
}

// setStatus must be called in the first process's turn.
func (c *container) setStatus(ctx context.Context, s status) {
	c.init.set(s)
	warn(ctx, "save the container's record", c.updateRecord(func(r *state.Record) { r.Status = statusName(s) }))
}

func (c *container) updateRecord(change func(*state.Record)) error {
	c.saving.Lock()
	defer c.saving.Unlock()
	record := c.currentRecord()
	change(&record)
	c.mu.Lock()
	c.record = record
	c.mu.Unlock()
	return record.Save()
}

func (c *container) start(ctx context.Context) error {
	if err := c.init.begin(ctx, "start"); err != nil {
		return err
	}
	defer c.init.end()
	if err := c.checkOrder(c.init); err != nil {
		return err
	}
	err := c.limitNetwork(ctx)
	if err == nil {
		err = c.running.Start(ctx)
	}
	// The backend has mounted the sources and passed on the pipes by now.
	c.init.snapshot().io.Release()
	warn(ctx, "unpin the mounts", mounts.Release(new(c.currentRecord()).Dir(), c.decision.Spec.Root.Path))
	if err != nil {
		// It may have half started, and it cannot be started again.
		c.end(context.WithoutCancel(ctx), startFailed)
		return err
	}
	c.setStatus(ctx, running)
	c.watchRunning(ctx)
	c.events.Publish(topicStart, &eventtypes.TaskStart{ContainerID: c.id, Pid: wire(c.running.Pid())})
	return nil
}

// blame notes why the container is about to be killed.
func (c *container) blame(reason string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.ending {
		c.reason = cmp.Or(c.reason, reason)
	}
}

// kill ends the container for a reason of bulkhead's own.
func (c *container) kill(ctx context.Context, reason string) {
	c.blame(reason)
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	warn(ctx, "kill the container", c.running.SignalAll(ctx, syscall.SIGKILL))
}

// supervise tells of OOM kills until the container ends, and then of its exit.
func (c *container) supervise(ctx context.Context) {
	exited := make(chan backends.Exit, 1)
	go func() {
		exit := c.running.Wait()
		time.AfterFunc(execExitTimeout, c.setOver)
		exited <- exit
	}()
	outOfMemory := false
	onOOM := func() {
		outOfMemory = true
		c.init.turn <- struct{}{} // after the start event
		c.events.Publish(topicOOM, &eventtypes.TaskOOM{ContainerID: c.id})
		c.init.end()
	}
	for {
		select {
		case <-c.running.OOM():
			onOOM()
		case exit := <-exited:
			// CRI reads OOMKilled when it handles the exit, so the OOM must come first.
			select {
			case <-c.running.OOM():
				onOOM()
			default:
			}
			c.finish(ctx, exit, outOfMemory && exit.Status == backends.Killed)
			return
		}
	}
}

func (c *container) finish(ctx context.Context, exit backends.Exit, outOfMemory bool) {
	c.mu.Lock()
	c.ending = true
	reason := c.reason
	c.mu.Unlock()
	if outOfMemory {
		reason = cmp.Or(reason, "out of memory")
	}
	if reason == "" || reason == startFailed {
		reason = cmp.Or(exit.Reason, reason)
	}
	if !ownsPIDNamespace(c.decision.Spec) {
		c.kill(ctx, "")
	}
	// Clients stop listening to a container at its exit, so its execs' come first.
	execsDone := make(chan struct{})
	go func() {
		c.liveExecs.Wait()
		close(execsDone)
	}()
	select {
	case <-execsDone:
	case <-time.After(execExitTimeout):
	}

	spent := c.monitor.Close(c.running.Spent)
	c.init.turn <- struct{}{}
	defer c.init.end()
	c.init.snapshot().io.Release() // if it never started
	warn(ctx, "save the container's record", c.updateRecord(func(r *state.Record) { recordExit(ctx, r, exit, reason, spent) }))
	c.init.stop(exit)
	c.publishExit(c.id, c.running.Pid(), exit)
}

// publishExit must follow the change of state: Docker answers the event with a
// Delete, and gives up for good if the process still seems to run.
func (c *container) publishExit(processID string, pid int, exit backends.Exit) {
	c.events.Publish(topicExit, &eventtypes.TaskExit{
		ContainerID: c.id, ID: processID, Pid: wire(pid), ExitStatus: wire(exit.Status), ExitedAt: timestamppb.New(exit.At),
	})
}

// ownsPIDNamespace reports whether the rest of a container dies with its first process.
func ownsPIDNamespace(spec *specs.Spec) bool {
	return slices.Contains(spec.Linux.Namespaces, specs.LinuxNamespace{Type: specs.PIDNamespace})
}
