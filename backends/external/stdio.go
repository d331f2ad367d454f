package external

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/drain"
	"github.com/bulkhead-runtime/bulkhead/internal/terminal"
)

const (
	// idleTimeout is how long an output that a background process keeps open must be silent to count as drained.
	idleTimeout = 250 * time.Millisecond
	// drainTimeout ends the wait for an output that a background process keeps writing to.
	drainTimeout = 5 * time.Second
)

// stdioRelay copies between the stdio that the task service gives a process, and the FIFOs that the external shim gets.
type stdioRelay struct {
	// dir holds the FIFOs. A path is empty if the process does not have that stream.
	dir                               string
	stdinPath, stdoutPath, stderrPath string
	// console is the task service's substitute for the pty, which stays in the external shim. It is nil without a
	// terminal.
	console *os.File
	// stdin is copied to stdinFIFO once the external shim has opened that.
	stdin, stdinFIFO *os.File
	outputs          []*output
}

// newStdioRelay creates the FIFOs in a new directory of bundle, and starts to copy the output.
func newStdioRelay(bundle string, stdio backends.Stdio, withTerminal bool) (*stdioRelay, error) {
	dir, err := os.MkdirTemp(bundle, "stdio-")
	if err != nil {
		return nil, err
	}

	r := &stdioRelay{dir: dir}
	if err := r.open(stdio, withTerminal); err != nil {
		r.abort()
		return nil, err
	}
	return r, nil
}

func (r *stdioRelay) open(stdio backends.Stdio, withTerminal bool) error {
	if withTerminal {
		console, peer, err := terminal.SocketPair()
		if err != nil {
			return err
		}
		defer peer.Close()
		r.console = console
		stdio = backends.Stdio{Stdin: peer, Stdout: peer}
	}

	r.stdoutPath = filepath.Join(r.dir, "stdout")
	if err := r.addOutput(r.stdoutPath, stdio.Stdout); err != nil {
		return err
	}
	if !withTerminal {
		r.stderrPath = filepath.Join(r.dir, "stderr")
		if err := r.addOutput(r.stderrPath, stdio.Stderr); err != nil {
			return err
		}
	}

	if stdio.Stdin == nil {
		return nil
	}
	var err error
	r.stdin, err = drain.Dup(stdio.Stdin)
	if err != nil {
		return err
	}
	r.stdinPath = filepath.Join(r.dir, "stdin")
	r.stdinFIFO, err = createFIFO(r.stdinPath, os.O_RDWR)
	return err
}

// addOutput creates a FIFO at path, and starts to copy it to dst.
func (r *stdioRelay) addOutput(path string, dst *os.File) error {
	o, err := newOutput(path, dst)
	if err != nil {
		return err
	}
	r.outputs = append(r.outputs, o)
	go o.relay(r.console != nil)
	return nil
}

// shimConnected must be called once the external shim has opened the FIFOs. It starts to copy stdin, and calls
// closeStdin when that reaches EOF.
func (r *stdioRelay) shimConnected(closeStdin func()) {
	for _, o := range r.outputs {
		_ = o.keepOpen.Close()
	}
	if r.stdinFIFO == nil {
		return
	}

	go func() {
		_, err := io.Copy(r.stdinFIFO, r.stdin)
		_ = r.stdinFIFO.Close()
		if err == nil {
			closeStdin()
		}
	}()
}

// drain returns when the output of a process that has exited is in the task service's pipes.
func (r *stdioRelay) drain() {
	r.closeInput()

	deadline := time.Now().Add(drainTimeout)
	var draining sync.WaitGroup
	for _, o := range r.outputs {
		// This is still open if the process was never started.
		_ = o.keepOpen.Close()
		draining.Go(func() { o.drain(deadline) })
	}
	draining.Wait()

	_ = os.RemoveAll(r.dir)
}

// abort closes everything, for a process that will not run.
func (r *stdioRelay) abort() {
	for _, o := range r.outputs {
		_ = o.keepOpen.Close()
		_ = o.fifo.Close()
	}
	r.closeInput()
	_ = r.console.Close()
	_ = os.RemoveAll(r.dir)
}

func (r *stdioRelay) closeInput() {
	_ = r.stdin.Close()
	_ = r.stdinFIFO.Close()
}

// output copies stdout or stderr from a FIFO to the task service.
type output struct {
	fifo, dst *os.File
	// keepOpen is a write end of the FIFO. Without it, a read would see EOF before the external shim has opened its
	// own.
	keepOpen *os.File
	// writes counts the finished writes to dst, so that drain can see progress.
	writes atomic.Int64
	// done is closed when relay has returned.
	done chan struct{}
}

func newOutput(path string, dst *os.File) (_ *output, err error) {
	o := &output{done: make(chan struct{})}
	defer func() {
		if err != nil {
			o.close()
		}
	}()

	if dst == nil {
		// The FIFO is needed even so, because shims take a missing stdout to mean that there is no stdio at all.
		o.dst, err = os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	} else {
		o.dst, err = drain.Dup(dst)
	}
	if err != nil {
		return nil, err
	}
	o.fifo, err = createFIFO(path, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	o.keepOpen, err = os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return nil, err
	}
	return o, nil
}

// relay copies until the FIFO ends or is closed.
func (o *output) relay(isConsole bool) {
	defer close(o.done)
	defer o.close()

	_, _ = io.Copy(o, o.fifo)
	if isConsole {
		// Closing dst would not end the task service's read, because stdin is a duplicate of the same socket.
		_ = drain.CloseWrite(o.dst)
	}
}

// Write writes to dst, and counts the write.
func (o *output) Write(data []byte) (int, error) {
	defer o.writes.Add(1)
	return o.dst.Write(data)
}

// drain waits until the FIFO ends, stays idle for idleTimeout, or the deadline passes.
//
// It cannot stop at what the FIFO holds now, as a drain.Reader does, because more may be on its way through the
// external shim.
func (o *output) drain(deadline time.Time) {
	// The external shim's pipe, its buffer and the FIFO together hold less than 512 KiB. With room for all of that, the
	// exit does not wait for a slow client.
	drain.GrowBuffer(o.dst)

	for time.Now().Before(deadline) {
		before := o.writes.Load()
		select {
		case <-o.done:
			return
		case <-time.After(idleTimeout):
		}
		if o.writes.Load() == before {
			return
		}
	}
}

func (o *output) close() {
	_ = o.fifo.Close()
	_ = o.dst.Close()
}

// createFIFO creates a FIFO, and opens it without waiting for its other end.
func createFIFO(path string, flags int) (*os.File, error) {
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return nil, fmt.Errorf("make %s: %w", path, err)
	}
	return os.OpenFile(path, flags|unix.O_NONBLOCK, 0)
}
