// Package child waits for and signals the host processes that the shim reaps: its own children, and those that are
// reparented to it, as their subreaper, when a runtime such as runc exits.
//
// The calling process must run containerd's reaper, which collects every exit status. So exec.Cmd.Wait cannot be used.
package child

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"syscall"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/terminal"
)

// Process is a host process that the shim reaps. It implements [backends.Process].
type Process struct {
	pid     int
	handle  *os.Process
	console *os.File
	// done is closed once exit is set.
	done chan struct{}
	exit backends.Exit
}

// Start starts cmd as a child of the shim. console is the master side of its terminal, or nil.
// Its stdio must be files or nil, since nothing calls cmd.Wait to finish copying.
func Start(cmd *exec.Cmd, console *os.File) (*Process, error) {
	watcher := NewExitWatcher()
	defer watcher.Close()
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	process := watcher.Adopt(cmd.Process.Pid, console)
	// The Process has a pidfd of its own.
	return process, cmd.Process.Release()
}

// Pid returns the process's ID.
func (p *Process) Pid() int { return p.pid }

// Console returns the master side of the process's terminal, or nil.
func (p *Process) Console() *os.File { return p.console }

// Resize sets the size of the process's terminal, if it has one.
func (p *Process) Resize(_ context.Context, width, height uint16) error {
	return terminal.Resize(p.console, width, height)
}

// Signal sends a signal through a pidfd, so it cannot reach another process that has reused the PID.
// It returns [os.ErrProcessDone] if the process has been reaped.
func (p *Process) Signal(_ context.Context, sig syscall.Signal) error {
	err := p.handle.Signal(sig)
	if err != nil && p.Ended() {
		return os.ErrProcessDone
	}
	return err
}

// IgnoreDone returns nil if err is [os.ErrProcessDone], and otherwise err. It is for a backend's SignalAll, which must
// succeed after init has exited.
func IgnoreDone(err error) error {
	if errors.Is(err, os.ErrProcessDone) {
		return nil
	}
	return err
}

// Done returns a channel that is closed when the process has been reaped.
func (p *Process) Done() <-chan struct{} { return p.done }

// Ended reports whether the process has been reaped.
func (p *Process) Ended() bool {
	select {
	case <-p.done:
		return true
	default:
		return false
	}
}

// Wait blocks until the process has been reaped, and returns its exit status. It may be called more than once.
func (p *Process) Wait() backends.Exit {
	<-p.done
	return p.exit
}
