package runner

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/orders"
)

// The jail has the container's files, the module's cached code, and orders.Fresh.
const containerDir, cachedDir = "/container", "/cached"

const (
	inert     = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	maxModule = 512 << 20
)

// clone returns a detached copy of the mount at path, on which only data can be read.
func clone(path string, recursive, readOnly bool) (int, error) {
	var depth uint
	if recursive {
		depth = unix.AT_RECURSIVE
	}
	fd, err := unix.OpenTree(unix.AT_FDCWD, path, unix.OPEN_TREE_CLONE|depth)
	if err != nil {
		return 0, fmt.Errorf("open_tree %s: %w", path, err)
	}
	attrs := &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOEXEC}
	if readOnly {
		attrs.Attr_set |= unix.MOUNT_ATTR_RDONLY
	}
	if err := unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|depth, attrs); err != nil {
		return 0, fmt.Errorf("mount_setattr, which needs Linux 5.12: %w", err)
	}
	return fd, nil
}

// attach mounts a tree, and closes it.
func attach(tree int, path string) error {
	defer unix.Close(tree)
	return unix.MoveMount(tree, "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_SYMLINKS)
}

// assemble mounts the container's files on a tmpfs over o.Scratch, and reads the module from them.
func assemble(o *orders.Orders) (code []byte, err error) {
	unix.Umask(0)
	if err := unix.Mount("", "/", "", unix.MS_PRIVATE|unix.MS_REC, ""); err != nil {
		return nil, err
	}
	root, err := clone(o.Root.Path, true, false)
	if err != nil {
		return nil, err
	}
	trees := make([]int, len(o.Mounts))
	for i, m := range o.Mounts {
		if m.Source != "" {
			if trees[i], err = clone(m.Source, m.Recursive, m.ReadOnly); err != nil {
				return nil, err
			}
		}
	}
	node, err := unix.Open("/", unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(node)
	err = inOrder(
		func() error { return unix.Mount("tmpfs", o.Scratch, "tmpfs", inert, "mode=755,size=1g") },
		func() error { return unix.Mkdir(o.Scratch+containerDir, 0o755) },
		func() error { return attach(root, o.Scratch+containerDir) },
		// From here on no symlink of the image can lead to the node, and there is no /proc to lead there either.
		func() error { return enter(o.Scratch + containerDir) },
		func() error { return mountAll(o, trees) },
		func() (err error) { code, err = readModule(o.Module); return err },
		func() error { return unix.Fchdir(node) },
		func() error { return enter(".") },
	)
	return code, err
}

func enter(root string) error {
	return inOrder(func() error { return unix.Chroot(root) }, func() error { return unix.Chdir("/") })
}

func inOrder(steps ...func() error) error {
	for _, step := range steps {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func mountAll(o *orders.Orders, trees []int) error {
	for i, m := range o.Mounts {
		if err := mountOne(m, trees[i]); err != nil {
			return fmt.Errorf("mount %s: %w", m.Destination, err)
		}
	}
	if err := os.MkdirAll(o.Process.Cwd, 0o755); err != nil {
		return err
	}
	for _, path := range o.ReadonlyPaths {
		tree, err := clone(path, true, true)
		if err == nil {
			err = attach(tree, path)
		}
		if err != nil && !missing(err) {
			return fmt.Errorf("make %s read-only: %w", path, err)
		}
	}
	for _, path := range o.MaskedPaths {
		if err := mask(path); err != nil && !missing(err) {
			return fmt.Errorf("mask %s: %w", path, err)
		}
	}
	if o.Root.Readonly {
		return unix.MountSetattr(unix.AT_FDCWD, "/", 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY})
	}
	return nil
}

func missing(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) }

func mountOne(m orders.Mount, tree int) error {
	// This follows a link whose target has yet to be made.
	target, err := securejoin.SecureJoin("/", m.Destination)
	if err != nil {
		return err
	}
	st := unix.Stat_t{Mode: unix.S_IFDIR}
	if m.Source != "" {
		if err := unix.Fstat(tree, &st); err != nil {
			return err
		}
	}
	if err := makeMountPoint(target, st.Mode&unix.S_IFMT == unix.S_IFDIR); err != nil {
		return err
	}
	if m.Source != "" {
		return attach(tree, target)
	}
	flags := uintptr(inert)
	if m.ReadOnly {
		flags |= unix.MS_RDONLY
	}
	return unix.Mount("tmpfs", target, "tmpfs", flags, strings.Join(m.Options, ","))
}

func makeMountPoint(path string, dir bool) error {
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	if dir {
		return os.MkdirAll(path, 0o755)
	}
	return errors.Join(makeMountPoint(filepath.Dir(path), true), unix.Mknod(path, unix.S_IFREG|0o644, 0))
}

// mask covers a path with an empty folder or file.
func mask(path string) error {
	info, err := os.Stat(path)
	if err != nil {
		return err
	}
	if info.IsDir() {
		return unix.Mount("tmpfs", path, "tmpfs", inert|unix.MS_RDONLY, "")
	}
	// The empty file is made on a tmpfs that is over the path's folder only for that moment.
	dir := filepath.Dir(path)
	if dir == "/" {
		dir = "/dev" // a mount over the root would not be seen
		if err := makeMountPoint(dir, true); err != nil {
			return err
		}
	}
	var empty int
	return inOrder(
		func() error { return unix.Mount("tmpfs", dir, "tmpfs", inert, "") },
		func() error { return unix.Mknod(dir+"/empty", unix.S_IFREG|0o444, 0) },
		func() (err error) { empty, err = clone(dir+"/empty", false, true); return err },
		func() error { return unix.Unmount(dir, unix.MNT_DETACH) },
		func() error { return attach(empty, path) },
	)
}

func readModule(path string) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		// Clients choose their exit codes by these words.
		return nil, fmt.Errorf("exec: %q: %w", path, errors.Unwrap(err))
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil || !info.Mode().IsRegular() || info.Size() > maxModule {
		return nil, errors.Join(err, fmt.Errorf("%s is not a file of at most %d MiB", path, maxModule>>20))
	}
	code := make([]byte, info.Size())
	_, err = io.ReadFull(f, code)
	return code, err
}

// enterJail makes the tmpfs on scratch the only tree in the namespace. cached need not exist.
func enterJail(scratch, cached string) error {
	if tree, err := clone(cached, false, true); err == nil {
		if err := errors.Join(unix.Mkdir(scratch+cachedDir, 0o755), attach(tree, scratch+cachedDir)); err != nil {
			return err
		}
	}
	return inOrder(
		func() error { return unix.Mkdir(scratch+orders.Fresh, 0o777) },
		func() error { return unix.Chdir(scratch) },
		func() error { return unix.PivotRoot(".", ".") },
		func() error { return unix.Unmount(".", unix.MNT_DETACH) },
		func() error { return unix.Chdir("/") },
	)
}
