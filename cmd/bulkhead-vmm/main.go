// Command bulkhead-vmm starts Firecracker in its jail, and boots or snapshots the VM.
// It is a helper that only the shim runs.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/vmm"
)

func main() {
	os.Exit(vmm.Main())
}
