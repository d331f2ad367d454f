package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/sandboxes"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
)

// container is a container in a microVM. The embedded process is its init.
type container struct {
	*process
	req     *backends.CreateRequest
	machine *machine
	// pause is the pause container of the pod that this container joined. It is nil if this container owns the machine.
	pause *container

	files fileServer
	// volumes has an element for each of the container's mounts that is in one of the machine's volumes.
	volumes            []*volume
	releaseVolumesOnce sync.Once
	// eventStream and eventsEnded are nil unless the container is monitored.
	eventStream io.Closer
	eventsEnded chan struct{}

	execs sync.WaitGroup
	oom   chan struct{}

	// startLock is held while the container is being started.
	startLock sync.Mutex
	// startDecided is closed once the container is running, or is certain never to run. running tells which.
	// The caller must hold startLock to close it.
	startDecided chan struct{}
	// finished is closed when init has exited and the write-back has ended.
	finished chan struct{}

	// killed is closed when the running container is first sent SIGKILL, even if its init has exited by then.
	killed   chan struct{}
	killOnce sync.Once
}

func newContainer(req *backends.CreateRequest) *container {
	return &container{
		req:          req,
		oom:          make(chan struct{}, 1),
		startDecided: make(chan struct{}),
		finished:     make(chan struct{}),
		killed:       make(chan struct{}),
	}
}

// ownsMachine reports whether c is a lone container or a pod's pause container. The VM ends with such a container.
func (c *container) ownsMachine() bool { return c.pause == nil }

func (c *container) Start(ctx context.Context) error {
	if err := c.startInGuest(ctx); err != nil {
		return err
	}
	return oci.RunStartHooks(ctx, c.req, c.Pid())
}

// startInGuest boots the VM if c owns it, and has the agent run the container.
func (c *container) startInGuest(ctx context.Context) error {
	c.startLock.Lock()
	defer c.startLock.Unlock()
	if isClosed(c.startDecided) {
		return errors.New("the container was killed before it started")
	}
	defer close(c.startDecided)

	request := protocol.RunRequest{Key: c.key, Spec: guestSpec(c.req.Decision.Spec, !c.ownsMachine())}
	switch {
	case c.ownsMachine():
		if err := c.machine.boot(ctx); err != nil {
			return fmt.Errorf("the VM did not boot: %w", err)
		}
	case c.pause.running.Load():
		request.Pod = c.pause.key
	default:
		return sandboxes.NotRunning(&c.req.Instance)
	}

	if err := c.acquireVolumes(ctx, &request); err != nil {
		return err
	}
	if err := c.serveFiles(ctx, &request); err != nil {
		return err
	}
	if err := c.receiveEvents(ctx, &request); err != nil {
		return err
	}
	stdio, err := c.connectStdio(ctx)
	if err != nil {
		return err
	}
	request.Stdio = stdio

	if _, err := call(ctx, c.machine, protocol.Run, request); err != nil {
		return fmt.Errorf("OCI runtime start failed: %w", err)
	}
	c.running.Store(true)
	// This fails if a short-lived process has already exited.
	_ = c.applyTerminalSize(ctx)
	return nil
}

// preventStart makes sure that a container that is not running never will. It returns false if a concurrent Start has
// won the race, and the container is running.
func (c *container) preventStart() bool {
	if c.ownsMachine() && !c.running.Load() {
		// This interrupts a boot, during which Start holds startLock.
		c.machine.kill()
	}

	c.startLock.Lock()
	defer c.startLock.Unlock()
	if !isClosed(c.startDecided) {
		close(c.startDecided)
	}
	return !c.running.Load()
}

func isClosed(ch <-chan struct{}) bool {
	select {
	case <-ch:
		return true
	default:
		return false
	}
}

func (c *container) OOM() <-chan struct{} { return c.oom }

func (c *container) Wait() backends.Exit {
	<-c.finished
	return c.exit
}

func (c *container) Signal(ctx context.Context, sig syscall.Signal) error {
	return c.signalContainer(ctx, sig, false)
}

func (c *container) SignalAll(ctx context.Context, sig syscall.Signal) error {
	err := c.signalContainer(ctx, sig, true)
	// Once init has exited, the agent's Finish kills the remaining processes.
	return child.IgnoreDone(err)
}

func (c *container) signalContainer(ctx context.Context, sig syscall.Signal, all bool) error {
	if !c.running.Load() {
		// Before Start there is no process. SIGKILL and SIGTERM end the container, and other signals are dropped.
		if sig != syscall.SIGKILL && sig != syscall.SIGTERM {
			return nil
		}
		prevented := c.preventStart()
		if prevented {
			return nil
		}
	}

	if sig == syscall.SIGKILL {
		c.killOnce.Do(func() { close(c.killed) })
	}
	return c.signal(ctx, sig, all)
}

var errNotStarted = errors.New("a container in a microVM must be started first")

// callIfRunning is like call, but fails with errNotStarted if the container has not started.
func callIfRunning[Request, Response any](
	ctx context.Context, c *container, method protocol.Method[Request, Response], request Request,
) (response Response, err error) {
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
	if err := c.execInGuest(ctx, p, spec); err != nil {
		p.closeStdio()
		_ = p.console.Close()
		return nil, fmt.Errorf("OCI runtime exec failed: %w", err)
	}
	p.running.Store(true)

	exec := &execProcess{process: p, finished: make(chan struct{})}
	c.execs.Go(func() {
		defer close(exec.finished)
		p.awaitExit(context.WithoutCancel(ctx))
	})
	return exec, nil
}

func (c *container) execInGuest(ctx context.Context, p *process, spec *specs.Process) error {
	stdio, err := p.connectStdio(ctx)
	if err != nil {
		return err
	}
	request := protocol.ExecRequest{Key: p.key, Container: c.key, Spec: spec, Stdio: stdio}
	_, err = call(ctx, c.machine, protocol.Exec, request)
	return err
}

func (c *container) Pause(ctx context.Context) error {
	_, err := callIfRunning(ctx, c, protocol.Freeze, protocol.FreezeRequest{Container: c.key, Frozen: true})
	return err
}

func (c *container) Resume(ctx context.Context) error {
	_, err := callIfRunning(ctx, c, protocol.Freeze, protocol.FreezeRequest{Container: c.key, Frozen: false})
	return err
}
