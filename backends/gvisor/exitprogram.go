package gvisor

import (
	"encoding/binary"
	"fmt"
	"os"
	"runtime"
)

// exitCode has the ELF machine type, and the instructions for exit(0), of each architecture that gVisor runs on.
var exitCode = map[string]struct {
	machine      uint16
	instructions string
}{
	"amd64": {62, "\x31\xff" + "\xb8\x3c\x00\x00\x00" + "\x0f\x05"},              // xor edi, edi; mov eax, 60; syscall
	"arm64": {183, "\x00\x00\x80\xd2" + "\xa8\x0b\x80\xd2" + "\x01\x00\x00\xd4"}, // mov x0, #0; mov x8, #93; svc #0
}

// elfHeaders is an Elf64_Ehdr followed by one Elf64_Phdr. debug/elf has these types, but would enlarge every shim.
type elfHeaders struct {
	Ident                                                       [16]byte
	Type, Machine                                               uint16
	Version                                                     uint32
	Entry, Phoff, Shoff                                         uint64
	Flags                                                       uint32
	Ehsize, Phentsize, Phnum, Shentsize, Shnum, Shstrndx        uint16
	SegmentType, SegmentFlags                                   uint32
	Offset, VirtualAddr, PhysicalAddr, FileSize, MemSize, Align uint64
}

// writeExitProgram writes an executable that does nothing but exit. runsc mounts a container's files only to run a program,
// and a holder must run neither an image's code nor anything that a monitor would report.
func writeExitProgram(path string) error {
	code, known := exitCode[runtime.GOARCH]
	if !known {
		return fmt.Errorf("gVisor does not run on %s", runtime.GOARCH)
	}

	const (
		etExec, ptLoad, readAndExecute = 2, 1, 5
		ehdrSize, phdrSize             = 64, 56
		address                        = 0x400000
	)
	size := uint64(ehdrSize + phdrSize + len(code.instructions))
	program, err := binary.Append(nil, binary.LittleEndian, elfHeaders{
		Ident:   [16]byte{0x7f, 'E', 'L', 'F', 2, 1, 1}, // 64 bits, little-endian, version 1
		Type:    etExec,
		Machine: code.machine,
		Version: 1,
		Entry:   address + ehdrSize + phdrSize,
		Phoff:   ehdrSize, Ehsize: ehdrSize, Phentsize: phdrSize, Phnum: 1,

		SegmentType: ptLoad, SegmentFlags: readAndExecute,
		VirtualAddr: address, FileSize: size, MemSize: size, Align: 0x10000,
	})
	if err != nil {
		return err
	}
	if err := os.WriteFile(path, append(program, code.instructions...), 0o600); err != nil {
		return err
	}
	return os.Chmod(path, 0o555)
}
