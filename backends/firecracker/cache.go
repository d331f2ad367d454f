package firecracker

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"
)

// A workload's author chooses its VM's memory and interfaces, and so how many snapshots there are and how large.
const (
	// maxCacheBytes bounds all snapshots together.
	maxCacheBytes = 4 << 30
	// maxSnapshotBytes bounds one snapshot.
	maxSnapshotBytes = 1 << 30
	// maxSnapshotWorkload is the largest memory limit whose VM is saved. A guest's kernel writes a struct page for
	// each page as it boots, which is a sixty-fourth of its memory.
	maxSnapshotWorkload = 32 << 30
)

// trimCache removes the least recently used shelves under root until the rest take at most limit bytes, and reports
// whether they do. It spares those that were used within shelfLife.
func trimCache(root string, limit int64) bool {
	entries, _ := os.ReadDir(root)
	var shelves []fs.FileInfo
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			shelves = append(shelves, info)
		}
	}
	slices.SortFunc(shelves, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	for _, shelf := range shelves {
		if time.Since(shelf.ModTime()) <= shelfLife || diskUsage(root) <= limit {
			break
		}
		_ = os.RemoveAll(filepath.Join(root, shelf.Name()))
	}
	return diskUsage(root) <= limit
}

// diskUsage returns the space that a tree's files take, without their holes.
func diskUsage(dir string) (total int64) {
	const statBlockSize = 512
	_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			total += info.Sys().(*syscall.Stat_t).Blocks * statBlockSize
		}
		return nil
	})
	return total
}
