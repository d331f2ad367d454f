package cgroup

import (
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// PidsWatch notices when the kernel refuses a cgroup a process or a thread because of pids.max.
type PidsWatch struct {
	// events is nil on a host without the pids controller.
	events *os.File
	// initial is the count that a cgroup which already existed came with.
	initial string
	reached atomic.Bool
}

// WatchPids starts watching. The caller must Close the watch.
func (g *Group) WatchPids() *PidsWatch {
	events, err := os.OpenFile(filepath.Join(g.dir("pids"), "pids.events"), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return &PidsWatch{}
	}
	w := &PidsWatch{events: events}
	w.initial = w.read()
	// systemd removes a cgroup with its last process, so the count cannot wait to be read until the exit.
	if conn, err := events.SyscallConn(); err == nil {
		go conn.Read(func(uintptr) bool { return w.Reached() }) //nolint:errcheck // It ends when the file is closed.
	}
	return w
}

// read returns nothing once the cgroup is gone.
func (w *PidsWatch) read() string {
	buf := make([]byte, 64)
	n, _ := w.events.ReadAt(buf, 0)
	return string(buf[:n])
}

// Reached reports whether the limit has refused anything since the watch started.
func (w *PidsWatch) Reached() bool {
	if now := w.read(); now != "" && now != w.initial {
		w.reached.Store(true)
	}
	return w.reached.Load()
}

// Close stops watching.
func (w *PidsWatch) Close() { _ = w.events.Close() }
