package fileserver

import "encoding/binary"

// These are the sizes of struct fuse_in_header and struct fuse_out_header.
const (
	inHeaderSize  = 40
	outHeaderSize = 16
)

// These are values of enum fuse_opcode in the kernel's include/uapi/linux/fuse.h.
const (
	opLookup      = 1
	opForget      = 2
	opGetAttr     = 3
	opSetAttr     = 4
	opReadlink    = 5
	opSymlink     = 6
	opMknod       = 8
	opMkdir       = 9
	opUnlink      = 10
	opRmdir       = 11
	opRename      = 12
	opLink        = 13
	opOpen        = 14
	opRead        = 15
	opWrite       = 16
	opStatFs      = 17
	opRelease     = 18
	opFsync       = 20
	opSetXAttr    = 21
	opGetXAttr    = 22
	opListXAttr   = 23
	opRemoveXAttr = 24
	opInit        = 26
	opOpenDir     = 27
	opReadDir     = 28
	opReleaseDir  = 29
	opFsyncDir    = 30
	opCreate      = 35
	opIoctl       = 39
	opBatchForget = 42
	opFallocate   = 43
	opRename2     = 45
	opLseek       = 46
	opTmpfile     = 51
)

// isSupported reports whether requests with an opcode may reach the decoder. The opcodes for file locks may not, so the
// guest's kernel handles locks locally.
func isSupported(opcode uint32) bool {
	switch opcode {
	case opInit, opStatFs, opLookup, opForget, opBatchForget,
		opGetAttr, opSetAttr, opSetXAttr, opGetXAttr, opListXAttr, opRemoveXAttr,
		opReadlink, opSymlink, opMknod, opMkdir, opUnlink, opRmdir, opRename, opRename2, opLink,
		opOpen, opCreate, opTmpfile, opRead, opWrite, opLseek, opFallocate, opFsync, opRelease,
		opOpenDir, opReadDir, opFsyncDir, opReleaseDir:
		return true
	}
	return false
}

// hasValidHeader reports whether a request starts with a whole header that states the request's true length.
func hasValidHeader(request []byte) bool {
	return len(request) >= inHeaderSize && int64(binary.NativeEndian.Uint32(request)) == int64(len(request))
}

func opcodeOf(request []byte) uint32 {
	return binary.NativeEndian.Uint32(request[4:])
}
