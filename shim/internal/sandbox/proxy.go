package sandbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
	"github.com/bulkhead-runtime/bulkhead/internal/network/egress"
	"github.com/bulkhead-runtime/bulkhead/internal/proc"
	"github.com/bulkhead-runtime/bulkhead/shim/internal/state"
)

// This file charges a gateway's proxy to its sandbox.

// cpuPeriod is the CFS period, in microseconds, that limits.cpus is expressed in.
const cpuPeriod = 100_000

// planProxyCgroup returns where the container's proxy will be charged, and the memory limit that it has there.
func (c *Container) planProxyCgroup() (sidecar cgroup.Sidecar, memoryLimit int64, err error) {
	c.limitsMu.Lock()
	defer c.limitsMu.Unlock()

	record := c.Record()
	hostKernel := c.prepared.OnHostKernel()
	_, builtIn := c.handle.(limits.Enforcer)
	sidecar, memoryLimit, err = c.manager.config.Host.PlanProxyCgroup(cgroup.SidecarRequest{
		Instance:   record.Instance,
		Pid:        c.handle.Pid(),
		HostKernel: hostKernel,
		// A pause container's cgroup has the least CPU weight, and the proxy works for the whole pod. A backend from
		// outside the project may freeze or kill whatever is in its cgroup.
		Separate: (hostKernel && record.Pod != "") || !builtIn,
		Limits:   c.proxyLimits(),
	})
	if err != nil {
		return sidecar, 0, fmt.Errorf("find a cgroup for the sandbox's proxy: %w", err)
	}
	return sidecar, memoryLimit, nil
}

// proxyLimits returns the limits for a proxy that has a cgroup of its own. The caller must hold limitsMu.
func (c *Container) proxyLimits() limits.Limits {
	want := limits.Limits{Memory: c.limits.Memory, CPUQuota: c.limits.CPUQuota, CPUPeriod: c.limits.CPUPeriod}
	if c.Record().Pod != "" {
		want.CPUQuota = int64(c.plan.Limits.CPUs * cpuPeriod)
		want.CPUPeriod = cpuPeriod
	}
	return want
}

// chargeProxy records a proxy, and then moves it into its cgroup. proxy is zero if the gateway has none.
func (c *Container) chargeProxy(proxy proc.Identity, sidecar cgroup.Sidecar) error {
	if proxy.Pid == 0 {
		return nil
	}
	c.limitsMu.Lock()
	defer c.limitsMu.Unlock()

	err := c.updateRecord(func(r *state.Record) {
		r.Proxy = proxy
		r.ProxyCgroup = sidecar
	})
	if err != nil {
		return err
	}
	if err := c.manager.config.Host.ChargeProxy(proxy, sidecar); err != nil {
		return fmt.Errorf("charge the sandbox's proxy to its cgroup: %w", err)
	}
	return c.limitProxy()
}

// unthrottleDelay is how long a change waits for a proxy that shares the workload's CPU quota.
const unthrottleDelay = 250 * time.Millisecond

// updateGateway sends the container's gateway new rules. The workload cannot put that off by using up its CPU quota.
func (c *Container) updateGateway(ctx context.Context, gateway Gateway, rules egress.Rules) (ended int, err error) {
	host := c.manager.config.Host
	record := c.Record()
	if record.Proxy.Pid == 0 {
		return gateway.Update(ctx, rules)
	}

	unthrottled := make(chan struct{})
	timer := time.AfterFunc(unthrottleDelay, func() {
		defer close(unthrottled)
		warn(ctx, "take the proxy out of the sandbox's CPU quota", host.UnthrottleProxy(record.Proxy, record.ProxyCgroup))
	})
	ended, err = gateway.Update(ctx, rules)
	if timer.Stop() {
		return ended, err
	}
	<-unthrottled
	return ended, errors.Join(err, host.ChargeProxy(record.Proxy, record.ProxyCgroup))
}

// limitProxy makes the proxy's limits follow the container's. The caller must hold limitsMu.
func (c *Container) limitProxy() error {
	record := c.Record()
	if record.Proxy.Pid == 0 {
		return nil
	}
	if err := c.manager.config.Host.LimitProxy(record.Proxy, record.ProxyCgroup, c.proxyLimits()); err != nil {
		return fmt.Errorf("set the limits of the sandbox's proxy: %w", err)
	}
	return nil
}
