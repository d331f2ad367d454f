package codecache

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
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
	cache := Cache{Dir: t.TempDir()}
	newest := addEntry(t, cache.Dir, "newest", time.Hour)
	unused := addEntry(t, cache.Dir, "unused", 2*time.Hour)
	reused := addEntry(t, cache.Dir, "reused", 3*time.Hour)
	cache.MarkUsed("reused")

	cache.trim(250_000)
	require.DirExists(t, newest)
	require.DirExists(t, reused)
	require.NoDirExists(t, unused)
}

func TestHugeModuleIsNotCachedAndEvictsNothing(t *testing.T) {
	cache := Cache{Dir: t.TempDir()}
	output := t.TempDir()
	code := filepath.Join(output, "code")
	require.NoError(t, os.WriteFile(code, []byte("small"), 0o600))
	require.NoError(t, cache.Store("small", os.DirFS(output)))
	// An entry is read-only, so only root could remove it otherwise.
	t.Cleanup(func() { _ = os.Chmod(filepath.Join(cache.Dir, "small"), 0o700) })

	require.NoError(t, os.Truncate(code, maxCacheSize))
	require.ErrorContains(t, cache.Store("huge", os.DirFS(output)), "at most 256 MiB")
	require.NoDirExists(t, filepath.Join(cache.Dir, "huge"))
	require.FileExists(t, filepath.Join(cache.Dir, "small", "code"))
}

func TestOutputWithASymlinkIsNotCached(t *testing.T) {
	cache := Cache{Dir: t.TempDir()}
	output := t.TempDir()
	target := filepath.Join(t.TempDir(), "private")
	require.NoError(t, os.WriteFile(target, nil, 0o600))
	require.NoError(t, os.Symlink(target, filepath.Join(output, "code")))
	t.Cleanup(func() {
		drafts, _ := filepath.Glob(filepath.Join(cache.Dir, "*"))
		for _, draft := range drafts {
			_ = os.Chmod(draft, 0o700)
		}
	})

	require.Error(t, cache.Store("module", os.DirFS(output)))
	require.NoDirExists(t, filepath.Join(cache.Dir, "module"))
	info, err := os.Stat(target)
	require.NoError(t, err)
	require.Equal(t, os.FileMode(0o600), info.Mode())
}
