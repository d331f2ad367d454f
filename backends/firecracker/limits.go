package firecracker

import "github.com/bulkhead-runtime/bulkhead/internal/limits"

// EnforceLimits reads back the limits of the VM's cgroup on the host, which hold whatever the guest does.
// Each container's own are set in the guest.
func (c *container) EnforceLimits(want limits.Limits) error {
	if c.pod != nil {
		return nil
	}
	host := c.machine.cgroup
	return host.group.VerifyLimits(limits.Limits{Memory: host.resources.Memory, CPUQuota: want.CPUQuota, CPUPeriod: want.CPUPeriod})
}
