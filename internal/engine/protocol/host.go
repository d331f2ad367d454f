package protocol

import "net/netip"

// These are the files that bulkhead-engine gives to bulkhead-component. The two are always of one release.
const (
	// EngineDir is where a jail has the engine's files. Nothing else in a jail can be executed.
	EngineDir = "/dev/engine"
	// Library is wasmtime's.
	Library = EngineDir + "/libwasmtime.so"
	// Code is the compiled component.
	Code = EngineDir + "/component.cwasm"
	// RunFile holds a Run, as JSON.
	RunFile = EngineDir + "/run.json"
	// HostRoots has the host's root certificates, if it has any.
	HostRoots = EngineDir + "/roots.pem"
)

// These are the commands of bulkhead-component.
const (
	// CompileCommand reads a component from stdin, and writes its machine code to stdout.
	CompileCommand = "compile"
	// RunCommand runs Code.
	RunCommand = "run"
)

// RelayAddress is the loopback address on which bulkhead-component takes wasmtime's HTTP requests. Nothing else uses it.
var RelayAddress = netip.AddrFrom4([4]byte{127, 87, 65, 1})

// Run is what a component is given. It does not come through bulkhead-component's own environment, which would then steer
// the dynamic loader and Go's runtime.
type Run struct {
	Args, Env []string
	Network   bool
}
