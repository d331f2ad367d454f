package drain

import (
	"os"

	"golang.org/x/sys/unix"
)

// Dup returns a non-blocking duplicate of file, so that Close and deadlines interrupt a read or a write on it.
//
// O_NONBLOCK belongs to the open file description, which the two share. Use Dup only for a file that no other process
// inherits, since programs do not expect non-blocking stdio.
func Dup(file *os.File) (*os.File, error) {
	var dup int
	err := Control(file, func(fd int) (err error) {
		dup, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	if err != nil {
		return nil, err
	}

	if err := unix.SetNonblock(dup, true); err != nil {
		_ = unix.Close(dup)
		return nil, err
	}
	return os.NewFile(uintptr(dup), file.Name()), nil
}

// GrowBuffer lets the pipe or socket that file writes to hold MaxBuffered bytes, so that the output that is still in
// flight at a process's exit fits without waiting for a slow reader.
//
// It is best effort, and does nothing to a file that is nil, closed or of another type. A socket needs CAP_NET_ADMIN.
func GrowBuffer(file *os.File) {
	_ = Control(file, func(fd int) error {
		_, err := unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, MaxBuffered)
		if err == nil {
			return nil
		}
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, MaxBuffered)
	})
}

// CloseWrite shuts down the sending side of a socket, so that its peer reads EOF although duplicates are still open.
func CloseWrite(socket *os.File) error {
	return Control(socket, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) })
}
