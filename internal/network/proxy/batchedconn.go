package proxy

import (
	"errors"
	"net"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// batchBufferSize holds several TLS records.
const batchBufferSize = 128 << 10

// batchBuffers are held only while they have data, so an idle connection has none.
var batchBuffers = sync.Pool{New: func() any { return new([batchBufferSize]byte) }}

// batchedConn is a socket as crypto/tls and net/http use it. They would make a system call for each record of at most 16 KiB,
// and so send segments too small for a veth to be fast.
//
// A read takes all that the socket has. A write is sent by another goroutine. The proxy has one processor, so that goroutine
// runs as soon as the writer has nothing more to do, and no timer delays a stream.
type batchedConn struct {
	net.Conn
	tcp    *net.TCPConn
	socket syscall.RawConn
	window *window
	// lingering is how long Close waits for the peer to take what has been written.
	lingering time.Duration

	// readMu guards unread, which is a part of readBuffer unless that is nil.
	readMu     sync.Mutex
	unread     []byte
	readBuffer *[batchBufferSize]byte

	// writeMu is held while data is sent, and guards the fields below. unsent is nil, or the start of a batch buffer.
	writeMu      sync.Mutex
	unsent       []byte
	writeErr     error
	flushPending bool
}

// newBatchedConn takes the data that has been read from the socket already, which may be nil.
func newBatchedConn(conn *net.TCPConn, w *window, alreadyRead []byte, lingering time.Duration) *batchedConn {
	socket, _ := conn.SyscallConn() // It fails only for a nil connection.
	return &batchedConn{Conn: conn, tcp: conn, socket: socket, window: w, unread: alreadyRead, lingering: lingering}
}

func (c *batchedConn) Read(p []byte) (int, error) {
	c.readMu.Lock()
	defer c.readMu.Unlock()
	if len(c.unread) == 0 {
		if err := c.fill(); err != nil {
			return 0, err
		}
	}

	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	if len(c.unread) == 0 && c.readBuffer != nil {
		batchBuffers.Put(c.readBuffer)
		c.unread, c.readBuffer = nil, nil
	}
	return n, nil
}

func (c *batchedConn) fill() error {
	var readErr error
	err := c.socket.Read(func(fd uintptr) bool {
		buffer := batchBuffers.Get().(*[batchBufferSize]byte)
		var n int
		n, readErr = receive(fd, buffer[:], 0)
		if readErr != nil {
			batchBuffers.Put(buffer)
			return !errors.Is(readErr, unix.EAGAIN)
		}
		c.unread, c.readBuffer = buffer[:n], buffer
		return true
	})
	if err != nil {
		return err
	}
	c.window.use(int64(len(c.unread)))
	return readErr
}

// Write blocks only when a whole buffer cannot be sent. An error may be that of an earlier write.
func (c *batchedConn) Write(p []byte) (int, error) {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()

	written := 0
	for written < len(p) && c.writeErr == nil {
		if c.unsent == nil {
			c.unsent = batchBuffers.Get().(*[batchBufferSize]byte)[:0]
		}
		n := min(len(p)-written, batchBufferSize-len(c.unsent))
		c.unsent = append(c.unsent, p[written:written+n]...)
		written += n
		if len(c.unsent) == batchBufferSize {
			c.flushLocked()
		}
	}

	if c.unsent != nil && !c.flushPending {
		c.flushPending = true
		go c.flush()
	}
	return written, c.writeErr
}

func (c *batchedConn) flush() {
	c.writeMu.Lock()
	defer c.writeMu.Unlock()
	c.flushPending = false
	c.flushLocked()
}

func (c *batchedConn) flushLocked() {
	if c.unsent == nil {
		return
	}
	c.writeErr = sendAll(c.socket, c.unsent)
	batchBuffers.Put((*[batchBufferSize]byte)(c.unsent[:batchBufferSize]))
	c.unsent = nil
}

// SetWriteDeadline does nothing. crypto/tls sets one in the past when it closes, which would lose the last batch.
func (*batchedConn) SetWriteDeadline(time.Time) error { return nil }

func (c *batchedConn) SetDeadline(deadline time.Time) error { return c.SetReadDeadline(deadline) }

func (c *batchedConn) CloseWrite() error {
	c.flush()
	return c.tcp.CloseWrite()
}

func (c *batchedConn) Close() error {
	_ = c.tcp.SetWriteDeadline(time.Now().Add(c.lingering))
	c.flush()
	defer c.window.release()
	return c.tcp.Close()
}
