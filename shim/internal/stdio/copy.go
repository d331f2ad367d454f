package stdio

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

const (
	// drainTimeout is how long a slow client gets to take the last output.
	drainTimeout = 5 * time.Second
	// readerTimeout is how long a client gets to open its side of a FIFO.
	readerTimeout = time.Second
	// maxPending is the most that a pipe holds, unless root has raised the limit.
	maxPending = 1 << 20
)

// openOutputFIFO also returns a reader for the shim to hold. While that is
// open, output waits for a client that has gone instead of failing.
func openOutputFIFO(ctx context.Context, path string) (writer, keeper *os.File, err error) {
	// A client that opened its side only after a short process had ended would wait forever.
	for deadline := time.Now().Add(readerTimeout); ; time.Sleep(time.Millisecond) {
		if writer, err = mounts.OpenFIFO(path, os.O_WRONLY); !errors.Is(err, unix.ENXIO) || time.Now().After(deadline) || ctx.Err() != nil {
			break
		}
	}
	if keeper, err = mounts.OpenFIFO(path, os.O_RDONLY); err == nil && writer == nil {
		writer, err = mounts.OpenFIFO(path, os.O_WRONLY)
	}
	if err != nil {
		_, _ = writer.Close(), keeper.Close()
		return nil, nil, err
	}
	return writer, keeper, nil
}

// output carries one stream from the process to its client.
type output struct {
	from, to, keeper *os.File
	done             chan struct{}
	failed           bool
}

func (o *output) copyFrom(from *os.File) {
	o.from, o.done = from, make(chan struct{})
	go func() {
		defer close(o.done)
		defer o.closeClient()
		// An idle container should not hold a large buffer.
		buf := make([]byte, 4096)
		for {
			n, err := from.Read(buf)
			o.write(buf[:n])
			if errors.Is(err, os.ErrDeadlineExceeded) {
				o.copyPending(buf)
			}
			if err != nil {
				return
			}
			if n == len(buf) && n < 64<<10 {
				buf = make([]byte, 4*n)
			}
		}
	}()
}

// write drops what cannot be written, since a full log disk must not stop the process.
func (o *output) write(data []byte) {
	if len(data) == 0 {
		return
	}
	if _, err := o.to.Write(data); err != nil && !o.failed {
		o.failed = true
		log.L.WithError(err).Warn("dropping a process's output")
	}
}

// copyPending copies what is in the pipe now.
func (o *output) copyPending(buf []byte) {
	conn, err := o.from.SyscallConn()
	if err != nil {
		return
	}
	_ = conn.Control(func(fd uintptr) {
		for copied := 0; copied < maxPending; {
			n, _ := unix.Read(int(fd), buf)
			if n <= 0 {
				return
			}
			o.write(buf[:n])
			copied += n
		}
	})
}

func (o *output) closeClient() { _, _ = o.to.Close(), o.keeper.Close() }

func (o *output) drain() {
	if o.done == nil {
		o.closeClient()
		return
	}
	// Without the shim's own reader, a write fails at once if the client has gone.
	_ = o.keeper.Close()
	_ = o.to.SetWriteDeadline(time.Now().Add(drainTimeout))
	_ = o.from.SetReadDeadline(time.Now())
	<-o.done
	_ = o.from.Close()
}

// input carries stdin from the client to the process.
type input struct {
	from, sink *os.File
	// keeper is a writer that the shim holds until the client says that the
	// input has ended. A client that only restarts does not end it.
	keeper *os.File
}

func (in *input) open(path string) (err error) {
	if path == "" {
		return nil
	}
	path = strings.TrimPrefix(path, "fifo://")
	if in.from, err = mounts.OpenFIFO(path, os.O_RDONLY); err == nil {
		in.keeper, err = mounts.OpenFIFO(path, os.O_WRONLY)
	}
	return err
}

func (in *input) copyTo(to *os.File, ended func()) {
	if in.from == nil {
		return
	}
	go func() {
		_, _ = io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{in.from})
		ended()
		_ = in.from.Close()
	}()
}

func (in *input) release() { _ = in.keeper.Close() }

func (in *input) stop() { _, _, _ = in.keeper.Close(), in.from.Close(), in.sink.Close() }
