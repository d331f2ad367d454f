// Command bulkhead-engine jails Deno or wasmtime. The shim starts it for each container of the backends v8 and component.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/internal/engine/launcher"
)

func main() {
	os.Exit(launcher.Main())
}
