package agent

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

// relay carries the guest kernel's FUSE requests to one file server, each on
// whichever stream is free, and the replies back. One thread sees a request all
// the way, and blocks in the kernel: each switch of threads adds to every file's latency.
type relay struct {
	streams []net.Conn
	free    chan *fileStream
}

type fileStream struct {
	io.Writer
	replies *bufio.Reader
	buf     []byte
}

const frameSize = wire.HeaderSize + wire.MaxFileMessage

func newRelay(streams []net.Conn) *relay {
	r := &relay{streams: streams, free: make(chan *fileStream, len(streams))}
	for _, stream := range streams {
		onSocket(stream, func(fd int) error { return unix.SetNonblock(fd, false) })
		r.free <- &fileStream{stream, bufio.NewReader(stream), make([]byte, frameSize)}
	}
	return r
}

func onSocket(stream net.Conn, do func(fd int) error) {
	if socket, ok := stream.(syscall.Conn); ok {
		if raw, err := socket.SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { _ = do(int(fd)) })
		}
	}
}

func (r *relay) mount(share wire.Share, target string, flags uintptr) error {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	kind := unix.S_IFDIR
	if share.File {
		kind = unix.S_IFREG
	}
	options := fmt.Sprintf("fd=%d,rootmode=%o,user_id=0,group_id=0,default_permissions,allow_other,max_read=%d", fd, kind, wire.MaxFileIO)
	if err := unix.Mount("bulkhead", target, "fuse", flags|unix.MS_NODEV, options); err != nil {
		return errors.Join(err, unix.Close(fd))
	}
	m := &mounted{relay: r, share: share.Index, device: os.NewFile(uintptr(fd), "/dev/fuse")}
	m.workers.Store(1)
	go m.serve()
	return nil
}

// mounted is one share, until the kernel has let go of it.
type mounted struct {
	*relay
	share         uint32
	device        *os.File
	workers, busy atomic.Int64
}

// FUSE's opcodes that get no reply.
const opForget, opInterrupt, opBatchForget = 2, 36, 42

// opInit is the only request that many a mount ever gets.
const opInit = 26

const opGetXAttr, xattrNameAt = 22, 48

func (m *mounted) serve() {
	defer m.device.Close()
	for request := make([]byte, frameSize); ; {
		size, err := m.device.Read(request[wire.HeaderSize:])
		if errors.Is(err, unix.ENOENT) {
			continue // the request was withdrawn
		} else if err != nil {
			return
		}
		opcode := binary.NativeEndian.Uint32(request[wire.HeaderSize+4:])
		if opcode == opInterrupt {
			continue // the server never waits, so there is nothing to cut short
		}
		if opcode == opGetXAttr && size > xattrNameAt && !wire.Crosses(unix.ByteSliceToString(request[wire.HeaderSize+xattrNameAt:][:size-xattrNameAt])) {
			m.fail(request, unix.ENODATA) // as the server would; the overlay asks this of every folder
			continue
		}
		// Another worker stands by, while there is a stream for it.
		if busy := m.busy.Add(1); opcode != opInit && busy < int64(len(m.streams)) && m.workers.CompareAndSwap(busy, busy+1) {
			go m.serve()
		}
		if err := m.carry(request, size, opcode != opForget && opcode != opBatchForget); err != nil {
			m.fail(request, unix.ENOTCONN)
		}
		m.busy.Add(-1)
	}
}

func (m *mounted) fail(request []byte, errno syscall.Errno) {
	_, _ = m.device.Write(wire.ErrorReply(nil, request[wire.HeaderSize:], errno))
}

// carry sends one request and delivers its reply.
func (m *mounted) carry(request []byte, size int, answered bool) error {
	const maxTries = 20
	for tries := 1; ; tries++ {
		stream := <-m.free
		var reply []byte
		err := wire.WriteFrame(stream, m.share, request, size)
		if err == nil && answered {
			_, reply, err = wire.ReadFrame(stream.replies, stream.buf)
		}
		again := err == nil && answered && tries < maxTries && -binary.NativeEndian.Uint32(reply[4:]) == uint32(unix.ENFILE)
		if err == nil && answered && !again {
			_, _ = m.device.Write(reply) // it fails if the caller has gone
		}
		if m.free <- stream; !again {
			return err
		}
		// The server holds a descriptor for each file that the kernel remembers, and has run out.
		go forgetFiles()
		time.Sleep(100 * time.Millisecond)
	}
}

var forgetting sync.Mutex

func forgetFiles() {
	if forgetting.TryLock() {
		defer forgetting.Unlock()
		if os.Getpid() == 1 { // the whole kernel is the agent's
			_ = os.WriteFile("/proc/sys/vm/drop_caches", []byte("2"), 0)
		}
	}
}

func (r *relay) close() {
	for _, stream := range r.streams {
		// Close alone would wait for a thread that is blocked on it.
		onSocket(stream, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_RDWR) })
		_ = stream.Close()
	}
}
