package solo

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"syscall"

	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/helper"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/internal/terminal"
)

// compileMemory is the lowest memory limit that the runner gets until the module is compiled. Compiling a module takes
// far more memory than running it.
const compileMemory = 1 << 30

// runnerNamespaces are always new, whatever the spec says. A runner has no use for another container's.
const runnerNamespaces = unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS

// runnerEnv turns off Go's cgroup-aware GOMAXPROCS, which would keep files of the shim's cgroup open inside the jail.
var runnerEnv = []string{"GOMAXPROCS=2", "GODEBUG=containermaxprocs=0,updatemaxprocs=0"}

// Options are what differs between runners.
type Options struct {
	// Path is the runner's program. The default is the protocol's, beside the shim.
	Path string
	// NetNS is the path of a network namespace to join. The default is a new one.
	NetNS string
	// Compiles is whether the runner gets compileMemory until it is ready.
	Compiles bool
	// Threads is whether the program can start threads. If it cannot, the pids limit is not set, since the engine's own
	// threads should not count against it.
	Threads bool
	// Started, if set, is called once the runner has been told to proceed, and returns when the program runs.
	Started func(context.Context) error
	// Handles, if set, reports whether the program handles or ignores a signal.
	Handles func(syscall.Signal) bool
}

// Create starts a runner, and calls load to configure it and to wait until it is ready. It then sets the container's limits,
// and runs its hooks. If it fails, the caller must call Destroy.
func Create[Config, Report any](
	ctx context.Context, req *backends.CreateRequest, protocol ipc.Protocol[Config, Report], options Options,
	load func(*helper.Process[Config, Report]) error,
) (*Container, error) {
	if decision := req.Decision; slices.Contains(decision.Monitor.Hidden, decision.Module) {
		// The file that covers it is empty, which is a valid script. Clients match on this wording, which is runc's.
		reportExec(req, true)
		return nil, fmt.Errorf("exec: %q: permission denied, by a rule in monitor.rules", decision.Module)
	}
	if err := oci.SavePoststop(req.Bundle, req.ID, req.Decision.Spec); err != nil {
		return nil, err
	}
	c := &Container{req: req, options: options}
	spec, err := c.runnerSpec()
	if err != nil {
		return nil, err
	}
	runner, err := helper.Start(protocol, spec)
	if spec.Console != nil {
		_ = spec.Stdin.Close()
	}
	if err != nil {
		_ = spec.Console.Close()
		return nil, err
	}
	c.runner = runner
	c.Process = runner.Process
	c.oom = c.cgroup.WatchOOM()

	if err := c.prepare(ctx, func() error { return load(runner) }); err != nil {
		c.Abort(ctx)
		return nil, err
	}
	return c, nil
}

// runnerSpec says how to start the runner. If it has a console, the caller must close its Stdin.
func (c *Container) runnerSpec() (helper.Spec, error) {
	req := c.req
	spec := helper.Spec{
		Path:       c.options.Path,
		Env:        runnerEnv,
		Stdin:      req.Stdio.Stdin,
		Stdout:     req.Stdio.Stdout,
		Stderr:     req.Stdio.Stderr,
		Namespaces: runnerNamespaces,
		NetNS:      c.options.NetNS,
		Record:     func(runner proc.Identity) error { return WriteRecord(req.Bundle, runner) },
		JoinCgroup: c.createCgroup,
	}
	if spec.NetNS == "" {
		spec.Namespaces |= unix.CLONE_NEWNET
	}
	if req.Decision.Spec.Process.Terminal {
		master, slave, err := terminal.Open()
		if err != nil {
			return helper.Spec{}, err
		}
		spec.Console = master
		spec.Stdin, spec.Stdout, spec.Stderr = slave, slave, slave
	}
	return spec, nil
}

// createCgroup creates the container's cgroup with pid in it, and sets the limits that hold during compilation.
func (c *Container) createCgroup(pid int) error {
	requested := c.req.Decision.Spec.Linux.Resources
	c.resources = &cgroups.Resources{}
	cgroup.CopyCPULimits(c.resources, requested)
	if requested != nil && requested.Memory != nil && requested.Memory.Limit != nil && *requested.Memory.Limit > 0 {
		c.resources.Memory = *requested.Memory.Limit
		if c.options.Compiles {
			c.resources.Memory = max(c.resources.Memory, compileMemory)
		}
	}

	var err error
	c.manager, err = cgroup.Manager(&c.req.Instance, c.resources)
	if err != nil {
		return err
	}
	if err := cgroup.Join(c.manager, pid); err != nil {
		return fmt.Errorf("make the container's cgroup: %w", err)
	}
	c.cgroup, err = cgroup.Of(pid)
	if err != nil {
		return err
	}
	return c.manager.Set(c.resources)
}

// prepare has the runner load the program, sets the container's own limits, and runs the hooks.
func (c *Container) prepare(ctx context.Context, load func() error) error {
	spec := c.req.Decision.Spec
	if score := spec.Process.OOMScoreAdj; score != nil {
		path := fmt.Sprintf("/proc/%d/oom_score_adj", c.Pid())
		if err := os.WriteFile(path, []byte(strconv.Itoa(*score)), 0); err != nil {
			return err
		}
	}

	if err := load(); err != nil {
		return err
	}

	requested := spec.Linux.Resources
	if requested != nil && (requested.Memory != nil || requested.Pids != nil || len(requested.Unified) > 0) {
		if err := c.Update(ctx, requested); err != nil {
			return fmt.Errorf("set its limits; if its program does not fit in the memory limit, raise that: %w", err)
		}
	}
	return oci.RunCreateHooks(ctx, c.req, c.Pid())
}

// NameProgram adds the program's name to the error of a runner that did not answer while it was loading that.
func NameProgram(req *backends.CreateRequest, err error) error {
	if noAnswer, ok := errors.AsType[*helper.NoAnswerError](err); ok {
		return fmt.Errorf("%s did not load %s: %w", noAnswer.Program, req.Decision.Module, noAnswer.Err)
	}
	return err
}

// Abort kills the runner of a container that could not be created, and closes its files. Destroy removes the rest.
func (c *Container) Abort(ctx context.Context) {
	_ = c.Process.Signal(ctx, syscall.SIGKILL)
	c.Wait()
	_ = c.Console().Close()
}

// Destroy implements [backends.Backend.Destroy].
func Destroy(ctx context.Context, inst *backends.Instance) error {
	if runner, err := ReadRecord(inst.Bundle); err == nil {
		cgroup.Thaw(runner)
		runner.Kill()
	}
	oci.RunPoststop(ctx, inst.Bundle)

	// The record is lost if the bundle is already gone, so Purge also kills whatever is still in the cgroup.
	// Remove is tried even if Purge fails.
	purgeErr := cgroup.Purge(cgroup.Path(inst), inst.ID, inst.SystemdCgroup)
	removeErr := cgroup.Remove(inst)
	return errors.Join(purgeErr, removeErr)
}
