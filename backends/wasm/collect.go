package wasm

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/codecache"
)

// collect moves the code that a runner has compiled from its jail into the cache. The module must not have run yet.
func collect(cache codecache.Cache, runnerPid int, digest string) error {
	jail, err := os.OpenRoot(fmt.Sprintf("/proc/%d/root", runnerPid))
	if err != nil {
		return err
	}
	defer jail.Close()

	// A compromised runner could have put symlinks here. os.Root keeps them from leading out of the jail.
	output, err := jail.OpenRoot(filepath.Base(protocol.OutputDir))
	if err != nil {
		return err
	}
	defer output.Close()
	// The runner's copy is on a tmpfs, where it counts against the container's memory limit.
	defer removeContents(output)

	return cache.Store(digest, output.FS())
}

func removeContents(dir *os.Root) {
	entries, _ := fs.ReadDir(dir.FS(), ".")
	for _, entry := range entries {
		_ = dir.RemoveAll(entry.Name())
	}
}
