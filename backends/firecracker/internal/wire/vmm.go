package wire

// What the shim tells bulkhead-vmm, as JSON on its stdin.

// Jail says how to start Firecracker.
type Jail struct {
	Jailer, Firecracker string
	// Base is the jailer's base folder, and Root the chroot that it makes there.
	Base, Root string
	UID        int
	// Files, and folders, are bound read-only into the chroot, by their names there.
	Files map[string]string
}

// Boot says what machine to boot. Its paths are in the chroot.
type Boot struct {
	CPUs, MemoryMiB int64
	Arguments       string
	Taps            []string
	// Snapshot is a folder to restore the machine from, in place of booting it.
	Snapshot string
	// TrackPages lets a snapshot leave out the memory that the guest never wrote.
	TrackPages bool
}

// JailID is the jailer's name for every machine. Each has a base folder of its own.
const JailID = "vm"

// The files in the chroot.
const (
	KernelFile  = "vmlinux"
	InitrdFile  = "initrd"
	DiskFile    = "disk"
	ShelfDir    = "snapshots"
	StateFile   = "state"
	MemoryFile  = "memory"
	APISocket   = "api.sock"
	VsockSocket = "v.sock"
)
