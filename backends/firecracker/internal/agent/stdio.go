package agent

import (
	"context"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/opencontainers/runc/libcontainer"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

// stdio joins a process's pipes or terminal to the host's streams.
type stdio struct {
	// Each has stdin, stdout and stderr, and nil where the process has none.
	streams      [3]net.Conn
	ours, theirs [3]*os.File
	// socket gets the terminal from libcontainer.
	socket, console *os.File
}

func openStdio(ctx context.Context, from *streams, keys wire.Stdio) (s *stdio, err error) {
	s = &stdio{}
	for i, key := range []wire.Key{keys.In, keys.Out, keys.Err} {
		if s.streams[i], err = from.take(ctx, key); err != nil {
			return nil, err
		}
	}
	return s, nil
}

// give makes the process's ends.
func (s *stdio) give(p *libcontainer.Process, terminal bool) error {
	if terminal {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		s.socket, s.theirs[0] = os.NewFile(uintptr(fds[0]), "console socket"), os.NewFile(uintptr(fds[1]), "console socket")
		p.ConsoleSocket = s.theirs[0]
		return nil
	}
	for i, stream := range s.streams {
		var err error
		switch {
		case stream == nil:
			s.theirs[i], err = os.OpenFile(os.DevNull, os.O_RDWR, 0)
		case i == 0:
			s.theirs[i], s.ours[i], err = os.Pipe()
		default:
			s.ours[i], s.theirs[i], err = os.Pipe()
		}
		if err != nil {
			return err
		}
	}
	p.Stdin, p.Stdout, p.Stderr = s.theirs[0], s.theirs[1], s.theirs[2]
	return nil
}

// connect starts copying if the process has started, and otherwise closes everything.
func (s *stdio) connect(started bool, ended <-chan struct{}) (err error) {
	for _, f := range s.theirs {
		_ = f.Close()
	}
	if started && s.socket != nil {
		s.console, err = receiveConsole(s.socket)
		s.ours[0], s.ours[1] = s.console, s.console
	}
	_ = s.socket.Close()
	for i, stream := range s.streams {
		switch f := s.ours[i]; {
		case stream == nil:
		case !started || f == nil:
			_, _ = stream.Close(), f.Close()
		case i == 0:
			go func() {
				wire.Receive(f, stream, func() {})
				if _ = stream.Close(); f != s.console {
					_ = f.Close()
				}
			}()
		default:
			go sendOutput(stream, f, ended)
		}
	}
	return err
}

func receiveConsole(socket *os.File) (*os.File, error) {
	name, control := make([]byte, unix.PathMax), make([]byte, unix.CmsgSpace(4))
	_, size, _, _, err := unix.Recvmsg(int(socket.Fd()), name, control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(control[:size])
	if err != nil || len(messages) != 1 {
		return nil, errors.Join(errors.New("libcontainer sent no terminal"), err)
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, err
	}
	err = unix.SetNonblock(fds[0], true)
	return os.NewFile(uintptr(fds[0]), "console"), err
}

// sendOutput marks the point at which the process's own output ends. Its
// children may keep the pipe open, and the host must not wait for them.
func sendOutput(stream net.Conn, from *os.File, ended <-chan struct{}) {
	defer stream.Close()
	defer from.Close()
	go func() {
		<-ended
		_ = from.SetReadDeadline(time.Now())
	}()
	if err := wire.Send(stream, from); errors.Is(err, os.ErrDeadlineExceeded) {
		const maxPending = 1 << 20 // the most that a pipe holds
		_ = from.SetReadDeadline(time.Time{})
		_ = wire.Send(stream, io.LimitReader(pending{from}, maxPending))
		_ = wire.Mark(stream, wire.Flushed)
		_ = wire.Send(stream, from)
	}
	// The host closes first, since a close from here could overtake the data.
	if wire.Mark(stream, wire.End) == nil {
		_, _ = stream.Read(make([]byte, 1))
	}
}

// pending reads what a file has now, and never waits.
type pending struct{ *os.File }

func (p pending) Read(buf []byte) (n int, err error) {
	conn, err := p.SyscallConn()
	if err == nil {
		err = conn.Control(func(fd uintptr) { n, _ = unix.Read(int(fd), buf) })
	}
	if err != nil || n <= 0 {
		return 0, io.EOF
	}
	return n, nil
}
