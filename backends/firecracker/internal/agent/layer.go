package agent

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/wire"
)

// applyLayer makes the tree at target what an overlay of upper on it shows.
// Device nodes are left out: they cannot cross to the node.
func applyLayer(upper, target string) error {
	return (&layer{linked: map[uint64]string{}}).apply(upper, target, true)
}

type layer struct {
	// linked has where each file with several names was first copied to.
	linked map[uint64]string
}

func (l *layer) apply(from, to string, top bool) error {
	var st, old unix.Stat_t
	if err := unix.Lstat(from, &st); err != nil {
		return &fs.PathError{Op: "lstat", Path: from, Err: err}
	}
	kind, exists := st.Mode&unix.S_IFMT, unix.Lstat(to, &old) == nil
	// Only a folder that adds to a folder keeps what is there. So no symlink is ever followed.
	merges := top || exists && kind == unix.S_IFDIR && old.Mode&unix.S_IFMT == unix.S_IFDIR && string(xattr(from, "trusted.overlay.opaque")) != "y"
	if exists && !merges {
		if err := os.RemoveAll(to); err != nil {
			return err
		}
	}
	if first := l.linked[st.Ino]; first != "" {
		return os.Link(first, to)
	}
	var err error
	switch kind {
	case unix.S_IFCHR, unix.S_IFBLK: // a whiteout is one
		return nil
	case unix.S_IFDIR:
		err = l.applyFolder(from, to, merges)
	case unix.S_IFREG:
		err = copyFile(from, to, st.Size)
	case unix.S_IFLNK:
		var target string
		if target, err = os.Readlink(from); err == nil {
			err = os.Symlink(target, to)
		}
	default:
		err = unix.Mknod(to, st.Mode, 0)
	}
	if err != nil {
		return err
	}
	if kind != unix.S_IFDIR && st.Nlink > 1 {
		l.linked[st.Ino] = to
	}
	return copyAttributes(from, to, &st)
}

func (l *layer) applyFolder(from, to string, merges bool) error {
	if !merges {
		if err := os.Mkdir(to, 0o700); err != nil {
			return err
		}
	}
	entries, err := os.ReadDir(from)
	for _, entry := range entries {
		// One file that cannot be written must not lose the rest.
		err = cmp.Or(err, l.apply(filepath.Join(from, entry.Name()), filepath.Join(to, entry.Name()), false))
	}
	return err
}

// copyFile keeps holes, so that a sparse file cannot outgrow the disk's limit on the node.
func copyFile(from, to string, size int64) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	// os.OpenFile would have the runtime poll the file, and that waits for the
	// relay while it holds a processor that the relay may need.
	fd, err := unix.Open(to, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return &fs.PathError{Op: "create", Path: to, Err: err}
	}
	copied := os.NewFile(uintptr(fd), to)
	defer copied.Close()
	buf := make([]byte, min(size+1, wire.MaxFileIO))
	var end int64
	for end < size {
		start, err := source.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return copied.Truncate(size)
		}
		if err == nil {
			end, err = source.Seek(start, unix.SEEK_HOLE)
		}
		if err == nil {
			_, err = io.CopyBuffer(io.NewOffsetWriter(copied, start), io.NewSectionReader(source, start, end-start), buf)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func copyAttributes(from, to string, st *unix.Stat_t) error {
	// chown comes first, since it clears setuid bits and file capabilities.
	err := os.Lchown(to, int(st.Uid), int(st.Gid))
	if st.Mode&unix.S_IFMT != unix.S_IFLNK {
		err = errors.Join(err, unix.Chmod(to, st.Mode&0o7777))
		names := make([]byte, 4096)
		size, _ := unix.Llistxattr(from, names)
		for name := range bytes.SplitSeq(names[:max(size, 0)], []byte{0}) {
			if len(name) > 0 && !strings.HasPrefix(string(name), "trusted.") {
				if setErr := unix.Lsetxattr(to, string(name), xattr(from, string(name)), 0); !errors.Is(setErr, unix.ENOTSUP) {
					err = errors.Join(err, setErr)
				}
			}
		}
	}
	return errors.Join(err, unix.UtimesNanoAt(unix.AT_FDCWD, to, []unix.Timespec{st.Atim, st.Mtim}, unix.AT_SYMLINK_NOFOLLOW))
}

// xattr returns an attribute of a file on the guest's disk, where all of them fit in one block.
func xattr(path, name string) []byte {
	value := make([]byte, 4096)
	size, _ := unix.Lgetxattr(path, name, value)
	return value[:max(size, 0)]
}
