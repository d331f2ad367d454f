package fileserver

import (
	"encoding/binary"
	"io"
	"math"
	"sync/atomic"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

// What a request is charged against a share's quota. It follows what the same file takes on the guest's ext4 disk, so
// a layer that fitted there fits in a quota of that disk's size.
const (
	blockSize = 4096
	inodeSize = 256
)

// quota is how many more bytes the guest may add to a share. Removing a file gives none back.
type quota struct{ left atomic.Int64 }

// newQuota returns nil for a size of zero.
func newQuota(size int64) *quota {
	if size == 0 {
		return nil
	}
	q := &quota{}
	q.left.Store(size)
	return q
}

// take charges for a request, and reports whether that was within the quota.
func (q *quota) take(cost int64) bool {
	for {
		left := q.left.Load()
		if cost > left {
			return false
		}
		if q.left.CompareAndSwap(left, left-cost) {
			return true
		}
	}
}

// diskCost returns the space that a request can take on the host.
func diskCost(request []byte) int64 {
	const writeInSize = 40 // struct fuse_write_in, which precedes the data
	body := request[inHeaderSize:]
	switch served[binary.NativeEndian.Uint32(request[4:])] {
	case "WRITE":
		data := int64(max(len(body)-writeInSize, 1))
		return (data + blockSize - 1) / blockSize * blockSize
	case "MKDIR":
		return blockSize
	case "CREATE", "MKNOD", "SYMLINK", "LINK", "TMPFILE", "SETXATTR", "RENAME", "RENAME2":
		return int64(max(len(body), inodeSize))
	case "FALLOCATE":
		return math.MaxInt64 // A write-back never preallocates.
	}
	return 0
}

// isProgress reports whether a request that succeeded has brought a write-back closer to its end. Those that a guest
// could repeat for ever without using up its quota, such as reads and changes of mode, have not.
func isProgress(request []byte) bool {
	name := served[binary.NativeEndian.Uint32(request[4:])]
	return name == "UNLINK" || name == "RMDIR" || diskCost(request) > 0
}

// allowedAfterRevoke reports whether the guest's kernel may need a request in order to unmount a share.
func allowedAfterRevoke(opcode uint32) bool {
	switch served[opcode] {
	case "FORGET", "BATCH_FORGET", "RELEASE", "RELEASEDIR", "GETATTR", "STATFS":
		return true
	}
	return false
}

// ServeControl answers the shim's requests until the socket is closed. The progress that it reports is the number of
// changes that the guest has made to the shares that have a quota.
func (s *Server) ServeControl(socket io.ReadWriter) error {
	request := make([]byte, 1)
	for {
		if _, err := io.ReadFull(socket, request); err != nil {
			return err
		}
		if request[0] == wire.ControlRevokeBinds {
			s.bindsRevoked.Store(true)
		}
		if err := binary.Write(socket, binary.LittleEndian, s.progress.Load()); err != nil {
			return err
		}
	}
}
