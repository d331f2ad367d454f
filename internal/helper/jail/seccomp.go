package jail

import (
	"fmt"
	"slices"
	"unsafe"

	seccomp "github.com/elastic/go-seccomp-bpf"
	"github.com/elastic/go-seccomp-bpf/arch"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

const namespaceFlags = unix.CLONE_NEWNS | unix.CLONE_NEWUSER | unix.CLONE_NEWNET | unix.CLONE_NEWPID |
	unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP

// cloneThread matches a clone that creates a thread and no namespace. Go's runtime makes such calls at any time.
var cloneThread = seccomp.NameWithConditions{
	Name: "clone",
	Conditions: seccomp.ArgumentConditions{
		{Argument: 0, Operation: seccomp.BitsSet, Value: unix.CLONE_THREAD},
		{Argument: 0, Operation: seccomp.BitsNotSet, Value: namespaceFlags},
	},
}

// assembleFilter returns a program that allows the given system calls and cloneThread. It fails all others with
// ENOSYS, including those of another ABI, such as i386 and x32 on x86-64.
func assembleFilter(syscalls []int, restricted []Restriction) ([]bpf.Instruction, error) {
	// The assembler takes names, but its names differ between architectures (newfstatat is fstatat on arm64), and a
	// wrong one would show only at run time. The compiler checks the SYS_* constants.
	native, err := arch.GetInfo("")
	if err != nil {
		return nil, err
	}
	allowed := seccomp.SyscallGroup{
		Action:             seccomp.ActionAllow,
		NamesWithCondtions: []seccomp.NameWithConditions{cloneThread},
	}
	for _, number := range syscalls {
		name, ok := native.SyscallNumbers[number]
		if !ok {
			return nil, fmt.Errorf("system call %d is unknown on %s", number, native.Name)
		}
		allowed.Names = append(allowed.Names, name)
	}

	policy := seccomp.Policy{DefaultAction: seccomp.ActionErrno, Syscalls: []seccomp.SyscallGroup{allowed}}
	program, err := policy.Assemble()
	if err != nil {
		return nil, err
	}

	// The assembler's default action can only return EPERM. ENOSYS makes callers fall back to an older system call.
	for i, instruction := range program {
		if instruction == returnErrno(unix.EPERM) {
			program[i] = returnErrno(unix.ENOSYS)
		}
	}

	var prefix []bpf.Instruction
	for _, restriction := range restricted {
		prefix = append(prefix, restriction.assemble(uint32(native.ID))...)
	}
	return append(prefix, program...), nil
}

// assemble returns instructions that allow the system call if it meets the restriction, and otherwise fall through.
//
// The library's assembler cannot do this. After a failed condition it leaves the argument in the accumulator, and then
// compares that with the number of the next system call that has conditions.
func (r Restriction) assemble(auditArch uint32) []bpf.Instruction {
	// These are offsets in struct seccomp_data on a little-endian CPU.
	const number, arch, argumentLow, argumentHigh, argumentSize = 0, 4, 16, 20, 8
	type test struct {
		offset        uint32
		jump          bpf.JumpTest
		value, ignore uint32
	}
	tests := []test{
		{offset: arch, jump: bpf.JumpEqual, value: auditArch},
		{offset: number, jump: bpf.JumpEqual, value: uint32(r.Syscall)}, //nolint:gosec // It is a small number.
		{offset: argumentHigh, jump: bpf.JumpEqual, value: 0},
		{offset: argumentLow, jump: bpf.JumpGreaterOrEqual, value: r.FirstArgument.Min},
		{offset: argumentLow, jump: bpf.JumpLessOrEqual, value: r.FirstArgument.Max},
	}
	for _, other := range r.Others {
		offset := argumentLow + argumentSize*other.Index
		tests = append(tests, test{offset: offset, jump: bpf.JumpEqual, value: other.Value, ignore: other.Ignore})
	}

	// The program is built from its end, because each failed test jumps over all that follows it.
	program := []bpf.Instruction{bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}}
	for _, t := range slices.Backward(tests) {
		step := []bpf.Instruction{bpf.LoadAbsolute{Off: t.offset, Size: 4}}
		if t.ignore != 0 {
			step = append(step, bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: ^t.ignore})
		}
		step = append(step, bpf.JumpIf{Cond: t.jump, Val: t.value, SkipFalse: uint8(len(program))}) //nolint:gosec // It is short.
		program = append(step, program...)
	}
	return program
}

func returnErrno(errno unix.Errno) bpf.Instruction {
	return bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(errno)} //nolint:gosec // An errno is below 4096.
}

// loadFilter installs the filter on every thread. It does not use the library's LoadFilter, which ignores the thread
// ID that seccomp(2) returns when SECCOMP_FILTER_FLAG_TSYNC fails, and so reports success with no filter installed.
func loadFilter(syscalls []int, restricted []Restriction) error {
	program, err := assembleFilter(syscalls, restricted)
	if err != nil {
		return err
	}
	raw, err := bpf.Assemble(program)
	if err != nil {
		return err
	}
	filter := make([]unix.SockFilter, len(raw))
	for i, instruction := range raw {
		filter[i] = unix.SockFilter{Code: instruction.Op, Jt: instruction.Jt, Jf: instruction.Jf, K: instruction.K}
	}

	fprog := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]} //nolint:gosec // There are few system calls.
	thread, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC,
		uintptr(unsafe.Pointer(&fprog))) //nolint:gosec // seccomp takes a pointer.
	if errno != 0 {
		return errno
	}
	if thread != 0 {
		return fmt.Errorf("thread %d cannot be synchronized", thread)
	}
	return nil
}
