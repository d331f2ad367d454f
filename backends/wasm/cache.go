package wasm

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/protocol"
)

const (
	// maxCacheSize bounds the cache, since workloads choose what goes into it.
	maxCacheSize = 1 << 30
	// maxEntrySize keeps one module from evicting all the others. A larger module is compiled at every start.
	maxEntrySize = maxCacheSize / 4
	// draftPrefix starts the name of an entry that is still being copied.
	draftPrefix = "draft-"
	// maxDraftAge is the age after which a draft is taken to be left over from a crash.
	maxDraftAge = time.Minute
)

// codeCache holds compiled modules, in a subdirectory for each module's SHA-256. All shims share it, without a lock.
type codeCache struct {
	// dir is by default below a protected path, so that no container can mount it.
	dir string
}

// collect moves the code that a runner has compiled from its jail into the cache. The module must not have run yet.
func (c codeCache) collect(runnerPid int, digest string) error {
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

	return c.store(digest, output.FS())
}

func removeContents(dir *os.Root) {
	entries, _ := fs.ReadDir(dir.FS(), ".")
	for _, entry := range entries {
		_ = dir.RemoveAll(entry.Name())
	}
}

// store copies compiled code into the cache, replacing any entry for the same digest.
func (c codeCache) store(digest string, code fs.FS) error {
	if size := treeSize(code); size > maxEntrySize {
		return fmt.Errorf("its code takes %d MiB, and the cache keeps at most %d MiB of a module",
			size>>20, maxEntrySize>>20)
	}
	if err := os.MkdirAll(c.dir, 0o700); err != nil {
		return err
	}

	draft, err := os.MkdirTemp(c.dir, draftPrefix)
	if err != nil {
		return err
	}
	defer os.RemoveAll(draft)
	// No fsync is needed. The engine verifies its own checksum, and recompiles an entry that a power cut has damaged.
	if err := os.CopyFS(draft, code); err != nil {
		return err
	}
	if err := makeWorldReadable(draft); err != nil {
		return err
	}

	entry := filepath.Join(c.dir, digest)
	_ = os.RemoveAll(entry)
	// If the entry exists again, another shim has just stored the same module.
	err = os.Rename(draft, entry)
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	c.trim(maxCacheSize)
	return nil
}

// makeWorldReadable lets a runner read an entry whatever its user is. It refuses symlinks, which chmod would follow.
func makeWorldReadable(dir string) error {
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.Type() == fs.ModeSymlink {
			return fs.ErrInvalid
		}
		return os.Chmod(path, 0o555) //nolint:gosec // Only root can enter the cache's directory, which is above this.
	})
}

// markUsed sets an entry's mtime, by which trim orders the entries. A pause container has no digest.
func (c codeCache) markUsed(digest string) {
	if digest != "" {
		_ = os.Chtimes(filepath.Join(c.dir, digest), time.Time{}, time.Now())
	}
}

// trim removes the least recently used entries until the rest fit in limit bytes.
func (c codeCache) trim(limit int64) {
	listing, _ := os.ReadDir(c.dir)
	var entries []fs.FileInfo
	for _, entry := range listing {
		if info, err := entry.Info(); err == nil {
			entries = append(entries, info)
		}
	}
	slices.SortFunc(entries, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })

	var total int64
	for _, entry := range entries {
		path := filepath.Join(c.dir, entry.Name())
		total += treeSize(os.DirFS(path))
		if total > limit {
			_ = os.RemoveAll(path)
		}
	}
}

// treeSize estimates the disk space that a copy of the files would take.
func treeSize(files fs.FS) int64 {
	const blockSize = 4096
	var total int64
	_ = fs.WalkDir(files, ".", func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return nil //nolint:nilerr // Another shim may be removing the entry.
		}
		if info, err := entry.Info(); err == nil {
			// A size is capped just above every limit, so that huge sparse files cannot overflow the sum.
			total += min(max(info.Size(), blockSize), maxCacheSize+1)
		}
		return nil
	})
	return total
}

// staleDrafts returns the drafts that are too old for any shim to be still writing them.
func (c codeCache) staleDrafts() []string {
	drafts, _ := filepath.Glob(filepath.Join(c.dir, draftPrefix+"*"))
	return slices.DeleteFunc(drafts, func(draft string) bool {
		info, err := os.Lstat(draft)
		return err != nil || time.Since(info.ModTime()) < maxDraftAge
	})
}
