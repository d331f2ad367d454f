package audit

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// Append adds a record to the log at path. It writes either the whole record or none of it.
//
// The file is opened anew for each record, so log rotation can rename or truncate it without signalling any shim.
func Append(path string, r Record) error {
	_, err := AppendSized(path, r)
	return err
}

// AppendSized is like Append, but also returns the size of the line in bytes.
func AppendSized(path string, r Record) (int, error) {
	line, err := Encode(r)
	if err != nil {
		return 0, err
	}
	line = append(line, '\n')
	return len(line), appendLine(path, line)
}

// Encode stamps a record with the format version and the current time, and returns its line without the newline.
func Encode(r Record) ([]byte, error) {
	r.Version, r.Time = Version, time.Now().UTC()
	return r.marshalWithinLimit()
}

// appendLine takes no file lock, because a shim that is suspended while it holds one would block all the others.
// The kernel serializes the appends: with O_APPEND, write(2) holds the inode lock from the moment it finds the end of
// the file until it has written the last byte.
func appendLine(path string, line []byte) error {
	f, err := openLog(path)
	if err != nil {
		return err
	}
	defer f.Close()

	info, err := f.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() {
		return fmt.Errorf("%s is not a regular file", path)
	}

	// Preallocating the blocks first makes a full disk fail here, before any byte is written.
	// On a filesystem without fallocate(2), writeOnce handles the short write instead.
	err = unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, info.Size(), int64(len(line)))
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return &fs.PathError{Op: "write", Path: path, Err: err}
	}
	if endsInFragment(f, info.Size()) {
		line = append([]byte{'\n'}, line...)
	}
	return writeOnce(f, line)
}

func openLog(path string) (*os.File, error) {
	const flags = os.O_RDWR | os.O_APPEND | os.O_CREATE | unix.O_NOFOLLOW | unix.O_NOCTTY
	f, err := os.OpenFile(path, flags, 0o600)
	if !errors.Is(err, fs.ErrNotExist) {
		return f, err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(path, flags, 0o600)
}

// endsInFragment reports whether the file is still size bytes long and ends in an incomplete line, as it can after a
// power failure.
//
// If size was read during another shim's write, it can also point into the middle of a record. But the caller's
// fallocate(2) has since waited for the inode lock, so that write has finished and the file is longer than size.
func endsInFragment(f *os.File, size int64) bool {
	var end [2]byte
	n, _ := f.ReadAt(end[:], max(size-1, 0))
	return size > 0 && n == 1 && end[0] != '\n'
}

// writeOnce makes a single write(2). os.File.Write would follow a short write with a second one, which could land
// after another shim's record. A short write happens when another shim has used the preallocated space.
func writeOnce(f *os.File, line []byte) error {
	n, err := unix.Write(int(f.Fd()), line)
	if err == nil && n < len(line) {
		blankErr := blankFragment(f, line[:n])
		err = errors.Join(unix.ENOSPC, blankErr)
	}
	if err != nil {
		return &fs.PathError{Op: "write", Path: f.Name(), Err: err}
	}
	return nil
}

// blankFragment overwrites the partial record that was just written with spaces, which JSON allows before the next
// record. Truncating the file instead could remove a record that another shim has appended since.
func blankFragment(f *os.File, fragment []byte) error {
	end, err := f.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	// Clear O_APPEND, because on Linux it makes pwrite(2) ignore its offset.
	if _, err := unix.FcntlInt(f.Fd(), unix.F_SETFL, 0); err != nil {
		return err
	}

	start := end - int64(len(fragment))
	stored := make([]byte, len(fragment))
	n, _ := f.ReadAt(stored, start)
	if !bytes.Equal(stored[:n], fragment) {
		return nil // Log rotation has truncated the file.
	}
	for i, b := range stored {
		if b != '\n' {
			stored[i] = ' '
		}
	}
	_, err = unix.Pwrite(int(f.Fd()), stored, start)
	return err
}
