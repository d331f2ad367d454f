package cgroup

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"github.com/containerd/log"
	"github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"
)

// OOMWatch reports the OOM killer's kills in a cgroup.
//
// It goes by the kernel's oom_kill counter, and takes a notification only as a cue to read that. A notification can
// arrive after the exit that the kill caused. With the counter, a caller that sees an exit can call Check, and report
// the kill first.
type OOMWatch struct {
	kills chan struct{}
	// counter is the file that has the oom_kill line: memory.events on cgroup v2, and memory.oom_control on v1.
	counter *os.File
	// notifier wakes the poller when the counter may have changed.
	notifier *os.File

	mu sync.Mutex
	// initial is the count when the watch started, and reported is the highest count that has been delivered.
	initial, reported uint64
}

// WatchOOM starts watching. The caller must Close the watch. On a host without the memory controller there is no limit
// to exceed, and the watch reports nothing.
func (g *Group) WatchOOM() *OOMWatch {
	w := &OOMWatch{kills: make(chan struct{}, 1)}
	open, follow := w.openV1, w.followV1
	if Unified() {
		open, follow = w.openV2, w.followV2
	}

	if err := open(g.dir("memory")); err != nil {
		log.L.WithError(err).Warn("OOM kills will not be reported")
		w.Close()
		return w
	}
	w.initial = w.readCount()
	w.reported = w.initial
	go follow()
	return w
}

// openV1 registers an eventfd for memory.oom_control.
func (w *OOMWatch) openV1(dir string) (err error) {
	w.counter, err = os.Open(filepath.Join(dir, "memory.oom_control"))
	if err != nil {
		return err
	}
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return err
	}
	w.notifier = os.NewFile(uintptr(fd), "eventfd")
	return cgroups.WriteFile(dir, "cgroup.event_control", fmt.Sprintf("%d %d", fd, w.counter.Fd()))
}

func (w *OOMWatch) followV1() {
	buf := make([]byte, 8)
	for {
		_, err := w.notifier.Read(buf)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if err != nil {
			return
		}

		// The eventfd is signalled before the kill, so the counter is polled for about a second afterwards.
		for delay := time.Millisecond; delay < time.Second; delay *= 2 {
			time.Sleep(delay)
			w.Check()
		}
	}
}

// openV2 opens memory.events a second time, for epoll. inotify would use one of the 128 instances that each user may
// have.
func (w *OOMWatch) openV2(dir string) (err error) {
	path := filepath.Join(dir, "memory.events")
	w.counter, err = os.Open(path)
	if err != nil {
		return err
	}
	w.notifier, err = os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	return err
}

func (w *OOMWatch) followV2() {
	conn, err := w.notifier.SyscallConn()
	if err != nil {
		return
	}
	// As long as the function returns false, the poller calls it again at each change, until the file is closed.
	_ = conn.Read(func(uintptr) bool {
		w.Check()
		return false
	})
}

// readCount returns the oom_kill counter, or 0 if it cannot be read.
func (w *OOMWatch) readCount() uint64 {
	buf := make([]byte, 512)
	n, _ := w.counter.ReadAt(buf, 0)

	_, rest, _ := bytes.Cut(buf[:n], []byte("\noom_kill "))
	digits, _, _ := bytes.Cut(rest, []byte("\n"))
	count, _ := strconv.ParseUint(string(digits), 10, 64)
	return count
}

// Check delivers any new kill to Kills, and reports whether there has been a kill since the watch started.
func (w *OOMWatch) Check() bool {
	w.mu.Lock()
	defer w.mu.Unlock()

	if count := w.readCount(); count > w.reported {
		w.reported = count
		select {
		case w.kills <- struct{}{}:
		default:
		}
	}
	return w.reported > w.initial
}

// Kills delivers a value after one or more kills.
func (w *OOMWatch) Kills() <-chan struct{} { return w.kills }

// Close stops watching.
func (w *OOMWatch) Close() {
	_ = w.notifier.Close()
	_ = w.counter.Close()
}
