// Package codecache keeps the machine code that WebAssembly engines have compiled.
package codecache

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"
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

// Cache holds compiled modules, in a subdirectory for each digest. All shims share it, without a lock.
type Cache struct {
	// Dir is by default below a protected path, so that no container can mount it.
	Dir string
}

// Store copies compiled code into the cache, replacing any entry for the same digest.
func (c Cache) Store(digest string, code fs.FS) error {
	if size := treeSize(code); size > maxEntrySize {
		return fmt.Errorf("its code takes %d MiB, and the cache keeps at most %d MiB of a module",
			size>>20, maxEntrySize>>20)
	}
	if err := os.MkdirAll(c.Dir, 0o700); err != nil {
		return err
	}

	draft, err := os.MkdirTemp(c.Dir, draftPrefix)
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

	entry := filepath.Join(c.Dir, digest)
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

// MarkUsed sets an entry's mtime, by which trim orders the entries. A pause container has no digest.
func (c Cache) MarkUsed(digest string) {
	if digest != "" {
		_ = os.Chtimes(filepath.Join(c.Dir, digest), time.Time{}, time.Now())
	}
}

// trim removes the least recently used entries until the rest fit in limit bytes.
func (c Cache) trim(limit int64) {
	listing, _ := os.ReadDir(c.Dir)
	var entries []fs.FileInfo
	for _, entry := range listing {
		if info, err := entry.Info(); err == nil {
			entries = append(entries, info)
		}
	}
	slices.SortFunc(entries, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })

	var total int64
	for _, entry := range entries {
		path := filepath.Join(c.Dir, entry.Name())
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

// StaleDrafts returns the drafts that are too old for any shim to be still writing them.
func (c Cache) StaleDrafts() []string {
	drafts, _ := filepath.Glob(filepath.Join(c.Dir, draftPrefix+"*"))
	return slices.DeleteFunc(drafts, func(draft string) bool {
		info, err := os.Lstat(draft)
		return err != nil || time.Since(info.ModTime()) < maxDraftAge
	})
}
