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

// OOMWatch reports the kills that the kernel makes in a cgroup for lack of memory.
//
// It goes by the kernel's count, and takes a notice only as a cue to read it.
// So a kill can be told before the exit that it caused, which a notice can lose the race with.
type OOMWatch struct {
	kills   chan struct{}
	counter *os.File
	notices *os.File

	mu           sync.Mutex
	first, count uint64
}

// WatchOOM starts watching. On a node without the memory controller there are
// no limits to exceed, and the watch stays silent.
func (g *Group) WatchOOM() *OOMWatch {
	w := &OOMWatch{kills: make(chan struct{}, 1)}
	if err := w.open(g.dir("memory")); err != nil {
		log.L.WithError(err).Warn("OOM kills will not be reported")
		w.Close()
		return w
	}
	w.first = w.read()
	w.count = w.first
	if Unified() {
		go w.followV2()
	} else {
		go w.followV1()
	}
	return w
}

func (w *OOMWatch) open(dir string) (err error) {
	if Unified() {
		// The file can be polled. inotify would cost one of 128 instances per user.
		if w.counter, err = os.Open(filepath.Join(dir, "memory.events")); err == nil {
			w.notices, err = os.OpenFile(w.counter.Name(), os.O_RDONLY|unix.O_NONBLOCK, 0)
		}
		return err
	}
	if w.counter, err = os.Open(filepath.Join(dir, "memory.oom_control")); err != nil {
		return err
	}
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return err
	}
	w.notices = os.NewFile(uintptr(fd), "eventfd")
	return cgroups.WriteFile(dir, "cgroup.event_control", fmt.Sprintf("%d %d", fd, w.counter.Fd()))
}

func (w *OOMWatch) followV2() {
	conn, err := w.notices.SyscallConn()
	if err != nil {
		return
	}
	// The poller calls again at each change, until the file is closed.
	_ = conn.Read(func(uintptr) bool {
		w.Check()
		return false
	})
}

func (w *OOMWatch) followV1() {
	for buf := make([]byte, 8); ; {
		// The notice comes before the kill, so look again for a while after it.
		_, err := w.notices.Read(buf)
		for delay := time.Millisecond; err == nil && delay < time.Second; delay *= 2 {
			time.Sleep(delay)
			w.Check()
		}
		if err != nil && !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

func (w *OOMWatch) read() uint64 {
	buf := make([]byte, 512)
	n, _ := w.counter.ReadAt(buf, 0)
	_, rest, _ := bytes.Cut(buf[:n], []byte("\noom_kill "))
	digits, _, _ := bytes.Cut(rest, []byte("\n"))
	count, _ := strconv.ParseUint(string(digits), 10, 64)
	return count
}

// Check delivers any kill that is new, and reports whether there has ever been one.
func (w *OOMWatch) Check() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if count := w.read(); count > w.count {
		w.count = count
		select {
		case w.kills <- struct{}{}:
		default:
		}
	}
	return w.count > w.first
}

// Kills delivers a value after one or more kills.
func (w *OOMWatch) Kills() <-chan struct{} { return w.kills }

// Close stops watching.
func (w *OOMWatch) Close() {
	_ = w.notices.Close()
	_ = w.counter.Close()
}
