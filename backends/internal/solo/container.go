// Package solo is the shim's side of a container that is one jailed process, its runner. The backends wasm, v8 and
// component share it.
package solo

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
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Container implements [backends.Container]. The runner is its init, and its only process.
type Container struct {
	*child.Process
	req     *backends.CreateRequest
	options Options
	// runner is the connection to the process.
	runner interface {
		Proceed() error
		Close()
	}

	// manager changes the container's cgroup, and resources holds the limits that it last set.
	manager   cgroups.Manager
	resources *cgroups.Resources
	// cgroup reads the same cgroup.
	cgroup *cgroup.Group
	oom    *cgroup.OOMWatch

	// fatalSignal is the first signal that Signal replaced with SIGKILL, or zero.
	fatalSignal atomic.Int64
}

// Start lets the runner run its program.
func (c *Container) Start(ctx context.Context) error {
	reportExec(c.req, false)
	if err := c.runner.Proceed(); err != nil {
		return err
	}
	if started := c.options.Started; started != nil {
		if err := started(ctx); err != nil {
			return err
		}
	}
	return oci.RunStartHooks(ctx, c.req, c.Pid())
}

// reportExec reports the start of the program as an exec event. It cannot start another, so there is no other.
func reportExec(req *backends.CreateRequest, refused bool) {
	decision := req.Decision
	if decision.Module == "" || !decision.Monitor.Needs(policy.EventExec) {
		return
	}
	process := decision.Spec.Process
	req.Report(backends.Event{
		Kind:     policy.EventExec,
		Pid:      1,
		UID:      process.User.UID,
		Cwd:      process.Cwd,
		File:     process.Args[0],
		Resolved: decision.Module,
		Args:     process.Args,
		Refused:  refused,
	})
}

// Wait returns once the runner has exited.
func (c *Container) Wait() backends.Exit {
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

// Signal carries out the signal's default action, unless the program handles it. The kernel would not, since the runner
// is the init of a PID namespace. A signal that terminates is sent as SIGKILL, and Wait reports the original.
func (c *Container) Signal(ctx context.Context, sig syscall.Signal) error {
	if handles := c.options.Handles; handles != nil && handles(sig) {
		return c.Process.Signal(ctx, sig)
	}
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

// SignalAll signals the runner, since there is no other process.
func (c *Container) SignalAll(ctx context.Context, sig syscall.Signal) error {
	err := c.Signal(ctx, sig)
	return child.IgnoreDone(err)
}

// Exec fails. The policy has refused the request before.
func (*Container) Exec(context.Context, *specs.Process, backends.Stdio) (backends.Process, error) {
	return nil, errdefs.ErrFailedPrecondition.WithMessage("this container can have only one process")
}

// Update sets the CPU and memory limits, the cgroup v2 files, and the pids limit if the program can start threads.
func (c *Container) Update(_ context.Context, requested *specs.LinuxResources) error {
	resources := *c.resources
	cgroup.CopyCPULimits(&resources, requested)
	if memory := requested.Memory; memory != nil {
		cgroup.CopyLimit(&resources.Memory, memory.Limit)
		cgroup.CopyLimit(&resources.MemorySwap, memory.Swap)
		cgroup.CopyLimit(&resources.MemoryReservation, memory.Reservation)
	}
	if pids := requested.Pids; pids != nil && pids.Limit != nil && c.options.Threads {
		resources.PidsLimit = pids.Limit
	}
	if len(requested.Unified) > 0 {
		resources.Unified = requested.Unified
	}
	if err := c.manager.Set(&resources); err != nil {
		return err
	}
	c.resources = &resources
	return nil
}

// EnforceLimits checks that the cgroup has the limits that Update sets.
func (c *Container) EnforceLimits(want limits.Limits) error {
	if !c.options.Threads {
		want.Pids = 0
	}
	if err := c.cgroup.VerifyLimits(want); err != nil {
		return err
	}
	return c.cgroup.PersistNoSwap(&c.req.Instance, want)
}

// Pause freezes the cgroup.
func (c *Container) Pause(context.Context) error { return c.manager.Freeze(cgroups.Frozen) }

// Resume thaws the cgroup.
func (c *Container) Resume(context.Context) error { return c.manager.Freeze(cgroups.Thawed) }

// Pids lists the cgroup's processes.
func (c *Container) Pids(context.Context) ([]int, error) { return c.cgroup.Pids() }

// Stats returns the cgroup's metrics.
func (c *Container) Stats(context.Context) (proto.Message, error) { return c.cgroup.Stats() }

// Spent returns what the cgroup has used.
func (c *Container) Spent() backends.ResourceUsage { return c.cgroup.ResourceUsage() }

// OOM delivers the cgroup's OOM kills.
func (c *Container) OOM() <-chan struct{} { return c.oom.Kills() }
