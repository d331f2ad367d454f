// Package orders is what the shim and bulkhead-wasm say to each other, as JSON
// on a socket: Orders, Loaded, Ready, and then one byte that starts the module.
package orders

import "github.com/opencontainers/runtime-spec/specs-go"

// FD is the runner's end of the socket.
const FD = 3

// Fresh is the folder of the runner's jail in which it puts what it has compiled.
const Fresh = "/fresh"

// Orders describe the container.
type Orders struct {
	// Module is its path in the container. Without one, the runner only waits.
	Module  string
	Process *specs.Process
	Root    specs.Root
	// Mounts are in the spec's order.
	Mounts                     []Mount
	MaskedPaths, ReadonlyPaths []string
	// Scratch is a folder of the node that the runner may mount over, in its own namespace.
	Scratch string
	// Cache holds a folder of compiled code for each Digest.
	Cache string
}

// Mount is a bind, or a tmpfs if it has no Source.
type Mount struct {
	Source, Destination string
	Recursive, ReadOnly bool
	// Options are a tmpfs's own, such as size=1m.
	Options []string
}

// Report is Loaded or Ready.
type Report struct {
	Error string
	// Digest comes in Loaded, before any of the module has been parsed. So a
	// module that takes the compiler over can spoil only its own cached code.
	Digest string
	// Compiled, in Ready, says that Fresh has code to keep.
	Compiled bool
}
