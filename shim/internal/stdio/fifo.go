package stdio

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/drain"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

// readerTimeout is how long a client gets to open the read side of a FIFO.
const readerTimeout = time.Second

func openOutputFIFO(ctx context.Context, path string) (*output, error) {
	writer, err := waitForReader(ctx, path)
	if errors.Is(err, unix.ENXIO) {
		writer, err = openWithoutReader(path)
	}
	if err != nil {
		return nil, err
	}
	return &output{client: writer, isPipe: true, standIn: newStandIn()}, nil
}

// waitForReader opens a FIFO for writing once the client has opened it for reading. It fails with ENXIO if that does
// not happen in time. A client whose open(2) came after a short-lived process had ended would block forever.
func waitForReader(ctx context.Context, path string) (*os.File, error) {
	deadline := time.Now().Add(readerTimeout)
	for {
		// A non-blocking open for writing fails with ENXIO while there is no reader.
		writer, err := mounts.OpenFIFO(path, os.O_WRONLY)
		if !errors.Is(err, unix.ENXIO) || time.Now().After(deadline) || ctx.Err() != nil {
			return writer, err
		}
		time.Sleep(time.Millisecond)
	}
}

// openWithoutReader opens a FIFO for writing although its client has not come yet.
func openWithoutReader(path string) (*os.File, error) {
	reader, err := mounts.OpenFIFO(path, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	return mounts.OpenFIFO(path, os.O_WRONLY)
}

// standIn holds a FIFO open for reading in place of a client that has gone away, as containerd does when it restarts.
// A write then waits for the client, and does not fail with EPIPE. The FIFO keeps its content while the shim has it
// open for writing.
//
// It does so for one write at a time, because a reader that stayed would hide whether the client is there.
type standIn struct {
	// active holds a value during a write that found the client gone.
	active chan struct{}
	// dismiss makes the current write, and every later one, fail if the client is still gone.
	dismiss   context.CancelFunc
	dismissed context.Context
}

func newStandIn() *standIn {
	s := &standIn{active: make(chan struct{}, 1)}
	s.dismissed, s.dismiss = context.WithCancel(context.Background())
	return s
}

// write writes to a FIFO that has no reader.
func (s *standIn) write(fifo *os.File, data []byte) error {
	reader, err := openReadSide(fifo)
	if err != nil {
		return err
	}
	defer reader.Close()
	stopWatching := context.AfterFunc(s.dismissed, func() { _ = reader.Close() })
	defer stopWatching()

	s.active <- struct{}{}
	_, err = fifo.Write(data)
	select {
	case <-s.active:
	default: // A flush has taken the value.
	}
	return err
}

// openReadSide opens the FIFO that writer writes to. It does not use the FIFO's path, which may have changed.
func openReadSide(writer *os.File) (reader *os.File, err error) {
	err = drain.Control(writer, func(fd int) (err error) {
		reader, err = os.OpenFile(mounts.ProcFDPath(fd), os.O_RDONLY|unix.O_NONBLOCK, 0)
		return err
	})
	return reader, err
}
