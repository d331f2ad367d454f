package backends

// RunDir is the default for Dirs.Run.
const RunDir = "/run/bulkhead"

// Dirs are the host directories in which bulkhead keeps its own files.
//
// The policy protects the default directories from mounts, and no others. Other values are therefore for tests.
type Dirs struct {
	// Run holds state that lasts only as long as a container. It has a subdirectory for each containerd namespace.
	// Names that start with a dot belong to the backends.
	Run string
	// Cache holds files that can be rebuilt, such as VM snapshots and compiled modules.
	Cache string
}

// DefaultDirs returns the directories that an installed bulkhead uses.
func DefaultDirs() Dirs {
	return Dirs{Run: RunDir, Cache: "/var/cache/bulkhead"}
}
