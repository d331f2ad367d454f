package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/containerd/log"
	"github.com/docker/go-units"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
)

type container struct {
	*process
	req     *backends.CreateRequest
	machine *machine
	// pod is the machine's first container, and nil for that one itself.
	pod   *container
	files *child.Process
	// fileControl is the file server's control socket. Closing it ends the server.
	fileControl *os.File
	execs       sync.WaitGroup
	oom         chan struct{}
	// events and eventsEnded are nil unless the container is watched.
	events      io.Closer
	eventsEnded chan struct{}

	// started is closed when the container runs, or never will. running says which.
	started chan struct{}
	settle  sync.Once
	// starting is held during Start.
	starting sync.Mutex
	ended    chan struct{}

	// killed is closed when the running container is first sent SIGKILL, even if its init has exited.
	killed   chan struct{}
	noteKill sync.Once
}

func (c *container) Start(ctx context.Context) error {
	err := c.launch(ctx)
	if err == nil {
		err = oci.RunStartHooks(ctx, c.req, c.Pid())
	}
	return err
}

func (c *container) launch(ctx context.Context) (err error) {
	c.starting.Lock()
	defer c.starting.Unlock()
	select {
	case <-c.started:
		return errors.New("the container was killed before it started")
	default:
	}
	defer c.settle.Do(func() { close(c.started) })
	run := wire.Container{Key: c.key, Spec: guestSpec(c.req.Decision.Spec, c.pod != nil)}
	switch {
	case c.pod == nil:
		if err := c.machine.boot(ctx); err != nil {
			return fmt.Errorf("the VM did not boot: %w", err)
		}
	case !c.pod.running.Load():
		return fmt.Errorf("sandbox %s is not running", c.req.SandboxID)
	default:
		run.Pod = c.pod.key
	}
	if err := c.serveFiles(ctx, &run); err != nil {
		return err
	}
	if err := c.receiveEvents(ctx, &run); err != nil {
		return err
	}
	if run.Stdio, err = c.connect(ctx); err != nil {
		return err
	}
	if _, err := call(ctx, c.machine, wire.Run, run); err != nil {
		return fmt.Errorf("OCI runtime start failed: %w", err)
	}
	c.running.Store(true)
	_ = c.applySize(ctx) // a short process may have ended
	return nil
}

// abandon ends a container that has not started. It reports false if that one runs after all.
func (c *container) abandon() bool {
	if c.pod == nil && !c.running.Load() {
		c.machine.kill() // which cuts a boot short
	}
	c.starting.Lock()
	defer c.starting.Unlock()
	c.settle.Do(func() { close(c.started) })
	return !c.running.Load()
}

// supervise sees the container to its end, and with a machine's first container, the machine.
func (c *container) supervise(ctx context.Context) {
	defer close(c.ended)
	select {
	case <-c.started:
	case <-c.machine.Done():
		c.abandon()
	}
	if c.running.Load() {
		c.follow(ctx)
	} else {
		c.exit = backends.Exit{Status: backends.Killed, At: time.Now()}
		close(c.exited)
		c.closeFiles()
	}
	// After a failed Start, a pod's guest could otherwise keep the container's files.
	_ = c.fileControl.Close()
	if c.pod == nil {
		c.machine.kill()
		c.machine.Wait()
	}
}

// follow waits for the running container, and has its files saved.
func (c *container) follow(ctx context.Context) {
	if c.pod == nil {
		go c.disconnectAtEnd(ctx)
	}
	told := make(chan bool, 1)
	go func() { told <- c.relayOOMs(ctx) }()
	exit, answered := c.await(ctx)
	if !answered {
		c.exit.Reason = "the VM ended"
		log.G(ctx).WithField("console", c.machine.console.String()).Warn("the VM ended under container " + c.req.ID)
		return
	}
	// A guest that exceeds a limit is killed, which ends every wait here.
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go c.boundWriteBack(ctx)
	if !<-told && exit.OOM {
		c.noteOOM()
	}
	if _, err := wire.Finish.Call(ctx, c.machine.agent, c.key); err != nil {
		c.exit.Reason = "its files were not all saved"
		log.G(ctx).WithError(err).Error("could not finish container " + c.req.ID)
	}
	c.execs.Wait()
	c.awaitEvents()
	// The server holds the node's mounts until it has gone.
	select {
	case <-c.files.Done():
	case <-time.After(c.machine.patience):
		c.machine.kill()
	}
}

