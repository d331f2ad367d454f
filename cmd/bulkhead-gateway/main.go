// Command bulkhead-gateway enforces one sandbox's egress mode. The shim starts it, and it is not for users to run.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/internal/network/gateway"
)

func main() {
	os.Exit(gateway.Main())
}
