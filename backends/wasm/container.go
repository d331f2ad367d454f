package wasm

import (
	"context"
	"errors"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/containerd/errdefs"
	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

type container struct {
	*child.Process
	req       *backends.CreateRequest
	control   *os.File
	manager   cgroups.Manager
	resources *cgroups.Resources
	cgroup    *cgroup.Group
	oom       *cgroup.OOMWatch
	// endedBy is the signal that SIGKILL stood in for.
	endedBy atomic.Int64
}

func (c *container) Start(ctx context.Context) error {
	if d := c.req.Decision; d.Module != "" && d.Monitor.Needs(policy.EventExec) {
		p := d.Spec.Process
		c.req.Report(backends.Event{Kind: policy.EventExec, Pid: 1, UID: p.User.UID, Cwd: p.Cwd, File: p.Args[0], Resolved: d.Module, Args: p.Args})
	}
	if _, err := c.control.Write([]byte{1}); err != nil {
		return err
	}
	return oci.RunStartHooks(ctx, c.req, c.Pid())
}

func (c *container) Wait() backends.Exit {
	exit := c.Process.Wait()
	_ = c.control.Close()
	if c.oom != nil {
		c.oom.Check()
		c.oom.Close()
	}
	if sig := c.endedBy.Load(); sig != 0 && exit.Status == backends.Killed {
		exit.Status = 128 + int(sig)
	}
	return exit
}

// Signal does what the kernel does to a process with no handlers, since a module can have none.
func (c *container) Signal(ctx context.Context, sig syscall.Signal) error {
	switch sig {
	case syscall.SIGCHLD, syscall.SIGURG, syscall.SIGWINCH:
		sig = 0
	case syscall.SIGTSTP, syscall.SIGTTIN, syscall.SIGTTOU:
		sig = syscall.SIGSTOP
	case 0, syscall.SIGSTOP, syscall.SIGCONT:
	default:
		c.endedBy.CompareAndSwap(0, int64(sig))
		defer cgroup.Thaw(proc.Identify(c.Pid()))
		sig = syscall.SIGKILL
	}
	return c.Process.Signal(ctx, sig)
}

func (c *container) SignalAll(ctx context.Context, sig syscall.Signal) error {
	if err := c.Signal(ctx, sig); !errors.Is(err, os.ErrProcessDone) {
		return err
	}
	return nil
}

func (*container) Exec(context.Context, *specs.Process, backends.Stdio) (backends.Process, error) {
	return nil, errdefs.ErrFailedPrecondition.WithMessage("a WebAssembly module is its container's only process")
}

// Update sets no limit on PIDs: a module cannot start a thread, and the engine's are not its to count.
func (c *container) Update(_ context.Context, asked *specs.LinuxResources) error {
	r := *c.resources
	cgroup.CopyCPULimits(&r, asked)
	if m := asked.Memory; m != nil {
		cgroup.CopyLimit(&r.Memory, m.Limit)
		cgroup.CopyLimit(&r.MemorySwap, m.Swap)
		cgroup.CopyLimit(&r.MemoryReservation, m.Reservation)
	}
	if err := c.manager.Set(&r); err != nil {
		return err
	}
	c.resources = &r
	return nil
}

// EnforceLimits reads back the limits that Update sets.
func (c *container) EnforceLimits(want limits.Limits) error {
	want.Pids = 0
	return c.cgroup.VerifyLimits(want)
}

func (c *container) Pause(context.Context) error                  { return c.manager.Freeze(cgroups.Frozen) }
func (c *container) Resume(context.Context) error                 { return c.manager.Freeze(cgroups.Thawed) }
func (c *container) Pids(context.Context) ([]int, error)          { return c.cgroup.Pids() }
func (c *container) Stats(context.Context) (proto.Message, error) { return c.cgroup.Stats() }
func (c *container) Spent() backends.ResourceUsage                { return c.cgroup.ResourceUsage() }
func (c *container) OOM() <-chan struct{}                         { return c.oom.Kills() }
