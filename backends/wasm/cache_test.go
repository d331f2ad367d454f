package wasm

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// addEntry creates a directory of about 100 kB in the cache, last used the given time ago, and returns its path.
func addEntry(t *testing.T, cacheDir, name string, age time.Duration) string {
	t.Helper()
	entry := filepath.Join(cacheDir, name)
	require.NoError(t, os.MkdirAll(entry, 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(entry, "code"), make([]byte, 100_000), 0o600))
	require.NoError(t, os.Chtimes(entry, time.Time{}, time.Now().Add(-age)))
	return entry
}

func TestTrimEvictsTheLeastRecentlyUsed(t *testing.T) {
	cache := codeCache{dir: t.TempDir()}
	newest := addEntry(t, cache.dir, "newest", time.Hour)
	unused := addEntry(t, cache.dir, "unused", 2*time.Hour)
	reused := addEntry(t, cache.dir, "reused", 3*time.Hour)
	cache.markUsed("reused")

	cache.trim(250_000)
	require.DirExists(t, newest)
	require.DirExists(t, reused)
	require.NoDirExists(t, unused)
}

func TestHugeModuleIsNotCachedAndEvictsNothing(t *testing.T) {
	cache := codeCache{dir: t.TempDir()}
	output := t.TempDir()
	code := filepath.Join(output, "code")
	require.NoError(t, os.WriteFile(code, []byte("small"), 0o600))
	require.NoError(t, cache.store("small", os.DirFS(output)))
	// An entry is read-only, so only root could remove it otherwise.
	t.Cleanup(func() { _ = os.Chmod(filepath.Join(cache.dir, "small"), 0o700) })

	require.NoError(t, os.Truncate(code, maxCacheSize))
	require.ErrorContains(t, cache.store("huge", os.DirFS(output)), "at most 256 MiB")
	require.NoDirExists(t, filepath.Join(cache.dir, "huge"))
	require.FileExists(t, filepath.Join(cache.dir, "small", "code"))
}

func TestOutputWithASymlinkIsNotCached(t *testing.T) {
	cache := codeCache{dir: t.TempDir()}
	output := t.TempDir()
	target := filepath.Join(t.TempDir(), "private")
	require.NoError(t, os.WriteFile(target, nil, 0o600))
	require.NoError(t, os.Symlink(target, filepath.Join(output, "code")))
	t.Cleanup(func() {
		drafts, _ := filepath.Glob(filepath.Join(cache.dir, "*"))
		for _, draft := range drafts {
			_ = os.Chmod(draft, 0o700)
		}
	})

	require.Error(t, cache.store("module", os.DirFS(output)))
	require.NoDirExists(t, filepath.Join(cache.dir, "module"))
	info, err := os.Stat(target)
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o600), info.Mode())
}

func TestStaleCacheDirsAreTheOldDrafts(t *testing.T) {
	dirs := backends.Dirs{Cache: t.TempDir()}
	cacheDir := filepath.Join(dirs.Cache, "wasm")
	stale := addEntry(t, cacheDir, "draft-1", time.Hour)
	addEntry(t, cacheDir, "draft-2", 0)
	addEntry(t, cacheDir, "complete", time.Hour)

	b := NewWithDirs(dirs).(backend)
	require.Equal(t, []string{stale}, backends.CacheSweeper(b).StaleCacheDirs())
	require.Equal(t, []string{stale}, b.Litter())
}
