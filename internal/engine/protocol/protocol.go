// Package protocol defines the messages between the shim and bulkhead-engine, which starts a container of the backend v8
// or component. The exchange is:
//
//  1. The shim sends a Config.
//  2. bulkhead-engine mounts the container's files, has a component compiled, enters its jail, and sends a Report.
//  3. At Start, the shim tells it to proceed, and it executes the engine. That closes the connection.
//
// A failure takes the place of the Report, or comes before the connection closes. The field names are JSON keys, so they
// must not change.
package protocol

import (
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/internal/helper/ipc"
	"github.com/bulkhead-runtime/bulkhead/internal/rootfs/rootspec"
)

// Launcher is the protocol of bulkhead-engine. It uses a socket because stdio belongs to the workload.
var Launcher = ipc.Protocol[Config, Report]{Program: "bulkhead-engine", Version: 1, Transport: ipc.Socket}

// ComponentHost is the program that loads wasmtime's library. It is installed beside bulkhead-engine.
const ComponentHost = "bulkhead-component"

// Kind is an engine.
type Kind string

// These are the engines.
const (
	Deno     Kind = "deno"
	Wasmtime Kind = "wasmtime"
)

// Config describes the container.
type Config struct {
	Kind Kind
	// Engine is the host path of deno, or of wasmtime's library.
	Engine string
	// Program is the script's or the component's path in the container. It is empty for a pod's pause container.
	Program string
	Process *specs.Process
	Files   rootspec.Files
	// Hostname replaces the host's, unless it is empty.
	Hostname string
	// Network is whether the engine may open IP sockets.
	Network bool
	// Sysctl is the spec's. Only the keys in net apply, and only with Network, since the jail has no IPC.
	Sysctl map[string]string `json:",omitempty"`
	// MemoryLimit is the container's, in bytes, or zero.
	MemoryLimit int64
	// Cache is the host directory that holds compiled components.
	Cache string
}

// Report says that the container is ready to start.
type Report struct {
	ipc.Failure
	// RaiseFD, unless it is zero, is the launcher's descriptor that seccomp notifies when the engine calls tgkill to end
	// itself with a signal. The kernel would drop that signal, since the engine is the init of a PID namespace.
	RaiseFD int `json:",omitempty"`
}
