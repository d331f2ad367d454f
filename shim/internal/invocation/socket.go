package invocation

import (
	"crypto/sha256"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// defaultRunDir is a copy of backends.DefaultDirs().Run, because that package is too heavy for the front to import.
const defaultRunDir = "/run/bulkhead"

// TempDir returns the TMPDIR of the resident that serves the given socket. The runtimes' client libraries use it too.
func TempDir(socket string) string {
	// Console sockets are created in the directory, and the path of a Unix socket is limited to 108 bytes.
	const maxNameLength = 24
	name := filepath.Base(socket)
	return defaultRunDir + "/.tmp/" + name[:min(len(name), maxNameLength)]
}

// Listening reports whether a shim may be serving the socket at path. It returns false only if none certainly is.
func Listening(path string) bool {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return true
	}
	defer unix.Close(fd)

	err = unix.Connect(fd, &unix.SockaddrUnix{Name: path})
	return !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, unix.ENOENT)
}

// RemoveDeadSocket removes the socket of the shim that was started for a bundle, unless that shim still serves other
// containers of the pod.
func RemoveDeadSocket(bundle string) {
	address, err := os.ReadFile(filepath.Join(bundle, AddressFile))
	if err != nil {
		return
	}
	if path, ok := strings.CutPrefix(string(address), "unix://"); ok {
		RemoveIfDead(path)
	}
}

// RemoveIfDead calls RemoveSocket if no process listens on the socket.
func RemoveIfDead(path string) {
	// The kernel closes a killed shim's connections a moment before its listener, and containerd runs delete as soon
	// as it sees the former. So a socket that still accepts is tried again.
	const attempts, interval = 5, 2 * time.Millisecond
	for range attempts {
		if !Listening(path) {
			RemoveSocket(path)
			return
		}
		time.Sleep(interval)
	}
}

// RemoveSocket removes a shim's socket and its TempDir, as far as it can. The path may come from a file, so it does
// nothing unless the name has the length of a hexadecimal SHA-256, as the front's sockets do.
func RemoveSocket(path string) {
	if !filepath.IsAbs(path) || len(filepath.Base(path)) != 2*sha256.Size {
		return
	}
	_ = os.RemoveAll(TempDir(path))
	_ = unix.Unlink(path)
}
