package proxy

import (
	"errors"
	"math"
	"net"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// fillSize is how much is read at once for parsing. It is enough for most ClientHellos and HTTP heads.
	fillSize = 4 << 10
	copySize = 32 << 10
)

// buffers are borrowed for one system call or two, and never held while a socket is waited for.
var buffers = sync.Pool{New: func() any { return new([copySize]byte) }}

// writeError is an error of the socket that a socketPipe writes to.
type writeError struct{ error }

// socketPipe is one direction of a relayed connection. It implements inspect.Pipe.
//
// Unless it is spliced, it keeps no data of its own. It peeks at the sender's socket, and takes from that only what the
// receiver's has accepted. So a connection that is idle or stalled costs no memory beyond its sockets' buffers.
type socketPipe struct {
	dst, src       *net.TCPConn
	dstRaw, srcRaw syscall.RawConn
	pipes          pipePool
	meter          rateMeter
	window         *window
	// held has what was read to screen the connection, and comes before what is in the socket.
	held []byte
	// watch, if set, is shown what is forwarded, except while it is spliced.
	watch func(piece []byte)
}

func newSocketPipe(dst, src *net.TCPConn, pipes pipePool, windows *windowPool) *socketPipe {
	// SyscallConn fails only for a nil connection.
	dstRaw, _ := dst.SyscallConn()
	srcRaw, _ := src.SyscallConn()
	return &socketPipe{dst: dst, src: src, dstRaw: dstRaw, srcRaw: srcRaw, pipes: pipes, window: windows.open(srcRaw)}
}

func (p *socketPipe) Fill(data []byte, timeout time.Duration) ([]byte, error) {
	if len(p.held) > 0 {
		data = append(data, p.held...)
		p.held = nil
		return data, nil
	}
	if timeout > 0 {
		_ = p.src.SetReadDeadline(time.Now().Add(timeout))
		defer p.src.SetReadDeadline(time.Time{}) //nolint:errcheck // It fails only if the socket is closed.
	}

	var readErr error
	err := p.srcRaw.Read(func(fd uintptr) bool {
		buffer := buffers.Get().(*[copySize]byte)
		defer buffers.Put(buffer)

		var n int
		n, readErr = receive(fd, buffer[:fillSize], 0)
		data = append(data, buffer[:n]...)
		return !errors.Is(readErr, unix.EAGAIN)
	})
	if err != nil {
		return data, err
	}
	return data, readErr
}

func (p *socketPipe) Write(data []byte) error {
	if p.watch != nil {
		p.watch(data)
	}
	if err := sendAll(p.dstRaw, data); err != nil {
		return &writeError{err}
	}
	return nil
}

func (p *socketPipe) Copy(n int64) error {
	for n > 0 {
		moved, err := p.copySome(n)
		n -= moved
		isLarge := p.window.use(moved)
		if err == nil && isLarge && n > batchSize && p.meter.isFast(moved) {
			moved, err = p.spliceWhileFast(n)
			n -= moved
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// copyAll returns io.EOF if the sender has finished.
func (p *socketPipe) copyAll() error {
	if held := p.held; len(held) > 0 {
		p.held = nil
		if err := p.Write(held); err != nil {
			return err
		}
	}
	return p.Copy(math.MaxInt64)
}

// copySome forwards up to limit bytes. It returns 0 if it had to wait for the receiver instead.
func (p *socketPipe) copySome(limit int64) (int64, error) {
	var moved int
	var copyErr error
	err := p.srcRaw.Read(func(fd uintptr) bool {
		moved, copyErr = p.peekAndSend(fd, min(limit, copySize))
		return !errors.Is(copyErr, unix.EAGAIN)
	})
	if err != nil {
		return 0, err
	}
	if moved == 0 && copyErr == nil {
		return 0, p.awaitRoom()
	}
	return int64(moved), copyErr
}

// peekAndSend fails with EAGAIN if the sender has nothing, and returns 0 if the receiver has no room.
func (p *socketPipe) peekAndSend(src uintptr, limit int64) (sent int, err error) {
	buffer := buffers.Get().(*[copySize]byte)
	defer buffers.Put(buffer)

	available, err := receive(src, buffer[:limit], unix.MSG_PEEK)
	if err != nil {
		return 0, err
	}
	var sendErr error
	err = p.dstRaw.Control(func(dst uintptr) { sent, sendErr = send(dst, buffer[:available]) })
	if errors.Is(sendErr, unix.EAGAIN) {
		return 0, nil
	}
	if err := errors.Join(err, sendErr); err != nil {
		return 0, &writeError{err}
	}

	if p.watch != nil {
		p.watch(buffer[:sent])
	}
	// On a TCP socket, MSG_TRUNC discards the bytes without copying them.
	_, err = receive(src, buffer[:sent], unix.MSG_TRUNC)
	return sent, err
}

// awaitData waits until the sender's socket is readable, and reports whether that came before its deadline.
func (p *socketPipe) awaitData() bool {
	return p.srcRaw.Read(func(fd uintptr) bool { return isReady(fd, unix.POLLIN) }) == nil
}

// awaitRoom waits until the receiver's socket is writable, or has an error.
func (p *socketPipe) awaitRoom() error {
	err := p.dstRaw.Write(func(fd uintptr) bool { return isReady(fd, unix.POLLOUT) })
	if err != nil {
		return &writeError{err}
	}
	return nil
}

// isReady polls a socket without waiting. A socket that has an error is ready for anything.
func isReady(fd uintptr, event int16) bool {
	sockets := []unix.PollFd{{Fd: int32(fd), Events: event}} //nolint:gosec // A descriptor is an int.
	ready, err := unix.Ppoll(sockets, &unix.Timespec{}, nil)
	return ready > 0 || err != nil
}
