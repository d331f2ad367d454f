package child

import (
	"os"

	"github.com/containerd/containerd/v2/pkg/sys/reaper"
	gorunc "github.com/containerd/go-runc"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// ExitWatcher catches the exit of a process whose PID is not known yet. A short-lived process can be reaped before its
// runtime has reported the PID, so the ExitWatcher must be created before the runtime is called. It remembers every
// exit from then until Adopt or Close.
type ExitWatcher struct {
	adopted chan *Process
}

// NewExitWatcher subscribes to the reaper. The caller must call Close.
func NewExitWatcher() *ExitWatcher {
	w := &ExitWatcher{adopted: make(chan *Process, 1)}
	exits := reaper.Default.Subscribe()
	go w.run(exits)
	return w
}

// Adopt returns the Process with the given PID, whether or not it has exited already. console is the master side of
// its terminal, or nil. Adopt may be called once, before Close.
func (w *ExitWatcher) Adopt(pid int, console *os.File) *Process {
	handle, _ := os.FindProcess(pid) // On Linux this opens a pidfd, and never fails.
	p := &Process{pid: pid, handle: handle, console: console, done: make(chan struct{})}
	w.adopted <- p
	return p
}

// Close stops the ExitWatcher. If it has adopted a process, it goes on until that exits.
func (w *ExitWatcher) Close() { close(w.adopted) }

func (w *ExitWatcher) run(exits chan gorunc.Exit) {
	defer reaper.Default.Unsubscribe(exits)
	p, earlyExits := w.awaitAdopt(exits)
	if p == nil {
		return
	}

	exit, exited := earlyExits[p.pid]
	for !exited {
		exit = <-exits
		exited = exit.Pid == p.pid
	}
	p.exit = backends.Exit{Status: exit.Status, At: exit.Timestamp}
	close(p.done)
	_ = p.handle.Release()
}

// awaitAdopt returns the adopted process, or nil after Close, along with the exits seen until then, by PID.
func (w *ExitWatcher) awaitAdopt(exits <-chan gorunc.Exit) (*Process, map[int]gorunc.Exit) {
	earlyExits := map[int]gorunc.Exit{}
	for {
		select {
		case exit := <-exits:
			earlyExits[exit.Pid] = exit
		case p := <-w.adopted:
			return p, earlyExits
		}
	}
}
