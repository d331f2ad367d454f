package runc

import (
	"context"
	"errors"
	"syscall"

	gorunc "github.com/containerd/go-runc"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
)

// createInit runs runc create, and returns the container's init.
func (c *container) createInit(ctx context.Context, stdio backends.Stdio, terminal bool) (*child.Process, error) {
	errorLog := oci.ErrorLog(c.runc.Log)
	pidFile := errorLog.Sibling("init.pid")

	return spawn(ctx, stdio, terminal, pidFile, func(io *oci.IO) error {
		opts := &gorunc.CreateOpts{IO: io, PidFile: pidFile, ConsoleSocket: io.ConsoleSocket()}
		err := c.runc.Create(ctx, c.inst.ID, c.inst.Bundle, opts)
		return errorLog.Explain("create", err)
	})
}

func (c *container) Exec(ctx context.Context, spec *specs.Process, stdio backends.Stdio) (backends.Process, error) {
	errorLog, err := oci.NewTempErrorLog(c.inst.Bundle)
	if err != nil {
		return nil, err
	}
	defer errorLog.RemoveTemp()
	pidFile := errorLog.Sibling("pid")

	process, err := spawn(ctx, stdio, spec.Terminal, pidFile, func(io *oci.IO) error {
		err := c.runc.Exec(ctx, c.inst.ID, *spec, &gorunc.ExecOpts{
			IO:            io,
			PidFile:       pidFile,
			ConsoleSocket: io.ConsoleSocket(),
			Detach:        true,
			LogFile:       string(errorLog),
		})
		return errorLog.Explain("exec", err)
	})
	if err != nil {
		return nil, err
	}
	return process, nil
}

// spawn calls run, which must have runc leave a process behind and write its PID to pidFile. That process is reparented
// to the shim, its subreaper, when runc exits.
func spawn(
	ctx context.Context, stdio backends.Stdio, terminal bool, pidFile string, run func(*oci.IO) error,
) (*child.Process, error) {
	cgroup.WarmUpMigration()

	io, err := oci.NewIO(stdio, terminal)
	if err != nil {
		return nil, err
	}
	defer io.Close()

	// A short process can be reaped before its PID is known, so exits are recorded from before runc starts.
	exits := child.NewExitWatcher()
	defer exits.Close()
	if err := run(io); err != nil {
		return nil, err
	}
	pid, err := gorunc.ReadPidFile(pidFile)
	if err != nil {
		return nil, err
	}

	// The process is adopted even if its pty did not arrive, so that it can be killed through its pidfd.
	console, consoleErr := io.Console(ctx)
	process := exits.Adopt(pid, console)
	if consoleErr != nil {
		killErr := process.Signal(ctx, syscall.SIGKILL)
		return nil, errors.Join(consoleErr, killErr)
	}
	return process, nil
}
