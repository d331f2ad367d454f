package wire

// What the shim tells bulkhead-vmm, as JSON on its stdin.

// Jail says how to start Firecracker.
type Jail struct {
	Jailer, Firecracker string
	// Base is the jailer's base folder, and Root the chroot that it makes there.
	Base, Root string
	UID        int
	// Files are bound read-only into the chroot, by their names there.
	Files map[string]string
}

// Boot says what machine to boot. Its paths are in the chroot.
type Boot struct {
	CPUs, MemoryMiB int64
	Arguments       string
	Taps            []Tap
}

// Tap is a network interface of the machine.
type Tap struct{ Name, GuestMAC string }

// JailID is the jailer's name for every machine. Each has a base folder of its own.
const JailID = "vm"

// The files in the chroot.
const (
	KernelFile  = "vmlinux"
	InitrdFile  = "initrd"
	DiskFile    = "disk"
	APISocket   = "api.sock"
	VsockSocket = "v.sock"
)
