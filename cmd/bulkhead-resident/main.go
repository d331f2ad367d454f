// Command bulkhead-resident is the long-running shim process, which serves containerd's task API over ttrpc.
// containerd-shim-bulkhead-v1 starts it. See package resident.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/backends/component"
	"github.com/bulkhead-runtime/bulkhead/backends/external"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker"
	"github.com/bulkhead-runtime/bulkhead/backends/gvisor"
	"github.com/bulkhead-runtime/bulkhead/backends/runc"
	v8 "github.com/bulkhead-runtime/bulkhead/backends/v8"
	"github.com/bulkhead-runtime/bulkhead/backends/wasm"
	"github.com/bulkhead-runtime/bulkhead/shim/resident"
)

func main() {
	os.Exit(resident.Main(runc.New(), gvisor.New(), firecracker.New(), wasm.New(), v8.New(), component.New(), external.New()))
}
