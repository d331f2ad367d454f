// Command bulkhead-component compiles or runs a WebAssembly component with wasmtime. bulkhead-engine starts it in a jail.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/internal/engine/componenthost"
)

func main() {
	os.Exit(componenthost.Main())
}
