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

// Append adds a record to the log at path, whole or not at all.
//
// The file is opened for each record, so it can be renamed or truncated at any
// time, and no shim has to be told.
func Append(path string, r Record) error {
	_, err := AppendSized(path, r)
	return err
}

// AppendSized is Append, and returns the size of the line.
func AppendSized(path string, r Record) (int, error) {
	line, err := Encode(r)
	if err != nil {
		return 0, err
	}
	return len(line) + 1, appendLine(path, append(line, '\n'))
}

// Encode gives a record its version and the present time, and returns it as it is stored, without the newline.
func Encode(r Record) ([]byte, error) {
	r.Version, r.Time = Version, time.Now().UTC()
	return r.marshalWithinLimit()
}

// appendLine takes no lock, because a shim that is stopped would keep it. The kernel orders the appends:
// each write(2) to a file with O_APPEND holds the inode's lock from finding the end until the last byte is in.
func appendLine(path string, line []byte) error {
	f, err := open(path)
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
	// Reserving the blocks first makes a full disk fail here, before any byte is written.
	// A filesystem that cannot reserve leaves that to writeOnce.
	err = unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, info.Size(), int64(len(line)))
	if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		return &fs.PathError{Op: "write", Path: path, Err: err}
	}
	if endsInFragment(f, info.Size()) {
		line = append([]byte{'\n'}, line...)
	}
	return writeOnce(f, line)
}

func open(path string) (*os.File, error) {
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

// endsInFragment reports whether the file still ends at size, in part of a line, as it can after a power cut.
//
// A size that was read during another shim's write can be in the middle of its record too. But fallocate(2) has
// since waited for the inode's lock, so that write is over, and the file has grown.
func endsInFragment(f *os.File, size int64) bool {
	var end [2]byte
	n, _ := f.ReadAt(end[:], max(size-1, 0))
	return size > 0 && n == 1 && end[0] != '\n'
}

// writeOnce does not use os.File's Write, which follows a short write with a second one that could land after
// another shim's record. A write is short if another shim has taken the space that was reserved.
func writeOnce(f *os.File, line []byte) error {
	n, err := unix.Write(int(f.Fd()), line)
	if err == nil && n < len(line) {
		err = errors.Join(unix.ENOSPC, blank(f, line[:n]))
	}
	if err != nil {
		return &fs.PathError{Op: "write", Path: f.Name(), Err: err}
	}
	return nil
}

// blank overwrites the fragment that has just been written with spaces, which JSON allows before the next record.
// Truncating the file instead could cut off a record that another shim has added since.
func blank(f *os.File, fragment []byte) error {
	end, err := f.Seek(0, io.SeekCurrent)
	if err != nil {
		return err
	}
	// With O_APPEND, Linux's pwrite(2) ignores its offset.
	if _, err := unix.FcntlInt(f.Fd(), unix.F_SETFL, 0); err != nil {
		return err
	}
	start := end - int64(len(fragment))
	stored := make([]byte, len(fragment))
	n, _ := f.ReadAt(stored, start)
	if !bytes.Equal(stored[:n], fragment) {
		return nil // a rotation has truncated the file
	}
	for i, b := range stored {
		if b != '\n' {
			stored[i] = ' '
		}
	}
	_, err = unix.Pwrite(int(f.Fd()), stored, start)
	return err
}
