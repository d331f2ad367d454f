package wasm

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestTrimKeepsWhatWasUsedLast(t *testing.T) {
	dir := t.TempDir()
	for age, name := range []string{"new", "middle", "old"} {
		entry := filepath.Join(dir, name)
		require.NoError(t, os.Mkdir(entry, 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(entry, "code"), make([]byte, 100_000), 0o600))
		require.NoError(t, os.Chtimes(entry, time.Time{}, time.Now().Add(-time.Duration(age)*time.Hour)))
	}
	trim(dir, 250_000)
	require.DirExists(t, filepath.Join(dir, "new"))
	require.DirExists(t, filepath.Join(dir, "middle"))
	require.NoDirExists(t, filepath.Join(dir, "old"))
}

func TestOneHugeModuleIsNotCachedAndPushesNothingOut(t *testing.T) {
	cache, compiled := t.TempDir(), t.TempDir()
	code := filepath.Join(compiled, "code")
	require.NoError(t, os.WriteFile(code, []byte("small"), 0o600))
	require.NoError(t, store(cache, "small", os.DirFS(compiled)))
	t.Cleanup(func() { _ = os.Chmod(filepath.Join(cache, "small"), 0o700) }) // so that any user can remove it

	require.NoError(t, os.Truncate(code, cacheSize))
	require.ErrorContains(t, store(cache, "huge", os.DirFS(compiled)), "at most 256 MiB")
	require.NoDirExists(t, filepath.Join(cache, "huge"))
	require.FileExists(t, filepath.Join(cache, "small", "code"))
}
