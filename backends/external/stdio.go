package external

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

const (
	// quiet is how long an output that a background process keeps open must be idle to count as drained.
	quiet = 250 * time.Millisecond
	// drainTimeout ends the wait for one that such a process keeps busy.
	drainTimeout = 5 * time.Second
	// inFlight is more than the other shim's pipe, its buffer and the FIFO can hold.
	inFlight = 512 << 10
)

// streams join a process's stdio to the FIFOs that the other shim is given.
type streams struct {
	dir                   string
	stdin, stdout, stderr string
	// console stands for a terminal, which the other shim keeps.
	console *os.File
	// input is copied to the FIFO feed once the other shim has opened that.
	input, feed *os.File
	outputs     []*output
}

type output struct {
	fifo, to *os.File
	// hold keeps the FIFO from ending before the other shim has opened it.
	hold  *os.File
	moved atomic.Int64
	done  chan struct{}
}

func newStreams(bundle string, stdio backends.Stdio, terminal bool) (s *streams, err error) {
	s = &streams{}
	if s.dir, err = os.MkdirTemp(bundle, "stdio-"); err != nil {
		return nil, err
	}
	if terminal {
		pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			return nil, err
		}
		ours := os.NewFile(uintptr(pair[1]), "terminal")
		defer ours.Close()
		s.console, stdio = os.NewFile(uintptr(pair[0]), "console"), backends.Stdio{Stdin: ours, Stdout: ours}
	}
	var errs [3]error
	s.stdout, errs[0] = s.addOutput("stdout", stdio.Stdout)
	s.stderr, errs[1] = s.addOutput("stderr", stdio.Stderr)
	if stdio.Stdin != nil {
		s.stdin = filepath.Join(s.dir, "stdin")
		if s.input, errs[2] = duplicate(stdio.Stdin); errs[2] == nil {
			s.feed, errs[2] = openFIFO(s.stdin, os.O_RDWR)
		}
	}
	if err := errors.Join(errs[:]...); err != nil {
		s.abandon()
		return nil, err
	}
	return s, nil
}

// duplicate returns a copy that Close can interrupt.
func duplicate(f *os.File) (copied *os.File, err error) {
	raw, err := f.SyscallConn()
	if err != nil {
		return nil, err
	}
	closed := raw.Control(func(fd uintptr) {
		var dup int
		if dup, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0); err == nil {
			err = unix.SetNonblock(dup, true)
			copied = os.NewFile(uintptr(dup), f.Name())
		}
	})
	return copied, errors.Join(closed, err)
}

func (s *streams) addOutput(name string, to *os.File) (path string, err error) {
	if to == nil && s.console != nil {
		return "", nil
	}
	path = filepath.Join(s.dir, name)
	o := &output{done: make(chan struct{})}
	s.outputs = append(s.outputs, o)
	if to == nil {
		// Shims take a missing stdout to mean that there is no stdio at all.
		o.to, err = os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	} else {
		o.to, err = duplicate(to)
	}
	if err == nil {
		o.fifo, err = openFIFO(path, os.O_RDONLY)
	}
	if err == nil {
		o.hold, err = os.OpenFile(path, os.O_WRONLY, 0)
	}
	go func() {
		defer close(o.done)
		_, _ = io.Copy(o, o.fifo)
		if s.console != nil {
			o.control(func(fd int) { _ = unix.Shutdown(fd, unix.SHUT_WR) })
		}
		_, _ = o.fifo.Close(), o.to.Close()
	}()
	return path, err
}

func (o *output) Write(p []byte) (int, error) {
	defer o.moved.Add(1)
	return o.to.Write(p)
}

func (o *output) control(do func(fd int)) {
	if raw, err := o.to.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { do(int(fd)) })
	}
}

// connected is called once the other shim has opened the FIFOs. ended tells it that the input is complete.
func (s *streams) connected(ended func()) {
	for _, o := range s.outputs {
		_ = o.hold.Close()
	}
	if s.feed != nil {
		go func() {
			_, err := io.Copy(s.feed, s.input)
			if _ = s.feed.Close(); err == nil {
				ended()
			}
		}()
	}
}

// drain returns when what a process that has ended wrote is in its pipes.
func (s *streams) drain() {
	_, _ = s.input.Close(), s.feed.Close()
	for _, o := range s.outputs {
		_ = o.hold.Close() // if it never started
	}
	deadline := time.Now().Add(drainTimeout)
	var all sync.WaitGroup
	for _, o := range s.outputs {
		all.Go(func() {
			// With room for all that is on its way, the exit need not wait for a slow reader.
			o.control(func(fd int) {
				_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, 2*inFlight)
				_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 2*inFlight)
			})
			for seen := int64(-1); seen != o.moved.Load() && time.Now().Before(deadline); {
				seen = o.moved.Load()
				select {
				case <-o.done:
					return
				case <-time.After(quiet):
				}
			}
		})
	}
	all.Wait()
	_ = os.RemoveAll(s.dir)
}

// abandon is for a process that will not run.
func (s *streams) abandon() {
	for _, o := range s.outputs {
		_, _ = o.hold.Close(), o.fifo.Close()
	}
	_, _, _ = s.input.Close(), s.feed.Close(), s.console.Close()
	_ = os.RemoveAll(s.dir)
}
