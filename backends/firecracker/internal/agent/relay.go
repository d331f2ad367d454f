package agent

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

// relay carries the guest kernel's FUSE requests to one file server, each on
// whichever stream is free, and the replies back.
type relay struct {
	streams []net.Conn
	free    chan net.Conn
	devices []*os.File
}

var buffers = sync.Pool{New: func() any { return new([wire.HeaderSize + wire.MaxFileMessage]byte) }}

func buffer() *[wire.HeaderSize + wire.MaxFileMessage]byte {
	return buffers.Get().(*[wire.HeaderSize + wire.MaxFileMessage]byte)
}

func newRelay(streams []net.Conn) *relay {
	r := &relay{streams: streams, free: make(chan net.Conn, len(streams))}
	for _, stream := range streams {
		r.free <- stream
	}
	return r
}

func (r *relay) mount(share wire.Share, target string) error {
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	kind := unix.S_IFDIR
	if share.File {
		kind = unix.S_IFREG
	}
	options := fmt.Sprintf("fd=%d,rootmode=%o,user_id=0,group_id=0,default_permissions,allow_other,max_read=%d", fd, kind, wire.MaxFileIO)
	if err := unix.Mount("bulkhead", target, "fuse", unix.MS_NODEV, options); err != nil {
		return errors.Join(err, unix.Close(fd))
	}
	// It can be polled only once it is mounted.
	device := os.NewFile(uintptr(fd), "/dev/fuse")
	r.devices = append(r.devices, device)
	go r.serve(share.Index, device)
	return nil
}

// FUSE's opcodes that get no reply.
const opForget, opInterrupt, opBatchForget = 2, 36, 42

func (r *relay) serve(share uint32, device *os.File) {
	for {
		request := buffer()
		size, err := device.Read(request[wire.HeaderSize:])
		if errors.Is(err, unix.ENOENT) {
			continue // the request was withdrawn
		} else if err != nil {
			return
		}
		opcode := binary.NativeEndian.Uint32(request[wire.HeaderSize+4:])
		if opcode == opInterrupt {
			continue // the server never waits, so there is nothing to cut short
		}
		stream := <-r.free
		go func() {
			defer buffers.Put(request)
			if err := r.carry(stream, share, request[:], size, device, opcode != opForget && opcode != opBatchForget); err != nil {
				// Closing the device fails every request, where they would otherwise hang.
				_ = device.Close()
			}
		}()
	}
}

// carry sends one request and delivers its reply. It frees the stream.
func (r *relay) carry(stream net.Conn, share uint32, request []byte, size int, device *os.File, answered bool) error {
	buf := buffer()
	defer buffers.Put(buf)
	for tries := 0; ; tries++ {
		var reply []byte
		err := wire.WriteFrame(stream, share, request, size)
		if err == nil && answered {
			_, reply, err = wire.ReadFrame(stream, buf[:])
		}
		if r.free <- stream; err != nil || !answered {
			return err
		}
		const maxTries = 20
		if -binary.NativeEndian.Uint32(reply[4:]) != uint32(unix.ENFILE) || tries == maxTries {
			_, _ = device.Write(reply) // it fails if the caller has gone
			return nil
		}
		// The server holds a descriptor for each file that the kernel remembers, and has run out.
		go forgetFiles()
		time.Sleep(100 * time.Millisecond)
		stream = <-r.free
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
	for _, device := range r.devices {
		_ = device.Close()
	}
	for _, stream := range r.streams {
		_ = stream.Close()
	}
}
