package external

import (
	"github.com/bulkhead-runtime/bulkhead/internal/cgroup"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
	"github.com/bulkhead-runtime/bulkhead/policy"
)

// limitsAreOnHost reports whether the container's limits are those of a cgroup on the host. Those of
// a container in a VM, or in a sandbox that its pod shares, are out of the host's sight.
func (c *container) limitsAreOnHost() bool {
	return c.isolation == policy.IsolationContainer || c.isolation == policy.IsolationSandbox && c.inst.ID == c.inst.SandboxID
}

// EnforceLimits reads the limits back from the cgroup of the process that the shim named at Create.
func (c *container) EnforceLimits(want limits.Limits) (err error) {
	if !c.limitsAreOnHost() || want == (limits.Limits{}) {
		return nil
	}
	if c.cgroup == nil {
		if c.cgroup, err = cgroup.Of(c.pid); err != nil {
			return err
		}
	}
	if c.cgroup.VerifyLimits(want) == nil {
		return nil
	}
	// gVisor's shim, for one, sets no limit in a cgroup that it did not make.
	if err := c.cgroup.SetLimits(&c.inst, want); err != nil {
		return err
	}
	return c.cgroup.VerifyLimits(want)
}
