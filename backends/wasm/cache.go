package wasm

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/orders"
)

const (
	// cacheDir is below a protected path, so no container can mount it.
	cacheDir = "/var/cache/bulkhead/wasm"
	// cacheSize is what the cache is trimmed to, since a workload chooses what goes in.
	cacheSize = 1 << 30
	// maxEntrySize keeps one module from pushing all the others out. A larger one is compiled at each start.
	maxEntrySize = cacheSize / 4
)

// keep moves what a runner compiled into the cache. The module has not run yet.
func keep(runner int, digest string) error {
	jail, err := os.OpenRoot(fmt.Sprintf("/proc/%d/root", runner))
	if err != nil {
		return err
	}
	defer jail.Close()
	// A runner that was taken over could have put a symlink there.
	from, err := jail.OpenRoot(filepath.Base(orders.Fresh))
	if err != nil {
		return err
	}
	defer from.Close()
	// The copy there counts against the container's memory.
	defer func() {
		entries, _ := fs.ReadDir(from.FS(), ".")
		for _, e := range entries {
			_ = from.RemoveAll(e.Name())
		}
	}()
	return store(cacheDir, digest, from.FS())
}

// store copies compiled code into the cache at dir.
func store(dir, digest string, code fs.FS) error {
	if size := treeSize(code); size > maxEntrySize {
		return fmt.Errorf("its code takes %d MiB, and the cache keeps at most %d MiB of a module", size>>20, maxEntrySize>>20)
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	draft, err := os.MkdirTemp(dir, "draft-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(draft)
	// The engine checks a sum of its own, so an entry that a power cut tore is compiled again.
	if err := errors.Join(os.CopyFS(draft, code), openToAll(draft)); err != nil {
		return err
	}
	entry := filepath.Join(dir, digest)
	_ = os.RemoveAll(entry)
	if err := os.Rename(draft, entry); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	trim(dir, cacheSize)
	return nil
}

// treeSize returns the space that a copy of the files would take.
func treeSize(files fs.FS) (total int64) {
	_ = fs.WalkDir(files, ".", func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil //nolint:nilerr // Another shim may be removing the entry.
		}
		if info, err := entry.Info(); err == nil {
			// One file past the cache's size is enough, and the sum cannot overflow.
			total += min(max(info.Size(), 4096), cacheSize+1)
		}
		return nil
	})
	return total
}

// openToAll lets a runner read the entry whatever its user is. The cache's own folder stays closed.
func openToAll(dir string) error {
	return filepath.WalkDir(dir, func(path string, e fs.DirEntry, err error) error {
		if err != nil || e.Type() == fs.ModeSymlink {
			return errors.Join(err, fs.ErrInvalid)
		}
		return os.Chmod(path, 0o555) //nolint:gosec // Only root can reach the folder above.
	})
}

func touch(digest string) {
	if digest != "" {
		_ = os.Chtimes(filepath.Join(cacheDir, digest), time.Time{}, time.Now())
	}
}

// trim removes the entries that were used longest ago until the rest fit in limit.
func trim(dir string, limit int64) {
	listed, _ := os.ReadDir(dir)
	var entries []fs.FileInfo
	for _, e := range listed {
		if info, err := e.Info(); err == nil {
			entries = append(entries, info)
		}
	}
	slices.SortFunc(entries, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		limit -= treeSize(os.DirFS(path))
		if limit < 0 {
			_ = os.RemoveAll(path)
		}
	}
}

// Litter returns the drafts that are too old to be anyone's work in progress.
func (backend) Litter() []string {
	drafts, _ := filepath.Glob(cacheDir + "/draft-*")
	return slices.DeleteFunc(drafts, func(draft string) bool {
		info, err := os.Lstat(draft)
		return err != nil || time.Since(info.ModTime()) < time.Minute
	})
}
