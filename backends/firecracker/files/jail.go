package files

import (
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/helper/jail"
	"github.com/bulkhead-runtime/bulkhead/internal/opentree"
)

const (
	// jailRoot is where the jail is put together. Any directory of the host would do.
	jailRoot = "/proc"
	// fdDir is where the jail has the process's /proc/self/fd.
	fdDir = "/fd"
)

// enterJail gives the process a root in which the only paths lead to its own descriptors. It keeps only the capabilities
// that act on files.
func enterJail(config *protocol.FileServerConfig) error {
	if err := jail.MakeMountsPrivate(); err != nil {
		return err
	}
	if err := mountJailRoot(config); err != nil {
		return err
	}
	confined := jail.Jail{
		Root:         jailRoot,
		Capabilities: []int{unix.CAP_CHOWN, unix.CAP_DAC_OVERRIDE, unix.CAP_FOWNER, unix.CAP_FSETID, unix.CAP_SETFCAP},
	}
	return confined.Enter()
}

func mountJailRoot(config *protocol.FileServerConfig) error {
	const flags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	if err := unix.Mount("proc", "/proc", "proc", flags, ""); err != nil {
		return os.NewSyscallError("mount", err)
	}
	descriptors, err := opentree.Clone("/proc/self/fd", false)
	if err != nil {
		return err
	}
	defer descriptors.Close()

	if err := unix.Mount("bulkhead", jailRoot, "tmpfs", flags, "mode=0755"); err != nil {
		return os.NewSyscallError("mount", err)
	}
	if err := descriptors.AttachNew(jailRoot + fdDir); err != nil {
		return err
	}
	if config.Anchors {
		if err := attachTrees(config); err != nil {
			return err
		}
	}
	return os.NewSyscallError("mount", unix.Mount("", jailRoot, "", flags|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
}

// attachTrees attaches the anchors of mounts.readonly, which bind only a process that has them in its namespace. It also
// attaches the shares, since a detached tree would not receive the mount that protects a file which the host has replaced.
func attachTrees(config *protocol.FileServerConfig) error {
	for fd := firstShareFD(config); fd <= anchorsFD(config); fd++ {
		tree, err := opentree.Dup(fd)
		if err != nil {
			return err
		}
		err = tree.AttachNew(jailRoot + "/" + strconv.Itoa(fd))
		_ = tree.Close()
		if err != nil {
			return err
		}
	}
	return nil
}
