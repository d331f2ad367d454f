package runner

import (
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// allowedCalls are what Go's runtime and WASI's files need. There is no socket, exec, mount or ptrace.
var allowedCalls = []uint32{
	unix.SYS_READ, unix.SYS_WRITE, unix.SYS_FUTEX, unix.SYS_PREAD64, unix.SYS_PWRITE64, unix.SYS_LSEEK, unix.SYS_CLOSE,
	unix.SYS_OPENAT, unix.SYS_FSTAT, unix.SYS_NEWFSTATAT, unix.SYS_GETDENTS64, unix.SYS_READLINKAT, unix.SYS_FCNTL,
	unix.SYS_MKDIRAT, unix.SYS_UNLINKAT, unix.SYS_RENAMEAT, unix.SYS_LINKAT, unix.SYS_SYMLINKAT, unix.SYS_UTIMENSAT,
	unix.SYS_FTRUNCATE, unix.SYS_FSYNC, unix.SYS_FDATASYNC, unix.SYS_UMASK, unix.SYS_PPOLL, sysPoll,
	unix.SYS_MMAP, unix.SYS_MUNMAP, unix.SYS_MPROTECT, unix.SYS_MREMAP, unix.SYS_MADVISE,
	unix.SYS_EPOLL_CREATE1, unix.SYS_EPOLL_CTL, unix.SYS_EPOLL_PWAIT, unix.SYS_EVENTFD2,
	unix.SYS_RT_SIGACTION, unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGRETURN, unix.SYS_SIGALTSTACK, unix.SYS_TGKILL, unix.SYS_RESTART_SYSCALL,
	unix.SYS_NANOSLEEP, unix.SYS_CLOCK_GETTIME, unix.SYS_SCHED_YIELD, unix.SYS_SCHED_GETAFFINITY, unix.SYS_GETRANDOM,
	unix.SYS_GETPID, unix.SYS_GETTID, unix.SYS_EXIT, unix.SYS_EXIT_GROUP,
	// These are for seal, after which they can gain nothing.
	unix.SYS_CHROOT, unix.SYS_CHDIR, unix.SYS_CAPSET,
}

// filterSyscalls makes every other call fail, in every thread. clone can make threads alone.
func filterSyscalls() error {
	const numberAt, archAt, firstArgumentAt = 0, 4, 16
	load := func(at uint32) unix.SockFilter {
		return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: at}
	}
	// These two let the next instruction run if their test holds, and skip it if not.
	ifEqual := func(k uint32) unix.SockFilter { return unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ, K: k, Jf: 1} }
	unlessEqual := func(k uint32) unix.SockFilter { return unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ, K: k, Jt: 1} }
	allow := unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW}
	deny := unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.ENOSYS)}

	filter := []unix.SockFilter{load(archAt), unlessEqual(auditArch), deny, load(numberAt)}
	for _, call := range allowedCalls {
		filter = append(filter, ifEqual(call), allow)
	}
	const namespaces = unix.CLONE_NEWNS | unix.CLONE_NEWUSER | unix.CLONE_NEWNET | unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS | unix.CLONE_NEWCGROUP
	filter = slices.Concat(filter, []unix.SockFilter{
		unlessEqual(unix.SYS_CLONE), deny,
		load(firstArgumentAt), {Code: unix.BPF_ALU | unix.BPF_AND, K: unix.CLONE_THREAD | namespaces}, ifEqual(unix.CLONE_THREAD), allow, deny,
	})
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}                                                                             //nolint:gosec // It is short.
	thread, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program))) //nolint:gosec // seccomp takes a pointer.
	if errno != 0 || thread != 0 {
		return fmt.Errorf("load the seccomp filter: %w", errno)
	}
	return nil
}
