package stdio

import (
	"context"
	"errors"
	"io"
	"os"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/drain"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

const (
	// flushTimeout is how long the report of an exit waits for the client to read the last output.
	flushTimeout = time.Second
	// drainTimeout is how long a slow client gets to read it when the process is deleted.
	drainTimeout = 5 * time.Second
	// readerTimeout is how long a client gets to open the read side of a FIFO.
	readerTimeout = time.Second

	// The copy buffer starts small, so that an idle container holds little memory. It grows when a read fills it.
	minBufferSize = 4 << 10
	maxBufferSize = 64 << 10
)

// The indexes of the output streams, in IO.outputs and in logger.streams.
const (
	stdoutIndex = 0
	stderrIndex = 1
)

// output copies one stream from the process to its client.
type output struct {
	client *os.File
	// heldReader is the shim's own reader of the client's FIFO. While it is open, a write waits for a client that has
	// gone away, as containerd does when it restarts, and does not fail with EPIPE.
	heldReader *os.File

	// The remaining fields are set by startCopying.
	source *os.File
	// untilExit reads the process's own output, and untilClose what its children write after its exit.
	untilExit, untilClose *drain.Reader
	// flushed is closed when the client has read the process's own output, or has had its time for that.
	flushed chan struct{}
	done    chan struct{}
	warned  bool
}

// openOutput opens a log file or a FIFO. With no target, the output is discarded, because a process blocks on a
// terminal that nobody reads.
func openOutput(ctx context.Context, target string) (*output, error) {
	if target == "" {
		client, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
		return &output{client: client}, err
	}
	if path, isFile := logFilePath(target); isFile {
		client, err := mounts.AppendTo(path)
		return &output{client: client}, err
	}
	return openOutputFIFO(ctx, fifoPath(target))
}

func openOutputFIFO(ctx context.Context, path string) (*output, error) {
	writer := waitForReader(ctx, path)
	reader, err := mounts.OpenFIFO(path, os.O_RDONLY)
	if err == nil && writer == nil {
		// The client has not come yet. The shim's own reader lets the FIFO be opened for writing.
		writer, err = mounts.OpenFIFO(path, os.O_WRONLY)
	}
	if err != nil {
		closeFiles(writer, reader)
		return nil, err
	}
	return &output{client: writer, heldReader: reader}, nil
}

// waitForReader opens a FIFO for writing once the client has opened it for reading. It returns nil if that does not
// happen in time. A client whose open(2) came after a short-lived process had ended would block forever.
func waitForReader(ctx context.Context, path string) *os.File {
	deadline := time.Now().Add(readerTimeout)
	for {
		// A non-blocking open for writing fails with ENXIO while there is no reader.
		writer, err := mounts.OpenFIFO(path, os.O_WRONLY)
		if !errors.Is(err, unix.ENXIO) || time.Now().After(deadline) || ctx.Err() != nil {
			return writer
		}
		time.Sleep(time.Millisecond)
	}
}

// startCopying copies from a pipe or a pty master, and closes the client's side at the end.
func (o *output) startCopying(source *os.File) {
	o.source = source
	o.untilExit = drain.NewReader(source)
	o.untilClose = drain.NewReader(source)
	o.flushed = make(chan struct{})
	o.done = make(chan struct{})
	go func() {
		defer close(o.done)
		defer closeFiles(o.client)

		o.copyToClient(o.untilExit)
		o.waitForClient()
		close(o.flushed)

		if o.untilExit.Stopped() {
			o.copyToClient(o.untilClose)
		}
	}()
}

func (o *output) copyToClient(reader io.Reader) {
	buf := make([]byte, minBufferSize)
	for {
		n, err := reader.Read(buf)
		o.write(buf[:n])
		if err != nil {
			return
		}
		if n == len(buf) && n < maxBufferSize {
			buf = make([]byte, 4*n)
		}
	}
}

// write drops what cannot be written, because a full log disk must not block the process.
func (o *output) write(data []byte) {
	if len(data) == 0 {
		return
	}
	_, err := o.client.Write(data)
	if err != nil && !o.warned {
		o.warned = true
		log.L.WithError(err).Warn("dropping a process's output")
	}
}

// waitForClient waits for the client to read what is in its FIFO. It does nothing for a log file or a logger.
func (o *output) waitForClient() {
	if o.heldReader == nil {
		return
	}
	// The shim's own reader would hide that the client has gone.
	closeFiles(o.heldReader)
	drain.WaitUntilRead(o.client, flushTimeout)
}

// flush waits for the client to read what the process wrote before its exit, or for ctx to end.
func (o *output) flush(ctx context.Context) {
	if o.source == nil {
		return
	}
	o.untilExit.Stop()
	select {
	case <-o.flushed:
	case <-ctx.Done():
	}
}

// drainAndClose delivers what the process has written so far, and closes both sides.
func (o *output) drainAndClose() {
	if o.source == nil {
		closeFiles(o.client, o.heldReader)
		return
	}
	// Without the shim's own reader, a write fails at once if the client has gone.
	closeFiles(o.heldReader)
	_ = o.client.SetWriteDeadline(time.Now().Add(drainTimeout))

	// The two readers share the source's read deadline, so the first must have ended before the second is stopped.
	o.untilExit.Stop()
	<-o.flushed
	o.untilClose.Stop()
	<-o.done
	closeFiles(o.source)
}
