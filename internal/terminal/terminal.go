// Package terminal opens and resizes pseudoterminals (ptys).
//
// Every master that it returns is non-blocking and registered with Go's poller. That lets a deadline or Close interrupt
// a read, which package drain relies on.
package terminal

import (
	"fmt"
	"os"

	"github.com/containerd/console"
	"golang.org/x/sys/unix"
)

// Open allocates a pty. The slave is blocking, as programs expect of their stdio, and does not become the caller's
// controlling terminal.
func Open() (master, slave *os.File, err error) {
	pty, slavePath, err := console.NewPty()
	if err != nil {
		return nil, nil, err
	}
	master, err = Pollable(pty)
	if err != nil {
		return nil, nil, err
	}

	// os.OpenFile would make the slave non-blocking.
	fd, err := unix.Open(slavePath, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		_ = master.Close()
		return nil, nil, fmt.Errorf("open %s: %w", slavePath, err)
	}
	return master, os.NewFile(uintptr(fd), slavePath), nil
}

// Pollable returns a duplicate of master on which deadlines work. It always closes master.
func Pollable(master console.Console) (*os.File, error) {
	defer master.Close()

	fd, err := unix.FcntlInt(master.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return FromFD(fd)
}

// FromFD takes ownership of a master's descriptor, such as one received with SCM_RIGHTS, and returns it as a file on
// which deadlines work.
func FromFD(fd int) (*os.File, error) {
	// os.NewFile registers a descriptor with the poller only if it is already non-blocking.
	if err := unix.SetNonblock(fd, true); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "console"), nil
}

// Resize sets a pty's window size with TIOCSWINSZ. It does nothing if master is nil, as for a process without a pty.
func Resize(master *os.File, width, height uint16) error {
	if master == nil {
		return nil
	}
	conn, err := master.SyscallConn()
	if err != nil {
		return err
	}

	var ioctlErr error
	err = conn.Control(func(fd uintptr) {
		ioctlErr = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Col: width, Row: height})
	})
	if err != nil {
		return err
	}
	return ioctlErr
}

// SocketPair returns a substitute for a pty that lives elsewhere, in a VM or in another shim. The line discipline runs
// there, so a pair of non-blocking sockets is enough. The task service uses master as it would a pty's, and the backend
// relays between peer and the real pty.
func SocketPair() (master, peer *os.File, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, err
	}
	return os.NewFile(uintptr(fds[0]), "console"), os.NewFile(uintptr(fds[1]), "terminal"), nil
}
