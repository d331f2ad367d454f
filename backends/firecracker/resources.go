package firecracker

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/docker/go-units"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/backends/firecracker/internal/protocol"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

// EnforceLimits reads back the limits of the VM's cgroup on the host, which hold whatever the guest does. Each
// container's own limits are set in the guest.
func (c *container) EnforceLimits(want limits.Limits) error {
	if !c.ownsMachine() {
		return nil
	}
	host := c.machine.cgroup
	return host.group.VerifyLimits(limits.Limits{
		Memory:    host.resources.Memory,
		CPUQuota:  want.CPUQuota,
		CPUPeriod: want.CPUPeriod,
	})
}

// Update sets the container's limits in the guest. If the container owns the VM, it also sets the CPU limits on the host.
func (c *container) Update(ctx context.Context, resources *specs.LinuxResources) error {
	inGuest := guestResources(resources)
	available := c.machine.size.workloadMemory
	if valueOrZero(inGuest.Memory.Limit) > available {
		return fmt.Errorf("the VM has %s for its containers and cannot grow; "+
			"create the container again with the higher limit", units.BytesSize(float64(available)))
	}
	request := protocol.UpdateRequest{Container: c.key, Limits: inGuest}
	if _, err := callIfRunning(ctx, c, protocol.Update, request); err != nil {
		return err
	}
	if !c.ownsMachine() {
		return nil
	}

	host := c.machine.cgroup
	cgroup.CopyCPULimits(host.resources, resources)
	return host.Set(host.resources)
}

func (c *container) Stats(ctx context.Context) (proto.Message, error) {
	usage, err := callIfRunning(ctx, c, protocol.Stats, c.key)
	if errors.Is(err, errNotStarted) || errors.Is(err, os.ErrProcessDone) {
		// A container that is not running uses nothing.
		err = nil
	}
	return usage.Metrics(), err
}

// Spent returns the usage of the whole VM, from its cgroup on the host.
func (c *container) Spent() backends.ResourceUsage {
	return c.machine.cgroup.group.ResourceUsage()
}

// Pids returns the PIDs of Firecracker and the file servers. The guest's PIDs mean nothing on the host.
func (c *container) Pids(context.Context) ([]int, error) {
	if c.machine.Ended() {
		return nil, nil
	}
	return c.machine.cgroup.GetAllPids()
}
