package wasm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"syscall"

	"github.com/containerd/log"
	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/helper"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/internal/terminal"
)

// compileMemory is the lowest memory limit that the runner gets until the module is compiled. Compiling a module takes
// far more memory than running it.
const compileMemory = 1 << 30

// runnerNamespaces are always new, whatever the spec says. A module has no use for another container's namespace.
const runnerNamespaces = unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS

// runnerEnv turns off Go's cgroup-aware GOMAXPROCS, which would keep files of the shim's cgroup open inside the jail.
var runnerEnv = []string{"GOMAXPROCS=2", "GODEBUG=containermaxprocs=0,updatemaxprocs=0"}

// startRunner starts the runner in the container's cgroup, where it waits for its config.
func startRunner(req *backends.CreateRequest) (*container, error) {
	c := &container{req: req}
	spec := helper.Spec{
		Path:       req.Program,
		Env:        runnerEnv,
		Stdin:      req.Stdio.Stdin,
		Stdout:     req.Stdio.Stdout,
		Stderr:     req.Stdio.Stderr,
		Namespaces: runnerNamespaces,
		Record:     func(runner proc.Identity) error { return writeRecord(req.Bundle, runner) },
		JoinCgroup: c.createCgroup,
	}
	if req.Decision.Spec.Process.Terminal {
		master, slave, err := terminal.Open()
		if err != nil {
			return nil, err
		}
		defer slave.Close()
		spec.Console = master
		spec.Stdin, spec.Stdout, spec.Stderr = slave, slave, slave
	}

	runner, err := helper.Start(protocol.Runner, spec)
	if err != nil {
		_ = spec.Console.Close()
		return nil, err
	}
	c.runner = runner
	c.Process = runner.Process
	c.oom = c.cgroup.WatchOOM()
	return c, nil
}

// createCgroup creates the container's cgroup with pid in it, and sets the limits that hold during compilation.
func (c *container) createCgroup(pid int) error {
	requested := c.req.Decision.Spec.Linux.Resources
	c.resources = &cgroups.Resources{}
	cgroup.CopyCPULimits(c.resources, requested)
	if requested != nil && requested.Memory != nil && requested.Memory.Limit != nil && *requested.Memory.Limit > 0 {
		c.resources.Memory = max(*requested.Memory.Limit, compileMemory)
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

// prepare has the runner load the module, and then lowers the memory limit to the container's own.
func (c *container) prepare(ctx context.Context, cache codeCache) error {
	spec := c.req.Decision.Spec
	if score := spec.Process.OOMScoreAdj; score != nil {
		path := fmt.Sprintf("/proc/%d/oom_score_adj", c.Pid())
		if err := os.WriteFile(path, []byte(strconv.Itoa(*score)), 0); err != nil {
			return err
		}
	}

	if err := c.loadModule(ctx, cache); err != nil {
		return err
	}

	requested := spec.Linux.Resources
	if requested == nil || requested.Memory == nil {
		return nil
	}
	if err := c.Update(ctx, requested); err != nil {
		return fmt.Errorf("the module does not fit in its memory limit; raise that: %w", err)
	}
	return nil
}

// loadModule configures the runner, waits until it has compiled the module, and updates the cache.
func (c *container) loadModule(ctx context.Context, cache codeCache) error {
	config, err := runnerConfig(c.req, cache.dir)
	if err != nil {
		return err
	}
	if err := c.runner.Configure(ctx, config); err != nil {
		return err
	}
	loaded, err := c.receive(ctx)
	if err != nil {
		return err
	}
	ready, err := c.receive(ctx)
	if err != nil {
		return err
	}

	// The digest is taken from the first report, because by the second the runner has parsed the module.
	if !ready.Compiled {
		cache.markUsed(loaded.Digest)
		return nil
	}
	if err := cache.collect(c.Pid(), loaded.Digest); err != nil {
		log.G(ctx).WithError(err).Warn("could not cache the compiled module")
	}
	return nil
}

// receive returns the runner's next report. If there is none, the error names the module.
func (c *container) receive(ctx context.Context) (protocol.Report, error) {
	report, err := c.runner.Receive(ctx)
	if noAnswer, ok := errors.AsType[*helper.NoAnswerError](err); ok {
		return report, fmt.Errorf("%s did not load %s: %w", noAnswer.Program, c.req.Decision.Module, noAnswer.Err)
	}
	return report, err
}

// abort kills the runner of a container that could not be created, and closes its files. Destroy removes the rest.
func (c *container) abort(ctx context.Context) {
	_ = c.Process.Signal(ctx, syscall.SIGKILL)
	c.Wait()
	_ = c.Console().Close()
}
