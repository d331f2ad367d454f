package gvisor

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"gvisor.dev/gvisor/pkg/shim/v1/runsccmd"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/internal/netns"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// sandbox is the process that gVisor's kernel runs in.
type sandbox struct {
	*child.Process
	cgroup *cgroup.Group
	pids   *cgroup.PidsWatch
	trace  *trace
	// reason waits for the sandbox to end, and returns what findReason does.
	reason func() string
}

// container is what a sandbox's first container and a pod's later ones have in common.
type container struct {
	inst    backends.Instance
	runsc   *runsccmd.Runsc
	sandbox *sandbox
	inPod   bool
	console *os.File
	oom     *cgroup.OOMWatch
	first   *specs.Process
	// reportExec is nil unless execs are watched.
	reportExec func(backends.Event)

	mu     sync.Mutex
	paused bool
	// held are the signals sent during a pause. runsc refuses those, where a
	// frozen process would get them on thawing.
	held []heldSignal
}

type heldSignal struct {
	sig  syscall.Signal
	opts runsccmd.KillOpts
}

func (c *container) create(ctx context.Context, stdio backends.Stdio, terminal bool, pidFile string) error {
	io, err := oci.NewIO(stdio, terminal)
	if err != nil {
		return err
	}
	defer io.Close()
	opts := &runsccmd.CreateOpts{IO: io, ConsoleSocket: io.ConsoleSocket(), PidFile: pidFile}
	if err := c.runsc.Create(ctx, c.inst.ID, c.inst.Bundle, opts); err != nil {
		return oci.Log(c.runsc.Log).Explain("create", err)
	}
	c.console, err = io.Console(ctx)
	return err
}

func (c *container) start(ctx context.Context, stdio backends.Stdio) error {
	io, err := oci.NewIO(stdio, false)
	if err != nil {
		return err
	}
	defer io.Close()
	return oci.Log(c.runsc.Log).Explain("start", c.runsc.Start(ctx, c.inst.ID, io))
}

func (c *container) Pid() int             { return c.sandbox.Pid() }
func (c *container) Console() *os.File    { return c.console }
func (c *container) OOM() <-chan struct{} { return c.oom.Kills() }

func (c *container) Spent() backends.ResourceUsage { return c.sandbox.cgroup.ResourceUsage() }

// announce reports a process that runsc starts, for which gVisor has no exec event. pid is 0 if it is not known.
func (c *container) announce(p *specs.Process, pid int) {
	if c.reportExec != nil {
		c.reportExec(backends.Event{Kind: policy.EventExec, Pid: pid, UID: p.User.UID, Cwd: p.Cwd, File: p.Args[0], Args: p.Args})
	}
}

func (c *container) Resize(_ context.Context, width, height uint16) error {
	return child.Resize(c.console, width, height)
}

// Pids returns the sandbox's processes on the node. The workload's own PIDs
// mean nothing there, and a client would show the wrong processes for them.
func (c *container) Pids(context.Context) ([]int, error) { return c.sandbox.cgroup.Pids() }

func (c *container) Update(ctx context.Context, resources *specs.LinuxResources) error {
	return c.runsc.Update(ctx, c.inst.ID, resources)
}

func (c *container) Pause(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.runsc.Pause(ctx, c.inst.ID); err != nil {
		return err
	}
	c.paused = true
	return nil
}

func (c *container) Resume(ctx context.Context) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.paused {
		return nil
	}
	if err := c.runsc.Resume(ctx, c.inst.ID); err != nil {
		return err
	}
	for _, h := range c.held {
		// An earlier one may have ended the process.
		_ = c.runsc.Kill(ctx, c.inst.ID, int(h.sig), &h.opts)
	}
	c.paused, c.held = false, nil
	return nil
}

// kill signals inside the sandbox. done is closed when the target has ended.
func (c *container) kill(ctx context.Context, sig syscall.Signal, opts runsccmd.KillOpts, done <-chan struct{}) error {
	if sig == 0 && opts.Pid == 0 {
		return c.probe(ctx, done)
	}
	c.mu.Lock()
	paused := c.paused
	if h := (heldSignal{sig, opts}); paused && !slices.Contains(c.held, h) {
		c.held = append(c.held, h)
	}
	c.mu.Unlock()
	if paused {
		return nil
	}
	err := c.runsc.Kill(ctx, c.inst.ID, int(sig), &opts)
	if err == nil {
		return nil
	}
	return doneOr(err, done)
}

// exitLag is how long an exit inside the sandbox may take to show on the node.
const exitLag = 2 * time.Second

// finish settles the exit status. The kernel may pick any of the sandbox's
// processes when memory runs out, and the rest then fail in their own ways.
func (c *container) finish(exit backends.Exit, sandboxFailed bool) backends.Exit {
	if c.oom.Check() && sandboxFailed {
		exit.Status = backends.Killed
	}
	c.oom.Close()
	return exit
}

// root is a sandbox's first container.
type root struct {
	*container
}

func (r *root) Start(ctx context.Context) error {
	// runsc copies the interfaces that are up. runc brings lo up itself, so
	// some clients do not, and their workloads would have no localhost.
	if r.runsc.Config["network"] == "" {
		if err := netns.Do(netns.Of(r.Pid()), netns.LoopbackUp); err != nil {
			return fmt.Errorf("bring up the loopback interface: %w", err)
		}
	}
	r.announce(r.first, 1)
	return r.start(ctx, backends.Stdio{})
}

func (r *root) Wait() backends.Exit {
	exit := r.sandbox.Wait()
	r.sandbox.trace.close()
	exit.Reason = r.sandbox.reason()
	return r.finish(exit, failed(exit.Status))
}

func (r *root) Signal(ctx context.Context, sig syscall.Signal) error {
	return r.signal(ctx, sig, false)
}

func (r *root) SignalAll(ctx context.Context, sig syscall.Signal) error {
	if err := r.signal(ctx, sig, true); !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return nil
}

func (r *root) signal(ctx context.Context, sig syscall.Signal, all bool) error {
	// SIGKILL ends the sandbox anyway. Sent from outside, it also works on
	// one that is paused or no longer answers.
	if sig == syscall.SIGKILL || r.sandbox.Ended() {
		return r.sandbox.Signal(ctx, sig)
	}
	return r.kill(ctx, sig, runsccmd.KillOpts{All: all}, r.sandbox.Done())
}
