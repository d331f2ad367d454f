// Command bulkhead-vmm starts Firecracker in its jail, and boots or snapshots the VM, for the resident shim.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/vmm"
)

func main() {
	os.Exit(vmm.Main())
}
