package gvisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"

	"github.com/containerd/console"
	gorunc "github.com/containerd/go-runc"
	"github.com/opencontainers/runtime-spec/specs-go"
	"gvisor.dev/gvisor/pkg/shim/v1/runsccmd"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/internal/oci"
	"github.com/bulkhead-runtime/bulkhead/internal/child"
)

// runscFailed is the status that runsc exits with after an error of its own.
const runscFailed = 128

// execProcess is a process in the sandbox, and the runsc exec that stands for
// it on the node and ends with its status.
type execProcess struct {
	*child.Process
	container *container
	innerPid  int
	errorLog  oci.Log
}

// Exec runs runsc exec as the shim's own child. With --detach it would start a
// second runsc, and can reap that before the shim has seen a short run's status.
func (c *container) Exec(ctx context.Context, spec *specs.Process, stdio backends.Stdio) (_ backends.Process, err error) {
	p := &execProcess{container: c}
	if p.errorLog, err = oci.ScratchLog(c.inst.Bundle); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			p.errorLog.RemoveScratch()
		}
	}()
	specFile, pidFile := p.errorLog.Sibling("process.json"), p.errorLog.Sibling("pid")
	data, err := json.Marshal(spec)
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(specFile, data, 0o600); err != nil {
		return nil, err
	}
	args := []string{"--root=" + c.runsc.Root, "--log=" + string(p.errorLog), "--log-format=json"}
	for name, value := range c.runsc.Config {
		args = append(args, "--"+name+"="+value)
	}
	cmd := exec.Command(c.runsc.Command, append(args, "exec", "--process", specFile, "--internal-pid-file", pidFile, c.inst.ID)...) //nolint:noctx // It outlives the call.
	if p.Process, err = launch(cmd, spec, stdio); err != nil {
		return nil, err
	}
	if p.innerPid, err = p.awaitStart(ctx, pidFile); err != nil {
		_ = p.Process.Signal(ctx, syscall.SIGKILL)
		_ = p.Console().Close()
		return nil, err
	}
	c.announce(spec, p.innerPid)
	return p, nil
}

func launch(cmd *exec.Cmd, spec *specs.Process, stdio backends.Stdio) (*child.Process, error) {
	var master *os.File
	if spec.Terminal {
		var terminal *os.File
		var err error
		if master, terminal, err = openTerminal(spec.ConsoleSize); err != nil {
			return nil, err
		}
		defer terminal.Close()
		stdio = backends.Stdio{Stdin: terminal, Stdout: terminal, Stderr: terminal}
	}
	io, err := oci.NewIO(stdio, false)
	if err != nil {
		return nil, errors.Join(err, master.Close())
	}
	defer io.Close()
	io.Set(cmd)
	// runsc passes the terminal's signals on to the foreground of the sandbox.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: spec.Terminal}
	process, err := child.Start(cmd, master)
	if err != nil {
		_ = master.Close()
	}
	return process, err
}

func openTerminal(size *specs.Box) (master, terminal *os.File, err error) {
	pty, path, err := console.NewPty()
	if err != nil {
		return nil, nil, err
	}
	if size != nil {
		_ = pty.Resize(console.WinSize{Width: uint16(size.Width), Height: uint16(size.Height)}) //nolint:gosec // A wrong size harms no one.
	}
	if master, err = oci.Pollable(pty); err != nil {
		return nil, nil, err
	}
	fd, err := syscall.Open(path, syscall.O_RDWR|syscall.O_NOCTTY|syscall.O_CLOEXEC, 0)
	if err != nil {
		return nil, nil, errors.Join(fmt.Errorf("open %s: %w", path, err), master.Close())
	}
	return master, os.NewFile(uintptr(fd), path), nil
}

// awaitStart waits for the PID file, which is runsc's only sign that the process exists.
func (p *execProcess) awaitStart(ctx context.Context, pidFile string) (int, error) {
	poll := time.NewTicker(time.Millisecond)
	defer poll.Stop()
	for {
		ended := p.Ended()
		if pid, err := gorunc.ReadPidFile(pidFile); err == nil {
			return pid, nil
		}
		if ended {
			return 0, p.errorLog.Explain("exec", fmt.Errorf("runsc exited with status %d", p.Process.Wait().Status))
		}
		select {
		case <-poll.C:
		case <-ctx.Done():
			return 0, ctx.Err()
		}
	}
}

func (p *execProcess) Signal(ctx context.Context, sig syscall.Signal) error {
	if p.Ended() {
		return os.ErrProcessDone
	}
	return p.container.kill(ctx, sig, runsccmd.KillOpts{Pid: p.innerPid}, p.Done())
}

func (p *execProcess) Wait() backends.Exit {
	exit := p.Process.Wait()
	if exit.Status == runscFailed && p.errorLog.LastError() != "" {
		// The sandbox ended under it.
		exit.Status = backends.Killed
	}
	p.errorLog.RemoveScratch()
	return exit
}
