package agent

import (
	"context"
	"errors"
	"net"
	"os"

	"github.com/opencontainers/runc/libcontainer"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/drain"
	"github.com/bulkhead-runtime/bulkhead/internal/terminal"
)

// stdio connects a process's pipes or terminal to the host's streams.
type stdio struct {
	// These are indexed by descriptor number. An element is nil where the process has no such stream or pipe.
	streams                [3]net.Conn
	agentEnds, processEnds [3]*os.File

	// libcontainer sends the pty master, which becomes console, from consoleSender to consoleReceiver.
	consoleSender, consoleReceiver *os.File
	console                        *os.File
}

func openStdio(ctx context.Context, from *streams, keys protocol.Stdio) (*stdio, error) {
	s := &stdio{}
	for i, key := range []protocol.Key{keys.In, keys.Out, keys.Err} {
		stream, err := from.take(ctx, key)
		if err != nil {
			return nil, err
		}
		s.streams[i] = stream
	}
	return s, nil
}

// attach gives a process that is about to start its pipes, or its console socket.
func (s *stdio) attach(p *libcontainer.Process, wantsTerminal bool) error {
	if wantsTerminal {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return err
		}
		s.consoleReceiver = os.NewFile(uintptr(fds[0]), "console socket")
		s.consoleSender = os.NewFile(uintptr(fds[1]), "console socket")
		p.ConsoleSocket = s.consoleSender
		return nil
	}

	for i, stream := range s.streams {
		var err error
		switch {
		case stream == nil:
			s.processEnds[i], err = os.OpenFile(os.DevNull, os.O_RDWR, 0)
		case i == unix.Stdin:
			s.processEnds[i], s.agentEnds[i], err = os.Pipe()
		default:
			s.agentEnds[i], s.processEnds[i], err = os.Pipe()
		}
		if err != nil {
			return err
		}
	}
	p.Stdin = s.processEnds[unix.Stdin]
	p.Stdout = s.processEnds[unix.Stdout]
	p.Stderr = s.processEnds[unix.Stderr]
	return nil
}

func (s *stdio) closeProcessEnds() {
	for _, f := range s.processEnds {
		_ = f.Close()
	}
	_ = s.consoleSender.Close()
}

// close closes everything. It is for a process that failed to start.
func (s *stdio) close() {
	s.closeProcessEnds()
	_ = s.consoleReceiver.Close()
	for i, stream := range s.streams {
		if stream != nil {
			_ = stream.Close()
		}
		_ = s.agentEnds[i].Close()
	}
}

// startCopying starts to relay the stdio of a process that has started. exited is closed when the process exits.
func (s *stdio) startCopying(exited <-chan struct{}) error {
	s.closeProcessEnds()
	if s.consoleReceiver != nil {
		console, err := receiveConsole(s.consoleReceiver)
		_ = s.consoleReceiver.Close()
		if err != nil {
			return err
		}
		s.console = console
		s.agentEnds[unix.Stdin] = console
		s.agentEnds[unix.Stdout] = console
	}

	for i, stream := range s.streams {
		file := s.agentEnds[i]
		switch {
		case stream == nil:
		case file == nil:
			_ = stream.Close()
		case i == unix.Stdin:
			go s.receiveInput(file, stream)
		default:
			go sendOutput(stream, file, exited)
		}
	}
	return nil
}

// receiveConsole receives the pty master that libcontainer sends with SCM_RIGHTS.
func receiveConsole(socket *os.File) (*os.File, error) {
	name := make([]byte, unix.PathMax)
	oob := make([]byte, unix.CmsgSpace(4))
	_, oobSize, _, _, err := unix.Recvmsg(int(socket.Fd()), name, oob, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(oob[:oobSize])
	if err != nil || len(messages) != 1 {
		return nil, errors.Join(errors.New("libcontainer sent no terminal"), err)
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, err
	}
	return terminal.FromFD(fds[0])
}

func (s *stdio) receiveInput(stdin *os.File, stream net.Conn) {
	protocol.Receive(stdin, stream, func() {})
	_ = stream.Close()
	// A terminal stays open, because it also carries the output.
	if stdin != s.console {
		_ = stdin.Close()
	}
}

// sendOutput copies a process's output to the host, and sends TagFlushed after all that the process wrote before it
// exited. Its children may keep the pipe open for longer, and the host must not wait for them.
func sendOutput(stream net.Conn, output *os.File, exited <-chan struct{}) {
	defer stream.Close()
	defer output.Close()

	untilExit := drain.NewReader(output)
	go func() {
		<-exited
		untilExit.Stop()
	}()
	_ = protocol.Send(stream, untilExit)
	if untilExit.Stopped() {
		_ = protocol.WriteTag(stream, protocol.TagFlushed)
		_ = protocol.Send(stream, output)
	}
	protocol.SendEnd(stream)
}
