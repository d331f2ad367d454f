// Command bulkhead-gateway enforces one sandbox's egress mode. It is a helper that only the shim runs.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/internal/network/gateway"
)

func main() {
	os.Exit(gateway.Main())
}
