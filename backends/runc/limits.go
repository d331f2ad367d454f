package runc

import "github.com/bulkhead-runtime/bulkhead/internal/limits"

// EnforceLimits only reads the limits back, since runc sets them in any cgroup.
func (c *container) EnforceLimits(want limits.Limits) error { return c.cgroup.VerifyLimits(want) }
