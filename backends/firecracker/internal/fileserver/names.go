package fileserver

import (
	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
)

const permissionBits = 0o7777

// own gives a new file to the user who made it, as the guest's kernel would have.
func (t *tree) own(in *fuse.InHeader, mode uint32, out *fuse.EntryOut, made fuse.Status) fuse.Status {
	if !made.Ok() {
		return made
	}
	n, gid := t.node(out.NodeId), in.Gid
	if parent, err := stat(t.node(in.NodeId).fd); err == nil && parent.Mode&unix.S_ISGID != 0 {
		gid = parent.Gid
	}
	if out.Uid == in.Uid && out.Gid == gid {
		return fuse.OK
	}
	// Some filesystems have no owners, and the file is there by now.
	_ = unix.Fchownat(n.fd, "", int(in.Uid), int(gid), unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW)
	if n.kind == unix.S_IFREG && mode&(unix.S_ISUID|unix.S_ISGID) != 0 {
		_ = unix.Chmod(t.path(n), mode&permissionBits) // chown has cleared them
	}
	if st, err := stat(n.fd); err == nil {
		out.Attr = t.attr(&st)
	}
	return fuse.OK
}

func (t *tree) Mkdir(_ <-chan struct{}, in *fuse.MkdirIn, name string, out *fuse.EntryOut) fuse.Status {
	return t.own(&in.InHeader, 0, out, t.add(in.NodeId, name, out, func(dir int) error { return unix.Mkdirat(dir, name, in.Mode&permissionBits) }))
}

func (t *tree) Mknod(_ <-chan struct{}, in *fuse.MknodIn, name string, out *fuse.EntryOut) fuse.Status {
	if kind := in.Mode & unix.S_IFMT; kind != unix.S_IFREG && kind != unix.S_IFIFO && kind != unix.S_IFSOCK {
		return fuse.EPERM
	}
	return t.own(&in.InHeader, in.Mode, out, t.add(in.NodeId, name, out, func(dir int) error { return unix.Mknodat(dir, name, in.Mode, 0) }))
}

func (t *tree) Symlink(_ <-chan struct{}, in *fuse.InHeader, target, name string, out *fuse.EntryOut) fuse.Status {
	return t.own(in, 0, out, t.add(in.NodeId, name, out, func(dir int) error { return unix.Symlinkat(target, dir, name) }))
}

func (t *tree) Link(_ <-chan struct{}, in *fuse.LinkIn, name string, out *fuse.EntryOut) fuse.Status {
	return t.add(in.NodeId, name, out, func(dir int) error {
		return unix.Linkat(unix.AT_FDCWD, t.path(t.node(in.Oldnodeid)), dir, name, unix.AT_SYMLINK_FOLLOW)
	})
}

func (t *tree) Readlink(_ <-chan struct{}, in *fuse.InHeader) ([]byte, fuse.Status) {
	target := make([]byte, unix.PathMax)
	size, err := unix.Readlinkat(t.node(in.NodeId).fd, "", target)
	return target[:max(size, 0)], fuse.ToStatus(err)
}

func (t *tree) remove(folder uint64, name string, flags int) fuse.Status {
	dir, status := t.child(folder, name)
	if !status.Ok() {
		return status
	}
	return fuse.ToStatus(unix.Unlinkat(dir, name, flags))
}

func (t *tree) Unlink(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return t.remove(in.NodeId, name, 0)
}

func (t *tree) Rmdir(_ <-chan struct{}, in *fuse.InHeader, name string) fuse.Status {
	return t.remove(in.NodeId, name, unix.AT_REMOVEDIR)
}

func (t *tree) Rename(_ <-chan struct{}, in *fuse.RenameIn, oldName, newName string) fuse.Status {
	oldDir, oldStatus := t.child(in.NodeId, oldName)
	newDir, newStatus := t.child(in.Newdir, newName)
	// A whiteout is a device node.
	if !oldStatus.Ok() || !newStatus.Ok() || in.Flags&^(unix.RENAME_NOREPLACE|unix.RENAME_EXCHANGE) != 0 {
		return fuse.EINVAL
	}
	return fuse.ToStatus(unix.Renameat2(oldDir, oldName, newDir, newName, uint(in.Flags)))
}
