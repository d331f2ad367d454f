package seccompnotify

import (
	"bytes"
	"encoding/binary"

	"golang.org/x/sys/unix"
)

const (
	// pageSize is the unit of reading. Real pages are never smaller, so each unit is either readable as a whole or not
	// at all.
	pageSize = 4096
	// maxCachedPages bounds the memory that one system call's arguments can make the shim keep.
	maxCachedPages = 64
	// maxArgBytes is how much of a command line is read.
	maxArgBytes = 512 << 10
	pointerSize = 8
)

// memory reads another process's memory with process_vm_readv(2). A read that fails returns less, and sets unreadable.
type memory struct {
	pid int
	// pages caches what has been read, by address.
	pages map[uint64][]byte
	// unreadable is set once a read has failed. The kernel may still be able to read that memory for the workload.
	unreadable bool
}

// page returns the page that starts at an address, or nothing if it cannot be read.
func (m *memory) page(start uint64) []byte {
	if page, ok := m.pages[start]; ok {
		return page
	}

	page := make([]byte, pageSize)
	local := []unix.Iovec{{Base: &page[0], Len: pageSize}}
	remote := []unix.RemoteIovec{{Base: uintptr(start), Len: pageSize}}
	n, _ := unix.ProcessVMReadv(m.pid, local, remote, 0)
	if n <= 0 {
		m.unreadable = true
	}
	page = page[:max(n, 0)]

	if m.pages == nil || len(m.pages) > maxCachedPages {
		m.pages = map[uint64][]byte{}
	}
	m.pages[start] = page
	return page
}

// restOfPage returns the memory from an address to the end of its page.
func (m *memory) restOfPage(address uint64) []byte {
	offset := address % pageSize
	page := m.page(address - offset)
	return page[min(offset, uint64(len(page))):]
}

func (m *memory) readBytes(address uint64, size int) []byte {
	var data []byte
	for len(data) < size {
		chunk := m.restOfPage(address + uint64(len(data)))
		if len(chunk) == 0 {
			break
		}
		data = append(data, chunk[:min(len(chunk), size-len(data))]...)
	}
	return data
}

func (m *memory) readUint64(address uint64) uint64 {
	var word [8]byte
	copy(word[:], m.readBytes(address, len(word)))
	return binary.NativeEndian.Uint64(word[:])
}

// readString reads a NUL-terminated string. It stops at the end of the page in which it reaches limit bytes.
func (m *memory) readString(address uint64, limit int) string {
	var text []byte
	for len(text) < limit {
		chunk, _, terminated := bytes.Cut(m.restOfPage(address+uint64(len(text))), []byte{0})
		text = append(text, chunk...)
		if terminated || len(chunk) == 0 {
			break
		}
	}
	return string(text)
}

// readArgv reads an argument vector of up to maxArgBytes, and reports whether that was all of it.
func (m *memory) readArgv(address uint64) (args []string, complete bool) {
	if address == 0 {
		return nil, true
	}

	for remaining := maxArgBytes; remaining > 0; address += pointerSize {
		pointer := m.readUint64(address)
		if pointer == 0 {
			return args, true
		}
		arg := m.readString(pointer, remaining)
		args = append(args, arg)
		remaining -= len(arg) + 1
	}
	return args, false
}
