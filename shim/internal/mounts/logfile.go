package mounts

import (
	"fmt"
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
	f := os.NewFile(uintptr(fd), resolved)
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
		_ = f.Close()
		return nil, fmt.Errorf("%s is not a regular file", resolved)
	}
	return f, nil
}
