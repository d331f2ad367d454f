// Command bulkhead-gateway stands between one sandbox and its network. The shim runs it.
package main

import (
	"os"

	"github.com/bulkhead-runtime/bulkhead/internal/network/gateway"
)

func main() {
	os.Exit(gateway.Main())
}
