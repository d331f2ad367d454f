package fakebackend

import (
	"context"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// Process implements backends.Process. It runs until the test calls Exit, or until it gets any signal.
type Process struct {
	backend     *Backend
	containerID string
	pid         int

	exitOnce sync.Once
	exit     backends.Exit
	exited   chan struct{}
}

func newProcess(backend *Backend, containerID string, pid int) *Process {
	return &Process{backend: backend, containerID: containerID, pid: pid, exited: make(chan struct{})}
}

// Exit ends the process, unless it has ended already.
func (p *Process) Exit(status int) {
	p.exitOnce.Do(func() {
		p.exit = backends.Exit{Status: status, At: time.Now()}
		close(p.exited)
	})
}

// HasExited reports whether the process has ended.
func (p *Process) HasExited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Pid implements backends.Process.
func (p *Process) Pid() int {
	return p.pid
}

// Console implements backends.Process.
func (p *Process) Console() *os.File {
	return nil
}

// Resize implements backends.Process.
func (p *Process) Resize(ctx context.Context, _, _ uint16) error {
	return p.backend.call(ctx, "Resize", p.containerID)
}

// Signal implements backends.Process. Signal 0 only asks whether the process exists, and is not among the Calls.
func (p *Process) Signal(ctx context.Context, sig syscall.Signal) error {
	if sig != 0 {
		if err := p.backend.call(ctx, "Signal", p.containerID); err != nil {
			return err
		}
	}
	if p.HasExited() {
		return os.ErrProcessDone
	}
	if sig != 0 {
		p.Exit(128 + int(sig))
	}
	return nil
}

// Wait implements backends.Process.
func (p *Process) Wait() backends.Exit {
	<-p.exited
	return p.exit
}
