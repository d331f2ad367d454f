package integration

import (
	"context"
	"crypto/rand"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const componentCache = "/var/cache/bulkhead/component"

// uncachedComponent returns a minimal component that differs from every other, by the name of a custom section.
func uncachedComponent(body string) string {
	return minimalComponent(body) + wasmSection(0, lengthPrefixed(rand.Text()))
}

// compiledFiles returns the cache's files of compiled code, which wasmtime writes as ELF.
func compiledFiles() (files []string) {
	_ = filepath.WalkDir(componentCache, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() && hasELFMagic(path) {
			files = append(files, path)
		}
		return nil
	})
	return files
}

func hasELFMagic(path string) bool {
	file := must(os.Open(path))
	defer file.Close()
	magic := make([]byte, 4)
	_, _ = file.Read(magic)
	return string(magic) == "\x7fELF"
}

// newlyCompiled returns the files that do adds to the cache.
func newlyCompiled(do func()) []string {
	before := compiledFiles()
	do()
	return slices.DeleteFunc(compiledFiles(), func(file string) bool { return slices.Contains(before, file) })
}

func TestComponentCompilesOnceAndAgainIfItsCacheIsDamaged(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default").withProfile("component", "")
	component := withComponent(t, uncachedComponent(runFails))
	run := func() { require.Equal(t, result{code: 1}, h.run("", component)) }
	added := newlyCompiled(run)
	require.Len(t, added, 1)
	file := added[0]
	code, first := readFile(file), must(os.Stat(file))

	assert.Empty(t, newlyCompiled(run))
	assert.Equal(t, first.ModTime(), must(os.Stat(file)).ModTime(), "the second run used the first one's code")

	for damage, do := range map[string]func() error{
		"truncated":   func() error { return os.Truncate(file, first.Size()/2) },
		"emptied":     func() error { return os.Truncate(file, 0) },
		"overwritten": func() error { return os.WriteFile(file, []byte(strings.Repeat("x", len(code))), 0o600) },
		"altered in one byte": func() error {
			altered := []byte(code)
			altered[len(altered)/4]++
			return os.WriteFile(file, altered, 0o600)
		},
		"deleted": func() error { return os.Remove(file) },
	} {
		require.NoError(t, do())
		run()
		assert.True(t, code == readFile(file), "the entry was %s, and is whole again", damage)
	}

	for _, source := range []string{componentCache, file} {
		h.requireCreateRefused("mount.protected", component, bind(source, "/cache"))
	}
}

func TestComponentIsCompiledAgainIfItOrItsEngineChanges(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	engine := t.TempDir() + "/libwasmtime.so"
	shell(t, "cp "+toolsDir+"/libwasmtime.so "+engine)
	h := newHost(t, sharedDaemon(t), "default").withProfile("component", withEngine(engine))
	program := writeFile(t, t.TempDir()+"/c.wasm", minimalComponent(runSucceeds))
	exitsWith := func(code int) func() {
		return func() {
			require.Equal(t, result{code: code}, h.run("", bind(program, "/c.wasm", "ro"), oci.WithProcessArgs("/c.wasm")))
		}
	}
	exitsWith(0)()

	// The new component has the old one's path, inode, size and time of modification.
	before := must(os.Stat(program))
	writeFile(t, program, minimalComponent(runFails))
	require.NoError(t, os.Chtimes(program, before.ModTime(), before.ModTime()))
	exitsWith(1)()
	assert.Empty(t, newlyCompiled(exitsWith(1)))

	shell(t, "echo upgraded >>"+engine)
	assert.Len(t, newlyCompiled(exitsWith(1)), 1)
}

func TestComponentsThatStartTogetherShareOneEntry(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default").withProfile("component", "")
	component := withComponent(t, uncachedComponent(runFails))
	var containers [4]*container
	for i := range containers {
		containers[i] = h.newContainer(newID(), "", component)
	}
	assert.Len(t, newlyCompiled(func() {
		inParallel(len(containers), len(containers), func(i int) { assert.NoError(t, containers[i].create(nil)) })
	}), 1)
	for _, c := range containers {
		require.NoError(t, c.Start(h.ctx))
		assert.Equal(t, result{code: 1}, c.finish())
	}
}

func TestComponentLeavesNothingIfItsClientGivesUpWhileItCompiles(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := newHost(t, sharedDaemon(t), "default").withProfile("component", "")
	c := h.newContainer(newID(), "", withComponent(t, readFile(toolComponent)+wasmSection(0, lengthPrefixed(rand.Text()))))
	compiling := func() bool {
		return slices.ContainsFunc(processes(), func(line string) bool { return strings.HasSuffix(line, "component compile ") })
	}
	ctx, giveUp := context.WithCancel(h.ctx)
	defer giveUp()
	failure := make(chan error)
	assert.Empty(t, newlyCompiled(func() {
		go func() {
			_, err := c.meta.NewTask(ctx, c.ioCreator(nil))
			failure <- err
		}()
		eventually(t, "the compiler to start", compiling)
		giveUp()
		require.Error(t, <-failure)
		eventually(t, "the compiler to end", func() bool { return !compiling() })
		c.awaitCleanup()
	}))
}

// No test runs toolComponent before this one, so the entry that it makes is the one that the others use.
func TestComponentMayNeedMoreMemoryToCompileThanItsLimit(t *testing.T) {
	notUnderEmulation(t, sameOnEveryHost)
	h := componentHost(t, sharedDaemon(t), "default", "limits.memory = '96MiB'")
	require.NoError(t, os.RemoveAll(componentCache))
	c := h.startIdle(moduleArgs("idle"))
	assert.EqualValues(t, 96*mib, c.usage().memoryLimit)
	assert.Len(t, compiledFiles(), 1)
}
