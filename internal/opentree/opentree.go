// Package opentree makes bind mounts with the kernel's new mount API: open_tree(2) clones a mount, mount_setattr(2)
// restricts the clone, and move_mount(2) attaches it.
//
// Unlike mount(2) with MS_BIND, this takes a descriptor as the source, works across a change of root, and restricts the
// mount before any path leads to it. All of it needs CAP_SYS_ADMIN.
package opentree

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Tree is a clone of a mount. Until it is attached it has no parent, so ".." at its root leads nowhere else.
type Tree struct {
	file *os.File
	// recursive is AT_RECURSIVE if the clone includes submounts, and otherwise zero.
	recursive uint
}

// Clone clones the mount at path, following symlinks. With recursive it includes the submounts, as rbind does.
func Clone(path string, recursive bool) (*Tree, error) {
	tree, err := clone(unix.AT_FDCWD, path, 0, recursive)
	if err != nil {
		return nil, fmt.Errorf("open_tree %s: %w", path, err)
	}
	return tree, nil
}

// CloneFD is like Clone for an open file or directory. An O_PATH descriptor will do.
func CloneFD(fd int, recursive bool) (*Tree, error) {
	tree, err := clone(fd, "", unix.AT_EMPTY_PATH, recursive)
	if err != nil {
		return nil, fmt.Errorf("open_tree: %w", err)
	}
	return tree, nil
}

// Open opens the mount at path itself, and makes no clone.
func Open(path string) (*Tree, error) {
	file, err := os.OpenFile(path, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	return &Tree{file: file, recursive: unix.AT_RECURSIVE}, nil
}

// Dup returns the tree that another process has cloned, and passed on as fd. It leaves fd open.
func Dup(fd int) (*Tree, error) {
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("fcntl", err)
	}
	return &Tree{file: os.NewFile(uintptr(duplicate), "tree"), recursive: unix.AT_RECURSIVE}, nil
}

func clone(dirFD int, path string, flags uint, recursive bool) (*Tree, error) {
	tree := &Tree{}
	if recursive {
		tree.recursive = unix.AT_RECURSIVE
	}

	fd, err := unix.OpenTree(dirFD, path, flags|tree.recursive|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return nil, err
	}
	tree.file = os.NewFile(uintptr(fd), path)
	return tree, nil
}

// Restrictions are what Restrict sets in addition to nosuid, nodev and noexec.
type Restrictions struct {
	// ReadOnly makes the mounts read-only.
	ReadOnly bool
	// Private sets MS_PRIVATE, so that no mount or unmount propagates to or from the source.
	Private bool
}

// Restrict makes every mount in the tree nosuid, nodev and noexec, and applies extra.
func (t *Tree) Restrict(extra Restrictions) error {
	attr := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOEXEC}
	if extra.ReadOnly {
		attr.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	if extra.Private {
		attr.Propagation = unix.MS_PRIVATE
	}
	return t.setAttr(attr)
}

// RestrictToCode makes the mounts read-only, nosuid and nodev, and lets their files be executed even if the source is noexec.
func (t *Tree) RestrictToCode() error {
	return t.setAttr(&unix.MountAttr{
		Attr_set: unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV,
		Attr_clr: unix.MOUNT_ATTR_NOEXEC,
	})
}

// SetReadOnly makes every mount in the tree read-only.
func (t *Tree) SetReadOnly() error {
	return t.setAttr(&unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
}

// SetPropagation makes every mount in the tree MS_PRIVATE, MS_SLAVE or MS_SHARED.
func (t *Tree) SetPropagation(propagation uint64) error {
	return t.setAttr(&unix.MountAttr{Propagation: propagation})
}

func (t *Tree) setAttr(attr *unix.MountAttr) error {
	if err := unix.MountSetattr(int(t.file.Fd()), "", unix.AT_EMPTY_PATH|t.recursive, attr); err != nil {
		return fmt.Errorf("mount_setattr, which needs Linux 5.12: %w", err)
	}
	return nil
}

// Attach mounts the tree on target. It does not follow a symlink in target's last component.
func (t *Tree) Attach(target string) error { return t.attach(unix.AT_FDCWD, target, 0) }

// AttachFollow is like Attach, but follows a symlink in target's last component.
func (t *Tree) AttachFollow(target string) error {
	return t.attach(unix.AT_FDCWD, target, unix.MOVE_MOUNT_T_SYMLINKS)
}

// AttachOn mounts the tree on an open file or directory. An O_PATH descriptor will do.
func (t *Tree) AttachOn(target *os.File) error {
	return t.attach(int(target.Fd()), "", unix.MOVE_MOUNT_T_EMPTY_PATH)
}

// AttachNew creates a directory or a file at target, whichever the tree needs, and mounts the tree on it.
func (t *Tree) AttachNew(target string) error {
	info, err := t.file.Stat()
	if err != nil {
		return err
	}
	if info.IsDir() {
		err = unix.Mkdir(target, 0o700)
	} else {
		err = unix.Mknod(target, unix.S_IFREG|0o600, 0)
	}
	if err != nil {
		return fmt.Errorf("make %s: %w", target, err)
	}
	return t.Attach(target)
}

func (t *Tree) attach(dirFD int, target string, flags int) error {
	if err := unix.MoveMount(int(t.file.Fd()), "", dirFD, target, flags|unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return fmt.Errorf("move_mount: %w", err)
	}
	return nil
}

// File returns the tree's O_PATH descriptor, for fstat(2) or for another process. Closing it is the same as Close.
func (t *Tree) File() *os.File { return t.file }

// Close releases the descriptor. An attached tree stays mounted. The kernel unmounts any other at its last close.
func (t *Tree) Close() error { return t.file.Close() }
