package readonly

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

const (
	// absenceGrace is how long a path stays missing before it gets a placeholder. git and some editors replace a file by
	// removing it and then creating it, which a placeholder would break.
	absenceGrace = 100 * time.Millisecond
	// idlePause follows a batch of events that concern no protected path, so that a busy workload costs the shim little.
	idlePause = 2 * time.Millisecond
)

// Watch restores the protection whenever the host replaces or removes a path, until Close.
//
// covered is called for each path that gets a cover other than the first, and for those that New found through links.
// If the protection cannot be restored, failed is called once, and the caller must end the workload.
func (g *Guard) Watch(covered func(Cover), failed func(error)) {
	if g == nil {
		return
	}
	for _, c := range g.found {
		covered(c)
	}
	g.watching.Go(func() {
		err := g.reconcileOnChanges(covered)
		if !g.watcher.closed.Load() {
			failed(err)
		}
	})
}

func (g *Guard) reconcileOnChanges(covered func(Cover)) error {
	var deadline time.Time
	for {
		expired, err := g.watcher.wait(deadline)
		if err != nil {
			return err
		}
		result, err := g.reconcile(passOptions{create: expired})
		for _, c := range result.covers {
			covered(c)
		}
		if err != nil {
			return err
		}

		switch {
		case !result.incomplete:
			deadline = time.Time{}
		case deadline.IsZero():
			deadline = time.Now().Add(absenceGrace)
		}
	}
}

// watcher uses inotify(7) to learn when a directory entry changes.
type watcher struct {
	inotify *os.File
	closed  atomic.Bool
	// names has the entries that matter, by watch descriptor. anyName stands for all the entries of a directory.
	names  map[watchedName]bool
	buffer [16 << 10]byte
}

type watchedName struct {
	descriptor int32
	name       string
}

const anyName = ""

func newWatcher() (*watcher, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if errors.Is(err, unix.EMFILE) {
		return nil, &SysctlError{Name: "fs.inotify.max_user_instances"}
	}
	if err != nil {
		return nil, os.NewSyscallError("inotify_init1", err)
	}
	return &watcher{inotify: os.NewFile(uintptr(fd), "inotify"), names: map[watchedName]bool{}}, nil
}

// SysctlError says that the host has reached the limit that a sysctl sets.
type SysctlError struct{ Name string }

func (e *SysctlError) Error() string { return "the host has reached " + e.Name }

func (w *watcher) watchName(at treePath) error { return w.watch(at.parent(), path.Base(at.path)) }
func (w *watcher) watchAll(dir treePath) error { return w.watch(dir, anyName) }

func (w *watcher) watch(dir treePath, name string) error {
	opened, err := dir.open(unix.O_PATH)
	if err != nil {
		return err
	}
	defer opened.Close()
	// File.Fd would put the descriptor in blocking mode, where Close no longer ends a Read.
	raw, err := w.inotify.SyscallConn()
	if err != nil {
		return err
	}

	const events = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVE
	var descriptor int
	closedErr := raw.Control(func(fd uintptr) {
		descriptor, err = unix.InotifyAddWatch(int(fd), mounts.ProcFDPath(int(opened.Fd())), events)
	})
	if errors.Is(err, unix.ENOSPC) {
		return &SysctlError{Name: "fs.inotify.max_user_watches"}
	}
	if err := errors.Join(closedErr, err); err != nil {
		return fmt.Errorf("watch %s: %w", dir, err)
	}
	w.names[watchedName{int32(descriptor), name}] = true //nolint:gosec // The kernel returns an int.
	return nil
}

// wait returns when a watched entry may have changed, or at the deadline unless that is zero.
func (w *watcher) wait(deadline time.Time) (expired bool, err error) {
	if err := w.inotify.SetReadDeadline(deadline); err != nil {
		return false, err
	}
	for {
		size, err := w.inotify.Read(w.buffer[:])
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return true, nil
		}
		if err != nil || w.matters(w.buffer[:size]) {
			return false, err
		}
		if size < len(w.buffer)/2 {
			time.Sleep(idlePause)
		}
	}
}

// matters reports whether any of a sequence of struct inotify_event concerns a watched entry.
func (w *watcher) matters(events []byte) bool {
	for len(events) > 0 {
		var event unix.InotifyEvent
		size, err := binary.Decode(events, binary.NativeEndian, &event)
		if err != nil || event.Mask&unix.IN_Q_OVERFLOW != 0 {
			return true
		}
		name := string(bytes.TrimRight(events[size:size+int(event.Len)], "\x00"))
		if w.names[watchedName{event.Wd, name}] || w.names[watchedName{event.Wd, anyName}] {
			return true
		}
		events = events[size+int(event.Len):]
	}
	return false
}

func (w *watcher) close() {
	if w != nil {
		w.closed.Store(true)
		_ = w.inotify.Close()
	}
}
