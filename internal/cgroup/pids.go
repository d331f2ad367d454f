package cgroup

import (
	"os"
	"path/filepath"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// PidsWatch notices when a fork or a clone in a cgroup fails because of pids.max.
type PidsWatch struct {
	// events is the pids.events file. It is nil on a host without the pids controller.
	events *os.File
	// initial is the file's content when the watch started. A cgroup that already existed may have counted failures
	// before.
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

	// The file is read at each change. At the exit it would be too late, because systemd removes a cgroup with its last
	// process.
	if conn, err := events.SyscallConn(); err == nil {
		go conn.Read(func(uintptr) bool { return w.Reached() }) //nolint:errcheck // It returns when the file is closed.
	}
	return w
}

// read returns the content of pids.events, or "" once the cgroup is gone.
func (w *PidsWatch) read() string {
	buf := make([]byte, 64)
	n, _ := w.events.ReadAt(buf, 0)
	return string(buf[:n])
}

// Reached reports whether the limit has failed a fork or a clone since the watch started.
func (w *PidsWatch) Reached() bool {
	if current := w.read(); current != "" && current != w.initial {
		w.reached.Store(true)
	}
	return w.reached.Load()
}

// Close stops watching.
func (w *PidsWatch) Close() { _ = w.events.Close() }
