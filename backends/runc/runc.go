// Package runc runs containers on the node's own runc.
//
// The program creates each container and each exec, so that the distribution's
// security updates apply. Starting, signalling and deleting need no process of
// their own, and libcontainer does them here when it can read that runc's state.
package runc

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	gorunc "github.com/containerd/go-runc"
	"github.com/containerd/log"
	"github.com/opencontainers/runc/libcontainer"
	"github.com/opencontainers/runc/libcontainer/configs"
	"gvisor.dev/gvisor/pkg/cleanup"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/watch/pace"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// New returns the runc backend.
func New() backends.Backend { return backend{} }

type backend struct{}

func (backend) Name() string { return policy.Runc }

func (backend) Probe(ctx context.Context, settings policy.Backend) (string, policy.BackendStatus) {
	program, problem := oci.Find(settings, "runc", "install your distribution's runc package")
	if problem != "" {
		return "", policy.BackendStatus{Problem: problem}
	}
	version, err := versionOf(ctx, program)
	if err != nil {
		return "", policy.BackendStatus{Problem: fmt.Sprintf("%s --version failed (%v); reinstall runc", program, err)}
	}
	return program, policy.BackendStatus{Version: version, Egress: network.Modes(), Events: backends.AllEvents()}
}

// sharedWatchDir is where the shims tell one another of the eBPF programs that they share.
const sharedWatchDir = backends.RunDir + "/.bpf"

// MonitorShortfall tells doctor what monitoring loses on this host's kernel, if anything.
func (backend) MonitorShortfall() string { return watch.Shortfall(sharedWatchDir) }

func client(inst *backends.Instance) *gorunc.Runc {
	return &gorunc.Runc{
		Command:       inst.Program,
		Root:          filepath.Join(backends.RunDir, ".runc", inst.Namespace),
		Log:           filepath.Join(inst.Bundle, "log.json"),
		LogFormat:     gorunc.JSON,
		SystemdCgroup: inst.SystemdCgroup,
		// A call that outlived the shim would race with the clean-up after it.
		PdeathSignal: syscall.SIGKILL,
	}
}

// load returns the container for use in this process, or nil if runc must be called.
func load(inst *backends.Instance) *libcontainer.Container {
	if !strings.HasPrefix(inst.ProgramVersion, linkedSeries) || !isELF(inst.Program) {
		return nil
	}
	c, err := libcontainer.Load(client(inst).Root, inst.ID)
	if err != nil {
		return nil
	}
	// libcontainer waits for a hook itself, and the shim's reaper would get there first.
	if hooks := c.Config().Hooks; len(hooks[configs.Poststart])+len(hooks[configs.Poststop]) > 0 {
		return nil
	}
	return c
}

func (backend) Create(ctx context.Context, req *backends.CreateRequest) (backends.Container, error) {
	spec := *req.Decision.Spec
	var err error
	if spec.Root, err = oci.Root(req); err != nil {
		return nil, err
	}
	c := &container{inst: req.Instance, runc: client(&req.Instance)}
	c.watcher, err = watch.Open(&spec, watch.Config{
		Events: req.Decision.Monitor.Reported(), Report: req.Report, Budget: pace.For(&spec),
		Dir: req.Bundle, SharedDir: sharedWatchDir,
	})
	if err != nil {
		return nil, err
	}
	undo := cleanup.Make(c.watcher.Close)
	defer undo.Clean()
	if err := oci.WriteSpec(req.Bundle, &spec); err != nil {
		return nil, err
	}
	errorLog := oci.Log(c.runc.Log)
	c.Process, err = spawn(ctx, req.Stdio, spec.Process.Terminal, errorLog.Sibling("init.pid"), func(io *oci.IO, pidFile string) error {
		return errorLog.Explain("create", c.runc.Create(ctx, req.ID, req.Bundle,
			&gorunc.CreateOpts{IO: io, PidFile: pidFile, ConsoleSocket: io.ConsoleSocket()}))
	})
	if err != nil {
		return nil, err
	}
	if c.cgroup, err = cgroup.Of(c.Pid()); err != nil {
		return nil, errors.Join(err, c.Console().Close())
	}
	if err := c.watcher.Attach(c.Pid()); err != nil {
		return nil, errors.Join(err, c.Console().Close())
	}
	c.oom = c.cgroup.WatchOOM()
	c.loaded = load(&c.inst)
	undo.Release()
	return c, nil
}

// spawn has runc make a process, and adopts it.
func spawn(ctx context.Context, stdio backends.Stdio, terminal bool, pidFile string, call func(io *oci.IO, pidFile string) error) (*child.Process, error) {
	cgroup.WarmUpMigration()
	io, err := oci.NewIO(stdio, terminal)
	if err != nil {
		return nil, err
	}
	defer io.Close()
	children := child.NewExitWatcher()
	defer children.Close()
	if err := call(io, pidFile); err != nil {
		return nil, err
	}
	pid, err := gorunc.ReadPidFile(pidFile)
	if err != nil {
		return nil, err
	}
	console, err := io.Console(ctx)
	process := children.Adopt(pid, console)
	if err != nil {
		return nil, errors.Join(err, process.Signal(ctx, syscall.SIGKILL))
	}
	return process, nil
}

func (backend) Destroy(ctx context.Context, inst *backends.Instance) error {
	if c := load(inst); c != nil {
		if status, err := c.Status(); err == nil && status == libcontainer.Stopped && c.Destroy() == nil {
			return nil
		}
	}
	runc := client(inst)
	err := runc.Delete(ctx, inst.ID, &gorunc.DeleteOpts{Force: true})
	if _, statErr := os.Stat(filepath.Join(runc.Root, inst.ID)); err != nil && statErr != nil {
		// Only a poststop hook failed, which the OCI spec makes a warning.
		log.G(ctx).WithError(err).Warn("runc delete")
		err = nil
	}
	return errors.Join(err, cgroup.Purge(inst.CgroupsPath, inst.ID, inst.SystemdCgroup))
}
