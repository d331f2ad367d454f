package fileserver

import (
	"errors"
	"strings"
	"syscall"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

func (t *tree) GetAttr(_ <-chan struct{}, in *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	return t.describe(t.node(in.NodeId), out)
}

func (t *tree) describe(n *node, out *fuse.AttrOut) fuse.Status {
	st, err := stat(n.fd)
	if err == nil {
		out.Attr = t.attr(&st)
		out.SetTimeout(t.timeout())
	}
	return fuse.ToStatus(err)
}

//nolint:gosec // FUSE's fields are unsigned, and carry the same bits.
func (t *tree) SetAttr(_ <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	n := t.node(in.NodeId)
	has := func(bits uint32) bool { return in.Valid&bits != 0 }
	owner := func(bit, id uint32) int {
		if has(bit) {
			return int(id)
		}
		return -1
	}
	moment := func(bit, nowBit uint32, seconds uint64, nanos uint32) unix.Timespec {
		switch {
		case has(nowBit):
			return unix.Timespec{Nsec: unix.UTIME_NOW}
		case has(bit):
			return unix.Timespec{Sec: int64(seconds), Nsec: int64(nanos)}
		}
		return unix.Timespec{Nsec: unix.UTIME_OMIT}
	}
	var err error
	if has(fuse.FATTR_UID | fuse.FATTR_GID) {
		err = unix.Fchownat(n.fd, "", owner(fuse.FATTR_UID, in.Uid), owner(fuse.FATTR_GID, in.Gid), unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW)
	}
	if err == nil && has(fuse.FATTR_MODE) && n.kind != unix.S_IFLNK {
		err = unix.Chmod(t.path(n), in.Mode&permissionBits)
	}
	if err == nil && has(fuse.FATTR_SIZE) {
		err = unix.Truncate(t.path(n), int64(in.Size))
	}
	if err == nil && has(fuse.FATTR_ATIME|fuse.FATTR_MTIME|fuse.FATTR_ATIME_NOW|fuse.FATTR_MTIME_NOW) {
		err = unix.UtimesNanoAt(unix.AT_FDCWD, t.path(n), []unix.Timespec{
			moment(fuse.FATTR_ATIME, fuse.FATTR_ATIME_NOW, in.Atime, in.Atimensec),
			moment(fuse.FATTR_MTIME, fuse.FATTR_MTIME_NOW, in.Mtime, in.Mtimensec),
		}, 0)
	}
	if err != nil {
		return fuse.ToStatus(err)
	}
	return t.describe(n, out)
}

func (t *tree) StatFs(_ <-chan struct{}, in *fuse.InHeader, out *fuse.StatfsOut) fuse.Status {
	var st syscall.Statfs_t
	err := syscall.Fstatfs(t.node(in.NodeId).fd, &st)
	out.FromStatfsT(&st)
	return fuse.ToStatus(err)
}

//nolint:gosec // An attribute has at most 64 KiB.
func (t *tree) GetXAttr(_ <-chan struct{}, in *fuse.InHeader, name string, value []byte) (uint32, fuse.Status) {
	if !wire.Crosses(name) {
		return 0, fuse.ENODATA
	}
	size, err := unix.Getxattr(t.path(t.node(in.NodeId)), name, value)
	if errors.Is(err, unix.ENOTSUP) {
		err = unix.ENODATA // the guest asks every file for its ACL
	}
	return uint32(max(size, 0)), fuse.ToStatus(err)
}

//nolint:gosec // A list has at most 64 KiB.
func (t *tree) ListXAttr(_ <-chan struct{}, in *fuse.InHeader, list []byte) (uint32, fuse.Status) {
	all := make([]byte, 64<<10)
	size, err := unix.Listxattr(t.path(t.node(in.NodeId)), all)
	if err != nil {
		return 0, fuse.ToStatus(err)
	}
	var shown []byte
	for name := range strings.SplitSeq(string(all[:size]), "\x00") {
		if wire.Crosses(name) {
			shown = append(append(shown, name...), 0)
		}
	}
	if copy(list, shown) < len(shown) {
		return uint32(len(shown)), fuse.ERANGE
	}
	return uint32(len(shown)), fuse.OK
}

func (t *tree) SetXAttr(_ <-chan struct{}, in *fuse.SetXAttrIn, name string, value []byte) fuse.Status {
	if !wire.Crosses(name) {
		return fuse.ENOTSUP
	}
	return fuse.ToStatus(unix.Setxattr(t.path(t.node(in.NodeId)), name, value, int(in.Flags)))
}

func (t *tree) RemoveXAttr(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	if !wire.Crosses(name) {
		return fuse.ENOTSUP
	}
	return fuse.ToStatus(unix.Removexattr(t.path(t.node(in.NodeId)), name))
}
