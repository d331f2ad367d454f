package runc

import (
	"context"
	"errors"
	"os"
	"syscall"

	gorunc "github.com/containerd/go-runc"
	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
)

type container struct {
	*child.Process
	inst backends.Instance
	runc *gorunc.Runc
	// loaded is nil if everything must go through the program.
	loaded  *libcontainer.Container
	cgroup  *cgroup.Group
	oom     *cgroup.OOMWatch
	watcher *watch.Watcher
}

func (c *container) Start(ctx context.Context) error {
	if c.loaded != nil {
		return c.loaded.Exec()
	}
	return c.runc.Start(ctx, c.inst.ID)
}

func (c *container) Wait() backends.Exit {
	exit := c.Process.Wait()
	c.oom.Check()
	c.oom.Close()
	if c.watcher != nil {
		// Without a PID namespace of its own, other processes outlive init, and must not go on unwatched.
		_ = c.SignalAll(context.Background(), syscall.SIGKILL)
		c.watcher.Close()
	}
	return exit
}

func (c *container) Exec(ctx context.Context, spec *specs.Process, stdio backends.Stdio) (backends.Process, error) {
	errorLog, err := oci.ScratchLog(c.inst.Bundle)
	if err != nil {
		return nil, err
	}
	defer errorLog.RemoveScratch()
	process, err := spawn(ctx, stdio, spec.Terminal, errorLog.Sibling("pid"), func(io *oci.IO, pidFile string) error {
		return errorLog.Explain("exec", c.runc.Exec(ctx, c.inst.ID, *spec,
			&gorunc.ExecOpts{IO: io, PidFile: pidFile, ConsoleSocket: io.ConsoleSocket(), Detach: true, LogFile: string(errorLog)}))
	})
	if err != nil {
		return nil, err
	}
	return process, nil
}

// Signal leaves SIGKILL to runc, which thaws a paused container so that it can
// die, and kills the whole of one that has no PID namespace to do that.
func (c *container) Signal(ctx context.Context, sig syscall.Signal) (err error) {
	switch {
	case sig != syscall.SIGKILL:
		return c.Process.Signal(ctx, sig)
	case c.loaded != nil:
		err = c.loaded.Signal(sig)
	default:
		err = c.runc.Kill(ctx, c.inst.ID, int(sig), nil)
	}
	if err != nil {
		// runc refuses a process that is dying; the kernel has the last word.
		return c.Process.Signal(ctx, sig)
	}
	return nil
}

func (c *container) SignalAll(ctx context.Context, sig syscall.Signal) error {
	// A process can fork between the listing and the signal. That cannot
	// save it from SIGKILL, which runc sends to a frozen cgroup if it must.
	pids, err := c.cgroup.Pids()
	if err != nil || len(pids) == 0 {
		return err
	}
	for _, pid := range pids {
		if pid > 0 {
			_ = syscall.Kill(pid, sig)
		}
	}
	if sig == syscall.SIGKILL {
		if err := c.Signal(ctx, sig); !errors.Is(err, os.ErrProcessDone) {
			return err
		}
	}
	return nil
}

func (c *container) Pause(ctx context.Context) error  { return c.runc.Pause(ctx, c.inst.ID) }
func (c *container) Resume(ctx context.Context) error { return c.runc.Resume(ctx, c.inst.ID) }

func (c *container) Update(ctx context.Context, resources *specs.LinuxResources) error {
	return c.runc.Update(ctx, c.inst.ID, resources)
}

func (c *container) Pids(context.Context) ([]int, error)          { return c.cgroup.Pids() }
func (c *container) Stats(context.Context) (proto.Message, error) { return c.cgroup.Stats() }
func (c *container) Spent() backends.ResourceUsage                { return c.cgroup.ResourceUsage() }
func (c *container) OOM() <-chan struct{}                         { return c.oom.Kills() }
