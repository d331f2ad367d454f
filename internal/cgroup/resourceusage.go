package cgroup

import (
	"time"

	"github.com/opencontainers/cgroups/fscommon"

	"github.com/bulkhead-runtime/bulkhead/backends"
)

// ResourceUsage returns what the group has used. What cannot be read is zero.
func (g *Group) ResourceUsage() (s backends.ResourceUsage) {
	var cpu uint64
	if Unified() {
		s.PeakMemory, _ = fscommon.GetCgroupParamUint(g.dir(""), "memory.peak")
		cpu, _ = fscommon.GetValueByKey(g.dir(""), "cpu.stat", "usage_usec")
		cpu *= uint64(time.Microsecond)
	} else {
		s.PeakMemory, _ = fscommon.GetCgroupParamUint(g.dir("memory"), "memory.max_usage_in_bytes")
		cpu, _ = fscommon.GetCgroupParamUint(g.dir("cpuacct"), "cpuacct.usage")
	}
	s.CPU = time.Duration(cpu) //nolint:gosec // That would be centuries.
	return s
}
