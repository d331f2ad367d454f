package external

import (
	"github.com/bulkhead-runtime/bulkhead/backends/internal/sandboxes"
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// limitsAreOnHost reports whether the container's limits are those of a host cgroup. The host cannot see the limits of
// a container in a VM, or of one that has joined its pod's sandbox.
func (c *container) limitsAreOnHost() bool {
	switch c.isolation {
	case policy.IsolationContainer:
		return true
	case policy.IsolationSandbox:
		return sandboxes.IsOwner(&c.inst)
	default:
		return false
	}
}

// EnforceLimits verifies the limits in the cgroup of the PID that the external shim returned from Create, and sets them
// if the shim has not.
func (c *container) EnforceLimits(want limits.Limits) error {
	if !c.limitsAreOnHost() || want == (limits.Limits{}) {
		return nil
	}
	if c.cgroup == nil {
		group, err := cgroup.Of(c.pid)
		if err != nil {
			return err
		}
		c.cgroup = group
	}
	if err := c.cgroup.VerifyLimits(want); err == nil {
		return c.cgroup.PersistNoSwap(&c.inst, want)
	}

	// gVisor's shim, for one, sets no limit in a cgroup that already existed.
	if err := c.cgroup.SetLimits(&c.inst, want); err != nil {
		return err
	}
	return c.cgroup.VerifyLimits(want)
}
