package stdio

import (
	"context"
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"github.com/containerd/log"

	"github.com/bulkhead-runtime/bulkhead/internal/drain"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

const (
	// flushTimeout is how long the report of an exit waits for the client to read the last output.
	flushTimeout = time.Second
	// drainTimeout is how long the rest may wait for room in the client's FIFO when the process is deleted.
	drainTimeout = 5 * time.Second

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
	// isPipe is set if client leads to a FIFO or a logger, and so holds output that has not been read yet.
	isPipe bool
	// standIn is nil unless client is a FIFO.
	standIn *standIn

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
		if o.isPipe {
			drain.WaitUntilRead(o.client, flushTimeout)
		}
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
	n, err := o.client.Write(data)
	if o.standIn != nil && errors.Is(err, syscall.EPIPE) {
		err = o.standIn.write(o.client, data[n:])
	}
	if err != nil && !o.warned {
		o.warned = true
		log.L.WithError(err).Warn("dropping a process's output")
	}
}

// flush waits until the client has read what the process wrote before its exit, or has gone, or ctx ends.
func (o *output) flush(ctx context.Context) {
	if o.source == nil {
		return
	}
	var clientAway <-chan struct{}
	if o.standIn != nil {
		clientAway = o.standIn.active
	}

	o.untilExit.Stop()
	select {
	case <-o.flushed:
	case <-clientAway:
	case <-ctx.Done():
	}
}

// drainAndClose delivers what the process has written so far, and closes both sides.
func (o *output) drainAndClose() {
	if o.source == nil {
		closeFiles(o.client)
		return
	}
	if o.standIn != nil {
		o.standIn.dismiss()
	}
	_ = o.client.SetWriteDeadline(time.Now().Add(drainTimeout))

	// The two readers share the source's read deadline, so the first must have ended before the second is stopped.
	o.untilExit.Stop()
	<-o.flushed
	o.untilClose.Stop()
	<-o.done
	closeFiles(o.source)
}
