// Package privilege takes privileges from every thread of the process, which Go can do only in a program without cgo.
package privilege

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Call makes a system call on every thread.
func Call(number, a, b uintptr) error {
	if _, _, errno := syscall.AllThreadsSyscall6(number, a, b, 0, 0, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// SetFlag turns on a setting of prctl.
func SetFlag(flag uintptr) error { return Call(unix.SYS_PRCTL, flag, 1) }

// KeepOnly leaves the process the capabilities in set, which has a bit for each.
func KeepOnly(set uint32) error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	sets := [2]unix.CapUserData{{Effective: set, Permitted: set}}
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET, uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&sets)), 0); errno != 0 { //nolint:gosec // capset takes pointers.
		return errno
	}
	return nil
}
