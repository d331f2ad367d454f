package agent

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/sparse"
)

// applyLayer changes the tree at target into what an overlay of upper on target shows. It leaves out device nodes, which
// the file server refuses to create.
func applyLayer(upper, target string) error {
	applier := &layerApplier{hardLinks: map[uint64]string{}}
	return applier.apply(upper, target, true)
}

type layerApplier struct {
	// hardLinks maps the inode number of each file with several links to the path of its first copy.
	hardLinks map[uint64]string
}

// apply applies one entry of the layer, and everything below it.
func (l *layerApplier) apply(src, dst string, isRoot bool) error {
	var st, existing unix.Stat_t
	if err := unix.Lstat(src, &st); err != nil {
		return &fs.PathError{Op: "lstat", Path: src, Err: err}
	}
	exists := unix.Lstat(dst, &existing) == nil

	// Only a directory is merged, and only into a directory. Anything else at dst is removed, so no symlink is followed.
	merge := isRoot || exists && isDir(&st) && isDir(&existing) && !isOpaque(src)
	if exists && !merge {
		if err := os.RemoveAll(dst); err != nil {
			return err
		}
	}
	if firstCopy := l.hardLinks[st.Ino]; firstCopy != "" {
		return os.Link(firstCopy, dst)
	}

	var err error
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFCHR, unix.S_IFBLK:
		// A whiteout is a character device, and has been applied by removing dst.
		return nil
	case unix.S_IFDIR:
		err = l.applyDir(src, dst, merge)
	case unix.S_IFREG:
		err = copyFile(src, dst, st.Size)
	case unix.S_IFLNK:
		err = copySymlink(src, dst)
	default:
		err = unix.Mknod(dst, st.Mode, 0)
	}
	if err != nil {
		return err
	}

	if !isDir(&st) && st.Nlink > 1 {
		l.hardLinks[st.Ino] = dst
	}
	return copyAttributes(src, dst, &st)
}

func isDir(st *unix.Stat_t) bool {
	return st.Mode&unix.S_IFMT == unix.S_IFDIR
}

// isOpaque reports whether a directory of an overlay's upper layer hides the lower layer's.
func isOpaque(dir string) bool {
	return string(getXattr(dir, "trusted.overlay.opaque")) == "y"
}

// applyDir goes on after an error, so that one file that cannot be written does not lose the others. It returns the first.
func (l *layerApplier) applyDir(src, dst string, merge bool) error {
	if !merge {
		if err := os.Mkdir(dst, 0o700); err != nil {
			return err
		}
	}
	entries, firstErr := os.ReadDir(src)
	for _, entry := range entries {
		err := l.apply(filepath.Join(src, entry.Name()), filepath.Join(dst, entry.Name()), false)
		firstErr = cmp.Or(firstErr, err)
	}
	return firstErr
}

// copyFile preserves holes, so that a sparse file cannot take more of the host's disk than the guest's disk allows.
func copyFile(src, dst string, size int64) error {
	source, err := os.Open(src)
	if err != nil {
		return err
	}
	defer source.Close()

	// os.OpenFile would add the file to Go's poller. For a FUSE file, epoll_ctl(2) waits for the relay to answer a POLL
	// request, and the runtime makes that call while it holds a P that the relay may need.
	fd, err := unix.Open(dst, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return &fs.PathError{Op: "create", Path: dst, Err: err}
	}
	target := os.NewFile(uintptr(fd), dst)
	defer target.Close()

	buf := make([]byte, min(size+1, protocol.MaxFileIO))
	_, err = sparse.CopyBuffer(target, source, sparse.NoLimit, buf)
	return err
}

func copySymlink(src, dst string) error {
	target, err := os.Readlink(src)
	if err != nil {
		return err
	}
	return os.Symlink(target, dst)
}

// copyAttributes copies the owner, mode, extended attributes and times. It tries all of them, and collects the errors.
func copyAttributes(src, dst string, st *unix.Stat_t) error {
	// chown(2) comes first, because it clears the setuid bit and file capabilities.
	chownErr := os.Lchown(dst, int(st.Uid), int(st.Gid))
	var chmodErr, xattrErr error
	if st.Mode&unix.S_IFMT != unix.S_IFLNK {
		chmodErr = unix.Chmod(dst, st.Mode&0o7777)
		xattrErr = copyXattrs(src, dst)
	}
	timesErr := unix.UtimesNanoAt(unix.AT_FDCWD, dst, []unix.Timespec{st.Atim, st.Mtim}, unix.AT_SYMLINK_NOFOLLOW)
	return errors.Join(chownErr, chmodErr, xattrErr, timesErr)
}

// maxXattrSize is the block size of the guest's ext4 disk. All the extended attributes of a file fit in one block.
const maxXattrSize = 4096

// copyXattrs skips trusted.*, where overlayfs keeps its own state, and the attributes that the host does not support.
// It tries all the others, and collects the errors.
func copyXattrs(src, dst string) error {
	names := make([]byte, maxXattrSize)
	size, _ := unix.Llistxattr(src, names)

	var errs []error
	for name := range strings.SplitSeq(string(names[:max(size, 0)]), "\x00") {
		if name == "" || strings.HasPrefix(name, "trusted.") {
			continue
		}
		err := unix.Lsetxattr(dst, name, getXattr(src, name), 0)
		if !errors.Is(err, unix.ENOTSUP) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// getXattr returns an extended attribute of a file on the guest's disk. The result is empty if it cannot be read.
func getXattr(path, name string) []byte {
	value := make([]byte, maxXattrSize)
	size, _ := unix.Lgetxattr(path, name, value)
	return value[:max(size, 0)]
}
