package jail

import (
	"os"
	"slices"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// IDs are a user ID and a group ID.
type IDs struct {
	UID, GID uint32
}

// User is who a jailed process runs as.
type User struct {
	// IDs become the real, effective and saved IDs.
	IDs
	// Groups are the supplementary groups.
	Groups []uint32
	// Filesystem, if set, holds other IDs for access to files alone. See setfsuid(2).
	Filesystem *IDs
}

// become switches to the user. The capabilities in keep stay permitted, and the caller must drop the rest.
func (u *User) become(keep []int) error {
	// Without this, the kernel clears the permitted capabilities when the last UID stops being 0.
	if err := allThreads(unix.SYS_PRCTL, unix.PR_SET_KEEPCAPS, 1); err != nil {
		return os.NewSyscallError("prctl", err)
	}

	// These three functions of package syscall act on every thread.
	groups := make([]int, len(u.Groups))
	for i, gid := range u.Groups {
		groups[i] = int(gid)
	}
	if err := syscall.Setgroups(groups); err != nil {
		return os.NewSyscallError("setgroups", err)
	}
	if err := syscall.Setresgid(int(u.GID), int(u.GID), int(u.GID)); err != nil {
		return os.NewSyscallError("setresgid", err)
	}
	if err := syscall.Setresuid(int(u.UID), int(u.UID), int(u.UID)); err != nil {
		return os.NewSyscallError("setresuid", err)
	}

	if u.Filesystem != nil {
		if err := setFilesystemIDs(*u.Filesystem, keep); err != nil {
			return err
		}
	}

	// A change of user resets this flag to fs.suid_dumpable. Clearing it keeps the user's other processes from
	// tracing this one, whatever that sysctl says.
	return os.NewSyscallError("prctl", unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
}

func setFilesystemIDs(ids IDs, keep []int) error {
	// setresuid has cleared the effective capabilities, and without these two the calls below silently do nothing.
	if err := KeepCapabilities(slices.Concat(keep, []int{unix.CAP_SETUID, unix.CAP_SETGID})...); err != nil {
		return err
	}
	if err := allThreads(unix.SYS_SETFSGID, uintptr(ids.GID), 0); err != nil {
		return os.NewSyscallError("setfsgid", err)
	}
	return os.NewSyscallError("setfsuid", allThreads(unix.SYS_SETFSUID, uintptr(ids.UID), 0))
}

// KeepCapabilities makes the given CAP_* constants the only effective and permitted capabilities of every thread, and
// clears the inheritable set. A helper can call it after Enter to drop more, if its filter allows capset.
func KeepCapabilities(capabilities ...int) error {
	return setCapabilities(capabilities, false)
}

// execSecurebits are SECBIT_NOROOT and SECBIT_NO_SETUID_FIXUP, each with its lock. Without the second, access(2) would
// ignore the capabilities of a user other than root.
const execSecurebits = 0b1111

// raiseAmbient makes permitted capabilities survive execve.
func raiseAmbient(capabilities []int) error {
	if err := setCapabilities(capabilities, true); err != nil {
		return err
	}
	for _, capability := range capabilities {
		_, _, errno := syscall.AllThreadsSyscall6(unix.SYS_PRCTL,
			unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, uintptr(capability), 0, 0, 0)
		if errno != 0 {
			return os.NewSyscallError("prctl", errno)
		}
	}
	return nil
}

func setCapabilities(capabilities []int, inheritable bool) error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData // Each element holds 32 capabilities.
	for _, capability := range capabilities {
		sets[capability/32].Effective |= 1 << (capability % 32)
		sets[capability/32].Permitted |= 1 << (capability % 32)
		if inheritable {
			sets[capability/32].Inheritable |= 1 << (capability % 32)
		}
	}
	_, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET,
		uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&sets)), 0) //nolint:gosec // capset takes pointers.
	if errno != 0 {
		return os.NewSyscallError("capset", errno)
	}
	return nil
}

// allThreads makes a system call on every thread. The arguments must not be pointers.
func allThreads(number, arg1, arg2 uintptr) error {
	// prctl fails unless its unused arguments are zero, so all six are passed.
	if _, _, errno := syscall.AllThreadsSyscall6(number, arg1, arg2, 0, 0, 0, 0); errno != 0 {
		return errno
	}
	return nil
}
