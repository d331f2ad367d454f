package proxy

import (
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// A socket's receive buffer must grow for a transfer to be fast over a long path, and a stalled transfer then keeps it
// full. Once a cgroup's sockets have reached its limit, the kernel drops packets for all of them. So under a memory limit,
// only as many buffers may grow as fit in a quarter of it. The others stay small, which is slower but never stops.
const (
	// SmallWindow is the size that a receive buffer starts with.
	SmallWindow = 64 << 10
	minWindow   = 1 << 20
	maxWindow   = 8 << 20
	// minLargeWindows is how many buffers can be large under the smallest limit.
	minLargeWindows = 8
	// growAfter is how much a transfer must have moved to get a large buffer.
	growAfter = 256 << 10
)

// LargeWindow returns the size that a receive buffer can grow to under a memory limit, which may be 0 for none.
func LargeWindow(memoryLimit int64) int64 {
	if memoryLimit == 0 {
		return maxWindow
	}
	return min(max(memoryLimit/4/minLargeWindows, minWindow), maxWindow)
}

// windowPool shares out the large buffers. It is nil if there is no memory limit.
type windowPool struct {
	size int
	// taken has an element for each buffer that is large.
	taken chan struct{}
}

func newWindowPool(memoryLimit int64) *windowPool {
	if memoryLimit == 0 {
		return nil
	}
	size := LargeWindow(memoryLimit)
	return &windowPool{size: int(size), taken: make(chan struct{}, max(memoryLimit/4/size, minLargeWindows))}
}

// window controls the receive buffer of one socket. It is nil if the kernel alone does that, and its methods accept nil.
type window struct {
	pool   *windowPool
	socket syscall.RawConn

	mu      sync.Mutex
	isLarge bool
	// moved counts the bytes that have gone through. Each sweep resets it while the buffer is large.
	moved int64
}

func (p *windowPool) open(socket syscall.RawConn) *window {
	if p == nil {
		return nil
	}
	w := &window{pool: p, socket: socket}
	w.fix(SmallWindow)
	return w
}

// fix sets the buffer's size, which turns the kernel's tuning off. The kernel doubles the value that it is given.
func (w *window) fix(size int) {
	setOption(w.socket, unix.SOL_SOCKET, unix.SO_RCVBUF, size/2)
}

// use notes that data has been moved, and reports whether the buffer is large.
func (w *window) use(moved int64) bool {
	if w == nil {
		return true
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.moved += moved
	if w.isLarge || w.moved < growAfter {
		return w.isLarge
	}

	select {
	case w.pool.taken <- struct{}{}:
		w.isLarge = true
		// net.core.rmem_max caps a fixed size. From Linux 5.14, SO_BUF_LOCK turns the tuning on again, which goes further.
		w.fix(w.pool.size)
		setOption(w.socket, unix.IPPROTO_TCP, unix.TCP_WINDOW_CLAMP, w.pool.size/2)
		setOption(w.socket, unix.SOL_SOCKET, unix.SO_BUF_LOCK, 0)
	default:
	}
	return w.isLarge
}

// shrinkIfIdle takes a large buffer back if it is empty, and nothing has gone through it since the last call.
func (w *window) shrinkIfIdle() {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.isLarge {
		return
	}
	if w.moved == 0 && unreadBytes(w.socket) == 0 {
		w.fix(SmallWindow)
		w.releaseLocked()
	}
	w.moved = 0
}

// release is called when nothing more will be read from the socket.
func (w *window) release() {
	if w == nil {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.releaseLocked()
}

func (w *window) releaseLocked() {
	if w.isLarge {
		w.isLarge = false
		<-w.pool.taken
	}
}
