package gvisor

import (
	"path"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// keepTmpOnRoot keeps runsc from mounting a tmpfs over an empty or missing /tmp. Files there would count as memory,
// escape limits.disk and a read-only root, and be missing from the snapshot.
//
// runsc has no flag for this. It leaves /tmp alone if the spec has a mount for it, and skips a mount of a type that it
// does not know: see mountTmp and getMountNameAndOptions in runsc/boot/vfs.go.
func keepTmpOnRoot(spec *specs.Spec) {
	if slices.ContainsFunc(spec.Mounts, func(m specs.Mount) bool { return path.Clean(m.Destination) == "/tmp" }) {
		return
	}
	spec.Mounts = append(slices.Clip(spec.Mounts), specs.Mount{Type: "bulkhead-skip", Source: "none", Destination: "/tmp"})
}
