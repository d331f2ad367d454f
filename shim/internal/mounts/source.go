package mounts

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Source is an open file or folder of the node. Whatever happens to its path
// afterwards, it is this file that is described, searched and pinned.
type Source struct {
	fd        int
	recursive bool
	mode      fs.FileMode
	mountID   int
}

// Open opens the source of a bind, following its symlinks once. recursive says
// whether the mounts below it count.
func Open(path string, recursive bool) (*Source, error) {
	// A magic link could lead into another mount namespace, where no path means what it does here.
	return open(path, recursive, unix.RESOLVE_NO_MAGICLINKS)
}

// OpenProcessRoot opens the files that a process of the node sees.
func OpenProcessRoot(pid int) (*Source, error) {
	return open(fmt.Sprintf("/proc/%d/root", pid), false, 0)
}

// OpenProcessProgram opens the program that a process of the host runs.
func OpenProcessProgram(pid int) (*Source, error) {
	return open(fmt.Sprintf("/proc/%d/exe", pid), false, 0)
}

func open(path string, recursive bool, resolve uint64) (*Source, error) {
	fd, err := openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC | unix.O_DIRECTORY, Resolve: resolve})
	// O_DIRECTORY is tried first because it sets off an automount.
	if errors.Is(err, unix.ENOTDIR) {
		fd, err = openat2(unix.AT_FDCWD, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: resolve})
	}
	if err != nil {
		return nil, err
	}
	var st unix.Statx_t
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_TYPE|unix.STATX_MNT_ID, &st); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return &Source{fd: fd, recursive: recursive, mode: fileType(uint32(st.Mode)), mountID: int(st.Mnt_id)}, nil //nolint:gosec // A mount ID is an int.
}

// openat2 tries again when a rename or mount elsewhere made the kernel give up.
func openat2(dir int, path string, how *unix.OpenHow) (fd int, err error) {
	for range 100 {
		if fd, err = unix.Openat2(dir, path, how); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			break
		}
	}
	return fd, err
}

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

func procPath(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// Close closes the source. A pin of it stays.
func (s *Source) Close() error { return unix.Close(s.fd) }

// Stat describes the source's file.
func (s *Source) Stat() (fs.FileInfo, error) { return os.Stat(procPath(s.fd)) }

// OpenFile opens the source for reading, if it is a regular file.
func (s *Source) OpenFile() (*os.File, error) {
	if !s.mode.IsRegular() {
		return nil, fs.ErrInvalid
	}
	return os.Open(procPath(s.fd))
}

// Path returns where the source is now, with no symlink.
func (s *Source) Path() (string, error) {
	p, err := readlinkat(unix.AT_FDCWD, procPath(s.fd))
	if err != nil {
		return "", err
	}
	// The kernel marks the old name of a file that is bound here and has been replaced.
	return strings.TrimSuffix(p, " (deleted)"), nil
}

// Describe says what a bind of s would expose.
func (n *Resolver) Describe(s *Source) (policy.Source, error) {
	p, err := s.Path()
	if err != nil {
		return policy.Source{}, err
	}
	t, err := n.mounts()
	if err == nil && t.byID[s.mountID] == nil {
		n.table = nil // opening it set off an automount
		t, err = n.mounts()
	}
	if err != nil {
		return policy.Source{}, err
	}
	m := t.byID[s.mountID]
	if m == nil {
		return policy.Source{}, errors.New("it is not on a mount of this node")
	}
	if _, ok := cutDir(p, m.Mountpoint); !ok {
		return policy.Source{}, errors.New("its mount moved while it was being checked")
	}
	described := policy.Source{Location: t.locate(m, p), Type: s.mode}
	if s.recursive && s.mode.IsDir() {
		described.Submounts = t.below(m, p)
	}
	return described, n.charge(0, 1+len(described.Submounts))
}

// inside opens a path in the source and follows no symlink, so it cannot leave.
func (s *Source) inside(path string) (fd int, st unix.Stat_t, err error) {
	if path == "/" {
		fd, err = unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, 0)
	} else {
		fd, err = openat2(s.fd, path, &unix.OpenHow{
			Flags:   unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC,
			Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_SYMLINKS,
		})
	}
	if err != nil {
		return 0, st, err
	}
	if err := unix.Fstat(fd, &st); err != nil {
		return 0, st, errors.Join(err, unix.Close(fd))
	}
	return fd, st, nil
}

// Entry describes a path in the source.
func (s *Source) Entry(path string) (policy.Entry, error) {
	fd, st, err := s.inside(path)
	if errors.Is(err, unix.EACCES) || errors.Is(err, unix.ENAMETOOLONG) && len(path) < unix.PathMax {
		err = fs.ErrNotExist // the runtime, which is no more than root, will find nothing either
	}
	if err != nil {
		return policy.Entry{}, err
	}
	defer unix.Close(fd)
	entry := policy.Entry{Mode: fileType(st.Mode)}
	if entry.Mode == fs.ModeSymlink {
		entry.Target, err = readlinkat(fd, "")
	}
	return entry, err
}

// head returns as much of a regular file in the source as the kernel reads to tell its format.
func (s *Source) head(path string) []byte {
	fd, st, err := s.inside(path)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)
	if st.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil // opening a device or a FIFO can have effects
	}
	file, err := unix.Open(procPath(fd), unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(file)
	head := make([]byte, 256)
	n, _ := unix.Read(file, head)
	return head[:max(n, 0)]
}

// IsModule reports whether a file in the source is a WebAssembly core module. A component is not.
func (s *Source) IsModule(path string) bool {
	return bytes.HasPrefix(s.head(path), []byte("\x00asm\x01\x00\x00\x00"))
}

// Interpreter returns the program that a script in the source names on its #! line.
func (s *Source) Interpreter(path string) string {
	line, isScript := bytes.CutPrefix(s.head(path), []byte("#!"))
	if !isScript {
		return ""
	}
	line = bytes.TrimLeft(line, " \t")
	if end := bytes.IndexAny(line, " \t\n\x00"); end >= 0 {
		line = line[:end]
	}
	return string(line)
}
