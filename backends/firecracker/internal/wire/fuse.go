package wire

import (
	"encoding/binary"
	"strings"
	"syscall"
)

// Crosses reports whether the guest may see and set an extended attribute.
// The others steer the node's overlayfs and its security modules.
func Crosses(name string) bool {
	return strings.HasPrefix(name, "user.") && !strings.HasPrefix(name, "user.overlay.") ||
		name == "security.capability" || name == "system.posix_acl_access" || name == "system.posix_acl_default"
}

// ErrorReply appends to buf the FUSE message that fails a request.
func ErrorReply(buf, request []byte, errno syscall.Errno) []byte {
	const size = 16
	buf = binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(buf, size), -uint32(errno)) //nolint:gosec // FUSE negates it.
	return append(buf, request[8:16]...)                                                                // the request's number
}
