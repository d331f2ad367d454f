// Package child follows a process that a runtime leaves to the shim, which is
// its subreaper.
package child

import (
	"context"
	"os"
	"os/exec"
	"syscall"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	gorunc "github.com/containerd/go-runc"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// ExitWatcher remembers every exit from the time it is made. A short process can be
// reaped before its runtime has said which PID it has, so the ExitWatcher must exist
// before the runtime is called.
type ExitWatcher struct {
	adopted chan *Process
}

// NewExitWatcher starts a ExitWatcher. The caller must Close it.
func NewExitWatcher() *ExitWatcher {
	w := &ExitWatcher{adopted: make(chan *Process, 1)}
	go w.run(reaper.Default.Subscribe())
	return w
}

func (w *ExitWatcher) run(exits chan gorunc.Exit) {
	defer reaper.Default.Unsubscribe(exits)
	early := map[int]gorunc.Exit{}
	var p *Process
	for p == nil {
		select {
		case e := <-exits:
			early[e.Pid] = e
		case p = <-w.adopted:
			if p == nil {
				return
			}
		}
	}
	e, ended := early[p.pid]
	for !ended {
		e = <-exits
		ended = e.Pid == p.pid
	}
	p.exit = backends.Exit{Status: e.Status, At: e.Timestamp}
	close(p.done)
	_ = p.handle.Release()
}

// Adopt names the process to follow. console is its terminal, or nil.
func (w *ExitWatcher) Adopt(pid int, console *os.File) *Process {
	handle, _ := os.FindProcess(pid) // It never fails on Linux, and holds a pidfd.
	p := &Process{pid: pid, handle: handle, console: console, done: make(chan struct{})}
	w.adopted <- p
	return p
}

// Close ends the ExitWatcher, unless it has adopted a process.
func (w *ExitWatcher) Close() { close(w.adopted) }

// Start starts cmd as the shim's own child, and follows it. Its stdio must be files.
func Start(cmd *exec.Cmd, console *os.File) (*Process, error) {
	watch := NewExitWatcher()
	defer watch.Close()
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	process := watch.Adopt(cmd.Process.Pid, console)
	return process, cmd.Process.Release()
}

// Process is a process of the node. It implements [backends.Process].
type Process struct {
	pid     int
	handle  *os.Process
	console *os.File
	done    chan struct{}
	exit    backends.Exit
}

// Pid returns the process's ID.
func (p *Process) Pid() int { return p.pid }

// Console returns the master side of its terminal, or nil.
func (p *Process) Console() *os.File { return p.console }

// Resize sets the size of its terminal.
func (p *Process) Resize(_ context.Context, width, height uint16) error {
	return Resize(p.console, width, height)
}

// Resize sets the size of a terminal, if there is one.
func Resize(console *os.File, width, height uint16) error {
	if console == nil {
		return nil
	}
	conn, err := console.SyscallConn()
	if err != nil {
		return err
	}
	if closed := conn.Control(func(fd uintptr) {
		err = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Col: width, Row: height})
	}); closed != nil {
		return closed
	}
	return err
}

// Signal signals the process, and never another that has its PID by now.
func (p *Process) Signal(_ context.Context, sig syscall.Signal) error {
	err := p.handle.Signal(sig)
	if err != nil && p.Ended() {
		return os.ErrProcessDone
	}
	return err
}

// Done is closed when the process has been reaped.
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

// Wait returns how the process ended.
func (p *Process) Wait() backends.Exit {
	<-p.done
	return p.exit
}
