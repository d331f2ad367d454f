package mounts

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestInterpreterParsesAShebangAsTheKernelDoes(t *testing.T) {
	dir := t.TempDir()
	source, err := Open(dir, false)
	require.NoError(t, err)
	defer source.Close()

	for text, want := range map[string]string{
		"#!/bin/sh\n":               "/bin/sh",
		"#! \t/proc/self/exe arg\n": "/proc/self/exe",
		"#!relative":                "relative",
		"#!/a\x00/b":                "/a",
		"\x7fELF":                   "",
		"":                          "",
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "file"), []byte(text), 0o600))
		assert.Equal(t, want, source.Interpreter("/file"), text)
	}

	require.NoError(t, unix.Mkfifo(filepath.Join(dir, "fifo"), 0o600))
	assert.Empty(t, source.Interpreter("/fifo"))
}

func TestALookupCannotEscapeFromASource(t *testing.T) {
	outside := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(outside, "canary"), []byte("#!canary"), 0o600))
	dir := t.TempDir()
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

func TestAppendToFollowsNoSymlink(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	outside := t.TempDir()
	require.NoError(t, os.Symlink(outside, dir+"/dir-link"))
	require.NoError(t, os.Symlink(outside+"/file", dir+"/file-link"))

	for _, path := range []string{dir + "/dir-link/log", dir + "/dir-link/new/log", dir + "/file-link", "/dev/null"} {
		_, err := AppendTo(path)
		require.Error(t, err, path)
	}
	created, err := os.ReadDir(outside)
	require.NoError(t, err)
	assert.Empty(t, created)

	f, err := AppendTo(dir + "/new/log")
	require.NoError(t, err)
	assert.NoError(t, f.Close())
}

func TestLocateLimitsItsWork(t *testing.T) {
	var resolver Resolver
	deep := t.TempDir() + strings.Repeat("/a", 1900)
	resolver.Locate(deep)
	require.NoError(t, resolver.Err())

	for i := range 1000 {
		resolver.Locate(fmt.Sprint(deep, i))
	}
	require.ErrorContains(t, resolver.Err(), "use fewer or shorter paths")
	assert.Less(t, resolver.pathBytes, maxPathBytes+len(deep)+10)
}

func TestUnpinDeletesNoFile(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("only root may unmount")
	}
	dir := t.TempDir()
	require.NoError(t, Unpin(dir), "a container with no pins")

	file := filepath.Join(pinDir(dir), "file")
	require.NoError(t, os.Mkdir(pinDir(dir), 0o700))
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	require.Error(t, Unpin(dir))
	assert.FileExists(t, file)
}
