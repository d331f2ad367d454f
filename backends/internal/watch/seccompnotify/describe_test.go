package seccompnotify

import (
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// addressOf returns the address of a value, which stays in place until the test ends.
func addressOf[T any](t *testing.T, value *T) uint64 {
	var pinner runtime.Pinner
	pinner.Pin(value)
	t.Cleanup(pinner.Unpin)
	return uint64(uintptr(unsafe.Pointer(value)))
}

func cString(t *testing.T, text string) uint64 {
	pointer, err := unix.BytePtrFromString(text)
	require.NoError(t, err)
	return addressOf(t, pointer)
}

// describeOwn describes a system call as if the test's own process had made it.
func describeOwn(t *testing.T, number int32, args [6]uint64) (backends.Event, unix.Errno) {
	own := memory{pid: os.Getpid()}
	if own.readString(cString(t, "probe"), pageSize) != "probe" {
		t.Skip("process_vm_readv(2) is not available")
	}
	return describe(&notification{pid: uint32(own.pid), number: number, args: args})
}

func TestDescribeOpen(t *testing.T) {
	dir, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	require.NoError(t, os.Symlink("target", dir+"/link"))
	name := cString(t, dir+"/link")

	event, errno := describeOwn(t, unix.SYS_OPENAT, [6]uint64{atFDCWD, name, unix.O_WRONLY})
	assert.Zero(t, errno)
	assert.Equal(t, policy.EventWrite, event.Kind)
	assert.Equal(t, dir+"/link", event.File)
	assert.Equal(t, dir+"/target", event.Resolved)

	event, errno = describeOwn(t, unix.SYS_OPENAT, [6]uint64{atFDCWD, name, unix.O_RDONLY})
	assert.Zero(t, errno)
	assert.Zero(t, event)

	_, errno = describeOwn(t, unix.SYS_OPENAT, [6]uint64{atFDCWD, 0, unix.O_WRONLY})
	assert.Equal(t, unix.EFAULT, errno, "a call with an unreadable path must fail")
}

func TestDescribeExec(t *testing.T) {
	exec := func(program string, args ...string) (backends.Event, unix.Errno) {
		argv, err := syscall.SlicePtrFromStrings(args)
		require.NoError(t, err)
		return describeOwn(t, unix.SYS_EXECVE, [6]uint64{cString(t, program), addressOf(t, &argv[0])})
	}
	self, err := os.Executable()
	require.NoError(t, err)

	acrossPages := strings.Repeat("x", 3*pageSize)
	event, errno := exec(self, "name", "", acrossPages)
	assert.Zero(t, errno)
	assert.Equal(t, []string{"name", "", acrossPages}, event.Args)
	assert.False(t, event.ArgsUnknown)

	event, _ = exec(self, strings.Repeat("x", maxArgBytes), "too much")
	assert.True(t, event.ArgsUnknown)

	event, errno = exec(self + "-missing")
	assert.Equal(t, unix.ENOENT, errno)
	assert.Zero(t, event)
}

func TestParseStatus(t *testing.T) {
	const head = "Name:\tsh\nPPid:\t40\nUid:\t1000\t0\t0\t0\n"
	for text, want := range map[string]status{
		"":                           {},
		head + "NStgid:\t41\n":       {innerPid: 41, hostParentPid: 40, uid: 1000},
		head + "NStgid:\t41\t7\t1\n": {innerPid: 7, inPidNamespace: true, hostParentPid: 40, uid: 1000},
	} {
		assert.Equal(t, want, parseStatus([]byte(text)), text)
	}
}
