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
