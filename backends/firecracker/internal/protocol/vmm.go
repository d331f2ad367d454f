package protocol

import "github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"

// VMMProgram is the helper that starts and configures Firecracker. Its only argument is one of the commands below.
const VMMProgram = "bulkhead-vmm"

// These are the commands of bulkhead-vmm. All but CommandJail inherit Firecracker's API socket as descriptor 3.
const (
	// CommandJail executes the jailer, which executes Firecracker.
	CommandJail = "jail"
	// CommandBoot boots the VM, or restores it from a snapshot.
	CommandBoot = "boot"
	// CommandSnapshot writes StateFile and MemoryFile to the chroot.
	CommandSnapshot = "snapshot"
)

// These declare how the shim configures each command.
var (
	VMMJail     = ipc.Protocol[JailConfig, Empty]{Program: VMMProgram, Version: 1, Transport: ipc.Stdin}
	VMMBoot     = ipc.Protocol[BootConfig, Empty]{Program: VMMProgram, Version: 1, Transport: ipc.Stdin}
	VMMSnapshot = ipc.Protocol[Empty, Empty]{Program: VMMProgram, Version: 1, Transport: ipc.Stdin}
)

// JailConfig says how to start Firecracker. Its paths are on the host.
type JailConfig struct {
	Jailer, Firecracker string
	// Base is the jailer's --chroot-base-dir, and Root is the chroot that the jailer derives from it.
	Base, Root string
	// UID is both the user ID and the group ID that Firecracker runs as.
	UID int
	// Files maps a name in the chroot to a file or directory, which is bind-mounted there read-only.
	Files map[string]string
}

// BootConfig describes the VM to boot. Its paths are in the chroot.
type BootConfig struct {
	CPUs, MemoryMiB int64
	KernelArgs      string `json:"Arguments"`
	// Taps are the names of the TAP devices, in the order of the guest's interfaces.
	Taps []string
	// Snapshot, if set, is a directory to restore the VM from instead of booting it.
	Snapshot string
	// TrackDirtyPages lets a snapshot leave out the memory that the guest never wrote.
	TrackDirtyPages bool `json:"TrackPages"`
}

// JailID is the jailer's --id for every VM. It need not be unique, because each VM has its own base directory.
const JailID = "vm"

// These are the names of the files in the chroot.
const (
	KernelFile  = "vmlinux"
	InitrdFile  = "initrd"
	DiskFile    = "disk"
	SnapshotDir = "snapshots"
	StateFile   = "state"
	MemoryFile  = "memory"
	APISocket   = "api.sock"
	VsockSocket = "v.sock"
)
