package mounts

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestInterpreterReadsWhatTheKernelWould(t *testing.T) {
	dir := t.TempDir()
	source, err := Open(dir, false)
	require.NoError(t, err)
	defer source.Close()
	for text, want := range map[string]string{
		"#!/bin/sh\n": "/bin/sh", "#! \t/proc/self/exe arg\n": "/proc/self/exe", "#!relative": "relative", "#!/a\x00/b": "/a", "\x7fELF": "", "": "",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), []byte(text), 0o600))
		assert.Equal(t, want, source.Interpreter("/file"), text)
	}
	require.NoError(t, unix.Mkfifo(filepath.Join(dir, "fifo"), 0o600))
	assert.Empty(t, source.Interpreter("/fifo"))
}

func TestLookingInsideASourceNeverLeavesIt(t *testing.T) {
	outside, dir := t.TempDir(), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(outside, "canary"), []byte("#!canary"), 0o600))
	require.NoError(t, os.Symlink(outside, filepath.Join(dir, "link")))
	source, err := Open(dir, false)
	require.NoError(t, err)
	defer source.Close()

	entry, err := source.Entry("/link")
	require.NoError(t, err)
	assert.Equal(t, outside, entry.Target)
	for _, path := range []string{"/link/canary", "/../" + filepath.Base(outside) + "/canary"} {
		_, err := source.Entry(path)
		require.Error(t, err, path)
		assert.Empty(t, source.Interpreter(path), path)
	}
}

func TestALogFileIsNotOpenedThroughASymlink(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	outside := t.TempDir()
	require.NoError(t, os.Symlink(outside, dir+"/folder"))
	require.NoError(t, os.Symlink(outside+"/file", dir+"/file"))
	for _, path := range []string{dir + "/folder/log", dir + "/folder/new/log", dir + "/file", "/dev/null"} {
		_, err := AppendTo(path)
		require.Error(t, err, path)
	}
	made, err := os.ReadDir(outside)
	require.NoError(t, err)
	assert.Empty(t, made)

	f, err := AppendTo(dir + "/new/log")
	require.NoError(t, err)
	assert.NoError(t, f.Close())
}

func TestUnpinDeletesNoFile(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root may unmount")
	}
	dir := t.TempDir()
	require.NoError(t, Unpin(dir), "with no pins")
	file := filepath.Join(pinDir(dir), "file")
	require.NoError(t, os.Mkdir(pinDir(dir), 0o700))
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	require.Error(t, Unpin(dir))
	assert.FileExists(t, file)
}
