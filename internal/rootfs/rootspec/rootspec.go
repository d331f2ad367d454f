// Package rootspec describes a container's files to the helper that mounts them.
//
// The field names are JSON keys in the helpers' protocols, so they must not change.
package rootspec

import "github.com/opencontainers/runtime-spec/specs-go"

// Files are a container's root and all that is mounted on it.
type Files struct {
	Root specs.Root
	// Mounts are in the spec's order.
	Mounts        []Mount
	MaskedPaths   []string
	ReadonlyPaths []string
	// Scratch is a host directory that the helper may mount over, in its own mount namespace.
	Scratch string
}

// Mount is a bind mount, or a tmpfs if Source is empty.
type Mount struct {
	Source      string
	Destination string
	Recursive   bool
	ReadOnly    bool
	// Slave is true if the mount is to receive the mounts that are later made beneath its source.
	Slave bool `json:",omitempty"`
	// Options are the filesystem options of a tmpfs, such as size=1m.
	Options []string
}
