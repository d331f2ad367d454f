package proxy

import (
	"cmp"
	"errors"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// largeBatch holds several TLS records, and smallBatch one.
	largeBatch = 128 << 10
	smallBatch = 18 << 10
)

var (
	largeBatches = sync.Pool{New: func() any { return new([largeBatch]byte) }}
	smallBatches = sync.Pool{New: func() any { return new([smallBatch]byte) }}
)

// batchPool lends buffers. They are held only while they have data, so an idle connection has none, but a stalled one does. So
// the large ones are limited to a sixteenth of the sandbox's memory.
type batchPool struct {
	freeLarge atomic.Int64
}

func newBatchPool(memoryLimit int64) *batchPool {
	pool := &batchPool{}
	pool.freeLarge.Store(cmp.Or(memoryLimit, math.MaxInt64) / 16 / largeBatch)
	return pool
}

func (p *batchPool) get() []byte {
	if p.freeLarge.Add(-1) >= 0 {
		return largeBatches.Get().(*[largeBatch]byte)[:]
	}
	p.freeLarge.Add(1)
	return smallBatches.Get().(*[smallBatch]byte)[:]
}

// put takes a buffer back, whatever its length.
func (p *batchPool) put(buffer []byte) {
	if cap(buffer) == smallBatch {
		smallBatches.Put((*[smallBatch]byte)(buffer[:smallBatch]))
		return
	}
	largeBatches.Put((*[largeBatch]byte)(buffer[:largeBatch]))
	p.freeLarge.Add(1)
}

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
	pool   *batchPool
	// lingering is how long Close waits for the peer to take what has been written.
	lingering time.Duration

	// readMu guards unread, which is a part of readBuffer unless that is nil.
	readMu     sync.Mutex
	unread     []byte
	readBuffer []byte

	// writeMu is held while data is sent, and guards the fields below. unsent is nil, or the start of a batch buffer.
	writeMu      sync.Mutex
	unsent       []byte
	writeErr     error
	flushPending bool
}

// wrap takes the data that has been read from the socket already, which may be nil.
func (p *batchPool) wrap(conn *net.TCPConn, w *window, alreadyRead []byte, lingering time.Duration) *batchedConn {
	socket, _ := conn.SyscallConn() // It fails only for a nil connection.
	return &batchedConn{Conn: conn, tcp: conn, socket: socket, window: w, pool: p, unread: alreadyRead, lingering: lingering}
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
	if len(c.unread) == 0 {
		c.dropUnread()
	}
	return n, nil
}

// dropUnread gives the read buffer back. The caller must hold readMu.
func (c *batchedConn) dropUnread() {
	if c.readBuffer != nil {
		c.pool.put(c.readBuffer)
	}
	c.unread, c.readBuffer = nil, nil
}

func (c *batchedConn) fill() error {
	var readErr error
	err := c.socket.Read(func(fd uintptr) bool {
		buffer := c.pool.get()
		var n int
		n, readErr = receive(fd, buffer, 0)
		if readErr != nil {
			c.pool.put(buffer)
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
			c.unsent = c.pool.get()[:0]
		}
		n := min(len(p)-written, cap(c.unsent)-len(c.unsent))
		c.unsent = append(c.unsent, p[written:written+n]...)
		written += n
		if len(c.unsent) == cap(c.unsent) {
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
	c.pool.put(c.unsent)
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
	err := c.tcp.Close()
	c.window.release()

	c.readMu.Lock()
	defer c.readMu.Unlock()
	c.dropUnread()
	return err
}
