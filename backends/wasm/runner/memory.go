package runner

import (
	"github.com/tetratelabs/wazero/experimental"
	"golang.org/x/sys/unix"
)

// linearMemory is a module's memory. Address space for its maximum size is reserved at once, so that growing copies
// nothing, and only the pages in use count against the container's limit.
type linearMemory []byte

// reserveMemory maps maxSize bytes with PROT_NONE. If that fails, the memory is empty and cannot grow.
func reserveMemory(_, maxSize uint64) experimental.LinearMemory {
	const flags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE
	pages, _ := unix.Mmap(-1, 0, int(maxSize), unix.PROT_NONE, flags) //nolint:gosec // maxSize is at most 4 GiB.
	return linearMemory(pages)
}

// Reallocate makes the first size bytes accessible. It returns nil if it cannot.
func (m linearMemory) Reallocate(size uint64) []byte {
	if size > uint64(len(m)) {
		return nil
	}
	if err := unix.Mprotect(m[:size], unix.PROT_READ|unix.PROT_WRITE); err != nil {
		return nil
	}
	return m[:size:size]
}

// Free does nothing, since the process exits when the module does.
func (linearMemory) Free() {}
