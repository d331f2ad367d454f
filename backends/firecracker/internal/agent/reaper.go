package agent

import (
	"os"
	"os/signal"
	"sync"

	"github.com/opencontainers/runc/libcontainer"
	"golang.org/x/sys/unix"
)

// reaper collects every exit, as PID 1 must.
type reaper struct {
	// mu is held while libcontainer starts a process. It waits for children of
	// its own then, and the new process must be listed before it can be reaped.
	mu      sync.Mutex
	waiting map[int]func(status int)
}

func (r *reaper) start() {
	r.waiting = map[int]func(int){}
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, unix.SIGCHLD)
	go func() {
		for range exits {
			r.reap()
		}
	}()
}

func (r *reaper) reap() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		var status unix.WaitStatus
		pid, _ := unix.Wait4(-1, &status, unix.WNOHANG, nil)
		if pid <= 0 {
			return
		}
		ended := r.waiting[pid]
		delete(r.waiting, pid)
		if ended != nil && status.Signaled() {
			ended(128 + int(status.Signal()))
		} else if ended != nil {
			ended(status.ExitStatus())
		}
	}
}

// launch starts p in c, and has ended called with its exit status.
func (r *reaper) launch(c *libcontainer.Container, p *libcontainer.Process, ended func(status int)) (pid int, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := c.Start(p); err != nil {
		return 0, err
	}
	if pid, err = p.Pid(); err == nil {
		r.waiting[pid] = ended
	}
	return pid, err
}
