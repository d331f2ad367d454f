package doctor

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

type cacheSweeper struct {
	backends.Backend
	stale string
}

func (s cacheSweeper) StaleCacheDirs() []string { return []string{s.stale} }

type legacySweeper struct {
	backends.Backend
	stale string
}

func (s legacySweeper) Litter() []string { return []string{s.stale} }

func TestStaleCacheDirsAreRemovedOnlyWithFix(t *testing.T) {
	stale, legacyStale := t.TempDir(), t.TempDir()
	o := Options{
		Backends: []backends.Backend{cacheSweeper{stale: stale}, legacySweeper{stale: legacyStale}},
		Dirs:     backends.Dirs{Run: t.TempDir()},
	}

	findings := o.examineLeftovers(t.Context())
	require.Len(t, findings, 2)
	for i, dir := range []string{stale, legacyStale} {
		assert.Equal(t, Warning, findings[i].Status)
		assert.Contains(t, findings[i].Message, dir)
		assert.DirExists(t, dir)
	}

	o.Fix = true
	findings = o.examineLeftovers(t.Context())
	require.Len(t, findings, 2)
	for i, dir := range []string{stale, legacyStale} {
		assert.Equal(t, OK, findings[i].Status)
		assert.NoDirExists(t, dir)
	}
}

func TestLeftoversAreLookedForInTheGivenRunDirectory(t *testing.T) {
	o := Options{Dirs: backends.Dirs{Run: t.TempDir()}}
	assert.Equal(t, []Finding{passed(leftoversSubject, "none")}, o.examineLeftovers(t.Context()))

	bundle := t.TempDir()
	containerDir := filepath.Join(o.Dirs.Run, "default", "damaged")
	require.NoError(t, os.WriteFile(filepath.Join(bundle, "bulkhead.json"), []byte("{"), 0o600))
	require.NoError(t, os.MkdirAll(containerDir, 0o700))
	require.NoError(t, os.Symlink(bundle, filepath.Join(containerDir, "bundle")))

	findings := o.examineLeftovers(t.Context())
	require.Len(t, findings, 1)
	assert.Equal(t, Warning, findings[0].Status)
	assert.Contains(t, findings[0].Message, containerDir)
}
