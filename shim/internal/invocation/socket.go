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

// Listening reports whether a shim may be serving on the socket at path.
func Listening(path string) bool {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return true
	}
	defer unix.Close(fd)
	err = unix.Connect(fd, &unix.SockaddrUnix{Name: path})
	return !errors.Is(err, unix.ECONNREFUSED) && !errors.Is(err, unix.ENOENT)
}

// RemoveDeadSocket removes the socket of the shim that was started for the
// bundle, unless that shim still serves the rest of a pod.
func RemoveDeadSocket(bundle string) {
	address, err := os.ReadFile(filepath.Join(bundle, AddressFile))
	path, ok := strings.CutPrefix(string(address), "unix://")
	if err == nil && ok {
		RemoveIfDead(path)
	}
}

// TempDir is where the shim with the given socket, and the runtimes' libraries in it, keep temporary files.
func TempDir(socket string) string {
	name := filepath.Base(socket)
	return "/run/bulkhead/.tmp/" + name[:min(len(name), 24)] // a terminal's socket goes in it
}

// RemoveSocket removes a shim's socket, and its temporary files.
func RemoveSocket(path string) {
	if filepath.IsAbs(path) && len(filepath.Base(path)) == 2*sha256.Size {
		_, _ = os.RemoveAll(TempDir(path)), unix.Unlink(path)
	}
}

// RemoveIfDead removes a socket on which nobody listens.
func RemoveIfDead(path string) {
	// A killed shim's connections close a moment before its listener does.
	for range 5 {
		if !Listening(path) {
			RemoveSocket(path)
			return
		}
		time.Sleep(2 * time.Millisecond)
	}
}
