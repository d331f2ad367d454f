// Command bulkhead-wasm runs one WASI module in a jail. The shim starts it for each container of the wasm backend.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/backends/wasm/runner"
)

func main() {
	os.Exit(runner.Main())
}
