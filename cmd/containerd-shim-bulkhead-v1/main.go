// Command containerd-shim-bulkhead-v1 is the runtime io.containerd.bulkhead.v1.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/shim/front"
)

func main() {
	os.Exit(front.Main())
}
