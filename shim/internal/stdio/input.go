package stdio

import (
	"io"
	"os"

	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

// input copies stdin from the client to the process. Its zero value stands for a process without stdin.
type input struct {
	client *os.File
	// heldWriter is the shim's own writer of the client's FIFO. It holds back EOF until the client calls CloseIO, so
	// that a client that merely restarts does not end the input.
	heldWriter *os.File
	// pipe is the shim's end of the process's stdin. It is nil for a terminal.
	pipe *os.File
}

func (in *input) open(stream string) error {
	var err error
	in.client, err = mounts.OpenFIFO(fifoPath(stream), os.O_RDONLY)
	if err != nil {
		return err
	}
	in.heldWriter, err = mounts.OpenFIFO(fifoPath(stream), os.O_WRONLY)
	return err
}

// startCopying copies the input to a pipe or a pty master, and then calls onEOF.
func (in *input) startCopying(destination *os.File, onEOF func()) {
	if in.client == nil {
		return
	}
	go func() {
		// The wrappers hide ReadFrom and WriteTo, so that os.File does not try copy_file_range(2) or splice(2).
		_, _ = io.Copy(struct{ io.Writer }{destination}, struct{ io.Reader }{in.client})
		onEOF()
		closeFiles(in.client)
	}()
}

func (in *input) allowEOF() {
	closeFiles(in.heldWriter)
}

func (in *input) close() {
	closeFiles(in.heldWriter, in.client, in.pipe)
}
