// Package gateway forwards to the internal package that implements bulkhead-gateway.
//
// Deprecated: Run the bulkhead-gateway binary.
package gateway

import "github.com/bulkhead-runtime/bulkhead/internal/network/gateway"

// Main runs the gateway, and returns its exit status.
func Main() int {
	return gateway.Main()
}
