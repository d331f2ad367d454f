package runc

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	gorunc "github.com/containerd/go-runc"
)

// cachedVersion returns the version that a runc binary reports. Running it costs a process, so the answer is cached in
// cacheDir under the file's device, inode and ctime.
func cachedVersion(ctx context.Context, program, cacheDir string) (string, error) {
	var stat syscall.Stat_t
	if err := syscall.Stat(program, &stat); err != nil {
		return "", err
	}
	// The version is stored as a symlink's target, because that is written and read atomically.
	cache := filepath.Join(cacheDir, fmt.Sprintf(".version-%d-%d-%d", stat.Dev, stat.Ino, stat.Ctim.Nano()))
	if version, err := os.Readlink(cache); err == nil {
		return version, nil
	}

	runc := gorunc.Runc{Command: program}
	version, err := runc.Version(ctx)
	if err != nil {
		return "", err
	}

	// A wrapper script's answer is not cached, because the runc that it runs can change while the script does not.
	if isELF(program) {
		// If either step fails, the next shim runs the binary again.
		_ = os.MkdirAll(cacheDir, 0o711)
		_ = os.Symlink(version.Runc, cache)
	}
	return version.Runc, nil
}

// isELF reports whether program is a binary, as opposed to a wrapper script.
func isELF(program string) bool {
	const elfMagic = "\x7fELF"

	file, err := os.Open(program)
	if err != nil {
		return false
	}
	defer file.Close()

	magic := make([]byte, len(elfMagic))
	_, err = file.ReadAt(magic, 0)
	return err == nil && string(magic) == elfMagic
}
