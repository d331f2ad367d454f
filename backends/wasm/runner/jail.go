package runner

import (
	"errors"
	"slices"
	"syscall"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/internal/privilege"
)

// nobody is the process's user and group for all but files, to which it is the spec's user.
const nobody = 65534

// rlimits are those that bear on a module. The others would only hobble the engine.
var rlimits = map[string]int{"RLIMIT_NOFILE": unix.RLIMIT_NOFILE, "RLIMIT_FSIZE": unix.RLIMIT_FSIZE, "RLIMIT_CPU": unix.RLIMIT_CPU}

// fileCapabilities lets a container's root use a granted folder that is someone else's, as it could on Linux.
func fileCapabilities(p *specs.Process) uint32 {
	if p.User.UID == 0 && p.Capabilities != nil && slices.Contains(p.Capabilities.Effective, "CAP_DAC_OVERRIDE") {
		return 1 << unix.CAP_DAC_OVERRIDE
	}
	return 0
}

// dropPrivileges leaves the process able to do one thing more than the module: call seal.
func dropPrivileges(p *specs.Process) error {
	for _, limit := range p.Rlimits {
		if resource, ok := rlimits[limit.Type]; ok {
			// A node that is itself a container may not raise one, and then the lower limit stands.
			if err := syscall.Setrlimit(resource, &syscall.Rlimit{Cur: limit.Soft, Max: limit.Hard}); err != nil && !errors.Is(err, unix.EPERM) {
				return err
			}
		}
	}
	var groups []int
	for _, gid := range p.User.AdditionalGids {
		groups = append(groups, int(gid))
	}
	kept := fileCapabilities(p) | 1<<unix.CAP_SYS_CHROOT
	return inOrder(
		func() error { return privilege.SetFlag(unix.PR_SET_NO_NEW_PRIVS) },
		func() error { return privilege.SetFlag(unix.PR_SET_KEEPCAPS) },
		func() error { return syscall.Setgroups(groups) },
		func() error { return syscall.Setresgid(nobody, nobody, nobody) },
		func() error { return syscall.Setresuid(nobody, nobody, nobody) },
		func() error { return privilege.KeepOnly(kept | 1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID) },
		func() error { return privilege.Call(unix.SYS_SETFSGID, uintptr(p.User.GID), 0) },
		func() error { return privilege.Call(unix.SYS_SETFSUID, uintptr(p.User.UID), 0) },
		func() error { return privilege.KeepOnly(kept) },
		func() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) },
		filterSyscalls,
	)
}

// seal leaves the module the container's files and nothing else.
func seal(p *specs.Process) error {
	umask := uint32(0o022)
	if p.User.Umask != nil {
		umask = *p.User.Umask
	}
	unix.Umask(int(umask))
	return inOrder(func() error { return enter(containerDir) }, func() error { return privilege.KeepOnly(fileCapabilities(p)) })
}
