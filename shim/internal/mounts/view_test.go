package mounts

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// openTree opens a new directory in which each file contains its own path. links maps a symlink's path to its target.
func openTree(t *testing.T, links map[string]string, files ...string) *Source {
	dir := t.TempDir()
	for _, file := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(dir+file), 0o755))
		require.NoError(t, os.WriteFile(dir+file, []byte(file), 0o600))
	}
	for link, target := range links {
		require.NoError(t, os.Symlink(target, dir+link))
	}
	return openForTest(t, dir, true)
}

func openForTest(t *testing.T, path string, recursive bool) *Source {
	source, err := Open(path, recursive)
	require.NoError(t, err)
	t.Cleanup(func() { _ = source.Close() })
	return source
}

func TestAViewShowsWhatTheContainerWillSee(t *testing.T) {
	single := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(single, []byte("single"), 0o600))

	view := NewView(openTree(t, map[string]string{"/in": "volume/a"}, "/image", "/volume/covered", "/run/covered"))
	view.Mount("/volume/deep", openTree(t, nil, "/earlier"))
	view.Mount("/volume", openTree(t, map[string]string{"/out": "../../../image"}, "/a"))
	view.Mount("/etc/single", openForTest(t, single, false))
	view.Mount("/run", nil)

	for path, want := range map[string]string{"/in": "/a", "/volume/out": "/image", "/etc/single": "single"} {
		got, err := view.ReadFile(path, 100)
		require.NoError(t, err, path)
		assert.Equal(t, want, string(got))
	}
	for _, path := range []string{"/volume/covered", "/volume/deep/earlier", "/run/covered", single} {
		_, err := view.ReadFile(path, 100)
		require.ErrorIs(t, err, fs.ErrNotExist, path)
	}
	names, err := view.ReadDir("/volume", 100)
	require.NoError(t, err)
	assert.ElementsMatch(t, []string{"a", "out"}, names)

	_, err = view.ReadFile("/image", 3)
	require.ErrorIs(t, err, unix.EFBIG)
	assert.True(t, view.InRoot("/etc/other"))
	assert.False(t, view.InRoot("/run/other"))
}

func TestAViewLeavesOutTheSubmountsOfAPlainBindMount(t *testing.T) {
	for _, recursive := range []bool{false, true} {
		view := NewView(openForTest(t, "/", recursive))
		_, err := view.ReadDir("/proc/sys", 1)
		assert.Equal(t, recursive, err == nil, "%v", err)
	}
}

func TestAViewStopsAfterTooManyLookups(t *testing.T) {
	view := NewView(openTree(t, nil, "/file"))
	_, err := view.ReadFile(strings.Repeat("/a/..", maxViewWork/stepCost)+"/file", 100)
	assert.ErrorIs(t, err, errViewWork)
}
