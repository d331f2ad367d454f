package task

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/egress"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/audit"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/gate"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// network is a container's way out.
type network struct {
	conf gate.ResolvConf
	// once covers the rest.
	once sync.Once
	err  error
	// gateway is nil if the container has none of its own, and guarded is whether it is behind one.
	gateway *egress.Gateway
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
		} else if orders := egress.Plan(c.decision, c.running.Pid(), egress.ParseResolvConf(n.conf.Text())); orders != nil {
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
			c.network.localhost, err = egress.ForwardLocalhost(cmp.Or(ns.Path, fmt.Sprintf("/proc/%d/ns/net", c.running.Pid())), sandbox)
		}
	}
	return err
}

func (c *container) startGateway(ctx context.Context, orders *egress.Orders) error {
	gateway, err := egress.Start(ctx, orders, c.running.Pid(), func(process backends.Identity) error {
		return errors.Join(c.updateRecord(func(r *state.Record) { r.Gateway = process }), new(c.currentRecord()).SaveSpare())
	}, func(attempt egress.Attempt) {
		_ = appendAudit(ctx, new(c.currentRecord()), audit.Record{Event: audit.Egress, Attempt: attempt})
	}, c.monitor.Blocked)
	if err != nil {
		return err
	}
	c.network.gateway = gateway
	go func() {
		gateway.Wait()
		if c.init.snapshot().status != stopped {
			c.kill(context.WithoutCancel(ctx), "its network gateway ended")
		}
	}()
	return nil
}

// closeNetwork waits for the last records of a gateway that has been stopped.
func (c *container) closeNetwork() {
	n := &c.network
	if n.once.Do(n.conf.Close); n.gateway != nil {
		n.gateway.Wait()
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
