package mounts

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// AppendTo opens a container's log file for appending, and creates it and its parent directories if necessary.
//
// resolved must have had no symlink in it when it was checked. If it has one now, someone is trying to redirect the
// write, and AppendTo fails.
func AppendTo(resolved string) (*os.File, error) {
	dir, err := mkdirAllNoFollow(filepath.Dir(resolved))
	if err != nil {
		return nil, fmt.Errorf("open the directory of %s: %w", resolved, err)
	}
	defer unix.Close(dir)

	// O_NONBLOCK and O_NOCTTY make it harmless to open a FIFO or a terminal, which is rejected below.
	const flags = unix.O_WRONLY | unix.O_APPEND | unix.O_CREAT | unix.O_CLOEXEC |
		unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_NOCTTY
	fd, err := unix.Openat(dir, filepath.Base(resolved), flags, 0o644)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", resolved, err)
	}

	// Since the check, the file could have been replaced by a hard link to any other file on its filesystem.
	var st unix.Stat_t
	err = unix.Fstat(fd, &st)
	if err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG || st.Nlink > 1 {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("%s is not a regular file with one name", resolved)
	}
	return os.NewFile(uintptr(fd), resolved), nil
}

// mkdirAllNoFollow creates a directory and its parents, and returns an O_PATH descriptor of it. It fails on a symlink.
func mkdirAllNoFollow(path string) (int, error) {
	dir, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}

	isSlash := func(r rune) bool { return r == '/' }
	for name := range strings.FieldsFuncSeq(path, isSlash) {
		_ = unix.Mkdirat(dir, name, 0o755) // If the directory is still missing, Openat reports that.
		child, err := unix.Openat(dir, name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		_ = unix.Close(dir)
		if err != nil {
			return 0, err
		}
		dir = child
	}
	return dir, nil
}

// OpenFIFO opens a FIFO with O_NONBLOCK. It rejects every other kind of file, since a client could otherwise name any
// host file as a container's stdout and have the shim write to it. As with AppendTo, resolved must have no symlink.
func OpenFIFO(resolved string, flag int) (*os.File, error) {
	fifo, err := openSource(resolved, unix.RESOLVE_NO_SYMLINKS)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: resolved, Err: err}
	}
	defer fifo.Close()

	if fifo.mode != fs.ModeNamedPipe {
		return nil, fmt.Errorf("%s is not a FIFO; name a file as file://%[1]s", resolved)
	}
	return os.OpenFile(ProcFDPath(fifo.fd), flag|unix.O_NONBLOCK, 0)
}
