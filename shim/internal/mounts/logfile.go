package mounts

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

// AppendTo opens a regular file for appending, making it and its folders if
// need be. resolved is a path that had no symlink when it was checked; if it
// has one now, someone is steering the write, and it fails.
func AppendTo(resolved string) (*os.File, error) {
	dir, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer func() { _ = unix.Close(dir) }()
	for part := range strings.FieldsFuncSeq(filepath.Dir(resolved), func(r rune) bool { return r == '/' }) {
		_ = unix.Mkdirat(dir, part, 0o755) // the open below says if it is not there
		next, err := unix.Openat(dir, part, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			return nil, fmt.Errorf("open the folder of %s: %w", resolved, err)
		}
		_ = unix.Close(dir)
		dir = next
	}
	const flags = unix.O_WRONLY | unix.O_APPEND | unix.O_CREAT | unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC
	fd, err := unix.Openat(dir, filepath.Base(resolved), flags, 0o644)
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", resolved, err)
	}
	// A hard link could have been made since the check, and its other name can be anywhere.
	var st unix.Stat_t
	if err := unix.Fstat(fd, &st); err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG || st.Nlink > 1 {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("%s is not a regular file with one name", resolved)
	}
	return os.NewFile(uintptr(fd), resolved), nil
}

// OpenFIFO opens a FIFO without blocking, and nothing else: a plain path could otherwise
// append to any file of the host. As for AppendTo, resolved must have no symlink in it.
func OpenFIFO(resolved string, flag int) (*os.File, error) {
	fifo, err := open(resolved, false, unix.RESOLVE_NO_SYMLINKS)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: resolved, Err: err}
	}
	defer fifo.Close()
	if fifo.mode != fs.ModeNamedPipe {
		return nil, fmt.Errorf("%s is not a FIFO; name a file as file://%[1]s", resolved)
	}
	return os.OpenFile(procPath(fifo.fd), flag|unix.O_NONBLOCK, 0)
}
