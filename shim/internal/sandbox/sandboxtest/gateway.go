package sandboxtest

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/sandbox"
)

// Gateway implements sandbox.Gateway. A test reports traffic through its Callbacks.
type Gateway struct {
	Config    *network.Config
	Callbacks sandbox.GatewayCallbacks

	exitOnce sync.Once
	exited   chan struct{}
	closed   atomic.Bool
}

// Exit ends the gateway, as a crash would.
func (g *Gateway) Exit() {
	g.exitOnce.Do(func() { close(g.exited) })
}

// HasExited reports whether the gateway has crashed or been stopped.
func (g *Gateway) HasExited() bool {
	select {
	case <-g.exited:
		return true
	default:
		return false
	}
}

// Wait implements sandbox.Gateway.
func (g *Gateway) Wait() {
	<-g.exited
}

// Close implements sandbox.Gateway.
func (g *Gateway) Close(context.Context) error {
	g.closed.Store(true)
	return nil
}
