// Package fileserver serves trees of the node's files to a guest, as FUSE.
//
// The guest is hostile. It names a file only by a number that this server gave
// it, or by one name in such a folder; no symlink is ever followed, and only
// regular files and folders are ever opened. Permissions are the guest kernel's
// to check: its root may do with a share whatever the share's mount allows.
package fileserver

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"log"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

// Share is one tree to serve.
type Share struct {
	// Root is an O_PATH descriptor of a folder or a regular file.
	Root int
	// Static says that the tree does not change, so the guest may cache it for good.
	Static bool
	// Quota is set for the share that a writable layer is written back to. It is how many bytes the guest may add.
	// A share that has none and is not static is a bind mount.
	Quota int64
}

// Server serves some shares over any number of streams.
type Server struct {
	// Each share has a tree, and a decoder in front of it.
	trees    []*tree
	decoders []*fuse.ProtocolServer
	// closing is held to close a descriptor, and shared to use one. Otherwise a
	// guest could have one closed, and its number reused, in the middle of a request.
	closing sync.RWMutex

	// quotas is nil for each share that has none.
	quotas       []*quota
	progress     atomic.Uint64
	bindsRevoked atomic.Bool
}

// New returns a Server that holds at most maxOpen descriptors for the guest.
// fdDir is the path of /proc/self/fd, with its slash, through which it reopens them.
func New(shares []Share, fdDir string, maxOpen int) (*Server, error) {
	s := &Server{}
	budget := &budget{}
	budget.left.Store(int64(maxOpen))
	for _, share := range shares {
		tree, err := newTree(share, fdDir, budget)
		if err != nil {
			return nil, err
		}
		s.trees = append(s.trees, tree)
		s.quotas = append(s.quotas, newQuota(share.Quota))
		s.decoders = append(s.decoders, fuse.NewProtocolServer(tree, &fuse.MountOptions{
			MaxWrite:             wire.MaxFileIO,
			MaxBackground:        8,
			EnableAcl:            true,
			EnableSymlinkCaching: share.Static,
			// A listing would hold a descriptor for each name in it.
			DisabledCapabilities: fuse.CAP_READDIRPLUS | fuse.CAP_PASSTHROUGH | fuse.CAP_ALLOW_IDMAP,
			Logger:               log.New(io.Discard, "", 0),
		}))
	}
	return s, nil
}

// Serve answers one stream's requests in turn, until it ends or breaks the
// protocol. It reads no request before it has sent the last reply, so a flood
// costs two buffers and no more.
func (s *Server) Serve(stream io.ReadWriter) error {
	in, out := make([]byte, wire.HeaderSize+wire.MaxFileMessage), make([]byte, wire.HeaderSize+wire.MaxFileMessage)
	for requests := bufio.NewReader(stream); ; {
		share, request, err := wire.ReadFrame(requests, in)
		if err != nil {
			return err
		}
		size, err := s.handle(share, request, out[wire.HeaderSize:])
		if err == nil && size > 0 {
			err = wire.WriteFrame(stream, share, out, size)
		}
		if err != nil {
			return err
		}
	}
}

// FUSE's header sizes, and the opcodes that matter here.
const (
	inHeaderSize, outHeaderSize = 40, 16

	opForget, opRelease, opInit, opReleaseDir, opIoctl, opBatchForget = 2, 18, 26, 29, 39, 42
)

// served has the opcodes that reach the decoder. The guest keeps locks to itself.
var served = map[uint32]string{
	1: "LOOKUP", opForget: "FORGET", 3: "GETATTR", 4: "SETATTR", 5: "READLINK", 6: "SYMLINK", 8: "MKNOD", 9: "MKDIR",
	10: "UNLINK", 11: "RMDIR", 12: "RENAME", 13: "LINK", 14: "OPEN", 15: "READ", 16: "WRITE", 17: "STATFS", opRelease: "RELEASE",
	20: "FSYNC", 21: "SETXATTR", 22: "GETXATTR", 23: "LISTXATTR", 24: "REMOVEXATTR", opInit: "INIT", 27: "OPENDIR", 28: "READDIR",
	opReleaseDir: "RELEASEDIR", 30: "FSYNCDIR", 35: "CREATE", opBatchForget: "BATCH_FORGET", 43: "FALLOCATE", 45: "RENAME2",
	46: "LSEEK", 51: "TMPFILE",
}

var errMalformed = errors.New("malformed request")

// handle returns the size of the reply, which is zero if there is none.
func (s *Server) handle(share uint32, request, reply []byte) (int, error) {
	if int64(share) >= int64(len(s.trees)) || len(request) < inHeaderSize || int64(binary.NativeEndian.Uint32(request)) != int64(len(request)) {
		return 0, errMalformed
	}
	quota := s.quotas[share]
	if quota != nil && !quota.take(diskCost(request)) {
		return len(wire.ErrorReply(reply[:0], request, syscall.ENOSPC)), nil
	}
	isBind := quota == nil && !s.trees[share].static
	switch opcode := binary.NativeEndian.Uint32(request[4:]); {
	case isBind && s.bindsRevoked.Load() && !allowedAfterRevoke(opcode):
		return len(wire.ErrorReply(reply[:0], request, syscall.EIO)), nil
	case opcode == opIoctl:
		return len(wire.ErrorReply(reply[:0], request, syscall.ENOTTY)), nil
	case served[opcode] == "":
		return len(wire.ErrorReply(reply[:0], request, syscall.ENOSYS)), nil
	case opcode == opForget || opcode == opBatchForget || opcode == opRelease || opcode == opReleaseDir || opcode == opInit:
		s.closing.Lock()
		defer s.closing.Unlock()
	default:
		s.closing.RLock()
		defer s.closing.RUnlock()
	}
	size, status := s.decoders[share].HandleRequest([][]byte{request}, [][]byte{reply})
	if !status.Ok() {
		return len(wire.ErrorReply(reply[:0], request, syscall.EIO)), nil
	}
	if size >= outHeaderSize {
		// After an error go-fuse counts a payload that its header leaves out.
		size = min(size, int(binary.NativeEndian.Uint32(reply)))
		succeeded := binary.NativeEndian.Uint32(reply[4:]) == 0
		if quota != nil && succeeded && isProgress(request) {
			s.progress.Add(1)
		}
	}
	return size, nil
}
