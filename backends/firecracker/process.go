package firecracker

import (
	"context"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

// process is a process in a guest. Firecracker stands for it on the node.
type process struct {
	machine *machine
	key     wire.Key
	// files are the backend's copies of the process's stdin, stdout and stderr.
	files [3]*os.File
	// console stands for the guest's terminal. The other end of it is in files.
	console *os.File
	flushes sync.WaitGroup
	running atomic.Bool
	size    atomic.Pointer[wire.Size]

	exited chan struct{}
	exit   backends.Exit
}

func newProcess(m *machine, stdio backends.Stdio, spec *specs.Process) (*process, error) {
	p := &process{machine: m, key: m.newKey(), exited: make(chan struct{})}
	files := [3]*os.File{stdio.Stdin, stdio.Stdout, stdio.Stderr}
	if spec.Terminal {
		// The line discipline is the guest's, so a socket will do.
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			return nil, err
		}
		ours := os.NewFile(uintptr(fds[1]), "terminal")
		defer ours.Close()
		p.console, files = os.NewFile(uintptr(fds[0]), "console"), [3]*os.File{ours, ours}
	}
	for i, f := range files {
		if f == nil {
			continue
		}
		if err := control(f, func(fd int) error {
			// No other process gets these, so they need not block.
			copied, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
			if err == nil {
				err = unix.SetNonblock(copied, true)
				p.files[i] = os.NewFile(uintptr(copied), f.Name())
			}
			return err
		}); err != nil {
			p.closeFiles()
			return nil, err
		}
	}
	return p, nil
}

func control(f *os.File, do func(fd int) error) error {
	conn, err := f.SyscallConn()
	if err != nil {
		return err
	}
	if closed := conn.Control(func(fd uintptr) { err = do(int(fd)) }); closed != nil {
		return closed
	}
	return err
}

func (p *process) closeFiles() {
	for _, f := range p.files {
		_ = f.Close()
	}
}

// connect opens a stream for each of the process's files, and starts copying.
func (p *process) connect(ctx context.Context) (wire.Stdio, error) {
	var keys [3]wire.Key
	for i, f := range p.files {
		if f == nil {
			continue
		}
		key, stream, err := p.machine.stream(ctx)
		if err != nil {
			return wire.Stdio{}, err
		}
		if keys[i] = key; i == 0 {
			go func() {
				defer stream.Close()
				_, _ = wire.Send(stream, f), f.Close()
				// The guest closes first, since a close from here could overtake the data.
				if wire.Mark(stream, wire.End) == nil {
					_, _ = stream.Read(make([]byte, 1))
				}
			}()
			continue
		}
		p.flushes.Add(1)
		go func() {
			flushed := sync.OnceFunc(p.flushes.Done)
			wire.Receive(f, stream, flushed)
			_, _ = stream.Close(), f.Close()
			flushed()
		}()
	}
	return wire.Stdio{In: keys[0], Out: keys[1], Err: keys[2]}, nil
}

// await waits for the guest to report the process's end, or to die.
func (p *process) await(ctx context.Context) (reported wire.Exit, ok bool) {
	reported, err := wire.Wait.Call(ctx, p.machine.agent, p.key)
	if err != nil {
		// Whatever it is doing, it is no longer running that process for us.
		p.machine.kill()
		reported.Status = uint8(backends.Killed)
	}
	p.exit = backends.Exit{Status: int(reported.Status), At: time.Now()}
	close(p.exited)
	p.flush()
	return reported, err == nil
}

// flush waits for the output that is on its way. That is more than a pipe
// holds by default, and the client may not be reading.
func (p *process) flush() {
	const room = 1 << 20
	_ = p.files[0].Close()
	for _, f := range p.files[1:] {
		_ = control(f, func(fd int) error {
			_, err := unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, room)
			return errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, room)) // it is one or the other
		})
	}
	flushed := make(chan struct{})
	go func() {
		p.flushes.Wait()
		close(flushed)
	}()
	select {
	case <-flushed:
	case <-time.After(p.machine.patience):
	}
}

func (p *process) Pid() int          { return p.machine.Pid() }
func (p *process) Console() *os.File { return p.console }

func (p *process) Resize(ctx context.Context, width, height uint16) error {
	p.size.Store(&wire.Size{Process: p.key, Width: width, Height: height})
	return p.applySize(ctx)
}

// applySize is called again at the start, for a size that came before it.
func (p *process) applySize(ctx context.Context) (err error) {
	if size := p.size.Load(); size != nil && p.console != nil && p.running.Load() {
		_, err = call(ctx, p.machine, wire.Resize, *size)
	}
	return err
}

func (p *process) Signal(ctx context.Context, sig syscall.Signal) error {
	return p.signal(ctx, sig, false)
}

func (p *process) signal(ctx context.Context, sig syscall.Signal, all bool) error {
	select {
	case <-p.exited:
		return os.ErrProcessDone
	default:
	}
	request := wire.Signalling{Process: p.key, Signal: int(sig), All: all}
	if sig != syscall.SIGKILL {
		_, err := call(ctx, p.machine, wire.Signal, request)
		return err
	}
	// The guest gets a chance, so that the container's files can be saved, but no say.
	go func() { _, _ = call(context.WithoutCancel(ctx), p.machine, wire.Signal, request) }()
	go func() {
		select {
		case <-p.exited:
		case <-time.After(p.machine.killPatience):
			p.machine.kill()
		}
	}()
	return nil
}

// execProcess is a further process of a container.
type execProcess struct {
	*process
	ended chan struct{}
}

func (p *execProcess) Wait() backends.Exit {
	<-p.ended
	return p.exit
}
