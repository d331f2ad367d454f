// Command containerd-shim-bulkhead-v1 is the shim binary that containerd runs for the runtime
// io.containerd.bulkhead.v1. See package front.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/shim/front"
)

func main() {
	os.Exit(front.Main())
}
