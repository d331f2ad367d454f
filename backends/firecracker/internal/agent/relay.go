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

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
)

// relay forwards the guest kernel's FUSE requests to one file server, each on whichever stream is idle, and delivers the
// replies. One thread handles a request from start to end with blocking system calls, because every switch between
// threads would add to the latency of every file operation.
type relay struct {
	streams []net.Conn
	idle    chan *fileStream
}

type fileStream struct {
	io.Writer
	replies  *bufio.Reader
	replyBuf []byte
}

const frameSize = protocol.HeaderSize + protocol.MaxFileMessage

func newRelay(streams []net.Conn) *relay {
	r := &relay{streams: streams, idle: make(chan *fileStream, len(streams))}
	for _, stream := range streams {
		withSocketFD(stream, func(fd int) { _ = unix.SetNonblock(fd, false) })
		r.idle <- &fileStream{Writer: stream, replies: bufio.NewReader(stream), replyBuf: make([]byte, frameSize)}
	}
	return r
}

func (r *relay) close() {
	for _, stream := range r.streams {
		// Close waits for a thread that is blocked in read(2) on the socket, and shutdown(2) wakes that thread.
		withSocketFD(stream, func(fd int) { _ = unix.Shutdown(fd, unix.SHUT_RDWR) })
		_ = stream.Close()
	}
}

// withSocketFD calls do with the stream's descriptor, if it has one that is still open.
func withSocketFD(stream net.Conn, do func(fd int)) {
	socket, ok := stream.(syscall.Conn)
	if !ok {
		return
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) { do(int(fd)) })
}

// mount mounts a share at target, and serves it until the kernel has released the mount.
func (r *relay) mount(share protocol.Share, target string, flags uintptr) error {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	rootMode := unix.S_IFDIR
	if share.File {
		rootMode = unix.S_IFREG
	}
	options := fmt.Sprintf("fd=%d,rootmode=%o,user_id=0,group_id=0,default_permissions,allow_other,max_read=%d",
		fd, rootMode, protocol.MaxFileIO)
	if err := unix.Mount("bulkhead", target, "fuse", flags|unix.MS_NODEV, options); err != nil {
		_ = unix.Close(fd)
		return err
	}

	m := &fuseMount{relay: r, share: share.Index, device: os.NewFile(uintptr(fd), "/dev/fuse")}
	m.workers.Store(1)
	go m.serve()
	return nil
}

// fuseMount is the FUSE connection of one mounted share.
type fuseMount struct {
	relay  *relay
	share  uint32
	device *os.File
	// workers counts the goroutines that run serve, and busy those of them that are handling a request.
	workers, busy atomic.Int64
}

// These are values of enum fuse_opcode in the kernel's include/uapi/linux/fuse.h.
const (
	opForget      = 2
	opGetXAttr    = 22
	opInit        = 26
	opInterrupt   = 36
	opBatchForget = 42
)

// serve is one worker. It handles requests until the share is unmounted.
func (m *fuseMount) serve() {
	defer m.device.Close()
	frame := make([]byte, frameSize)
	for {
		size, err := m.device.Read(frame[protocol.HeaderSize:])
		if errors.Is(err, unix.ENOENT) {
			// The request was interrupted before it could be read.
			continue
		}
		if err != nil {
			return
		}

		request := frame[protocol.HeaderSize:][:size]
		opcode := binary.NativeEndian.Uint32(request[4:])
		if opcode == opInterrupt {
			// The server never blocks, so there is nothing to interrupt.
			continue
		}
		if opcode == opGetXAttr && namesForbiddenXattr(request) {
			// The server would answer the same. overlayfs asks this of every directory, so the round trip is saved.
			m.fail(request, unix.ENODATA)
			continue
		}

		busy := m.busy.Add(1)
		// Many mounts get no request other than INIT, and need no second worker.
		if opcode != opInit {
			m.ensureSpareWorker(busy)
		}
		wantsReply := opcode != opForget && opcode != opBatchForget
		if err := m.forward(frame, size, wantsReply); err != nil {
			m.fail(request, unix.ENOTCONN)
		}
		m.busy.Add(-1)
	}
}

// ensureSpareWorker starts another worker if all of them are busy and there is a stream for one more.
func (m *fuseMount) ensureSpareWorker(busy int64) {
	if busy >= int64(len(m.relay.streams)) {
		return
	}
	allBusy := m.workers.CompareAndSwap(busy, busy+1)
	if allBusy {
		go m.serve()
	}
}

// namesForbiddenXattr reports whether a GETXATTR request is for an attribute that the server does not show.
func namesForbiddenXattr(request []byte) bool {
	const nameOffset = 48 // The name follows struct fuse_in_header and struct fuse_getxattr_in.
	return len(request) > nameOffset && !protocol.XattrAllowed(unix.ByteSliceToString(request[nameOffset:]))
}

func (m *fuseMount) fail(request []byte, errno syscall.Errno) {
	_, _ = m.device.Write(protocol.ErrorReply(nil, request, errno))
}

// forward sends the request in frame to the server, and delivers the reply.
//
// The server holds a descriptor for each inode in the guest's cache, and answers ENFILE when it has run out. forward
// then has the kernel drop its caches, and sends the request again.
func (m *fuseMount) forward(frame []byte, size int, wantsReply bool) error {
	const maxTries = 20
	for try := 1; ; try++ {
		retry, err := m.forwardOnce(frame, size, wantsReply, try < maxTries)
		if !retry {
			return err
		}
		go dropInodeCaches()
		time.Sleep(100 * time.Millisecond)
	}
}

// forwardOnce makes one attempt. If mayRetry is set, it holds back a reply of ENFILE, and returns true.
func (m *fuseMount) forwardOnce(frame []byte, size int, wantsReply, mayRetry bool) (retry bool, err error) {
	// The reply is in the stream's buffer, so the stream stays taken until the reply has been delivered.
	stream := <-m.relay.idle
	defer func() { m.relay.idle <- stream }()

	if err := protocol.WriteFrame(stream, m.share, frame, size); err != nil {
		return false, err
	}
	if !wantsReply {
		return false, nil
	}
	_, reply, err := protocol.ReadFrame(stream.replies, stream.replyBuf)
	if err != nil {
		return false, err
	}

	errno := -binary.NativeEndian.Uint32(reply[4:])
	if mayRetry && errno == uint32(unix.ENFILE) {
		return true, nil
	}
	// This fails if the process that made the request has gone.
	_, _ = m.device.Write(reply)
	return false, nil
}

// dropCachesLock lets one goroutine at a time drop the kernel's caches, which all containers share.
var dropCachesLock sync.Mutex

// dropInodeCaches has the kernel evict unused dentries and inodes, for which it sends FORGET requests.
func dropInodeCaches() {
	if !dropCachesLock.TryLock() {
		return
	}
	defer dropCachesLock.Unlock()

	// The setting acts on the whole kernel, which is the agent's own only if the agent is PID 1.
	if os.Getpid() == 1 {
		_ = os.WriteFile("/proc/sys/vm/drop_caches", []byte("2"), 0)
	}
}
