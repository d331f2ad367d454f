// Command bulkhead is the operator's CLI. It installs the runtime, checks specs and policies, and shows the containers
// and the audit log of this host. See package cli.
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
	"github.com/bulkhead-runtime/bulkhead/shim/cli"
)

func main() {
	os.Exit(cli.Main(runc.New(), gvisor.New(), firecracker.New(), wasm.New(), v8.New(), component.New(), external.New()))
}
