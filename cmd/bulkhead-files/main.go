// Command bulkhead-files serves a container's files to its microVM.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/files"
)

func main() {
	os.Exit(files.Main())
}
