package wasm

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/console"
	"github.com/containerd/log"
	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/orders"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// compileMemory is the least that the runner gets until the module is compiled,
// which takes far more than running it.
const compileMemory = 1 << 30

// launch starts the runner, which waits for its orders.
func launch(req *backends.CreateRequest) (_ *container, err error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	c := &container{req: req, control: os.NewFile(uintptr(pair[0]), "runner")}
	theirs := os.NewFile(uintptr(pair[1]), "shim")
	defer theirs.Close()
	var master *os.File
	defer func() {
		if err != nil {
			_, _ = c.control.Close(), master.Close()
		}
	}()

	cmd := exec.Command(req.Program)
	// Go would keep the files of the shim's cgroup open.
	cmd.Env, cmd.ExtraFiles = []string{"GOMAXPROCS=2", "GODEBUG=containermaxprocs=0,updatemaxprocs=0"}, []*os.File{theirs}
	// Whatever the spec says, the module has no use for anyone else's namespace.
	cmd.SysProcAttr = &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWNS | unix.CLONE_NEWPID | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS, Setsid: true,
	}
	stdio := req.Stdio
	if req.Decision.Spec.Process.Terminal {
		var slave *os.File
		if master, slave, err = newTerminal(); err != nil {
			return nil, err
		}
		defer slave.Close()
		stdio, cmd.SysProcAttr.Setctty = backends.Stdio{Stdin: slave, Stdout: slave, Stderr: slave}, true
	}
	files, err := oci.NewIO(stdio, false)
	if err != nil {
		return nil, err
	}
	defer files.Close()
	files.Set(cmd)
	c.Process, err = child.Start(cmd, master)
	return c, err
}

func newTerminal() (master, slave *os.File, err error) {
	pty, name, err := console.NewPty()
	if err != nil {
		return nil, nil, err
	}
	if master, err = oci.Pollable(pty); err != nil {
		return nil, nil, err
	}
	slave, err = os.OpenFile(name, os.O_RDWR|unix.O_NOCTTY, 0)
	return master, slave, err
}

// prepare puts the runner in the container's cgroup, and has it load the module.
func (c *container) prepare(ctx context.Context) (err error) {
	if err := remember(c.req.Bundle, c.Pid()); err != nil {
		return err
	}
	asked := c.req.Decision.Spec.Linux.Resources
	c.resources = &cgroups.Resources{}
	cgroup.CopyCPULimits(c.resources, asked)
	if asked != nil && asked.Memory != nil && asked.Memory.Limit != nil && *asked.Memory.Limit > 0 {
		c.resources.Memory = max(*asked.Memory.Limit, compileMemory)
	}
	if c.manager, err = cgroup.Manager(&c.req.Instance, c.resources); err != nil {
		return err
	}
	if err := cgroup.Join(c.manager, c.Pid()); err != nil {
		return fmt.Errorf("make the container's cgroup: %w", err)
	}
	if c.cgroup, err = cgroup.Of(c.Pid()); err != nil {
		return err
	}
	c.oom = c.cgroup.WatchOOM()
	if err := c.manager.Set(c.resources); err != nil {
		return err
	}
	if score := c.req.Decision.Spec.Process.OOMScoreAdj; score != nil {
		if err := os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", c.Pid()), fmt.Append(nil, *score), 0); err != nil {
			return err
		}
	}
	if err := c.load(ctx); err != nil {
		return err
	}
	if asked == nil || asked.Memory == nil {
		return nil
	}
	if err := c.Update(ctx, asked); err != nil {
		return fmt.Errorf("the module does not fit in its memory limit; raise that: %w", err)
	}
	return nil
}

func (c *container) load(ctx context.Context) error {
	o, err := ordersFor(c.req)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { _ = c.control.SetDeadline(time.Now()) })()
	if err := json.NewEncoder(c.control).Encode(o); err != nil {
		return fmt.Errorf("instruct %s: %w", runnerProgram, err)
	}
	var loaded, ready orders.Report
	const maxReports = 1 << 16
	reports := json.NewDecoder(io.LimitReader(c.control, maxReports))
	for _, report := range []*orders.Report{&loaded, &ready} {
		if err := reports.Decode(report); err != nil {
			return fmt.Errorf("%s did not load %s: %w", runnerProgram, o.Module, cmp.Or(ctx.Err(), err))
		}
		if report.Error != "" {
			return errors.New(report.Error)
		}
	}
	if ready.Compiled {
		if err := keep(c.Pid(), loaded.Digest); err != nil {
			log.G(ctx).WithError(err).Warn("could not cache the compiled module")
		}
	} else {
		touch(loaded.Digest)
	}
	return nil
}

func ordersFor(req *backends.CreateRequest) (*orders.Orders, error) {
	root, err := oci.Root(req)
	if err != nil {
		return nil, err
	}
	spec := req.Decision.Spec
	o := &orders.Orders{
		Module: req.Decision.Module, Process: spec.Process, Root: *root, Scratch: req.Bundle, Cache: cacheDir,
		MaskedPaths: spec.Linux.MaskedPaths, ReadonlyPaths: spec.Linux.ReadonlyPaths,
	}
	for _, m := range spec.Mounts {
		mount := orders.Mount{Destination: filepath.Join("/", m.Destination), ReadOnly: policy.ReadOnly(m)}
		switch {
		case policy.IsBind(m):
			mount.Source, mount.Recursive = m.Source, slices.Contains(m.Options, "rbind")
		case m.Type == "tmpfs":
			mount.Options = slices.DeleteFunc(slices.Clone(m.Options), func(option string) bool {
				key, _, _ := strings.Cut(option, "=")
				return !slices.Contains([]string{"size", "mode", "uid", "gid", "nr_inodes"}, key)
			})
		default:
			continue // WASI has no /proc, /sys or devices
		}
		o.Mounts = append(o.Mounts, mount)
	}
	return o, nil
}
