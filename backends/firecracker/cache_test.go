package firecracker

import (
	"bytes"
	"crypto/rand"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheCacheDropsTheOldestUnusedSnapshotsFirst(t *testing.T) {
	const size = 1 << 20
	root := t.TempDir()
	for name, age := range map[string]time.Duration{"recent": 0, "old": 2 * shelfLife, "oldest": 3 * shelfLife} {
		shelf := filepath.Join(root, name)
		require.NoError(t, os.Mkdir(shelf, 0o700))
		data := make([]byte, size)
		rand.Read(data) // which no filesystem can compress
		require.NoError(t, os.WriteFile(filepath.Join(shelf, "memory"), data, 0o600))
		require.NoError(t, os.Chtimes(shelf, time.Time{}, time.Now().Add(-age)))
	}
	assert.True(t, trimCache(root, 2*size+size/2))
	assert.NoDirExists(t, filepath.Join(root, "oldest"))
	assert.DirExists(t, filepath.Join(root, "old"))

	assert.False(t, trimCache(root, size/2))
	assert.NoDirExists(t, filepath.Join(root, "old"))
	assert.DirExists(t, filepath.Join(root, "recent"))
}

func TestASnapshotsLimitCountsDataAndNotHoles(t *testing.T) {
	const size = 1 << 20
	source := filepath.Join(t.TempDir(), "memory")
	require.NoError(t, os.WriteFile(source, bytes.Repeat([]byte{1}, size), 0o600))
	require.NoError(t, os.Truncate(source, 64*size))

	stored, err := snapshot(t.TempDir()).store(source, 2*size)
	require.NoError(t, err)
	assert.EqualValues(t, size, stored)

	tooSmall := t.TempDir()
	_, err = snapshot(tooSmall).store(source, size-1)
	require.ErrorIs(t, err, errTooLarge)
	assert.Less(t, diskUsage(tooSmall), int64(size))
}
