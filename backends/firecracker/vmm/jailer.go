package vmm

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/jail"
)

// execJailer prepares the chroot and executes the jailer, which executes Firecracker. The process has its own mount
// namespace, so containerd never sees these mounts when it removes the bundle recursively.
func execJailer(config *protocol.JailConfig) error {
	if err := jail.MakeMountsPrivate(); err != nil {
		return err
	}
	// The jailer puts device nodes and a copy of Firecracker in the chroot. The remount clears any nodev or noexec that
	// the bundle's filesystem has.
	if err := bindMount(config.Root, config.Root, unix.MS_NOSUID); err != nil {
		return fmt.Errorf("mount the jail: %w", err)
	}
	for name, source := range config.Files {
		if err := bindReadOnly(source, filepath.Join(config.Root, name)); err != nil {
			return fmt.Errorf("put %s in the jail: %w", source, err)
		}
	}

	// Firecracker passes its stdin on to the guest's serial console.
	null, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	if err := unix.Dup3(null, unix.Stdin, 0); err != nil {
		return err
	}
	if err := syscall.Setgroups(nil); err != nil {
		return err
	}
	return unix.Exec(config.Jailer, append([]string{config.Jailer}, jailerArgs(config)...), nil)
}

// jailerArgs returns the jailer's arguments. With no NUMA node, the jailer creates no cgroup, so Firecracker stays in the
// sandbox's. With no seccomp argument, Firecracker loads its built-in filter.
func jailerArgs(config *protocol.JailConfig) []string {
	return sdk.NewJailerCommandBuilder().
		WithID(protocol.JailID).
		WithUID(config.UID).
		WithGID(config.UID).
		WithNumaNode(-1).
		WithExecFile(config.Firecracker).
		WithChrootBaseDir(config.Base).
		WithFirecrackerArgs("--api-sock", "/"+protocol.APISocket, "--level", "Error").
		Args()
}

// bindReadOnly creates the mount point target, and mounts the file or directory source on it.
func bindReadOnly(source, target string) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	if info.IsDir() {
		err = os.Mkdir(target, 0o500)
	} else {
		err = os.WriteFile(target, nil, 0o400)
	}
	if err != nil {
		return err
	}
	return bindMount(source, target, unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV)
}

// bindMount makes a bind mount with exactly the given flags. mount(2) applies flags to a bind mount only on a remount.
func bindMount(source, target string, flags uintptr) error {
	if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return err
	}
	return unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|flags, "")
}
