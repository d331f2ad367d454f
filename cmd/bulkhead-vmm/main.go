// Command bulkhead-vmm starts and boots Firecracker for the resident shim.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/vmm"
)

func main() {
	os.Exit(vmm.Main())
}