// relayOOMs reports whether there was any.
func (c *container) relayOOMs(ctx context.Context) (some bool) {
	for {
		if more, err := wire.WaitOOM.Call(ctx, c.machine.agent, c.key); err != nil || !more {
			return some
		}
		some = true
		c.noteOOM()
		// A guest must not be able to flood containerd with events.
		select {
		case <-c.exited:
			return true
		case <-time.After(time.Second):
		}
	}
}

func (c *container) noteOOM() {
	select {
	case c.oom <- struct{}{}:
	default:
	}
}

func (c *container) OOM() <-chan struct{} { return c.oom }

func (c *container) Wait() backends.Exit {
	<-c.ended
	return c.exit
}

func (c *container) Signal(ctx context.Context, sig syscall.Signal) error {
	return c.signalContainer(ctx, sig, false)
}

func (c *container) SignalAll(ctx context.Context, sig syscall.Signal) error {
	// Once the first process has ended, Finish kills the rest.
	if err := c.signalContainer(ctx, sig, true); !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return nil
}

func (c *container) signalContainer(ctx context.Context, sig syscall.Signal, all bool) error {
	// Before Start there is no process, and only an order to end means anything.
	if !c.running.Load() && (sig != syscall.SIGKILL && sig != syscall.SIGTERM || c.abandon()) {
		return nil
	}
	if sig == syscall.SIGKILL {
		c.noteKill.Do(func() { close(c.killed) })
	}
	return c.signal(ctx, sig, all)
}

var errNotStarted = errors.New("a container in a microVM must be started first")

// ask calls the agent about the container, if that runs.
func ask[Request, Response any](ctx context.Context, c *container, method wire.Method[Request, Response], request Request) (response Response, err error) {
	if !c.running.Load() {
		return response, errNotStarted
	}
	return call(ctx, c.machine, method, request)
}

func (c *container) Exec(ctx context.Context, spec *specs.Process, stdio backends.Stdio) (backends.Process, error) {
	if !c.running.Load() {
		return nil, errNotStarted
	}
	p, err := newProcess(c.machine, stdio, spec)
	if err != nil {
		return nil, err
	}
	request := wire.Process{Key: p.key, Container: c.key, Spec: spec}
	if request.Stdio, err = p.connect(ctx); err == nil {
		_, err = call(ctx, c.machine, wire.Exec, request)
	}
	if err != nil {
		p.closeFiles()
		_ = p.console.Close()
		return nil, fmt.Errorf("OCI runtime exec failed: %w", err)
	}
	p.running.Store(true)
	exec := &execProcess{process: p, ended: make(chan struct{})}
	c.execs.Go(func() {
		defer close(exec.ended)
		p.await(context.WithoutCancel(ctx))
	})
	return exec, nil
}

func (c *container) Pause(ctx context.Context) error {
	_, err := ask(ctx, c, wire.Freeze, wire.Freezing{Container: c.key, Frozen: true})
	return err
}

func (c *container) Resume(ctx context.Context) error {
	_, err := ask(ctx, c, wire.Freeze, wire.Freezing{Container: c.key})
	return err
}

func (c *container) Update(ctx context.Context, resources *specs.LinuxResources) error {
	limits := guestResources(resources)
	if memory := value(limits.Memory.Limit); memory > c.machine.workload {
		return fmt.Errorf("the VM has %s for its containers and cannot grow; create the container again with the higher limit", units.BytesSize(float64(c.machine.workload)))
	}
	if _, err := ask(ctx, c, wire.Update, wire.Resources{Container: c.key, Limits: limits}); err != nil || c.pod != nil {
		return err
	}
	group := c.machine.cgroup
	cgroup.CopyCPULimits(group.resources, resources)
	return group.Set(group.resources)
}

func (c *container) Stats(ctx context.Context) (proto.Message, error) {
	usage, err := ask(ctx, c, wire.Stats, c.key)
	if errors.Is(err, errNotStarted) || errors.Is(err, os.ErrProcessDone) {
		err = nil // it uses nothing
	}
	return usage.Metrics(), err
}

// Pids returns Firecracker and the file servers. The guest's PIDs mean nothing on the node.
func (c *container) Pids(context.Context) ([]int, error) {
	if c.machine.Ended() {
		return nil, nil
	}
	return c.machine.cgroup.GetAllPids()
}
