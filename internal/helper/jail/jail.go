// Package jail confines the calling helper process: its root, user, capabilities and system calls.
//
// Linux keeps credentials per thread, so each change is made on every thread. Go can do that only in a program without
// cgo; in one with cgo, Enter fails with ENOTSUP. The shim must not import this package, whose seccomp assembler
// builds its system call tables when the program starts.
package jail

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/mountns"
)

// Jail declares what a helper keeps. Entering any Jail sets no_new_privs.
type Jail struct {
	// Root, if set, is a mount point that becomes the root. Every mount outside it is detached from the namespace.
	// Call MakeMountsPrivate before making that mount.
	Root string
	// User, if set, replaces the process's user and groups.
	User *User
	// DieWithParent sets the parent-death signal to SIGKILL, after the change of user has cleared it.
	DieWithParent bool
	// Capabilities lists the CAP_* constants that stay effective and permitted. All others are dropped.
	Capabilities []int
	// KeepOnExec passes Capabilities on to a program that the helper executes, as ambient capabilities. User must not be root.
	KeepOnExec bool
	// Syscalls, if set, lists the SYS_* constants that a seccomp filter allows. The filter also allows clone, but only
	// to create a thread. Every other system call fails with ENOSYS.
	Syscalls []int
	// Restricted lists more system calls for that filter, which it allows only with certain arguments.
	Restricted []Restriction
}

// Restriction allows a system call if its first argument is in a range. A system call may have several.
type Restriction struct {
	Syscall       int
	FirstArgument Range
	// Others must all hold too.
	Others []Argument
}

// Argument is a condition on an argument of type int: it equals Value, once the bits in Ignore are cleared.
type Argument struct {
	// Index counts from 0.
	Index         uint32
	Value, Ignore uint32
}

// Range includes both of its ends.
type Range struct {
	Min, Max uint32
}

// Enter confines the process. It cannot be undone. After an error the process is partly confined, and must exit.
func (j Jail) Enter() error {
	if j.Root != "" {
		if err := pivotRoot(j.Root); err != nil {
			return fmt.Errorf("make %s the root: %w", j.Root, err)
		}
	}
	if err := allThreads(unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1); err != nil {
		return fmt.Errorf("set no_new_privs: %w", err)
	}
	if j.KeepOnExec {
		if err := allThreads(unix.SYS_PRCTL, unix.PR_SET_SECUREBITS, execSecurebits); err != nil {
			return fmt.Errorf("set the securebits: %w", err)
		}
	}
	if j.User != nil {
		if err := j.User.become(j.Capabilities); err != nil {
			return fmt.Errorf("change the user: %w", err)
		}
	}
	if j.DieWithParent {
		if err := allThreads(unix.SYS_PRCTL, unix.PR_SET_PDEATHSIG, uintptr(unix.SIGKILL)); err != nil {
			return fmt.Errorf("set the parent-death signal: %w", err)
		}
	}
	if err := KeepCapabilities(j.Capabilities...); err != nil {
		return fmt.Errorf("drop capabilities: %w", err)
	}
	if j.KeepOnExec {
		if err := raiseAmbient(j.Capabilities); err != nil {
			return fmt.Errorf("raise the ambient capabilities: %w", err)
		}
	}
	// The filter comes last, so that it need not allow the calls above.
	if j.Syscalls != nil {
		if err := loadFilter(j.Syscalls, j.Restricted); err != nil {
			return fmt.Errorf("load the seccomp filter: %w", err)
		}
	}
	return nil
}

// InOwnNamespaces reports whether the process is PID 1. The shim gives a jailed helper new PID and mount namespaces
// together, so this is false when a user runs the helper by hand, in the host's mount namespace.
func InOwnNamespaces() bool {
	return os.Getpid() == 1
}

var errSharedNamespaces = errors.New("a jail needs namespaces of its own")

// MakeMountsPrivate stops mount propagation between the helper's mount namespace and the host's. Call it before the
// first mount. It fails unless InOwnNamespaces is true.
func MakeMountsPrivate() error {
	if !InOwnNamespaces() {
		return errSharedNamespaces
	}
	return os.NewSyscallError("mount", unix.Mount("", "/", "", unix.MS_PRIVATE|unix.MS_REC, ""))
}

func pivotRoot(root string) error {
	if !InOwnNamespaces() {
		return errSharedNamespaces
	}
	return mountns.PivotRoot(root)
}
