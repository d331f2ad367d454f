// Command bulkhead-files serves a container's files to its microVM. It is a helper that only the shim runs.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/files"
)

func main() {
	os.Exit(files.Main())
}
