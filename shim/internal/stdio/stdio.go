// Package stdio connects a process to its client's FIFOs, a log file or a
// logger. The process itself only ever gets pipes or a terminal, on any backend.
package stdio

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/mounts"
)

// Config is a process's stdio as containerd gives it. An empty path means none.
type Config struct {
	Stdin, Stdout, Stderr string
	Terminal              bool
	// Namespace and ID are for a logger.
	Namespace, ID string
	// UID and GID own the pipes, so that the process can open /dev/stdout.
	UID, GID int
}

// Logs returns where the input comes from and the output goes.
func (c Config) Logs() []string { return []string{c.Stdin, c.Stdout, c.Stderr} }

// ResolveFiles returns c with the path of each FIFO and each file:// URI as locate resolves it.
func (c Config) ResolveFiles(locate func(string) string) Config {
	for _, target := range []*string{&c.Stdin, &c.Stdout, &c.Stderr} {
		if fifo := strings.TrimPrefix(*target, "fifo://"); strings.HasPrefix(fifo, "/") {
			*target = locate(fifo)
		} else if uri, err := url.Parse(*target); err == nil && uri.Scheme == "file" {
			*target = (&url.URL{Scheme: "file", Path: locate(uri.Path)}).String()
		}
	}
	return c
}

// IO is the stdio of one process.
type IO struct {
	config  Config
	process backends.Stdio
	outputs []*output
	logger  *logger
	stdin   input
	console *os.File
	close   sync.Once
}

// Open opens the client's side, and makes the process's pipes.
func Open(ctx context.Context, config Config) (_ *IO, err error) {
	s := &IO{config: config}
	defer func() {
		if err != nil {
			s.Close()
		}
	}()
	if uri, err := url.Parse(config.Stdout); err == nil && strings.HasPrefix(uri.Scheme, "binary") {
		if s.logger, err = startLogger(ctx, uri, config); err != nil {
			return nil, err
		}
	}
	if s.process.Stdout, err = s.openOutput(ctx, config.Stdout, 0); err != nil {
		return nil, err
	}
	if config.Terminal {
		return s, s.stdin.open(config.Stdin)
	}
	if s.process.Stderr, err = s.openOutput(ctx, config.Stderr, 1); err != nil {
		return nil, err
	}
	if err := s.stdin.open(config.Stdin); err != nil || config.Stdin == "" {
		return s, err
	}
	var toProcess *os.File
	if s.process.Stdin, toProcess, err = s.pipe(0); err != nil {
		return nil, err
	}
	s.stdin.sink = toProcess
	s.stdin.copyTo(toProcess, func() { _ = toProcess.Close() })
	return s, nil
}

// pipe returns the process's end, which is the one at index, and the shim's.
// Only the shim's is non-blocking: programs do not expect that of their stdio.
func (s *IO) pipe(index int) (process, shim *os.File, err error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		return nil, nil, fmt.Errorf("pipe: %w", err)
	}
	if err := errors.Join(unix.SetNonblock(fds[1-index], true), unix.Fchown(fds[index], s.config.UID, s.config.GID)); err != nil {
		return nil, nil, errors.Join(err, unix.Close(fds[0]), unix.Close(fds[1]))
	}
	return os.NewFile(uintptr(fds[index]), "pipe"), os.NewFile(uintptr(fds[1-index]), "pipe"), nil
}

// openOutput opens stdout (0) or stderr (1), and returns the process's end, if it has one.
func (s *IO) openOutput(ctx context.Context, target string, stream int) (*os.File, error) {
	out := &output{}
	var err error
	switch uri, _ := url.Parse(target); {
	case s.logger != nil:
		out.to = s.logger.streams[stream]
	case target == "" && !s.config.Terminal:
		return nil, nil
	case target == "":
		// A terminal that nobody reads would stop its process.
		out.to, err = os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	case uri != nil && uri.Scheme == "file":
		out.to, err = mounts.AppendTo(uri.Path)
	default:
		out.to, out.keeper, err = openOutputFIFO(ctx, strings.TrimPrefix(target, "fifo://"))
	}
	if err != nil {
		return nil, err
	}
	s.outputs = append(s.outputs, out)
	if s.config.Terminal {
		return nil, nil
	}
	process, from, err := s.pipe(1)
	if err != nil {
		return nil, err
	}
	out.copyFrom(from)
	return process, nil
}

// Process returns the process's ends of the pipes.
func (s *IO) Process() backends.Stdio { return s.process }

// Attach connects the process's terminal, if it has one.
func (s *IO) Attach(console *os.File) {
	if s.console = console; console == nil {
		return
	}
	s.outputs[0].copyFrom(console)
	// A terminal cannot be half closed. Its own sign for the end of input is Ctrl-D.
	s.stdin.copyTo(console, func() { _, _ = io.WriteString(console, "\x04") })
}

// Release closes the shim's copies of the process's ends, so that the output
// ends when the process's does. It must not run beside Close.
func (s *IO) Release() {
	for _, f := range []*os.File{s.process.Stdin, s.process.Stdout, s.process.Stderr} {
		_ = f.Close()
	}
}

// CloseStdin lets the input end once the client has closed its side.
func (s *IO) CloseStdin() { s.stdin.release() }

// Close delivers what the process has written, and closes everything. It gives
// up on a client that does not read, and does not wait for a child of the
// process that still holds the pipes.
func (s *IO) Close() {
	s.close.Do(func() {
		s.Release()
		s.stdin.stop()
		var drains sync.WaitGroup
		for _, out := range s.outputs {
			drains.Go(out.drain)
		}
		drains.Wait()
		_ = s.console.Close()
		s.logger.stop()
	})
}
