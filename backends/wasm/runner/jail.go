package runner

import (
	"os"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/wasm/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/jail"
	"github.com/bulkhead-runtime/bulkhead/internal/rootfs"
)

// cachedDir is this module's cache entry, read-only. It is absent if the cache has none.
// The jail's root is a tmpfs with this directory, rootfs.ContainerDir and protocol.OutputDir.
const cachedDir = "/cached"

// nobody is the runner's user and group for everything but access to files, where it is the spec's user.
const nobody = 65534

// enterJail is the first of two stages of confinement, and comes before the module is parsed. Afterwards the runner can
// do only two things that the module must not: reach the compiled code, and call chroot.
// The jail's tmpfs must be mounted on config.Scratch. cacheEntry need not exist.
func enterJail(config *protocol.Config, cacheEntry string) error {
	if err := addCodeDirs(config.Scratch, cacheEntry); err != nil {
		return err
	}
	process := config.Process
	if err := jail.SetRlimits(process.Rlimits); err != nil {
		return err
	}
	confined := jail.Jail{
		Root: config.Scratch,
		User: &jail.User{
			IDs:        jail.IDs{UID: nobody, GID: nobody},
			Groups:     process.User.AdditionalGids,
			Filesystem: &jail.IDs{UID: process.User.UID, GID: process.User.GID},
		},
		Capabilities: append(moduleCapabilities(process), unix.CAP_SYS_CHROOT),
		Syscalls:     allowedSyscalls(),
	}
	return confined.Enter()
}

// enterContainer is the second stage, and comes before the module runs. It leaves only the container's files in reach.
func enterContainer(process *specs.Process) error {
	umask := uint32(0o022)
	if process.User.Umask != nil {
		umask = *process.User.Umask
	}
	unix.Umask(int(umask))

	if err := rootfs.Chroot(rootfs.ContainerDir); err != nil {
		return err
	}
	return jail.KeepCapabilities(moduleCapabilities(process)...)
}

// addCodeDirs adds cachedDir and protocol.OutputDir to the jail's tmpfs.
func addCodeDirs(jailRoot, cacheEntry string) error {
	// Without a usable entry, the module is compiled again.
	_ = rootfs.BindReadOnly(cacheEntry, jailRoot+cachedDir)
	// The compiler writes here as the spec's user.
	return os.Mkdir(jailRoot+protocol.OutputDir, 0o777)
}

// moduleCapabilities returns the capabilities that the module keeps. CAP_DAC_OVERRIDE lets a container's root use a
// mounted directory that belongs to another user, as a Linux process could.
func moduleCapabilities(process *specs.Process) []int {
	if process.User.UID != 0 || process.Capabilities == nil {
		return nil
	}
	if !slices.Contains(process.Capabilities.Effective, "CAP_DAC_OVERRIDE") {
		return nil
	}
	return []int{unix.CAP_DAC_OVERRIDE}
}
