package task

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/network"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/admission"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

const (
	// gatewayEnded is the reason recorded for the containers of a sandbox that has lost its gateway.
	gatewayEnded = "its network gateway ended"
	// vacateTimeout is how long the deletion of a pause container waits for the members that it has killed.
	vacateTimeout = 10 * time.Second
)

// networkState is a container's way out.
type networkState struct {
	conf admission.ResolvConf
	// once covers the rest.
	once sync.Once
	err  error
	// gateway is nil if the container has none of its own, and guarded is whether it is behind one.
	gateway *network.Gateway
	guarded bool
	// localhost is set for a pod whose sandbox has a stack of its own.
	localhost io.Closer
}

// limitNetwork must succeed before any process runs in the container. It waits
// until then, since a client may wire the network up to the moment of Start.
func (c *container) limitNetwork(ctx context.Context) error {
	n := &c.network
	n.once.Do(func() {
		defer n.conf.Close()
		if c.pod != nil && sameNetwork(c.pod.running.Pid(), c.running.Pid()) {
			n.err = c.pod.limitNetwork(ctx)
			n.guarded = c.pod.network.guarded
		} else if orders := network.Plan(c.decision, c.running.Pid(), network.ParseResolvConf(n.conf.Text())); orders != nil {
			n.err, n.guarded = c.startGateway(ctx, orders), true
		}
		if n.err == nil {
			warn(ctx, "set up port-forwarding", c.forwardLocalhost())
			n.err = n.conf.Settle(n.guarded)
		}
	})
	return n.err
}

func (c *container) forwardLocalhost() (err error) {
	sandbox, ownStack := c.running.(backends.Dialer)
	if !ownStack || c.currentRecord().Pod != c.id || c.decision.HostNetwork {
		return nil
	}
	for _, ns := range c.decision.Spec.Linux.Namespaces {
		// With a user namespace, CRI has the runtime make the network's.
		if ns.Type == specs.NetworkNamespace {
			c.network.localhost, err = network.ForwardLocalhost(cmp.Or(ns.Path, fmt.Sprintf("/proc/%d/ns/net", c.running.Pid())), sandbox)
		}
	}
	return err
}

func (c *container) startGateway(ctx context.Context, orders *network.Config) error {
	gateway, err := network.Start(ctx, orders, c.running.Pid(), func(process proc.Identity) error {
		return c.updateRecord(func(r *state.Record) { r.Gateway = process })
	}, func(attempt network.Attempt) {
		_ = appendAudit(ctx, new(c.currentRecord()), audit.Record{Event: audit.Egress, Attempt: attempt})
	}, c.monitor.Blocked)
	if err != nil {
		return err
	}
	c.network.gateway = gateway
	go func() {
		gateway.Wait()
		// A member with a network of its own takes only that with it when it is deleted.
		if c.pod == nil || c.init.snapshot().status != stopped {
			c.endSandbox(context.WithoutCancel(ctx), gatewayEnded)
		}
	}()
	return nil
}

// vacateNetwork ends the members of a pod whose gateway is about to be stopped. The client gets its interfaces
// back only if no process is left that could use them unfiltered.
func (c *container) vacateNetwork(ctx context.Context) {
	if c.pod != nil || c.currentRecord().Gateway.Pid == 0 {
		return
	}
	killed := c.endSandbox(context.WithoutCancel(ctx), gatewayEnded)
	ctx, cancel := context.WithTimeout(ctx, vacateTimeout)
	defer cancel()
	for _, member := range killed {
		member.init.awaitStop(ctx, vacateTimeout)
	}
}

// closeNetwork waits for the last records of a gateway that has been stopped, and restores the client's interfaces.
func (c *container) closeNetwork() {
	n := &c.network
	if n.once.Do(n.conf.Close); n.gateway != nil {
		ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
		defer cancel()
		warn(ctx, "give the client its interfaces back", n.gateway.Close(ctx))
	}
	if n.localhost != nil {
		_ = n.localhost.Close()
	}
}

func sameNetwork(a, b int) bool {
	first, err := os.Stat(fmt.Sprintf("/proc/%d/ns/net", a))
	second, otherErr := os.Stat(fmt.Sprintf("/proc/%d/ns/net", b))
	return err == nil && otherErr == nil && os.SameFile(first, second)
}
