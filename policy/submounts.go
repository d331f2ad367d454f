package policy

import (
	"io/fs"
	"path"
	"slices"
	"strings"

	"github.com/opencontainers/runtime-spec/specs-go"
)

// A backend whose kernel sees each bind mount as one filesystem needs a mount for each part of it that has other flags.

// Submount is a mount of the host below the source of a bind mount.
type Submount struct {
	// Mount is the index of the bind mount in the spec.
	Mount int `json:"mount"`
	// Path is where it is in that mount's source, starting with a slash.
	Path string `json:"path"`
}

// ExtraMount is a bind mount of a part of one of the spec's mounts, or of the root. It is not in the spec, where it would
// change the indexes of the later mounts.
type ExtraMount struct {
	specs.Mount
	// After is the index of the mount that it must directly follow, or [RootFS].
	After int
}

// isKernelPath reports whether p is in /proc or /sys. A sandbox has its own, which lead to nothing on the host.
func isKernelPath(p string) bool { return withinAny(path.Clean(p), []string{"/proc", "/sys"}) }

// readOnlyPathMounts returns the read-only paths that the shim must make mounts for.
func (a *admission) readOnlyPathMounts() []string {
	if !a.decision.Capabilities.ReadOnlyPathsAsMounts {
		return nil
	}
	paths := slices.DeleteFunc(slices.Clone(a.Spec.Linux.ReadonlyPaths), isKernelPath)
	if len(paths) == 0 {
		return nil
	}
	a.changed("mounted the read-only paths %s read-only", shortList(paths))
	return paths
}

// writableSubmounts returns the submounts of a pod's read-only mounts. In Kubernetes they stay writable unless the mount
// has recursiveReadOnly. They stay read-only below a protected path, and under mounts.readonly.
func (a *admission) writableSubmounts() []Submount {
	if !a.decision.Capabilities.ReadOnlyIsRecursive || a.PodID() == "" || len(a.profile.ReadOnly) > 0 {
		return nil
	}
	var submounts []Submount
	var destinations []string
	for _, b := range a.binds {
		if !b.readOnly || b.protected || b.Type != fs.ModeDir || slices.Contains(a.Spec.Mounts[b.index].Options, "rro") {
			continue
		}
		for _, below := range b.Submounts {
			submount := Submount{Mount: b.index, Path: strings.TrimPrefix(below.Path, b.Path)}
			if submount.Path != "" && !slices.Contains(submounts, submount) {
				submounts = append(submounts, submount)
				destinations = append(destinations, path.Join(a.Spec.Mounts[b.index].Destination, submount.Path))
			}
		}
	}
	if len(submounts) > 0 {
		a.changed("mounted %s as on the host, since the read-only mount above is not recursive", shortList(destinations))
	}
	return submounts
}
