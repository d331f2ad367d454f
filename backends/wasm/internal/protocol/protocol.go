// Package protocol defines the messages between the shim and the runner, bulkhead-wasm. The exchange is:
//
//  1. The shim sends a Config.
//  2. The runner mounts the container's files, reads the module, and sends a Report with its Digest.
//  3. The runner enters its jail, compiles the module, and sends a second Report.
//  4. At Start, the shim tells the runner to proceed, and the module runs.
//
// A failure takes the place of either Report. The field names are the JSON keys that earlier releases use, so they
// must not change. The directory testdata in package wasm has samples.
package protocol

import (
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/rootfs/rootspec"
)

// Runner is the protocol of bulkhead-wasm. It uses a socket because stdio belongs to the module.
var Runner = ipc.Protocol[Config, Report]{Program: "bulkhead-wasm", Version: 1, Transport: ipc.Socket}

// OutputDir is the directory in the runner's jail where it leaves newly compiled code, for the shim to cache.
const OutputDir = "/fresh"

// Config describes the container.
type Config struct {
	// Module is the module's path in the container. If it is empty, the runner stands in for a pod's pause container.
	Module  string
	Process *specs.Process
	rootspec.Files
	// Cache is the host directory that holds compiled code, in a subdirectory for each Digest.
	Cache string
}

// Report is either of the runner's two reports.
type Report struct {
	ipc.Failure
	// Digest is the module's SHA-256, in hex. It is in the first report, which is sent before any of the module is
	// parsed. So a module that exploits the compiler can poison only its own cache entry.
	Digest string
	// Compiled is in the second report. It is true if the cache had no usable code, and OutputDir now has some.
	Compiled bool
}
