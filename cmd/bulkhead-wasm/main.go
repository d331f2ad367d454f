// Command bulkhead-wasm runs one WASI module in a jail.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/backends/wasm/runner"
)

func main() {
	os.Exit(runner.Main())
}
