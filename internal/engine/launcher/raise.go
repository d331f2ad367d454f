package launcher

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// notifyOfRaise loads a seccomp filter that holds up a raise(3) of SIGHUP, SIGINT, SIGABRT or SIGTERM, and returns its
// notification descriptor, for the shim to take.
//
// Deno catches those signals even if the script does not. It then restores the default action, and raises the signal
// again. The kernel drops that for the init of a PID namespace, so Deno would go on to abort, and end with SIGSEGV.
//
// The filter confines nothing, so this returns zero if the kernel refuses it, as it does below another such filter.
func notifyOfRaise() (fd int) {
	const (
		load, jumpIfEqual, ret = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_RET
		// These are offsets in struct seccomp_data on a little-endian CPU.
		number, thirdArgument = 0, 32
	)
	filter := [...]unix.SockFilter{
		{Code: load, K: number},
		{Code: jumpIfEqual, K: unix.SYS_TGKILL, Jf: 6},
		{Code: load, K: thirdArgument},
		{Code: jumpIfEqual, K: uint32(unix.SIGHUP), Jt: 3},
		{Code: jumpIfEqual, K: uint32(unix.SIGINT), Jt: 2},
		{Code: jumpIfEqual, K: uint32(unix.SIGABRT), Jt: 1},
		{Code: jumpIfEqual, K: uint32(unix.SIGTERM), Jf: 1},
		{Code: ret, K: unix.SECCOMP_RET_USER_NOTIF},
		{Code: ret, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH
	listener, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags,
		uintptr(unsafe.Pointer(&program))) //nolint:gosec // seccomp takes a pointer.
	if errno != 0 {
		return 0
	}
	return int(listener)
}
