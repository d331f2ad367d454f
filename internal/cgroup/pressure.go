package cgroup

import (
	"errors"
	"strconv"

	"github.com/opencontainers/cgroups"
	"github.com/opencontainers/cgroups/fscommon"
)

// thrashingFaults is the number of major faults between two samples from which a cgroup counts as thrashing.
const thrashingFaults = 8

// Pressure is a sample of the memory counters of a cgroup, on cgroup v2.
type Pressure struct {
	// Limit, Used and Cache are in bytes. Cache is the page cache: the part of Used that the kernel can reclaim and
	// read again.
	Limit, Used, Cache uint64
	// Faults counts the major page faults.
	Faults uint64
}

// Pressure takes a sample. A value that cannot be read is zero, and so are Cache and Faults unless the cgroup is at its
// limit.
func (g *Group) Pressure() Pressure {
	dir := g.dir("")
	var p Pressure
	p.Limit, _ = fscommon.GetCgroupParamUint(dir, "memory.max")
	p.Used, _ = fscommon.GetCgroupParamUint(dir, "memory.current")
	if !p.exhausted() {
		return p // memory.stat is slower to read, and would not change the verdict.
	}

	active, _ := fscommon.GetValueByKey(dir, "memory.stat", "active_file")
	inactive, _ := fscommon.GetValueByKey(dir, "memory.stat", "inactive_file")
	p.Cache = active + inactive
	p.Faults, _ = fscommon.GetValueByKey(dir, "memory.stat", "pgmajfault")
	return p
}

// exhausted reports whether almost none of the limit is free or reclaimable.
func (p Pressure) exhausted() bool {
	unreclaimable := p.Used - min(p.Used, p.Cache)
	margin := min(p.Limit/16, 4<<20)
	return p.Limit > 0 && unreclaimable > p.Limit-margin
}

// ThrashedSince reports whether the cgroup's programs have been evicting each other's code from the page cache since a
// sample that was taken one second earlier.
func (p Pressure) ThrashedSince(earlier Pressure) bool {
	return earlier.exhausted() && p.exhausted() && p.Faults >= earlier.Faults+thrashingFaults
}

// TriggerOOM makes the kernel run the OOM killer in the cgroup, by lowering memory.max by an eighth for a moment.
func (g *Group) TriggerOOM(p Pressure) error {
	lowerErr := g.setMemoryMax(p.Limit - p.Limit/8)
	// The limit is restored even after an error, since a write that fails may still have changed it.
	restoreErr := g.setMemoryMax(p.Limit)
	return errors.Join(lowerErr, restoreErr)
}

func (g *Group) setMemoryMax(limit uint64) error {
	return cgroups.WriteFile(g.dir(""), "memory.max", strconv.FormatUint(limit, 10))
}
