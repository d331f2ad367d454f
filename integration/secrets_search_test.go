package integration

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// This file searches a sandbox, and the host around it, for the real keys.

const (
	// keyMarker is in every real key. No placeholder has an underscore after its prefix.
	keyMarker = "Real_Key_"
	// keyPattern matches keyMarker and does not contain it, so a search with it brings no key into the sandbox.
	keyPattern = "Real[_]Key[_]"
	keyPrefix  = "sk-ant-api03-"
)

func newRealKey() string { return keyPrefix + keyMarker + rand.Text() }

// searchInside lists the environments, command lines and files in a sandbox that match a pattern. It leaves out the
// host's programs.
func searchInside(pattern string) string {
	return `for dir in /*; do case $dir in /proc|/sys|/dev|/usr|/lib|/lib64|/bin|/test) ;; *) dirs="$dirs $dir";; esac; done
		files=$(busybox find $dirs /dev/shm -type f)
		busybox grep -l "` + pattern + `" /proc/[0-9]*/environ /proc/[0-9]*/cmdline $files || true`
}

// assertKeysAreOutside searches everywhere for the real keys. As a control, each search must find the placeholder, which
// is in the variable KEY. inside runs a script in the sandbox.
func (h *host) assertKeysAreOutside(inside func(script string) string) (placeholder string) {
	h.Helper()
	placeholder = strings.TrimSpace(inside(`busybox env >/tmp/environment; echo "$KEY"`))
	require.Regexp(h, "^"+keyPrefix+"[A-Za-z0-9]+$", placeholder)
	assert.Len(h, placeholder, len(newRealKey()))

	assert.Subset(h, strings.Fields(inside(searchInside("$KEY"))), []string{"/proc/1/environ", "/tmp/environment"})
	assert.Empty(h, inside(searchInside(keyPattern)), "in the sandbox")

	for what, search := range map[string]func(text string) []string{"files": h.searchHostFiles, "memory": h.searchMemory} {
		assert.NotEmpty(h, search(placeholder), "the placeholder in the host's %s", what)
		assert.Empty(h, search(keyMarker), "a key in the host's %s", what)
	}
	return placeholder
}

// searchHostFiles returns the files that have a text, among the bundles, the state, the logs, and every process's
// command line and environment.
func (h *host) searchHostFiles(text string) (found []string) {
	// Only a VM's kernel and its disk are larger, and searchInside reads what is on that disk.
	const maxSize = 8 * mib
	const bundles = "/io.containerd.runtime.v2.task"

	paths := append(glob("/proc/[0-9]*/cmdline", "/proc/[0-9]*/environ"), h.log(), h.auditLog)
	for _, root := range []string{h.state() + bundles, h.dir + "/root" + bundles, "/run/bulkhead"} {
		_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() && (entry.Name() == "rootfs" || entry.Name() == "pins") {
				return fs.SkipDir
			}
			if info, err := os.Lstat(path); err == nil && info.Mode().IsRegular() && info.Size() <= maxSize {
				paths = append(paths, path)
			}
			return nil
		})
	}
	return slices.DeleteFunc(paths, func(path string) bool { return !strings.Contains(readFile(path), text) })
}

// keyHolders are the programs that may have a key in their memory: the clients' own, and the three of bulkhead's that
// carry it to the server. nerdctl's logger loads the container from containerd. The names are as in /proc/PID/comm.
var keyHolders = []string{
	"containerd", "nerdctl", "dockerd", "kubelet", "kube-apiserver", "etcd",
	"bulkhead-reside", "bulkhead-gatewa", proxyName,
}

// searchMemory returns the processes that have a text in their memory. The tests have a PID namespace of their own, so
// those are the workload on runc, and the sentry, the gofer, the VMM and the file server on the other backends.
func (h *host) searchMemory(text string) (found []string) {
	for _, dir := range glob("/proc/[0-9]*") {
		name := strings.TrimSpace(readFile(dir + "/comm"))
		isTest := dir == fmt.Sprintf("/proc/%d", os.Getpid())
		if !isTest && !slices.Contains(keyHolders, name) && memoryContains(dir, []byte(text)) {
			found = append(found, dir+" "+name)
		}
	}
	return found
}

// memoryContains searches a process's writable mappings. dir is its directory in /proc.
func memoryContains(dir string, text []byte) bool {
	memory, err := os.Open(dir + "/mem")
	if err != nil {
		return false // It has exited.
	}
	defer memory.Close()
	pagemap, err := os.Open(dir + "/pagemap")
	if err != nil {
		return false
	}
	defer pagemap.Close()

	for line := range strings.Lines(readFile(dir + "/maps")) {
		var start, end int64
		var permissions string
		_, err := fmt.Sscanf(line, "%x-%x %s", &start, &end, &permissions)
		if err == nil && strings.HasPrefix(permissions, "rw") && mappingContains(memory, pagemap, start, end, text) {
			return true
		}
	}
	return false
}

// mappingContains reads only the pages that are in use. Reading the others would allocate all of a guest's memory.
func mappingContains(memory, pagemap *os.File, start, end int64, text []byte) bool {
	const entrySize, presentOrSwapped = 8, 3 << 62
	pageSize := int64(os.Getpagesize())
	entries := make([]byte, 4096*entrySize)
	// Each read includes the start of the next page, where the text may go on.
	page := make([]byte, int(pageSize)+len(text))

	for address := start; address < end; {
		size, _ := pagemap.ReadAt(entries, address/pageSize*entrySize)
		if size == 0 {
			return false
		}
		for entry := range slices.Chunk(entries[:size], entrySize) {
			if address < end && binary.NativeEndian.Uint64(entry)&presentOrSwapped != 0 {
				size, _ := memory.ReadAt(page, address)
				if bytes.Contains(page[:size], text) {
					return true
				}
			}
			address += pageSize
		}
	}
	return false
}
