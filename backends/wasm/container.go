package wasm

import (
	"context"
	"sync/atomic"
	"syscall"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/internal/helper"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// container implements [backends.Container]. The runner is its init, and its only process.
type container struct {
	*child.Process
	req    *backends.CreateRequest
	runner *helper.Process[protocol.Config, protocol.Report]

	// manager changes the container's cgroup, and resources holds the limits that it last set.
	manager   cgroups.Manager
	resources *cgroups.Resources
	// cgroup reads the same cgroup.
	cgroup *cgroup.Group
	oom    *cgroup.OOMWatch

	// fatalSignal is the first signal that Signal replaced with SIGKILL, or zero.
	fatalSignal atomic.Int64
}

func (c *container) Start(ctx context.Context) error {
	c.reportExec()
	if err := c.runner.Proceed(); err != nil {
		return err
	}
	return oci.RunStartHooks(ctx, c.req, c.Pid())
}

// reportExec reports the start of the module as an exec event. A module cannot start a program, so there is no other.
func (c *container) reportExec() {
	decision := c.req.Decision
	if decision.Module == "" || !decision.Monitor.Needs(policy.EventExec) {
		return
	}
	process := decision.Spec.Process
	c.req.Report(backends.Event{
		Kind:     policy.EventExec,
		Pid:      1,
		UID:      process.User.UID,
		Cwd:      process.Cwd,
		File:     process.Args[0],
		Resolved: decision.Module,
		Args:     process.Args,
	})
}

func (c *container) Wait() backends.Exit {
	exit := c.Process.Wait()
	c.runner.Close()
	// An OOM kill of the runner must be delivered before Wait returns.
	c.oom.Check()
	c.oom.Close()
	if sig := c.fatalSignal.Load(); sig != 0 && exit.Status == backends.Killed {
		exit.Status = 128 + int(sig)
	}
	return exit
}

// Signal carries out the signal's default action, since a module cannot install a handler. A signal that terminates is
// sent as SIGKILL, and Wait reports the original.
func (c *container) Signal(ctx context.Context, sig syscall.Signal) error {
	switch sig {
	case syscall.SIGCHLD, syscall.SIGURG, syscall.SIGWINCH:
		// These are ignored. Signal 0 still fails if the runner has exited.
		return c.Process.Signal(ctx, 0)
	case syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU:
		return c.Process.Signal(ctx, syscall.SIGSTOP)
	case 0, syscall.SIGSTOP, syscall.SIGCONT:
		return c.Process.Signal(ctx, sig)
	}

	c.fatalSignal.CompareAndSwap(0, int64(sig))
	runner := proc.Identify(c.Pid())
	err := c.Process.Signal(ctx, syscall.SIGKILL)
	// On cgroup v1, a frozen process does not die until it is thawed.
	cgroup.Thaw(runner)
	return err
}

func (c *container) SignalAll(ctx context.Context, sig syscall.Signal) error {
	err := c.Signal(ctx, sig)
	return child.IgnoreDone(err)
}

func (*container) Exec(context.Context, *specs.Process, backends.Stdio) (backends.Process, error) {
	return nil, errdefs.ErrFailedPrecondition.WithMessage("a WebAssembly module is its container's only process")
}

// Update sets the CPU and memory limits. It sets no pids limit: a module cannot start a thread, and the engine's own
// threads should not count against it.
func (c *container) Update(_ context.Context, requested *specs.LinuxResources) error {
	resources := *c.resources
	cgroup.CopyCPULimits(&resources, requested)
	if memory := requested.Memory; memory != nil {
		cgroup.CopyLimit(&resources.Memory, memory.Limit)
		cgroup.CopyLimit(&resources.MemorySwap, memory.Swap)
		cgroup.CopyLimit(&resources.MemoryReservation, memory.Reservation)
	}
	if err := c.manager.Set(&resources); err != nil {
		return err
	}
	c.resources = &resources
	return nil
}

// EnforceLimits checks that the cgroup has the limits that Update sets.
func (c *container) EnforceLimits(want limits.Limits) error {
	want.Pids = 0
	if err := c.cgroup.VerifyLimits(want); err != nil {
		return err
	}
	return c.cgroup.PersistNoSwap(&c.req.Instance, want)
}

func (c *container) Pause(context.Context) error                  { return c.manager.Freeze(cgroups.Frozen) }
func (c *container) Resume(context.Context) error                 { return c.manager.Freeze(cgroups.Thawed) }
func (c *container) Pids(context.Context) ([]int, error)          { return c.cgroup.Pids() }
func (c *container) Stats(context.Context) (proto.Message, error) { return c.cgroup.Stats() }
func (c *container) Spent() backends.ResourceUsage                { return c.cgroup.ResourceUsage() }
func (c *container) OOM() <-chan struct{}                         { return c.oom.Kills() }
