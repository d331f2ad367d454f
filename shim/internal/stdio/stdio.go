// Package stdio connects a process to its client's FIFOs, to a log file, or to a logging binary.
//
// The process itself only ever gets pipes or a terminal, on any backend, so it holds no descriptor of a host file.
package stdio

import (
	"context"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// IO is the stdio of one process.
type IO struct {
	config      Config
	processEnds backends.Stdio
	// logger is nil unless the output goes to a logging binary.
	logger  *logger
	outputs []*output
	stdin   input
	console *os.File

	closeOnce sync.Once
}

// Open opens the client's side of each stream. Unless the process has a terminal, it also creates the process's pipes
// and starts copying.
func Open(ctx context.Context, config Config) (*IO, error) {
	s := &IO{config: config}
	if err := s.open(ctx); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *IO) open(ctx context.Context) error {
	var err error
	if uri := loggerURI(s.config.Stdout); uri != nil {
		s.logger, err = startLogger(ctx, uri, s.config)
		if err != nil {
			return err
		}
	}
	if s.config.Terminal {
		return s.openForTerminal(ctx)
	}

	s.processEnds.Stdout, err = s.pipeOutput(ctx, s.config.Stdout, stdoutIndex)
	if err != nil {
		return err
	}
	s.processEnds.Stderr, err = s.pipeOutput(ctx, s.config.Stderr, stderrIndex)
	if err != nil {
		return err
	}
	s.processEnds.Stdin, err = s.pipeInput(s.config.Stdin)
	return err
}

// openForTerminal opens the client's stdout and stdin. AttachConsole starts the copying.
func (s *IO) openForTerminal(ctx context.Context) error {
	if _, err := s.addOutput(ctx, s.config.Stdout, stdoutIndex); err != nil {
		return err
	}
	if s.config.Stdin == "" {
		return nil
	}
	return s.stdin.open(s.config.Stdin)
}

// addOutput opens the client's side of stdout or stderr.
func (s *IO) addOutput(ctx context.Context, target string, stream int) (*output, error) {
	if s.logger != nil {
		out := &output{client: s.logger.streams[stream], isPipe: true}
		s.outputs = append(s.outputs, out)
		return out, nil
	}
	out, err := openOutput(ctx, target)
	if err != nil {
		return nil, err
	}
	s.outputs = append(s.outputs, out)
	return out, nil
}

// pipeOutput starts copying from a new pipe to target, and returns the pipe's write end. With nowhere to copy to, it
// returns nil.
func (s *IO) pipeOutput(ctx context.Context, target string, stream int) (*os.File, error) {
	if target == "" && s.logger == nil {
		return nil, nil
	}
	out, err := s.addOutput(ctx, target, stream)
	if err != nil {
		return nil, err
	}
	processEnd, shimEnd, err := s.newPipe(writeEnd)
	if err != nil {
		return nil, err
	}
	out.startCopying(shimEnd)
	return processEnd, nil
}

// pipeInput starts copying from the client's FIFO to a new pipe, and returns the pipe's read end. Without a FIFO, it
// returns nil.
func (s *IO) pipeInput(path string) (*os.File, error) {
	if path == "" {
		return nil, nil
	}
	if err := s.stdin.open(path); err != nil {
		return nil, err
	}
	processEnd, shimEnd, err := s.newPipe(readEnd)
	if err != nil {
		return nil, err
	}
	s.stdin.pipe = shimEnd
	s.stdin.startCopying(shimEnd, func() { _ = shimEnd.Close() })
	return processEnd, nil
}

// The indexes of a pipe's ends in the result of pipe(2).
const (
	readEnd  = 0
	writeEnd = 1
)

// newPipe creates a pipe, of which the process gets the given end. Only the shim's end is non-blocking, because
// programs do not expect EAGAIN from their stdio.
func (s *IO) newPipe(end int) (processEnd, shimEnd *os.File, err error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		return nil, nil, fmt.Errorf("pipe: %w", err)
	}
	processFD, shimFD := fds[end], fds[1-end]

	err = unix.SetNonblock(shimFD, true)
	if err == nil {
		err = unix.Fchown(processFD, s.config.UID, s.config.GID)
	}
	if err != nil {
		_ = unix.Close(processFD)
		_ = unix.Close(shimFD)
		return nil, nil, fmt.Errorf("set up a pipe: %w", err)
	}
	return os.NewFile(uintptr(processFD), "pipe"), os.NewFile(uintptr(shimFD), "pipe"), nil
}

// ProcessEnds returns the process's ends of the pipes.
func (s *IO) ProcessEnds() backends.Stdio {
	return s.processEnds
}

// CloseProcessEnds closes the shim's copies of the process's ends, so that the output ends when the process closes
// its own. It can be called more than once.
func (s *IO) CloseProcessEnds() {
	closeFiles(s.processEnds.Stdin, s.processEnds.Stdout, s.processEnds.Stderr)
}

// AttachConsole starts copying to and from the master side of the process's terminal. It does nothing if that is nil.
func (s *IO) AttachConsole(console *os.File) {
	if console == nil {
		return
	}
	s.console = console
	s.outputs[stdoutIndex].startCopying(console)

	// A terminal cannot be half closed, so the end of the input is sent as Ctrl-D.
	s.stdin.startCopying(console, func() { _, _ = io.WriteString(console, "\x04") })
}

// CloseStdin lets the input end once the client has closed its side too.
func (s *IO) CloseStdin() {
	s.stdin.allowEOF()
}

// Flush must be called when the process has exited, and before that is reported. It waits for the client to read the
// process's output, because ctr and nerdctl's logger stop reading when they hear of the exit, whatever is still unread.
// It waits for flushTimeout at most, and not at all for a client that has gone.
func (s *IO) Flush(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, flushTimeout)
	defer cancel()

	// Each stream has its own copier, so one that waits its turn here is not held up.
	for _, out := range s.outputs {
		out.flush(ctx)
	}
}

// Close delivers what the process has written, and then closes everything. It gives up on a client that does not read.
// It does not wait for a child of the process that still holds the pipes.
func (s *IO) Close() {
	s.closeOnce.Do(func() {
		s.CloseProcessEnds()
		s.stdin.close()

		var outputs sync.WaitGroup
		for _, out := range s.outputs {
			outputs.Go(out.drainAndClose)
		}
		outputs.Wait()

		closeFiles(s.console)
		if s.logger != nil {
			s.logger.stop()
		}
	})
}

// closeFiles accepts files that are nil or already closed.
func closeFiles(files ...*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}
