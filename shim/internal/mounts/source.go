package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Source is an O_PATH descriptor of a host file or directory, usually the source of a bind mount. Whatever happens to
// its path after it is opened, it is this file that gets described, inspected and pinned.
type Source struct {
	fd      int
	mode    fs.FileMode
	mountID int
	// recursive is set if submounts are included, as with rbind.
	recursive bool
}

// followAllLinks is the value of openat2(2)'s resolve field that follows symlinks and /proc's magic links alike.
const followAllLinks = 0

// Open opens the source of a bind mount. Its symlinks are followed now, and never again. With recursive, the source
// includes its submounts.
func Open(path string, recursive bool) (*Source, error) {
	// A magic link such as /proc/PID/root can lead into another mount namespace, which the host's mount table does not
	// describe.
	source, err := openSource(path, unix.RESOLVE_NO_MAGICLINKS)
	if err != nil {
		return nil, err
	}
	source.recursive = recursive
	return source, nil
}

// OpenProcessRoot opens the root directory of a process. pid is in the host's PID namespace.
func OpenProcessRoot(pid int) (*Source, error) {
	return openSource(fmt.Sprintf("/proc/%d/root", pid), followAllLinks)
}

// OpenProcessProgram opens the executable of a process. pid is in the host's PID namespace.
func OpenProcessProgram(pid int) (*Source, error) {
	return openSource(fmt.Sprintf("/proc/%d/exe", pid), followAllLinks)
}

// openSource opens path with the given RESOLVE_* flags of openat2(2).
func openSource(path string, resolve uint64) (*Source, error) {
	// O_PATH triggers an automount only together with O_DIRECTORY, so that is tried first.
	const flags = unix.O_PATH | unix.O_CLOEXEC
	fd, err := Openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: flags | unix.O_DIRECTORY, Resolve: resolve})
	if errors.Is(err, unix.ENOTDIR) {
		fd, err = Openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: flags, Resolve: resolve})
	}
	if err != nil {
		return nil, err
	}

	var st unix.Statx_t
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_TYPE|unix.STATX_MNT_ID, &st); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	mountID := int(st.Mnt_id) //nolint:gosec // A mount ID is an int.
	return &Source{fd: fd, mode: fileType(uint32(st.Mode)), mountID: mountID}, nil
}

// Close closes the descriptor. A pin of the source stays mounted.
func (s *Source) Close() error { return unix.Close(s.fd) }

// FD returns the O_PATH descriptor, which is valid until Close.
func (s *Source) FD() int { return s.fd }

// Stat describes the source itself.
func (s *Source) Stat() (fs.FileInfo, error) { return os.Stat(ProcFDPath(s.fd)) }

// ReadOnly reports whether the source's mount or filesystem is read-only.
func (s *Source) ReadOnly() bool {
	var st unix.Statfs_t
	return unix.Fstatfs(s.fd, &st) == nil && st.Flags&unix.ST_RDONLY != 0
}

// OpenFile reopens the source for reading. It fails unless the source is a regular file.
func (s *Source) OpenFile() (*os.File, error) {
	if !s.mode.IsRegular() {
		return nil, fs.ErrInvalid
	}
	return os.Open(ProcFDPath(s.fd))
}

// Path returns the source's current path, which has no symlink in it.
func (s *Source) Path() (string, error) {
	p, err := Readlinkat(unix.AT_FDCWD, ProcFDPath(s.fd))
	if err != nil {
		return "", err
	}
	// The kernel adds this suffix if the source is a bind mount of a file that has since been unlinked or replaced.
	return strings.TrimSuffix(p, " (deleted)"), nil
}

// Openat2 retries on EINTR, and on the EAGAIN that the kernel returns when a concurrent rename or mount anywhere on the
// host keeps it from proving that the lookup stayed within its root.
func Openat2(dir int, path string, how *unix.OpenHow) (fd int, err error) {
	const maxAttempts = 100
	for range maxAttempts {
		fd, err = unix.Openat2(dir, path, how)
		if !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			break
		}
	}
	return fd, err
}

// Readlinkat returns the target of a symlink. With an empty path, dir is an O_PATH descriptor of the symlink itself.
func Readlinkat(dir int, path string) (string, error) {
	var buf [unix.PathMax]byte
	size, err := unix.Readlinkat(dir, path, buf[:])
	if err != nil {
		return "", err
	}
	return string(buf[:size]), nil
}

// ProcFDPath returns the magic link through which an O_PATH descriptor can be reopened.
func ProcFDPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// fileType converts the S_IFMT bits of st_mode.
func fileType(mode uint32) fs.FileMode {
	switch mode & unix.S_IFMT {
	case unix.S_IFDIR:
		return fs.ModeDir
	case unix.S_IFLNK:
		return fs.ModeSymlink
	case unix.S_IFSOCK:
		return fs.ModeSocket
	case unix.S_IFIFO:
		return fs.ModeNamedPipe
	case unix.S_IFCHR:
		return fs.ModeDevice | fs.ModeCharDevice
	case unix.S_IFBLK:
		return fs.ModeDevice
	}
	return 0
}
