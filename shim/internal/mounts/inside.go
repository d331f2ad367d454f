package mounts

import (
	"bytes"
	"errors"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// This file has the methods that inspect the files in a Source. Each takes an absolute path, for which the source is
// the root directory.

// openInside returns an O_PATH descriptor of a path in the source, and its status. It follows no symlink, so it cannot
// escape from the source.
func (s *Source) openInside(path string) (fd int, st unix.Stat_t, err error) {
	if path == "/" {
		// The source need not be a directory, in which case openat2 would fail.
		fd, err = unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, 0)
	} else {
		fd, err = Openat2(s.fd, path, &unix.OpenHow{
			Flags:   unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC,
			Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_SYMLINKS,
		})
	}
	if err != nil {
		return 0, st, err
	}

	if err := unix.Fstat(fd, &st); err != nil {
		_ = unix.Close(fd)
		return 0, st, err
	}
	return fd, st, nil
}

// StatInside returns the status of a path in the source. It follows no symlink.
func (s *Source) StatInside(path string) (unix.Stat_t, error) {
	fd, st, err := s.openInside(path)
	if err != nil {
		return st, err
	}
	return st, unix.Close(fd)
}

// OpenInside opens a directory or a regular file in the source as a source of its own, which the caller must close. It
// follows no symlink, and returns fs.ErrInvalid for any other type of file.
func (s *Source) OpenInside(path string) (*Source, error) {
	fd, st, err := s.openInside(path)
	if err != nil {
		return nil, err
	}
	inner := &Source{fd: fd, mode: fileType(st.Mode), recursive: s.recursive}

	var stx unix.Statx_t
	err = unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &stx)
	inner.mountID = int(stx.Mnt_id) //nolint:gosec // A mount ID is an int.
	switch {
	case err != nil:
	case !s.recursive && inner.mountID != s.mountID:
		err = unix.EXDEV // That submount is no part of the source, and has not been checked.
	case !inner.mode.IsDir() && !inner.mode.IsRegular():
		err = fs.ErrInvalid
	default:
		return inner, nil
	}
	_ = inner.Close()
	return nil, err
}

// IsMountRoot reports whether the source is the root of a mount.
func (s *Source) IsMountRoot() bool {
	var st unix.Statx_t
	return unix.Statx(s.fd, "", unix.AT_EMPTY_PATH, 0, &st) == nil && st.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
}

// Entry returns the file type of a path in the source, and the target if it is a symlink.
func (s *Source) Entry(path string) (policy.Entry, error) {
	fd, st, err := s.openInside(path)
	// The runtime has no more privileges than the shim, so it will not find such a file either.
	componentTooLong := errors.Is(err, unix.ENAMETOOLONG) && len(path) < unix.PathMax
	if errors.Is(err, unix.EACCES) || componentTooLong {
		return policy.Entry{}, fs.ErrNotExist
	}
	if err != nil {
		return policy.Entry{}, err
	}
	defer unix.Close(fd)

	entry := policy.Entry{Mode: fileType(st.Mode)}
	if entry.Mode == fs.ModeSymlink {
		entry.Target, err = Readlinkat(fd, "")
	}
	return entry, err
}

// openForReading opens a path in the source if it has the given type, one of the S_IFMT values. It follows no symlink.
func (s *Source) openForReading(path string, fileType uint32) (file *os.File, size int64, err error) {
	pathFD, st, err := s.openInside(path)
	if err != nil {
		return nil, 0, err
	}
	defer unix.Close(pathFD)
	// Opening a device or a FIFO can have side effects.
	if st.Mode&unix.S_IFMT != fileType {
		return nil, 0, fs.ErrInvalid
	}
	if !s.recursive && !s.isOnSameMount(pathFD) {
		return nil, 0, fs.ErrNotExist // The container will not have that submount.
	}

	// With O_NONBLOCK, the call does not wait for the holder of a lease.
	file, err = os.OpenFile(ProcFDPath(pathFD), os.O_RDONLY|unix.O_NONBLOCK, 0)
	return file, st.Size, err
}

func (s *Source) isOnSameMount(fd int) bool {
	var st unix.Statx_t
	err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &st)
	return err == nil && int(st.Mnt_id) == s.mountID //nolint:gosec // A mount ID is an int.
}

// Header returns the bytes from which execve(2) detects a file's format, or nil if they cannot be read.
func (s *Source) Header(path string) []byte {
	pathFD, st, err := s.openInside(path)
	if err != nil {
		return nil
	}
	defer unix.Close(pathFD)
	// Opening a device or a FIFO can have side effects.
	if st.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil
	}

	fd, err := unix.Open(ProcFDPath(pathFD), unix.O_RDONLY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil
	}
	defer unix.Close(fd)

	const binprmBufSize = 256 // The kernel's BINPRM_BUF_SIZE.
	header := make([]byte, binprmBufSize)
	n, err := unix.Read(fd, header)
	if err != nil {
		return nil
	}
	return header[:n]
}

// IsModule reports whether a file in the source is a WebAssembly core module. It is false for a component.
func (s *Source) IsModule(path string) bool {
	const magicAndVersion = "\x00asm\x01\x00\x00\x00"
	return bytes.HasPrefix(s.Header(path), []byte(magicAndVersion))
}

// Interpreter returns the program on the #! line of a script in the source, or "" if the file is not a script.
func (s *Source) Interpreter(path string) string {
	line, isScript := bytes.CutPrefix(s.Header(path), []byte("#!"))
	if !isScript {
		return ""
	}

	line = bytes.TrimLeft(line, " \t")
	if end := bytes.IndexAny(line, " \t\n\x00"); end >= 0 {
		line = line[:end]
	}
	return string(line)
}
