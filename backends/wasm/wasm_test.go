package wasm

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

func TestStaleCacheDirsAreTheOldDrafts(t *testing.T) {
	dirs := backends.Dirs{Cache: t.TempDir()}
	addEntry := func(name string, age time.Duration) string {
		entry := filepath.Join(dirs.Cache, "wasm", name)
		require.NoError(t, os.MkdirAll(entry, 0o700))
		require.NoError(t, os.Chtimes(entry, time.Time{}, time.Now().Add(-age)))
		return entry
	}
	stale := addEntry("draft-1", time.Hour)
	addEntry("draft-2", 0)
	addEntry("complete", time.Hour)

	b := NewWithDirs(dirs).(backend)
	require.Equal(t, []string{stale}, backends.CacheSweeper(b).StaleCacheDirs())
	require.Equal(t, []string{stale}, b.Litter())
}
