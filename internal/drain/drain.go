// Package drain delivers the last output of a process that has exited.
//
// Reading the process's pipe until EOF is not enough, because a child of the process may hold the write end open for
// as long as it likes. A Reader is therefore told of the exit, and then returns only what the pipe already holds.
//
// A backend that relays output from a VM or another shim into the task service's pipe has the opposite problem: its
// writes must finish before it reports the exit, even if the client is not reading. Dup and GrowBuffer are for that.
//
// Last, output that has reached the client's FIFO is still lost if the client closes it first. WaitUntilRead is for that.
package drain

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// MaxBuffered is the most that a pipe holds, unless root has raised fs.pipe-max-size.
const MaxBuffered = 1 << 20

// Reader reads a process's output from a pipe or a pty master. One goroutine may read while another calls Stop.
type Reader struct {
	file *os.File
	stop sync.Once

	// draining is set when Read has noticed Stop. From then on, at most remaining more bytes are read, so that a
	// child that keeps writing cannot delay the end.
	draining  bool
	remaining int
}

// NewReader returns a Reader for file, which must be non-blocking so that deadlines work on it.
// The Reader uses the file's read deadline. The caller still closes the file.
func NewReader(file *os.File) *Reader {
	return &Reader{file: file, remaining: MaxBuffered}
}

// Stop tells the Reader that the process has exited, and wakes a blocked Read. It does not wait for the reader.
func (r *Reader) Stop() {
	r.stop.Do(func() { _ = r.file.SetReadDeadline(time.Now()) })
}

// Read reads as the file does until Stop is called. After that it never blocks: it returns what is buffered in the
// file, up to MaxBuffered bytes in all, and then io.EOF.
func (r *Reader) Read(buf []byte) (int, error) {
	if len(buf) == 0 {
		return 0, nil
	}
	if !r.draining {
		n, err := r.file.Read(buf)
		if !errors.Is(err, os.ErrDeadlineExceeded) {
			return n, err
		}
		r.draining = true
		_ = r.file.SetReadDeadline(time.Time{})
	}
	return r.readBuffered(buf)
}

// Stopped reports whether reading ended because of Stop, and not because the file did. If so, the process's children
// may write more, which the caller can read from the file itself. Call it from the reading goroutine, after io.EOF.
func (r *Reader) Stopped() bool { return r.draining }

// readBuffered calls read(2) directly, because os.File would wait in the poller on EAGAIN.
func (r *Reader) readBuffered(buf []byte) (int, error) {
	buf = buf[:min(len(buf), r.remaining)]

	var n int
	err := Control(r.file, func(fd int) (err error) {
		n, err = unix.Read(fd, buf)
		return err
	})
	if err != nil || n == 0 {
		r.remaining = 0
		return 0, io.EOF
	}

	r.remaining -= n
	return n, nil
}

// Control calls do with file's descriptor. Unlike File.Fd, it leaves the file non-blocking, and it keeps a concurrent
// Close from releasing the descriptor.
func Control(file *os.File, do func(fd int) error) error {
	conn, err := file.SyscallConn()
	if err != nil {
		return err
	}

	var doErr error
	if err := conn.Control(func(fd uintptr) { doErr = do(int(fd)) }); err != nil {
		return err
	}
	return doErr
}
