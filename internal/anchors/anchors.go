// Package anchors hands a container's anchors from the shim to its backend.
//
// An anchor is a mount, hidden from the workload, whose mount point is a path that mounts.readonly protects or a
// directory on the way to one. Linux answers EBUSY to a rename or removal of a mount point, by whatever path it was
// reached, but only if the mount is in the caller's own mount namespace. So the anchors stop the process that has them,
// and leave the host's users free.
//
// The shim adds the anchors to the spec as a bind mount. That is enough where the workload runs in the mount namespace
// that the spec describes. A backend whose files are served by another process must attach them in its namespace too.
package anchors

import (
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/policy"
)

// Destination is where the spec has the anchors.
const Destination = "/dev/.bulkhead"

// Mount returns the mount that brings the anchors at source into a container.
func Mount(source string) specs.Mount {
	return specs.Mount{
		Type:        "bind",
		Source:      source,
		Destination: Destination,
		Options:     []string{"rbind", "rslave", "ro", "nosuid", "nodev", "noexec"},
	}
}

// Index returns the index of the anchors among the mounts of a prepared spec, or -1 if it needs none.
func Index(decision *policy.Decision) int {
	if len(decision.ReadOnly) == 0 {
		return -1
	}
	// The shim's mount comes after any that the client has at the same destination.
	for i, m := range slices.Backward(decision.Spec.Mounts) {
		if m.Destination == Destination {
			return i
		}
	}
	return -1
}
