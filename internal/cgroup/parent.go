package cgroup

import (
	"path/filepath"
	"strings"

	"github.com/opencontainers/cgroups"

	"github.com/bulkhead-runtime/bulkhead/backends"
	"github.com/bulkhead-runtime/bulkhead/internal/limits"
)

// Limited says which resources a cgroup has a limit on.
type Limited struct{ Memory, CPU bool }

// ParentLimited describes the parent of a container's cgroup, whether or not the container's own exists. It leaves out the
// limits of further ancestors.
//
// Under the kubelet, the parent is the pod's cgroup. That has a limit only if no container of the pod is without one.
func ParentLimited(inst *backends.Instance) (Limited, error) {
	parent, err := ParentLimits(inst)
	return Limited{Memory: parent.Memory > 0, CPU: parent.CPUQuota > 0}, err
}

// ParentLimits returns the limits on memory and CPU time that ParentLimited finds. One that is not set is zero.
func ParentLimits(inst *backends.Instance) (limits.Limits, error) {
	manager, err := Manager(inst, &cgroups.Resources{})
	if err != nil {
		return limits.Limits{}, err
	}
	read := func(controller, file string) string { return readFile(filepath.Dir(manager.Path(controller)), file) }

	var memory, quota, period string
	if Unified() {
		memory = read("memory", "memory.max")
		quota, period, _ = strings.Cut(read("cpu", "cpu.max"), " ")
	} else {
		memory = read("memory", "memory.limit_in_bytes")
		quota = read("cpu", "cpu.cfs_quota_us")
		period = read("cpu", "cpu.cfs_period_us")
	}

	var parent limits.Limits
	if limit := parseLimit(memory); limit != unlimited {
		parent.Memory = int64(limit)
	}
	if parseLimit(quota) != unlimited && parseLimit(period) != unlimited {
		parent.CPUQuota = int64(parseLimit(quota))
		parent.CPUPeriod = uint64(parseLimit(period))
	}
	return parent, nil
}
