package runc

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	gorunc "github.com/containerd/go-runc"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// linkedSeries starts the versions of runc whose state the linked libcontainer is tested with.
const linkedSeries = "1.5."

// versionOf returns the version that a runc reports. Asking starts a process,
// so the answer is kept for as long as the file is unchanged.
func versionOf(ctx context.Context, program string) (string, error) {
	var st syscall.Stat_t
	if err := syscall.Stat(program, &st); err != nil {
		return "", err
	}
	// A symlink is written and read whole, in one call.
	cache := filepath.Join(backends.RunDir, ".runc", fmt.Sprintf(".version-%d-%d-%d", st.Dev, st.Ino, st.Ctim.Nano()))
	if version, err := os.Readlink(cache); err == nil {
		return version, nil
	}
	reported, err := (&gorunc.Runc{Command: program}).Version(ctx)
	if err != nil {
		return "", err
	}
	// What a script runs can change while the script does not.
	if isELF(program) && os.MkdirAll(filepath.Dir(cache), 0o711) == nil {
		_ = os.Symlink(reported.Runc, cache)
	}
	return reported.Runc, nil
}

// isELF tells a runc from a wrapper script, which may keep its state anywhere.
func isELF(program string) bool {
	f, err := os.Open(program)
	if err != nil {
		return false
	}
	defer f.Close()
	magic := make([]byte, len(elfMagic))
	_, err = f.ReadAt(magic, 0)
	return err == nil && string(magic) == elfMagic
}

const elfMagic = "\x7fELF"
